"""How long to wait for a boot."""

from __future__ import annotations

import re

from autotune.launchers.failures import message_of

SILENCE_LIMIT_S = 20 * 60.0  # a cold FlashInfer build says nothing for many minutes
OVERALL_LIMIT_S = 3 * 3600.0
_LONGEST_PAUSE_OVER_LIMIT_S = 120.0
_LINES_REMEMBERED = 20_000
_LINES_READ_AT_ONCE = 200
_PROGRESS = re.compile(
    r"\d ?%|\d/\d|load|compil|captur|warm|profil|tuning|build|shard|layer|initiali[sz]|progress", re.I
)
_WAITING = re.compile(r"\bwait|\bretry|GET /|timed? ?out", re.I)


class BootDeadline:
    """With no limit, a boot lasts while it logs anything new. Past a limit, only while it logs real progress."""

    def __init__(self, limit_s: float | None, now: float) -> None:
        self._limit_s = limit_s
        self._began = self._last_news = now
        self._last_progress = float("-inf")
        self._seen: set[int] = set()

    def hear(self, text: str, now: float) -> None:
        if len(self._seen) > _LINES_REMEMBERED:
            self._seen.clear()
        for line in text.splitlines()[-_LINES_READ_AT_ONCE:]:
            message = message_of(line)
            if hash(message) in self._seen or _WAITING.search(message):
                continue
            self._seen.add(hash(message))
            self._last_news = now
            if _PROGRESS.search(message):
                self._last_progress = now

    def exhausted(self, now: float) -> str | None:
        """Why to give up, if it is time to."""
        waited_s = now - self._began
        if self._limit_s is None:
            if now - self._last_news > SILENCE_LIMIT_S:
                return f"boot timed out: not ready, and nothing new in the log for {SILENCE_LIMIT_S / 60:g} minutes"
            return f"boot timed out: not ready in {OVERALL_LIMIT_S / 3600:g} h" if waited_s > OVERALL_LIMIT_S else None
        progressing = now - self._last_progress < min(self._limit_s, _LONGEST_PAUSE_OVER_LIMIT_S)
        allowed_s = max(4 * self._limit_s, self._limit_s + 60) if progressing else self._limit_s
        return f"boot timed out: not ready in {self._limit_s:g} s" if waited_s > allowed_s else None
