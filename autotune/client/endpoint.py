"""What is learnt of the server under test: its model, its context, its tokens and its counters."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from autotune.client import text
from autotune.client.http import Client, TooLong, parse_json, user
from autotune.client.reply import Reply
from autotune.engines import Counters, read_counters
from autotune.errors import ServerFault

T = TypeVar("T")

_ASSUMED_CONTEXT = 32_768
_SMALL_CONTEXT = 4096
_LEAST_CONTEXT = 256
_USUAL_CHARS_PER_TOKEN = 4.0
_ONE_TOKEN = "Go"
# Where llama.cpp, Ollama and LM Studio tell the context of the model as loaded.
_CONTEXT_PAGES = ("/props", "/api/ps", "/api/v0/models")
_CONTEXT_KEYS = ("max_model_len", "loaded_context_length", "n_ctx", "context_length")


@dataclass(frozen=True)
class Counted:
    """What the server counted over some requests."""

    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    acceptance: tuple[float, ...] = ()
    accept_rate: float | None = None
    cache_hits: int | None = None
    cache_hit_rate: float | None = None
    preemptions: int | None = None


class Endpoint:
    """The server under test, and what the probes have learnt of it."""

    def __init__(
        self,
        client: Client,
        *,
        quick: bool,
        context_tokens: int | None,
        nonce: str = "",
        speculates: bool | None = None,
    ) -> None:
        self.client, self.quick = client, quick
        self.speculates = speculates  # whether it drafts tokens by any method; None if nobody knows
        self.round_trip_s = 0.0
        self.thinks = False  # even when asked not to
        self.ignores_salt = False  # llama.cpp keeps no caches apart by `cache_salt`
        self._context = context_tokens
        self.nonce = nonce
        self._shrunk: dict[int, int] = {}  # context, by number of streams
        self._chars_per_token: float | None = None
        self._tokenizes = True
        self._template_tokens: dict[str, int] = {}  # by the shape of a request
        self._uses: dict[str, int] = {}
        self._connected = False

    async def connect(self) -> None:
        if self._connected:
            return
        status, body = await self.client.fetch("/v1/models")
        if status in (0, 401, 403):
            raise ServerFault(f"The server did not list its models ({f'HTTP {status}' if status else body}).")
        models = listed_models(body)
        names = [model["id"] for model in models]
        if names and self.client.model is None:
            self.client.model = names[0]
        if any(model.get("owned_by") == "sglang" for model in models):  # its counters give no drafts by position
            self.client.own_fields = {"return_spec_tokens_details": True}
        self._context = self._context or _context_in(models, self.client.model)
        began = time.perf_counter()
        await self.client.fetch("/v1/models")
        self.round_trip_s = time.perf_counter() - began
        warm = await self.client.stream({"messages": user("Say hello."), "max_tokens": 2})  # loads a model on demand
        self.ignores_salt = bool(warm.timings)
        if warm.status == 404 and names and self.client.model not in names:
            self.client.model = names[0]
        for path in _CONTEXT_PAGES:
            self._context = self._context or _context_in(await self.client.page(path), self.client.model)
        self._connected = True

    def context(self, streams: int = 1) -> int:
        """Return tokens that each of so many streams may use."""
        return min([self._context or _ASSUMED_CONTEXT, *(n for count, n in self._shrunk.items() if count <= streams)])

    @property
    def tiny(self) -> bool:
        """A quick run on a small context, which is taken for a CPU."""
        return self.quick and self.context() <= _SMALL_CONTEXT

    @property
    def brevity(self) -> int:
        """An index into tables of sizes: in full, quick, or quick on a small context."""
        return self.quick + self.tiny

    async def fitted(self, work: Callable[[], Awaitable[T]], streams: int = 1) -> T:
        """Do `work`, again with less context each time that the server finds a prompt too long."""
        while True:
            try:
                return await work()
            except TooLong as error:
                now = self.context(streams)
                told = re.search(r"context (?:length|size)\D{0,12}(\d{3,})", str(error))
                self._shrunk[streams] = int(told[1]) if told and int(told[1]) < now else now // 2
                if self._shrunk[streams] < _LEAST_CONTEXT // 2:
                    raise

    def tag(self, purpose: str) -> str:
        """Return an opening for prompts that no earlier prompt on this server had, and the same in every trial."""
        self._uses[purpose] = self._uses.get(purpose, 0) + 1
        return f"{self.nonce}{purpose}/{self._uses[purpose]}"

    async def chars_per_token(self, *, exact: bool = False) -> float:
        """Return characters per token, rounded down unless `exact`, so that most tokenizers get the very same text."""
        if self.tiny and not exact:
            return _USUAL_CHARS_PER_TOKEN - 0.5
        if self._chars_per_token is None:
            self._chars_per_token = await self._calibrate()
        return (
            self._chars_per_token if exact else min(_USUAL_CHARS_PER_TOKEN, math.floor(self._chars_per_token * 2) / 2)
        )

    async def count_tokens(self, words: str) -> int | None:
        """Count the tokens of a text with the server's tokenizer, or return None if it offers none."""
        if not (words and self._tokenizes):
            return None
        body = {"model": self.client.model, "prompt": words, "content": words, "add_special_tokens": False}
        page = await self.client.page("/tokenize", body)
        return (len(page.get("tokens") or ()) or None) if isinstance(page, dict) else None

    async def template_tokens(self, body: Mapping[str, Any]) -> int:
        """Measure how many tokens the chat template adds to a request with these roles and template settings."""
        messages = [{"role": message["role"], "content": _ONE_TOKEN} for message in body["messages"]]
        settings = body.get("chat_template_kwargs")
        shape = repr((messages, settings))
        if shape not in self._template_tokens:
            reply = await self.client.chat(messages, 1, chat_template_kwargs=settings)
            own_tokens = len(messages) * (await self.count_tokens(_ONE_TOKEN) or 1)
            self._template_tokens[shape] = max(0, (reply.prompt_tokens or 0) - own_tokens)
        return self._template_tokens[shape]

    async def _calibrate(self) -> float:
        sample = text.prose("calibration", 12_000)
        tokens = await self.count_tokens(sample)
        self._tokenizes = tokens is not None
        if not tokens:
            sample = sample[: min(4000, self.context())]
            short, long = [await self.client.chat(user(words), 1) for words in ("Go.", sample)]
            tokens = (long.prompt_tokens or 0) - (short.prompt_tokens or 0)
        return len(sample) / tokens if tokens and 0.9 <= len(sample) / tokens <= 8 else _USUAL_CHARS_PER_TOKEN

    async def counters(self) -> Counters:
        status, body = await self.client.fetch("/metrics", within_s=3)
        return read_counters(body if status == 200 else "")


def counted(before: Counters, after: Counters, replies: Sequence[Reply]) -> Counted:
    """From the counters where the engine has them, and else from what each reply said."""

    def gain(name: str, timing: str = "") -> int | None:
        if (now := getattr(after, name)) is not None and (then := getattr(before, name)) is not None:
            return int(now - then)
        told = [reply.timings[timing] for reply in replies if isinstance(reply.timings.get(timing), int)]
        return sum(told) if told else None

    drafts, drafted = gain("drafts"), gain("drafted_tokens", "draft_n")
    accepted = gain("accepted_tokens", "draft_n_accepted")
    earlier = dict(enumerate(before.accepted_by_position or ()))
    by_position = [count - earlier.get(at, 0) for at, count in enumerate(after.accepted_by_position or ())]
    if verified := sum((reply.drafts[1] for reply in replies), Counter[int]()):
        drafts, drafted = verified.total(), sum(reply.drafts[0] for reply in replies)
        accepted, longest = sum(verified.elements()), max(*verified, round(drafted / drafts))
        by_position = [sum(times for length, times in verified.items() if length > at) for at in range(longest)]
    queries, hits = gain("cache_queries"), gain("cache_hits")
    if not queries and any(reply.cached_tokens is not None for reply in replies):
        queries, hits = sum(r.prompt_tokens or 0 for r in replies), sum(r.cached_tokens or 0 for r in replies)
    return Counted(
        drafted_tokens=drafted,
        accepted_tokens=accepted,
        acceptance=tuple(count / drafts for count in by_position) if drafts else (),
        accept_rate=accepted / drafted if drafted and accepted is not None else after.accept_rate,
        cache_hits=hits,
        preemptions=gain("preemptions"),
        cache_hit_rate=hits / queries if queries and hits is not None else None,
    )


def listed_models(body: str) -> list[dict[str, Any]]:
    page = parse_json(body)
    models = page.get("data") if isinstance(page, dict) else None
    return (
        [m for m in models if isinstance(m, dict) and isinstance(m.get("id"), str)] if isinstance(models, list) else []
    )


def _context_in(page: Any, model: str | None) -> int | None:
    """Return the context that a page gives, passing over entries of other models."""
    if isinstance(page, dict):
        if page.get("id", page.get("model")) not in (None, model):
            return None
        told = [page[key] for key in _CONTEXT_KEYS if isinstance(page.get(key), int) and page[key] > 0]
        return told[0] if told else _context_in(list(page.values()), model)
    return next(filter(None, (_context_in(part, model) for part in page)), None) if isinstance(page, list) else None
