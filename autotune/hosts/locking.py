"""One process at a time runs trials on a host."""

from __future__ import annotations

import os
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from autotune.errors import AutotuneError, HostUnavailable
from autotune.hosts.agent import lock, machine
from autotune.hosts.context import HostContext

_WAIT_S = 2.0  # a holder that was just killed takes a moment to let go


def describe(holder: Mapping[str, Any]) -> str:
    if "pid" not in holder:
        return "another autotune process"
    return f"process {holder['pid']} of {holder['user']} (study {holder['name']}, since {holder['since']})"


@contextmanager
def host_lock(context: HostContext, study_name: str) -> Iterator[None]:
    """Hold the host's lock. A lost link releases the lock, so it is taken again on each new connection."""
    host, path = context.host, context.lock_path
    holder = {
        "token": uuid.uuid4().hex,
        "study": context.study_uid,
        "name": study_name,
        "pid": os.getpid(),
        "user": f"{machine.user()}@{socket.gethostname()}",
        "since": time.strftime("%Y-%m-%d %H:%M"),
    }

    def take(refusal: type[AutotuneError] = HostUnavailable) -> None:
        if (other := host.call(lock.take, path, holder, _WAIT_S)) is not None:
            raise refusal(
                f"Another autotune is running trials on {host}: {describe(other)}. Two at once would spoil each "
                "other's timings. Wait for it, or end it with `autotune study stop`."
            )

    take(AutotuneError)
    host.on_reconnect.append(take)
    try:
        yield
    finally:
        host.on_reconnect.remove(take)
        if host.is_connected:
            with suppress(HostUnavailable):
                host.call(lock.release, path)
