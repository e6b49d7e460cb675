"""What is left to spend, and what things cost, as the study's own trials have shown."""

from __future__ import annotations

import math
import statistics

from autotune.models.figures import settings_key
from autotune.records import Study, Trial
from autotune.search import policy


class Budget:
    """The nearest of a study's limits: its time, its number of trials and the wall clock."""

    def __init__(self, study: Study, now: float | None = None) -> None:
        self._study, goal, elapsed_s = study, study.goal, study.elapsed_s
        self.left_s = math.inf if goal.budget_s is None else goal.budget_s - elapsed_s
        if goal.until is not None:
            now = max((trial.ended_at for trial in study.trials), default=study.created_at) if now is None else now
            self.left_s = min(self.left_s, goal.until - goal.handback_s - now)
        self.total_s = max(elapsed_s + self.left_s, 1e-9)
        self.boots_left = math.inf if goal.trials is None else goal.trials - study.boots
        self._ran = [t for t in study.trials if t.outcome in ("measured", "damaged") and t.spent_s][-policy.RECENT :]
        self._scored = [t for t in study.trials if t.items and t.spent_s.get("suite")][-policy.RECENT :]
        # A search trial without its suite and soak; the first boot may have compiled or fetched, so the median.
        searches = [trial for trial in self._ran if trial.purpose != "confirmation"]
        self.trial_s = statistics.median_low([_bare_s(trial) for trial in searches] or [0.0])

    def _longest(self, *phases: str) -> float:
        return max((_spent(trial, *phases) for trial in self._ran), default=0.0)

    @property
    def checks_s(self) -> float:
        return policy.MARGIN * self._longest("checks", "divergence")

    @property
    def exit_s(self) -> float:
        """Kept back for removing the server."""
        return policy.MARGIN * max(map(_overhead_s, self._ran), default=0.0)

    @property
    def new_boot_s(self) -> float:
        """The most that settings which have never booted are expected to take."""
        return policy.MARGIN * max((_spent(trial, "boot") for trial in self._ran[1:] or self._ran), default=0.0)

    @property
    def reboot_s(self) -> float:
        """The same for settings whose caches are warm."""
        seen: set[str] = set()
        again = []
        for trial in self._ran:
            again += [_spent(trial, "boot")] if settings_key(trial) in seen else []
            seen.add(settings_key(trial))
        quickest = min((_spent(trial, "boot") for trial in self._ran), default=0.0)
        return policy.MARGIN * statistics.median(again or [quickest])

    @property
    def batch_s(self) -> float:
        """The most that one batch of conversations may take."""
        return min(policy.LONGEST_BATCH_S, max(policy.SHORTEST_BATCH_S, policy.PROBE_SHARE * self.total_s))

    @property
    def fresh_s(self) -> float:
        """For one side of a pair of confirmation boots to have its conversations."""
        return max(policy.FRESH_SHARE_OF_BOOT * self.reboot_s, self._usual("speed"))

    def _usual(self, phase: str) -> float:
        return statistics.median([_spent(trial, phase) for trial in self._ran] or [0.0])

    @property
    def side_s(self) -> float:
        """One confirmation boot, without the suite and the soak."""
        return self.reboot_s + self.fresh_s + self._usual("cells") + self._usual("checks") + self.exit_s

    @property
    def soak_s(self) -> float:
        return max(policy.SHORTEST_BATCH_S, min(policy.SOAK_SHARE * self.total_s, self.trial_s))

    @property
    def finals_s(self) -> float:
        """What a finalist's soak, second checks and sweep are expected to take."""
        return self._longest("sweep", "cells") + self.soak_s + self._usual("checks")

    def item_s(self, speed: float | None) -> float:
        """One item of the suite on a server of that decode speed, going by the trial that was nearest to it."""
        if not self._scored:
            return 0.0
        near = min(self._scored, key=lambda trial: abs(math.log((trial.speed or 1.0) / (speed or 1.0))))
        return near.spent_s["suite"] / len(near.items) * ((near.speed or 1.0) / (speed or near.speed or 1.0))

    def fits(self, searches: int = 0, reboots: int = 0, extra_s: float = 0.0) -> bool:
        """Whether there is room for so many new settings and confirmation boots, and `extra_s` besides."""
        needed_s = searches * self.trial_s + reboots * self.side_s + extra_s
        if searches and not reboots:  # nothing follows that could give way, so the last may be as slow as any so far
            needed_s += self.new_boot_s + self._longest("speed") + self.checks_s + self.exit_s - self.trial_s
        return searches + reboots <= self.boots_left and needed_s < self.left_s

    @property
    def planned_pairs(self) -> int:
        """Pairs of confirmation boots to keep room for."""
        by_count = sum((self._study.goal.trials or math.inf) >= trials for trials in policy.TRIALS_FOR_PAIRS)
        return min(by_count, sum(self.total_s >= trials * self.trial_s for trials in policy.TIMED_TRIALS_FOR_PAIRS))


def _spent(trial: Trial, *phases: str) -> float:
    return sum(trial.spent_s.get(phase, 0.0) for phase in phases)


def _overhead_s(trial: Trial) -> float:
    return max(0.0, trial.ended_at - trial.started_at - sum(trial.spent_s.values()))


def _bare_s(trial: Trial) -> float:
    return _spent(trial, "boot", "speed", "checks", "divergence", "cells") + _overhead_s(trial)
