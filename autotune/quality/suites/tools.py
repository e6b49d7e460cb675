"""The `tools` suite: tool-eval-bench's scenarios, each run by one call of its API."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace
from typing import Any

from tool_eval_bench.api import run_benchmark
from tool_eval_bench.domain.scenarios import CATEGORY_LABELS
from tool_eval_bench.evals.scenarios import ALL_SCENARIOS

from autotune.client.endpoint import Endpoint
from autotune.client.http import NO_THINKING, Stalled, TooLong, is_too_long, user
from autotune.quality.suites.protocol import Subject, reworded
from autotune.quality.suites.relay import Relay, open_relay
from autotune.records import Item, Suite

_SCENARIOS = {scenario.id: scenario for scenario in ALL_SCENARIOS}
_BACKENDS = {"vllm": "vllm", "sglang": "sglang", "llama_cpp": "llamacpp"}
_SCORE_PER_POINT = 50.0  # a scenario earns 0, 1 or 2
_QUICK_STEP = 14  # five of the 69, from different categories
_TURN_TOKENS, _QUICK_TURN_TOKENS = 4096, 512
_NO_DEADLINE_S = 86_400.0  # the relay watches for stalls, so slowness alone never fails a scenario

# Its warnings would land on the user's terminal; each scenario's result says the same.
logging.getLogger("tool_eval_bench").addHandler(logging.NullHandler())


async def suite(subject: Subject) -> Suite:
    quick = subject.options.quick
    critical = tuple(name for name, scenario in _SCENARIOS.items() if scenario.safety_critical_on_fail)
    names = [name for at, name in enumerate(_SCENARIOS) if not quick or at % _QUICK_STEP == 0 or name in critical]
    blind_spot = "The tool-calling scenarios are short, so they cannot see damage that needs a long context."
    return Suite("tools", tuple(names), safety_critical=critical, blind_spot=blind_spot)


async def item(subject: Subject, name: str, variant: int) -> tuple[Item, str]:
    target, scenario = subject.target, _SCENARIOS[name]
    scenario = replace(scenario, user_message=reworded(scenario.user_message, variant))
    unscored = Item(name, None, CATEGORY_LABELS[scenario.category], scenario.difficulty)
    try:
        async with open_relay(target.client) as relay:
            result = await _run(target, relay, scenario, subject.engine)
    except Stalled as stall:
        await target.client.chat(user("Say hello."), 2)  # raises if the whole server has stalled
        return replace(unscored, score=0.0, detail=str(stall)), str(stall)
    if not subject.alone and any(map(is_too_long, relay.replies)):
        raise TooLong(f"Scenario {name} did not fit in the context beside the others.")
    first = next(iter(relay.replies), None)
    if first and first.refused:  # a later refusal is of what the model itself wrote, and counts
        why = "the scenario does not fit in the context" if is_too_long(first) else "the server refuses tools"
        return replace(unscored, detail=f"not scored: {why} ({first.error})"), result["raw_log"]
    turn_ms = tuple(result.get("turn_latencies_ms") or ())
    scored = replace(unscored, score=_SCORE_PER_POINT * result["points"], detail=result["summary"], turn_ms=turn_ms)
    return scored, result["raw_log"]


async def _run(target: Endpoint, relay: Relay, scenario: Any, engine: str) -> Any:
    tokens = min(_QUICK_TURN_TOKENS if target.quick else _TURN_TOKENS, target.context() // 4)
    benchmark = asyncio.ensure_future(
        run_benchmark(
            model=target.client.model or "default",
            base_url=relay.url,
            api_key=relay.key,
            backend=_BACKENDS.get(engine, "unknown"),
            wire_format="openai",
            scenarios=[scenario],
            timeout_seconds=_NO_DEADLINE_S,
            extra_params={"max_tokens": tokens, **(NO_THINKING if target.quick else {})},
            persist=False,
            probe_engine=False,
        )
    )
    try:
        await asyncio.wait([benchmark, relay.lost], return_when=asyncio.FIRST_COMPLETED)
    finally:
        benchmark.cancel()
        await asyncio.wait([benchmark])
    if relay.lost.done():
        raise relay.lost.result()
    return benchmark.result()["scores"]["scenario_results"][0]
