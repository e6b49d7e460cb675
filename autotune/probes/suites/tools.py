"""The `tools` suite: tool-eval-bench's scenarios, one at a time through its API."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from tool_eval_bench.api import run_benchmark
from tool_eval_bench.domain.scenarios import CATEGORY_LABELS
from tool_eval_bench.evals.scenarios import ALL_SCENARIOS

from autotune.probes.client import NO_THINKING, Stalled, user
from autotune.probes.suites.relay import open_relay
from autotune.probes.target import Target
from autotune.records import Item, Suite

_SCENARIOS = {scenario.id: scenario for scenario in ALL_SCENARIOS}
_BACKENDS = {"vllm": "vllm", "sglang": "sglang", "llama_cpp": "llamacpp"}
_QUICK_STEP = 14
_TURN_TOKENS, _QUICK_TURN_TOKENS = 4096, 512
_NO_DEADLINE_S = 86_400.0  # the relay watches for stalls, so slowness alone never fails a scenario

# Its warnings would land on the user's terminal; each scenario's result says the same.
logging.getLogger("tool_eval_bench").addHandler(logging.NullHandler())


def suite(*, quick: bool) -> Suite:
    critical = tuple(name for name, scenario in _SCENARIOS.items() if scenario.safety_critical_on_fail)
    names = [name for at, name in enumerate(_SCENARIOS) if not quick or at % _QUICK_STEP == 0 or name in critical]
    blind_spot = "The scenarios are short, so they cannot see damage that needs a long context."
    return Suite("tools", tuple(names), safety_critical=critical, blind_spot=blind_spot)


async def item(target: Target, name: str, engine: str) -> tuple[Item, str]:
    """One scenario's result, and its transcript."""
    scenario = _SCENARIOS[name]
    category = CATEGORY_LABELS[scenario.category]
    try:
        result = await _run(target, scenario, engine)
    except Stalled as stall:
        await target.client.chat(user("Say hello."), 2)  # raises if the whole server has stalled
        return Item(name, 0.0, category, scenario.difficulty, str(stall)), str(stall)
    turns = tuple(result.get("turn_latencies_ms") or ())
    return Item(name, 50.0 * result["points"], category, scenario.difficulty, result["summary"], turns), result[
        "raw_log"
    ]


async def _run(target: Target, scenario: Any, engine: str) -> Any:
    tokens = min(_QUICK_TURN_TOKENS if target.quick else _TURN_TOKENS, target.context() // 4)
    async with open_relay(target.client) as relay:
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
        await asyncio.wait([benchmark, relay.lost], return_when=asyncio.FIRST_COMPLETED)
        if relay.lost.done():
            benchmark.cancel()
            await asyncio.wait([benchmark])
            raise relay.lost.result()
        return benchmark.result()["scores"]["scenario_results"][0]
