"""The machine that serves: this one, or one reached over ssh. Either way an agent there does the work."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import ParamSpec, TypeVar, cast

from autotune.errors import HostUnavailable
from autotune.hosts import ssh
from autotune.hosts.agent import containers, jobs, machine
from autotune.hosts.channel import PYTHON_ARGUMENTS, Broken, Channel
from autotune.records import LOCAL, host_name

P = ParamSpec("P")
R = TypeVar("R")

# What autotune leaves on a host ends this long after its last heartbeat. A short loss of the link is less, and the
# owner's server is still started within two minutes of a kill.
LEASE_S = 60.0
_BEAT_S = 5.0
_SILENCE_S = 45.0  # after which a remote agent takes the link for lost, and lets go of the lock
_ANSWER_S = 90.0
_RECONNECT_PAUSES_S = (0.0, 1.0, 3.0)


class Host:
    """A machine whose agent answers calls. Safe to share between threads; connects on first use and after a loss."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.connections = 0
        self.on_reconnect: list[Callable[[], None]] = []
        self.leased_jobs: set[str] = set()
        self._ssh = None if name == LOCAL else ssh.Ssh(name)
        self._channel: Channel | None = None
        self._forwards: set[str] = set()
        self._turn = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def __str__(self) -> str:
        return host_name(self.name)

    @property
    def is_local(self) -> bool:
        return self._ssh is None

    @property
    def is_connected(self) -> bool:
        channel = self._channel
        return channel is not None and channel.is_open

    @property
    def own_pids(self) -> list[int]:
        """Return autotune's process, if it runs on this host. Its load is not another program's."""
        return [os.getpid()] if self.is_local else []

    @cached_property
    def account(self) -> machine.Account:
        return self.call(machine.account)

    @cached_property
    def gpu(self) -> machine.Gpu | None:
        return self.call(machine.gpu)

    def boot_id(self) -> str | None:
        """Return an id that changes when the host restarts."""
        return self.call(machine.boot_id)

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run one of the agent's functions on the host; twice, if the link is lost on the way."""
        with self._turn:
            for last_try in (False, True):
                try:
                    reply = self._connected().call(function, args, kwargs, _ANSWER_S)
                    break
                except Broken as error:
                    self._disconnect()
                    if last_try:
                        raise HostUnavailable(f"The link to {self} was lost: {error}") from None
        if "error" in reply:
            raise HostUnavailable(f"On {self}: {reply['error']}")
        return cast(R, reply["result"])

    @contextmanager
    def reach(self, port: int, address: str = "127.0.0.1") -> Iterator[int]:
        """Yield a port of our loopback that leads to `address` and `port` on the host; `port` if that is this one."""
        if not self._ssh:
            yield port
            return
        near = machine.free_port()
        forward = f"127.0.0.1:{near}:[{address}]:{port}"
        try:
            self._forward(forward)
            yield near
        finally:
            self._forwards.discard(forward)
            with suppress(HostUnavailable):  # then the link is gone, and the forward with it
                self._ssh.change_forward(forward, "cancel")

    def docker_url(self) -> str | None:
        """Return where the host's Docker is forwarded to; None on this machine, where the user's context decides."""
        if not self._ssh:
            return None
        near = self._ssh.folder / "docker"
        self._forward(f"{near}:{self.call(containers.socket_path)}")
        return f"unix://{near}"

    def close(self) -> None:
        self._closed.set()
        with self._turn:
            self._disconnect()
            if self._ssh:
                self._ssh.close()

    def _forward(self, forward: str) -> None:
        assert self._ssh
        with self._turn:
            self._connected()
            if forward not in self._forwards:
                self._ssh.change_forward(forward)
                self._forwards.add(forward)

    def _connected(self) -> Channel:
        if self._channel and self._channel.is_open:
            return self._channel
        if self._closed.is_set():
            raise HostUnavailable(f"The link to {self} is closed.")
        self._disconnect()
        self._channel = channel = self._dial()
        self.connections += 1
        try:
            for forward in tuple(self._forwards):
                assert self._ssh
                self._ssh.change_forward(forward)
            for restore in self.on_reconnect:
                restore()
        except BaseException:
            self._disconnect()  # half restored, it would run trials without the lock
            raise
        return channel

    def _dial(self) -> Channel:
        for pause in _RECONNECT_PAUSES_S if self.connections else (0.0,):
            time.sleep(pause)
            try:
                if not self._ssh:
                    return Channel([sys.executable, *PYTHON_ARGUMENTS], silence_s=None, timeout_s=_ANSWER_S)
                command = self._ssh.master(["python3", *PYTHON_ARGUMENTS])
                return Channel(command, silence_s=_SILENCE_S, timeout_s=_ANSWER_S)
            except (Broken, OSError) as error:
                complaint = str(error).rstrip(".")
        fix = f" {ssh.advice(self.name, complaint)}" if self._ssh else ""
        raise HostUnavailable(f"Cannot reach {self}: {complaint}.{fix}")

    def _disconnect(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_S):
            with self._turn, suppress(Broken):
                if self._channel:
                    self._channel.call(jobs.renew, (sorted(self.leased_jobs), LEASE_S), {}, _ANSWER_S)


@contextmanager
def open_host(name: str) -> Iterator[Host]:
    """Yield a host, and close its link afterwards. `name` is `records.LOCAL` or an ssh destination."""
    host = Host(name)
    try:
        yield host
    finally:
        host.close()
