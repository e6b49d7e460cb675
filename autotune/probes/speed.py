"""Speed of one cell: whole rounds of its requests, until the interval is tight or the time is up."""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.errors import ServerFault
from autotune.probes import symptoms, text
from autotune.probes.client import NO_THINKING, together, user
from autotune.probes.reply import Reply, total_rate
from autotune.probes.target import Counted as Traffic
from autotune.probes.target import Target
from autotune.probes.target import counted as traffic
from autotune.probes.workloads import Cell, Request, Script, is_arena
from autotune.records import Sample, Speed

LOOPED = "the reply ended in a loop"
_NO_COUNT = "the server gave no token count, and chunks are not tokens"
_NO_SPAN = "the reply was too short to time, or came in one piece"
_NO_TIME = "the time cap came before one whole round"
_TIGHT = 0.02  # half the 95% interval of log speed
_T_95 = (4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # from 3 rounds up
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 12
_LEAST_REPLY_TOKENS = 16
_LEAST_PREFILL_TOKENS = 256  # below this, the time to the first token is mostly overhead

Batch = list[tuple[Request, Reply]]


@dataclass
class _Tally:
    rounds: list[list[Batch]] = field(default_factory=list)
    traffic: Traffic = field(default_factory=Traffic)
    note: str | None = None

    @property
    def batches(self) -> list[Batch]:
        return [batch for batches in self.rounds for batch in batches]


async def measure(target: Target, cell: Cell, *, aim_s: float, within_s: float, verbatim: bool) -> Speed:
    """No round starts that would end after `aim_s`, and a round that `within_s` cuts is left out whole."""
    if cap := cell.workload.time_cap_s:
        aim_s = within_s = min(cap, within_s)
    tally, began = _Tally(), time.monotonic()

    async def sample() -> None:
        tally.rounds.clear()
        ratio = await target.chars_per_token(exact=cell.is_exact)
        tag = target.tag(f"{cell.workload.name}/{cell.concurrency}/{cell.depth}")
        script = Script(cell, tag, target.context(cell.concurrency), ratio, target.quick + target.tiny, verbatim)
        if not script.fits:
            tally.note = f"a depth of {cell.depth} does not fit in a context of {script.context} tokens"
            return
        await _sample(target, script, tally, began + aim_s, began + min(within_s, max(2 * aim_s, 120)))

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            await target.connect()
            await target.fitted(sample, cell.concurrency)
    return _summary(cell, tally, target.round_trip_s)


async def _sample(target: Target, script: Script, tally: _Tally, aim_at: float, fit_by: float) -> None:
    cell = Cell(script.cell.workload, script.cell.concurrency, script.cell.depth)
    rate = await _warm_up(target, script)
    share = _affordable_share(script, rate, fit_by - time.monotonic())
    before = await target.counters()
    one_lap = math.ceil(len(cell.workload.prompts) / cell.concurrency)
    for number in range(max(one_lap, _LEAST_ROUNDS if target.quick or one_lap else _MOST_ROUNDS)):
        began = time.monotonic()
        batches = [await _run(target, cell, requests, share) for requests in script.round(number)]
        tally.rounds.append(batches)
        replies = [reply for batch in tally.batches for _, reply in batch]
        tally.traffic = traffic(before, await target.counters(), replies)
        lone = len(replies) == 1  # one request gives no spread
        out_of_time = 2 * time.monotonic() - began > aim_at and not lone
        gave_up = number + 1 >= _LEAST_ROUNDS
        if (out_of_time and (gave_up or not _missing_parts(cell, tally))) or (not one_lap and _is_tight(tally)):
            return


async def _warm_up(target: Target, script: Script) -> float | None:
    """Let kernels compile at this batch size, and return a rough rate for each stream."""
    streams = script.cell.concurrency
    notes, tokens = (0, 6) if target.tiny else (min(2000, script.context), 24)
    prompts = [f"{text.prose(f'{script.tag}warm{n}', notes)}\n{text.QUESTIONS[-1]}" for n in range(streams)]
    replies = await together(*(target.client.chat(user(prompt), tokens) for prompt in prompts))
    rate = total_rate(reply for reply in replies if not reply.fault)
    return rate / streams if rate else None


def _affordable_share(script: Script, rate: float | None, left_s: float) -> float:
    """The share of their length that replies keep, so that a slow server still finishes a round of every part."""
    if not rate or is_arena(script.cell) or script.cell.workload.max_tokens:
        return 1.0
    needed_s = sum(batch[0].max_tokens for batch in script.round(0)) / rate
    return 0.5 ** max(0, math.ceil(math.log2(needed_s / max(0.6 * left_s, 1e-3))))


async def _run(target: Target, cell: Cell, requests: Sequence[Request], share: float) -> Batch:
    async def send(request: Request) -> Reply:
        limit = min(request.max_tokens, max(_LEAST_REPLY_TOKENS, int(request.max_tokens * share)))
        if cell.workload.prompts:  # these cannot be shortened, so one that is too long is only left out
            return await target.client.stream({"messages": request.messages, "max_tokens": limit})
        fields: dict[str, Any] = {"min_tokens": limit, "ignore_eos": True} if cell.is_arena else {}
        if request.part == "code":  # else a thinking model would spend the reply on prose, and copy nothing
            fields = NO_THINKING
        return await target.client.chat(request.messages, limit, **fields)

    return list(zip(requests, await together(*map(send, requests)), strict=True))


def _missing_parts(cell: Cell, tally: _Tally) -> set[str]:
    timed = {request.part for batch in tally.batches for request, reply in batch if not _flaw(reply)}
    return set(cell.parts) - timed


def _flaw(reply: Reply) -> str | None:
    return reply.fault or (_NO_COUNT if not reply.completion_tokens else None if reply.decoded() else _NO_SPAN)


def _is_tight(tally: _Tally) -> bool:
    means = []
    for batches in tally.rounds:
        rates = [total_rate([reply]) for batch in batches for _, reply in batch if not reply.fault]
        if logs := [math.log(rate) for rate in rates if rate]:
            means.append(statistics.fmean(logs))
    if len(means) < _LEAST_ROUNDS:
        return not means and len(tally.rounds) >= _LEAST_ROUNDS  # more of the same would tell nothing
    t = _T_95[min(len(means) - _LEAST_ROUNDS, len(_T_95) - 1)]
    return t * statistics.stdev(means) / math.sqrt(len(means)) <= _TIGHT


def _summary(cell: Cell, tally: _Tally, round_trip_s: float) -> Speed:
    pairs = [pair for batch in tally.batches for pair in batch]
    if pairs and all(reply.failed for _, reply in pairs) and cell.concurrency == 1 and not cell.depth:
        raise ServerFault(f"The server only gave errors: {pairs[0][1].fault}")
    sound = [(request, reply) for request, reply in pairs if not reply.fault]
    looped = {request.name for request, reply in sound if symptoms.loops(reply.text)}
    # A loop drafts almost perfectly, so it is left out; but a part that never does anything else has no other speed.
    clean_parts = {request.part for request, _ in sound if request.name not in looped}
    kept = [
        (request, reply) for request, reply in sound if request.name not in looped or request.part not in clean_parts
    ]
    errors = Counter(_flaw(reply) or LOOPED for request, reply in pairs if _flaw(reply) or request.name in looped)
    notes = [f"{why} ({count} of {len(pairs)} requests)" for why, count in errors.most_common(5)]
    samples = _samples(cell, kept, round_trip_s)
    names = {request.name for request, _ in kept}
    whole = [[reply for _, reply in b] for b in tally.batches if all(request.name in names for request, _ in b)]
    if not pairs:
        notes.append(tally.note or _NO_TIME)
    elif len(cell.parts) > 1 and (missing := _missing_parts(cell, tally)):
        notes.append(f"no decode speed for {', '.join(sorted(missing))}, and a blend of the rest would not compare")
        samples, whole = [replace(sample, decode_tps=None) for sample in samples], []
    counted = [batch for batch in whole if cell.is_arena and all(r.prompt_tokens and r.decoded() for r in batch)]
    return Speed(
        cell.workload.name,
        cell.concurrency,
        cell.depth,
        tuple(samples),
        batch_tps=tuple(rate for batch in whole if (rate := total_rate(batch))),
        acceptance=tally.traffic.acceptance,
        drafted_tokens=tally.traffic.drafted_tokens,
        accepted_tokens=tally.traffic.accepted_tokens,
        cache_hit_rate=tally.traffic.cache_hit_rate,
        errors=tuple(notes),
        batch_prefill_tps=tuple(_prefill_rate(batch, round_trip_s) or 0.0 for batch in counted),
        batch_peak_tps=tuple(_peak_rate(batch) or 0.0 for batch in counted),
    )


def _samples(cell: Cell, kept: Batch, round_trip_s: float) -> list[Sample]:
    longest = max((reply.prompt_tokens or 0 for _, reply in kept), default=0)
    least = _LEAST_PREFILL_TOKENS if longest >= 2 * _LEAST_PREFILL_TOKENS else 0
    return [
        Sample(
            request.name,
            total_rate([reply]),
            part=request.part,
            prefill_tps=None
            if request.warm or (reply.prompt_tokens or 0) < least
            else _prefill_rate([reply], round_trip_s),
            ttft_ms=1000 * (reply.arrivals[0].at - reply.started),
            latency_ms=1000 * (reply.ended - reply.started),
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            cached_tokens=reply.cached_tokens,
            ttfr_ms=1000 * (reply.responded - reply.started) if cell.is_arena and reply.responded else None,
            peak_tps=_peak_rate([reply]) if cell.is_arena else None,
        )
        for request, reply in kept
    ]


def _prefill_rate(replies: Sequence[Reply], round_trip_s: float) -> float | None:
    tokens = sum((reply.prompt_tokens or 0) - (reply.cached_tokens or 0) for reply in replies)
    waited_s = max(reply.arrivals[0].at for reply in replies) - min(reply.started for reply in replies)
    return tokens / max(waited_s - round_trip_s, waited_s / 2) if tokens > 0 else None


def _peak_rate(replies: Sequence[Reply]) -> float | None:
    """The most tokens in any one second, or the plain rate of replies that took less."""
    steps = []
    for reply in replies:
        times = reply.token_times()
        steps += [(at, count - earlier) for (at, count), (_, earlier) in zip(times, [(0.0, 0.0), *times], strict=False)]
    steps.sort()
    if not steps or steps[-1][0] - steps[0][0] < 1:
        return total_rate(replies)
    moments, sums = [at for at, _ in steps], [0.0]
    for _, tokens in steps:
        sums.append(sums[-1] + tokens)
    return max(sums[bisect.bisect_left(moments, at + 1)] - sums[start] for start, at in enumerate(moments))
