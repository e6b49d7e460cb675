"""The trial loop of one host: propose, boot, examine, store."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from autotune.analysis.revisions import at_revision
from autotune.errors import AutotuneError, DatabaseUnavailable, HostUnavailable, ServerDied
from autotune.records import Failure, Study, Trial, host_name
from autotune.report import wording
from autotune.search import Ask, Proposal, Wait, propose
from autotune.search.loader import may_be_loaders_fault, uses_fast_loader
from autotune.space import changes, describe
from autotune.store import StoredStudy
from autotune.study.fixes import Diagnosable, is_diagnosed
from autotune.trial.examine import examine
from autotune.trial.seams import Clock, Testbed

# Waits before each further attempt on a host or database at fault; 18 minutes in all, enough for it to restart.
BACK_OFF_S = (2, 4, 8, 15, 30, 60, 120, 240, 300, 300)
# Someone is usually watching the first boot, and would sooner have the error.
_FIRST_BOOT_RETRIES = 3
_WAIT_S = 1.0  # between looks at whether another host's trial has ended

Result = TypeVar("Result")


@dataclass(frozen=True)
class Watcher:
    """How the loop is followed. Once `stopping` is set, the trial in flight is interrupted and none begins."""

    changed: Callable[[], None] = lambda: None
    say: Callable[[str], None] = lambda text: None
    stopping: threading.Event = field(default_factory=threading.Event)
    paused_s: Callable[[], float] = lambda: 0.0  # for how long autotune has been suspended, in all


class _TrialClock:
    """The wall clock at a trial's start, and from then on the time for which autotune was awake."""

    def __init__(self, wall: Clock, paused_s: Callable[[], float]) -> None:
        self._wall, self._paused_in_all_s = wall, paused_s
        self._paused_before_s = paused_s()

    @property
    def paused_s(self) -> float:
        return self._paused_in_all_s() - self._paused_before_s

    def time(self) -> float:
        return self._wall.time() - self.paused_s

    def sleep(self, seconds: float, /) -> None:
        self._wall.sleep(seconds)


def run_trials(
    stored: StoredStudy, testbed: Testbed, clock: Clock, watcher: Watcher | None = None, *, only_tries: bool = False
) -> None:
    """Run trials on `testbed` until the study is done. Raises AutotuneError if this host cannot go on.

    With `only_tries` it ends where the search for new settings would go on.
    """
    stored.migrate()
    _Loop(stored, testbed, clock, watcher or Watcher(), only_tries).run()


def settle_lost_trials(stored: StoredStudy, host: str, recover: Callable[[], str | None]) -> list[Trial]:
    """Seal the host's lost trials. One in flight when the host went down is a suspect, and is returned as a crash."""
    lost = [trial for trial in stored.lost(stored.load()) if trial.host == host]
    if not lost:
        return []
    stored.migrate()
    boot_id, suspects = recover(), []
    for trial in lost:
        if trial.outcome == "interrupted" and boot_id and trial.host_boot_id not in (None, boot_id):
            advice = "These settings may have exhausted its memory; lower the memory share before you try them again."
            failure = Failure("the host went down during this trial", trial.stage, advice)
            trial = replace(trial, outcome="crashed", failure=failure)
            suspects.append(trial)
        stored.seal(replace(trial, host_boot_id=None) if trial.number == 0 else trial)
    return suspects


@dataclass(frozen=True)
class _Begun:
    """A trial that is recorded and not yet booted, with the study before it."""

    study: Study
    trial: Trial
    clock: _TrialClock


@dataclass(frozen=True)
class _Loop:
    """Runs one host's trials. A failure is charged to the settings, the host, the database or autotune itself."""

    stored: StoredStudy
    testbed: Testbed
    clock: Clock
    watcher: Watcher
    only_tries: bool

    def run(self) -> None:
        failures = 0
        while not self.watcher.stopping.is_set():
            try:
                step = self._retrying(self._begin_next)
                if step is None:
                    return
                if isinstance(step, Wait):
                    self.clock.sleep(_WAIT_S)
                else:
                    self._run_trial(step.study, step.trial, step.clock)
                failures = 0
            except HostUnavailable as error:
                self._back_off(error, failures)
                failures += 1

    def _retrying(self, work: Callable[[], Result]) -> Result:
        """Call `work`, again and again while the database is unavailable. It must be safe to repeat."""
        for wait_s in BACK_OFF_S:
            try:
                return work()
            except DatabaseUnavailable as error:
                if self.watcher.stopping.is_set():
                    raise
                self.watcher.say(f"{error.problem}. Trying again in {wait_s} s.")
                self.clock.sleep(wait_s)
        return work()

    def _begin_next(self) -> _Begun | Wait | None:
        host, clock = self.testbed.host, _TrialClock(self.clock, self.watcher.paused_s)
        started_at = clock.time()
        for suspect in settle_lost_trials(self.stored, host, lambda: self.testbed.recover()):
            if suspect.number == 0:
                raise self._baseline_failed(suspect)
            self.watcher.say(f"Trial {suspect.number}: {suspect.cause}, so it counts as a crash.")
        with self.stored.lock("trials"):
            study = self.stored.load()
            step = _next_step(study, host, self.clock.time())
            is_search = isinstance(step, Ask) or (isinstance(step, Trial) and step.purpose == "search")
            if self.only_tries and is_search:
                if self.stored.finished_at() is None:
                    return None  # it stays interrupted, for `resume` to go on with
                step = None
            if step is None and all(trial.outcome for trial in study.trials):
                self.stored.mark_finished(len(study.trials))
            if step is None or isinstance(step, Wait):
                return step
            trial = step if isinstance(step, Trial) else Trial(len(study.trials), {}, "search", host)
            fast_loader = uses_fast_loader(study, trial.purpose)
            trial = replace(trial, started_at=started_at, ended_at=clock.time(), fast_loader=fast_loader)
            trial = self.stored.begin(trial, sampled_from=study if isinstance(step, Ask) else None)
        trial = self.testbed.describe(trial)
        self.stored.save(trial)
        others = tuple(other for other in study.trials if other.number != trial.number)
        return _Begun(replace(study, trials=others), trial, clock)

    def _run_trial(self, study: Study, trial: Trial, clock: _TrialClock) -> None:
        def save(so_far: Trial) -> None:
            nonlocal trial
            trial = replace(so_far, ended_at=clock.time(), paused_s=clock.paused_s)
            # The probes need not wait for a database that is away, since the next save holds all of this one.
            with suppress(DatabaseUnavailable):
                # An outcome counts only once the server has outlived its probes.
                self.stored.save(replace(trial, outcome=None))
            self.watcher.changed()

        self.watcher.changed()
        try:
            with self.testbed.serve(study, trial) as server:
                booted = replace(trial, boot=server.boot(), spent_s={"boot": clock.time() - trial.started_at})
                trial = examine(study, booted, server, clock, save)
                trial = replace(trial, boot=server.boot())
                if trial.number == 0 and is_diagnosed(study) and isinstance(server, Diagnosable):
                    with_findings = server.diagnose()
                    self._retrying(lambda: self.stored.change(with_findings))
                    trial = replace(trial, settings=self.stored.header.baseline)  # which states any new knob
        except ServerDied as death:
            trial = replace(trial, outcome="crashed", failure=death.failure)
            if may_be_loaders_fault(study, trial):
                cause = f"{death.failure.cause.rstrip('.')}, with the fast weight loader"
                trial = replace(trial, outcome="interrupted", failure=replace(death.failure, cause=cause))
        except HostUnavailable as error:
            self._end(study, _interrupted(trial, str(error)), clock, final=False)
            raise
        except (Exception, SystemExit) as error:  # recorded, so that the trial does not pass for one that lost its host
            self._end(study, _after_own_fault(study, trial, error), clock)
            raise
        self._end(study, trial, clock)

    def _end(self, study: Study, trial: Trial, clock: _TrialClock, *, final: bool = True) -> None:
        trial = replace(trial, ended_at=clock.time(), paused_s=clock.paused_s)
        if self.watcher.stopping.is_set():
            # Stopping removes the server under the probes, so whatever they last saw says nothing of the settings.
            trial, final = replace(_interrupted(trial, "stopped"), host_boot_id=None), True
        elif trial.paused_s and trial.outcome in ("crashed", "damaged"):
            # A pause outlasts timeouts and drops connections, so the settings get another boot.
            trial = _interrupted(trial, f"autotune stood still for {trial.paused_s:.0f} s")
        unbootable = trial.outcome == "crashed" and trial.purpose == "baseline"
        if unbootable and trial.number > 0:
            # The same settings ran on another host.
            trial = replace(trial, outcome="interrupted")
        write = self.stored.seal if final else self.stored.save
        self._retrying(lambda: write(_without_spent_probabilities(study, trial)))
        self.watcher.changed()
        if unbootable:
            raise self._baseline_failed(trial)

    def _baseline_failed(self, trial: Trial) -> AutotuneError:
        failure, plain = trial.failure or Failure("unknown"), self.stored.header.plain
        advice = [failure.advice] if failure.advice else []
        whose = wording.capitalised(wording.baseline_name(self.stored.header))
        sets = changes(trial.settings, plain or {})
        if sets:
            words = " ".join(f"--set {describe({name: value})}" for name, value in sets.items())
            advice.append(f"To start from plain settings instead, add {words}.")
        advice.append("Fix the recipe and start a new study, or try again with `autotune study resume`.")
        return AutotuneError(
            f"{whose} failed on {host_name(trial.host)}, so there is nothing to compare with: "
            f"{failure.cause.rstrip('.')}. The log is {self.stored.log_file(trial.number)}. {' '.join(advice)}"
        )

    def _back_off(self, error: HostUnavailable, failures: int) -> None:
        if self.watcher.stopping.is_set():
            return
        has_booted = self._retrying(self.stored.load).reference is not None
        waits_s = BACK_OFF_S if has_booted else BACK_OFF_S[:_FIRST_BOOT_RETRIES]
        if failures >= len(waits_s):
            raise AutotuneError(
                f"Gave up on {host_name(self.testbed.host)} after {failures + 1} attempts: {str(error).rstrip('.')}. "
                "Nothing is lost; once that is fixed, run `autotune study resume`."
            ) from error
        self.watcher.say(f"{str(error).rstrip('.')}. Trying again in {waits_s[failures]} s.")
        self.clock.sleep(waits_s[failures])


def _next_step(study: Study, host: str, now: float) -> Trial | Ask | Wait | None:
    """Decide what `host` does next. The baseline runs first and alone, because it chooses the suite."""
    for trial in study.trials:
        if trial.outcome is None and trial.host == host:
            return trial  # this loop began it, and then the database or the host went away
    if not study.trials or study.trials[0].outcome in ("interrupted", "crashed"):
        return Trial(0, study.baseline, "baseline", host)
    if study.trials[0].outcome is None:
        return Wait()
    step = propose(study, host, now)
    return Trial(len(study.trials), step.settings, step.purpose, host) if isinstance(step, Proposal) else step


def _interrupted(trial: Trial, cause: str) -> Trial:
    return replace(trial, outcome="interrupted", failure=Failure(cause, trial.stage))


def _after_own_fault(study: Study, trial: Trial, error: BaseException) -> Trial:
    """Mark the trial interrupted, or crashed if autotune fails on its settings a second time, so the study goes on."""
    failure = Failure(f"autotune failed: {error!r}", trial.stage, kind="own")
    earlier = [other for other in study.trials if other.settings == trial.settings]
    has_failed_before = any(other.failure and other.failure.kind == "own" for other in earlier)
    if not has_failed_before or any(other.outcome == "measured" for other in earlier):
        return replace(trial, outcome="interrupted", failure=failure)
    advice = "The fault is autotune's, and the settings may be fine. The study's errors.log has the details."
    return replace(trial, outcome="crashed", failure=replace(failure, advice=advice))


def _without_spent_probabilities(study: Study, trial: Trial) -> Trial:
    """Drop a trial's bulky token probabilities once it has been compared with the final reference."""
    study = at_revision(study, trial.probe_revision)
    awaits_plain = study.plain is not None and not any(
        other.purpose == "reference" and other.outcome not in (None, "interrupted") for other in study.trials
    )
    if study.reference is None or awaits_plain or trial.purpose == "reference":
        return trial
    return replace(
        trial,
        items=tuple(replace(item, packed="") if item.packed else item for item in trial.items),
        divergence=trial.divergence and replace(trial.divergence, packed=""),
    )
