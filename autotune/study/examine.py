"""Probe one booted server for as long as racing and the budget allow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from autotune.analysis.evidence import blind_checks
from autotune.errors import ServerFault
from autotune.records import Check, Failure, Item, Study, Suite, Trial
from autotune.search.budget import REFERENCE_SHARE, Budget
from autotune.search.racing import Race, reference_passes, shuffled
from autotune.space import Settings, key_of
from autotune.study.seams import Clock, Server

_SHORTEST_SPEED_S = 5.0


def examine(study: Study, trial: Trial, server: Server, clock: Clock, save: Callable[[Trial], None]) -> Trial:
    """`trial` measured or damaged. `save` gets the trial so far before each phase, and at the end."""
    examination = _Examination(study, trial, server, clock, save)
    failure = examination.run()
    trial = replace(examination.trial, outcome="damaged" if failure else "measured", failure=failure)
    save(trial)
    return trial


class _Examination:
    def __init__(self, study: Study, trial: Trial, server: Server, clock: Clock, save: Callable[[Trial], None]) -> None:
        self._study = replace(study, trials=tuple(other for other in study.trials if other.number != trial.number))
        self.trial, self._server, self._probes, self._clock, self._save = trial, server, server.probes, clock, save
        self._budget = Budget(self._study)
        now = clock.time()
        with_this = replace(study, trials=(*self._study.trials, replace(trial, ended_at=now)))
        self._deadline = now + Budget(with_this).left_s - self._budget.exit_s
        self._is_first = study.reference is None
        self._sets_the_standard = self._is_first or trial.purpose == "reference"

    @property
    def _left_s(self) -> float:
        return self._deadline - self._clock.time()

    def run(self) -> Failure | None:
        if failure := self._speed() or self._checks("checks"):
            return failure
        if self._sets_the_standard:
            self._reference_pass()
            self._sweep()
            return None
        race = self._race()
        while (names := race.next_items()) and self._suite(race, names):
            race = self._race()
        if self.trial.purpose == "baseline":
            self._sweep()
        return self._finals() if race.is_finalist else None

    def _race(self) -> Race:
        return Race(self._study, replace(self.trial, ended_at=self._clock.time(), readings=self._server.readings()))

    @contextmanager
    def _phase(self, name: str, account: str | None = None) -> Iterator[None]:
        self.trial = replace(self.trial, phase=name)
        self._save(self.trial)
        started = self._clock.time()
        yield
        spent, account = self.trial.spent_s, account or name
        self.trial = replace(
            self.trial, spent_s={**spent, account: spent.get(account, 0) + self._clock.time() - started}
        )

    def _speed(self) -> Failure | None:
        within_s = max(_SHORTEST_SPEED_S, min(self._budget.speed_s, self._left_s - self._budget.checks_s))
        with self._phase("speed"):
            self.trial = replace(self.trial, speeds=self._probes.speed(within_s=within_s))
        if self.trial.speed:
            return None
        errors = [error for speed in self.trial.speeds for error in speed.errors]
        cause = "no request gave a valid speed" + (f": {errors[0]}" if errors else "")
        if self._sets_the_standard or self.trial.purpose == "baseline":
            raise ServerFault(cause)
        return Failure(cause, "probe")

    def _checks(self, account: str, when: str = "") -> Failure | None:
        with self._phase("checks", account):
            self.trial = replace(self.trial, checks=self._probes.checks())
        reference = self._study.reference
        # The baseline's own failures call for a repair, which is the verdict's business.
        if (
            reference is None
            or self._sets_the_standard
            or self._has(self._study.baseline)
            or self._has(reference.settings)
        ):
            return None
        blind = blind_checks(reference)
        failed = [check for check in self.trial.checks if check.passed is False and check.name not in blind]
        return _failure(failed, when) if failed else None

    def _has(self, settings: Settings) -> bool:
        return key_of(settings) == key_of(self.trial.settings)

    def _reference_pass(self) -> None:
        suite = self._study.suite
        if suite is None:
            suite = self._probes.choose_suite(self.trial.checks)
            self.trial = replace(self.trial, suite=suite)
        first = self._study.reference
        names = shuffled(self._study, suite.items)
        capped = self._study.goal.racing and not self._study.is_comparison
        if not names:
            return
        self._run_items(suite, names, [], REFERENCE_SHARE * self._budget.total_s if capped else self._left_s)
        # Plain settings take over as the reference, so a baseline that has them needs no more than one pass.
        if capped and (first or self._study.plain is None):
            for _ in range(1, reference_passes(suite, self.trial.spent_s["suite"], self._budget.total_s)):
                self._run_items(suite, names, [], self._left_s)

    def _suite(self, race: Race, names: list[str]) -> bool:
        """Whether any item was run."""
        done: list[Item] = []
        if suite := self._study.suite:
            self._run_items(suite, race.until_hopeless(names, done), done, self._left_s)
        return bool(done)

    def _run_items(self, suite: Suite, names: Iterable[str], done: list[Item], within_s: float) -> None:
        longest_s = self._budget.item_s(self.trial.speed)
        stop_at = min(self._deadline, self._clock.time() + within_s)
        with self._phase("suite"):
            for name in names:
                if (started := self._clock.time()) + 2 * longest_s >= stop_at:
                    break
                done.append(self._probes.item(suite, name))
                longest_s = max(longest_s, self._clock.time() - started)
            self.trial = replace(self.trial, items=(*self.trial.items, *done))

    def _sweep(self) -> None:
        if (within_s := min(self._budget.sweep_s, self._left_s / 2)) >= 1:
            with self._phase("sweep"):
                self.trial = replace(self.trial, speeds=self.trial.speeds + self._probes.sweep(within_s=within_s))

    def _finals(self) -> Failure | None:
        """The soak, the checks again and the sweep, once for each finalist."""
        if any(other.soaked and self._has(other.settings) for other in self._study.trials):
            return None
        if (within_s := min(self._budget.soak_s, (self._left_s - self._budget.checks_s) / 1.5)) < 1:
            return None
        with self._phase("soak"):
            self._probes.soak(within_s=within_s)
        failure = self._checks("soak", " after the soak")
        self.trial = replace(self.trial, soaked=True)
        if not failure:
            self._sweep()
        return failure


def _failure(failed: list[Check], when: str) -> Failure:
    names = ", ".join(check.name for check in failed)
    lines = tuple(f"{check.name}: {check.detail}" for check in failed if check.detail)
    return Failure(f"failed the {names} check{'s' * (len(failed) > 1)}{when}", "probe", lines=lines)
