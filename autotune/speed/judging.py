"""Whether one reply to one request is visibly broken. Pure."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from autotune.client import symptoms
from autotune.client.http import parse_json
from autotune.client.reply import RUNAWAY, Reply
from autotune.traffic import calls

_CALL_MARK = re.compile(r"(?m)^(?:<tool_call>|<function=|\[TOOL_CALLS\])")
_OPENING_BLANKS = 4  # templates have a model open its reply or its call with a blank line
_CALL_AS_TEXT = "leave a tool call as text"
NO_ANSWER = "end after their thinking, with no answer"
# Kinds that sound settings give too, so that only their rate tells of damage.
NATURAL = symptoms.NATURAL | {NO_ANSWER, _CALL_AS_TEXT, calls.NOT_OFFERED, calls.NOT_JSON, calls.OFF_SCHEMA}


def flaw_of(reply: Reply, body: Mapping[str, Any]) -> str | None:
    """Say how a reply is broken, in a phrase that completes "replies ...". An error of the server is no flaw."""
    if reply.failed:
        return None
    if reply.fault == RUNAWAY:
        return "run past their token limit"
    # Engines also say "tool_calls" or "completed" of a reply that the limit cut in the middle of a call.
    cut = reply.finish == "length" or (reply.completion_tokens or 0) >= body.get("max_tokens", math.inf)
    if not reply.text.strip() and len(reply.text) <= _OPENING_BLANKS:
        return None if cut and body.get("tools") else symptoms.EMPTY  # a parser holds back a call until it is whole
    prompt = "\n".join(_strings([body.get("tools"), body["messages"]]))
    if body.get("ignore_eos"):  # past its own end a sound model writes anything, but does not write NaN
        kind = symptoms.symptom(reply.text, prompt)
        return kind if kind in (symptoms.EXCLAMATIONS, symptoms.LOOP) else None
    return symptoms.symptom(reply.text, prompt) or (None if cut else _unmet_request(reply, body))


def has_thinking(reply: Reply) -> bool:
    return bool(reply.reasoning.strip()) or "think>" in reply.content


def _unmet_request(reply: Reply, body: Mapping[str, Any]) -> str | None:
    """Say how a whole reply fails to give an answer, or to follow the tools or the format that its request named."""
    if reply.calls:
        faults = (calls.call_fault(body.get("tools"), call["name"], call["arguments"]) for call in reply.calls.values())
        return next(filter(None, faults), None)
    if has_thinking(reply) and not reply.answer:
        return NO_ANSWER
    if body.get("tools") and body.get("tool_choice") != "none" and _CALL_MARK.search(reply.answer):
        return _CALL_AS_TEXT
    wants_json = (body.get("response_format") or {}).get("type") in ("json_object", "json_schema")
    return "are not the JSON that was asked for" if wants_json and parse_json(reply.answer) is None else None


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(part)
