"""Run one worker for each host, with heartbeats, until the study is done or someone stops it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from autotune.errors import AutotuneError
from autotune.store import StoredStudy
from autotune.store.workers import BEAT_S
from autotune.study.loop import Watcher, run_trials
from autotune.study.testbed import HostTestbed

_WIND_DOWN_S = 40.0


@dataclass(frozen=True)
class _SharedClock:
    """The database's time, so that workers agree; a sleep ends early when the study is stopped."""

    time: Callable[[], float]
    stopping: threading.Event

    def sleep(self, seconds: float, /) -> None:
        self.stopping.wait(seconds)


def run_workers(stored: StoredStudy, testbeds: Sequence[HostTestbed], watcher: Watcher) -> None:
    """Raises KeyboardInterrupt if the study was stopped, and a host's error if no host saw it through."""
    _Workers(stored, testbeds, watcher).run()


class _Workers:
    def __init__(self, stored: StoredStudy, testbeds: Sequence[HostTestbed], watcher: Watcher) -> None:
        self._stored, self._rigs, self._watcher = stored, testbeds, watcher

    def run(self) -> None:
        ends: list[Future[None]] = [Future() for _ in self._rigs]
        try:
            for testbed, end in zip(self._rigs, ends, strict=True):
                threading.Thread(target=self._work, args=(testbed, end), daemon=True).start()
            wait(ends)
        except KeyboardInterrupt:
            self._stop()
            wait(ends, _WIND_DOWN_S)
            raise
        if self._watcher.stopping.is_set():
            raise KeyboardInterrupt
        errors = [error for end in ends if (error := end.exception())]
        for error in errors:
            if len(errors) == len(ends) or not isinstance(error, AutotuneError):
                raise error

    def _work(self, testbed: HostTestbed, end: Future[None]) -> None:
        try:
            with self._heartbeat(testbed.host):
                clock = _SharedClock(self._stored.database.time, self._watcher.stopping)
                run_trials(self._stored, testbed, clock, self._watcher)
        except Exception as error:  # noqa: BLE001 - handed to the thread that waits
            if len(self._rigs) > 1:
                self._watcher.say(f"{testbed.host} runs no more trials. {error}")
            end.set_exception(error)
        else:
            end.set_result(None)

    @contextmanager
    def _heartbeat(self, host: str) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(BEAT_S):
                # A missed beat loses nothing, and the loop's next write reports a database that stays away.
                with suppress(AutotuneError):
                    if self._stored.beat(worker):
                        self._stop()

        with self._stored.working_on(host) as worker:
            (thread := threading.Thread(target=beat, daemon=True)).start()
            try:
                yield
            finally:
                done.set()
                thread.join()

    def _stop(self) -> None:
        self._watcher.stopping.set()
        for testbed in self._rigs:
            with suppress(AutotuneError):  # an unreachable host is cleaned up by the next `resume` or `stop`
                testbed.abort()
