"""Traffic in a few sentences, which hold none of its text."""

from __future__ import annotations

import bisect
import statistics
from collections.abc import Iterable, Sequence

from autotune.traffic.request_log import Entry, RequestLog

NONE_KEPT_BACK = "That is too little to keep any back, so a winner cannot be confirmed on new text."


def describe(log: RequestLog) -> list[str]:
    entries = log.entries
    sentences = [_turns(entries), _sizes(entries), _cache(entries)] if entries else ["No turns."]
    if overlaps := _overlaps(entries):
        usual = count(statistics.median_high(overlaps), "request")
        sentences.append(f"Usual concurrency: {usual} at a time, and {max(overlaps)} at most.")
    return sentences + [f"Left out: {count(times, 'request')} {why}." for why, times in log.left_out.items()]


def usual_concurrency(entries: Sequence[Entry]) -> int | None:
    """Return how many requests the middle turn shared the server with, itself included. None if no times are known."""
    overlaps = _overlaps(entries)
    return statistics.median_high(overlaps) if overlaps else None


def cacheable_share(entries: Sequence[Entry]) -> float:
    return sum(entry.cacheable_tokens for entry in entries) / sum(entry.tokens for entry in entries)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _turns(entries: Sequence[Entry]) -> str:
    conversations = count(len({entry.conversation for entry in entries}), "conversation")
    *others, last = dict.fromkeys(entry.exchange.protocol.title for entry in entries)
    protocols = f"{', '.join(others)} and {last}" if others else last
    with_tools = sum(bool(entry.exchange.fields.get("tools")) for entry in entries)
    tools = f"; {with_tools:,} with tools" if with_tools else ""
    return f"{count(len(entries), 'turn')} in {conversations}, in {protocols}{tools}."


def _sizes(entries: Sequence[Entry]) -> str:
    estimated = "" if all(entry.exchange.prompt_tokens for entry in entries) else " (estimated)"
    sentence = f"Prompt tokens{estimated}: {_spread(entry.tokens for entry in entries)}."
    replies = [entry.exchange.reply_tokens for entry in entries if entry.exchange.reply_tokens]
    return f"{sentence} Reply tokens: {_spread(replies)}." if replies else sentence


def _spread(sizes: Iterable[int]) -> str:
    ordered = sorted(sizes)
    return f"median {statistics.median_high(ordered):,}, p90 {ordered[len(ordered) * 9 // 10]:,}, most {ordered[-1]:,}"


def _cache(entries: Sequence[Entry]) -> str:
    sentence = f"A prefix cache could serve {cacheable_share(entries):.0%} of the prompt tokens"
    # Where vLLM and SGLang count hits at all, they leave the count out of a turn that had none.
    told = {entry.exchange.protocol.name for entry in entries if entry.exchange.cached_tokens is not None}
    if counted := [one for one in entries if one.exchange.protocol.name in told and one.exchange.prompt_tokens]:
        served = sum(entry.exchange.cached_tokens or 0 for entry in counted) / sum(entry.tokens for entry in counted)
        sentence += f", and the server's did serve {served:.0%}"
    return f"{sentence}. Cold turns: {sum(entry.is_cold for entry in entries):,}."


def _overlaps(entries: Sequence[Entry]) -> list[int]:
    """Count, for each turn, the requests that were in flight half way through it."""
    exchanges = [entry.exchange for entry in entries]
    spans = [(one.at, one.at + (one.seconds or 0)) for one in exchanges if one.at is not None]
    starts, ends = sorted(start for start, _ in spans), sorted(end for _, end in spans)
    middles = [(start + end) / 2 for start, end in spans]
    return [max(1, bisect.bisect_right(starts, middle) - bisect.bisect_left(ends, middle)) for middle in middles]
