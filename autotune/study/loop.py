"""The trial loop of one host: propose, boot, examine, store."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from autotune.errors import AutotuneError, HostUnavailable, ServerDied
from autotune.records import Failure, Study, Trial, host_name
from autotune.search import Proposal, Wait, propose
from autotune.space import changes, describe
from autotune.store import StoredStudy
from autotune.study.examine import examine
from autotune.study.seams import Clock, Testbed

# Pauses before each further attempt on a machine at fault; about 20 minutes in all, enough for it to restart.
BACK_OFF_S = (2, 4, 8, 15, 30, 60, 120, 240, 300, 300)
# Someone is usually watching the first boot, and would sooner have the error.
_FIRST_BOOT_RETRIES = 3
_WAIT_S = 1.0


@dataclass(frozen=True)
class Watcher:
    """Whoever follows the loop. Once `stopping` is set, the trial in flight is interrupted and none begins."""

    changed: Callable[[], None] = lambda: None
    say: Callable[[str], None] = lambda text: None
    stopping: threading.Event = field(default_factory=threading.Event)


def run_trials(stored: StoredStudy, testbed: Testbed, clock: Clock, watcher: Watcher | None = None) -> None:
    """Run trials on `testbed` until the study is done. Raises AutotuneError if this host cannot go on."""
    _Loop(stored, testbed, clock, watcher or Watcher()).run()


def settle_lost_trials(stored: StoredStudy, host: str, recover: Callable[[], str | None]) -> list[Trial]:
    """Seal the host's lost trials. One in flight when the host went down is a suspect, and is returned as a crash."""
    if not (lost := [trial for trial in stored.lost(stored.load()) if trial.host == host]):
        return []
    boot_id, suspects = recover(), []
    for trial in lost:
        if trial.outcome == "interrupted" and boot_id and trial.host_boot_id not in (None, boot_id):
            advice = "These settings may have exhausted its memory; lower the memory share before you try them again."
            failure = Failure("the host went down during this trial", trial.stage, advice)
            suspects.append(trial := replace(trial, outcome="crashed", failure=failure))
        stored.seal(replace(trial, host_boot_id=None) if trial.number == 0 else trial)
    return suspects


class _Loop:
    def __init__(self, stored: StoredStudy, testbed: Testbed, clock: Clock, watcher: Watcher) -> None:
        self._stored, self._testbed, self._clock, self._watcher = stored, testbed, clock, watcher

    def run(self) -> None:
        setbacks = 0
        while not self._watcher.stopping.is_set():
            try:
                if not self._step():
                    return
                setbacks = 0
            except HostUnavailable as error:
                self._back_off(error, setbacks)
                setbacks += 1

    def _step(self) -> bool:
        started_at = self._clock.time()
        for suspect in settle_lost_trials(self._stored, self._testbed.host, lambda: self._testbed.recover()):
            if suspect.number == 0:
                raise self._baseline_failed(suspect)
            self._watcher.say(f"Trial {suspect.number}: {suspect.cause}, so it counts as a crash.")
        with self._stored.lock("trials"):
            study = self._stored.load()
            step = _next_step(study, self._testbed.host)
            if isinstance(step, Trial):
                step = self._testbed.describe(replace(step, started_at=started_at, ended_at=self._clock.time()))
                self._stored.begin(step)
            elif step is None and all(trial.outcome for trial in study.trials):
                self._stored.mark_finished(len(study.trials))
        if isinstance(step, Trial):
            self._run_trial(replace(study, trials=tuple(t for t in study.trials if t.number != step.number)), step)
        elif step is not None:
            self._clock.sleep(_WAIT_S)
        return step is not None

    def _run_trial(self, study: Study, trial: Trial) -> None:
        def save(so_far: Trial) -> None:
            nonlocal trial
            trial = replace(so_far, ended_at=self._clock.time())
            # An outcome counts only once the server has outlived its probes.
            self._stored.save(replace(trial, outcome=None))
            self._watcher.changed()

        self._watcher.changed()
        try:
            with self._testbed.serve(study, trial) as server:
                booted = replace(trial, boot=server.boot(), spent_s={"boot": self._clock.time() - trial.started_at})
                trial = examine(study, booted, server, self._clock, save)
                trial = replace(trial, boot=server.boot(), readings=server.readings())
        except ServerDied as death:
            trial = replace(trial, outcome="crashed", failure=death.failure)
        except HostUnavailable as error:
            self._end(study, _interrupted(trial, str(error)), final=False)
            raise
        except Exception as error:  # recorded, so that the trial does not pass for one that lost its host
            self._end(study, _interrupted(trial, f"autotune failed: {error!r}"))
            raise
        self._end(study, trial)

    def _end(self, study: Study, trial: Trial, *, final: bool = True) -> None:
        if self._watcher.stopping.is_set():
            # Stopping removes the server under the probes, so whatever they last saw says nothing of the settings.
            trial, final = replace(_interrupted(trial, "stopped"), host_boot_id=None), True
        unbootable = trial.outcome == "crashed" and trial.purpose == "baseline"
        if unbootable and trial.number > 0:
            # The same settings ran on another host.
            trial = replace(trial, outcome="interrupted")
        trial = _without_spent_logprobs(study, replace(trial, ended_at=self._clock.time()))
        (self._stored.seal if final else self._stored.save)(trial)
        self._watcher.changed()
        if unbootable:
            raise self._baseline_failed(trial)

    def _baseline_failed(self, trial: Trial) -> AutotuneError:
        failure, plain = trial.failure or Failure("unknown"), self._stored.header.plain
        advice = [failure.advice] if failure.advice else []
        if plain and (sets := changes(trial.settings, plain)):
            words = " ".join(f"--set {describe({name: value})}" for name, value in sets.items())
            advice.append(f"To start from plain settings instead, add {words}.")
        return AutotuneError(
            f"The baseline failed on {host_name(trial.host)}, so there is nothing to compare with: "
            f"{failure.cause.rstrip('.')}. The log is {self._stored.log_file(trial.number)}. "
            f"{' '.join([*advice, 'Fix the recipe and start a new study,'])} or try again with `autotune study resume`."
        )

    def _back_off(self, error: HostUnavailable, setbacks: int) -> None:
        if self._watcher.stopping.is_set():
            return
        pauses = BACK_OFF_S if self._stored.load().reference else BACK_OFF_S[:_FIRST_BOOT_RETRIES]
        if setbacks >= len(pauses):
            raise AutotuneError(
                f"Gave up on {host_name(self._testbed.host)} after {setbacks + 1} attempts: {str(error).rstrip('.')}. "
                "Nothing is lost; once that is fixed, run `autotune study resume`."
            ) from error
        self._watcher.say(f"{str(error).rstrip('.')}. Trying again in {pauses[setbacks]} s.")
        self._clock.sleep(pauses[setbacks])


def _next_step(study: Study, host: str) -> Trial | Wait | None:
    """The baseline comes first, and alone: it chooses the suite and gives the reference."""
    if not study.trials or study.trials[0].outcome in ("interrupted", "crashed"):
        return Trial(0, study.baseline, "baseline", host)
    if study.trials[0].outcome is None:
        return Wait()
    step = propose(study, host)
    return Trial(len(study.trials), step.settings, step.purpose, host) if isinstance(step, Proposal) else step


def _interrupted(trial: Trial, cause: str) -> Trial:
    return replace(trial, outcome="interrupted", failure=Failure(cause, trial.stage))


def _without_spent_logprobs(study: Study, trial: Trial) -> Trial:
    """Logprobs are bulky, and of no more use in a trial that was scored against the study's final reference."""
    awaits_plain = study.plain is not None and not any(
        other.purpose == "reference" and other.outcome not in (None, "interrupted") for other in study.trials
    )
    if study.reference is None or awaits_plain or trial.purpose == "reference":
        return trial
    items = tuple(replace(item, logprobs=()) if item.logprobs else item for item in trial.items)
    return replace(trial, items=items, checks=tuple(replace(check, logprobs=()) for check in trial.checks))
