"""A proxy that passes everything on as it comes, and hands over a copy of each POST once it has ended."""

from __future__ import annotations

import asyncio
import signal
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from yarl import URL

from autotune.traffic.protocols import at_path

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SILENCE_S = 60.0
# They concern one connection, and each side has its own. The last is answered here.
_PER_HOP = frozenset(
    ("connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "trailer", "transfer-encoding")
) | {"upgrade", "host", "expect"}
_UNASKED = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")  # aiohttp would add these of itself
_CONNECT_S = 10.0  # the only time limit: a long prefill may be silent for many minutes
_GOODBYE_S = 0.5  # for replies under way at Ctrl-C
_BAD_GATEWAY, _CLIENT_LEFT = 502, 499


@dataclass
class Capture:
    """One request and its reply, as they passed."""

    path: str
    at: float  # seconds of the epoch
    request: bytes
    request_headers: Mapping[str, str]
    status: int = _CLIENT_LEFT
    reply_headers: Mapping[str, str] = field(default_factory=dict)
    reply: list[bytes] = field(default_factory=list)
    seconds: float = 0.0
    is_cut: bool = False  # the reply was cancelled or broken off before its end

    @property
    def size_bytes(self) -> int:
        return len(self.request) + sum(map(len, self.reply))


class Proxy:
    """Forwards to one server. It parses nothing, so that no stream waits for the sake of another."""

    def __init__(self, upstream: URL, *, keep: Callable[[Capture], None], tell: Callable[[str], None]) -> None:
        self._upstream, self._keep, self._tell = upstream, keep, tell
        self._trouble = ""  # what the owner was last told, so that a client's retries do not repeat it

    async def serve(
        self, listener: socket.socket, on_ready: Callable[[], None], on_silence: Callable[[], None]
    ) -> None:
        """Serve until Ctrl-C or SIGTERM. `on_silence` is called if nothing has been posted in the first minute."""
        self._silence = asyncio.get_running_loop().call_later(SILENCE_S, on_silence)
        stop = asyncio.Event()
        for number in ENDING_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._forward)
        runner = web.AppRunner(
            app, access_log=None, auto_decompress=False, handler_cancellation=True, shutdown_timeout=_GOODBYE_S
        )
        # llama.cpp drops a connection that is reused after a stream. Only TLS makes a new one worth avoiding.
        connector = aiohttp.TCPConnector(limit=0, force_close=self._upstream.scheme == "http")
        async with aiohttp.ClientSession(
            connector=connector,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=_UNASKED,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
        ) as self._session:
            await runner.setup()
            try:
                await web.SockSite(runner, listener).start()
                on_ready()
                await stop.wait()
            finally:
                await runner.cleanup()

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        if request.method == "POST":
            self._silence.cancel()
        capture = Capture(request.path, time.time(), await request.content.read(), dict(request.headers))
        is_turn = at_path(request.path) is not None
        try:
            async with self._session.request(
                request.method,
                URL(str(self._upstream).rstrip("/") + request.rel_url.raw_path_qs, encoded=True),
                headers=_end_to_end(request.headers),
                data=capture.request or None,
                allow_redirects=False,
            ) as answer:
                capture.status, capture.reply_headers = answer.status, dict(answer.headers)
                return await self._relay(request, answer, capture if is_turn else None)
        except aiohttp.ClientError as error:
            capture.status = _BAD_GATEWAY
            why = f"autotune record got no answer from {self._upstream}: {_cause(error)}. Check that the server runs."
            self._warn(why)
            # Both OpenAI's clients and Anthropic's show the message of an error in this shape.
            body = {"type": "error", "error": {"type": "api_error", "message": why}}
            return web.json_response(body, status=_BAD_GATEWAY)
        finally:
            if request.method == "POST":
                capture.seconds = capture.seconds or time.time() - capture.at
                self._keep(capture)

    async def _relay(
        self, request: web.Request, answer: aiohttp.ClientResponse, capture: Capture | None
    ) -> web.StreamResponse:
        response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers))
        self._trouble = ""
        if capture:
            capture.is_cut = True
        try:
            await response.prepare(request)
            async for data in answer.content.iter_any():
                if capture:
                    capture.reply.append(data)
                    capture.seconds = time.time() - capture.at
                await response.write(data)
            if capture:
                capture.is_cut = False
        except (aiohttp.ClientError, ConnectionError):
            if request.transport and not request.transport.is_closing():  # else it was the client that left
                self._warn(f"{self._upstream} broke off a reply, and so did the proxy.")
                if capture:
                    capture.status = _BAD_GATEWAY
                request.transport.close()  # without the stream's proper end, so that the client sees it too
        return response

    def _warn(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._tell(f"Warning: {trouble}")
        self._trouble = trouble


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _PER_HOP]


def _cause(error: aiohttp.ClientError) -> str:
    """Describe an error without the request's address, whose query may hold a key."""
    if isinstance(error, aiohttp.ClientResponseError):
        return "what it sent is not HTTP"
    return "no connection in time" if isinstance(error, TimeoutError) else str(error).rstrip(".")
