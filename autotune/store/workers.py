"""Who is running a study's trials: one worker for each host, known to be alive by a lock or a heartbeat."""

from __future__ import annotations

import fcntl
from dataclasses import dataclass
from pathlib import Path

BEAT_S = 5.0
# A worker on another machine counts as dead after this much silence.
GRACE_S = 30.0


@dataclass(frozen=True)
class Worker:
    host: str
    token: str
    pid: int
    started_at: float
    beat_at: float
    left: bool = False

    def lock_file(self, folder: Path) -> Path:
        """Locked for as long as the worker lives, on the machine where it runs."""
        return folder / "workers" / self.token

    def is_local(self, folder: Path) -> bool:
        return self.lock_file(folder).exists()

    def is_alive(self, folder: Path, now: float) -> bool:
        if self.left:
            return False
        try:
            with self.lock_file(folder).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return now - self.beat_at < GRACE_S
        return False
