"""A lease is a file that autotune keeps renewing, so that what it left on the host can tell when it is gone.

The file names its holder and the host's boot. Its modification time is its expiry on the host's monotonic clock, so a
renewal works on a full disk, and neither a change of the time nor the clock of another machine matters.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from autotune.hosts.agent import machine


def grant(path: str, seconds: float, name: str = "autotune") -> None:
    draft = Path(f"{path}.new")
    draft.write_text(f"{machine.boot_id()} {name}")
    _expire_in(str(draft), seconds)
    draft.replace(path)


def renew(path: str, seconds: float) -> None:
    """Extend the lease, unless it has ended: whoever watches it may have acted on that."""
    if holder(path):
        with suppress(FileNotFoundError):
            _expire_in(path, seconds)


def holder(path: str) -> str | None:
    """Return who holds the lease; None once it has expired or been deleted, or the host has restarted."""
    with suppress(OSError):
        boot, _, name = Path(path).read_text().partition(" ")
        if boot == str(machine.boot_id()) and Path(path).stat().st_mtime > _now():
            return name
    return None


def _expire_in(path: str, seconds: float) -> None:
    expiry = max(0.0, _now() + seconds)
    os.utime(path, (expiry, expiry))


def _now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)  # the same in every process, unlike `time.monotonic` on a Mac
