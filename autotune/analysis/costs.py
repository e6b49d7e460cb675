"""How long boots and probes take, as a study's own trials have shown."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from autotune.records import Study, Trial
from autotune.space import Settings, key_of

_RECENT = 30  # trials from which costs are learned
_MARGIN = 1.1  # on what a step has cost so far; boots of one recipe differ by about a tenth
_COMPILE_SHARE = 0.3  # of a boot, until a study shows its own: owners report 40 to 110 s beside boots of 210 s
_USUAL_PHASES = ("speed", "checks", "divergence", "cells")  # that a search trial goes through
_REBOOT_PHASES = ("speed", "checks", "cells")


class Costs:
    """Expected times in seconds. All are 0 until a trial has been measured."""

    def __init__(self, study: Study) -> None:
        self._study = study
        ran = [trial for trial in study.trials if trial.outcome in ("measured", "damaged") and trial.spent_s]
        self._ran = ran[-_RECENT:]
        self._scored = [trial for trial in study.trials if trial.items and trial.spent_s.get("suite")][-_RECENT:]
        self._own_loader = [trial for trial in ran if not trial.fast_loader]
        self._compiled: set[str] = set()
        self._cold: set[int] = set()  # the trials that found no compile cache. The owner's own recipe has one.
        for trial in ran:
            if self._compiled and self._compile_key(trial.settings) not in self._compiled:
                self._cold.add(trial.number)
            self._compiled.add(self._compile_key(trial.settings))
        searches = [trial for trial in self._ran if trial.purpose == "search"] or self._ran
        # The first boot may have fetched or compiled more than any later one, hence the median.
        self.trial_s = statistics.median_low([_search_s(trial) for trial in searches] or [0.0])

    def _compile_key(self, settings: Settings) -> str:
        return key_of({name: settings.get(name) for name in self._study.compile_knobs})

    def longest(self, *phases: str) -> float:
        return max((_spent(trial, *phases) for trial in self._ran), default=0.0)

    def usual(self, *phases: str) -> float:
        return statistics.median([_spent(trial, *phases) for trial in self._ran] or [0.0])

    @property
    def checks_s(self) -> float:
        return _MARGIN * self.longest("checks", "divergence")

    @property
    def exit_s(self) -> float:
        """The time to keep back for removing the server."""
        return _MARGIN * max(map(_overhead_s, self._ran), default=0.0)

    @property
    def slowest_trial_s(self) -> float:
        """The most that a search trial is expected to take."""
        boot_s = max((_spent(trial, "boot") for trial in self._ran[1:] or self._ran), default=0.0)
        compile_s = 0.0 if self._cold else self._compile_s
        return _MARGIN * (boot_s + compile_s) + self.longest("speed") + self.checks_s + self.exit_s

    @property
    def _compile_s(self) -> float:
        """What a cold compile cache adds to a boot."""
        if not self._ran or not self._study.compile_knobs:
            return 0.0
        alike = [trial for trial in self._ran if trial.fast_loader == self._ran[-1].fast_loader]
        cold = [_spent(trial, "boot") for trial in alike if trial.number in self._cold]
        warm = [_spent(trial, "boot") for trial in alike if trial.number not in self._cold]
        if cold and warm:
            return max(0.0, statistics.median(cold) - min(warm))
        return _COMPILE_SHARE * min(cold + warm)

    def trials_s(self, many: Sequence[Settings]) -> list[float]:
        """Return the time of a search trial of each settings, which depends on whether it has to compile."""
        compile_s = self._compile_s
        warm_s = max(self.trial_s - compile_s * bool(self._cold), self.trial_s / 2)
        return [warm_s + compile_s * (self._compile_key(settings) not in self._compiled) for settings in many]

    @property
    def reboot_s(self) -> float:
        """One more boot of known settings with the recipe's own loader, and the probes that every trial gets."""
        boot_s = min((_spent(trial, "boot") for trial in self._own_loader), default=0.0)
        baseline_s = _spent(self._own_loader[0], *_REBOOT_PHASES) if self._own_loader else 0.0
        return _MARGIN * boot_s + max(self.usual(*_REBOOT_PHASES), baseline_s) + self.exit_s

    @property
    def finals_s(self) -> float:
        """What a finalist's probes take beyond that, without the suite and further conversations."""
        return self.longest("sweep", "long context") + self.usual("checks") + self.longest("soak")

    def item_s(self, decode_tps: float | None) -> float:
        """Return the time of one item of the suite at that decode speed, going by the trial that was nearest to it."""
        if not self._scored:
            return 0.0
        near = min(self._scored, key=lambda trial: abs(math.log((trial.speed or 1.0) / (decode_tps or 1.0))))
        # Prefill and side-by-side requests gain less from a faster decode than one stream does.
        slowdown = (near.speed or 1.0) / (decode_tps or near.speed or 1.0)
        return near.spent_s["suite"] / len(near.items) * max(slowdown, math.sqrt(slowdown))


def _spent(trial: Trial, *phases: str) -> float:
    return sum(trial.spent_s.get(phase, 0.0) for phase in phases)


def _overhead_s(trial: Trial) -> float:
    return max(0.0, trial.ended_at - trial.started_at - sum(trial.spent_s.values()))


def _search_s(trial: Trial) -> float:
    further_s = _spent(trial, "further") if trial.purpose == "search" else 0.0
    return _spent(trial, "boot", *_USUAL_PHASES) + further_s + _overhead_s(trial)
