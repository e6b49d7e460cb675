"""What a study brings to one host."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import environ
from pathlib import Path

from autotune.hosts.agent import lock
from autotune.hosts.host import Host
from autotune.records import LaunchOptions
from autotune.secrets import Secrets

_LOCK_FOLDER = "/tmp/autotune-locks"


def lock_path(host: Host) -> str:
    """Return the host's lock file.

    Two names for one machine share its GPU. Without a GPU, each name counts as a host of its own.
    """
    name = "gpu" if host.gpu else f"host-{hashlib.sha256(host.name.encode()).hexdigest()[:16]}"
    return f"{environ.get('AUTOTUNE_LOCK_DIR') or _LOCK_FOLDER}/{name}.lock"


@dataclass(frozen=True)
class HostContext:
    """One study on one host: its options and secrets, the labels on what it starts, and its way to the user."""

    host: Host
    options: LaunchOptions
    secrets: Secrets
    study_uid: str = ""
    state_dir: Path = Path()
    tell: Callable[[str], None] = lambda text: None
    _said: set[str] = field(default_factory=set)

    @cached_property
    def lock_path(self) -> str:
        return lock_path(self.host)

    @property
    def owner(self) -> dict[str, str]:
        """Return the labels on everything that is started."""
        return {"autotune.study": self.study_uid, "autotune.host": self.host.name, "autotune.lock": self.lock_path}

    def is_orphan(self, labels: Mapping[str, str]) -> bool:
        """Say whether this is the study's, and no other worker of it holds the lock that it was started under."""
        if labels.get("autotune.study") != self.study_uid:
            return False
        holder = self.host.call(lock.other_holder, labels.get("autotune.lock", ""))
        return holder is None or holder.get("study") != self.study_uid

    def say(self, text: str) -> None:
        """Tell the user, unless the same text has been told before."""
        if text not in self._said:
            self._said.add(text)
            self.tell(self.secrets.scrub(text))
