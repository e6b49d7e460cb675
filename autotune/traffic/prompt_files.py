"""Files of the user's own prompts: plain prompts, chat messages, ShareGPT, saved requests or a recording."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.cells import FEWEST_TO_SPLIT
from autotune.errors import InputError
from autotune.files import LIMIT_DEPTH
from autotune.records import Conversation, Workload
from autotune.traffic import entries, recording, saved
from autotune.traffic.images import Storable
from autotune.traffic.prompts import CHARS_PER_TOKEN, has_image, part
from autotune.traffic.protocols import CHAT
from autotune.traffic.request_log import Exchange, RequestLog
from autotune.traffic.summary import NONE_KEPT_BACK, count, describe

_MOST_PROMPTS = 1000  # of a workload: they are stored with the study, and no time cap reaches more
_PROMPT_KEYS = ("messages", "conversations", "conversation", "prompt", "question", "instruction", "input", "text")
_ANSWER_KEYS = ("expected", "answer", "expected_answer", "expected_output", "ideal", "target", "output")
_RULES = ("contains", "any", "exact", "regex", "json")
_MOST_SAVED = 20_000  # requests, which are all held in memory; a busy day has a few thousand


def read_suite(path: Path) -> tuple[Conversation, ...]:
    """Read prompts that each have an expected answer, and give each a name of its own."""
    found = []
    for where, record in entries.read(path):
        with _named(path, where):
            found.append(_conversation(record, scored=True))
    return _with_names(path, found)


def read_prompts(path: Path, name: str, *, most_streams: int) -> Workload:
    """Read a workload. Plain prompts are sent as they stand, and a file of whole requests is replayed."""
    records = entries.read(path, any_size=True)
    first = []
    for where, record in itertools.islice(records, _MOST_PROMPTS + 1):
        first.append((where, record))
        if recording.is_line(record) or saved.is_request(record):  # at once: an agent's are 400 kB each
            from autotune.traffic.storing import workload_of  # brings in numpy

            return workload_of(name, _traffic(path, itertools.chain(first, records)), most_streams=most_streams)
    found = []
    for where, record in first[:_MOST_PROMPTS]:
        # Nobody corrects an entry of a data set that no editor opens, so there one that is unusable is only counted.
        with _named(path, where), contextlib.suppress(*([ValueError] if entries.is_large(path) else [])):
            found.append(_conversation(record, scored=False))
    storable, named = Storable(), _with_names(path, found)
    prompts = tuple(replace(one, messages=tuple(map(storable, one.messages))) for one in named)
    longest_chars = max(sum(part(dict(message)).chars for message in one.messages) for one in named)
    about = [f"{count(len(prompts), 'prompt')}, each sent as one turn."]
    if len(prompts) < FEWEST_TO_SPLIT:
        about.append(NONE_KEPT_BACK)
    if len(first) > _MOST_PROMPTS:
        about.append(f"Only the first {_MOST_PROMPTS:,} entries of the file are used.")
    if unused := len(first[:_MOST_PROMPTS]) - len(prompts):
        about.append(f"Left out: {unused:,} with no usable message from the user.")
    return Workload(
        name,
        prompts=prompts,
        about=tuple(about),
        images=storable.images,
        has_images=any(has_image(one.messages) for one in prompts),
        longest_prompt_tokens=longest_chars // CHARS_PER_TOKEN,
    )


def _traffic(path: Path, records: Iterable[tuple[str, Any]]) -> RequestLog:
    log = RequestLog()
    recorded = recording.LineReader(log)
    for where, record in records:
        with _named(path, where):
            if recording.is_line(record):
                recorded.read(record, where)
            elif len(log.entries) >= _MOST_SAVED:
                log.left_out[f"after the first {_MOST_SAVED:,}"] += 1
            elif saved.is_request(record):
                _check_values(record, LIMIT_DEPTH)
                log.add(replace(saved.exchange(record), origin=where))
            elif plain := _conversation(record, scored=False):
                limit = {"max_tokens": plain.max_tokens} if plain.max_tokens else {}
                log.add(Exchange(CHAT, limit, [dict(message) for message in plain.messages], origin=where))
            else:
                log.left_out["with no message from the user"] += 1
    if not log.entries:
        raise InputError(f"{path} cannot be replayed. {' '.join(describe(log))} Record a session that succeeds.")
    return log


@contextlib.contextmanager
def _named(path: Path, where: str) -> Iterator[None]:
    """A ValueError says what is wrong with one record, and the fix. This adds where."""
    try:
        yield
    except ValueError as problem:
        raise InputError(f"{path}, {where}: {problem}") from None


def _with_names(path: Path, found: Iterable[Conversation | None]) -> tuple[Conversation, ...]:
    named: list[Conversation] = []
    names: set[str] = set()
    for number, conversation in enumerate(filter(None, found), 1):
        name = conversation.name or f"item-{number}"
        named.append(replace(conversation, name=f"{name}-{number}" if name in names else name))
        names.add(name)
    if not named:
        raise InputError(f'{path} holds no prompts. Write one on each line, like {{"prompt": "Why is the sky blue?"}}.')
    return tuple(named)


def _conversation(record: Any, *, scored: bool) -> Conversation | None:
    _check_values(record, LIMIT_DEPTH)
    given = record if isinstance(record, dict) else {"prompt": record}
    fields = {key.strip().lower(): value for key, value in given.items() if value is not None}
    key = next((key for key in _PROMPT_KEYS if key in fields), None)
    if key is None:
        raise ValueError('there is no prompt. Give it a "prompt", "messages" or "conversations" key.')
    prompt = fields[key]
    if key == "instruction" and fields.get("input"):
        prompt = f"{prompt}\n\n{fields['input']}"
    if isinstance(prompt, str) and prompt.strip():
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list):
        raise ValueError(f'"{key}" is empty or not text. Give it text, or a list of messages.')
    messages = [saved.message(message) for message in prompt]
    if isinstance(fields.get("system"), str) and fields["system"]:
        messages.insert(0, {"role": "system", "content": fields["system"]})
    while messages and messages[-1]["role"] not in ("user", "tool"):  # the model writes the last reply itself
        messages.pop()
    if not messages and scored:
        raise ValueError("there is no message from the user. Add one.")
    limit = saved.limit("max_tokens", fields["max_tokens"]) if "max_tokens" in fields else None
    name = str(fields.get("name", fields.get("id", ""))).strip() or None
    expected = _expected(fields) if scored else None
    return Conversation(tuple(messages), expected, name, limit) if messages else None


def _check_values(value: Any, depth: int) -> None:
    if depth < 0:
        raise ValueError(f"it is nested deeper than the limit of {LIMIT_DEPTH} levels. Flatten it.")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise ValueError("it holds half of a \\u surrogate pair, which cannot be sent. Remove that escape.")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_values(inner, depth - 1)


def _expected(fields: Mapping[str, Any]) -> dict[str, Any]:
    wanted = next((fields[key] for key in _ANSWER_KEYS if key in fields), None)
    if wanted is None:
        wanted = {rule: fields[rule] for rule in _RULES if rule in fields}
    if wanted in ("", [], {}):
        raise ValueError('there is no expected answer. Add one, like "expected": "Paris".')
    if isinstance(wanted, dict) and wanted.keys() <= set(_RULES):
        rules = dict(wanted)
    else:
        usual = "json" if isinstance(wanted, dict) else "any" if isinstance(wanted, list) else "contains"
        rules = {str(fields.get("match", usual)): wanted}
    if not rules.keys() <= set(_RULES):
        raise ValueError(f"match is {fields['match']!r}. Use one of: {', '.join(_RULES)}.")
    if not isinstance(rules.get("any", []), list):
        rules["any"] = [rules["any"]]
    try:
        re.compile(rules.get("regex", ""))
    except (re.error, TypeError) as error:
        raise ValueError(f'the regex is not valid ({error}). Correct it, or use "contains".') from None
    return rules
