"""Requests in the order of their replies: whose conversation each is, and how much of it a cache could serve."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from autotune.traffic import prompts
from autotune.traffic.prompts import CHARS_PER_TOKEN, Part
from autotune.traffic.protocols import Json, Protocol

# Each completes "Left out: 3 requests ...".
UNANSWERED = "that the server did not answer"
STATEFUL = "built on a response that only the server kept"
_STATE_KEYS = ("previous_response_id", "conversation")
_COLD_SHARE = 0.5  # a turn is cold if a cache could serve less of it than this
_ENDING_MESSAGES = 3  # so many, in a row, are seldom alike in two conversations
_KEY_BYTES = 8  # two of a million pieces share a key once in 40 million files


@dataclass(frozen=True)
class Exchange:
    """One request, and what is known of its reply. Of a request saved by hand nothing is."""

    protocol: Protocol
    fields: Json
    messages: list[Json]
    at: float | None = None  # seconds of the epoch
    seconds: float | None = None
    status: int = 200
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    reply_tokens: int | None = None
    origin: str | None = None  # its place in the file, such as "line 57"


@dataclass(frozen=True)
class Entry:
    """An exchange in its place among the others."""

    exchange: Exchange
    conversation: int
    parts: list[Part]
    chars: int
    cacheable_chars: int

    @property
    def tokens(self) -> int:
        return self.exchange.prompt_tokens or max(1, self.chars // CHARS_PER_TOKEN)

    @property
    def cacheable_tokens(self) -> float:
        """By its text, or what the server's cache did serve if that is more, as a template can make it."""
        return max(self.tokens * self.cacheable_chars / max(1, self.chars), self.exchange.cached_tokens or 0)

    @property
    def is_cold(self) -> bool:
        return self.cacheable_tokens < _COLD_SHARE * self.tokens


class Pieces:
    """Each message and field once, under a key made from its content, however often it is sent."""

    def __init__(self) -> None:
        self.by_key: dict[str, Any] = {}
        self._keys: dict[int, str] = {}  # by the identity of a value in `by_key`

    def put(self, key: str, value: Any) -> None:
        self._keys[id(self.by_key.setdefault(key, value))] = key

    def key(self, value: Any) -> str:
        if id(value) in self._keys:
            return self._keys[id(value)]
        key = hashlib.blake2b(json.dumps(value).encode(), digest_size=_KEY_BYTES).hexdigest()
        self.put(key, value)
        return key

    def shared(self, value: Any) -> Any:
        """Return the one copy of `value` that is kept."""
        return self.by_key[self.key(value)]


class RequestLog:
    """All the traffic of one file. `entries` are the turns that can be replayed; `left_out` counts the rest."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.left_out: Counter[str] = Counter()
        self.unconverted: set[str] = set()  # what a server that speaks only Chat Completions cannot be sent
        self.pieces = Pieces()
        self._parts: dict[int, Part] = {}  # by the identity of a piece
        self._cache = prompts.Cache()
        self._continued_by: dict[int, Entry] = {}  # a mark of how a turn ended -> the latest turn to bear it
        self._conversations = 0

    def add(self, exchange: Exchange, earlier: Entry | None = None, keep: int = 0) -> Entry:
        """Add a request. Raises ValueError if it is not one of its protocol.

        If its first `keep` messages are known to be those of `earlier`, they are not read again.
        """
        fields = {key: self.pieces.shared(value) for key, value in exchange.fields.items()}
        repeated = earlier.exchange.messages[:keep] if earlier else []
        messages = repeated + list(map(self.pieces.shared, exchange.messages[len(repeated) :]))
        exchange = replace(exchange, fields=fields, messages=messages)
        parts = self._parts_of(exchange, earlier, len(repeated))
        before = self._turn_before(exchange.protocol, parts)
        self._conversations += before is None
        conversation = before.conversation if before else self._conversations
        cacheable = max(self._cache.held_chars(parts), _cached_with_reply(before, exchange, parts))
        chars = parts[-1].start + parts[-1].chars
        served = min(1.0, (exchange.cached_tokens or 0) / exchange.prompt_tokens) if exchange.prompt_tokens else 0
        if cacheable < _COLD_SHARE * chars <= served * chars:  # it met this text earlier, or in another protocol
            cacheable = int(served * chars)
        entry = Entry(exchange, conversation, parts, chars, cacheable)
        if exchange.status != 200:
            self.left_out[UNANSWERED] += 1
        elif any(key in fields for key in _STATE_KEYS):
            self.left_out[STATEFUL] += 1
        else:
            self.entries.append(entry)
            self._cache.add(parts)
            self._remember(entry)
        return entry

    def _parts_of(self, exchange: Exchange, earlier: Entry | None, keep: int) -> list[Part]:
        protocol, fields = exchange.protocol, exchange.fields
        unseen = [message for message in exchange.messages[keep:] if id(message) not in self._parts]
        try:
            protocol.to_chat(protocol.without_limit(fields), unseen, self.unconverted)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise ValueError(f"it is not a request of {protocol.title}. Check its messages and tools.") from None
        preamble = (self._part(fields[key], side) for key, side in prompts.preamble(protocol).items() if key in fields)
        ahead = prompts.extended([], preamble)
        if earlier and earlier.parts[: -len(earlier.exchange.messages)] == ahead:
            return prompts.extended(earlier.parts[: len(ahead) + keep], map(self._part, exchange.messages[keep:]))
        return prompts.extended(ahead, map(self._part, exchange.messages))

    def _part(self, piece: Any, side: str | None = None) -> Part:
        if id(piece) not in self._parts:
            self._parts[id(piece)] = prompts.part(piece, side)
        return self._parts[id(piece)]

    def _turn_before(self, protocol: Protocol, parts: list[Part]) -> Entry | None:
        for _, marks in itertools.islice(_marks(protocol, parts), 1, None):
            for mark in marks:
                if mark in self._continued_by:
                    return self._continued_by[mark]
        return None

    def _remember(self, entry: Entry) -> None:
        """Index a turn by its last message and its last reply, since some clients later change the last message."""
        for at, (side, marks) in enumerate(_marks(entry.exchange.protocol, entry.parts)):
            if at == 0 or side == "model":
                self._continued_by |= dict.fromkeys(marks, entry)
            if side == "model":
                return


def _marks(protocol: Protocol, parts: list[Part]) -> Iterator[tuple[str, list[int]]]:
    """For each message from the last to the first, yield its side and three digests of the prompt up to it.

    The surest sign of a conversation is the whole prompt. The next leaves out the system text, which may hold the time
    of day. The weakest covers the last few messages, for clients that trim or prune what is older.
    """
    for at in reversed(range(len(parts))):
        if (part := parts[at]).is_dialogue:
            earlier = (parts[back].blocks[-1] for back in range(at, -1, -1) if parts[back].is_dialogue)
            ending = tuple(itertools.islice(earlier, _ENDING_MESSAGES))
            yield part.side, [hash((protocol.name, sign)) for sign in (part.digest, (0, part.dialogue), ending)]


def _cached_with_reply(before: Entry | None, exchange: Exchange, parts: list[Part]) -> int:
    """Return the prompt up to the end of the last reply, if the server's counts show that it had that reply cached.

    Not every server has: many templates write a reply into the next prompt otherwise than it was generated.
    """
    if not (before and before.exchange.prompt_tokens and exchange.cached_tokens):
        return 0
    if exchange.cached_tokens <= before.exchange.prompt_tokens + (before.exchange.reply_tokens or 0) / 2:
        return 0
    end = min(len(before.parts), len(parts))
    while end < len(parts) and parts[end].side == "model":
        end += 1
    return parts[end - 1].start + parts[end - 1].chars
