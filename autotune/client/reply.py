"""One streamed reply: what it said, when its tokens came, and whether it may count."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

RUNAWAY = "the reply ran past its token limit"
EMPTY = "the reply was empty"
_NORMAL_ENDS = ("stop", "length", "tool_calls", "function_call", "eos")
_LEAST_TIMED = 4  # tokens of a reply that ends by itself
_SAME_BURST_S = 0.0004  # chunks this close together left the server as one step's output


class Arrival(NamedTuple):
    """One chunk of a streamed reply."""

    at: float
    chars: int
    tokens_so_far: int | None  # where the server counts as it goes


@dataclass
class Reply:
    """What has come back for one request. Times are those of `time.perf_counter`."""

    started: float
    responded: float | None = None
    ended: float = 0.0
    content: str = ""
    reasoning: str = ""
    calls: dict[int, dict[str, str]] = field(default_factory=dict)  # by index: name, arguments
    arrivals: list[Arrival] = field(default_factory=list)
    finish: str | None = None
    usage: Mapping[str, Any] = field(default_factory=dict)
    timings: Mapping[str, Any] = field(default_factory=dict)  # llama.cpp's own
    speculation: Mapping[str, Any] = field(default_factory=dict)  # vLLM's own, under --per-request-spec-decode-metrics
    drafting: Mapping[str, Any] = field(default_factory=dict)  # SGLang's own, under `return_spec_tokens_details`
    token_chunks: int = 0  # chunks that brought tokens, also those whose text a parser held back
    error: str | None = None
    status: int = 200  # 0 if no answer came

    def take(self, event: Mapping[str, Any], now: float) -> bool:
        """Add one event of the stream, and say whether it held output."""
        tokens_before = self.completion_tokens or 0
        self.usage = event.get("usage") or self.usage
        self.speculation = (event.get("metrics") or {}).get("speculative_decoding") or self.speculation
        self.drafting = (event.get("sglext") or {}).get("spec_tokens_details") or self.drafting
        self.timings = event.get("timings") or self.timings
        if not event.get("choices"):
            return False
        choice = event["choices"][0]
        self.responded = self.responded or now
        self.finish = choice.get("finish_reason") or self.finish
        delta = choice.get("delta") or choice.get("message") or {}
        content, reasoning = delta.get("content") or "", delta.get("reasoning") or delta.get("reasoning_content") or ""
        self.content += content
        self.reasoning += reasoning
        chars = len(content) + len(reasoning)
        for part in delta.get("tool_calls") or ():
            call = self.calls.setdefault(part.get("index") or 0, {"name": "", "arguments": ""})
            for key in call:
                piece = (part.get("function") or {}).get(key) or ""
                call[key] += piece
                chars += len(piece)
        is_counted_on = 0 < tokens_before < (self.completion_tokens or 0)  # and not a first count at the very end
        self.token_chunks += bool(chars or choice.get("token_ids") or is_counted_on)
        if chars:
            self.arrivals.append(Arrival(now, chars, _count((event.get("usage") or {}).get("completion_tokens"))))
        return bool(chars)

    @property
    def fault(self) -> str | None:
        """Why this reply is no reply at all."""
        if self.error:
            return self.error
        if self.finish not in _NORMAL_ENDS:
            return f"the reply ended with {self.finish!r}" if self.finish else "the stream ended before the reply did"
        return None if self.text.strip() else EMPTY

    @property
    def plain_fault(self) -> str | None:
        """The same without the server's own words, which may quote the prompt."""
        return self.fault and self.fault.partition(":")[0]

    @property
    def failed(self) -> bool:
        """Whether the fault is an error of the server, and not a bad reply."""
        return self.fault not in (None, EMPTY, RUNAWAY)

    @property
    def refused(self) -> bool:
        """Whether the server found fault with the request itself."""
        return self.status in (400, 413, 422)

    @property
    def text(self) -> str:
        return self.reasoning + self.content + "".join(f"{c['name']}({c['arguments']})" for c in self.calls.values())

    @property
    def answer(self) -> str:
        """The content, less any thinking that no parser took out."""
        return re.sub(r"(?s)^.*</think>|<think>.*", "", self.content).strip()

    @property
    def cut_while_thinking(self) -> bool:
        thought = bool(self.reasoning.strip()) or "think>" in self.content
        return thought and self.finish == "length" and not self.error

    @property
    def completion_tokens(self) -> int | None:
        return _count(self.usage.get("completion_tokens")) or _count(self.timings.get("predicted_n")) or None

    @property
    def prompt_tokens(self) -> int | None:
        return _count(self.usage.get("prompt_tokens")) or None

    @property
    def cached_tokens(self) -> int | None:
        told = _count((self.usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        return _count(self.timings.get("cache_n")) if told is None else told

    @property
    def steps(self) -> int | None:
        """The forward passes that wrote it, where the reply itself tells of its drafts."""
        tokens = self.completion_tokens or 0
        if "predicted_n" in self.timings:
            return tokens - (_count(self.timings.get("draft_n_accepted")) or 0)
        if verifications := _count(self.drafting.get("spec_verify_ct")):
            return 1 + verifications  # the prefill writes the first token
        if (accepted := _count(self.speculation.get("num_accepted_draft_tokens"))) is None:
            return None
        # Each is a lower bound: vLLM counts drafts that are accepted past the reply's end, and may merge two chunks.
        return max(tokens - accepted, self.token_chunks)

    @property
    def drafts(self) -> tuple[int, Counter[int]]:
        """The tokens that SGLang drafted for it, and its verifications by the number of tokens that each accepted."""
        histogram = self.drafting.get("spec_correct_drafts_histogram") or ()
        drafted = _count(self.drafting.get("spec_num_proposed_drafts")) or 0
        return drafted, Counter({accepted: _count(times) or 0 for accepted, times in enumerate(histogram)})

    def token_times(self) -> list[tuple[float, float]]:
        """Return when each chunk came, and the tokens up to it. Empty without a count from the server."""
        total = self.completion_tokens
        if not total or not self.arrivals:
            return []
        counts = [arrival.tokens_so_far or 0 for arrival in self.arrivals]
        if all(counts) and counts == sorted(counts) and counts[0] < counts[-1] <= total:
            return [(arrival.at, count) for arrival, count in zip(self.arrivals, counts, strict=True)]
        if not self.reasoning and "think>" not in self.content:  # thinking that was counted but never sent
            total -= _count((self.usage.get("completion_tokens_details") or {}).get("reasoning_tokens")) or 0
        # Each chunk holds a token at least; what remains of the total is shared out by length.
        per_char = total / sum(arrival.chars for arrival in self.arrivals)
        spare = [max(arrival.chars * per_char - 1, 1e-9) for arrival in self.arrivals]
        scale = (total - len(spare)) / sum(spare)
        times, so_far = [], 0.0
        for arrival, share in zip(self.arrivals, spare, strict=True):
            so_far += 1 + share * scale if scale >= 0 else total / len(spare)
            times.append((arrival.at, so_far))
        return times

    def decoded(self) -> tuple[float, float, float] | None:
        """Return tokens after the first burst, whose time belongs to prefill, with the start and end of their time."""
        times = self.token_times()
        first = 0
        while first + 1 < len(times) and times[first + 1][0] - times[first][0] < _SAME_BURST_S:
            first += 1
        if first + 1 >= len(times) or (self.finish == "stop" and times[-1][1] - times[first][1] < _LEAST_TIMED):
            return None
        return times[-1][1] - times[first][1], times[0][0], times[-1][0]


def total_rate(replies: Iterable[Reply]) -> float | None:
    """Return decoded tokens of all `replies` over the time from the earliest first token to the last."""
    spans = [span for reply in replies if (span := reply.decoded())]
    if not spans:
        return None
    tokens, starts, ends = zip(*spans, strict=True)
    return float(sum(tokens) / (max(ends) - min(starts)))


def busy_rate(replies: Iterable[Reply]) -> float | None:
    """Return decoded tokens of all `replies` over the time in which at least one of them was decoding."""
    spans = sorted(filter(None, (reply.decoded() for reply in replies)), key=lambda span: span[1])
    busy_s, reached = 0.0, float("-inf")
    for _, start, end in spans:
        busy_s += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return sum(tokens for tokens, _, _ in spans) / busy_s if busy_s else None


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e9 else None
