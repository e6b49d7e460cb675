"""Files of the user's own prompts: JSONL or a JSON list, of plain prompts, chat messages or ShareGPT."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files import LIMIT_DEPTH, read_text, repair_paste
from autotune.records import Conversation

_LIMIT_BYTES = 64 << 20
_MOST_PROMPTS = 1000  # of a workload: they are stored with the study, and no time cap reaches more
_PROMPT_KEYS = ("messages", "conversations", "conversation", "prompt", "question", "instruction", "input", "text")
_ANSWER_KEYS = ("expected", "answer", "expected_answer", "expected_output", "ideal", "target", "output")
_RULES = ("contains", "any", "exact", "regex", "json")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,(?=\s*[}\]])')  # text is matched only to be kept
_BETWEEN = re.compile(r"(?:[\s,\ufeff\u200b]+|(?:#|//|```)[^\n]*)*")


class _Unusable(ValueError):
    """What is wrong with one record, and the fix."""


def read_conversations(path: Path, *, scored: bool) -> tuple[Conversation, ...]:
    """With `scored`, each needs an expected answer and gets a name of its own."""
    found: list[Conversation] = []
    for where, record in itertools.islice(_records(path), None if scored else _MOST_PROMPTS):
        try:
            conversation = _conversation(record, scored)
        except _Unusable as problem:
            raise InputError(f"{path}, {where}: {problem}") from None
        if conversation:
            found.append(conversation)
    if not found:
        raise InputError(f'{path} holds no prompts. Write one on each line, like {{"prompt": "Why is the sky blue?"}}.')
    names: set[str] = set()
    for at, conversation in enumerate(found):
        name = conversation.name or f"item-{at + 1}"
        found[at] = replace(conversation, name=f"{name}-{at + 1}" if name in names else name)
        names.add(name)
    return tuple(found)


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path, limit_bytes=_LIMIT_BYTES)
    try:
        try:
            values = list(_values(text))
        except json.JSONDecodeError:
            values = list(_values(_TRAILING_COMMA.sub(r"\1", repair_paste(text))))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno} is not valid JSON: {error.msg}. "
            'Write one object on each line, like {"prompt": "Why is the sky blue?"}.'
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply, or holds an endless number. Check the file.") from None
    for line, value in values:
        if isinstance(value, list) and not (value and _is_message(value[0])):
            yield from ((f"entry {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line, however they are laid out."""
    decoder, at, line = json.JSONDecoder(strict=False), 0, 1
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        line += text.count("\n", at, gap.end())
        value, at = decoder.raw_decode(text, gap.end())
        yield line, value
        line += text.count("\n", gap.end(), at)


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & value.keys())


def _conversation(record: Any, scored: bool) -> Conversation | None:
    _check_values(record, LIMIT_DEPTH)
    given = record if isinstance(record, dict) else {"prompt": record}
    fields = {key.strip().lower(): value for key, value in given.items() if value is not None}
    key = next((key for key in _PROMPT_KEYS if key in fields), None)
    if key is None:
        raise _Unusable('there is no prompt. Give it a "prompt", "messages" or "conversations" key.')
    prompt = fields[key]
    if key == "instruction" and fields.get("input"):
        prompt = f"{prompt}\n\n{fields['input']}"
    if isinstance(prompt, str) and prompt.strip():
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list):
        raise _Unusable(f'"{key}" is empty or not text. Give it text, or a list of messages.')
    messages = [_message(message) for message in prompt]
    if isinstance(fields.get("system"), str) and fields["system"]:
        messages.insert(0, {"role": "system", "content": fields["system"]})
    while messages and messages[-1]["role"] not in ("user", "tool"):  # the model writes the last reply itself
        messages.pop()
    if not messages and scored:
        raise _Unusable("there is no message from the user. Add one.")
    limit = fields.get("max_tokens")
    if limit is not None and not re.fullmatch(r"[1-9]\d{0,6}(\.0)?", str(limit)):
        raise _Unusable(f"max_tokens is {limit!r}. Use a whole number above 0.")
    name = str(fields.get("name", fields.get("id", ""))).strip() or None
    expected = _expected(fields) if scored else None
    return Conversation(tuple(messages), expected, name, limit and int(float(limit))) if messages else None


def _check_values(value: Any, depth: int) -> None:
    if depth < 0:
        raise _Unusable(f"it is nested deeper than the limit of {LIMIT_DEPTH} levels. Flatten it.")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise _Unusable("it holds half of a \\u surrogate pair, which cannot be sent. Remove that escape.")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_values(part, depth - 1)


def _message(given: Any) -> dict[str, Any]:
    if not _is_message(given):
        raise _Unusable('a message has no role. Write it like {"role": "user", "content": "Hello"}.')
    role = str(given.get("role", given.get("from"))).strip().lower()
    role, content = _ROLES.get(role, role), given.get("content", given.get("value"))
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise _Unusable(f"a message has the role {role!r}. Use system, user, assistant or tool.")
    if not isinstance(content, str | list) and not given.get("tool_calls"):
        raise _Unusable('a message has no text. Put it under "content".')
    return {"role": role, "content": content, **{k: given[k] for k in ("tool_calls", "tool_call_id") if k in given}}


def _expected(fields: Mapping[str, Any]) -> dict[str, Any]:
    wanted = next((fields[key] for key in _ANSWER_KEYS if key in fields), None)
    if wanted is None:
        wanted = {rule: fields[rule] for rule in _RULES if rule in fields}
    if wanted in ("", [], {}):
        raise _Unusable('there is no expected answer. Add one, like "expected": "Paris".')
    if isinstance(wanted, dict) and wanted.keys() <= set(_RULES):
        rules = dict(wanted)
    else:
        usual = "json" if isinstance(wanted, dict) else "any" if isinstance(wanted, list) else "contains"
        rules = {str(fields.get("match", usual)): wanted}
    if not rules.keys() <= set(_RULES):
        raise _Unusable(f"match is {fields['match']!r}. Use one of: {', '.join(_RULES)}.")
    if not isinstance(rules.get("any", []), list):
        rules["any"] = [rules["any"]]
    try:
        re.compile(rules.get("regex", ""))
    except (re.error, TypeError) as error:
        raise _Unusable(f'the regex is not valid ({error}). Correct it, or use "contains".') from None
    return rules
