"""A trial's log file: scrubbed as it is written, and cut in the middle if it grows too long."""

from __future__ import annotations

import codecs
import io
import re
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from autotune.errors import HostUnavailable

HEAD_CHARACTERS = 2_000_000
TAIL_CHARACTERS = 1_000_000
_LONGEST_LINE = 16_000
WORKER_LINE = re.compile(r"^\[worker (\d+)\] (.*\n?)", re.MULTILINE)
_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def of_the_head(log: str) -> str:
    """Return a trial's log without the workers' lines."""
    return WORKER_LINE.sub("", log)


class Log:
    """A trial's log file. Safe to share between threads. The head is on disk at once, and the tail on `close`."""

    def __init__(self, path: Path, scrub: Callable[[str], str]) -> None:
        self.listener: Callable[[str], None] = lambda text: None
        self._scrub_known = scrub
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head, self._tail, self._pending = io.StringIO(), deque[str](), ""
        self._length = self._tail_length = 0
        self._hidden: dict[str, str] = {}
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

    def feed_from_worker(self, rank: int, data: bytes) -> None:
        """Whole lines from another node of the cluster, each of which is marked with its rank."""
        with self._turn:
            lines = self._scrub(data.decode(errors="replace")).splitlines()
            self._keep("".join(f"[worker {rank}] {line[:_LONGEST_LINE]}\n" for line in lines))

    def hide(self, masks: Mapping[str, str]) -> None:
        """Secrets that only the host knew of, such as those in an --env-file."""
        with self._turn:
            self._hidden |= masks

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
            tail = "".join(self._tail)
            return self._head.getvalue()[since:] + tail[max(0, since - (self._length - len(tail))) :]

    def close(self) -> None:
        with self._turn:
            self.end_line()
            is_cut = self._head.tell() + self._tail_length < self._length
            self._write("[autotune] the middle of this log was cut\n" * is_cut + "".join(self._tail))
            self._file.close()

    def _keep(self, text: str) -> None:
        if not text:
            return
        text = self._scrub(_CONTROLS.sub("", text))
        self._length += len(text)
        self.listener(text)
        room = 0 if self._tail else text.rfind("\n", 0, HEAD_CHARACTERS - self._head.tell()) + 1
        self._head.write(text[:room])
        self._write(text[:room])
        for line in text[room:][-TAIL_CHARACTERS:].splitlines(keepends=True):
            self._tail.append(line)
            self._tail_length += len(line)
        while self._tail_length > TAIL_CHARACTERS:
            self._tail_length -= len(self._tail.popleft())

    def _scrub(self, text: str) -> str:
        for value, mask in self._hidden.items():
            text = text.replace(value, mask)
        return self._scrub_known(text)

    def _write(self, text: str) -> None:
        if text and not self._file.closed:
            with suppress(OSError):  # on a full disk the trial can still be judged, from memory
                self._file.write(text.encode())
