"""What every protocol declares, and the parts of a Chat Completions request and stream that they are turned into."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Reader = Callable[[Json], Json | None]  # from one event of a reply, or from a whole reply, to a chat chunk

# These mean the same in every protocol, on the engines that take them.
SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "chat_template_kwargs", "cache_salt"),
)


@dataclass(frozen=True)
class Protocol:
    """One way to ask for a reply. A request is its messages, and its fields: all the rest of the body."""

    name: str
    title: str
    path: str
    messages_key: str
    system_key: str | None  # the field that holds the system text, where that is no message
    limit_keys: tuple[str, ...]  # of the most tokens that a reply may have; the first is the one that is sent
    to_chat: Callable[[Json, list[Json], set[str]], Json]  # adds to the set what has no place in the result
    reader: Callable[[], Reader]  # a fresh one for each reply
    least_limit: int = 1  # the lowest limit on a reply that every engine takes

    def split(self, body: Mapping[str, Any]) -> tuple[Json, list[Json]]:
        """Return the fields and the messages of a body. The ValueError says what is wrong with it."""
        fields = {key: value for key, value in body.items() if value is not None}
        messages = fields.pop(self.messages_key, None)
        if messages and isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not messages or not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
            example = '[{"role": "user", "content": "Hello"}]'
            raise ValueError(f'"{self.messages_key}" is not a list of messages. Write it like {example}.')
        return fields, messages

    def without_limit(self, fields: Json) -> Json:
        return {key: value for key, value in fields.items() if key not in self.limit_keys}

    def with_limit(self, body: Mapping[str, Any], tokens: int) -> Json:
        """Set the limit on the reply, and adjust the fields that servers refuse above that limit."""
        limited = {**body, self.limit_keys[0]: tokens}
        if isinstance(body.get("min_tokens"), int):
            limited["min_tokens"] = min(body["min_tokens"], tokens)
        thinking = body.get("thinking")
        if isinstance(thinking, dict) and isinstance(budget := thinking.get("budget_tokens"), int) and budget >= tokens:
            # A budget must be at least 1,024, so it cannot be lowered. This is thinking with no budget.
            limited["thinking"] = {key: value for key, value in thinking.items() if key != "budget_tokens"}
            limited["thinking"]["type"] = "adaptive"
        return limited


def side(message: Mapping[str, Any]) -> str:
    """Return who a message of any protocol is from: system, model or user. A tool's result is the user's."""
    role, kind = message.get("role"), str(message.get("type", ""))
    if role in ("system", "developer"):
        return "system"
    return "model" if role == "assistant" or kind == "reasoning" or kind.endswith("_call") else "user"


def blocks(content: object) -> list[Json]:
    """Return content as a list of typed blocks, of which plain text is one."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def chat_content(parts: list[Json]) -> str | list[Json]:
    """Return plain text where there is nothing else, since every chat template takes that."""
    return "\n".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def system_first(chat: list[Json]) -> list[Json]:
    """Leave a chat at most one system message, at its start, since templates such as Qwen's refuse any other.

    A later one stays in its place as text of the user or a tool, so that the prompt before it can still be cached.
    """
    merged: list[Json] = []
    follows_system = False
    for message in chat:
        role, last_role = message["role"], merged[-1]["role"] if merged else None
        if (role == "system" and last_role not in (None, "assistant")) or (
            follows_system and role == last_role == "user"
        ):
            content = chat_content(blocks(merged[-1]["content"]) + blocks(message["content"]))
            merged[-1] = {**merged[-1], "content": content}
        else:
            merged.append({**message, "role": "user"} if role == "system" and merged else message)
        follows_system = role == "system"
    return merged


def chat_tool(tool: Json, schema: object) -> Json:
    described = {key: tool[key] for key in ("name", "description", "strict") if tool.get(key) is not None}
    return {"type": "function", "function": {**described, "parameters": schema or {"type": "object"}}}


def chat_call(call_id: object, name: object, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chunk(*, finish: str | None = None, **delta: Any) -> Json:
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def call_chunk(index: int, **function: str) -> Json:
    return chunk(tool_calls=[{"index": index, "function": function}])


def chat_usage(prompt_tokens: int | None, cached_tokens: int | None, reply_tokens: int | None) -> Json:
    details = {"cached_tokens": cached_tokens}
    return {"prompt_tokens": prompt_tokens, "completion_tokens": reply_tokens, "prompt_tokens_details": details}
