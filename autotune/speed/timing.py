"""From the replies of one batch to its `Speed`: which of them count, and what each turn cost. Pure."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from autotune.cells import Cell, joined
from autotune.client import symptoms
from autotune.client.endpoint import Endpoint, counted
from autotune.client.http import is_too_long
from autotune.client.reply import Reply, busy_rate, total_rate
from autotune.engines import Counters
from autotune.records import Ending, Flaw, Problem, Sample, Speed
from autotune.speed import workloads
from autotune.speed.judging import NATURAL, flaw_of
from autotune.speed.workloads import Request

_NO_COUNT = "the server gave no token count, and chunks are not tokens"
_NO_SPAN = "the reply was too short to time, or came in one piece"
_LEAST_PREFILL_TOKENS = 256  # below this, the time to the first token is mostly overhead
_KEPT_CHARS = 300  # of a broken reply: enough to see how it is broken
_MOST_SPOILT = 0.25  # of a wave's turns, beyond which its total speed is not that of sound replies
_CHUNKS_ARE_STEPS = 0.15  # how near the count of chunks must be to that of steps


@dataclass
class RoundTrip:
    """One request and its reply."""

    conversation: int
    request: Request
    reply: Reply
    unconverted: Reply | None = None  # the error that the request got in its own protocol, before it went as a chat
    flaw: str | None = None


@dataclass
class Wave:
    """Turns that ran between two readings of the engine's counters."""

    before: Counters
    after: Counters = field(default_factory=Counters)
    turns: list[RoundTrip] = field(default_factory=list)
    primed: bool = False  # an untimed request filled the cache between turns, and is in the counters too


@dataclass
class Batch:
    """What came back from conversations that ran at the same time."""

    cell: Cell
    uncached: bool = False  # no request is to get a cache hit
    streams: int = 1
    parts: tuple[str, ...] = ()
    waves: list[Wave] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    cut: bool = False  # by the time cap

    @property
    def turns(self) -> list[RoundTrip]:
        return [turn for wave in self.waves for turn in wave.turns]


@dataclass
class History:
    """Parts of a cell's workload for which this boot has given a sound reply, and a decode speed."""

    sound: set[str] = field(default_factory=set)
    timed: set[str] = field(default_factory=set)


def speed_of(batch: Batch, history: History, target: Endpoint) -> Speed:
    """Judge and time `batch`, and add it to `history`."""
    cell, turns = batch.cell, batch.turns
    for turn in turns:
        turn.flaw = flaw_of(turn.reply, turn.request.body)
    history.sound |= {turn.request.part for turn in turns if not turn.flaw and not turn.reply.fault}
    judged = Speed(
        *cell.key,
        samples=(),
        replies=sum(not turn.reply.failed for turn in turns),
        flaws=tuple(_flaw(turn, turn.flaw, cell) for turn in turns if turn.flaw),
        errors=(*filter(None, (_problem(turn, cell) for turn in turns)), *batch.problems),
        endings=tuple(map(_ending, turns)),
        cut=batch.cut,
    )
    judged = joined([judged])  # which counts like problems as one
    if batch.cut or not turns:
        return judged
    speed = _timed(judged, batch, history, target)
    history.timed |= {sample.part for sample in speed.samples if sample.decode_tps}
    missing = sorted(set(batch.parts) - history.timed)
    if len(batch.parts) < 2 or not missing:
        return speed
    note = f"no decode speed for {', '.join(missing)}, and a blend of the rest would not compare"
    samples = tuple(replace(sample, decode_tps=None) for sample in speed.samples)
    return replace(speed, samples=samples, batch_tps=(), errors=(*speed.errors, Problem("untimed", note)))


def why_failed(reply: Reply, cell: Cell) -> str:
    """Describe a failure. For the owner's prompts the server's words are left out, since they may quote them."""
    if is_too_long(reply):
        return "the turn did not fit in the server's context"
    return (reply.plain_fault if cell.workload.prompts else reply.fault) or ""


def _flaw(turn: RoundTrip, kind: str, cell: Cell) -> Flaw:
    kept = None if cell.workload.prompts else turn.reply.text[-_KEPT_CHARS:]
    is_sampled = turn.request.fields.get("temperature") != 0
    return Flaw(turn.request.name, kind, kept, natural=kind in NATURAL or (is_sampled and kind in symptoms.BY_CHANCE))


def _ending(turn: RoundTrip) -> Ending:
    """Say what the owner's client would have got."""
    reply = turn.unconverted or turn.reply
    reached_limit = (reply.completion_tokens or 0) >= turn.request.max_tokens  # not every protocol says so
    return Ending(
        turn.request.name,
        _failure_kind(reply) if reply.failed else "served",
        status=reply.status or None,
        finish="length" if reached_limit else reply.finish,
        completion_tokens=reply.completion_tokens,
        answered=bool(reply.answer or reply.calls),
    )


def _failure_kind(reply: Reply) -> Literal["refused", "too_long", "failed"]:
    if is_too_long(reply):
        return "too_long"
    return "refused" if reply.refused else "failed"


def _problem(turn: RoundTrip, cell: Cell) -> Problem | None:
    reply = turn.reply
    if reply.failed:
        named = (turn.request.origin,) if turn.request.origin else ()
        return Problem(_failure_kind(reply), why_failed(reply, cell), 1, named)
    if turn.flaw:
        return Problem("broken", f"replies {turn.flaw}", 1)
    if not reply.decoded():
        return Problem("untimed", _NO_SPAN if reply.completion_tokens else _NO_COUNT, 1)
    return None


def _timed(judged: Speed, batch: Batch, history: History, target: Endpoint) -> Speed:
    def counts(turn: RoundTrip) -> bool:
        """Return whether a reply gives a speed. A broken one does only if its part has never given a sound one."""
        return not turn.reply.fault and not (turn.flaw and turn.request.part in history.sound)

    arena = workloads.is_arena(batch.cell)
    longest = max(turn.reply.prompt_tokens or 0 for turn in batch.turns)
    least_prompt = _LEAST_PREFILL_TOKENS if longest >= 2 * _LEAST_PREFILL_TOKENS else 0
    samples, whole = [], []
    for wave in batch.waves:
        costs = zip(wave.turns, _cached_tokens(wave), _steps(wave, target.speculates), strict=True)
        for turn, cached, steps in sorted(costs, key=lambda cost: cost[0].conversation):
            if turn.reply.failed or not turn.reply.arrivals:
                continue
            reply = turn.reply
            prefills = not turn.request.warm and (reply.prompt_tokens or 0) >= least_prompt
            sample = replace(
                _sample(turn, arena=arena),
                decode_tps=total_rate([reply]) if counts(turn) else None,
                prefill_tps=prefill_rate([reply], cached or 0, target.round_trip_s) if prefills else None,
                cached_tokens=cached,
                steps=steps,
            )
            samples.append(sample)
        if sum(not counts(turn) for turn in wave.turns) <= (0 if arena else _MOST_SPOILT * len(wave.turns)):
            whole.append([turn.reply for turn in wave.turns if not turn.reply.fault])
    totals = [
        total_rate(replies) if len(replies) <= batch.cell.concurrency else busy_rate(replies) for replies in whole
    ]
    complete = [replies for replies in whole if arena and all(r.prompt_tokens and r.decoded() for r in replies)]
    seen = counted(batch.waves[0].before, batch.waves[-1].after, [turn.reply for turn in batch.turns])
    return replace(
        judged,
        samples=tuple(samples),
        batch_tps=tuple(filter(None, totals)),
        acceptance=seen.acceptance,
        drafted_tokens=seen.drafted_tokens,
        accepted_tokens=seen.accepted_tokens,
        preemptions=seen.preemptions,
        cache_hit_rate=_hit_rate(samples) if any(wave.primed for wave in batch.waves) else seen.cache_hit_rate,
        batch_prefill_tps=tuple(
            prefill_rate(replies, sum(r.cached_tokens or 0 for r in replies), target.round_trip_s) or 0.0
            for replies in complete
        ),
        batch_peak_tps=tuple(_peak_rate(replies) or 0.0 for replies in complete),
    )


def _sample(turn: RoundTrip, *, arena: bool) -> Sample:
    reply = turn.reply
    return Sample(
        turn.request.name,
        None,
        part=turn.request.part,
        ttft_ms=1000 * (reply.arrivals[0].at - reply.started),
        latency_ms=1000 * (reply.ended - reply.started),
        prompt_tokens=reply.prompt_tokens,
        completion_tokens=reply.completion_tokens,
        ttfr_ms=1000 * (reply.responded - reply.started) if arena and reply.responded else None,
        peak_tps=_peak_rate([reply]) if arena else None,
        conversation=turn.conversation,
    )


def _cached_tokens(wave: Wave) -> list[int | None]:
    """Return each turn's cached tokens. Hits that only the counters show go first to turns that should have them."""
    cached = [turn.reply.cached_tokens for turn in wave.turns]
    hits = counted(wave.before, wave.after, ()).cache_hits
    if hits is None or wave.primed:
        return cached
    left = max(0, hits - sum(filter(None, cached)))
    for warm in (True, False):
        prompts = {
            at: turn.reply.prompt_tokens or 0
            for at, turn in enumerate(wave.turns)
            if turn.request.warm == warm and turn.reply.cached_tokens is None
        }
        room = sum(prompts.values())
        given = min(left, room)
        for at, tokens in prompts.items():
            cached[at] = round(given * tokens / room) if room else None
        left -= given
    return cached


def _hit_rate(samples: Sequence[Sample]) -> float | None:
    if all(sample.cached_tokens is None for sample in samples):
        return None
    return sum(s.cached_tokens or 0 for s in samples) / (sum(s.prompt_tokens or 0 for s in samples) or 1)


def _steps(wave: Wave, speculates: bool | None) -> list[float | None]:
    """Return each turn's forward passes. One writes a token, and the drafted ones that it accepts."""
    replies = [turn.reply for turn in wave.turns]
    tokens = [reply.completion_tokens or 0 for reply in replies]
    seen = counted(wave.before, wave.after, ())
    accepted = seen.accepted_tokens
    steps: Sequence[float]
    if any(reply.steps is not None for reply in replies):
        steps = [reply.steps or 0 for reply in replies]
    elif accepted:
        steps = _shared_out(sum(tokens) - accepted, replies, len(seen.acceptance))
    elif accepted == 0 or speculates is False:
        steps = tokens
    else:
        return [None] * len(replies)
    return [float(min(count, max(1, own))) if count else None for count, own in zip(tokens, steps, strict=True)]


def _shared_out(steps: int, replies: Sequence[Reply], draft_length: int) -> list[float]:
    """Share out a wave's steps by chunks, since a step sends one, or by time if too many chunks are missing."""
    weights: list[float] = [reply.token_chunks for reply in replies]
    if 0 <= sum(weights) - steps <= draft_length * len(replies):  # the counters include drafts past a reply's limit
        return weights
    if abs(sum(weights) - steps) > _CHUNKS_ARE_STEPS * steps:
        weights = [reply.ended - reply.arrivals[0].at if reply.arrivals else 0.0 for reply in replies]
    return [steps * weight / (sum(weights) or 1) for weight in weights]


def prefill_rate(replies: Sequence[Reply], cached_tokens: int, round_trip_s: float) -> float | None:
    tokens = sum(reply.prompt_tokens or 0 for reply in replies) - cached_tokens
    waited_s = max(reply.arrivals[0].at for reply in replies) - min(reply.started for reply in replies)
    return tokens / max(waited_s - round_trip_s, waited_s / 2) if tokens > 0 else None


def _peak_rate(replies: Sequence[Reply]) -> float | None:
    """Return the most tokens in any one second, or the plain rate of replies that took less."""
    chunks = []
    for reply in replies:
        for (_, earlier), (at, count) in itertools.pairwise([(0.0, 0.0), *reply.token_times()]):
            chunks.append((at, count - earlier))
    chunks.sort()
    if not chunks or chunks[-1][0] - chunks[0][0] < 1:
        return total_rate(replies)
    moments = [at for at, _ in chunks]
    sums = list(itertools.accumulate((tokens for _, tokens in chunks), initial=0.0))
    return max(sums[bisect.bisect_left(moments, at + 1)] - sums[start] for start, at in enumerate(moments))
