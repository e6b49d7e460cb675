"""Recall and timed turns in a long context, which is approached in steps."""

from __future__ import annotations

import time
from collections.abc import Sequence

from autotune.client import text
from autotune.client.endpoint import Endpoint
from autotune.client.http import TooLong, user
from autotune.client.reply import total_rate
from autotune.errors import ServerFault
from autotune.quality import tasks
from autotune.quality.attempts import Attempt
from autotune.quality.questions import ask
from autotune.records import LongContext, ProbeOptions, Recall, Sample
from autotune.traffic.protocols.base import SAMPLING, Json

_FACTS_PER_STEP = 4
_REPLY_TOKENS = (256, 128, 16)  # in full, quick, and quick on a small context
_GROWTH = 1.5  # the time of a prefill grows with about this power of its length
# Each is asked after the same notes, as an agent's next turn follows the context that is already cached.
_TURNS = (
    "Write a long report on what these notes say about the state of the equipment.",
    "Write a detailed plan of the work that these notes leave to be done, with reasons.",
)


class LongContextProbe:
    """One run on one boot. Each step's prompt extends the one before it, so a prefix cache reads each part once."""

    def __init__(self, target: Endpoint, options: ProbeOptions) -> None:
        self._target, self._sampling = target, _sampling(options)
        self._reply_tokens = _REPLY_TOKENS[target.brevity]
        self._opening = f"[{text.label(target.tag('long context'))}] "
        self._notes = ""  # of the longest step that was served intact
        self._facts: list[tuple[str, str]] = []  # places and their codes, in the order in which they stand
        self._steps: list[Recall] = []
        self._tokens = 0  # of the prompts that are being sent

    async def run(self, depths: Sequence[int], within_s: float, *, may_die: bool) -> LongContext:
        """Go through `depths` until a step is broken, or until the next is not expected to end in time."""
        began = time.monotonic()
        _, short_turn = await self._turn(text.prose("short context", 400), _TURNS[0])
        decoding_s = len(_TURNS) * (time.monotonic() - began)
        try:
            await self._climb(depths, began + within_s - decoding_s)
            turns = await self._long_turns()
        except ServerFault as fault:
            if not may_die:
                raise
            self._mark_broken(str(fault))
            turns = ()
        return LongContext(tuple(self._steps), turns, short_turn, self._reply_tokens)

    async def _climb(self, depths: Sequence[int], deadline: float) -> None:
        step_s = 0.0
        for tokens in depths:
            if self._tokens and time.monotonic() + step_s * (tokens / self._tokens) ** _GROWTH > deadline:
                return
            new_tokens, self._tokens = tokens - self._tokens, tokens
            step_s = await self._step(new_tokens)
            if self._steps[-1].broken:
                return

    async def _long_turns(self) -> tuple[Sample, ...]:
        if not self._notes:
            return ()
        self._tokens = max(step.tokens for step in self._steps if not step.broken)
        turns = [await self._turn(self._notes, question) for question in _TURNS]
        if all(attempt.damage for attempt, _ in turns):
            self._mark_broken(str(turns[0][0].damage))
        return tuple(sample for _, sample in turns if sample)

    def _mark_broken(self, detail: str) -> None:
        shorter = [step for step in self._steps if step.tokens < self._tokens]
        self._steps = [*shorter, Recall(self._tokens, broken=True, detail=detail)]

    async def _step(self, new_tokens: int) -> float:
        """Lengthen the notes, and ask for their first two facts and their last.

        Returns the seconds that those questions and the prefill of the timed turns take at this length.
        """
        notes = self._notes + self._more_notes(int(new_tokens * await self._target.chars_per_token(exact=True)))
        try:
            attempts = [await self._ask(notes, at) for at in (0, 1, -1)]
        except TooLong as error:
            self._mark_broken(str(error))
            return 0.0
        missed = [attempt.wrong for attempt in attempts if attempt.wrong and not attempt.undecided]
        damage = [attempt.damage for attempt in attempts if attempt.damage]
        self._steps.append(Recall(self._tokens, len(missed), len(damage) > 1, next(iter(damage + missed), "")))
        if not self._steps[-1].broken:
            self._notes = notes
        cold_s, warm_s = (attempt.reply.ended - attempt.reply.started for attempt in attempts[:2])
        return cold_s + warm_s * (len(attempts) - 1 + len(_TURNS))

    def _more_notes(self, chars: int) -> str:
        parts = []
        for _ in range(_FACTS_PER_STEP):
            place = f"store {len(self._facts) + 1}"
            self._facts.append((place, text.label(place)))
            before, after = (text.prose(f"{side} {place}", chars // (2 * _FACTS_PER_STEP)) for side in "<>")
            parts.append(f"{before}{tasks.fact(*self._facts[-1])}{after}\n")
        return "".join(parts)

    async def _ask(self, notes: str, fact: int) -> Attempt:
        task = tasks.recall(self._opening + notes, *self._facts[fact])
        reply = await ask(self._target, task.messages, 16 if self._target.tiny else 48)
        return Attempt.of(reply, task.messages, task.judge)

    async def _turn(self, notes: str, question: str) -> tuple[Attempt, Sample | None]:
        """Time one turn with the workload's sampling. A reply with a flaw gives no time, since loops draft well."""
        messages = user(f"{self._opening}{notes}\n\n{question}")
        body = {"messages": messages, "max_tokens": self._reply_tokens, **self._sampling}
        reply = await self._target.client.stream(body, greedy=False)
        attempt, rate = Attempt.of(reply, messages, lambda _: None), total_rate([reply])
        if attempt.wrong or attempt.flaw or not rate:
            return attempt, None
        ttft_ms = 1000 * (reply.arrivals[0].at - reply.started)
        return attempt, Sample(text.label(question), rate, ttft_ms=ttft_ms, prompt_tokens=reply.prompt_tokens)


def _sampling(options: ProbeOptions) -> Json:
    """Return the sampling fields of the first recorded request, if there is one, under the user's --temperature."""
    recorded = next((one.turns[0].fields for one in options.workloads[0].prompts if one.turns), {})
    fields = {key: value for key, value in recorded.items() if key in SAMPLING}
    return fields if options.temperature is None else {**fields, "temperature": options.temperature}
