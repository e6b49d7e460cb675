"""A suite of the user's own prompts and expected answers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotune.probes.client import TooLong, parse_json
from autotune.probes.questions import ask
from autotune.probes.target import Target
from autotune.records import Conversation, Item, Suite

_ANSWER_TOKENS = 512


def suite(name: str, items: Sequence[Conversation]) -> Suite:
    blind_spot = "It sees only what its own prompts ask for, with thinking turned off."
    return Suite(name, tuple(by_name(items)), blind_spot=blind_spot)


def by_name(items: Sequence[Conversation]) -> dict[str, Conversation]:
    return {item.name or f"item-{number}": item for number, item in enumerate(items, 1)}


async def item(target: Target, name: str, question: Conversation) -> tuple[Item, str]:
    """One item's result, and its transcript."""
    try:
        reply = await ask(target, question.messages, question.max_tokens or min(_ANSWER_TOKENS, target.context() // 4))
    except TooLong as error:
        return Item(name, 0.0, detail=str(error)), str(error)
    passed = not reply.fault and is_right(reply.answer, question.expected or {})
    detail = "" if passed else reply.fault or f"the answer was {reply.answer[:200]!r}"
    said = "".join(f"{message['role']}: {message.get('content')}\n" for message in question.messages)
    found = Item(name, 100.0 * passed, detail=detail, turn_ms=(1000 * (reply.ended - reply.started),))
    return found, f"{said}assistant: {reply.text}\nexpected: {question.expected}"


def is_right(answer: str, expected: Mapping[str, Any]) -> bool:
    """Whether `answer` meets every rule in `expected`."""
    return all(_RULES[rule](answer, wanted) for rule, wanted in expected.items())


def _plain(text: object) -> str:
    return " ".join(re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(text)).replace("\u2019", "'").casefold().split())


def _contains(answer: str, wanted: Any) -> bool:
    """As whole words or numbers, so that 4 is found in neither 42 nor 4.5."""
    if isinstance(wanted, list):
        return all(_contains(answer, each) for each in wanted)
    words = _plain(wanted)
    before = r"(?<![a-z0-9])(?<!\d\.)" if re.match(r"[a-z0-9]", words) else ""
    after = r"(?![a-z0-9]|\.\d*[1-9])" if re.search(r"[a-z0-9]$", words) else ""
    return bool(re.search(before + re.escape(words) + after, _plain(answer)))


_RULES: dict[str, Callable[[str, Any], bool]] = {
    "contains": _contains,
    "any": lambda answer, wanted: any(_contains(answer, each) for each in wanted),
    "exact": lambda answer, wanted: _plain(answer).strip(" .*`\"'") == _plain(wanted).strip(" .*`\"'"),
    "regex": lambda answer, wanted: bool(re.search(wanted, answer)),
    "json": lambda answer, wanted: parse_json(re.sub(r"^```\w*|```$", "", answer)) == wanted,
}
