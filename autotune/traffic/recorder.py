"""`autotune record`: the proxy in this process, and the writer in another.

Parsing an agent's request holds Python's lock for milliseconds, and a disk may hang. In a process of its own, neither
delays a token. That process also outlives a kill of the proxy, for as long as it takes to write what it was given.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import uvloop

from autotune.errors import AutotuneError
from autotune.traffic import addresses
from autotune.traffic.captures import CaptureWriter
from autotune.traffic.proxy import ENDING_SIGNALS, Capture, Proxy
from autotune.traffic.summary import count

_LOOPBACK = "127.0.0.1"
_MOST_WAITING_BYTES = 128 << 20
_WAITING_NEWS_S = 1.0
_NICENESS = 10  # behind the proxy, and still not starved on a busy machine
_NEWS_EVERY_S = 30.0  # often enough to see that it works, and seldom enough to scroll through a day
_WRITER_GONE = "The process that writes the recording has ended, so nothing more is recorded. Start the recorder again."


def record(
    url: str, path: Path, *, listen: str = _LOOPBACK, port: int, say: Callable[[str], None], tell: Callable[[str], None]
) -> None:
    """Record until Ctrl-C. `say` gets the address and the last summary, and `tell` all that comes between."""

    def tell_if_possible(news: str) -> None:
        with contextlib.suppress(OSError):  # its log may lie on the disk that is full
            tell(news)

    upstream = addresses.upstream(url)
    with addresses.listener(listen, port, upstream) as listener:
        captures = CaptureWriter(path, tell_if_possible)
        inbox, outbox = multiprocessing.Pipe(duplex=False)

        def write() -> None:
            os.nice(_NICENESS)  # it reads a turn at the very moment when an agent sends the next
            listener.close()
            outbox.close()
            _write_until_closed(inbox, captures, tell_if_possible)
            with contextlib.suppress(OSError):
                say("\n".join([f"Recorded in {path}:", *(f"  {sentence}" for sentence in captures.sentences())]))

        def announce() -> None:
            say(f"Listening on {addresses.url_of(listener)}")
            tell(f"Requests go on to {upstream}, and are recorded in {path}. Ctrl-C ends it.")
            if warning := addresses.exposure(listener, upstream):
                tell(warning)
            tell(addresses.client_advice(listener))

        def warn_of_silence() -> None:
            tell_if_possible(addresses.silence_advice(listener))

        writer = _start_uninterruptible(write)
        inbox.close()
        captures.close()
        backlog = Backlog(outbox.send, tell_if_possible)
        try:
            proxy = Proxy(upstream, keep=backlog.put, tell=tell_if_possible)
            # Requests that arrive together wait for each other, and uvloop takes a fifth less time over each.
            uvloop.run(proxy.serve(listener, announce, warn_of_silence))
        finally:
            listener.close()
            backlog.finish()
            outbox.close()
            writer.join()
    if backlog.dropped:
        say(f"  Lost, because writing did not keep up: {count(backlog.dropped, 'request')}.")
    if writer.exitcode:
        raise AutotuneError(_WRITER_GONE)


class Backlog:
    """The captures that wait for the writing process. Beyond a limit, new ones are dropped and counted."""

    def __init__(self, send: Callable[[Capture], None], tell: Callable[[str], None]) -> None:
        self._send, self._tell = send, tell
        self._sender = ThreadPoolExecutor(1)  # a pipe blocks when it is full
        self._waiting: deque[tuple[Future[None], int]] = deque()  # each with its bytes
        self._bytes = self.dropped = 0

    def put(self, capture: Capture) -> None:
        self._forget_sent()
        size = capture.size_bytes
        if self._waiting and self._bytes + size > _MOST_WAITING_BYTES:
            if not self.dropped:
                self._tell("Warning: requests come faster than they are written. All pass, but some go unrecorded.")
            self.dropped += 1
            return
        self._waiting.append((self._sender.submit(self._hand_over, capture), size))
        self._bytes += size

    def finish(self) -> None:
        """Wait until all are handed over. If that takes a while, say so, and let Ctrl-C or SIGTERM give up the rest."""
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            while left := wait([sending for sending, _ in self._waiting], _WAITING_NEWS_S).not_done:
                self._tell(f"Still writing: {count(len(left), 'request')} left. Ctrl-C again gives them up.")
        except KeyboardInterrupt:
            self.dropped += sum(sending.cancel() for sending, _ in self._waiting)
        finally:
            signal.signal(signal.SIGTERM, before)
            self._sender.shutdown()

    def _forget_sent(self) -> None:
        while self._waiting and self._waiting[0][0].done():
            self._bytes -= self._waiting.popleft()[1]

    def _hand_over(self, capture: Capture) -> None:
        try:
            self._send(capture)
        except OSError:
            self._tell(f"Warning: {_WRITER_GONE}")


def _start_uninterruptible(work: Callable[[], None]) -> BaseProcess:
    """Start a process that ignores Ctrl-C, so that it ends only when it has written everything."""
    process = multiprocessing.get_context("fork").Process(target=work)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return process


def _write_until_closed(inbox: Connection, captures: CaptureWriter, tell: Callable[[str], None]) -> None:
    has_news, news_at = False, 0.0
    with contextlib.suppress(EOFError, OSError):  # the latter if the proxy was killed while it sent
        while True:
            if inbox.poll(max(0.0, news_at - time.monotonic()) if has_news else None):
                captures.take(inbox.recv())
                has_news = True
            if has_news and time.monotonic() >= news_at:
                tell(f"{time.strftime('%H:%M')}  {' '.join(captures.sentences())}")
                has_news, news_at = False, time.monotonic() + _NEWS_EVERY_S
