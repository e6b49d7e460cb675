"""The checks with thinking on. Drafters and grammars often go wrong only where the thinking ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from autotune.client.endpoint import Endpoint
from autotune.client.http import together, user
from autotune.quality import tasks
from autotune.quality.attempts import Attempt, failure, result
from autotune.quality.tasks import Task
from autotune.records import Check
from autotune.speed.judging import NO_ANSWER, has_thinking

NAME = "thinking"
_THINKING_ON = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
_MOST_TOKENS = 1024  # all replies are written at the same time, so this is about 30 s on a Spark
_OPENING_TOKENS = 8  # enough to see whether a reply opens with thinking
_QUESTIONS = [Task(user(f"What is {n} plus {n + 5}? Answer briefly."), lambda _: None) for n in range(2, 10)]
_FIRST_QUESTIONS = 2


async def checks(target: Endpoint, reference: Mapping[str, Check], *, calls_tools: bool) -> list[Check]:
    """Run the checks, or none if neither this server nor the reference thinks when it is asked to."""
    if NAME in reference and reference[NAME].passed is None:
        return [Check(NAME, None, "not run, since the reference does not finish its thinking in time")]
    opening = await target.client.chat(_QUESTIONS[0].messages, _OPENING_TOKENS, **_THINKING_ON)
    if not has_thinking(opening) and NAME not in reference:
        return []
    calls = tasks.TOOL_CALLS if calls_tools else ()
    attempts = await _attempts(target, [*tasks.JSON_SCHEMAS, *calls, *_QUESTIONS[:_FIRST_QUESTIONS]])
    schemas, tool_calls = attempts[:2], attempts[2 : 2 + len(calls)]
    found = [await _answers(target, [attempt for attempt in attempts if not attempt.reply.refused] or attempts)]
    if schemas[0].reply.refused:
        found.append(Check("thinking_schema", None, f"the server refuses it ({schemas[0].wrong})", intact=False))
    else:
        found.append(result("thinking_schema", schemas))
    return [*found, result("thinking_tool_call", tool_calls)] if calls else found


async def _answers(target: Endpoint, attempts: list[Attempt]) -> Check:
    """Check that thinking is followed by an answer. One bad reply may be chance, so it calls for more questions."""
    if len(_bad(attempts)) == 1:
        attempts = attempts + await _attempts(target, _QUESTIONS[_FIRST_QUESTIONS:])
    if len(bad := _bad(attempts)) > 1:
        return failure(NAME, bad[0], "with thinking on, ")
    if all(attempt.reply.cut_while_thinking for attempt in attempts):
        return Check(NAME, None, "the model was still thinking at the token limit")
    return Check(NAME, True)


def _bad(attempts: Sequence[Attempt]) -> list[Attempt]:
    found = []
    for attempt in attempts:
        if wrong := f"replies {NO_ANSWER}" if attempt.flaw == NO_ANSWER else attempt.damage:
            found.append(replace(attempt, wrong=wrong))
    return found


async def _attempts(target: Endpoint, asked: Sequence[Task]) -> list[Attempt]:
    limit = min(_MOST_TOKENS, target.context() // 8)  # the streams may share one context

    async def attempt(task: Task) -> Attempt:
        reply = await target.client.stream(
            {"messages": task.messages, "max_tokens": limit, **_THINKING_ON, **task.fields}
        )
        found = Attempt.of(reply, task.messages, task.judge)
        # Sound models loop in greedy thinking, and then never reach the answer.
        return replace(found, flaw=None) if reply.cut_while_thinking and not found.damage else found

    return await together(*map(attempt, asked))
