"""A trial's log file: scrubbed as it is written, and cut in the middle if it grows too long."""

from __future__ import annotations

import codecs
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from autotune.errors import HostUnavailable

HEAD_CHARACTERS = 2_000_000
TAIL_CHARACTERS = 1_000_000
_LONGEST_LINE = 16_000
_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class Log:
    """Safe to share between threads. The head is on disk at once, and the tail on `close`."""

    def __init__(self, path: Path, scrub: Callable[[str], str]) -> None:
        self.listener: Callable[[str], None] = lambda text: None
        self._scrub = scrub
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = self._tail = self._pending = ""
        self._cut = False
        self._length = 0
        self._turn = threading.RLock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise HostUnavailable(f"Cannot write the log {path}: {error.strerror}.") from None

    def feed(self, data: bytes) -> None:
        with self._turn:
            text = (self._pending + self._decoder.decode(data)).replace("\r\n", "\n").replace("\r", "\n")
            lines, newline, self._pending = text.rpartition("\n")
            self._keep(lines + newline)
            if len(self._pending) > 2 * _LONGEST_LINE:
                # Scrubbed before it is cut, and the end waits for the rest of any secret that it begins.
                clean = self._scrub(self._pending)
                self._pending = clean[-_LONGEST_LINE:]
                self._keep(clean[:-_LONGEST_LINE] + "\n")

    def note(self, text: str) -> None:
        """A line of autotune's own."""
        with self._turn:
            self.end_line()
            self._keep("".join(f"[autotune] {line}\n" for line in text.splitlines()))

    def end_line(self) -> None:
        with self._turn:
            if self._pending:
                self.feed(b"\n")

    def mark(self) -> int:
        return self._length

    def text(self, since: int = 0) -> str:
        """What is kept of all that followed a `mark`."""
        with self._turn:
            return self._head[since:] + self._tail[max(0, since - (self._length - len(self._tail))) :]

    def close(self) -> None:
        with self._turn:
            self.end_line()
            self._write(("[autotune] the middle of this log was cut\n" if self._cut else "") + self._tail)
            self._file.close()

    def _keep(self, text: str) -> None:
        if not text:
            return
        text = self._scrub(_CONTROLS.sub("", text))
        self._length += len(text)
        self.listener(text)
        room = 0 if self._tail else text.rfind("\n", 0, HEAD_CHARACTERS - len(self._head)) + 1
        self._head += text[:room]
        self._write(text[:room])
        self._tail += text[room:]
        if len(self._tail) > TAIL_CHARACTERS:
            self._tail, self._cut = self._tail[-TAIL_CHARACTERS:].partition("\n")[2] or "\n", True

    def _write(self, text: str) -> None:
        if text and not self._file.closed:
            with suppress(OSError):  # on a full disk the trial can still be judged, from memory
                self._file.write(text.encode())
