"""Cutting generated prompts to the number of tokens that was asked for."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from autotune.client.endpoint import Endpoint
from autotune.speed.workloads import Filler, Request

_NEARBY_CHARS = 16


async def with_exact_lengths(requests: Sequence[Request], target: Endpoint) -> list[Request]:
    """Cut each filler to its length, alike in every turn of the conversation that holds it."""
    turns = list(requests)
    for at, request in enumerate(requests):
        for filler in request.fillers:
            kept = filler.text[: await _chars_to_keep(filler, turns[at], target)].rstrip()
            turns = [_replaced(turn, filler.text, kept) for turn in turns]
    return turns


async def _chars_to_keep(filler: Filler, request: Request, target: Endpoint) -> int:
    async def count(text: str) -> int:
        told = await target.count_tokens(text)
        return round(len(text) / filler.chars_per_token) if told is None else told

    holder, other_tokens = filler.text, 0
    if filler.counts_whole_prompt:
        other_tokens = await target.template_tokens(request.body)
        for message in request.messages:
            if filler.text in message["content"]:
                holder = message["content"]
            else:
                other_tokens += await count(message["content"])

    def count_with(chars: int) -> Awaitable[int]:
        return count(holder.replace(filler.text, filler.text[:chars].rstrip()))  # a template may trim it

    return await _interpolation_search(count_with, len(filler.text), filler.tokens - other_tokens)


async def _interpolation_search(count: Callable[[int], Awaitable[int]], most: int, wanted: int) -> int:
    """Return a length up to `most` at which `count` gives `wanted`, or else the nearest that gives less."""
    low, high = 0, most
    low_count, high_count = await count(low), await count(high)
    while low_count < wanted < high_count and high - low > 1:
        guess = low + round((high - low) * (wanted - low_count) / (high_count - low_count))
        guess = min(high - 1, max(low + 1, guess))
        if (found := await count(guess)) <= wanted:
            low, low_count = guess, found
        else:
            high, high_count = guess, found
    if high_count <= wanted:
        return high
    if low and low_count < wanted:  # one character added two tokens, but a word can also take fewer than its start
        for chars in range(max(0, low - _NEARBY_CHARS), min(most, low + _NEARBY_CHARS)):
            if await count(chars) == wanted:
                return chars
    return low


def _replaced(request: Request, old: str, new: str) -> Request:
    messages = [{**message, "content": message["content"].replace(old, new)} for message in request.messages]
    return replace(request, messages=messages)
