"""A job on a host, seen from here."""

from __future__ import annotations

import hashlib
import secrets as randomness
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from os import environ
from pathlib import Path

from autotune.hosts.agent import jobs, lock
from autotune.hosts.host import Host
from autotune.records import LaunchOptions
from autotune.secrets import Secrets

_LOCK_FOLDER = "/tmp/autotune-locks"


@dataclass(frozen=True)
class Site:
    """One study on one host."""

    host: Host
    options: LaunchOptions
    secrets: Secrets
    study_uid: str = ""
    state_dir: Path = Path()
    tell: Callable[[str], None] = lambda text: None
    _said: set[str] = field(default_factory=set)

    @cached_property
    def lock_path(self) -> str:
        """Two names for one machine share its GPU. Without a GPU, each name counts as a host of its own."""
        name = "gpu" if self.host.gpu else f"host-{hashlib.sha256(self.host.name.encode()).hexdigest()[:16]}"
        return f"{environ.get('AUTOTUNE_LOCK_DIR') or _LOCK_FOLDER}/{name}.lock"

    @property
    def owner(self) -> dict[str, str]:
        """The labels on everything that is started."""
        return {"autotune.study": self.study_uid, "autotune.host": self.host.name, "autotune.lock": self.lock_path}

    def is_orphan(self, labels: Mapping[str, str]) -> bool:
        """Whether this is the study's, and no other worker of the study holds the lock that it was started under."""
        if labels.get("autotune.study") != self.study_uid:
            return False
        holder = self.host.call(lock.other_holder, labels.get("autotune.lock", ""))
        return holder is None or holder.get("study") != self.study_uid

    def say(self, text: str) -> None:
        """Each thing once."""
        if text not in self._said:
            self._said.add(text)
            self.tell(self.secrets.scrub(text))


def new_name(purpose: object) -> str:
    return f"autotune-{purpose}-{randomness.token_hex(5)}"


class Job:
    def __init__(self, site: Site, name: str) -> None:
        self.name = name
        self._site, self._host = site, site.host
        self._offset = 0
        self._reading = threading.Lock()

    def start(self, spec: jobs.Spec) -> None:
        self._host.call(jobs.start, self.name, self._site.owner, spec)

    def state(self) -> jobs.State:
        return self._host.call(jobs.state, self.name)

    def copy_output(self, sink: Callable[[bytes], None], *, to_the_end: bool = False) -> None:
        with self._reading:
            first_end = None  # a server that still floods its log would move the end for ever
            while True:
                text, start, end = self._host.call(jobs.output, self.name, self._offset)
                first_end = first_end or end
                if start > self._offset:  # what is left of the first line could be the end of a secret
                    sink(b"\n[autotune] output came too fast, and some was dropped\n")
                sink((text.partition("\n")[2] if start > self._offset else text).encode("latin-1"))
                self._offset = start + len(text)
                if not (to_the_end and text and self._offset < first_end):
                    return

    def wait(self, sink: Callable[[bytes], None], check: Callable[[], None] = lambda: None) -> int | None:
        """The exit status, or None if the job was lost. `check` may raise to end the wait."""
        for pause in pauses():
            state = self.state()
            ended = state["status"] is not None or state["lost"]
            self.copy_output(sink, to_the_end=ended)
            if ended:
                break
            check()
            time.sleep(pause)
        return state["status"]

    def remove(self, grace_s: float = 0.0) -> None:
        self._host.call(jobs.remove, self.name, grace_s)


@contextmanager
def running(site: Site, spec: jobs.Spec) -> Iterator[Job]:
    job = Job(site, new_name("job"))
    try:
        job.start(spec)
        yield job
    finally:
        job.remove()


def remove_orphaned_jobs(site: Site) -> None:
    for name, owner in site.host.call(jobs.owners).items():
        if site.is_orphan(owner):
            Job(site, name).remove()


def pauses() -> Iterator[float]:
    """Between polls: a twentieth of the time so far, so that a quick boot is seen at once and a slow one left alone."""
    began = time.monotonic()
    while True:
        yield min(1.0, max(0.02, (time.monotonic() - began) / 20))
