"""MLflow as a mirror of the store. It can be rebuilt at any time, and it never blocks or fails a study."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from autotune.errors import AutotuneError
from autotune.mlflow import tracking
from autotune.mlflow.tracking import anchored, tracking_uri_for
from autotune.records import Study
from autotune.report import wording
from autotune.secrets import Secrets

__all__ = ["Job", "Mirror", "anchored", "sync", "tracking_uri_for"]

# The original recipe's text and the tuned one's, or None while there is no verdict.
Tuned = Callable[[Study], tuple[str, str] | None]
Lock = Callable[[], AbstractContextManager[object]]

# A server that is down or silent is given up on in seconds. These limits are for one that answers, but slowly.
_LAST_SYNC_S = 300.0
_LAST_SYNC_AFTER_CTRL_C_S = 10.0
_LOWEST_PRIORITY = 19


@dataclass(frozen=True)
class Job:
    study: Study
    recipes: tuple[str, str] | None
    uri: str
    home: Path
    folder: Path
    is_last: bool  # the artifacts may not be put off


class Mirror:
    """Keeps MLflow current while a study runs, and brings it up to date once more on exit.

    `lock` keeps workers on other machines from writing at once. It is held for a whole sync, so it must not be a
    lock that trials wait for.
    """

    def __init__(
        self,
        home: Path,
        load: Callable[[], Study],
        folder: Path,
        tuned: Tuned,
        say: Callable[[str], None],
        *,
        tracking_uri: str | None = None,
        lock: Lock = nullcontext,
    ) -> None:
        self._home, self._load, self._folder, self._tuned, self._say = home, load, folder, tuned, say
        self._override, self._lock = tracking_uri, lock
        self._wake = threading.Event()
        self._closing = False
        self._mirrored: object = None
        self._worker = _Worker(background=True)
        self._thread = threading.Thread(target=self._follow, name="mlflow-mirror", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self.nudge()
        return self

    def nudge(self) -> None:
        """Call when a trial has ended. Returns at once."""
        self._wake.set()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closing = True
        self._wake.set()
        self._worker.close()
        hurried = kind is not None and not issubclass(kind, Exception)
        if problem := self.catch_up(_LAST_SYNC_AFTER_CTRL_C_S if hurried else _LAST_SYNC_S):
            self._say(f"MLflow is behind ({problem}). Nothing is lost: `autotune ui` brings it up to date.")

    def catch_up(self, within_s: float | None = None) -> str | None:
        """Write everything, at normal priority since no probe is running. Returns what went wrong, if anything."""
        worker = _Worker(background=False)
        problems: list[str | None] = ["there was no time to finish"]
        thread = threading.Thread(target=lambda: problems.append(self._sync(worker, is_last=True)), daemon=True)
        try:
            thread.start()
            thread.join(within_s)
            return problems[-1]
        finally:
            worker.close()

    def _follow(self) -> None:
        warned = False
        while self._wake.wait() and not self._closing:
            self._wake.clear()
            problem = self._sync(self._worker, is_last=False)
            if problem and not warned and not self._closing:
                self._say(f"MLflow cannot be written to ({problem}). The study goes on, and MLflow will catch up.")
            warned = problem is not None

    def _sync(self, worker: _Worker, *, is_last: bool) -> str | None:
        try:
            with tracking.file_lock(self._folder / "mirror.lock"), self._lock():
                study = self._load()
                standing = study.state, [trial.number for trial in study.trials if trial.outcome]
                if standing == self._mirrored and not is_last:
                    return None
                uri = tracking_uri_for(study, self._home, self._override)
                problem = worker.run(Job(study, self._tuned(study), uri, self._home, self._folder, is_last))
                self._mirrored = None if problem else standing
        except Exception as error:  # noqa: BLE001 - the store, the lock and the disk may all fail; the study may not
            problem = str(error) or type(error).__name__
        return problem and wording.clip(wording.one_line(Secrets().scrub(problem)), 200)


def sync(
    home: Path,
    load: Callable[[], Study],
    folder: Path,
    tuned: Tuned,
    *,
    tracking_uri: str | None = None,
    lock: Lock = nullcontext,
) -> str:
    """Bring MLflow up to date now, rebuilding what it lacks, and return the tracking URI."""
    uri = tracking_uri_for(load(), home, tracking_uri)
    if problem := Mirror(home, load, folder, tuned, lambda _: None, tracking_uri=uri, lock=lock).catch_up():
        raise AutotuneError(
            f"Cannot write to MLflow at {Secrets().scrub(uri)}: {problem.rstrip('.')}. The study itself is safe. "
            "Check that the server is up, and give --tracking-uri if it needs a password; or keep the runs on this "
            f"machine with --tracking-uri sqlite:///{home / 'mlflow.db'}"
        )
    return uri


class _Worker:
    """The process of `worker.py`, started when first needed and again if it has died."""

    def __init__(self, *, background: bool) -> None:
        self._background = background
        self._guard = threading.Lock()
        self._closed = False
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, job: Job) -> str | None:
        with self._guard:
            if self._closed:
                return "the mirror was closed"
            if self._process is None or self._process.poll() is not None:
                self._start(job.uri)
        try:
            self._connection.send(job)
            problem: str | None = self._connection.recv()
        except (EOFError, OSError):
            self._end()
            return "it did not answer"
        return problem

    def close(self) -> None:
        with self._guard:
            self._closed = True
        self._end()

    def _start(self, uri: str) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "autotune.mlflow.worker", str(theirs.fileno())],
                env={**tracking.environment(), "MLFLOW_TRACKING_URI": uri, "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # out of Ctrl-C's reach
            )
        if self._background:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOWEST_PRIORITY)

    def _end(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
