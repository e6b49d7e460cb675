"""OpenAI Chat Completions, which every engine speaks."""

from __future__ import annotations

from autotune.traffic.protocols.base import Json, Protocol


def _to_chat(fields: Json, messages: list[Json], lost: set[str]) -> Json:
    return {**fields, "messages": messages}


def _read(event: Json) -> Json:
    return event


CHAT = Protocol(
    name="chat",
    title="Chat Completions",
    path="/v1/chat/completions",
    messages_key="messages",
    system_key=None,
    limit_keys=("max_tokens", "max_completion_tokens"),
    to_chat=_to_chat,
    reader=lambda: _read,
)
