"""A job on a host, seen from here."""

from __future__ import annotations

import secrets as randomness
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from autotune.hosts.agent import jobs
from autotune.hosts.context import HostContext
from autotune.hosts.host import LEASE_S


def new_name(purpose: object) -> str:
    return f"autotune-{purpose}-{randomness.token_hex(5)}"


class Job:
    """A command or a watchdog that runs on the host, and outlives a short loss of the link to it."""

    def __init__(self, context: HostContext, name: str) -> None:
        self.name = name
        self._context, self.host = context, context.host
        self._offset = 0
        self._reading = threading.Lock()

    def start(self, spec: jobs.Spec) -> None:
        self.host.leased_jobs.add(self.name)
        self.host.call(jobs.start, self.name, self._context.owner, {**spec, "client": self.host.own_pids}, LEASE_S)

    def state(self) -> jobs.State:
        return self.host.call(jobs.state, self.name)

    def copy_output(self, sink: Callable[[bytes], None], *, to_the_end: bool = False) -> None:
        with self._reading:
            first_end = None  # a server that still floods its log would move the end for ever
            while True:
                text, start, end = self.host.call(jobs.output, self.name, self._offset)
                first_end = first_end or end
                if start > self._offset:  # what is left of the first line could be the end of a secret
                    sink(b"\n[autotune] output came too fast, and some was dropped\n")
                sink((text.partition("\n")[2] if start > self._offset else text).encode("latin-1"))
                self._offset = start + len(text)
                if not (to_the_end and text and self._offset < first_end):
                    return

    def wait(self, sink: Callable[[bytes], None], check: Callable[[], None] = lambda: None) -> int | None:
        """Return the exit status, or None if the job was lost. `check` may raise to end the wait."""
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
        self.host.leased_jobs.discard(self.name)
        self.host.call(jobs.remove, self.name, grace_s)


@contextmanager
def running(context: HostContext, spec: jobs.Spec) -> Iterator[Job]:
    job = Job(context, new_name("job"))
    try:
        job.start(spec)
        yield job
    finally:
        job.remove()


def remove_orphaned_jobs(context: HostContext) -> None:
    for name, owner in context.host.call(jobs.owners).items():
        if context.is_orphan(owner):
            Job(context, name).remove()


def pauses() -> Iterator[float]:
    """Yield waits between polls: a twentieth of the time so far, so that a quick boot is seen at once."""
    began = time.monotonic()
    while True:
        yield min(1.0, max(0.02, (time.monotonic() - began) / 20))
