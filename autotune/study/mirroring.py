"""Keep a stored study's mirror in MLflow current. Each sync is a process of its own: this module, run as a program.

So no fault of MLflow's can block or fail a study, and its memory is the model's again between syncs.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Self, cast

from autotune.errors import AutotuneError
from autotune.mlflow import tracking
from autotune.report import wording
from autotune.secrets import Secrets
from autotune.store import StoredStudy, find_study, home

# A server that is down or silent fails a sync within seconds. This limit is for one that answers, but slowly.
_SYNC_S = 300.0
_SYNC_AFTER_CTRL_C_S = 10.0
# A sync takes some seconds of CPU. A Spark's trials are further apart than this, so there each one is mirrored.
_REST_S = 60.0
_EXIT_S = 2.0  # to print the verdict before --until
_LOWEST_PRIORITY = 19


class SyncProcess:
    """One sync, started when this is made. Addresses reach it by its environment, since they may hold passwords."""

    def __init__(self, stored: StoredStudy, uri: str, *, in_background: bool) -> None:
        self.started_at = time.monotonic()
        self._complaint = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `finish`
        addresses = {"MLFLOW_TRACKING_URI": uri, "AUTOTUNE_STORAGE": stored.database.url or ""}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, stored.name, str(os.getpid())],
            env={**tracking.environment(), **addresses, "AUTOTUNE_HOME": str(home()), "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._complaint,
            process_group=0,  # out of Ctrl-C's reach
        )
        if in_background:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOWEST_PRIORITY)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def finish(self, within_s: float) -> str | None:
        """Wait for it, and then end it. Returns what went wrong, if anything."""
        with self._complaint:
            try:
                status = self._process.wait(within_s)
            except subprocess.TimeoutExpired:
                return f"it timed out after {wording.duration(time.monotonic() - self.started_at)}"
            finally:
                self._process.kill()
                self._process.wait()
            self._complaint.seek(0)
            last_line = self._complaint.read().decode(errors="replace").strip().rpartition("\n")[2]
        return wording.clip(Secrets().scrub(last_line or f"exit status {status}"), 200) if status else None


class Mirror:
    """Syncs in the background while a study runs, and once more on exit."""

    def __init__(self, stored: StoredStudy, tracking_uri: str | None, say: Callable[[str], None]) -> None:
        self._stored, self._say = stored, say
        self._uri = tracking.tracking_uri_for(stored.header, home(), tracking_uri)
        self._background: SyncProcess | None = None
        self._is_behind = False
        self._began, self._until = time.time(), stored.header.goal.until
        self._turn = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def nudge(self) -> None:
        """Call when a trial has ended, so that the sync falls in the next boot and not in a probe. Returns at once."""
        with self._turn, suppress(OSError):  # no room for a process or a file; the last sync reports that
            if earlier := self._background:
                if time.monotonic() - earlier.started_at < (_SYNC_S if earlier.is_running else _REST_S):
                    return
                self._background = None
                problem = earlier.finish(0)
                if problem and not self._is_behind:
                    self._say(f"MLflow cannot be written to ({problem}). The study goes on, and MLflow will catch up.")
                self._is_behind = problem is not None
            self._background = SyncProcess(self._stored, self._uri, in_background=True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._turn:
            if self._background:
                self._background.finish(0)
                self._background = None
        is_hurried = kind is not None and not issubclass(kind, Exception)
        within_s = _SYNC_AFTER_CTRL_C_S if is_hurried else _SYNC_S
        if self._until and self._until > self._began:
            within_s = max(0.0, min(within_s, self._until - time.time() - _EXIT_S))
        if problem := _sync_now(self._stored, self._uri, within_s):
            self._say(f"MLflow is behind ({problem}). Nothing is lost: `autotune ui` brings it up to date.")


def _sync_now(stored: StoredStudy, uri: str, within_s: float) -> str | None:
    try:
        return SyncProcess(stored, uri, in_background=False).finish(within_s)
    except OSError as error:
        return tracking.root_cause(error)


def open_ui(stored: StoredStudy, tracking_uri: str | None, port: int | None, say: Callable[[str], None]) -> None:
    from autotune.mlflow.ui import serve_ui

    say(f"Bringing MLflow up to date with {stored.name}.")
    uri = tracking.tracking_uri_for(stored.header, home(), tracking_uri)
    if problem := _sync_now(stored, uri, _SYNC_S):
        raise AutotuneError(
            f"Cannot write to MLflow at {Secrets().scrub(uri)}: {problem.rstrip('.')}. The study itself is safe. "
            "Check that the server is up, and give --tracking-uri if it needs a password; or keep the runs on this "
            f"machine with --tracking-uri sqlite:///{home() / 'mlflow.db'}"
        )
    serve_ui(uri, stored.load(), port=port, say=say)


def _main(name: str, parent: int) -> None:
    def end_with_the_parent(*_: object) -> None:
        if os.getppid() != parent:
            os._exit(1)

    signal.signal(signal.SIGALRM, end_with_the_parent)
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    # MLflow loads these if it finds them, though tracking needs neither. They take 80 MB from the model's memory.
    sys.modules.update(dict.fromkeys(("pandas", "pyarrow"), cast(ModuleType, None)))
    uri = os.environ["MLFLOW_TRACKING_URI"]
    try:
        tracking.connect(uri).search_experiments(max_results=1)  # if it is down, nothing else need be worked out
        from autotune.mlflow.sync import sync
        from autotune.study.export import original_and_tuned

        stored = find_study(name)
        with stored.lock("mirror"):  # no trial ever waits for this one
            study = stored.load()
            sync(study, original_and_tuned(study), uri=uri, home=home(), folder=stored.folder)
    except Exception as error:  # noqa: BLE001 - every backend has its own errors, and the parent words them
        sys.exit(wording.one_line(tracking.root_cause(error)))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
