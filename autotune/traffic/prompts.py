"""The text of a request as a prefix cache meets it, whatever its protocol."""

from __future__ import annotations

import bisect
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from autotune.traffic.protocols import Json, Protocol
from autotune.traffic.protocols.base import side
from autotune.traffic.protocols.messages import BILLING_LINE

CHARS_PER_TOKEN = 4  # of English and code, for where the server gave no count
BLOCK_CHARS = 64  # as long as the 16 tokens of a block of vLLM's cache
# Clients change these from one turn to the next, and the model reads none of them.
_UNREAD = frozenset(
    ("type", "role", "id", "call_id", "tool_call_id", "tool_use_id", "status", "cache_control", "signature")
) | {"encrypted_content", "annotations", "logprobs", "media_type", "detail"}
_WORDS = frozenset(("content", "text", "output", "thinking", "reasoning", "reasoning_content"))
_PICTURE_CHARS = 4000  # a picture costs about a thousand tokens, however many bytes it has
_BASE64 = re.compile(r"(?:data:[\w/+.;=-]*,)?[\w+/=\n]{1000}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Part:
    """The tools, the system text or one message of a prompt, less its text."""

    side: str  # tools, system, user or model
    chars: int
    blocks: tuple[int, ...]  # a digest of the text up to the end of each block; the last is that of the whole
    # These give its place in one prompt, and are set by `extended`.
    start: int = 0  # characters before it
    before: int = 0  # a digest of the prompt before it
    dialogue: int = 0  # a digest of the prompt up to its end, without the tools and the system text

    @property
    def digest(self) -> int:
        """Of the prompt up to its end."""
        return hash((self.before, self.blocks[-1]))

    @property
    def is_dialogue(self) -> bool:
        return self.side in ("user", "model")


def part(value: Any, of: str | None = None) -> Part:
    """`of` names a field; a message says itself whose it is."""
    whose = of or side(value)
    words = json.dumps(value, ensure_ascii=False) if of == "tools" else "".join(_strings(value))
    digests = [hash(whose)]
    for start in range(0, len(words) or 1, BLOCK_CHARS):
        digests.append(hash((digests[-1], words[start : start + BLOCK_CHARS])))
    return Part(whose, len(words), tuple(digests[1:]))


def extended(prompt: list[Part], more: Iterable[Part]) -> list[Part]:
    """Return the prompt with more parts after it. The time that this takes depends only on the new ones."""
    whole = list(prompt)
    for one in more:
        last = whole[-1] if whole else Part("", 0, (0,))
        dialogue = hash((last.dialogue, one.blocks[-1])) if one.is_dialogue else last.dialogue
        whole.append(Part(one.side, one.chars, one.blocks, last.start + last.chars, last.digest, dialogue))
    return whole


def preamble(protocol: Protocol) -> dict[str, str]:
    """Return the fields that a prompt holds ahead of its messages, each with its side."""
    return {"tools": "tools", **({protocol.system_key: "system"} if protocol.system_key else {})}


def parts(protocol: Protocol, fields: Json, messages: list[Json]) -> list[Part]:
    ahead = [part(fields[key], of) for key, of in preamble(protocol).items() if key in fields]
    return extended([], [*ahead, *map(part, messages)])


def _strings(value: Any, key: str = "content") -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if name not in _UNREAD:
                yield from _strings(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner, key)
    elif isinstance(value, str) and not value.startswith(BILLING_LINE):
        yield hashlib.shake_128(value.encode()).hexdigest(_PICTURE_CHARS // 2) if is_attachment(key, value) else value


def is_attachment(key: str, value: str) -> bool:
    """Return whether a string of a message is an image or another file in base64, and not text."""
    return (
        key in ("url", "image_url", "data", "file_data") and len(value) > _PICTURE_CHARS and bool(_BASE64.match(value))
    )


def has_image(value: Any) -> bool:
    """Return whether messages of any protocol show an image, by its data or by its address."""
    if isinstance(value, dict):
        return value.get("type") in ("image", "image_url", "input_image") or has_image(list(value.values()))
    return isinstance(value, list | tuple) and any(map(has_image, value))


def reworded(value: Any, change: Callable[[str], str], key: str = "content") -> Any:
    """Return a message or a system text with each piece of its prose changed, in order, and its shape as it was."""
    if isinstance(value, dict):
        is_call = value.get("type") == "tool_use"  # its arguments may bear any name
        return value if is_call else {name: reworded(inner, change, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [reworded(inner, change, key) for inner in value]
    is_prose = isinstance(value, str) and key in _WORDS and not value.startswith(BILLING_LINE)
    return change(value) if is_prose else value


def opened_with(label: str, protocol: Protocol, fields: Json, messages: list[Json]) -> tuple[Json, list[Json]]:
    """Return a request whose first prose begins with `label`."""
    waiting = [label]

    def open_once(words: str) -> str:
        return waiting.pop() + words if waiting else words

    if protocol.system_key and protocol.system_key in fields:
        fields = {**fields, protocol.system_key: reworded(fields[protocol.system_key], open_once)}
    return fields, [reworded(message, open_once) if waiting else message for message in messages]


class Cache:
    """A prefix cache that forgets nothing."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def held_chars(self, prompt: list[Part]) -> int:
        """Return how much of the prompt's start it holds."""
        held = self._held_parts(prompt)
        if held == len(prompt):
            return prompt[-1].start + prompt[-1].chars
        one = prompt[held]
        return one.start + BLOCK_CHARS * sum(hash((one.before, block)) in self._seen for block in one.blocks)

    def add(self, prompt: list[Part]) -> None:
        for one in prompt[self._held_parts(prompt) :]:
            self._seen.update(hash((one.before, block)) for block in one.blocks)

    def _held_parts(self, prompt: list[Part]) -> int:
        return bisect.bisect_left(prompt, True, key=lambda one: one.digest not in self._seen)
