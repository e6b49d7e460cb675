"""Run one worker for each host, with heartbeats, until the study is done or someone stops it."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.clock import Suspension, process_clock
from autotune.errors import AutotuneError, DatabaseUnavailable
from autotune.store import StoredStudy
from autotune.store.workers import BEAT_S
from autotune.study.loop import Watcher, run_trials
from autotune.study.testbed import HostTestbed

_WIND_DOWN_S = 40.0  # for a worker to record its trial once the server is gone; `study stop` kills after 60 s
# Two faults set one settings aside. When the next ones fail twice too, the fault does not depend on the settings.
_MOST_FAULTS_IN_A_ROW = 4


@dataclass(frozen=True)
class _SharedClock:
    """The database's time, so that workers agree; a sleep ends early when the study is stopped."""

    offset_s: float  # of the database's clock from this process's
    stopping: threading.Event

    def time(self) -> float:
        return process_clock().time() + self.offset_s

    def suspensions(self) -> tuple[Suspension, ...]:
        return tuple(replace(one, ended_at=one.ended_at + self.offset_s) for one in process_clock().suspensions())

    def sleep(self, seconds: float, /) -> None:
        self.stopping.wait(seconds)


def errors_file(stored: StoredStudy) -> Path:
    """Return the file for autotune's own unexpected errors and their tracebacks."""
    return stored.folder / "errors.log"


def run_workers(
    stored: StoredStudy, testbeds: Sequence[HostTestbed], watcher: Watcher, *, only_tries: bool = False
) -> None:
    """Raises KeyboardInterrupt if the study was stopped, and a host's error if no host saw it through."""
    _Workers(stored, testbeds, watcher, only_tries).run()


class _Workers:
    """A thread for each host. Whatever is raised in one, it either goes on or reports its end."""

    def __init__(
        self, stored: StoredStudy, testbeds: Sequence[HostTestbed], watcher: Watcher, only_tries: bool
    ) -> None:
        self._stored, self._testbeds, self._only_tries = stored, testbeds, only_tries
        self._clock = _SharedClock(stored.database.time() - process_clock().time(), watcher.stopping)
        self._logged: set[str] = set()
        self._watcher = Watcher(
            changed=self._harmless(watcher.changed),
            say=self._harmless(watcher.say),
            stopping=watcher.stopping,
            paused_s=process_clock().suspended_s,
        )

    def run(self) -> None:
        ends: list[Future[None]] = []
        try:
            for testbed in self._testbeds:
                end: Future[None] = Future()
                threading.Thread(target=self._work, args=(testbed, end), daemon=True).start()
                ends.append(end)
            wait(ends)
        except KeyboardInterrupt:
            self._stop()
            wait(ends, _WIND_DOWN_S)
            raise
        if self._watcher.stopping.is_set():
            raise KeyboardInterrupt
        errors = [error for error in map(Future.exception, ends) if error]
        if len(errors) == len(ends):
            raise errors[0]

    def _work(self, testbed: HostTestbed, end: Future[None]) -> None:
        try:
            with self._heartbeat(testbed.host):
                self._run_despite_faults(testbed)
        except BaseException as error:  # noqa: BLE001 - handed to the thread that waits
            if len(self._testbeds) > 1:
                self._watcher.say(f"{testbed.host} runs no more trials. {error}")
            end.set_exception(error)
        else:
            end.set_result(None)

    def _run_despite_faults(self, testbed: HostTestbed) -> None:
        faults, measured_before = 0, 0
        while True:
            try:
                run_trials(self._stored, testbed, self._clock, self._watcher, only_tries=self._only_tries)
                return
            except AutotuneError:
                raise
            except BaseException as error:  # a fault of autotune's own should cost a trial, not the study
                self._log(error)
                measured = sum(trial.outcome == "measured" for trial in self._stored.load().trials)
                faults = faults + 1 if measured == measured_before else 1
                measured_before = measured
                problem = self._stored.scrub(f"autotune failed with {error!r} (see {errors_file(self._stored)})")
                if faults >= _MOST_FAULTS_IN_A_ROW:
                    raise AutotuneError(f"{problem}, {faults} times in a row. Finished trials are kept.") from error
                self._watcher.say(f"{problem}. Going on.")

    def _harmless(self, call: Callable[..., object]) -> Callable[..., None]:
        """Wrap `call` so that its errors are only logged.

        What only shows or tends the study must not be able to end it.
        """

        def guarded(*arguments: object) -> None:
            try:
                call(*arguments)
            except DatabaseUnavailable:
                pass  # the loop's next write waits for it, and says so
            except BaseException as error:  # noqa: BLE001 - rich answers a closed pipe with SystemExit
                self._log(error)

        return guarded

    def _log(self, error: BaseException) -> None:
        text = self._stored.scrub("".join(traceback.format_exception(error)))
        if text not in self._logged:
            self._logged.add(text)
            with suppress(OSError), errors_file(self._stored).open("a", errors="replace") as file:
                file.write(f"{text}\n")

    @contextmanager
    def _heartbeat(self, host: str) -> Iterator[None]:
        done = threading.Event()

        @self._harmless
        def beat() -> None:
            if self._stored.beat(replace(worker, pauses=self._clock.suspensions())):
                self._stop()

        def keep_beating() -> None:
            while not done.wait(BEAT_S):
                beat()

        with self._stored.working_on(host) as worker:
            thread = threading.Thread(target=keep_beating, daemon=True)
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()

    def _stop(self) -> None:
        self._watcher.stopping.set()
        for testbed in self._testbeds:
            with suppress(AutotuneError):  # an unreachable host is cleaned up by the next `resume` or `stop`
                testbed.abort()
