"""Start a study, or take one up again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.errors import AutotuneError, InputError
from autotune.recipes import read_source
from autotune.records import Goal, Study
from autotune.report.progress import Progress
from autotune.report.wording import count, duration
from autotune.secrets import Secrets, hide_password
from autotune.store import Store, StoredStudy
from autotune.store.catalogue import name_taken, remember
from autotune.study.detach import detach
from autotune.study.loop import Watcher
from autotune.study.machine import label_of
from autotune.study.mirroring import mirror_of
from autotune.study.options import Options
from autotune.study.plan import shell_of
from autotune.study.setup import Draft, distinct_launches, first_free
from autotune.study.testbed import HostTestbed, open_testbeds
from autotune.study.workers import run_workers


class RunFailed(AutotuneError):
    """A study could not go on. What it has measured so far is stored."""

    def __init__(self, message: str, stored: StoredStudy) -> None:
        super().__init__(message)
        self.stored = stored


@dataclass(frozen=True)
class _Run:
    stored: StoredStudy
    options: Options
    lifted: Mapping[str, str]
    progress: Progress

    def go(self, testbeds: Sequence[HostTestbed]) -> None:
        if self.options.detach:
            return
        try:
            with self._watched() as watcher:
                run_workers(self.stored, testbeds, watcher)
        except AutotuneError as error:
            raise RunFailed(str(error), self.stored) from error

    def hand_over(self) -> StoredStudy:
        """Called once the hosts' locks are free again."""
        if self.options.detach:
            detach(self.stored, self.options, self.lifted)
        return self.stored

    @contextmanager
    def _watched(self) -> Iterator[Watcher]:
        stored, progress = self.stored, self.progress
        mirrored = -1

        def changed() -> None:
            nonlocal mirrored
            study = stored.load()
            progress.update(study)
            if mirrored != (ended := sum(trial.outcome is not None for trial in study.trials)):
                mirrored = ended
                mirror.nudge()

        progress.update(stored.load())
        with mirror_of(stored, self.options.tracking_uri, progress.say) as mirror:
            yield Watcher(changed, progress.say)


def start(draft: Draft, progress: Progress) -> StoredStudy:
    """Nothing is stored until every host is ready, so bad input leaves no study behind."""
    store = Store.open(draft.options.storage)
    names = store.names()
    if draft.options.name in names:
        raise name_taken(draft.study.name)
    study = replace(draft.study, name=first_free(draft.study.name, names))
    for note in study.notes:
        progress.say(note)
    for command in dict.fromkeys(command for launch in distinct_launches(study) for command in shell_of(launch)):
        progress.say(f"The recipe runs, {command}")
    with open_testbeds(study, draft.secrets, progress.say) as testbeds:
        pins = {testbed.host: testbed.prepare() for testbed in testbeds}
        run = _Run(store.create(replace(study, pins=pins), draft.secrets), draft.options, draft.lifted, progress)
        progress.say(f"Study {study.name}: {_limits(study.goal)}. Its logs are in {run.stored.folder / 'logs'}")
        run.go(testbeds)
    return run.hand_over()


def resume(stored: StoredStudy, options: Options, progress: Progress) -> StoredStudy:
    """Limits in `options` are new totals. Its hosts join the study for this run, in place of the stored ones."""
    study = stored.load()
    goal = _extended(study, options)
    if study.state == "finished" and goal == study.goal and not stored.lost(study):
        progress.say(f"Study {study.name} is finished. To extend it, give a higher --trials or --budget.")
        with mirror_of(stored, options.tracking_uri, progress.say):
            return stored
    lifted = _secrets_still_on_disk(study)
    secrets = Secrets(lifted)
    stored.scrub = secrets.scrub
    here = replace(study, launch=options.launch_options(study.launch))
    _refuse_a_second_worker(stored, here)
    remember(stored)
    with open_testbeds(here, secrets, progress.say) as testbeds:
        pins = {testbed.host: testbed.prepare() for testbed in testbeds}
        if goal != study.goal:
            stored.mark_finished(None)
        stored.change(
            lambda header: replace(
                header,
                goal=goal if goal != study.goal else header.goal,
                probes=options.probe_options(header.probes),
                launch=replace(here.launch, hosts=header.launch.hosts),
                pins={**header.pins, **pins},
                tracking_uri=hide_password(options.tracking_uri) if options.tracking_uri else header.tracking_uri,
            )
        )
        progress.say(f"Study {study.name}: {_limits(goal)}; resuming after {count(study.boots, 'trial')}.")
        run = _Run(stored, options, lifted, progress)
        run.go(testbeds)
    return run.hand_over()


def _limits(goal: Goal) -> str:
    limits = [goal.trials and count(goal.trials, "trial"), goal.budget_s and duration(goal.budget_s)]
    return "up to " + " or ".join(limit for limit in limits if limit)


def _extended(study: Study, options: Options) -> Goal:
    if options.trials is None and options.budget is None:
        return study.goal
    for flag, total, spent, shown in (
        ("--trials", options.trials, study.boots, count(study.boots, "trial")),
        ("--budget", options.budget, study.elapsed_s, duration(study.elapsed_s)),
    ):
        if total is not None and total < spent:
            raise InputError(f"{flag} is the study's total, and {study.name} has already spent {shown}. Give more.")
    # A finished study may have used up the limit that is not given, which would then end it again at once.
    kept = Goal() if study.state == "finished" else study.goal
    return replace(study.goal, trials=options.trials or kept.trials, budget_s=options.budget or kept.budget_s)


def _secrets_still_on_disk(study: Study) -> dict[str, str]:
    """The store holds no secret. One that a recipe gave comes from that file again, or else from the environment."""
    lifted: dict[str, str] = {}
    for source in study.sources.values():
        if "$" in source.text and Path(source.origin).is_absolute():
            with suppress(InputError):
                lifted |= read_source(source.origin)[1]
    return lifted


def _refuse_a_second_worker(stored: StoredStudy, study: Study) -> None:
    labels = [label_of(study, host) for host in study.launch.hosts]
    for worker in stored.live_workers():
        if worker.host in labels and worker.is_local(stored.folder):
            raise AutotuneError(
                f"Study {study.name} is already running on {worker.host} (process {worker.pid}). Follow it with "
                f"`autotune study status {study.name}`, or end it with `autotune study stop {study.name}`."
            )
