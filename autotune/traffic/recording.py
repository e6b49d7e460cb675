"""The file that `autotune record` writes: a line of JSON for each request, with only the text that is new in it."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import uuid
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.traffic.protocols import PROTOCOLS, Json
from autotune.traffic.request_log import Entry, Exchange, RequestLog

MARK, FORMAT = "autotune_record", 1  # the first key of every line, and its value
# Each completes "Left out: 3 requests ...".
DAMAGED = "on a line that is cut short or damaged"
ORPHANED = "built on a line that is gone"
_OPENING = f'{{"{MARK}"'.encode()
_COUNTS = ("prompt_tokens", "cached_tokens", "reply_tokens")
_INLINE_CHARS = 80  # a shorter field is written in every line, where a reader looks for it


def is_recording(path: Path) -> bool:
    """Return whether the file begins as a recorder left it."""
    try:
        with path.open("rb") as file:
            return _OPENING in file.read(2 * len(_OPENING))
    except OSError:
        return False


def is_line(record: object) -> bool:
    return isinstance(record, dict) and MARK in record


def lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each line's place and value. One that is not JSON, as a kill leaves it, gives an empty recorded line."""
    with path.open("rb") as file:
        for number, line in enumerate((line for run in file for line in run.splitlines()), 1):
            if b"{" in line:
                yield from ((f"line {number}", value) for value in _values(line))


def _values(line: bytes) -> list[Any]:
    """Parse a line, which holds several values where `cat` joined a file to one that did not end its last line."""
    try:
        return [json.loads(line)]
    except (ValueError, RecursionError):
        first, opening, last = line.rpartition(_OPENING)
        return [*_values(first), *_values(opening + last)] if b"{" in first else [{MARK: FORMAT}]


class LineReader:
    """Puts recorded lines into a log, and makes each request whole from the lines before it."""

    def __init__(self, log: RequestLog) -> None:
        self._log = log
        self._histories: dict[str, list[Any]] = {}  # each turn's messages, with None for one that is gone
        self._entries: dict[str, Entry] = {}  # by turn

    def read(self, line: Json, where: str) -> None:
        """Raises ValueError for a line of another format. A line that is damaged is counted."""
        if line[MARK] != FORMAT:
            raise ValueError(f"it was recorded in format {line[MARK]!r}, not {FORMAT}. Upgrade autotune.")
        try:
            if exchange := self._exchange(line, where):
                entry = self._log.add(exchange, self._entries.get(line["after"]), line["keep"])
                self._entries[line["turn"]], self._histories[line["turn"]] = entry, entry.exchange.messages
            else:
                self._log.left_out[ORPHANED] += 1
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            self._log.left_out[DAMAGED] += 1

    def _exchange(self, line: Json, where: str) -> Exchange | None:
        pieces = self._log.pieces
        for key, value in line["pieces"].items():
            pieces.put(key, value)
        history = self._histories.get(line["after"], [])[: line["keep"]]
        if len(history) < line["keep"]:
            return None
        history += map(pieces.by_key.get, line["messages"])
        self._histories[line["turn"]] = history
        unchecked = history[line["keep"] :] if line["after"] in self._entries else history
        if None in unchecked or not all(key in pieces.by_key for key in line["long_fields"].values()):
            return None
        return Exchange(
            PROTOCOLS[line["protocol"]],
            fields=line["fields"] | {name: pieces.by_key[key] for name, key in line["long_fields"].items()},
            messages=history,
            at=datetime.fromisoformat(line["time"]).timestamp(),
            seconds=timedelta(seconds=float(line["seconds"])).total_seconds(),  # which refuses NaN and infinity
            status=int(line["status"]),
            origin=where,
            **{name: None if line[name] is None else int(line[name]) for name in _COUNTS},
        )


class Writer:
    """Adds to a recording, which only its owner may read. `log` holds what the file does."""

    def __init__(self, path: Path) -> None:
        self._path = path
        refusal = f"{path} exists, and is not a recording that can be added to. Give another file with -o."
        try:
            if path.is_file() and path.stat().st_size and not is_recording(path):
                raise InputError(refusal)
            self._open()
        except ValueError:
            raise InputError(refusal) from None
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}. Give another file with -o.") from None

    def _open(self) -> None:
        state, log = self._state(), RequestLog()
        reader = LineReader(log)
        for where, line in lines(self._path) if state else ():
            if is_line(line):
                reader.read(line, where)
        self._file = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        if stat.S_ISREG(os.fstat(self._file).st_mode):
            os.fchmod(self._file, 0o600)
        self.log, self._left_as = log, state or self._state()
        self._written = set(log.pieces.by_key)
        self._latest: dict[int, tuple[str, list[str]]] = {}  # by conversation: its last written turn and history

    def _state(self) -> tuple[int, int, int] | None:
        """Return the inode, size and time of change of the file that now has this name, if it is a plain file."""
        if not self._path.is_file():
            return None
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def follow_edits(self) -> bool:
        """Open and read the file again if another program has edited, replaced or removed it, and say whether so.

        Later lines then build only on what is still there. Raises OSError, or ValueError for another format.
        """
        if self._state() == self._left_as:
            return False
        former = self._file
        self._open()
        os.close(former)
        return True

    def write(self, entry: Entry) -> None:
        """Raises OSError if the line could not be written. Later lines then do not build on it."""
        exchange, pieces = entry.exchange, self.log.pieces
        history = list(map(pieces.key, exchange.messages))
        after, earlier = self._latest.get(entry.conversation, (None, []))
        keep = common_length(history, earlier)
        short = {name: value for name, value in exchange.fields.items() if len(str(value)) <= _INLINE_CHARS}
        long = {name: pieces.key(value) for name, value in exchange.fields.items() if name not in short}
        new = {key: pieces.by_key[key] for key in (*long.values(), *history[keep:]) if key not in self._written}
        turn = uuid.uuid4().hex[:12]  # so that recordings can be joined with `cat`
        line = {
            MARK: FORMAT,
            "time": datetime.fromtimestamp(exchange.at or 0).astimezone().isoformat(),
            "seconds": round(exchange.seconds or 0, 6),
            "conversation": entry.conversation,
            "protocol": exchange.protocol.name,
            "status": exchange.status,
            **{name: getattr(exchange, name) for name in _COUNTS},
            "turn": turn,
            "after": after,
            "keep": keep,
            "fields": short,
            "long_fields": long,
            "messages": history[keep:],
            "pieces": new,
        }
        # Clients that cut text between the halves of a surrogate pair do send such a half, which UTF-8 cannot hold.
        self._append(json.dumps(line, ensure_ascii=False, separators=(",", ":")).encode(errors="replace") + b"\n")
        self._written.update(new)
        self._latest[entry.conversation] = turn, history

    def _append(self, data: bytes) -> None:
        size = os.fstat(self._file).st_size
        if size and os.pread(self._file, 1, size - 1) != b"\n":
            data = b"\n" + data
        written = 0
        try:
            while written < len(data):
                written += os.write(self._file, data[written:])
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, size)
                written = 0
            raise
        finally:
            if self._left_as:  # the size is the one expected, so that an edit in the meantime is noticed too
                inode, size_before, _ = self._left_as
                self._left_as = inode, size_before + written, os.fstat(self._file).st_mtime_ns

    def close(self) -> None:
        os.close(self._file)


def common_length(one: list[Any], other: list[Any]) -> int:
    """Return how many entries at the start of two lists are alike."""
    differing = (at for at, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))
