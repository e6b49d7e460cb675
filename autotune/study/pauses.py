"""Notice when autotune itself stood still: Ctrl-Z, a sleeping laptop, or a jump of the clock."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from autotune.store.workers import Pause

_TICK_S = 0.5
# A busy machine keeps a thread waiting for a second or so. A longer silence means that nothing of autotune ran.
SHORTEST_PAUSE_S = 4.0


class PauseWatch:
    """A wall clock that is read twice a second, so that a longer gap between two readings is a pause."""

    def __init__(self, wall: Callable[[], float]) -> None:
        self._wall = wall
        self._lock = threading.Lock()
        self._last = wall()
        self._set_back_s = 0.0
        self._pauses: tuple[Pause, ...] = ()

    @contextmanager
    def ticking(self) -> Iterator[None]:
        done = threading.Event()

        def tick() -> None:
            while not done.wait(_TICK_S):
                self.time()

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def time(self) -> float:
        """The wall clock, except that it never runs backward, which would give a trial a negative length."""
        with self._lock:
            now = self._wall() + self._set_back_s
            gap_s = now - self._last
            if gap_s < 0:
                self._set_back_s -= gap_s
                return self._last
            if gap_s >= SHORTEST_PAUSE_S:
                self._pauses += (Pause(now, gap_s),)
            self._last = now
            return now

    def pauses(self) -> tuple[Pause, ...]:
        """Up to this moment, so a thread that wakes before the ticking one still learns of the pause."""
        self.time()
        return self._pauses

    def paused_s(self) -> float:
        return sum(pause.seconds for pause in self.pauses())
