"""One server from its start to its removal: waits for it, watches it, and says whose fault its death is."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

import httpx

from autotune.engines import engine_for
from autotune.errors import HostUnavailable, ServerDied, ServerFault
from autotune.hosts.agent import jobs
from autotune.hosts.job import pauses, running
from autotune.hosts.memory import readings_of
from autotune.launchers import shell
from autotune.launchers.backend import GRACE_S, Attempt, Backend, Ending, HookFailed
from autotune.launchers.boot_deadline import BootDeadline
from autotune.launchers.failures import Blame, alike, diagnose
from autotune.launchers.log import Log
from autotune.recipes.launch import Launch
from autotune.records import Boot, Failure, HostReadings

_COPY_LOG_EVERY_S = 1.0
_DYING_S = 1.0  # a server drops its connections a moment before it exits
_HOOK_LIMIT_S = 1800.0
_LONGEST_PAGE_BYTES = 2 << 20
_STARVED_ADVICE = "Lower the memory share, the batch size or the context length; or lower the memory floor."
_STOPPED_FROM_OUTSIDE = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class Died(ServerDied):
    """With the catalogue's view of the blame, which the launcher weighs against what it knows of the host."""

    def __init__(self, failure: Failure, blame: Blame = "settings") -> None:
        super().__init__(failure)
        self.blame = blame


class _GaveUp(Exception):
    """The server or one of its hooks is still there, and the time is up."""


class Served:
    """One server under watch, from its start to its removal."""

    def __init__(self, backend: Backend, launch: Launch, *, name: str, port: int, cache_key: str, log: Log) -> None:
        self.url = ""
        self.aborted = threading.Event()
        self._context, self._launch, self._log = backend.context, launch, log
        self._engine = engine_for(launch.engine)
        key = self._engine.api_key(launch)
        self.api_key = (shell.reveal(self._context, key) or None) if key else None
        self._deployment = backend.deployment(Attempt(name, launch, port, cache_key, log, self._check))
        self._began, self._since = time.monotonic(), log.mark()
        self._deadline = BootDeadline(self._context.options.boot_timeout_s, self._began)
        self._boot_s: float | None = None
        self._boot_log = ""
        self._pages: dict[str, str] = {}
        self._reported_status: int | None = None
        self._readings = HostReadings()
        self._connections = 0
        self._ended = threading.Event()

    def boot(self) -> Boot:
        """What the server has said of itself so far."""
        if not self._ended.is_set():
            self._deployment.copy_log()
        log = self._boot_log + self._log.text(self._since)
        return self._engine.read_boot(self._launch, seconds=self._boot_s or 0.0, log=log, pages=self._pages)

    def readings(self) -> HostReadings:
        """The host's extremes so far; the last known, once the server or the link is gone."""
        if not self._ended.is_set() and self._context.host.is_connected:
            with suppress(HostUnavailable):
                self._readings = readings_of(
                    self._context.host.call(jobs.extremes, self._deployment.job.name), self._context.host
                )
        return self._readings

    def alive(self) -> bool:
        try:
            return not self._ended.is_set() and self._ending() is None
        except HostUnavailable:
            return False

    def abort(self) -> None:
        self.aborted.set()
        with suppress(HostUnavailable):
            self._deployment.remove(0)

    @contextmanager
    def session(self, own_port: int) -> Iterator[None]:
        """Ready inside the block, and gone after it. `own_port` is the recipe's, which its hooks name."""
        self._log.listener = self._hear
        grace_s = 0.0
        with ExitStack() as stack:
            stack.callback(lambda: self._remove(grace_s))
            try:
                self.url = (
                    f"http://127.0.0.1:{stack.enter_context(self._context.host.reach(self._deployment.attempt.port))}"
                )
                self._deployment.start()
                self._await_ready()
                self._run_post_hooks(own_port)
                self._enter_service()
                yield
                self._raise_if_aborted()
                grace_s = GRACE_S
            except (ServerFault, HookFailed, _GaveUp) as fault:
                raise self._verdict(fault) from None
            except HostUnavailable:
                self._raise_if_aborted()
                raise

    def _hear(self, text: str) -> None:
        if self._boot_s is None:
            self._deadline.hear(text, time.monotonic())
        if found := shell.SERVER_EXIT.search(text):
            self._reported_status = int(found[1])

    def _ending(self) -> Ending | None:
        return self._deployment.ending() if self._reported_status is None else Ending(self._reported_status)

    def _raise_if_aborted(self) -> None:
        if self.aborted.is_set():
            raise HostUnavailable(f"The trial on {self._context.host} was stopped.")

    def _check(self) -> None:
        self._raise_if_aborted()
        if self._boot_s is not None:
            if time.monotonic() - self._began - self._boot_s > _HOOK_LIMIT_S:
                raise _GaveUp(f"a hook after the boot did not end in {_HOOK_LIMIT_S / 60:g} minutes")
        elif reason := self._deadline.exhausted(time.monotonic()):
            raise _GaveUp(reason)

    def _await_ready(self) -> None:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        # No certificates are loaded for plain HTTP on loopback, and no proxy of the user's is asked for it.
        with httpx.Client(base_url=self.url, headers=headers, timeout=5, verify=False, trust_env=False) as client:
            for pause in pauses():
                self._deployment.copy_log()
                status, _ = _get(client, self._engine.health_path)
                if status in (404, 405):  # a runtime with no such page
                    status, _ = _get(client, "/v1/models")
                if self._ending():
                    raise ServerFault("the server ended before it was ready")
                if status == httpx.codes.OK:
                    break
                self._check()
                time.sleep(pause)
            self._boot_s = time.monotonic() - self._began
            replies = {path: _get(client, path) for path in self._engine.info_paths}
        self._pages = {path: self._context.secrets.scrub(text) for path, (code, text) in replies.items() if code == 200}

    def _run_post_hooks(self, own_port: int) -> None:
        port = self._deployment.attempt.port
        for step in self._launch.post_exec:
            if self._deployment.run_beside(shell.aimed_at(step, own_port, port)):
                raise HookFailed("a post_exec step failed")
        env = shell.environment(self._context, self._launch)
        env = {name: env[name] for name in self._launch.secrets if name in env}
        for step in self._launch.post_commands:
            argv = ["bash", "-c", shell.aimed_at(step, own_port, port)]
            with running(
                self._context, {"argv": argv, "env": env, "hidden": shell.hidden_values(self._context, env)}
            ) as job:
                if job.wait(self._log.feed, self._check) != 0:
                    raise HookFailed("a post_commands step failed")

    def _enter_service(self) -> None:
        self._deployment.copy_log()
        self._context.host.call(jobs.mark_ready, self._deployment.job.name)
        self._boot_log, self._since = self._log.text(self._since), self._log.mark()
        self._connections = self._context.host.connections
        threading.Thread(target=self._keep_copying_log, daemon=True).start()

    def _keep_copying_log(self) -> None:
        while not self._ended.wait(_COPY_LOG_EVERY_S):
            with suppress(HostUnavailable):
                self._deployment.copy_log()

    def _verdict(self, fault: Exception) -> Exception:
        """Raises HostUnavailable itself if the host cannot be asked."""
        self._raise_if_aborted()
        host, in_service = self._context.host, bool(self._connections)
        deadline = time.monotonic() + (_DYING_S if isinstance(fault, ServerFault) else 0)
        while not (ending := self._ending()) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._deployment.copy_log(to_the_end=True)
        self._log.end_line()
        phase: Literal["boot", "probe"] = "probe" if in_service else "boot"
        found = diagnose(self._log.text(self._since))
        watchdogs = [job.state() for job in self._deployment.jobs()]
        if any("starved_at_gib" in state["extremes"] for state in watchdogs):
            cause = (
                f"out of memory: the watchdog killed it with under {self._context.options.memory_floor_gib:g} GiB left"
            )
            return Died(Failure(cause, phase, _STARVED_ADVICE, found.lines))
        if any(state["lost"] for state in watchdogs):
            return HostUnavailable(f"The trial's watchdog on {host} is gone: it was killed, or the host restarted.")
        if ending and (ending.lost or (found.cause is None and _signal_of(ending) in _STOPPED_FROM_OUTSIDE)):
            return HostUnavailable(f"The server on {host} is gone: {ending.lost or 'something else stopped it'}.")
        if not ending and in_service and host.connections != self._connections:
            return HostUnavailable(f"The link to {host} dropped during the probes.")
        said = alike(self._context.secrets.scrub(str(fault)))
        if isinstance(fault, HookFailed):
            cause = f"{said}: {found.cause}" if found.cause else said
        elif ending:
            cause = _describe(ending) if ending.out_of_memory else found.cause or _describe(ending)
        else:  # it still runs, so an error in its log explains nothing unless it is a known one
            cause = found.cause if found.cause and found.advice else said
        advice = found.advice or ("If it is only slow, raise --boot-timeout." if isinstance(fault, _GaveUp) else None)
        return Died(Failure(cause, phase, advice, found.lines), found.blame)

    def _remove(self, grace_s: float) -> None:
        try:
            with suppress(HostUnavailable):
                if self._context.host.is_connected and not self.aborted.is_set():
                    self.readings()
                    self._deployment.copy_log(to_the_end=True)
        finally:
            self._ended.set()
            try:
                self._deployment.remove(grace_s)
            except KeyboardInterrupt:
                self._deployment.remove(0)
                raise
            except HostUnavailable as error:
                self._context.say(
                    f"The trial's server is left until the next trial, `study resume` or `study stop`. {error}"
                )


def _get(client: httpx.Client, path: str) -> tuple[int | None, str]:
    body, deadline = b"", time.monotonic() + 10
    try:
        with client.stream("GET", path) as reply:
            for chunk in reply.iter_bytes():
                body += chunk
                if len(body) > _LONGEST_PAGE_BYTES or time.monotonic() > deadline:
                    break
            return reply.status_code, body.decode(errors="replace")
    except httpx.HTTPError:
        return None, ""


def _signal_of(ending: Ending) -> signal.Signals | None:
    """A shell and Docker both report a signal as 128 more than its number."""
    status = ending.status or 0
    return next((one for one in signal.Signals if status in (-one, 128 + one)), None)


def _describe(ending: Ending) -> str:
    if ending.out_of_memory:
        return "out of memory: the kernel killed the server"
    if number := _signal_of(ending):
        return f"the server was killed by {number.name}"
    return "the server exited" + ("" if ending.status is None else f" with status {ending.status}")
