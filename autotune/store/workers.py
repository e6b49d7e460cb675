"""Who is running a study's trials: one worker for each host, known to be alive by a lock or a heartbeat."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from autotune.clock import Suspension

BEAT_S = 5.0  # often enough for `study stop` to feel prompt, and too seldom to disturb a timing
GRACE_S = 30.0  # a worker on another machine counts as dead once it has missed this many seconds of beats


@dataclass(frozen=True)
class Worker:
    """The process that runs one host's trials, as of its last heartbeat."""

    host: str
    token: str  # tells this run from any other
    pid: int
    started_at: float
    beat_at: float
    left: bool = False
    pauses: tuple[Suspension, ...] = ()

    def lock_file(self, folder: Path) -> Path:
        """Return the file that is locked for as long as the worker lives, on the machine where it runs."""
        return folder / "workers" / self.token

    def is_local(self, folder: Path) -> bool:
        return self.lock_file(folder).exists()

    def is_alive(self, folder: Path, now: float) -> bool:
        if self.left:
            return False
        if self.is_local(folder):
            # Whoever may not write there cannot try the lock, and goes by the heartbeat.
            with suppress(OSError):
                return _is_held(self.lock_file(folder))
        return now - self.beat_at < GRACE_S

    def awake_until(self, since: float) -> float:
        """Return the time of its last heartbeat, less the time for which it was suspended after `since`."""
        return self.beat_at - sum(pause.seconds for pause in self.pauses if pause.ended_at > since)


def _is_held(path: Path) -> bool:
    # Those who look take turns, or each could take the other's try for the worker's hold.
    with FileLock(path.with_name("looking")):
        try:
            with FileLock(path, blocking=False):
                return False
        except Timeout:
            return True
