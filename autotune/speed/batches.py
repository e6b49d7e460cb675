"""Sending one batch: a conversation in each stream, each from a cold cache, its turns in order."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from autotune.cells import SOAK, Cell
from autotune.client import text
from autotune.client.endpoint import Endpoint
from autotune.client.http import TooLong, is_too_long, together, user
from autotune.client.reply import Reply, total_rate
from autotune.errors import ServerFault
from autotune.records import Problem, Speed
from autotune.speed import workloads
from autotune.speed.lengths import with_exact_lengths
from autotune.speed.timing import Batch, History, RoundTrip, Wave, speed_of, why_failed
from autotune.speed.workloads import CellRequests, Request
from autotune.traffic.protocols.base import SAMPLING

_AIM_S = 180.0  # a server that would need longer for one batch gets shorter replies
_LEAST_REPLY_TOKENS = 16  # fewer cannot be timed
_DECODE_SHARE = 0.6  # of the time that is left; the rest is for prefill and for a rate that was judged too high
_WARM_UP_CHARS = 2000  # of all streams together, so that a wide batch has no more to read than a narrow one
# No workload asks this, so a drafter that remembers replies learns nothing from it.
_WARM_UP_QUESTION = "Describe in detail how a kite stays in the air."
_NO_SUCH_ENDPOINT = (404, 405, 501)
_SOAK_ERRORS, _SOAK_ERROR_SHARE = 2, 0.1  # one error may be chance


class OnlyErrors(ServerFault):
    """The server is there, but failed every request of a batch."""


@dataclass(frozen=True)
class _Deadline:
    aim: float  # replies are shortened so as to end by then
    cut: float


@dataclass(frozen=True)
class _Stream:
    conversation: int
    requests: Sequence[Request]


@dataclass
class _CellState:
    """What one boot has seen of one cell."""

    sent: Counter[int] = field(default_factory=Counter)  # times, by conversation
    history: History = field(default_factory=History)
    requests: int = 0
    failures: int = 0


class Batches:
    """The batches of one boot. It remembers what the server has seen, so that no conversation finds itself cached."""

    def __init__(self, target: Endpoint, *, temperature: float | None) -> None:
        self._target, self._temperature = target, temperature
        self._cells: defaultdict[tuple[str, int, int], _CellState] = defaultdict(_CellState)
        self._first_cells: dict[str, Cell] = {}  # by workload: the one that may send the user's prompts unlabelled
        self._rates: dict[int, float | None] = {}  # rough tokens/s of a stream, by number of streams
        self._warmed_twice: set[int] = set()
        self._missing_paths: set[str] = set()

    async def converse(self, cell: Cell, numbers: Sequence[int], within_s: float, *, uncached: bool = False) -> Speed:
        state, now = self._cells[cell.key], time.monotonic()
        within_s = min(within_s, cell.workload.time_cap_s or math.inf)
        deadline = _Deadline(aim=now + min(_AIM_S, within_s), cut=now + within_s)
        batch = await self._attempt(Batch(cell, uncached), numbers, deadline)
        if _only_errors(batch) and len(batch.turns) == 1:  # one error may be chance
            batch = await self._attempt(Batch(cell, uncached), numbers, deadline)
        failures = [why_failed(turn.reply, cell) for turn in batch.turns if turn.reply.failed]
        state.requests += len(batch.turns)
        state.failures += len(failures)
        many = state.failures >= max(_SOAK_ERRORS, _SOAK_ERROR_SHARE * state.requests)
        if cell.workload == SOAK and failures and many:
            raise ServerFault(f"The server gave errors under load, at {len(numbers)} streams: {failures[0]}")
        if _only_errors(batch) and not (cell.workload.prompts and await self._serves_other_requests()):
            load = f" at {len(numbers)} streams" if len(numbers) > 1 else ""
            raise OnlyErrors(f"The server only gave errors{load}: {failures[0]}")
        return speed_of(batch, state.history, self._target)

    async def _serves_other_requests(self) -> bool:
        """Tell a request of the owner's that fails from a server that fails every request."""
        return not (await self._target.client.stream({"messages": user("Say hello."), "max_tokens": 2})).failed

    async def _attempt(self, batch: Batch, numbers: Sequence[int], deadline: _Deadline) -> Batch:
        try:
            async with asyncio.timeout(deadline.cut - time.monotonic()):
                await self._target.connect()
                await self._target.fitted(lambda: self._send(batch, numbers, deadline), len(numbers))
        except TimeoutError:
            batch.cut = True
        return batch

    async def _send(self, batch: Batch, numbers: Sequence[int], deadline: _Deadline) -> None:
        batch.waves.clear()  # of a try whose prompts were too long
        cell, target = batch.cell, self._target
        chars_per_token = await target.chars_per_token(exact=workloads.is_exact(cell))
        scripts = [self._script(cell, number, chars_per_token) for number in numbers]
        if not scripts[0].fits:
            why = f"a depth of {cell.depth} does not fit in a context of {scripts[0].context} tokens"
            batch.problems.append(Problem("too_long", why))
            return
        batch.parts, batch.streams = scripts[0].parts, len(numbers)
        streams = [
            _Stream(number, await with_exact_lengths(script.conversation(number), target))
            for number, script in zip(numbers, scripts, strict=True)
        ]
        if batch.uncached:
            streams = list(map(_without_cache_hits, streams))
        await self._warm_up(streams)
        if not workloads.is_arena(cell) and not cell.workload.max_tokens:
            streams = await self._shortened(streams, deadline)
        streams = await together(*(self._prime(batch, stream) for stream in streams))
        counters = await target.counters()
        for wave_streams in _waves(streams):
            wave = Wave(counters)
            batch.waves.append(wave)
            await together(*(self._talk(batch, wave, stream) for stream in wave_streams))
            wave.after = counters = await target.counters()

    def _script(self, cell: Cell, number: int, chars_per_token: float) -> CellRequests:
        """Prepare a conversation's requests. One that this server has seen gets another label before the same text."""
        target, sent = self._target, self._cells[cell.key].sent
        sent[number] += 1
        is_first_cell = self._first_cells.setdefault(cell.workload.name, cell).key == cell.key
        recorded = any(prompt.turns for prompt in cell.workload.prompts)
        seen_before = bool(target.nonce) and (recorded or target.ignores_salt)  # on a server that is not ours
        return CellRequests(
            cell,
            tag=f"{target.nonce}{cell.workload.name}/{cell.concurrency}/{cell.depth}/{sent[number]}",
            context=target.context(cell.concurrency),
            chars_per_token=chars_per_token,
            brevity=target.brevity,
            verbatim=is_first_cell and sent[number] == 1 and not seen_before,
            temperature=self._temperature,
        )

    async def _warm_up(self, streams: Sequence[_Stream]) -> float | None:
        """Let kernels compile for this batch size and this sampling, and return a rough rate for each stream."""
        count = len(streams)
        if count not in self._rates:
            target, tag = self._target, self._target.tag("warm")
            chars, tokens = (0, 6) if target.tiny else (min(_WARM_UP_CHARS // count, target.context(count)), 24)
            bodies = []
            for at, stream in enumerate(streams):
                sampling = {key: value for key, value in stream.requests[-1].fields.items() if key in SAMPLING}
                prompt = f"{text.prose(f'{tag}/{at}', chars)}\n{_WARM_UP_QUESTION}"
                bodies.append({**sampling, "messages": user(prompt), "max_tokens": tokens})
            replies = await together(*(target.client.stream(body, greedy=False) for body in bodies))
            rate = total_rate(reply for reply in replies if not reply.fault)
            self._rates[count] = rate / count if rate else None
        return self._rates[count]

    async def _shortened(self, streams: list[_Stream], deadline: _Deadline) -> list[_Stream]:
        """Shorten the replies so that they end in time. A slow warm-up is repeated first, in case a kernel compiled."""

        def at(rate: float | None) -> list[_Stream]:
            return _affordable(streams, rate * (deadline.aim - time.monotonic()) * _DECODE_SHARE) if rate else streams

        count = len(streams)
        if count not in self._warmed_twice and at(self._rates[count]) != streams:
            self._warmed_twice.add(count)
            del self._rates[count]
        return at(await self._warm_up(streams))

    async def _prime(self, batch: Batch, stream: _Stream) -> _Stream:
        """Send the opening requests that only fill the cache, and return the rest."""
        opening = list(itertools.takewhile(lambda request: not request.timed, stream.requests))
        for request in opening:
            await self._ask(batch, stream, request)
        return replace(stream, requests=stream.requests[len(opening) :])

    async def _talk(self, batch: Batch, wave: Wave, stream: _Stream) -> None:
        for request in stream.requests:
            turn = await self._ask(batch, stream, request)
            if not request.timed:
                wave.primed = True
                continue
            wave.turns.append(turn)
            ending = turn.unconverted or turn.reply
            if batch.cell.workload.prompts and ending.failed and not ending.refused:  # one error may be chance
                wave.turns.append(await self._ask(batch, stream, request))

    async def _ask(self, batch: Batch, stream: _Stream, request: Request) -> RoundTrip:
        """Send a request in its own protocol, and as a chat if the server will not take that."""
        own = await self._in_its_own_protocol(request)
        if own and (own.status == 200 or is_too_long(own)):
            return RoundTrip(stream.conversation, request, own)
        body = request.body
        if batch.streams > 1 and self._target.speculates:
            # The counters give only the sum of all streams. With this, vLLM sends a chunk for every step of each.
            body["return_token_ids"] = True
        reply = await self._target.client.stream(body, greedy=False)
        if request.native and not reply.failed:
            batch.problems.append(Problem("converted", request.native.fallback))
        if is_too_long(reply) and not batch.cell.workload.prompts:  # the user's own cannot be made shorter
            raise TooLong(f"A prompt did not fit in the server's context: {reply.error}")
        return RoundTrip(stream.conversation, request, reply, unconverted=own)

    async def _in_its_own_protocol(self, request: Request) -> Reply | None:
        """Return None if the request is a chat, or if the server has no endpoint for its protocol."""
        native = request.native
        if native is None or native.path in self._missing_paths:
            return None
        client = self._target.client
        reply = await client.stream_as_it_is(native.path, request.native_body, request.max_tokens, native.reader())
        if reply.status in _NO_SUCH_ENDPOINT:
            self._missing_paths.add(native.path)
            return None
        return reply


def _without_cache_hits(stream: _Stream) -> _Stream:
    """Give each timed request a cache salt of its own. Those that only fill the cache are then of no use."""
    requests = []
    for request in (request for request in stream.requests if request.timed):
        salt = {"cache_salt": uuid.uuid4().hex}
        native = request.native and replace(request.native, body={**request.native.body, **salt})
        requests.append(replace(request, fields={**request.fields, **salt}, native=native, warm=False))
    return replace(stream, requests=requests)


def _waves(streams: Sequence[_Stream]) -> list[list[_Stream]]:
    """Let several streams run freely, but stop a lone one after each turn, so that the counters cover one turn."""
    if len(streams) > 1:
        return [list(streams)]
    return [[replace(stream, requests=[request])] for stream in streams for request in stream.requests]


def _only_errors(batch: Batch) -> bool:
    """Return whether every request failed. A refused prompt of the owner's says nothing about the server."""
    replies = [turn.reply for turn in batch.turns]
    if batch.cell.workload.prompts and any(reply.refused or is_too_long(reply) for reply in replies):
        return False
    return bool(replies) and all(reply.failed for reply in replies)


def _affordable(streams: list[_Stream], tokens: float) -> list[_Stream]:
    """Halve the reply limits until each stream writes at most `tokens`, so that similar servers get equal limits."""
    longest = max(sum(request.max_tokens for request in stream.requests) for stream in streams)
    if longest <= tokens:
        return streams
    share = 0.5 ** math.ceil(math.log2(longest / max(tokens, 1)))

    def shortened(request: Request) -> Request:
        limit = max(_LEAST_REPLY_TOKENS, int(request.max_tokens * share))
        return replace(request, max_tokens=min(request.max_tokens, limit))

    return [replace(stream, requests=[shortened(request) for request in stream.requests]) for stream in streams]
