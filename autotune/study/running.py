"""Start a study, or take one up again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from autotune.errors import AutotuneError, InputError
from autotune.recipes import without_secrets
from autotune.records import Goal, LaunchOptions, Pins, Study
from autotune.report.progress import Progress
from autotune.report.wording import count
from autotune.secrets import REFERENCE, Secrets, hide_password, is_secret_name
from autotune.sources import secrets_again
from autotune.sources.snapshots import make_snapshots, remove_snapshots
from autotune.store import Store, StoredStudy
from autotune.store.catalogue import name_taken, remember
from autotune.study import stopping, unattended
from autotune.study.consent import Consent
from autotune.study.deadline import TimeIsUp, clock_time, hard_stop, has_passed, with_time_to_clean_up
from autotune.study.detach import detach
from autotune.study.earlier_study import earlier_study, succeeding
from autotune.study.limits import describe_limits, extended
from autotune.study.loop import Watcher
from autotune.study.machine import label_of
from autotune.study.mirroring import Mirror
from autotune.study.options import Options
from autotune.study.plan import shell_of
from autotune.study.setup import NewStudy, ask_engines, distinct_launches, first_free
from autotune.study.testbed import HostTestbed, open_testbeds
from autotune.study.workers import run_workers

_EXTEND = "To extend it, give --until, or a higher --trials or --budget."


class RunFailed(AutotuneError):
    """A study could not go on. What it has measured so far is stored."""

    def __init__(self, message: str, stored: StoredStudy) -> None:
        super().__init__(message)
        self.stored = stored


@dataclass(frozen=True)
class _Run:
    """One stretch of a stored study on hosts that are ready, in this process or in a detached one."""

    stored: StoredStudy
    options: Options
    given_secrets: Mapping[str, str]
    progress: Progress
    only_tries: bool = False

    def in_the_foreground(self, testbeds: Sequence[HostTestbed], afterwards: ExitStack) -> None:
        """Run the trials. `afterwards` restores containers, runs --on-end and mirrors, once the hosts are free."""
        stored, say = self.stored, self.progress.say
        unattended.remember_on_end(stored, self.options.on_end)
        if self.options.detach:
            return
        self.progress.update(stored.load())
        afterwards.enter_context(self._failing_with_the_study())
        mirror = afterwards.enter_context(Mirror(stored, self.options.tracking_uri, say))
        afterwards.enter_context(unattended.borrowed(stored, self.options.hosts or stored.header.launch.hosts, say))
        self._run_in_time(testbeds, self._watcher(mirror))

    def in_the_background(self) -> StoredStudy:
        """Hand the run to a detached process, if that was asked for. Call it once the hosts' locks are free."""
        if self.options.detach:
            detach(self.stored, self.options, self.given_secrets, only_tries=self.only_tries)
        return self.stored

    def _run_in_time(self, testbeds: Sequence[HostTestbed], watcher: Watcher) -> None:
        try:
            with hard_stop(lambda: self.stored.header.goal):
                run_workers(self.stored, testbeds, watcher, only_tries=self.only_tries)
        except TimeIsUp as cut_off:
            study = self.stored.load()
            if study.reference is None:
                raise AutotuneError(
                    f"{cut_off} Your recipe was not measured by then. Go on with `autotune study resume --until TIME`."
                ) from None
            self.progress.say(str(cut_off))
            self.stored.mark_finished(len(study.trials))

    @contextmanager
    def _failing_with_the_study(self) -> Iterator[None]:
        try:
            yield
        except AutotuneError as error:
            raise RunFailed(str(error), self.stored) from error

    def _watcher(self, mirror: Mirror) -> Watcher:
        mirrored = -1

        def changed() -> None:
            nonlocal mirrored
            study = self.stored.load()
            unattended.keep_time_for_hand_back(self.stored, study)
            ended = sum(trial.outcome is not None for trial in study.trials)
            if ended != mirrored:
                mirrored = ended
                mirror.nudge()
            self.progress.update(study)

        return Watcher(changed, self.progress.say)


def start(new: NewStudy, progress: Progress, consent: Consent) -> StoredStudy:
    """Store a new study and run it.

    Nothing is stored until every host is ready, so bad input leaves no study behind.
    """
    store = Store.open(new.options.storage)
    names = store.names()
    if new.options.name in names:
        raise name_taken(new.study.name)
    goal = _in_time(with_time_to_clean_up(new.study.goal))
    earlier = earlier_study(new.options)
    for command in dict.fromkeys(command for launch in distinct_launches(new.study) for command in shell_of(launch)):
        progress.say(f"The recipe runs, {command}")
    consent.to_host_access(replace(new.study, launch=_to_store(new.study.launch)), new.options.on_end)
    unattended.check(new.study.launch, progress.say)
    sources, host = new.study.sources.values(), new.study.launch.hosts[0]
    with ExitStack() as unless_stored:
        unless_stored.callback(remove_snapshots, sources, host, progress.say)
        with _before_any_trial(goal):
            make_snapshots(sources, host, progress.say)
            new = ask_engines(new, progress.say)
        name, launch = first_free(new.study.name, names), _to_store(new.study.launch)
        study = succeeding(replace(new.study, name=name, goal=goal, launch=launch), earlier)
        for note in (*study.notes, *(sentence for workload in study.probes.workloads for sentence in workload.about)):
            progress.say(note)
        with ExitStack() as afterwards, open_testbeds(study, new.secrets, progress.say) as testbeds:
            stored = store.create(replace(study, pins=_prepare(testbeds, goal)), new.secrets)
            unless_stored.pop_all()
            progress.say(f"Study {study.name}: {describe_limits(goal)}. Its logs are in {stored.folder / 'logs'}")
            run = _Run(stored, new.options, new.lifted, progress)
            run.in_the_foreground(testbeds, afterwards)
    return run.in_the_background()


def resume(stored: StoredStudy, options: Options, progress: Progress, consent: Consent) -> StoredStudy:
    """Go on with a stored study.

    Limits in `options` are new totals. Its hosts join the study for this run, in place of the stored ones.
    """
    study = stored.load()
    goal = extended(study, options)
    is_over = has_passed(goal) or (study.state == "finished" and not stored.lost(study))
    if goal != study.goal or not is_over or study.state == "running":
        return take_up(stored, goal, options, progress, consent)
    # The owner was promised the host by `until`, so only new limits take it again.
    stopping.tidy_up(stored, progress.say)
    if study.state == "finished":
        progress.say(f"Study {study.name} is finished. {_EXTEND}")
    elif study.reference is None:
        raise InputError(f"The time for {study.name} ran out before your recipe was measured. {_EXTEND}")
    else:
        stored.mark_finished(len(study.trials))
        progress.say(f"Study {study.name} was to be done by {clock_time(goal.until or 0)}, so it ends here. {_EXTEND}")
    with Mirror(stored, options.tracking_uri, progress.say):
        return stored


def take_up(
    stored: StoredStudy,
    goal: Goal,
    options: Options,
    progress: Progress,
    consent: Consent,
    *,
    edit: Callable[[Study], Study] = lambda study: study,
    only_tries: bool = False,
) -> StoredStudy:
    """Run a stored study towards `goal`. That, `edit` and the options are stored only once every host is ready."""
    study = stored.load()
    given_secrets: dict[str, str] = {}
    for source in study.sources.values():
        given_secrets |= secrets_again(source, study.launch.hosts[0])
    secrets = Secrets(given_secrets)
    stored.scrub = secrets.scrub
    here = replace(edit(study), launch=_to_store(options.launch_options(study.launch)))
    _refuse_a_second_worker(stored, here)
    stored.check_writable()
    consent.to_host_access(here)
    if not options.pause:
        consent.to_pausing_again(here.launch)
    remember(stored)
    with (
        _or_else_tidy_up(stored, progress.say),
        ExitStack() as afterwards,
        open_testbeds(here, secrets, progress.say) as testbeds,
    ):
        _refuse_lost_secrets(here, secrets)
        unattended.check(here.launch, progress.say, is_new=False)
        pins = _prepare(testbeds, _in_time(goal))
        if goal != study.goal and not only_tries:
            stored.mark_finished(None)
        stored.change(
            lambda header: replace(
                edit(header),
                goal=goal if goal != study.goal else header.goal,
                probes=options.probe_options(header.probes),
                launch=replace(here.launch, hosts=header.launch.hosts),
                pins={**header.pins, **pins},
                tracking_uri=hide_password(options.tracking_uri) if options.tracking_uri else header.tracking_uri,
            )
        )
        aim = "for your try" if only_tries else describe_limits(goal)
        progress.say(f"Study {study.name}: {aim}; resuming after {count(study.boots, 'trial')}.")
        run = _Run(stored, options, given_secrets, progress, only_tries)
        run.in_the_foreground(testbeds, afterwards)
    return run.in_the_background()


def _refuse_lost_secrets(study: Study, secrets: Secrets) -> None:
    """Raise InputError if a knob's value needs a secret that is no longer known.

    A knob that is only a secret can be left out. One with a hole in it would be another setting than before.
    """
    for knob, value in {**study.fixed, **study.baseline}.items():
        if not isinstance(value, str) or REFERENCE.fullmatch(value):
            continue
        for name in REFERENCE.findall(value):
            if is_secret_name(name) and not secrets.get(name) and not study.launch.untrusted:
                raise InputError(
                    f"The value that --set gave {knob} holds a secret, and secrets are never stored. "
                    f"Export it as {name}, and run the command again."
                )


def _in_time(goal: Goal) -> Goal:
    if goal.until and has_passed(goal):
        raise InputError(f"until: {clock_time(goal.until)} leaves no time for a trial. Give a later time.")
    return goal


def _prepare(testbeds: Sequence[HostTestbed], goal: Goal) -> dict[str, Pins]:
    with _before_any_trial(goal):
        return {testbed.host: testbed.prepare() for testbed in testbeds}


@contextmanager
def _before_any_trial(goal: Goal) -> Iterator[None]:
    try:
        with hard_stop(lambda: goal):
            yield
    except TimeIsUp as cut_off:
        raise AutotuneError(
            f"{cut_off} The image and weights were not ready by then, so no trial ran. "
            "Finished downloads are kept; run the command again with a later --until."
        ) from None


def _to_store(launch: LaunchOptions) -> LaunchOptions:
    """Return the options with any token in --on-end masked.

    The --on-end command may hold a token. The store has it masked, only to be shown.
    """
    return replace(launch, on_end=launch.on_end and Secrets().scrub(without_secrets(launch.on_end)[0]))


@contextmanager
def _or_else_tidy_up(stored: StoredStudy, say: Callable[[str], None]) -> Iterator[None]:
    """Clean up after a killed run if the block fails.

    A killed run may have left the owner's server paused, and a resume that does not get going still owes it.
    """
    try:
        yield
    except (AutotuneError, KeyboardInterrupt) as error:
        if not isinstance(error, RunFailed):
            with suppress(AutotuneError):  # the first error is the one to tell
                if not stored.live_workers():
                    stopping.tidy_up(stored, say)
        raise


def _refuse_a_second_worker(stored: StoredStudy, study: Study) -> None:
    labels = [label_of(study, host) for host in study.launch.hosts]
    for worker in stored.live_workers():
        if worker.host in labels and worker.is_local(stored.folder):
            raise AutotuneError(
                f"Study {study.name} is already running on {worker.host} (process {worker.pid}). Follow it with "
                f"`autotune study status {study.name}`, or end it with `autotune study stop {study.name}`."
            )
