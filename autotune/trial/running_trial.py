"""A trial whose server is up: what it has measured so far, and how long it may still take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from autotune.analysis.revisions import at_revision
from autotune.models.figures import settings_key
from autotune.records import HostReadings, Study, Trial
from autotune.search import policy
from autotune.search.budget import Budget, relative_cost
from autotune.search.racing import Race
from autotune.space import key_of
from autotune.trial.seams import Clock, Server

_PROGRESS_EVERY_S = 5.0  # each save is a write to the database


class RunningTrial:
    """Collects a trial's measurements and keeps its deadline.

    `study` holds the other trials. `save` gets the trial so far before each phase, and as a phase goes on.
    """

    def __init__(self, study: Study, trial: Trial, server: Server, clock: Clock, save: Callable[[Trial], None]) -> None:
        others = tuple(other for other in study.trials if other.number != trial.number)
        self.study = at_revision(replace(study, trials=others), trial.probe_revision)
        self.trial, self.probes, self.now = trial, server.probes, clock.time
        self._server, self._save, self._saved_at = server, save, self.now()
        self._whole = replace(study, trials=others)
        self.is_baseline = settings_key(trial) == key_of(study.baseline)
        self.budget = Budget(replace(study, trials=(*others, replace(trial, ended_at=self.now()))))
        # The owner asked for a try by name, so it is probed in full whatever the budget.
        allowed_s = math.inf if trial.purpose == "try" else self.budget.left_s - self.budget.costs.exit_s
        self._deadline = self.now() + allowed_s

    @property
    def left_s(self) -> float:
        return self._deadline - self.now()

    @property
    def shortest_soak_s(self) -> float:
        """The time for one batch of the soak, and for the checks after it."""
        batch_s = relative_cost(policy.SOAK_STREAMS) * self.trial.spent_s.get("speed", 0.0)
        return self.budget.costs.checks_s + max(policy.SHORTEST_BATCH_S, min(batch_s, self.budget.soak_s))

    def note(self, **measured: Any) -> None:
        """Set these fields of the trial, without saving it."""
        self.trial = replace(self.trial, **measured)

    def note_disturbance(self) -> None:
        """Record whether the host has been busy so far, which it takes some seconds after the boot to tell.

        This is not called after the suite, during which a busy host does no harm.
        """
        self.note(readings=self._server.readings())

    def readings(self) -> HostReadings:
        return replace(self._server.readings(), disturbance=self.trial.readings.disturbance)

    def race(self) -> Race:
        """Assess the study as if this trial ended now."""
        trial = replace(self.trial, ended_at=self.now(), readings=self.readings())
        budget = Budget(replace(self._whole, trials=(*self._whole.trials, replace(trial, outcome="measured"))))
        return Race(self.study, trial, budget, self.left_s)

    @contextmanager
    def phase(self, name: str, account: str | None = None) -> Iterator[None]:
        """Run a phase, whose time is charged to `account`, or else to its own name."""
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
