"""Boots a study's trials on one host, one at a time."""

from __future__ import annotations

import secrets as randomness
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
from autotune.hosts.host import Host
from autotune.hosts.job import new_name
from autotune.hosts.locking import host_lock
from autotune.hosts.memory import MemoryRecovery, rival
from autotune.launchers.backend import Backend
from autotune.launchers.log import Log
from autotune.launchers.preparation import Preparation, open_backend
from autotune.launchers.served import Died, Served
from autotune.recipes.launch import Launch
from autotune.records import LaunchOptions, Pins
from autotune.secrets import Secrets


class Launcher:
    """Boots a study's trials on one host, one at a time, and says whose fault a failure is."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._context = backend, backend.context
        self._preparation = Preparation(backend)
        self._recoveries = [MemoryRecovery(context) for context in backend.contexts()]
        self._aborted = threading.Event()
        self._served: Served | None = None
        self._checkpoints: set[str] = set()
        self._largest_share: float | None = None  # of those that booted
        self._memory_faults: Counter[tuple[str, ...]] = Counter()

    def clean_up(self) -> None:
        """Remove whatever this study left on the host, but not the trials of its other live workers."""
        self._backend.clean_up()

    def prepare(self, launches: Iterable[Launch], pins: Pins | None) -> Pins:
        """Check the launches, fetch what they lack, and pin images and revisions; `pins` are an earlier run's."""
        launches = list(launches)
        self._preparation.check(launches)
        self.clean_up()
        share = engine_for(launches[0].engine).memory_share(launches[0]) if launches else None
        for context in self._backend.contexts():
            # A server that is to be paused still runs now. Each boot looks again.
            if not context.options.pause and (holder := rival(context.host, share)):
                raise InputError(context.secrets.scrub(holder))
        return self._preparation.pin(launches, pins)

    def abort(self) -> None:
        """From any thread: remove the running server at once. `serve` raises HostUnavailable from then on."""
        self._aborted.set()
        if served := self._served:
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
                if served := self._served:
                    self._recoveries[0].last_peak_gib = served.readings().peak_memory_gib or 0.0
                    for worker in self._recoveries[1:]:
                        worker.last_peak_gib = self._recoveries[0].last_peak_gib
                self._served = None

    def _boot_or_retry(self, stack: ExitStack, launch: Launch, trial: int, log: Log) -> Served:
        try:
            return self._boot(stack, launch, trial, log)
        except Died as death:
            if death.blame != "cache":
                raise
        log.note("That looks like a stale compile cache, so here is one more boot on an empty one.")
        self._recoveries[0].last_peak_gib = (self._served and self._served.readings().peak_memory_gib) or 0.0
        fresh = f"{engine_for(launch.engine).compile_cache_key(launch)}-{randomness.token_hex(3)}"
        served = self._boot(stack, launch, trial, log, fresh)
        with suppress(OSError):  # the stale folder may be root's, so it is passed over from now on, not deleted
            self._cache_note(launch).parent.mkdir(parents=True, exist_ok=True)
            self._cache_note(launch).write_text(fresh)
        return served

    def _cache_note(self, launch: Launch) -> Path:
        return self._context.state_dir / "compile-caches" / engine_for(launch.engine).compile_cache_key(launch)

    def _boot(self, stack: ExitStack, launch: Launch, trial: int, log: Log, cache_key: str | None = None) -> Served:
        engine, host, note = engine_for(launch.engine), self._context.host, self._cache_note(launch)
        share = engine.memory_share(launch)
        self._raise_if_aborted()
        self.clean_up()  # the last trial's server may have outlived a lost link
        pinned = self._preparation.pinned(launch)
        self._checkpoints |= {location.host_path for location in self._backend.locations(pinned) if location.host_path}
        host.call(weights.drop_pages, sorted(self._checkpoints))
        for recovery in self._recoveries:
            recovery.wait(share, self._raise_if_aborted)
        revisions = self._preparation.revisions(launch)
        address = self._backend.address(pinned)
        edited = engine.for_trial(pinned, host=address, port=host.call(machine.free_port), revisions=revisions)
        cache_key = cache_key or (note.read_text() if note.is_file() else "") or note.name
        log.note(edited.script())
        self._served = served = Served(
            self._backend, edited, name=new_name(trial), port=engine.port_of(edited), cache_key=cache_key, log=log
        )
        self._raise_if_aborted()
        stack.enter_context(served.session(engine.port_of(launch)))
        self._largest_share = max(share or 0.0, self._largest_share or 0.0)
        return served

    def _raise_if_aborted(self) -> None:
        if self._aborted.is_set():
            raise HostUnavailable(f"The trial on {self._context.host} was stopped.")

    def _judge(self, death: Died, launch: Launch) -> Exception:
        failure, at_fault = death.failure, death.blame == "machine"
        if death.blame == "memory":
            self._memory_faults[launch.argv] += 1
            share = engine_for(launch.engine).memory_share(launch) or 0.0
            asks_more = self._largest_share is not None and share > self._largest_share
            at_fault = not (asks_more and self._memory_faults[launch.argv] > 1)
        if at_fault:
            return HostUnavailable(f"On {self._context.host}: {failure.cause.rstrip('.')}. {failure.advice}")
        return ServerDied(replace(failure, cause=self._context.secrets.scrub(failure.cause)))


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
        for context in backend.contexts():
            stack.enter_context(host_lock(context, study_name or study_uid))
        if host.is_local:
            _work_where_it_began(host, state_dir / "launched-from")
        yield Launcher(backend)


def _work_where_it_began(host: Host, note: Path) -> None:
    """So that a recipe's relative paths mean the same after a resume from another folder."""
    with suppress(OSError):
        if note.is_file():
            host.account["cwd"] = host.call(machine.enter, note.read_text())
        else:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(host.account["cwd"])


def clean_up(host: Host, options: LaunchOptions, *, study_uid: str, state_dir: Path) -> None:
    """As `Launcher.clean_up`, without the lock, so that it works while another study has the host."""
    with open_backend(HostContext(host, options, Secrets(), study_uid, state_dir)) as backend:
        backend.clean_up()
