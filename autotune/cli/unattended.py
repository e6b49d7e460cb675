"""Let a running study outlive its terminal, a closed pipe and an impatient Ctrl-C."""

from __future__ import annotations

import errno
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

# Winding down removes the server and records its trial, which a further Ctrl-C within this time must not cut short.
_WIND_DOWN_S = 30.0


class _ForgivingStream:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._forgiving(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._forgiving(self._stream.flush)

    def _forgiving(self, write: Callable[[], object]) -> None:
        try:
            write()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):
                # Its reader is gone for good, and whatever else writes there must not fail either.
                nowhere = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nowhere, self._stream.fileno())
                os.close(nowhere)


@contextmanager
def unattended() -> Iterator[None]:
    """In the block, a hang-up does nothing, and only the first of several Ctrl-C interrupts."""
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
        stack.enter_context(redirect_stdout(cast(TextIO, _ForgivingStream(sys.stdout))))
        stack.enter_context(redirect_stderr(cast(TextIO, _ForgivingStream(sys.stderr))))
        yield
