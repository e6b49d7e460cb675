"""The one clock that notices when this process was suspended: by Ctrl-Z, a sleeping laptop or a jump of the time."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

TICK_S = 0.25
# A busy machine keeps a thread waiting for a second or so. A longer gap means that nothing of autotune ran.
SHORTEST_SUSPENSION_S = 2.5


@dataclass(frozen=True)
class Suspension:
    """A period in which the process did not run."""

    ended_at: float
    seconds: float


class Clock:
    """A wall clock that is read every tick, so that a long gap between two readings is a suspension.

    It is the wall clock because the monotonic one does not count the time for which a machine sleeps.
    """

    def __init__(self, wall: Callable[[], float]) -> None:
        self._wall = wall
        self._lock = threading.Lock()
        self._last = wall()
        self._set_back_s = 0.0
        self._suspensions: tuple[Suspension, ...] = ()

    def time(self) -> float:
        """Return the wall time, except that it never runs backward, which would give a trial a negative length."""
        with self._lock:
            now = self._wall() + self._set_back_s
            gap_s = now - self._last
            if gap_s < 0:
                self._set_back_s -= gap_s
                return self._last
            if gap_s >= SHORTEST_SUSPENSION_S:
                self._suspensions += (Suspension(now, gap_s),)
            self._last = now
            return now

    def suspensions(self) -> tuple[Suspension, ...]:
        """Return all of them up to this moment, even to a thread that wakes before the ticking one."""
        self.time()
        return self._suspensions

    def suspended_s(self) -> float:
        return sum(suspension.seconds for suspension in self.suspensions())

    def awake_time(self) -> float:
        """Return a time that has not advanced during any suspension."""
        now = self.time()
        return now - sum(suspension.seconds for suspension in self._suspensions if suspension.ended_at <= now)


@functools.cache
def process_clock() -> Clock:
    """Return this process's clock, which ticks from the first call on."""
    clock = Clock(time.time)

    def tick() -> None:
        while True:
            time.sleep(TICK_S)
            clock.time()

    threading.Thread(target=tick, daemon=True).start()
    return clock


class Stopwatch:
    """Counts the seconds since it was made, without those for which the process was suspended."""

    def __init__(self) -> None:
        self._began = process_clock().awake_time()

    def now(self) -> float:
        return process_clock().awake_time() - self._began
