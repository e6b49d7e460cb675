"""One server from its start to its removal: waits for it, watches it, and gathers the evidence when it fails."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import httpx

from autotune.clock import Stopwatch
from autotune.engines import engine_for
from autotune.errors import HostUnavailable, ServerFault
from autotune.hosts.agent import jobs
from autotune.hosts.agent.watchdog import Extremes, merge_gpu
from autotune.hosts.disturbance import UsualLoad
from autotune.hosts.job import pauses, running
from autotune.hosts.memory import peak_gib
from autotune.launch import Launch
from autotune.launchers import shell
from autotune.launchers.backend import GRACE_S, Attempt, Backend, Ending, HookFailed
from autotune.launchers.boot_deadline import BootDeadline
from autotune.launchers.failures import diagnose_nodes
from autotune.launchers.interrupts import uninterrupted
from autotune.launchers.log import Log, of_the_head
from autotune.launchers.post_mortem import GaveUp, NodeState, PostMortem
from autotune.records import Boot, HostReadings

_COPY_LOG_EVERY_S = 1.0
_FALTERING_S = 1.0  # a dying server may drop its requests a moment before it stops saying that it is well
_DYING_S = 15.0  # vLLM closes its port up to 2 s before it exits, and later still on a busy host
_HOOK_LIMIT_S = 1800.0
_STARTING_LIMIT_S = 30.0  # for Docker to finish making a container that is no longer wanted
_LONGEST_PAGE_BYTES = 2 << 20


class Served:
    """One server under watch, from its start to its removal."""

    def __init__(
        self,
        backend: Backend,
        launch: Launch,
        *,
        name: str,
        cache_folder: str | None,
        log: Log,
        usual: Sequence[UsualLoad],
    ) -> None:
        self.url = ""
        self.aborted = threading.Event()
        self._context, self._launch, self._log, self._usual = backend.context, launch, log, usual
        self._engine = engine_for(launch.engine)
        key = self._engine.api_key(launch)
        self.api_key = (shell.reveal(self._context, key) or None) if key else None
        self._port = self._engine.port_of(launch)
        self._deployment = backend.deployment(Attempt(name, launch, self._port, cache_folder, log, self._check))
        self._watchdogs = self._deployment.jobs()
        self.extremes: list[Extremes] = [{} for _ in self._watchdogs]  # of each node
        self._ended = threading.Event()
        self._starting = threading.RLock()
        self._clock = Stopwatch()
        self._deadline = BootDeadline(self._context.options.boot_timeout_s, self._clock.now())
        self._since = log.mark()
        self._boot_s: float | None = None
        self._boot_log = ""
        self._pages: dict[str, str] = {}
        self._reported_status: int | None = None
        self._connections: list[int] = []  # each node's count when the server entered service
        self._streams = 0

    def boot(self) -> Boot:
        """What the server has said of itself so far."""
        if not self._ended.is_set():
            self._deployment.copy_log()
        log = of_the_head(self._boot_log + self._log.text(self._since))  # or each node's times would be added up
        return self._engine.read_boot(self._launch, seconds=self._boot_s or 0.0, log=log, pages=self._pages)

    def readings(self) -> HostReadings:
        """The extremes so far, over all nodes; the last known, once the server or the link is gone."""
        worst: Extremes = {}
        peaks, disturbances = [], []
        for rank, job in enumerate(self._watchdogs):
            if not self._ended.is_set() and job.host.is_connected:
                with suppress(HostUnavailable):
                    self.extremes[rank] = job.host.call(jobs.extremes, job.name)
            if extremes := self.extremes[rank]:
                merge_gpu(worst, extremes)
                peaks.append(peak_gib(extremes, job.host) or 0.0)
                if disturbance := self._usual[rank].disturbance(extremes):
                    disturbances.append(f"Worker {rank}: {disturbance}" if rank else disturbance)
        return HostReadings(
            peak_memory_gib=max(peaks, default=None) or None,
            max_temperature_c=worst.get("temperature_c"),
            min_clock_mhz=worst.get("clock_mhz"),
            throttled=worst.get("throttled", False),
            disturbance=self._context.secrets.scrub(" ".join(disturbances)) or None,
        )

    def note_streams(self, streams: int) -> None:
        """The probes are about to run this many at once, which a server that runs out of memory may not say."""
        self._streams = max(streams, self._streams)

    def alive(self) -> bool:
        try:
            return not self._ended.is_set() and self._ending() is None
        except HostUnavailable:
            return False

    def abort(self) -> None:
        """Remove the server at once, from any thread, even while it is being started."""
        self.aborted.set()
        if self._starting.acquire(timeout=_STARTING_LIMIT_S):
            self._starting.release()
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
                near_port = stack.enter_context(self._context.host.reach(self._port))
                self.url = f"http://127.0.0.1:{near_port}"
                with self._starting:
                    self._raise_if_aborted()
                    self._deployment.start()
                self._await_ready()
                self._run_post_hooks(own_port)
                self._enter_service()
                yield
                self._raise_if_aborted()
                self._raise_if_it_ran_out_of_memory()
                if len(self._watchdogs) > 1 and any(self._deployment.endings()[1:]):
                    raise ServerFault("a worker ended")  # the head may fail requests then, which looks like damage
                grace_s = GRACE_S
            except (ServerFault, HookFailed, GaveUp) as fault:
                raise self._post_mortem(fault).error() from None
            except HostUnavailable:
                self._raise_if_aborted()
                raise

    def _hear(self, text: str) -> None:
        if self._boot_s is None:
            self._deadline.hear(text, self._clock.now())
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
            if self._clock.now() - self._boot_s > _HOOK_LIMIT_S:
                raise GaveUp(f"a hook after the boot did not end in {_HOOK_LIMIT_S / 60:g} minutes")
        elif reason := self._deadline.exhausted(self._clock.now()):
            raise GaveUp(reason)

    def _client(self) -> httpx.Client:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        # No certificates are loaded for plain HTTP on loopback, and no proxy of the user's is asked for it.
        return httpx.Client(base_url=self.url, headers=headers, timeout=5, verify=False, trust_env=False)

    def _is_healthy(self, client: httpx.Client) -> bool:
        status, _ = _get(client, self._engine.health_path)
        if status in (httpx.codes.NOT_FOUND, httpx.codes.METHOD_NOT_ALLOWED):  # a runtime with no such page
            status, _ = _get(client, "/v1/models")
        return status == httpx.codes.OK

    def _await_ready(self) -> None:
        with self._client() as client:
            for pause in pauses():
                self._deployment.copy_log()
                is_healthy = self._is_healthy(client)
                if self._ending():
                    raise ServerFault("the server ended before it was ready")
                if is_healthy:
                    break
                self._check()
                time.sleep(pause)
            self._boot_s = self._clock.now()
            replies = {path: _get(client, path) for path in self._engine.info_paths}
        self._pages = {path: self._context.secrets.scrub(text) for path, (code, text) in replies.items() if code == 200}

    def _run_post_hooks(self, own_port: int) -> None:
        port = self._port
        for step in self._launch.post_exec:
            if self._deployment.run_beside(shell.aimed_at(step, own_port, port)):
                raise HookFailed("a post_exec step failed")
        env = shell.environment(self._context, self._launch)
        env = {name: env[name] for name in self._launch.secrets if name in env}
        for step in self._launch.post_commands:
            argv = ["bash", "-c", shell.aimed_at(step, own_port, port)]
            hidden = shell.hidden_values(self._context, env)
            with running(self._context, {"argv": argv, "env": env, "hidden": hidden}) as job:
                if job.wait(self._log.feed, self._check) != 0:
                    raise HookFailed("a post_commands step failed")

    def _enter_service(self) -> None:
        self._deployment.copy_log()
        for job in self._watchdogs:
            job.host.call(jobs.mark_ready, job.name)
        self._boot_log, self._since = self._log.text(self._since), self._log.mark()
        self._connections = [job.host.connections for job in self._watchdogs]
        threading.Thread(target=self._keep_copying_log, daemon=True).start()

    def _keep_copying_log(self) -> None:
        while not self._ended.wait(_COPY_LOG_EVERY_S):
            with suppress(HostUnavailable):
                self._deployment.copy_log()

    def _raise_if_it_ran_out_of_memory(self) -> None:
        """A server can stay up and fail its requests, which the probes take for damage."""
        with suppress(HostUnavailable):
            self._deployment.copy_log(to_the_end=True)
        self._log.end_line()
        found = diagnose_nodes(self._log.text(self._since), len(self._watchdogs))
        if any(one.known and one.known.fatal for one in found):
            raise ServerFault("the server ran out of memory")

    def _post_mortem(self, fault: Exception) -> PostMortem:
        """Raises HostUnavailable if the host cannot be asked."""
        self._raise_if_aborted()
        is_healthy = isinstance(fault, ServerFault) and self._outlives_its_fault()
        endings = self._deployment.endings()
        if self._reported_status is not None:
            endings[0] = Ending(self._reported_status)
        self._deployment.copy_log(to_the_end=True)
        self._log.end_line()
        in_service = bool(self._connections)
        nodes = []
        for rank, job in enumerate(self._watchdogs):
            watchdog = job.state()  # which also brings back a dropped link
            link_dropped = in_service and job.host.connections != self._connections[rank]
            nodes.append(NodeState(job.host, endings[rank], watchdog, link_dropped))
        return PostMortem(
            context=self._context,
            launch=self._launch,
            fault=fault,
            phase="probe" if in_service else "boot",
            log=self._log.text(self._since),
            is_healthy=is_healthy,
            nodes=nodes,
            streams=self._streams,
        )

    def _outlives_its_fault(self) -> bool:
        """Waits for a server that is dying to end, so that its last words are in the log."""
        began = self._clock.now()
        with self._client() as client:
            for pause in pauses():
                waited_s = self._clock.now() - began
                if self._ending() or waited_s > _DYING_S:
                    break
                if waited_s > _FALTERING_S and self._is_healthy(client):
                    return True
                self._raise_if_aborted()
                time.sleep(pause)
        return False

    def _remove(self, grace_s: float) -> None:
        try:
            with suppress(HostUnavailable):
                if all(job.host.is_connected for job in self._watchdogs) and not self.aborted.is_set():
                    self.readings()
                    self._deployment.copy_log(to_the_end=True)
        finally:
            with uninterrupted():
                self._ended.set()
                try:
                    self._deployment.remove(grace_s)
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
