"""The process that talks to MLflow and draws the plots, so that neither holds up a study or its probes' timing.

It answers each job with None or with what went wrong, and it ends the moment that its parent does.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from types import ModuleType
from typing import TYPE_CHECKING, cast

from autotune.mlflow import Job
from autotune.mlflow.tracking import root_cause
from autotune.report.review import Review

if TYPE_CHECKING:
    from autotune.mlflow.writer import Writer

_STALL_S = 7.0
_LEAST_CPU_S = 0.002
_ARTIFACT_PAUSE_S = 20.0
_ARTIFACT_CPU_SHARE = 0.05


def main(connection: Connection) -> None:
    # MLflow loads these if it finds them, though tracking needs neither. They take 80 MB from the model's memory.
    sys.modules.update(dict.fromkeys(("pandas", "pyarrow"), cast(ModuleType, None)))
    jobs: queue.Queue[Job] = queue.Queue()
    threading.Thread(target=_listen, args=(connection, jobs), daemon=True).start()
    session = _Session()
    while True:
        try:
            job = jobs.get(timeout=session.artifacts_due_in_s)
        except queue.Empty:
            session.write_artifacts()
            continue
        problem = session.write_runs(job)
        connection.send(session.write_artifacts() if job.is_last and not problem else problem)


class _Session:
    """Runs are written at once. Artifacts wait their turn, and then show the latest job."""

    def __init__(self) -> None:
        self._writer: Writer | None = None
        self._undrawn: Review | None = None
        self._due = 0.0

    @property
    def artifacts_due_in_s(self) -> float | None:
        return max(0.0, self._due - time.monotonic()) if self._undrawn else None

    def write_runs(self, job: Job) -> str | None:
        def write() -> None:
            from autotune.mlflow.writer import Writer  # slow, so only once the parent is being watched

            self._writer = self._writer or Writer(job.uri, job.home, job.folder)
            self._undrawn = Review(job.study, *(job.recipes or ()))
            self._writer.write_runs(self._undrawn)

        return self._attempt(write)

    def write_artifacts(self) -> str | None:
        writer, review, began = self._writer, self._undrawn, time.process_time()
        problem = self._attempt(partial(writer.write_artifacts, review)) if writer and review else None
        self._undrawn = None
        self._due = time.monotonic() + max(_ARTIFACT_PAUSE_S, (time.process_time() - began) / _ARTIFACT_CPU_SHARE)
        return problem

    def _attempt(self, write: Callable[[], None]) -> str | None:
        try:
            with _exit_on_stall():
                write()
        except Exception as error:  # noqa: BLE001 - every backend has its own errors, and none may fail a study
            self._writer = self._undrawn = None
            return root_cause(error)
        return None


def _listen(connection: Connection, jobs: queue.Queue[Job]) -> None:
    try:
        while True:
            jobs.put(connection.recv())
    finally:
        os._exit(0)


@contextmanager
def _exit_on_stall() -> Iterator[None]:
    """Work that uses no CPU is waiting on a server that is silent. Work that is merely slow may go on."""
    done = threading.Event()

    def watch() -> None:
        used = time.process_time()
        while not done.wait(_STALL_S):
            if time.process_time() - used < _LEAST_CPU_S:
                os._exit(1)
            used = time.process_time()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
