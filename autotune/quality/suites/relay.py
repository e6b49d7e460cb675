"""A loopback stand-in for the server, through which another program's requests get our guards.

tool-eval-bench reuses connections, takes keep-alives for progress and has no cap on a stream.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import secrets
from collections.abc import AsyncIterator
from urllib.request import getproxies

from autotune.client.http import CHAT, Client, Json
from autotune.client.reply import Reply
from autotune.errors import ServerFault

_HOST = "127.0.0.1"


class Relay:
    """Serves one scenario. `lost` gets the fault if the server is lost meanwhile."""

    def __init__(self, client: Client) -> None:
        self.url = ""
        self.key = secrets.token_hex(16)
        self.lost: asyncio.Future[ServerFault] = asyncio.get_running_loop().create_future()
        self.replies: list[Reply] = []
        self._client = client

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        gone = (ConnectionError, asyncio.IncompleteReadError, asyncio.LimitOverrunError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*gone):
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: *(\d+)", head)
            if self.key.encode() not in head or not length:
                writer.write(_head(404))
                return
            try:
                await self._forward(json.loads(await reader.readexactly(int(length[1]))), writer)
            except ServerFault as fault:
                if not self.lost.done():
                    self.lost.set_result(fault)

    async def _forward(self, body: Json, writer: asyncio.StreamWriter) -> None:
        if not body.get("stream"):
            page = await self._client.complete(CHAT, body)
            writer.write(_head(400 if page is None else 200, "application/json") + json.dumps(page).encode())
            return
        started = False

        def send(event: Json) -> None:
            nonlocal started
            writer.write((b"" if started else _head(200)) + f"data: {json.dumps(event)}\n\n".encode())
            started = True

        reply = await self._client.stream(body, send)
        self.replies.append(reply)
        error = {"error": {"message": reply.error, "code": 500 if reply.failed else 400}}
        if reply.status != 200:
            writer.write(_head(reply.status, "application/json") + json.dumps(error).encode())
            return
        if reply.error or not started:
            send(error)
        writer.write(b"data: [DONE]\n\n")


def _head(status: int, kind: str = "text/event-stream") -> bytes:
    return f"HTTP/1.1 {status} Relayed\r\nContent-Type: {kind}\r\nConnection: close\r\n\r\n".encode()


@contextlib.asynccontextmanager
async def open_relay(client: Client) -> AsyncIterator[Relay]:
    # The environment is the only way to keep the other program's client from sending loopback traffic to a proxy.
    proxies = getproxies()
    if proxies.keys() - {"no"} and not {_HOST, "*"} & set(proxies.get("no", "").split(",")):
        os.environ["no_proxy"] = ",".join(filter(None, (proxies.get("no"), _HOST)))
    relay = Relay(client)
    with contextlib.closing(await asyncio.start_server(relay.serve, _HOST, 0)) as server:
        relay.url = f"http://{_HOST}:{server.sockets[0].getsockname()[1]}"
        yield relay
