"""Concurrent, long requests that share prefixes: the load under which speculation and caching break."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from autotune.errors import ServerFault
from autotune.probes import text
from autotune.probes.client import together, user
from autotune.probes.reply import Reply
from autotune.probes.target import Target

# Requests, prefix tokens and reply tokens: in full, quick, and quick on a small context.
_SIZES = ((160, 10_000, 256), (12, 4000, 48), (4, 160, 8))
_PREFIXES = 3
_QUICK_S = 10.0


async def soak(target: Target, *, streams: int, within_s: float) -> None:
    replies: list[Reply] = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(min(within_s, _QUICK_S) if target.quick else within_s):
            await target.connect()
            await target.fitted(lambda: _load(target, streams, replies), streams)
    errors = [reply.fault for reply in replies if reply.failed]
    if len(errors) >= max(2, len(replies) / 10):
        raise ServerFault(f"The server gave errors under load: {errors[0]}")


async def _load(target: Target, streams: int, replies: list[Reply]) -> None:
    requests, prefix_tokens, reply_tokens = _SIZES[target.quick + target.tiny]
    context, tag = target.context(streams), target.tag("soak")
    chars = int(min(prefix_tokens, context * 0.5) * await target.chars_per_token())
    prefixes = [text.prose(f"{tag}{number}", chars) for number in range(_PREFIXES)]

    async def stream(numbers: Iterator[int]) -> None:
        for number in numbers:
            prompt = f"{prefixes[number // streams % _PREFIXES]}\n\n{text.prose(f'{tag}+{number}', chars // 20)}"
            task = text.TASKS[number % len(text.TASKS)]
            replies.append(await target.client.chat(user(f"{prompt}\n\n{task}"), min(reply_tokens, context // 4)))

    shared = iter(range(max(requests, streams)))
    await together(*(stream(shared) for _ in range(streams)))
