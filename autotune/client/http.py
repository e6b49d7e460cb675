"""Requests to one server, guarded against stalls, endless streams and fields that it does not know."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import json
import re
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from autotune.client.reply import RUNAWAY, Reply
from autotune.errors import ServerFault

T = TypeVar("T")
Json = dict[str, Any]

CHAT = "/v1/chat/completions"
NO_THINKING: Json = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}
_OPTIONAL = (
    *("continuous_usage_stats", "cache_salt", "chat_template_kwargs"),
    *("min_tokens", "ignore_eos", "seed", "return_token_ids"),
)
_TOO_LONG = re.compile(
    r"(?i)context.(length|size|window|limit)|exceed.*context|too (long|large)|max_model_len|maximum.*(length|tokens)"
)
_LIMIT_BYTES = 8 << 20  # of one page, or one line of a stream
_CHARS_PER_TOKEN_AT_MOST = 64
_OVERSHOOT, _OVERSHOOT_TOKENS = 1.1, 16  # a last burst of drafts may pass the limit on a reply


class Stalled(ServerFault):
    """The server is there, but sends no token."""


class TooLong(ServerFault):
    """A request did not fit in the server's context."""


@dataclass(frozen=True)
class _Call:
    """One streamed request."""

    path: str
    body: Json
    max_tokens: int
    as_chunk: Callable[[Json], Json | None] = lambda event: event  # an event of the stream, as a chat chunk
    on_chunk: Callable[[Json], None] = lambda _: None


def run(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also from a notebook, whose own loop is running."""
    if not _in_a_loop():
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()


def _in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def together(*jobs: Coroutine[Any, Any, T]) -> list[T]:
    """Run `jobs` side by side. The first to fail ends the rest, and its error is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def user(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def is_too_long(reply: Reply) -> bool:
    return reply.status == 413 or bool(reply.error and _TOO_LONG.search(reply.error))


class Client:
    """Every request has its own connection, since llama.cpp drops one that is reused after a stream."""

    def __init__(self, url: str, *, api_key: str | None, model: str | None, stall_timeout_s: float) -> None:
        self.url, self.model, self.stall_timeout_s = url, model, stall_timeout_s
        self.salt: str | None = None
        self.own_fields: Json = {}  # of this engine alone, for every streamed chat request
        self.on_streams: Callable[[int], None] = lambda _: None  # told how many run, as each one starts
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._refused: set[str] = set()
        self._progress_at = 0.0  # of any stream: one that waits its turn behind others has not stalled
        self._streams = self._waiting_chars = 0
        self._longest_prefill = (0, 0.0)  # characters, seconds
        address = httpx.URL(url)
        self._proxied = address.scheme == "https" and not _is_loopback(address.host)
        self._tls = httpx.create_ssl_context() if address.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    @contextlib.asynccontextmanager
    async def _open(self, path: str, body: Json | None) -> AsyncIterator[httpx.Response]:
        async with (
            httpx.AsyncClient(headers=self._headers, timeout=None, verify=self._tls, trust_env=self._proxied) as http,
            http.stream("GET" if body is None else "POST", self.url + path, json=body) as response,
        ):
            yield response

    async def fetch(self, path: str, body: Json | None = None, *, within_s: float = 10) -> tuple[int, str]:
        """Return the status and text of a page. Status 0 means no answer, and the text then says why."""
        try:
            async with asyncio.timeout(within_s), self._open(path, body) as response:
                return response.status_code, await _read(response)
        except httpx.RequestError as error:
            return 0, str(error) or type(error).__name__
        except TimeoutError:
            return 0, f"no answer in {within_s:g} s"

    async def page(self, path: str, body: Json | None = None) -> Any:
        """Return the JSON of an optional page, or None."""
        status, text = await self.fetch(path, body)
        return parse_json(text) if status == 200 else None

    async def complete(self, path: str, body: Json, *, as_it_is: bool = False) -> Any:
        """Return the JSON of a short reply that is not streamed, or None if the server refuses the request."""
        while True:
            began, sent = time.perf_counter(), body if as_it_is else self._payload(body)
            status, text = await self.fetch(path, sent, within_s=self.stall_timeout_s)
            if status == 0 and time.perf_counter() - began >= self.stall_timeout_s:
                raise self._stall()
            if status == 0 or status >= 500:
                await self.require_alive()
            if not self._drop_refused(status, text, sent):
                return parse_json(text) if status == 200 else None

    async def require_alive(self) -> None:
        status, why = await self.fetch("/v1/models", within_s=max(10, min(self.stall_timeout_s, 30)))
        if status == 0 or status >= 500:
            raise ServerFault(f"The server stopped answering ({_message(why) or status}).")

    async def chat(self, messages: Any, max_tokens: int, **fields: Any) -> Reply:
        """Ask for a greedy streamed reply. Raises TooLong if the prompt does not fit."""
        reply = await self.stream({"messages": messages, "max_tokens": max_tokens, **fields})
        if is_too_long(reply):
            raise TooLong(f"A prompt did not fit in the server's context: {reply.error}")
        return reply

    async def stream(
        self, body: Json, on_chunk: Callable[[Json], None] = lambda _: None, *, greedy: bool = True
    ) -> Reply:
        """Send any chat request. A bad reply comes back with its fault; a lost server raises ServerFault.

        Unless `greedy`, no sampling field is added, so that the server samples as it does for the owner's clients.
        """
        options = {"include_usage": True, "continuous_usage_stats": True}
        while True:
            sent = self._payload(
                {"cache_salt": self.salt, **self.own_fields, **body, "stream": True, "stream_options": options},
                greedy=greedy,
            )
            reply = await self._watched(_Call(CHAT, sent, body["max_tokens"], on_chunk=on_chunk))
            if not self._drop_refused(reply.status, reply.error or "", sent):
                return reply

    async def stream_as_it_is(
        self, path: str, body: Mapping[str, Any], max_tokens: int, as_chunk: Callable[[Json], Json | None]
    ) -> Reply:
        """Send a request of another protocol, to which nothing is added but the model."""
        return await self._watched(_Call(path, {**body, "model": self.model, "stream": True}, max_tokens, as_chunk))

    def _payload(self, body: Json, *, greedy: bool = True) -> Json:
        """Complete a request. Engines take sampling defaults from the checkpoint, so greedy sampling is spelt out."""
        sampling = {"seed": 0} if body.get("temperature") else {"temperature": 0, "top_p": 1, "seed": 0}
        return self._known({"model": self.model, **(sampling if greedy else {}), **body})

    def _known(self, fields: Json) -> Json:
        kept = {name: value for name, value in fields.items() if value is not None and name not in self._refused}
        if "stream_options" in kept:
            kept["stream_options"] = self._known(kept["stream_options"])
        return kept

    def _drop_refused(self, status: int, message: str, sent: Json) -> bool:
        """Return whether the server named an optional field in refusing `sent`, and if so leave it out for good."""
        fields = {*sent, *sent.get("stream_options", ())}
        named = [name for name in (*_OPTIONAL, "stream_options") if name in fields and name in message]
        if status not in (400, 422) or not named:
            return False
        self._refused.add(named[0])
        return True

    async def _watched(self, call: _Call) -> Reply:
        chars = len(str(call.body))
        reply = Reply(started=time.perf_counter(), status=0)
        self._waiting_chars += chars
        self._streams += 1
        self.on_streams(self._streams)
        task = asyncio.create_task(self._receive(call, reply))
        try:
            while not task.done():
                left = max(reply.started, self._progress_at) + self._allowed_silence_s(reply) - time.perf_counter()
                if left <= 0:
                    raise self._stall()
                await asyncio.wait([task], timeout=min(left, self.stall_timeout_s))
            task.result()
        finally:
            self._waiting_chars -= chars
            self._streams -= 1
            task.cancel()
            await asyncio.wait([task])
        if reply.arrivals:
            self._longest_prefill = max(self._longest_prefill, (chars, reply.arrivals[0].at - reply.started))
        if reply.failed and not 400 <= reply.status < 500:
            await self.require_alive()
        return reply

    def _allowed_silence_s(self, reply: Reply) -> float:
        """Return how long a stream may be silent: the stall timeout, and the expected prefill time within a limit."""
        chars, seconds = self._longest_prefill
        prefill_s = 2 * self._waiting_chars * seconds / chars if chars and not reply.arrivals else 0
        return self.stall_timeout_s + min(prefill_s, 3 * self.stall_timeout_s)

    def _stall(self) -> Stalled:
        return Stalled(f"The server stalled: it sent no token for {self.stall_timeout_s:g} s (--stall-timeout).")

    async def _receive(self, call: _Call, reply: Reply) -> None:
        try:
            async with self._open(call.path, call.body) as response:
                reply.status = response.status_code
                if reply.status != 200:
                    reply.error = f"HTTP {reply.status}: {_message(await _read(response))}"
                else:
                    await self._follow(response, reply, call)
        except httpx.RequestError as error:
            reply.error = f"the connection failed: {str(error) or type(error).__name__}"
        except (ValueError, TypeError, AttributeError, LookupError):  # JSON of a shape that no client could use
            reply.error = "the stream held something other than chat chunks"
        reply.ended = time.perf_counter()

    async def _follow(self, response: httpx.Response, reply: Reply, call: _Call) -> None:
        most_tokens = call.max_tokens * _OVERSHOOT + _OVERSHOOT_TOKENS
        chars, rest = 0, bytearray()
        async for block in response.aiter_bytes():
            now = time.perf_counter()
            rest += block
            *lines, rest = rest.split(b"\n") if b"\n" in block else [rest]
            for kind, _, data in (bytes(line).partition(b":") for line in lines):
                if data.strip() == b"[DONE]":
                    return
                if kind not in (b"data", b"error") or not data.strip():
                    continue
                event = call.as_chunk(json.loads(data))
                if event is None:
                    continue
                if kind == b"error" or event.get("error") or event.get("object") == "error":
                    reply.error = f"an error inside the stream: {_message(json.dumps(event))}"
                    return
                if reply.take(event, now):
                    self._progress_at = now
                    chars += reply.arrivals[-1].chars
                call.on_chunk(event)
                if (
                    max(len(reply.arrivals), reply.completion_tokens or 0, chars / _CHARS_PER_TOKEN_AT_MOST)
                    > most_tokens
                ):
                    reply.error = RUNAWAY
                    return
            if len(rest) > _LIMIT_BYTES:
                reply.error = RUNAWAY
                return


async def _read(response: httpx.Response) -> str:
    data = bytearray()
    async for block in response.aiter_bytes():
        data += block
        if len(data) > _LIMIT_BYTES:
            break
    return data.decode(errors="replace")


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _message(text: str) -> str:
    """Return the words of an error body, on one short line."""
    found = parse_json(text)
    for key in ("error", "message"):
        found = found.get(key, found) if isinstance(found, Mapping) else found
    line = " ".join((found if isinstance(found, str) else text).split())
    return "".join(filter(str.isprintable, line[:300]))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
