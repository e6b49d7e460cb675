"""`autotune record`: the proxy in this process, and the writer in another.

Parsing an agent's request holds Python's lock for milliseconds, and a disk may hang. In a process of its own, neither
delays a token. That process also outlives a kill of the proxy, for as long as it takes to write what it was given.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import uvloop
from yarl import URL

from autotune.errors import AutotuneError, InputError
from autotune.secrets import hide_password
from autotune.traffic.captures import CaptureWriter
from autotune.traffic.proxy import ENDING_SIGNALS, Capture, Proxy

_LOOPBACK = "127.0.0.1"
_NICENESS = 10  # behind the proxy, and still not starved on a busy machine
_NEWS_EVERY_S = 30.0  # often enough to see that it works, and seldom enough to scroll through a day
_WRITER_GONE = "The process that writes the recording has ended, so nothing more is recorded. Start the recorder again."


def record(url: str, path: Path, *, port: int, say: Callable[[str], None], tell: Callable[[str], None]) -> None:
    """Until Ctrl-C. `say` gets the address and the last summary, and `tell` all that comes between."""

    def tell_if_possible(news: str) -> None:
        with contextlib.suppress(OSError):  # its log may lie on the disk that is full
            tell(news)

    upstream = _upstream(url, port)
    with _listen(port) as listener:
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
            address = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
            say(f"Listening on {address}")
            tell(
                f"Requests go on to {upstream}, and are recorded in {path}. Ctrl-C ends it.\n"
                f"Give your client OPENAI_BASE_URL={address}/v1 or ANTHROPIC_BASE_URL={address}"
            )

        writer = _start_uninterruptible(write)
        inbox.close()
        captures.close()
        try:
            _serve(upstream, listener, outbox, announce, tell_if_possible)
        finally:
            outbox.close()
            writer.join()
    if writer.exitcode:
        raise AutotuneError(_WRITER_GONE)


def _start_uninterruptible(work: Callable[[], None]) -> BaseProcess:
    """Ctrl-C reaches every process of a terminal, but this one ends only when it has written everything."""
    process = multiprocessing.get_context("fork").Process(target=work)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return process


def _serve(
    upstream: URL, listener: socket.socket, outbox: Connection, ready: Callable[[], None], tell: Callable[[str], None]
) -> None:
    def send(capture: Capture) -> None:
        try:
            outbox.send(capture)
        except OSError:
            tell(f"Warning: {_WRITER_GONE}")

    def keep(capture: Capture) -> None:
        sender.submit(send, capture)

    with ThreadPoolExecutor(1) as sender:  # a pipe blocks when it is full
        # Requests that arrive together wait for each other, and uvloop takes a fifth less time over each.
        uvloop.run(Proxy(upstream, keep=keep, tell=tell).serve(listener, ready))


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


def _upstream(url: str, port: int) -> URL:
    try:
        address = URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except ValueError:
        address = URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError(f"{hide_password(url)!r} is not a server's address. Write it like http://localhost:8000.")
    if address.user or address.password or address.query:
        raise InputError("The server's address holds a password or a query. Leave it out: your client's own passes on.")
    if address.port == port and address.host in (_LOOPBACK, "localhost", "0.0.0.0"):
        raise InputError(f"--port {port} is the server's own port. Choose another, or leave it out.")
    return address.with_path(address.path.rstrip("/").removesuffix("/v1"))


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise InputError(f"Port {port} cannot be used: {why}. Choose another with --port, or leave it out.") from None
