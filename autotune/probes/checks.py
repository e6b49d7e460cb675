"""Quick tests for damage that a healthy-looking server hides.

Each is put twice, in two forms, and fails only if both do. One pass in two is `shaky`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.engines import Counters
from autotune.errors import ServerFault
from autotune.probes import symptoms, text
from autotune.probes.client import parse_json, together, user
from autotune.probes.questions import ask
from autotune.probes.reply import Reply
from autotune.probes.target import Target, counted
from autotune.records import Check

TOOL_CALL = "tool_call"
_WRONG_CALL = "the tool call was not the one asked for"
_KEPT_CHARS = 2000
# Hybrid models cache in blocks of up to about 4,200 tokens, and speculation drops the last one that matches.
_RECALL_TOKENS = (10_000, 9000, 96)
_FACTS = (("north gate", "maple"), ("boat shed", "violet"))
_LEAST_DRAFTED = 16
_DEAD_RATE, _DEAD_FIRST_POSITION = 0.04, 0.1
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
    reply: Reply
    wrong: str | None

    @property
    def undecided(self) -> bool:
        return bool(self.wrong) and self.reply.cut_while_thinking and not symptoms.loops(self.reply.text)


class Checker:
    def __init__(self, target: Target, *, has_draft_model: bool | None, reference: Sequence[Check]) -> None:
        self._blind = {check.name for check in reference if check.passed is False}
        self._target, self._has_draft_model = target, has_draft_model
        self._replies: list[Reply] = []

    async def run(self) -> list[Check]:
        before = await self._target.counters()
        prose = await self._prose()
        recall = await self._recall()
        others = {TOOL_CALL: self._tool_call, "json": self._json, "copy_edit": self._copy_edit}
        if self._target.thinks:  # side by side, since each reply is long
            rest = await together(*(self._unless_blind(*named) for named in others.items()))
        else:
            rest = [await self._unless_blind(*named) for named in others.items()]
        if all(reply.failed for reply in self._replies):
            raise ServerFault(f"The server only gave errors: {self._replies[0].fault}")
        return [self._loops(prose), recall, *rest, await self._drafter(before)]

    async def _unless_blind(self, name: str, check: Callable[[], Awaitable[Check]]) -> Check:
        """On a CPU, a check that can count against nobody is not worth its time."""
        if self._target.tiny and name in self._blind:
            return Check(name, None, "not run, since the reference fails it")
        return await check()

    async def _try(self, prompt: str, max_tokens: int, judge: Judge, **fields: Any) -> _Try:
        reply = await ask(self._target, user(prompt), max_tokens, **fields)
        self._replies.append(reply)
        return _Try(reply, reply.fault or judge(reply))

    async def _prose(self) -> list[_Try]:
        """Thinking is prose too, so these need no room for an answer."""
        tokens = min((160, 64, 20)[self._target.quick + self._target.tiny], self._target.context() // 2)
        replies = [await self._target.client.chat(user(question), tokens) for question in text.QUESTIONS[:2]]
        self._replies += replies
        return [_Try(reply, reply.fault or _symptom(reply)) for reply in replies]

    def _loops(self, prose: Sequence[_Try]) -> Check:
        """Damage may show only on long prompts or cache hits, so the replies to the other checks count too."""
        others = [_Try(reply, None if reply.failed else reply.fault or _symptom(reply)) for reply in self._replies[2:]]
        spoilt = [attempt for attempt in (*prose, *others) if attempt.wrong]
        if all(attempt.wrong for attempt in prose) or len(spoilt) >= 3:
            return _failure("loops", spoilt[0])
        return Check("loops", True, shaky=len(spoilt) > 1 or any(attempt.wrong for attempt in prose))

    async def _recall(self) -> Check:
        """Read A, B, A, B: the second reading of each is a cache hit that follows other work."""
        target = self._target
        tokens = min(_RECALL_TOKENS[target.quick + target.tiny], target.context() * 0.55)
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
        return _verdict(TOOL_CALL, [await attempt("Larch-2B", 14), await attempt("Heron-7", 6)])

    async def _is_shown_tools(self) -> bool:
        """Two one-token requests, which spare a slow server two whole replies that cannot pass."""
        bare, armed = [await self._target.client.chat(user("Hello."), 1, tools=tools) for tools in (None, [_TOOL])]
        return bare.prompt_tokens is None or bare.prompt_tokens != armed.prompt_tokens

    async def _json(self) -> Check:
        async def attempt(city: str, floors: int) -> _Try:
            def judge(reply: Reply) -> str | None:
                found = parse_json(_braced(reply.answer))
                if not isinstance(found, dict):
                    return "the reply was not a valid JSON object"
                return None if city in found.values() else "the JSON did not hold what was asked for"

            prompt = f'Reply with only a JSON object in which city is "{city}" and floors is {floors}.'
            return await self._try(prompt, 24 if self._target.tiny else 64, judge)

        return _verdict("json", [await attempt("Lisbon", 12), await attempt("Oslo", 7)])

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
        """Judged on the traffic of the other checks, and on one more reply if that looks bad."""
        if self._has_draft_model is False:
            return Check("drafter", None, "there is no draft model")
        check = await self._acceptance(before)
        if check.passed is False or (check.passed is None and self._has_draft_model):
            before = await self._target.counters()
            self._replies = [await self._target.client.chat(user(text.QUESTIONS[2]), 32 if self._target.tiny else 96)]
            check = await self._acceptance(before)
        return check

    async def _acceptance(self, before: Counters) -> Check:
        seen = counted(before, await self._target.counters(), self._replies)
        generated = sum(reply.completion_tokens or 0 for reply in self._replies)
        if seen.accept_rate is None or (seen.drafted_tokens is not None and seen.drafted_tokens < _LEAST_DRAFTED):
            return Check("drafter", None, "the server reported too few drafts to judge")
        detail = f"{seen.accept_rate:.0%} of drafted tokens were accepted"
        if seen.acceptance[0] >= _DEAD_FIRST_POSITION if seen.acceptance else seen.accept_rate >= _DEAD_RATE:
            return Check("drafter", True, detail)
        # Where the method is unknown: a draft model drafts at every step, and n-grams only on a match.
        if self._has_draft_model is None and (seen.drafts or 0) < 0.7 * generated:
            return Check("drafter", None, f"{detail}, which is harmless if they come from n-grams")
        return Check("drafter", False, f"only {detail}")


def makes_tool_calls(checks: Sequence[Check]) -> bool:
    """A call with the wrong arguments counts: that is the damage which the tools suite scores."""
    return any(check.name == TOOL_CALL and (check.passed or check.detail == _WRONG_CALL) for check in checks)


def _symptom(reply: Reply) -> str | None:
    kind = symptoms.symptom(reply.text)
    return kind and f"replies {kind}"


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
