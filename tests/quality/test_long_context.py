import math

import pytest

from autotune.errors import ServerFault
from autotune.records import Boot, ProbeOptions, Study, Workload
from autotune.space import Space
from autotune.trial.http_probes import HttpProbes
from autotune.trial.long_context import plan
from tests.support.scripted_server import serve

DEPTHS = (2000, 4000, 8000)


def climb(within_s=600, may_die=False, **script):
    with serve(**script) as server:
        probes = HttpProbes(server.url, ProbeOptions(quick=True))
        return probes.long_context(DEPTHS, within_s=within_s, may_die=may_die), server


def test_each_step_has_the_length_asked_for_and_the_cache_reads_each_part_once():
    found, server = climb()
    assert [(step.tokens, step.missed, step.broken) for step in found.steps] == [(n, 0, False) for n in DEPTHS]
    assert [turn.prompt_tokens for turn in found.turns] == pytest.approx([8000, 8000], rel=0.04)
    assert server.counts["queries"] - server.counts["hits"] < 1.2 * 8000
    assert "temperature" not in server.requests[-1]


@pytest.mark.parametrize("fault", [{"junk": "!!!!"}, {"fault": "http_500"}, {"context_tokens": 3000}])
def test_the_steps_end_at_the_first_that_is_broken(fault):
    found, _ = climb(on={"3000": fault})
    assert [step.broken for step in found.steps] == [False, True] and found.tokens == 2000 and len(found.turns) == 2


def test_lost_facts_are_counted():
    assert [step.missed for step in climb(on={"5000": {"forgets": True}})[0].steps] == [0, 0, 3]


def test_no_step_starts_that_would_end_too_late():
    found, _ = climb(within_s=1.0, prefill_tps=4000)
    assert found.tokens == 2000 and len(found.turns) == 2


def test_a_server_that_dies_is_a_fault_unless_it_may():
    deadly = {"5000": {"die_after_requests": 0}}
    found, _ = climb(may_die=True, on=deadly)
    assert found.tokens == 4000 and found.steps[-1].broken
    with pytest.raises(ServerFault):
        climb(on=deadly)


@pytest.mark.parametrize(
    ("context", "recorded", "quick", "budget_s", "depths", "seconds"),
    [
        (131_072, None, False, 7200, [15_680, 31_361, 62_722, 125_445], 108),
        (1_000_000, None, False, math.inf, [12_500, 25_000, 50_000, 100_000, 200_000], 240),
        (131_072, 48_000, False, 7200, [12_000, 24_000, 48_000], 432),
        (32_768, 48_000, True, 7200, [15_536, 31_073], 45),
        (4096, None, True, 600, [443, 887, 1774, 3548], 8),
    ],
)
def test_the_depth_follows_the_recording_the_context_and_the_budget(
    context, recorded, quick, budget_s, depths, seconds
):
    options = ProbeOptions((Workload("day", longest_prompt_tokens=recorded),), quick=quick)
    assert plan(Study("s", Space(()), {}, probes=options), Boot(1, context_tokens=context), budget_s) == (
        depths,
        seconds,
    )
