"""Boots a study's trials on one host, one at a time."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from autotune.engines import engine_for
from autotune.errors import HostUnavailable, InputError, ServerDied
from autotune.hosts.agent import machine, weights
from autotune.hosts.context import HostContext
from autotune.hosts.disturbance import UsualLoad
from autotune.hosts.host import Host
from autotune.hosts.job import new_name
from autotune.hosts.locking import host_lock
from autotune.hosts.memory import MemoryRecovery, peak_gib, rival
from autotune.launch import Launch
from autotune.launchers.backend import Backend
from autotune.launchers.caches import CompileCaches
from autotune.launchers.catalogue import value_of
from autotune.launchers.interrupts import uninterrupted
from autotune.launchers.log import Log
from autotune.launchers.post_mortem import Died
from autotune.launchers.preparation import Preparation, open_backend
from autotune.launchers.served import Served
from autotune.records import LaunchOptions, Pins
from autotune.secrets import Secrets


class Launcher:
    """Boots a study's trials on one host, one at a time, and says whose fault a failure is."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._context = backend, backend.context
        self._preparation = Preparation(backend)
        self._recoveries = [MemoryRecovery(node.context) for node in backend.nodes()]
        self._aborted = threading.Event()
        self._served: Served | None = None
        self._checkpoints: list[set[str]] = [set() for _ in backend.nodes()]
        self._booted: list[Launch] = []
        self._caches = CompileCaches(self._context.state_dir)
        self._usual = [UsualLoad() for _ in backend.nodes()]
        self._memory_faults: Counter[tuple[str, ...]] = Counter()

    def clean_up(self) -> None:
        """Remove whatever this study left on the host, but not the trials of its other live workers."""
        self._backend.clean_up()

    def prepare(self, launches: Iterable[Launch], pins: Pins | None) -> Pins:
        """Check the launches, fetch what they lack, and pin what their names resolve to.

        The first launch is the baseline's, and `pins` are an earlier run's.
        """
        launches = list(launches)
        self._preparation.check(launches)
        self.clean_up()
        self._caches.note_baseline(launches[0])
        share = _memory_share(launches[0])
        for node in self._backend.nodes()[: launches[0].nodes]:
            # A server that is to be paused still runs now. Each boot looks again.
            if not self._context.options.pause and (holder := rival(node.context.host, share)):
                raise InputError(self._context.secrets.scrub(holder))
        return self._preparation.pin(launches, pins)

    def abort(self) -> None:
        """From any thread: remove the running server at once. `serve` raises HostUnavailable from then on."""
        self._aborted.set()
        if served := self._served:
            with uninterrupted():
                served.abort()

    @contextmanager
    def serve(self, launch: Launch, *, trial: int, log: Path) -> Iterator[Served]:
        """Yield a ready server and remove it on exit, Ctrl-C included.

        Raises ServerDied if the settings are at fault and HostUnavailable if the machine is; a ServerFault
        from inside the block comes out as one of the two.
        """
        with closing(Log(log, self._context.secrets.scrub)) as written:
            try:
                with ExitStack() as stack:
                    yield self._boot_or_retry(stack, launch, trial, written)
            except Died as death:
                written.note(death.failure.cause)
                raise self._judge(death, launch) from None
            except HostUnavailable as error:
                written.note(str(error))
                raise HostUnavailable(self._context.secrets.scrub(str(error))) from None
            finally:
                self._forget_server()

    def _forget_server(self) -> None:
        """Keep what the next boot needs to know of the last."""
        served, self._served = self._served, None
        for rank, extremes in enumerate(served.extremes if served else ()):
            if extremes:
                host = self._backend.nodes()[rank].context.host
                self._recoveries[rank].last_peak_gib = peak_gib(extremes, host) or 0.0
                self._usual[rank] = self._usual[rank].after(extremes)

    def _boot_or_retry(self, stack: ExitStack, launch: Launch, trial: int, log: Log) -> Served:
        """A failure that the state of the caches may have caused gets one more boot."""
        folder = self._caches.folder_for(launch)
        try:
            return self._boot(stack, launch, trial, log, folder)
        except Died as death:
            blame = death.blame
            if blame not in ("cache", "cold") or (blame == "cold" and _has_fixed_kv_size(launch, death)):
                raise
        self._forget_server()
        if blame == "cold":
            log.note("A first compile takes memory that the next does not, so here is one more boot.")
            return self._boot(stack, launch, trial, log, folder)
        log.note("That looks like a stale compile cache, so here is one more boot on an empty one.")
        folder = self._caches.fresh_folder(launch)
        served = self._boot(stack, launch, trial, log, folder)
        self._caches.keep(launch, folder)
        return served

    def _boot(self, stack: ExitStack, launch: Launch, trial: int, log: Log, cache_folder: str | None) -> Served:
        engine, host = engine_for(launch.engine), self._context.host
        self._raise_if_aborted()
        self.clean_up()  # the last trial's server may have outlived a lost link
        pinned = self._preparation.pinned(launch)
        for rank, node in enumerate(self._backend.nodes()[: launch.nodes]):
            self._checkpoints[rank] |= {found.host_path for found in node.locations(pinned) if found.host_path}
            node.context.host.call(weights.drop_pages, sorted(self._checkpoints[rank]))
            self._recoveries[rank].wait(engine.memory_share(launch), self._raise_if_aborted)
        revisions = self._preparation.revisions(launch)
        address = self._backend.address(pinned)
        edited = engine.for_trial(pinned, host=address, port=host.call(machine.free_port), revisions=revisions)
        log.note(edited.script())
        if cache_folder:
            log.note(f"Its compile cache is autotune/{cache_folder}, in vLLM's cache folder.")
        self._served = served = Served(
            self._backend, edited, name=new_name(trial), cache_folder=cache_folder, log=log, usual=self._usual
        )
        if self._aborted.is_set():  # too early for `abort` to have seen this server
            served.aborted.set()
        stack.enter_context(served.session(engine.port_of(launch)))
        self._booted.append(launch)
        return served

    def _raise_if_aborted(self) -> None:
        if self._aborted.is_set():
            raise HostUnavailable(f"The trial on {self._context.host} was stopped.")

    def _judge(self, death: Died, launch: Launch) -> Exception:
        failure, is_machines = death.failure, death.blame == "machine"
        if death.blame == "memory":
            self._memory_faults[launch.argv] += 1
            shares = [_memory_share(other) or 0.0 for other in self._booted]
            asks_more = bool(shares) and (_memory_share(launch) or 0.0) > max(shares)
            is_machines = not (asks_more and self._memory_faults[launch.argv] > 1)
        if is_machines:
            return HostUnavailable(f"On {self._context.host}: {failure.cause.rstrip('.')}. {failure.advice}")
        if any(_agree(launch, other, failure.blames) for other in self._booted):
            failure = replace(failure, blames=())  # those very values have booted, so they are not the whole story
        return ServerDied(replace(failure, cause=self._context.secrets.scrub(failure.cause)))


def _memory_share(launch: Launch) -> float | None:
    return engine_for(launch.engine).memory_share(launch)


def _agree(one: Launch, other: Launch, knobs: Iterable[str]) -> bool:
    return all(value_of(one, knob) == value_of(other, knob) for knob in knobs)


def _has_fixed_kv_size(launch: Launch, death: Died) -> bool:
    """Whether the KV cache that did not fit has a stated size, which no compile can have shrunk."""
    return "KV cache" in death.failure.cause and value_of(launch, "--kv-cache-memory-bytes") is not None


@contextmanager
def open_launcher(
    host: Host,
    options: LaunchOptions,
    *,
    study_uid: str,
    state_dir: Path,
    secrets: Secrets,
    say: Callable[[str], None],
    study_name: str = "",
) -> Iterator[Launcher]:
    """Holds the host's lock, and with sparkrun that of each node."""
    with ExitStack() as stack:
        backend = stack.enter_context(open_backend(HostContext(host, options, secrets, study_uid, state_dir, say)))
        for node in backend.nodes():
            stack.enter_context(host_lock(node.context, study_name or study_uid))
        enter_first_folder(host, state_dir, or_else_record=True)
        launcher = Launcher(backend)
        stack.callback(launcher.abort)  # a second Ctrl-C leaves the block before a trial's own thread has tidied up
        yield launcher


def enter_first_folder(host: Host, state_dir: Path, *, or_else_record: bool = False) -> None:
    """Work where the study began, so that a recipe's relative paths mean the same after a resume from elsewhere."""
    note = state_dir / "launched-from"
    with suppress(OSError):
        if host.is_local and note.is_file():
            host.account["cwd"] = host.call(machine.enter, note.read_text())
        elif host.is_local and or_else_record:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(host.account["cwd"])


def clean_up(host: Host, options: LaunchOptions, *, study_uid: str, state_dir: Path) -> None:
    """As `Launcher.clean_up`, without the lock, so that it works while another study has the host."""
    with open_backend(HostContext(host, options, Secrets(), study_uid, state_dir)) as backend:
        backend.clean_up()
