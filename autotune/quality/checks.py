"""Quick tests for damage that a healthy-looking server hides.

Each is put twice, in two forms, and fails only if both do. One pass in two is `shaky`.
"""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.client import symptoms, text
from autotune.client.endpoint import Endpoint, counted
from autotune.client.http import parse_json, together, user
from autotune.client.reply import Reply
from autotune.engines import Counters
from autotune.errors import ServerFault
from autotune.quality.questions import ask
from autotune.records import Check
from autotune.speed.judging import NATURAL, flaw_of

TOOL_CALL = "tool_call"
_WRONG_CALL = "the tool call was not the one asked for"
_KEPT_CHARS = 2000
# Sizes in threes are in full, quick, and quick on a small context.
_PROSE_TOKENS = (160, 64, 20)
_OVERLAP_STREAMS, _OVERLAP_TOKENS = (4, 4, 2), (96, 32, 10)
_SPOILT_REPLIES = 3  # of all the checks' dozen; fewer may be a small model's own loops
# Hybrid models cache in blocks of up to about 4,200 tokens, and speculation drops the last one that matches.
_RECALL_TOKENS = (10_000, 9000, 96)
_FACTS = (("north gate", "maple"), ("boat shed", "violet"))
_LEAST_DRAFTED = 16
_DEAD_RATE, _DEAD_FIRST_POSITION = 0.04, 0.1  # a drafter that fits its model gets over half at the first position
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "floors": {"type": "integer"}},
    "required": ["city", "floors"],
    "additionalProperties": False,
}
_BUILDINGS = (("Lisbon", 12), ("Oslo", 7))
_TOOL = {
    "type": "function",
    "function": {
        "name": "book_room",
        "description": "Book a meeting room.",
        "parameters": {
            "type": "object",
            "properties": {"room": {"type": "string"}, "seats": {"type": "integer"}},
            "required": ["room", "seats"],
        },
    },
}
_SOURCES = (
    "def mean(items):\n    return sum(items) / len(items)",
    "def last(items):\n    return items[len(items) - 1]",
)
_LONG_SOURCE_CHARS = 260

Judge = Callable[[Reply], str | None]  # what is wrong with a reply


@dataclass(frozen=True)
class _Try:
    """One reply to a check."""

    reply: Reply
    wrong: str | None  # with what was asked
    flaw: str | None  # how it is broken, whatever was asked

    @property
    def undecided(self) -> bool:
        return bool(self.wrong) and self.reply.cut_while_thinking and not self.flaw


class Checker:
    """One run of every check."""

    def __init__(self, target: Endpoint, *, has_draft_model: bool | None, reference: Sequence[Check]) -> None:
        self._reference = {check.name: check.passed for check in reference}
        self._target, self._has_draft_model = target, has_draft_model
        self._tries: list[_Try] = []

    async def run(self) -> list[Check]:
        before = await self._target.counters()
        prose = [await self._prose(question, _PROSE_TOKENS) for question in text.QUESTIONS[:2]]
        recall = await self._recall()
        others = {
            TOOL_CALL: self._tool_call,
            "json": self._json,
            "json_schema": self._json_schema,
            "copy_edit": self._copy_edit,
        }
        if self._target.thinks:  # side by side, since each reply is long
            rest = await together(*(self._unless_blind(*named) for named in others.items()))
        else:
            rest = [await self._unless_blind(*named) for named in others.items()]
        if all(attempt.reply.failed for attempt in self._tries):
            raise ServerFault(f"The server only gave errors: {self._tries[0].reply.fault}")
        return [self._loops(prose), recall, *rest, await self._overlap(), await self._drafter(before)]

    async def _unless_blind(self, name: str, check: Callable[[], Awaitable[Check]]) -> Check:
        """On a CPU, a check that can count against nobody is not worth its time."""
        if self._target.tiny and self._reference.get(name) is False:
            return Check(name, None, "not run, since the reference fails it")
        return await check()

    async def _try(self, prompt: str, max_tokens: int, judge: Judge, **fields: Any) -> _Try:
        reply = await ask(self._target, user(prompt), max_tokens, **fields)
        flaw = None if reply.calls else flaw_of(reply, {"messages": user(prompt)})  # `judge` sees to a call
        self._tries.append(_Try(reply, reply.fault or judge(reply), flaw))
        return self._tries[-1]

    async def _prose(self, question: str, sizes: Sequence[int]) -> _Try:
        """Thinking is prose too, so this needs no room for an answer."""
        tokens = min(sizes[self._target.brevity], self._target.context() // 4)
        reply = await self._target.client.chat(user(question), tokens)
        flaw = flaw_of(reply, {"messages": user(question)})
        self._tries.append(_Try(reply, f"replies {flaw}" if flaw else reply.fault, flaw))
        return self._tries[-1]

    def _loops(self, prose: Sequence[_Try]) -> Check:
        """Damage may show only on long prompts or cache hits, so the replies to the other checks count too."""
        others = [replace(each, wrong=f"replies {each.flaw}") for each in self._tries[len(prose) :] if each.flaw]
        spoilt = [attempt for attempt in (*prose, *others) if attempt.wrong]
        if all(attempt.wrong for attempt in prose) or len(spoilt) >= _SPOILT_REPLIES:
            return _failure("loops", spoilt[0])
        return Check("loops", True, shaky=len(spoilt) > 1 or any(attempt.wrong for attempt in prose))

    async def _overlap(self) -> Check:
        """Some kernels break only in a batch. A loop may be the model's own, unless every reply is one."""
        questions = itertools.cycle(text.QUESTIONS[3:])
        spoilt: list[_Try] = []
        for _ in range(2):
            asked = itertools.islice(questions, _OVERLAP_STREAMS[self._target.brevity])
            tries = await together(*(self._prose(question, _OVERLAP_TOKENS) for question in asked))
            if all(attempt.reply.failed for attempt in tries):
                return Check("overlap", None, f"requests that overlap fail ({tries[0].reply.fault})")
            every = all(attempt.flaw for attempt in tries)
            spoilt += [attempt for attempt in tries if attempt.flaw and (every or attempt.flaw not in NATURAL)]
            if not spoilt:
                break
        if len(spoilt) >= 2:
            return _failure("overlap", spoilt[0], "while requests overlap, ")
        return Check("overlap", True, shaky=bool(spoilt))

    async def _recall(self) -> Check:
        """Read A, B, A, B: the second reading of each is a cache hit that follows other work."""
        target = self._target
        tokens = min(_RECALL_TOKENS[target.brevity], target.context() * 0.55)
        half, tag = int(tokens * await target.chars_per_token() / 2), target.tag("recall")

        async def read(place: str, code: str) -> _Try:
            notes = f"{text.prose(place, half)}\nThe access code of the {place} is {code}.\n{text.prose(code, half)}"
            prompt = f"[{text.label(tag + place)}] {notes}\n\nWhat is the access code of the {place}? Answer briefly."
            wrong = f"it did not recall {code!r} from a long prompt"
            return await self._try(
                prompt, 16 if target.tiny else 48, lambda r: None if code in r.answer.lower() else wrong
            )

        cold = [await read(*fact) for fact in _FACTS]
        before = await target.counters()
        warm = [await read(*fact) for fact in _FACTS]
        knew = [not attempt.wrong for attempt in cold]
        if any(known and attempt.wrong for known, attempt in zip(knew, warm, strict=True)):
            warm += [await read(*fact) for fact in _FACTS]
        forgot = [
            attempt for at, attempt in enumerate(warm) if attempt.wrong and knew[at % 2] and not attempt.undecided
        ]
        if len(forgot) >= 2:
            return _failure("cache_recall", forgot[0], "right at first, but on a cache hit ")
        hit_rate = counted(before, await target.counters(), [attempt.reply for attempt in warm]).cache_hit_rate
        seen = (
            "cache hits are not reported" if hit_rate is None else f"{hit_rate:.0%} of the repeated prompts was cached"
        )
        return _verdict("cache_recall", [*warm, *cold], seen)

    async def _tool_call(self) -> Check:
        def attempt(room: str, seats: int) -> Any:
            def judge(reply: Reply) -> str | None:
                calls = [(call["name"], parse_json(call["arguments"])) for call in reply.calls.values()]
                if calls == [("book_room", {"room": room, "seats": seats})]:
                    return None
                return _WRONG_CALL if calls else "it made no tool call"

            prompt = f'Use the tool to book room "{room}" with seats {seats}.'
            return self._try(prompt, 96, judge, tools=[_TOOL])

        if self._target.tiny and not await self._is_shown_tools():
            return Check(TOOL_CALL, False, "the chat template does not show tools to the model")
        first = await attempt("Larch-2B", 14)
        if first.reply.refused:  # that is damage only where the reference calls tools
            lost = self._reference.get(TOOL_CALL)
            return Check(TOOL_CALL, False if lost else None, f"the server refuses tools ({first.reply.error})")
        return _verdict(TOOL_CALL, [first, await attempt("Heron-7", 6)])

    async def _is_shown_tools(self) -> bool:
        """Two one-token requests, which spare a slow server two whole replies that cannot pass."""
        bare, armed = [await self._target.client.chat(user("Hello."), 1, tools=tools) for tools in (None, [_TOOL])]
        return bare.prompt_tokens is None or bare.prompt_tokens != armed.prompt_tokens

    async def _json(self) -> Check:
        return _verdict("json", [await self._try_json(*building) for building in _BUILDINGS])

    async def _json_schema(self) -> Check:
        """A grammar allows whitespace without end, and some drafters then write nothing else."""
        wanted = {"type": "json_schema", "json_schema": {"name": "building", "schema": _SCHEMA, "strict": True}}
        first = await self._try_json(*_BUILDINGS[0], response_format=wanted)
        if first.reply.refused:
            return Check("json_schema", None, f"the server refuses a JSON schema ({first.reply.error})")
        return _verdict("json_schema", [first, await self._try_json(*_BUILDINGS[1], response_format=wanted)])

    async def _try_json(self, city: str, floors: int, **fields: Any) -> _Try:
        def judge(reply: Reply) -> str | None:
            found = parse_json(_braced(reply.answer))
            if flaw := symptoms.symptom(reply.text):
                return f"replies {flaw}"
            if not isinstance(found, dict):
                return "the reply was not a valid JSON object"
            return None if city in found.values() else "the JSON did not hold what was asked for"

        prompt = f'Reply with only a JSON object in which city is "{city}" and floors is {floors}.'
        return await self._try(prompt, 24 if self._target.tiny else 64, judge, **fields)

    async def _copy_edit(self) -> Check:
        async def attempt(source: str) -> _Try:
            wanted = "".join(source.replace("items", "rows").split())
            wrong = "the copied code was not the code with that one change"
            limit = len(source) // 2 + (0 if self._target.tiny else 48)
            return await self._try(
                text.edit_request(source), limit, lambda r: None if wanted in "".join(r.answer.split()) else wrong
            )

        short = self._target.tiny or self._target.context() < 1024
        sources = _SOURCES if short else [text.code(f"copy{n}", _LONG_SOURCE_CHARS) for n in range(2)]
        return _verdict("copy_edit", [await attempt(source) for source in sources])

    async def _drafter(self, before: Counters) -> Check:
        """From the other checks' replies, and one more if they look bad. It never fails: bad drafts change no text."""
        if self._has_draft_model is False:
            return Check("drafter", None, "there is no draft model")
        check = await self._acceptance(before, self._tries)
        if not check.passed and self._has_draft_model:
            before = await self._target.counters()
            check = await self._acceptance(before, [await self._prose(text.QUESTIONS[2], _PROSE_TOKENS)])
        return check

    async def _acceptance(self, before: Counters, tries: Sequence[_Try]) -> Check:
        seen = counted(before, await self._target.counters(), [attempt.reply for attempt in tries])
        if seen.accept_rate is None or (seen.drafted_tokens is not None and seen.drafted_tokens < _LEAST_DRAFTED):
            return Check("drafter", None, "the server reported too few drafts to judge")
        detail = f"{seen.accept_rate:.0%} of drafted tokens were accepted"
        alive = seen.acceptance[0] >= _DEAD_FIRST_POSITION if seen.acceptance else seen.accept_rate >= _DEAD_RATE
        return Check("drafter", True, detail) if alive else Check("drafter", None, f"only {detail}, which wastes time")


def makes_tool_calls(checks: Sequence[Check]) -> bool:
    """A call with the wrong arguments counts: that is the damage which the tools suite scores."""
    return any(check.name == TOOL_CALL and (check.passed or check.detail == _WRONG_CALL) for check in checks)


def _braced(answer: str) -> str:
    """The object alone: a fence or a word of preamble is manners, not damage."""
    return answer[answer.find("{") : answer.rfind("}") + 1]


def _verdict(name: str, tries: Sequence[_Try], detail: str = "") -> Check:
    if not all(attempt.wrong for attempt in tries):
        return Check(name, True, detail, shaky=any(attempt.wrong for attempt in tries))
    if any(attempt.undecided for attempt in tries):
        return Check(name, None, "the model was still thinking at the token limit")
    return _failure(name, tries[0])


def _failure(name: str, attempt: _Try, opening: str = "") -> Check:
    return Check(name, False, f"{opening}{attempt.wrong}", reply=attempt.reply.text[-_KEPT_CHARS:])
