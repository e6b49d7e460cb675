"""The host's lock: a flock that this process holds, so it ends with the pipe that feeds this process."""

from __future__ import annotations

import fcntl
import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_held: dict[str, int] = {}


def take(path: str, holder: dict[str, Any], wait_s: float) -> dict[str, Any] | None:
    """Take the lock. Return None once it is ours, and otherwise what its holder wrote of itself."""
    if path in _held:
        return None
    descriptor = _open(Path(path))
    deadline = time.monotonic() + wait_s
    while not _try(descriptor):
        other = _holder(descriptor)
        if other.get("token") == holder["token"]:  # our own agent, at the far end of a link that was lost
            with suppress(ProcessLookupError):
                os.kill(other["agent"], signal.SIGKILL)
        if time.monotonic() > deadline:
            os.close(descriptor)
            return other
        time.sleep(0.05)
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, json.dumps({**holder, "agent": os.getpid()}).encode(), 0)
    _held[path] = descriptor
    return None


def release(path: str) -> None:
    if path in _held:
        os.ftruncate(_held[path], 0)
        os.close(_held.pop(path))


def other_holder(path: str) -> dict[str, Any] | None:
    """Return what the lock's holder wrote of itself, if that is another process."""
    if path in _held:
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        return None if _try(descriptor, fcntl.LOCK_SH) else _holder(descriptor)
    finally:
        os.close(descriptor)


def _open(path: Path) -> int:
    """Open the lock file, or make it. Every user of the host shares the file."""
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o1777)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    os.fchmod(descriptor, 0o666)
    return descriptor


def _try(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _holder(descriptor: int) -> dict[str, Any]:
    try:
        return dict(json.loads(os.pread(descriptor, 4096, 0)))
    except (ValueError, TypeError):
        return {}
