"""Probe one booted server for as long as racing and the budget allow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune.analysis import flaws
from autotune.analysis.evidence import failed_checks
from autotune.cells import all_cells, describe_errors
from autotune.errors import ServerFault
from autotune.models.figures import settings_key
from autotune.models.threads import on_one_thread
from autotune.records import Failure, Item, Study, Suite, Trial
from autotune.search import policy
from autotune.search.racing import Race, shuffled
from autotune.trial.running_trial import RunningTrial
from autotune.trial.seams import Clock, Server
from autotune.trial.speeds import Speeds

_OUT_OF_TIME = Failure("the study's time ran out", "probe")


@on_one_thread
def examine(study: Study, trial: Trial, server: Server, clock: Clock, save: Callable[[Trial], None]) -> Trial:
    """`trial` measured or damaged, or interrupted if the study's time ran out before it had a speed.

    `save` gets the trial so far before each phase, and at the end.
    """
    running = RunningTrial(study, trial, server, clock, save)
    failure = _Examination(running).run()
    outcome = "interrupted" if failure is _OUT_OF_TIME else "damaged" if failure else "measured"
    running.note(readings=running.readings(), outcome=outcome, failure=failure)
    save(running.trial)
    return running.trial


class _Examination:
    """The probes in their order: the cheap ones that can fail a trial come before the dear ones."""

    def __init__(self, running: RunningTrial) -> None:
        self._running, self._speeds = running, Speeds(running)
        self._study, self._budget, self._probes = running.study, running.budget, running.probes
        self._reference = self._study.reference
        self._sets_the_standard = self._reference is None or running.trial.purpose == "reference"
        self._earlier = [trial for trial in self._study.trials if settings_key(trial) == settings_key(running.trial)]
        is_reference = self._reference is not None and settings_key(self._reference) == settings_key(running.trial)
        # The baseline's own failures call for a repair, which is the verdict's business.
        self._may_fail = not (self._sets_the_standard or running.is_baseline or is_reference)

    @property
    def _trial(self) -> Trial:
        return self._running.trial

    def run(self) -> Failure | None:
        if failure := self._speed() or self._checks():
            return failure
        self._divergence()
        if self._sets_the_standard:
            self._set_the_standard()
            return None
        race = self._running.race()
        if failure := self._other_cells(race) or self._under_load(race):
            return failure
        while (names := race.next_items()) and self._suite(race, names):
            race = self._running.race()
        if self._trial.purpose == "baseline" or self._trial.soaked:
            self._sweep()
        return self._corruption()

    # ---- Speed and replies

    def _speed(self) -> Failure | None:
        with self._running.phase("speed"):
            self._speeds.first_cells()
        self._running.note_disturbance()
        if failure := self._corruption():
            return failure
        if self._trial.speed:
            return None
        errors = describe_errors(*self._trial.speeds)
        is_late = self._running.left_s < self._budget.checks_s + policy.SHORTEST_BATCH_S
        if is_late and any(speed.cut for speed in self._trial.speeds) and self._reference is not None:
            return _OUT_OF_TIME
        cause = "no request gave a valid speed" + (f": {errors[0]}" if errors else "")
        if self._sets_the_standard or self._trial.purpose == "baseline":
            raise ServerFault(cause)
        return Failure(cause, "probe")

    def _other_cells(self, race: Race | None = None) -> Failure | None:
        """Every cell that the user named, unless a search trial is poor at both ends of them."""
        speeds = self._speeds
        if not speeds.missing(speeds.named):
            return None
        with self._running.phase("speed", "cells"):
            speeds.cells(speeds.ends)
            is_racing = race is not None and self._trial.purpose == "search" and self._study.goal.racing
            if not is_racing or self._running.race().is_serious_in([cell.key for cell in speeds.ends]):
                speeds.cells(speeds.named)
        return self._corruption()

    def _sweep(self) -> None:
        if waiting := self._speeds.missing(all_cells(self._study.probes)):
            with self._running.phase("sweep"):
                self._speeds.cells(waiting)

    def _references(self) -> list[Trial]:
        key = settings_key(self._reference) if self._reference else None
        return [trial for trial in self._study.trials if settings_key(trial) == key and trial.outcome == "measured"]

    def _corruption(self) -> Failure | None:
        return flaws.corruption([*self._earlier, self._trial], self._references()) if self._may_fail else None

    def _under_load(self, race: Race) -> Failure | None:
        """The soak, once for each finalist, and the checks again. A doubtful search trial gets a burst of it."""
        running, budget = self._running, self._budget
        if any(trial.soaked for trial in self._earlier) or running.left_s < budget.checks_s + policy.SHORTEST_BATCH_S:
            return None
        is_finalist = race.is_finalist
        if is_finalist or race.needs_burst:
            self._load(policy.SOAK_REPLIES if is_finalist else policy.BURST_REPLIES)
        if self._may_fail and not self._corruption() and flaws.is_suspect([self._trial], self._references()):
            self._load(policy.SOAK_REPLIES)
        if failure := self._corruption():
            return failure
        if not is_finalist:
            return None
        running.note(soaked=True)
        return self._checks(after_soak=True)

    def _load(self, replies: int) -> None:
        is_burst = replies < policy.SOAK_REPLIES
        aim_s = self._budget.soak_s * (policy.BURST_SHARE / policy.SOAK_SHARE if is_burst else 1)
        with self._running.phase("soak"):
            self._speeds.load(replies, aim_s)

    # ---- Checks and quality

    def _checks(self, *, after_soak: bool = False) -> Failure | None:
        with self._running.phase("checks", "soak" if after_soak else None):
            self._running.note(checks=self._probes.checks())
        failed = failed_checks(self._trial, self._reference) if self._reference and self._may_fail else []
        if not failed:
            return None
        names = ", ".join(check.name for check in failed)
        cause = f"failed the {names} check{'s' * (len(failed) > 1)}{' after the soak' * after_soak}"
        return Failure(cause, "probe", lines=tuple(f"{check.name}: {check.detail}" for check in failed if check.detail))

    def _divergence(self) -> None:
        """Once for each settings, since a second boot reads the same."""
        has_been_read = any(trial.divergence for trial in self._earlier)
        compares = self._reference is not None and self._reference.divergence is not None and not has_been_read
        if self._study.probes.quality != "none" and (self._sets_the_standard or compares):
            with self._running.phase("divergence"):
                positions = policy.QUICK_POSITIONS if self._study.probes.quick else policy.POSITIONS
                self._running.note(divergence=self._probes.divergence(positions))

    def _set_the_standard(self) -> None:
        """What other trials are judged by: the suite, every cell, and replies under overlap."""
        if (suite := self._study.suite) is None:
            suite = self._probes.choose_suite(self._trial.checks)
            self._running.note(suite=suite)
        self._other_cells()
        self._standard_passes(suite)
        self._sweep()
        is_last_word = self._reference is not None or self._study.plain is None
        missing = policy.BURST_REPLIES - flaws.overlapping_replies([self._trial])
        if is_last_word and missing > 0 and self._running.left_s > self._budget.batch_s:
            self._load(missing)

    def _standard_passes(self, suite: Suite) -> None:
        study, budget = self._study, self._budget
        names, is_capped = shuffled(study, suite.items), study.goal.racing and not study.is_comparison
        within_s = policy.STANDARD_SHARE * budget.total_s if is_capped else math.inf
        if names:
            self._run_items(suite, names, within_s)

    def _suite(self, race: Race, names: list[str]) -> bool:
        suite = self._study.suite
        return suite is not None and self._run_items(suite, names, math.inf, race.is_lost)

    def _run_items(
        self, suite: Suite, names: Sequence[str], within_s: float, is_lost: Callable[[list[Item]], bool] | None = None
    ) -> bool:
        """Whether any was run. Each run of an item with these settings is a new variant of it."""
        running, done = self._running, list[Item]()
        runs = Counter(item.name for trial in (*self._earlier, self._trial) for item in trial.items)
        longest_s, stop_at = self._budget.item_s(self._trial.speed), running.now() + min(within_s, running.left_s)
        with running.phase("suite"):
            for name in names:
                started = running.now()
                if started + 2 * longest_s >= stop_at or (is_lost and is_lost(done)):
                    break
                variant = 0 if suite.geometric else runs[name]
                done.append(replace(self._probes.item(suite, name, variant), variant=variant))
                longest_s = max(longest_s, running.now() - started)
                running.progress(len(done), len(names))
            running.note(items=(*self._trial.items, *done))
        return bool(done)
