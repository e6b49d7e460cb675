"""Questions that need an answer, put to a model that may think first."""

from __future__ import annotations

from typing import Any

from autotune.client import symptoms
from autotune.client.endpoint import Endpoint
from autotune.client.http import NO_THINKING, is_too_long
from autotune.client.reply import Reply

_THINKING_TOKENS = 2048


def thinking_room(target: Endpoint) -> int:
    return min(_THINKING_TOKENS, target.context() // 4)


async def ask(target: Endpoint, messages: Any, max_tokens: int, **fields: Any) -> Reply:
    """Ask with thinking off, and leave room for it where it will not go off."""
    reply = None
    if not target.thinks:
        reply = await target.client.chat(messages, max_tokens, **NO_THINKING, **fields)
        if not reply.cut_while_thinking or symptoms.loops(reply.text):
            return reply
        target.thinks = True
    limit = max_tokens + thinking_room(target)
    longer = await target.client.stream({"messages": messages, "max_tokens": limit, **NO_THINKING, **fields})
    if is_too_long(longer):
        return reply or await target.client.chat(messages, max_tokens, **NO_THINKING, **fields)
    return longer
