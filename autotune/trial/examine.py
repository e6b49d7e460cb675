"""Probes one booted server for as long as racing and the budget allow."""

from __future__ import annotations

import math
from collections.abc import Callable

from autotune.analysis import flaws
from autotune.analysis.evidence import failed_checks
from autotune.cells import all_cells, describe_errors
from autotune.errors import ServerFault
from autotune.models.figures import settings_key
from autotune.models.threads import on_one_thread
from autotune.records import Failure, Item, Study, Suite, Trial
from autotune.search import policy
from autotune.search.racing import Race, shuffled
from autotune.space import Settings, key_of
from autotune.trial.further import send_further
from autotune.trial.long_context import examine_long_context
from autotune.trial.running_trial import RunningTrial
from autotune.trial.seams import Clock, Server
from autotune.trial.speeds import Speeds
from autotune.trial.suite_runs import run_items

_OUT_OF_TIME = Failure("the study's time ran out", "probe")


@on_one_thread
def examine(study: Study, trial: Trial, server: Server, clock: Clock, save: Callable[[Trial], None]) -> Trial:
    """Return `trial` as measured or damaged, or as interrupted if the time ran out before it had a speed.

    `save` gets the trial so far before each phase, and at the end.
    """
    running = RunningTrial(study, trial, server, clock, save)
    failure = _Examination(running).run()
    if running.is_baseline and failure is None:
        examine_long_context(running)
    outcome = "interrupted" if failure is _OUT_OF_TIME else "damaged" if failure else "measured"
    running.note(readings=running.readings(), outcome=outcome, failure=failure)
    save(running.trial)
    return running.trial


class _Examination:
    """The probes in their order: the cheap ones that can fail a trial come before the costly ones."""

    def __init__(self, running: RunningTrial) -> None:
        self._running, self._speeds = running, Speeds(running)
        self._study, self._costs, self._probes = running.study, running.budget.costs, running.probes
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
        self._running.note_disturbance()
        if self._sets_the_standard:
            self._set_the_standard()
            return None
        is_racing = self._trial.purpose == "search" and self._study.goal.racing
        if failure := self._other_cells(is_racing=is_racing):
            return failure
        if self._trial.purpose == "confirmation" and not self._running.is_baseline:
            examine_long_context(self._running)
        race = self._running.race()
        if self._trial.purpose == "confirmation" and not self._running.is_baseline and race.lacks_a_pass:
            race = self._suite(race, most_rounds=1)  # a pass is of no use in part, while what follows can be cut short
        send_further(self._running, race)
        if self._trial.further:
            self._running.note_disturbance()
            race = self._running.race()
        if failure := self._corruption() or self._under_load(race):
            return failure
        self._suite(race)
        if self._trial.purpose == "baseline" or self._trial.soaked:
            self._sweep()
        return self._corruption()

    # ---- Speed and replies

    def _speed(self) -> Failure | None:
        with self._running.phase("speed"):
            self._speeds.first_cells()
        if failure := self._corruption():
            return failure
        if self._trial.speed:
            return None
        errors = describe_errors(*self._trial.speeds)
        is_late = self._running.left_s < self._costs.checks_s + policy.SHORTEST_BATCH_S
        if is_late and any(speed.cut for speed in self._trial.speeds) and self._reference is not None:
            return _OUT_OF_TIME
        cause = "no request gave a valid speed" + (f": {errors[0]}" if errors else "")
        if self._sets_the_standard or self._trial.purpose == "baseline":
            raise ServerFault(cause)
        return Failure(cause, "probe")

    def _other_cells(self, *, is_racing: bool) -> Failure | None:
        """Measure every cell that the user named, unless a search trial is poor at both ends of them."""
        speeds = self._speeds
        if not speeds.missing(speeds.named):
            return None
        with self._running.phase("speed", "cells"):
            speeds.cells(speeds.ends)
            if not is_racing or self._running.race().is_serious_in([cell.key for cell in speeds.ends]):
                speeds.cells(speeds.named)
        return self._corruption()

    def _sweep(self) -> None:
        if waiting := self._speeds.missing(all_cells(self._study.probes)):
            with self._running.phase("sweep"):
                self._speeds.cells(waiting)

    def _measured_boots(self, settings: Settings) -> list[Trial]:
        return [t for t in self._study.trials if settings_key(t) == key_of(settings) and t.outcome == "measured"]

    def _references(self) -> list[Trial]:
        return self._measured_boots(self._reference.settings) if self._reference else []

    def _corruption(self) -> Failure | None:
        if not self._may_fail:
            return None
        baseline = self._measured_boots(self._study.baseline)
        return flaws.corruption([*self._earlier, self._trial], self._references(), baseline)

    def _under_load(self, race: Race) -> Failure | None:
        """Soak a finalist once, and check it again. Any trial with a stray broken reply is soaked too."""
        running = self._running
        if any(trial.soaked for trial in self._earlier):
            return None
        if running.left_s < running.shortest_soak_s:
            return None
        is_finalist = race.is_finalist
        if is_finalist:
            # Wide batches have overlapped too, but only the soak has long prompts that share a prefix.
            missing = policy.SOAK_REPLIES - flaws.overlapping_replies([self._trial])
            self._load(max(missing, policy.REFERENCE_REPLIES))
        if self._may_fail and not self._corruption() and flaws.is_suspect([self._trial], self._references()):
            self._load(policy.SOAK_REPLIES)
        if (failure := self._corruption()) or not is_finalist:
            return failure
        running.note(soaked=True)
        return self._checks(after_soak=True)

    def _load(self, replies: int) -> None:
        aim_s = self._running.budget.soak_s * min(1.0, 2 * replies / policy.SOAK_REPLIES)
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

    def _suite(self, race: Race, most_rounds: float = math.inf) -> Race:
        """Run the items that racing asks for, and return the race as it then stands."""
        suite, rounds = self._study.suite, 0
        while suite and rounds < most_rounds and (names := race.next_items()):
            if not run_items(self._running, suite, names, should_stop=race.is_lost):
                break
            race, rounds = self._running.race(), rounds + 1
        return race

    def _divergence(self) -> None:
        """Read the divergence once for each settings, since a second boot reads the same."""
        has_been_read = any(trial.divergence for trial in self._earlier)
        compares = self._reference is not None and self._reference.divergence is not None and not has_been_read
        if self._study.probes.quality != "none" and (self._sets_the_standard or compares):
            with self._running.phase("divergence"):
                positions = policy.QUICK_POSITIONS if self._study.probes.quick else policy.POSITIONS
                self._running.note(divergence=self._probes.divergence(positions))

    def _set_the_standard(self) -> None:
        """Measure what other trials are judged by: every cell, the suite, and replies under overlap."""
        running, study = self._running, self._study
        if (suite := study.suite) is None:
            suite = self._probes.choose_suite(self._trial.checks)
            running.note(suite=suite)
        self._other_cells(is_racing=False)
        awaits_plain = self._reference is None and study.plain is not None
        if self._reference is None:
            send_further(running, running.race())
        if suite.items:
            self._standard_pass(suite, awaits_plain=awaits_plain)
        self._sweep()
        if self._reference is None and not awaits_plain:
            self._speeds.uncached()
        missing = policy.REFERENCE_REPLIES - flaws.overlapping_replies([self._trial])
        if not awaits_plain and missing > 0 and running.left_s > running.budget.batch_s:
            self._load(missing)

    def _standard_pass(self, suite: Suite, *, awaits_plain: bool) -> None:
        """Run the suite. Where plain settings will be the reference, the baseline runs it only if that is cheap."""
        running, study = self._running, self._study
        is_capped = study.goal.racing and not study.is_comparison
        total_s, started = running.budget.total_s if is_capped else math.inf, running.now()

        def is_too_long(done: list[Item]) -> bool:
            whole_pass_s = (running.now() - started) * len(suite.items) / len(done)
            return awaits_plain and whole_pass_s > policy.BASELINE_SHARE * total_s

        names = shuffled(study, suite.items)
        run_items(running, suite, names, within_s=policy.STANDARD_SHARE * total_s, should_stop=is_too_long)
