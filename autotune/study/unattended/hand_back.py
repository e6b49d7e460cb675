"""What a study has paused on one host. It is written down before anything stops, so a kill loses none of it."""

from __future__ import annotations

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import filelock

from autotune.containers import pausing
from autotune.containers.containers import find_container, open_docker
from autotune.errors import AutotuneError
from autotune.files import write_text
from autotune.hosts.dockerd import Dockerd
from autotune.records import LOCAL
from autotune.report.wording import duration
from autotune.store import StoredStudy
from autotune.store.home import state_folder

# A run whose last worker has just ended begins its hand-back within this time.
_WIND_DOWN_S = 10.0
# `study stop` repeats what the run that it ended said, since a detached run said it to a file.
_NEWS_S = 120.0


def unattended_folder(stored: StoredStudy) -> Path:
    return state_folder(stored.header) / "unattended"


class Loan:
    """One host, borrowed. Its ledger lists each paused container, with whether that is known to have stopped."""

    def __init__(self, stored: StoredStudy, host: str, say: Callable[[str], None]) -> None:
        self._host, self._tell = host, say
        self._folder = unattended_folder(stored) / "hosts" / quote(host, safe="")
        self._ledger, self._news = self._folder / "paused.json", self._folder / "handed-back.txt"
        self._lock = filelock.FileLock(self._folder / "lock")

    @contextmanager
    def held(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._news.unlink(missing_ok=True)
            yield

    @contextmanager
    def taken_over(self) -> Iterator[bool]:
        """Yields False if a run is still using the host."""
        while not self._acquire():
            if not self._news.exists():
                yield False
                return
        try:
            with suppress(FileNotFoundError):
                if time.time() - self._news.stat().st_mtime < _NEWS_S:
                    for line in self._news.read_text(encoding="utf-8").splitlines():
                        self._tell(line)
                self._news.unlink()
            yield True
            self._news.unlink(missing_ok=True)
        finally:
            self._lock.release()

    def _acquire(self) -> bool:
        with suppress(filelock.Timeout):
            self._lock.acquire(timeout=_WIND_DOWN_S)
        return self._lock.is_locked

    def abandoned(self) -> list[str]:
        """The containers that are paused though no run holds the host, as after a kill."""
        if not (ledger := self._read()):
            return []
        try:
            with self._lock.acquire(blocking=False):
                return [self._called(name) for name in ledger]
        except filelock.Timeout:
            return []

    def pause(self, names: Sequence[str]) -> None:
        """Every one is made ready to come back before the first is stopped."""
        if not names:
            return
        with open_docker(self._host) as dockerd:
            ledger, pauses = self._read(), {}
            for container in filter(None, (find_container(dockerd, name) for name in names)):
                if container.name in ledger and not (container.is_running and ledger[container.name]["has_stopped"]):
                    pauses[container.name] = _pause_of(ledger[container.name])
                elif not container.is_running:
                    self._tell(f"{container} is not running, so it is neither stopped nor started afterwards.")
                elif container.name not in pauses:
                    self._tell(f"Pausing {container}. It is started again when the study ends.")
                    pauses[container.name] = pausing.prepare(container)
            for name, pause in pauses.items():
                self._write(ledger | {name: {"pause": asdict(pause), "has_stopped": False}})
                pausing.stop(dockerd, pause)
                available_gib = pausing.available_gib(dockerd.host)
                ledger[name] = {"pause": asdict(pause), "has_stopped": True, "available_gib": available_gib}
                self._write(ledger)

    def hand_back(self) -> list[str]:
        """Returns the names of those that did not come back; they stay in the ledger."""
        if not (ledger := self._read()):
            return []
        with suppress(OSError):  # a full disk must not keep the owner's server down
            self._news.touch()
        began = time.monotonic()
        with open_docker(self._host) as dockerd:
            with _not_interrupted():
                started = self._start(dockerd, ledger)
            self._wait(dockerd, ledger, started, began)
        return list(ledger)

    def _start(self, dockerd: Dockerd, ledger: dict[str, Any]) -> dict[str, str | None]:
        started: dict[str, str | None] = {}
        for name, entry in ledger.items():
            with self._reporting(name):
                self._tell(f"Starting {self._called(name)} again.")
                if not entry["has_stopped"]:  # Docker may be stopping it still
                    pausing.stop(dockerd, _pause_of(entry))
                    entry["has_stopped"] = True
                    with suppress(AutotuneError):
                        self._write(ledger)
                if not started:
                    pausing.wait_for_memory(dockerd.host, entry.get("available_gib"))
                started[name] = pausing.start_again(dockerd, _pause_of(entry))
        return started

    def _wait(self, dockerd: Dockerd, ledger: dict[str, Any], started: dict[str, str | None], began: float) -> None:
        for name, exec_id in started.items():
            with self._reporting(name):
                address = pausing.wait_for_answer(dockerd, _pause_of(ledger[name]), exec_id)
                took = duration(time.monotonic() - began)
                if address:
                    self._announce(f"{self._called(name)} answers again at {address}, after {took}.")
                else:
                    self._announce(f"{self._called(name)} is running again. It answered at no port before the pause.")
                del ledger[name]
                with suppress(AutotuneError):
                    self._write(ledger)

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except AutotuneError as error:
            self._announce(f"{self._called(name)} did NOT come back: {str(error).rstrip('.')}.")

    def _announce(self, line: str) -> None:
        self._tell(line)
        with suppress(OSError), self._news.open("a", encoding="utf-8") as news:
            print(line, file=news)

    def _called(self, name: str) -> str:
        return name if self._host == LOCAL else f"{name} on {self._host}"

    def _read(self) -> dict[str, Any]:
        return dict(json.loads(self._ledger.read_bytes())) if self._ledger.exists() else {}

    def _write(self, ledger: dict[str, Any]) -> None:
        if ledger:
            write_text(self._ledger, json.dumps(ledger))
        else:
            self._ledger.unlink(missing_ok=True)


@contextmanager
def _not_interrupted() -> Iterator[None]:
    """Starting the owner's server takes seconds, and is what whoever presses Ctrl-C wants too."""
    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: None) for number in stops}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _pause_of(entry: dict[str, Any]) -> pausing.PausedContainer:
    return pausing.PausedContainer(**{**entry["pause"], "ports": tuple(entry["pause"]["ports"])})


def loans_of(stored: StoredStudy, say: Callable[[str], None]) -> list[Loan]:
    """Of every host that this machine has borrowed for the study."""
    return [Loan(stored, unquote(folder.name), say) for folder in sorted(unattended_folder(stored).glob("hosts/*"))]
