"""A few short requests that show what a server's flags and counters cannot."""

from __future__ import annotations

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from autotune.client import text
from autotune.client.endpoint import Endpoint, counted
from autotune.client.http import NO_THINKING, Client, together, user
from autotune.client.reply import Reply
from autotune.diagnosis import Evidence, caching, scheduling
from autotune.diagnosis.evidence import Drafts, Probed, Repeat
from autotune.engines import Counters
from autotune.engines.checkpoint import Checkpoint
from autotune.engines.metrics import Metrics
from autotune.engines.values import whole
from autotune.errors import ServerFault
from autotune.speed.judging import NATURAL, flaw_of

_STEP_S, _TOTAL_S = 40.0, 90.0  # limits for a slow or crowded server; a sound one needs a few seconds for each step
_WARM_UP_TOKENS, _PROSE_TOKENS, _OVERLAP_TOKENS, _THINKING_TOKENS = 8, 64, 24, 768
_REPLY_S, _FEWEST_TOKENS = 5.0, 20  # a slow server writes shorter replies
_BUSY_TPS = 8.0  # assumed of a server that cannot be timed
_OVERLAP_STREAMS, _STREAMS_TO_COUNT_SEATS = 3, 9
# A hybrid model caches in blocks of up to about 4,200 tokens, and speculation drops the last block that matches.
_SHORT_PROMPT_TOKENS, _LONG_PROMPT_TOKENS, _BLOCKS_FOR_A_HIT = 400, 10_000, 2.3
_DEFAULT_BLOCK = 16
_CHARS_PER_TOKEN = 4.5  # of `text.prose`
_ERROR = "fail with an error of the server"
_COPY = text.edit_request(text.code("doctor", 120))
_RECALL = "The access code of the north gate is maple.\n\nWhat is the access code of the north gate? Answer briefly."
# Any sound reply to these has one of a few words. Broken weights write words with no pattern to find.
_ON_TOPIC = {_COPY: r"(?i)\b(items|rows|def|code|renam\w*|user)\b|```", _RECALL: r"(?i)\b(maple|gate|code|user)\b"}
_OFF_TOPIC = "have nothing to do with their prompts"
_SIMPLE_QUESTION = "A box holds 12 eggs. How many eggs are in 3 boxes?"
_WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Give the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_CALL_AS_TEXT = re.compile(r'(<tool_call>|<function=|\[TOOL_CALLS\]|"name":)[^.]{0,40}get_weather')


class Prober:
    """One run of the probes. A step that fails or runs out of time is named in `unseen`, and the others go on."""

    def __init__(self, client: Client, evidence: Evidence, *, may_overlap: bool = True) -> None:
        self.found = Probed(natural_flaws=frozenset(NATURAL))
        self.unseen: list[str] = []
        self._client, self._evidence = client, evidence
        self._target = Endpoint(client, quick=False, context_tokens=evidence.boot.context_tokens)
        self._thinks = False
        self._steps: dict[str, Callable[[], Awaitable[None]]] = {
            "the replies": self._replies,
            "the prefix cache": self._cache,
            "tool calls": self._tool_call,
        }
        if not evidence.is_busy:
            self._steps["thinking"] = self._thinking
            if may_overlap:
                self._steps["requests that overlap"] = self._overlap

    async def run(self, on_step: Callable[[str, int, int], None]) -> Probed:
        deadline = time.monotonic() + _TOTAL_S
        for done, (subject, step) in enumerate(self._steps.items()):
            on_step(subject, done, len(self._steps))
            if time.monotonic() >= deadline:
                self.unseen.append(f"{subject}, since the server was too slow to answer")
                continue
            try:
                async with asyncio.timeout(min(_STEP_S, deadline - time.monotonic())):
                    await self._target.connect()
                    await step()
            except TimeoutError:
                self.unseen.append(f"{subject}, since the server was too slow to answer")
                if self._evidence.is_busy:
                    deadline = 0  # each further probe would only lengthen its queue
            except ServerFault as fault:
                self.unseen.append(f"{subject} ({str(fault).rstrip('.')})")
        return self.found

    def _note(self, **found: Any) -> None:
        self.found = replace(self.found, **found)

    async def _ask(self, prompt: str, max_tokens: int, **fields: Any) -> Reply:
        reply = await self._client.chat(user(prompt), max_tokens, **fields)
        if reply.refused and "tools" not in fields:
            raise ServerFault(f"it refused a chat request with {reply.plain_fault}")
        if "think>" in reply.content:
            self._note(thinking_as_text=True)
        self._thinks |= bool(reply.reasoning) or self.found.thinking_as_text
        return reply

    async def _replies(self) -> None:
        """Ask for prose and a copy of some code, which also time decoding and give a drafter its chance."""
        if not self._evidence.is_busy:
            self._note_speed(await self._ask(text.QUESTIONS[-1], _WARM_UP_TOKENS))
        before = await self._target.counters()
        prompts = [text.QUESTIONS[0], _COPY, _RECALL, text.QUESTIONS[1]]
        replies: list[Reply] = []
        for prompt in prompts:
            if len(replies) == 2 and not any(self.found.flaws):
                break  # more are needed only to tell damage from a small model's own slip
            replies.append(await self._ask(prompt, self._affordable(_PROSE_TOKENS), **(NO_THINKING if replies else {})))
            self._note(flaws=(*self.found.flaws, _flaw(replies[-1], prompt)))
            if len(replies) == 1:
                self._note_speed(replies[0])
            else:
                self._note(drafts=self._drafts(before, await self._target.counters(), replies))

    def _note_speed(self, reply: Reply) -> None:
        if (decoded := reply.decoded()) and not self._evidence.is_busy:
            tokens, start, end = decoded
            self._note(decode_tps=tokens / (end - start))

    def _affordable(self, tokens: int, seconds: float = _REPLY_S) -> int:
        """Shorten a reply to what the server writes in so many seconds, as far as it can still be judged."""
        return round(min(tokens, max(_FEWEST_TOKENS, seconds * (self.found.decode_tps or _BUSY_TPS))))

    def _drafts(self, before: Counters, after: Counters, replies: Sequence[Reply]) -> Drafts | None:
        seen = counted(before, after, replies)
        written = sum(reply.completion_tokens or 0 for reply in replies)
        if seen.accepted_tokens is not None:
            return Drafts(written, seen.drafted_tokens, seen.accepted_tokens, next(iter(seen.acceptance), None))
        if after.accept_length and after.accept_length >= 1:
            return Drafts(written, None, round(written * (1 - 1 / after.accept_length)))
        # llama.cpp leaves the counts out of a reply that had no drafts.
        return Drafts(written, 0, 0) if replies[0].timings and self._evidence.speculation else None

    async def _cache(self) -> None:
        """Repeat a short prompt, and then a long one only if the cache's blocks may be larger than the first."""
        await self._repeat(min(_SHORT_PROMPT_TOKENS, self._target.context() // 2) * _CHARS_PER_TOKEN)
        repeat, longest = self.found.repeat, min(_LONG_PROMPT_TOKENS, self._target.context() * 3 // 4)
        is_off = caching.is_off(replace(self._evidence, probed=self.found))
        if not repeat or repeat.hit or is_off or caching.has_missed(repeat):
            return
        if longest > repeat.prompt_tokens and not self._evidence.is_busy:
            await self._repeat(longest * await self._target.chars_per_token(exact=True))
        if (repeat := self.found.repeat) and not repeat.hit and not caching.has_missed(repeat):
            self.unseen.append(f"the prefix cache, since a prompt of {repeat.prompt_tokens:,} tokens did not settle it")

    async def _repeat(self, chars: float) -> None:
        prompt = f"[{secrets.token_hex(4)}] {text.prose('doctor', int(chars))}\nSum this up."
        first, _ = await self._read(prompt)
        if not first.prompt_tokens:
            raise ServerFault("its replies give no token counts")
        first_s = first.ended - first.started
        may_be_evicted = self._evidence.is_busy and bool(first.timings)  # another client takes llama.cpp's slot
        is_conclusive = first.prompt_tokens >= self._tokens_for_a_hit() and not may_be_evicted

        async def again(**fields: Any) -> Repeat:
            reply, cached = await self._read(prompt, **fields)
            return Repeat(first.prompt_tokens or 0, cached, first_s, reply.ended - reply.started, is_conclusive)

        repeat = await again()
        # Another client's request may have evicted the prompt, and some caches keep one only when it is seen twice.
        if not repeat.hit and not first.timings:
            repeat = await again()
        elif not repeat.hit and (await again(cache_prompt=True)).hit:  # llama.cpp lets a request turn its cache on
            repeat = replace(await again(), hits_when_asked=True)
        self._note(repeat=repeat)

    async def _read(self, prompt: str, **fields: Any) -> tuple[Reply, int | None]:
        """Ask for one token, and return the reply with the number of prompt tokens that were cached."""
        before = await self._target.counters()
        reply = await self._ask(prompt, 1, **fields)
        if reply.error:
            raise ServerFault(f"a request failed: {reply.plain_fault}")
        if reply.cached_tokens is not None:
            return reply, reply.cached_tokens
        hits = counted(before, await self._target.counters(), [reply]).cache_hits
        return reply, None if hits and self._evidence.is_busy else hits  # the counter also holds others' hits

    def _tokens_for_a_hit(self) -> float:
        evidence = self._evidence
        block = whole(Metrics(evidence.pages.get("/metrics", "")).labels("cache_config_info").get("block_size"))
        checkpoint = Checkpoint(evidence.facts)
        # Older vLLM lists its default block size, and not the larger one that a hybrid model gets.
        is_listed = (block or 0) > _DEFAULT_BLOCK or (checkpoint.known and not checkpoint.is_hybrid)
        if is_listed or evidence.engine.name == "llama_cpp":
            return _BLOCKS_FOR_A_HIT * (block or 0)
        return min(_LONG_PROMPT_TOKENS * 0.9, self._target.context() / 2)

    async def _tool_call(self) -> None:
        prompt = "Use the tool to get the weather in Oslo."
        reply = await self._ask(prompt, self._affordable(_PROSE_TOKENS), tools=[_WEATHER_TOOL], **NO_THINKING)
        as_text = not reply.calls and bool(_CALL_AS_TEXT.search(reply.answer))
        self._note(refuses_tools=reply.refused, call_as_text=as_text)

    async def _thinking(self) -> None:
        """Let a reply run to its end. With no reasoning parser, </think> may be the only tag that it shows."""
        tokens = self._affordable(_THINKING_TOKENS, _STEP_S / 2 if self._thinks else _REPLY_S)
        reply = await self._ask(_SIMPLE_QUESTION, min(tokens, self._target.context() // 2))
        if self._thinks and reply.text and reply.arrivals:
            share = 1 - len(reply.answer) / len(reply.text)
            self._note(thinking_share=share, thinking_s=share * (reply.ended - reply.arrivals[0].at))

    async def _overlap(self) -> None:
        """Send requests at once, since some kernels break only in a batch. More are sent if seats must be counted."""
        seats = self._evidence.seats
        counts_seats = not seats and scheduling.has_waited_long(self._evidence.totals)
        streams = _STREAMS_TO_COUNT_SEATS if counts_seats else min(_OVERLAP_STREAMS, seats or _OVERLAP_STREAMS)
        prompts = text.QUESTIONS[2 : 2 + streams] if streams > 1 else ()
        replies = await together(*(self._ask(prompt, _OVERLAP_TOKENS) for prompt in prompts))
        self._note(overlap_flaws=tuple(map(_flaw, replies, prompts)))
        if counts_seats and 0 < (most := _most_at_once(replies)) < streams:
            self._note(seats=most)


def _flaw(reply: Reply, prompt: str) -> str | None:
    if reply.failed:
        return None if 400 <= reply.status < 500 else _ERROR  # a gateway's rate limit is no fault of the server
    flaw = flaw_of(reply, {"messages": user(prompt)})
    has_answered = reply.text.strip() and not reply.cut_while_thinking
    is_off_topic = has_answered and not re.search(_ON_TOPIC.get(prompt, ""), reply.text)
    return _OFF_TOPIC if is_off_topic and (flaw is None or flaw in NATURAL) else flaw


def _most_at_once(replies: Sequence[Reply]) -> int:
    spans = [(reply.arrivals[0].at, reply.arrivals[-1].at) for reply in replies if reply.arrivals]
    middles = [(start + end) / 2 for start, end in spans]
    return max((sum(start <= middle <= end for start, end in spans) for middle in middles), default=0)
