"""A suite of the user's own prompts and expected answers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autotune.client.http import TooLong, parse_json
from autotune.quality.questions import ask
from autotune.quality.suites.protocol import Subject, reworded
from autotune.records import Conversation, Item, Suite

_ANSWER_TOKENS = 512


async def suite(subject: Subject) -> Suite:
    blind_spot = "The quality tests see only what their prompts ask for, with thinking turned off."
    return Suite(subject.options.quality, tuple(_by_name(subject.options.own_items)), blind_spot=blind_spot)


async def item(subject: Subject, name: str, variant: int) -> tuple[Item, str]:
    """Ask one question. Its text and answer go only to the transcript, since reports show an item's detail."""
    target, question = subject.target, _by_name(subject.options.own_items)[name]
    messages, expected = _varied(question.messages, variant), question.expected or {}
    try:
        reply = await ask(target, messages, question.max_tokens or min(_ANSWER_TOKENS, target.context() // 4))
    except TooLong as error:
        if not subject.alone:
            raise
        return Item(name, 0.0, detail="the prompt did not fit in the server's context"), str(error)
    broken = [rule for rule, wanted in expected.items() if not is_right(reply.answer, {rule: wanted})]
    detail = reply.plain_fault or (f"the answer did not meet `{broken[0]}`" if broken else "")
    found = Item(name, 0.0 if detail else 100.0, detail=detail, turn_ms=(1000 * (reply.ended - reply.started),))
    said = "".join(f"{message['role']}: {message.get('content')}\n" for message in messages)
    return found, f"{said}assistant: {reply.error or reply.text}\nexpected: {expected}"


def _by_name(items: Sequence[Conversation]) -> dict[str, Conversation]:
    return {item.name or f"item-{number}": item for number, item in enumerate(items, 1)}


def _varied(messages: Sequence[Mapping[str, Any]], variant: int) -> list[Mapping[str, Any]]:
    varied = list(messages)
    first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
    if variant and first is not None:
        content = messages[first].get("content") or ""
        greeting = {"type": "text", "text": reworded("", variant)}
        content = reworded(content, variant) if isinstance(content, str) else [greeting, *content]
        varied[first] = {**messages[first], "content": content}
    return varied


def is_right(answer: str, expected: Mapping[str, Any]) -> bool:
    """Whether `answer` meets every rule in `expected`."""
    return all(_RULES[rule](answer, wanted) for rule, wanted in expected.items())


def _plain(text: object) -> str:
    return " ".join(re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(text)).replace("\u2019", "'").casefold().split())


def _contains(answer: str, wanted: Any) -> bool:
    """Match whole words or numbers, so that 4 is found in neither 42 nor 4.5."""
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
