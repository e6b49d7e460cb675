import asyncio
import json

import pytest

from autotune.errors import ServerFault
from autotune.probes import HttpProbes, figures, text
from autotune.probes.reply import Reply, total_rate
from autotune.records import Conversation, ProbeOptions, Sample, Speed, Workload
from tests.support.scripted_server import serve

MTP = ("m", "--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3}))
CHAT = Workload("chat", concurrency=(1,))


def probes(server, *workloads, stall_s=30, **given):
    options = ProbeOptions(workloads or (Workload("mixed"),), quick=True, stall_timeout_s=stall_s)
    return HttpProbes(server.url, options, **given)


def speed(server, *workloads, **given):
    return probes(server, *workloads, **given).speed(within_s=60)[0]


def streamed(chunks, *, continuous=False, field="content", **usage):
    """A reply from (seconds, text, tokens) chunks, on a clock of our own."""
    reply, count = Reply(started=0.0), 0
    reply.take({"choices": [{"delta": {"role": "assistant", "content": ""}}]}, 0.01)
    for at, words, tokens in chunks:
        count += tokens
        running = {"usage": {"completion_tokens": count}} if continuous else {}
        reply.take({"choices": [{"delta": {field: words}}], **running}, at)
    reply.take({"choices": [], "usage": {"completion_tokens": count, **usage}}, 99.0)
    return reply


@pytest.mark.parametrize("field", ["content", "reasoning", "reasoning_content"])
@pytest.mark.parametrize("continuous", [False, True])
def test_tokens_are_counted_and_not_chunks(field, continuous):
    reply = streamed([(1 + n / 10, "word " * 5, 5) for n in range(8)], field=field, continuous=continuous)
    assert total_rate([reply]) == pytest.approx(50)


def test_a_first_burst_belongs_to_prefill_however_it_is_chunked():
    rest = [(1 + n / 20, "word ", 1) for n in range(1, 9)]
    assert total_rate([streamed([(1, "word " * 24, 24), *rest])]) == pytest.approx(20)
    assert total_rate([streamed([(1, "word ", 1)] * 24 + rest)]) == pytest.approx(20)


def test_one_token_a_chunk_is_exact_whatever_their_lengths():
    assert total_rate([streamed([(1, "Notwithstanding", 1), (2, ",", 1), (3, " a", 1)])]) == pytest.approx(1)


def test_thinking_that_was_never_streamed_is_not_timed():
    chunks = [(5 + n / 10, "word ", 1) for n in range(11)]
    reply = streamed(chunks, completion_tokens=211, completion_tokens_details={"reasoning_tokens": 200})
    assert total_rate([reply]) == pytest.approx(10)


def test_a_reply_of_a_few_tokens_is_too_short_to_time():
    reply = streamed([(1, "Yes", 1), (1.001, ".", 1)])
    reply.take({"choices": [{"finish_reason": "stop"}]}, 2)
    assert total_rate([reply]) is None


def test_total_speed_spans_all_streams():
    early, late = (streamed([(start + n, "word ", 1) for n in range(5)]) for start in (1, 5))
    assert total_rate([early, late]) == pytest.approx(1)


def test_mixed_covers_every_part_with_the_same_prompts_in_every_trial():
    with serve(["m"]) as one, serve(MTP) as other:
        first, second = speed(one), speed(other)
    assert {sample.part for sample in first.samples} == {"chat", "code", "agent", "long-context"}
    assert [s.prompt for s in first.samples][:5] == [s.prompt for s in second.samples][:5]
    assert one.requests[:7] == other.requests[:7]
    assert first.decode_tps and first.prefill_tps and first.ttft_ms and first.total_tps
    assert not any("ignore_eos" in request for request in one.requests)


def test_a_prefix_is_reused_only_by_later_turns_of_an_agent():
    with serve(("m", "--enable-prompt-tokens-details")) as server:
        each = probes(server)
        speeds = [*each.speed(within_s=60), *each.sweep(within_s=60), *each.speed(within_s=60)]
    for sample in (sample for found in speeds for sample in found.samples):
        assert bool(sample.cached_tokens) == sample.prompt.endswith(".1")
        assert not (sample.cached_tokens and sample.prefill_tps)


def test_a_cache_that_is_on_but_never_hits_shows_in_the_hit_rate():
    with serve() as sound, serve(cache_never_hits=True) as broken:
        assert speed(sound, Workload("agent")).cache_hit_rate > 0.4
        assert speed(broken, Workload("agent")).cache_hit_rate == 0


def test_acceptance_is_reported_by_position():
    with serve(MTP, acceptance=[0.9, 0.5, 0.2]) as server:
        assert speed(server, CHAT).acceptance == pytest.approx((0.9, 0.5, 0.2), abs=0.08)


def test_the_warm_up_is_not_a_sample():
    with serve() as server:
        found = speed(server, CHAT)
    assert {sample.completion_tokens for sample in found.samples} == {64}
    assert len(server.requests) > len(found.samples)


@pytest.mark.parametrize("fault", ["error", "http_500", "empty", "runaway", "cut"])
def test_a_bad_reply_is_never_speed(fault):
    with serve(fault=fault, fault_every=2) as server:
        found = speed(server, CHAT)
    assert {sample.completion_tokens for sample in found.samples} == {64}
    assert len(found.samples) < 3 and found.errors


@pytest.mark.parametrize("script", [{"fault": "empty"}, {"fault": "runaway"}, {"fault": "flood"}, {"usage": "none"}])
def test_what_cannot_be_counted_is_not_measured(script):
    with serve(**script) as server:
        found = speed(server, CHAT)
    assert (found.decode_tps, found.total_tps) == (None, None)
    assert found.errors


def test_a_reply_that_loops_is_left_out():
    with serve(answers={text.QUESTIONS[0]: "again and " * 40}, decode_tps=1000) as server:
        found = speed(server, Workload("chat", time_cap_s=60))
    assert [sample.prompt for sample in found.samples] == ["chat-1", "chat-2"]


def test_a_blend_that_lacks_a_part_gives_no_figure():
    with serve(answers={"Rename": "No"}) as server:
        found = speed(server)
    assert found.decode_tps is None
    assert "code" in found.errors[-1]


def test_a_cap_leaves_out_the_round_that_it_cuts():
    with serve(stall_on=text.QUESTIONS[1]) as server:
        (found,) = probes(server, Workload("mixed", time_cap_s=4)).speed(within_s=60)
    assert [sample.prompt for sample in found.samples] == [
        "chat-0",
        "code-0",
        "agent-0.0",
        "agent-0.1",
        "long-context-0",
    ]


def test_within_s_ends_a_probe_that_the_server_would_not():
    with serve(stall_after_requests=0) as server:
        (found,) = probes(server, stall_s=500).speed(within_s=0.3)
    assert found.decode_tps is None
    assert "time cap" in found.errors[0]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ({"fault": "error"}, "only gave errors"),
        ({"die_after_requests": 3}, "stopped answering"),
        ({"stall_after_requests": 0}, "stalled"),
        ({"stall_after_requests": 0, "keepalive": True}, "stalled"),
    ],
)
def test_a_lost_server_is_a_fault(script, words):
    with serve(**script) as server, pytest.raises(ServerFault, match=words):
        speed(server, CHAT, stall_s=0.4 if words == "stalled" else 30)


@pytest.mark.parametrize("listed", [True, False])
def test_prompts_fit_a_small_context_even_if_it_is_not_listed(listed):
    with serve(context_tokens=1024, lists_context=listed) as server:
        found = speed(server)
    assert len({sample.part for sample in found.samples}) == 4
    assert all(sample.prompt_tokens + sample.completion_tokens <= 1024 for sample in found.samples)


def test_full_prompts_stay_under_12k_tokens_and_four_streams():
    with serve(context_tokens=262_144) as server:
        each = HttpProbes(server.url, ProbeOptions((Workload("long-context", max_tokens=32),)))
        speeds = [*each.speed(within_s=60), *each.sweep(within_s=60)]
    assert 8000 < max(sample.prompt_tokens for found in speeds for sample in found.samples) < 12_000
    assert [found.concurrency for found in speeds] == [1, 4]


def test_a_plain_server_needs_no_optional_page_or_field():
    script = {"missing": ["/metrics", "/tokenize"], "rejects": ["chat_template_kwargs", "cache_salt"], "usage": "final"}
    with serve(**script) as server:
        found = speed(server, nonce="n")
    assert len({sample.part for sample in found.samples}) == 4
    assert found.cache_hit_rate is None


def test_speed_measures_what_the_objectives_need_and_sweep_the_rest():
    workloads = (Workload("chat", concurrency=(1, 2, 32)), Workload("code", concurrency=(1,), depth=(0, 900_000)))
    with serve() as server:
        each = probes(server, *workloads, objectives=("speed", "throughput"))
        needed, rest = each.speed(within_s=60), each.sweep(within_s=60)
    assert [(s.workload, s.concurrency) for s in needed] == [("chat", 1), ("chat", 32)]
    assert [(s.workload, s.concurrency, s.depth) for s in rest] == [
        ("chat", 2, 0),
        ("code", 1, 0),
        ("code", 1, 900_000),
    ]
    assert len(needed[1].samples) % 32 == 0
    assert "does not fit" in rest[-1].errors[0]


@pytest.mark.parametrize("missing", [[], ["/tokenize"]])
def test_arena_has_its_lengths_and_prints_as_llama_benchy_does(missing):
    with serve(missing=missing) as server:
        found = speed(server, Workload("arena", concurrency=(2,), depth=(4096,)))
    assert found.samples[0].prompt_tokens == pytest.approx(2048 + 4096, rel=0.04)
    head, _, prefill, decode = figures.arena_table([found], "m").splitlines()
    assert [cell.strip() for cell in head.split("|")[1:5]] == ["model", "test", "t/s (total)", "t/s (req)"]
    assert "pp2048 @ d4096 (c2)" in prefill and "tg128 @ d4096 (c2)" in decode


def test_own_prompts_go_as_written_and_one_too_long_is_left_out():
    prompts = tuple(Conversation(({"role": "user", "content": words},)) for words in ("One?", "x " * 9000, "Three?"))
    with serve(context_tokens=8192) as server:
        found = speed(server, Workload("mine", prompts=prompts, time_cap_s=60))
    assert [sample.prompt for sample in found.samples] == ["mine-0", "mine-2"]
    assert [{"role": "user", "content": "Three?"}] in [request["messages"] for request in server.requests]


def test_generated_text_seldom_repeats_itself():
    words = text.prose("any", 40_000).split()
    runs = [tuple(words[at : at + 6]) for at in range(len(words) - 6)]
    assert len(set(runs)) > 0.9 * len(runs)
    compile(text.code("any", 4000), "generated", "exec")


def test_percentiles_interpolate():
    found = Speed("chat", 1, 0, tuple(Sample(str(n), None, latency_ms=n) for n in range(101)))
    assert figures.latency_percentiles(found) == {50: 50, 90: 90, 99: 99}
    assert figures.ttft_percentiles(found) == {}


def test_probes_run_inside_an_event_loop_as_in_a_notebook():
    async def cell(server):
        return speed(server, CHAT)

    with serve() as server:
        assert asyncio.run(cell(server)).samples
