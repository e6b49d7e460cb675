"""Workers on several machines all call their own host `local`; a study has to tell them apart."""

from __future__ import annotations

import hashlib
import socket
from pathlib import Path

from autotune.records import LOCAL, Study

_MACHINE_ID = Path("/etc/machine-id")


def this_machine() -> str:
    identity = socket.gethostname() + (_MACHINE_ID.read_text() if _MACHINE_ID.exists() else "")
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def label_of(study: Study, host: str) -> str:
    """Return the name under which the study stores trials of `host`."""
    return f"{LOCAL}:{this_machine()[:6]}" if host == LOCAL and study.machine != this_machine() else host


def host_of(study: Study, label: str) -> str | None:
    """Return how this machine reaches the host stored as `label`; None if that is another machine's `local`."""
    if label == label_of(study, LOCAL):
        return LOCAL
    return None if label.partition(":")[0] == LOCAL else label
