"""What is left to spend, and what things cost, as the study's own trials have shown."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from autotune.records import Study, Trial

REFERENCE_SHARE = 0.3  # of the budget, at most, for one pass of the suite on the baseline or on plain settings
_RECENT = 30
_MARGIN = 1.15
_LONGEST_SPEED_S = 130.0
_SHORTEST_PROBE_S = 5.0
# Trials that a study must be able to afford before it keeps back one, two or three pairs of confirmation boots.
# Under a time budget the third is seldom kept back, since the time that is left over usually buys it.
_TRIALS_FOR_PAIRS, _TIMED_TRIALS_FOR_PAIRS = (6, 10, 16), (6, 10, 50)


class Budget:
    def __init__(self, study: Study) -> None:
        self._study, goal = study, study.goal
        self.total_s = math.inf if goal.budget_s is None else goal.budget_s
        self.left_s = self.total_s - study.elapsed_s
        self.boots_left = math.inf if goal.trials is None else goal.trials - study.boots
        self._ran = [t for t in study.trials if t.outcome in ("measured", "damaged") and t.spent_s][-_RECENT:]
        self._scored = [t for t in study.trials if t.items and t.spent_s.get("suite")][-_RECENT:]
        # A trial without its suite, sweep and soak; the first boot may have compiled or fetched, so the median.
        self.trial_s = statistics.median_low([_bare_s(trial) for trial in self._ran] or [0.0])

    def _longest(self, phase: str) -> float:
        return max((trial.spent_s.get(phase, 0.0) for trial in self._ran), default=0.0)

    @property
    def checks_s(self) -> float:
        return _MARGIN * self._longest("checks")

    @property
    def exit_s(self) -> float:
        """Kept back for removing the server."""
        return _MARGIN * max(map(_overhead_s, self._ran), default=0.0)

    @property
    def speed_s(self) -> float:
        """The most that a speed probe may take."""
        return min(_LONGEST_SPEED_S, max(_SHORTEST_PROBE_S, self.total_s / 20))

    @property
    def soak_s(self) -> float:
        return min(300.0, max(_SHORTEST_PROBE_S, self.trial_s / 2))

    @property
    def sweep_s(self) -> float:
        return min(900.0, max(_SHORTEST_PROBE_S, self.total_s / 25))

    @property
    def finals_s(self) -> float:
        """What a finalist's sweep, soak and second checks are expected to take."""
        return self._longest("sweep") + (self._longest("soak") or self.soak_s) + self.checks_s

    def item_s(self, speed: float | None) -> float:
        """One item of the suite on a server of that speed, going by the trial that was nearest to it."""
        if not self._scored:
            return 0.0
        near = min(self._scored, key=lambda trial: abs(math.log((trial.speed or 1.0) / (speed or 1.0))))
        return near.spent_s["suite"] / len(near.items) * ((near.speed or 1.0) / (speed or near.speed or 1.0))

    def fits(self, boots: int, extra_s: float = 0.0) -> bool:
        """Whether there is room for so many trials, even if the last is as slow as any so far."""
        boot_s = max((trial.spent_s.get("boot", 0.0) for trial in self._ran[1:] or self._ran), default=0.0)
        slowest_s = _MARGIN * boot_s + self._longest("speed") + self.checks_s + self.exit_s
        return boots <= self.boots_left and (boots - 1) * self.trial_s + slowest_s + extra_s < self.left_s

    @property
    def planned_pairs(self) -> int:
        """Pairs of confirmation boots to keep room for."""
        by_count = sum((self._study.goal.trials or math.inf) >= trials for trials in _TRIALS_FOR_PAIRS)
        return min(by_count, sum(self.total_s >= trials * self.trial_s for trials in _TIMED_TRIALS_FOR_PAIRS))

    @property
    def progress(self) -> float:
        """The share of the nearer limit that has been spent."""
        return max(self._study.elapsed_s / self.total_s, self._study.boots / (self._study.goal.trials or math.inf))


def spent_on(trials: Sequence[Trial], phase: str) -> float:
    return sum(trial.spent_s.get(phase, 0.0) for trial in trials)


def _overhead_s(trial: Trial) -> float:
    return max(0.0, trial.ended_at - trial.started_at - sum(trial.spent_s.values()))


def _bare_s(trial: Trial) -> float:
    return sum(trial.spent_s.get(phase, 0.0) for phase in ("boot", "speed", "checks")) + _overhead_s(trial)
