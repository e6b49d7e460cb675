"""Let a running study outlive its terminal, a pipe that is closed or no longer read, and an impatient Ctrl-C."""

from __future__ import annotations

import errno
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

# Winding down removes the server and records its trial, which a further Ctrl-C within this time must not cut short.
_WIND_DOWN_S = 30.0
# The live view writes once a second, so a terminal that is read again after hours is not sent all that it missed.
_MOST_WAITING = 2000

# What is still to be written, and where to. None ends the writer.
_Backlog = queue.Queue[tuple[TextIO, str] | None]


class _QueuedStream:
    """A stream that never fails and never waits: Ctrl-S, a pager or a frozen ssh link holds up only its writer."""

    def __init__(self, stream: TextIO, backlog: _Backlog) -> None:
        self._stream, self._backlog = stream, backlog

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._backlog.put((self._stream, "" + text))  # bytes must fail here, by which typer knows a text stream
        if self._backlog.qsize() > _MOST_WAITING:
            with suppress(queue.Empty):
                self._backlog.get_nowait()
        return len(text)

    def flush(self) -> None:
        """The writer flushes each piece."""


def discard_output(stream: TextIO) -> None:
    """Send whatever else is written to `stream` nowhere, so that it cannot fail, even as Python exits."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)


def _write_out(backlog: _Backlog) -> None:
    for stream, text in iter(backlog.get, None):
        try:
            stream.write(text)
            stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # its reader is gone for good, where a full disk may be cleared
                discard_output(stream)


@contextmanager
def _queued_output() -> Iterator[None]:
    backlog = _Backlog()
    writer = threading.Thread(target=_write_out, args=(backlog,), daemon=True)
    writer.start()
    try:
        with (
            redirect_stdout(cast(TextIO, _QueuedStream(sys.stdout, backlog))),
            redirect_stderr(cast(TextIO, _QueuedStream(sys.stderr, backlog))),
        ):
            yield
    finally:
        backlog.put(None)
        writer.join()


@contextmanager
def unattended() -> Iterator[None]:
    """In the block, output cannot fail or block, a hang-up does nothing, and only the first Ctrl-C interrupts."""
    interrupted_at = float("-inf")

    def interrupt(*_: object) -> None:
        nonlocal interrupted_at
        if time.monotonic() - interrupted_at > _WIND_DOWN_S:
            interrupted_at = time.monotonic()
            raise KeyboardInterrupt

    with ExitStack() as stack:
        # Child processes inherit this, as under nohup.
        stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_IGN))
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        stack.enter_context(_queued_output())
        yield
