"""Quick tests for damage that a healthy-looking server hides.

Each is put twice, in two forms, and fails only if both do. One pass in two is `shaky`.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from autotune.client import text
from autotune.client.endpoint import Endpoint, counted
from autotune.client.http import together, user
from autotune.engines import Counters
from autotune.errors import ServerFault
from autotune.quality import tasks, thinking
from autotune.quality.attempts import Attempt, failure, result
from autotune.quality.questions import ask
from autotune.quality.tasks import Task
from autotune.records import Check, Study
from autotune.speed.judging import NATURAL, flaw_of

TOOL_CALL = "tool_call"
# Sizes in threes are in full, quick, and quick on a small context.
_PROSE_TOKENS = (160, 64, 20)
_OVERLAP_STREAMS, _OVERLAP_TOKENS = (4, 4, 2), (96, 32, 10)
_BROKEN_REPLIES = 3  # of all the checks' dozen; fewer may be a small model's own loops
# Hybrid models cache in blocks of up to about 4,200 tokens, and speculation drops the last one that matches.
_RECALL_TOKENS = (10_000, 9000, 96)
_FACTS = (("north gate", "maple"), ("boat shed", "violet"))
_LEAST_DRAFTED = 16
_DEAD_RATE, _DEAD_FIRST_POSITION = 0.04, 0.1  # a drafter that fits its model gets over half at the first position
_SOURCES = (
    "def mean(items):\n    return sum(items) / len(items)",
    "def last(items):\n    return items[len(items) - 1]",
)
_LONG_SOURCE_CHARS = 260
_VISION_KEY = re.compile(r'"(?:\w*_)?(?:vision|visual|image|img)(?:_\w*)?": (?!null)')  # of config.json, at any depth


class Checker:
    """One run of every check."""

    def __init__(
        self, target: Endpoint, *, has_draft_model: bool | None, reference: Sequence[Check], sends_images: bool
    ) -> None:
        self._reference = {check.name: check for check in reference}
        self._target, self._has_draft_model, self._sends_images = target, has_draft_model, sends_images
        self._attempts: list[Attempt] = []

    async def run(self) -> list[Check]:
        before = await self._target.counters()
        prose = [await self._prose(question, _PROSE_TOKENS) for question in text.QUESTIONS[:2]]
        found = [await self._recall(), *await self._short_tasks()]
        if all(attempt.reply.failed for attempt in self._attempts):
            raise ServerFault(f"The server only gave errors: {self._attempts[0].reply.fault}")
        found = [self._loops(prose), *found, await self._overlap(), await self._drafter(before)]
        found += await thinking.checks(self._target, self._reference, calls_tools=makes_tool_calls(found))
        if self._sends_images or await self._says_it_reads_images():
            found.append(await self._both("image", tasks.IMAGES, 16, "images"))
        return [self._against_reference(check) for check in found]

    def _against_reference(self, check: Check) -> Check:
        """Fail a check whose requests are refused or broken here, if the reference serves them intact."""
        known = self._reference.get(check.name)
        return replace(check, passed=False) if check.intact is False and known and known.intact else check

    async def _short_tasks(self) -> list[Check]:
        json_tokens = 24 if self._target.tiny else 64
        checks: dict[str, Callable[[], Awaitable[Check]]] = {
            TOOL_CALL: self._tool_call,
            "json": lambda: self._both("json", tasks.JSON_OBJECTS, json_tokens, "the request"),
            "json_schema": lambda: self._both("json_schema", tasks.JSON_SCHEMAS, json_tokens, "a JSON schema"),
            "copy_edit": self._copy_edit,
        }
        if self._target.thinks:  # side by side, since each reply is long
            return await together(*(self._unless_blind(*named) for named in checks.items()))
        return [await self._unless_blind(*named) for named in checks.items()]

    async def _unless_blind(self, name: str, check: Callable[[], Awaitable[Check]]) -> Check:
        """On a CPU, skip a check that the reference fails."""
        if self._target.tiny and name in self._reference and self._reference[name].passed is False:
            return Check(name, None, "not run, since the reference fails it")
        return await check()

    async def _attempt(self, task: Task, max_tokens: int) -> Attempt:
        reply = await ask(self._target, task.messages, max_tokens, **task.fields)
        self._attempts.append(Attempt.of(reply, task.messages, task.judge))
        return self._attempts[-1]

    async def _both(self, name: str, forms: Sequence[Task], max_tokens: int, feature: str) -> Check:
        """Set a task in both its forms, unless the server refuses the first for lack of `feature`."""
        first = await self._attempt(forms[0], max_tokens)
        if first.reply.refused:
            return Check(name, None, f"the server refuses {feature} ({first.reply.error})", intact=False)
        return result(name, [first, await self._attempt(forms[1], max_tokens)])

    async def _prose(self, question: str, sizes: Sequence[int]) -> Attempt:
        """Ask for prose. Thinking is prose too, so this needs no room for an answer."""
        tokens = min(sizes[self._target.brevity], self._target.context() // 4)
        reply = await self._target.client.chat(user(question), tokens)
        flaw = flaw_of(reply, {"messages": user(question)})
        self._attempts.append(Attempt(reply, f"replies {flaw}" if flaw else reply.fault, flaw))
        return self._attempts[-1]

    def _loops(self, prose: Sequence[Attempt]) -> Check:
        """Look for broken replies. The other checks' count too, since damage may need a long prompt or a cache hit."""
        others = [replace(each, wrong=f"replies {each.flaw}") for each in self._attempts[len(prose) :] if each.flaw]
        broken = [attempt for attempt in (*prose, *others) if attempt.wrong]
        if all(attempt.wrong for attempt in prose) or len(broken) >= _BROKEN_REPLIES:
            return failure("loops", broken[0])
        return Check("loops", True, shaky=len(broken) > 1 or any(attempt.wrong for attempt in prose))

    async def _overlap(self) -> Check:
        """Look for replies that break in a batch. A loop may be the model's own, unless every reply is one."""
        questions = itertools.cycle(text.QUESTIONS[3:])
        broken: list[Attempt] = []
        for _ in range(2):
            asked = itertools.islice(questions, _OVERLAP_STREAMS[self._target.brevity])
            attempts = await together(*(self._prose(question, _OVERLAP_TOKENS) for question in asked))
            if all(attempt.reply.failed for attempt in attempts):
                return Check("overlap", None, f"requests that overlap fail ({attempts[0].reply.fault})", intact=False)
            every = all(attempt.flaw for attempt in attempts)
            broken += [attempt for attempt in attempts if attempt.flaw and (every or attempt.flaw not in NATURAL)]
            if not broken:
                break
        if len(broken) >= 2:
            return failure("overlap", broken[0], "while requests overlap, ")
        return Check("overlap", True, shaky=bool(broken), intact=None if broken else True)

    async def _recall(self) -> Check:
        """Read A, B, A, B: the second reading of each is a cache hit that follows other work."""
        target = self._target
        tokens = min(_RECALL_TOKENS[target.brevity], target.context() * 0.55)
        half, tag = int(tokens * await target.chars_per_token() / 2), target.tag("recall")

        async def read(place: str, code: str) -> Attempt:
            notes = f"{text.prose(place, half)}{tasks.fact(place, code)}{text.prose(code, half)}"
            task = tasks.recall(f"[{text.label(tag + place)}] {notes}", place, code)
            return await self._attempt(task, 16 if target.tiny else 48)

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
            return failure("cache_recall", forgot[0], "right at first, but on a cache hit ")
        hit_rate = counted(before, await target.counters(), [attempt.reply for attempt in warm]).cache_hit_rate
        seen = (
            "cache hits are not reported" if hit_rate is None else f"{hit_rate:.0%} of the repeated prompts was cached"
        )
        return result("cache_recall", [*warm, *cold], seen)

    async def _tool_call(self) -> Check:
        if self._target.tiny and not await self._is_shown_tools():
            return Check(TOOL_CALL, False, "the chat template does not show tools to the model")
        return await self._both(TOOL_CALL, tasks.TOOL_CALLS, 96, "tools")

    async def _is_shown_tools(self) -> bool:
        """Compare two one-token requests, which spare a slow server two whole replies that cannot pass."""
        client = self._target.client
        bare, armed = [await client.chat(user("Hello."), 1, tools=tools) for tools in (None, [tasks.TOOL])]
        return bare.prompt_tokens is None or bare.prompt_tokens != armed.prompt_tokens

    async def _says_it_reads_images(self) -> bool:
        """Ask llama.cpp, whose models have no config.json."""
        match await self._target.client.page("/props"):
            case {"modalities": {"vision": True}}:
                return True
        return "image" in self._reference

    async def _copy_edit(self) -> Check:
        tiny = self._target.tiny
        short = tiny or self._target.context() < 1024
        sources = _SOURCES if short else [text.code(f"copy{n}", _LONG_SOURCE_CHARS) for n in range(2)]
        spare = 0 if tiny else 48
        return result("copy_edit", [await self._attempt(tasks.copy_edit(s), len(s) // 2 + spare) for s in sources])

    async def _drafter(self, before: Counters) -> Check:
        """Judge drafts by the other checks' replies, and one more if they look bad. Bad drafts change no text."""
        if self._has_draft_model is False:
            return Check("drafter", None, "there is no draft model")
        check = await self._acceptance(before, self._attempts)
        if not check.passed and self._has_draft_model:
            before = await self._target.counters()
            check = await self._acceptance(before, [await self._prose(text.QUESTIONS[2], _PROSE_TOKENS)])
        return check

    async def _acceptance(self, before: Counters, attempts: Sequence[Attempt]) -> Check:
        seen = counted(before, await self._target.counters(), [attempt.reply for attempt in attempts])
        if seen.accept_rate is None or (seen.drafted_tokens is not None and seen.drafted_tokens < _LEAST_DRAFTED):
            return Check("drafter", None, "the server reported too few drafts to judge")
        detail = f"{seen.accept_rate:.0%} of drafted tokens were accepted"
        alive = seen.acceptance[0] >= _DEAD_FIRST_POSITION if seen.acceptance else seen.accept_rate >= _DEAD_RATE
        return Check("drafter", True, detail) if alive else Check("drafter", None, f"only {detail}, which wastes time")


def makes_tool_calls(checks: Sequence[Check]) -> bool:
    """Whether the model calls tools. Wrong arguments count, since the tools suite scores that damage."""
    return any(check.name == TOOL_CALL and (check.passed or check.detail == tasks.WRONG_CALL) for check in checks)


def has_vision(study: Study) -> bool:
    """Whether the model's config.json describes an image encoder."""
    return bool(_VISION_KEY.search(json.dumps(study.facts.config)))
