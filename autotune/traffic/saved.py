"""Request bodies that were saved by hand, from a client's log or a batch file. Their shape tells their protocol."""

from __future__ import annotations

import re

from autotune.traffic.protocols import CHAT, MESSAGES, RESPONSES, Json, Protocol, at_path
from autotune.traffic.protocols.base import SAMPLING, blocks, side
from autotune.traffic.request_log import Exchange

_WRAPPERS = ("body", "request", "params")  # OpenAI's batch files, logs, and Anthropic's batch files
_ONLY_MESSAGES = ("system", "stop_sequences", "anthropic_version", "output_config")
_ONLY_MESSAGES_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")
_ONLY_RESPONSES_BLOCKS = ("input_text", "input_image", "output_text")
_SETTINGS = (
    *SAMPLING,
    *("tools", "tool_choice", "stop", "response_format", "reasoning_effort", "max_completion_tokens"),
    *("instructions", "max_output_tokens", "previous_response_id", "thinking", "stop_sequences"),
)
_NUMBERS = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_NOTES = ("id", "name", "expected", "answer", "match")  # what the user writes beside a prompt, and no server takes
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")


def is_request(record: object) -> bool:
    """Return whether it was a request, or holds something that would be lost if only its prompt were sent."""
    body = _body(record) if isinstance(record, dict) else {}
    has_settings = any(key in body for key in _SETTINGS)
    if "messages" in body:
        is_plain = isinstance(body.get("system", ""), str) and not _has_blocks(body["messages"], _ONLY_MESSAGES_BLOCKS)
        return has_settings or "model" in body or not is_plain
    if body.keys() & {"instruction", "question", "conversation", "conversations"}:
        return False  # a data set, which may have an `input` or a `model` too
    if "input" in body:
        has_items = isinstance(body["input"], list) and any("type" in item for item in blocks(body["input"]))
        return has_settings or "model" in body or has_items or _has_blocks(body["input"], _ONLY_RESPONSES_BLOCKS)
    return has_settings and isinstance(body.get("prompt"), str)


def exchange(record: Json) -> Exchange:
    """Raises ValueError, which says what is wrong and the fix."""
    body = {key: value for key, value in _body(record).items() if key not in _NOTES}
    if not body.keys() & {"messages", "input"}:
        body = _as_chat(body)
    protocol = at_path(str(record.get("url", "")).partition("?")[0]) or _protocol(body)
    fields, messages = protocol.split(body)
    fields |= {key: limit(key, fields[key]) for key in protocol.limit_keys if key in fields}
    fields |= {key: _number(key, fields[key]) for key in _NUMBERS if key in fields}
    messages = [one if protocol is RESPONSES and "type" in one else message(one) for one in messages]
    if protocol is CHAT and not fields.get("continue_final_message"):
        while messages and side(messages[-1]) != "user":  # logs and data sets end with the reply
            messages.pop()
    if not messages:
        raise ValueError("there is no message from the user. Add one.")
    return Exchange(protocol, fields, messages)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & value.keys())


def message(given: object) -> Json:
    """Return a message as a server takes it, also from ShareGPT's spelling."""
    if not isinstance(given, dict) or not is_message(given):
        raise ValueError('a message has no role. Write it like {"role": "user", "content": "Hello"}.')
    role = str(given.get("role", given.get("from"))).strip().lower()
    role, content = _OTHER_ROLES.get(role, role), given.get("content", given.get("value"))
    if role not in _ROLES:
        raise ValueError(f"a message has the role {role[:20]!r}. Use system, user, assistant or tool.")
    if not isinstance(content, str | list) and not given.get("tool_calls"):
        raise ValueError('a message has no text. Put it under "content".')
    return {**(given if "role" in given else {}), "role": role, "content": content}


def limit(key: str, given: object) -> int:
    if not re.fullmatch(r"[1-9]\d{0,6}(\.0)?", str(given)):
        raise ValueError(f"{key} is {given!r}. Use a whole number above 0.")
    return int(float(str(given)))


def _number(key: str, given: object) -> int | float:
    """Read a number, also one that was written in quotes, which servers refuse."""
    if not re.fullmatch(r"-?\d*\.?\d+(e-?\d\d?)?", spelt := str(given).strip()):
        raise ValueError(f"{key} is not a number. Write it like 0.6.")
    return int(spelt) if spelt.lstrip("-").isdigit() else float(spelt)


def _body(record: Json) -> Json:
    for key in _WRAPPERS:
        if isinstance(record.get(key), dict) and record[key].keys() & {"messages", "input"}:
            return {"model": "", **_body(record[key])}
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _as_chat(body: Json) -> Json:
    """Turn a plain prompt with settings beside it into a chat request."""
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    settings = {key: value for key, value in body.items() if key in (*_SETTINGS, "max_tokens")}
    return {**settings, "messages": [*system, {"role": "user", "content": body["prompt"]}]}


def _protocol(body: Json) -> Protocol:
    if "messages" not in body:
        return RESPONSES
    has_own_tools = any("input_schema" in tool for tool in blocks(body.get("tools")))
    has_own_keys = any(body.get(key) for key in _ONLY_MESSAGES)
    return MESSAGES if has_own_tools or has_own_keys or _has_blocks(body["messages"], _ONLY_MESSAGES_BLOCKS) else CHAT


def _has_blocks(messages: object, kinds: tuple[str, ...]) -> bool:
    return any(block.get("type") in kinds for one in blocks(messages) for block in blocks(one.get("content")))
