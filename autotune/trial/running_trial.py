"""One trial's time with its server: what it has measured so far, and how long it may still take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from autotune.models.figures import settings_key
from autotune.records import HostReadings, Study, Trial
from autotune.search.budget import Budget
from autotune.search.racing import Race
from autotune.space import key_of
from autotune.trial.seams import Clock, Server

_PROGRESS_EVERY_S = 5.0  # each save is a write to the database


class RunningTrial:
    """`study` holds the other trials. `save` gets the trial so far before each phase, and as a phase goes on."""

    def __init__(self, study: Study, trial: Trial, server: Server, clock: Clock, save: Callable[[Trial], None]) -> None:
        self.study = replace(study, trials=tuple(other for other in study.trials if other.number != trial.number))
        self.trial, self.probes, self.now = trial, server.probes, clock.time
        self._server, self._save, self._saved_at = server, save, self.now()
        self.budget = Budget(replace(study, trials=(*self.study.trials, replace(trial, ended_at=self.now()))))
        self.is_baseline = settings_key(trial) == key_of(study.baseline)
        opens_a_pair = trial.purpose == "confirmation" and not self.is_baseline and not study.is_comparison
        kept_s = self.budget.exit_s + self.budget.side_s * opens_a_pair
        # The owner asked for a try by name, so it is probed in full whatever the budget.
        self._deadline = math.inf if trial.purpose == "try" else self.now() + self.budget.left_s - kept_s

    @property
    def left_s(self) -> float:
        return self._deadline - self.now()

    def note(self, **measured: Any) -> None:
        self.trial = replace(self.trial, **measured)

    def note_disturbance(self) -> None:
        """Called when the timings that decide are in: a slow host during the suite does no harm."""
        self.note(readings=self._server.readings())

    def readings(self) -> HostReadings:
        return replace(self._server.readings(), disturbance=self.trial.readings.disturbance)

    def race(self) -> Race:
        return Race(self.study, replace(self.trial, ended_at=self.now(), readings=self.readings()), self.left_s)

    @contextmanager
    def phase(self, name: str, account: str | None = None) -> Iterator[None]:
        """Its time is charged to `account`, or else to its own name."""
        self.note(phase=name, progress=None)
        self._save(self.trial)
        started = self._saved_at = self.now()
        yield
        spent, account = self.trial.spent_s, account or name
        self.note(spent_s={**spent, account: spent.get(account, 0) + self.now() - started}, progress=None)

    def progress(self, done: int, total: int) -> None:
        if self.now() - self._saved_at >= _PROGRESS_EVERY_S:
            self._save(replace(self.trial, progress=(done, total)))
            self._saved_at = self.now()
