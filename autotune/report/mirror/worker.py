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
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from autotune.report.mirror import Job
from autotune.report.mirror.tracking import root_cause
from autotune.report.review import Review

if TYPE_CHECKING:
    from autotune.report.mirror.writer import Writer

_STALL_S = 7.0
_LEAST_CPU_S = 0.002
_ARTIFACT_PAUSE_S = 20.0


def main(connection: Connection) -> None:
    jobs: queue.Queue[Job] = queue.Queue()
    threading.Thread(target=_listen, args=(connection, jobs), daemon=True).start()
    session = _Session()
    undrawn: Review | None = None
    due = 0.0
    while True:
        try:
            job = jobs.get(timeout=max(0.0, due - time.monotonic()) if undrawn else None)
        except queue.Empty:
            began = time.process_time()
            if undrawn:
                session.attempt(job, undrawn, lambda writer, review: writer.write_artifacts(review))
            undrawn, due = None, time.monotonic() + max(_ARTIFACT_PAUSE_S, 20 * (time.process_time() - began))
            continue
        review = Review(job.study, *(job.recipes or ()))
        problem = session.attempt(job, review, lambda writer, review: writer.write_runs(review))
        if job.is_last and not problem:
            problem = session.attempt(job, review, lambda writer, review: writer.write_artifacts(review))
        undrawn = None if problem or job.is_last else review
        connection.send(problem)


class _Session:
    def __init__(self) -> None:
        self._writer: Writer | None = None

    def attempt(self, job: Job, review: Review, write: Callable[[Writer, Review], None]) -> str | None:
        try:
            from autotune.report.mirror.writer import Writer  # slow, so only once the parent is being watched

            with _exit_on_stall():
                self._writer = self._writer or Writer(job.uri, job.home, job.folder)
                write(self._writer, review)
        except Exception as error:  # noqa: BLE001 - every backend has its own errors, and none may fail a study
            self._writer = None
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
