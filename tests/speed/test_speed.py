import asyncio
import json
import math
import time
from dataclasses import replace

import pytest

from autotune.cells import SOAK, Cell, describe_errors, joined
from autotune.cli.probe import api_key_of_the_environment
from autotune.client import suspension, text
from autotune.client.reply import Reply, busy_rate, total_rate
from autotune.clock import Clock
from autotune.errors import ServerFault
from autotune.records import Conversation, ProbeOptions, Sample, Speed, Workload
from autotune.speed import batches, figures
from autotune.traffic.protocols.base import SAMPLING
from autotune.trial.http_probes import HttpProbes
from autotune.trial.sweep import sweep
from tests.support.llama import running_llama
from tests.support.scripted_server import serve
from tests.support.scripted_server.generation import Generation

MTP = ("m", "--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3}))
CHAT, AGENT, MIXED = Workload("chat"), Workload("agent"), Workload("mixed")


def probes(server, stall_s=30, temperature=None, **given):
    options = ProbeOptions(quick=True, stall_timeout_s=stall_s, temperature=temperature)
    return HttpProbes(server.url, options, **given)


def batch(each, workload=MIXED, numbers=(0,), depth=0, within_s=120):
    return each.converse(Cell(workload, len(numbers), depth), numbers, within_s=within_s)


def speed(server, workload=MIXED, conversations=1, **given):
    each = probes(server, **given)
    return joined([batch(each, workload, [number]) for number in range(conversations)])


def own(*prompts):
    return Workload("mine", prompts=tuple(Conversation(({"role": "user", "content": words},)) for words in prompts))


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


def test_the_total_of_several_turns_leaves_out_the_time_in_which_nothing_is_decoded():
    turns = [streamed([(start + n, "word ", 1) for n in range(5)]) for start in (1, 3, 50)]
    assert busy_rate(turns) == pytest.approx(12 / 10)


def test_a_conversation_has_every_part_and_the_same_text_in_every_trial():
    with serve(["m"]) as one, serve(MTP) as other:
        first, later = probes(one), probes(other)
        batch(later, numbers=[3])
        found, _ = batch(first, numbers=[7]), batch(later, numbers=[7])
    turns = len(found.samples)
    assert {sample.part for sample in found.samples} >= {"chat", "code", "agent", "long-context"}
    assert {sample.conversation for sample in found.samples} == {7}
    assert one.requests[-turns:] == other.requests[-turns:]
    assert found.decode_tps and found.prefill_tps and found.ttft_ms and found.total_tps and found.latency_ms
    assert (found.replies, found.flaws, found.errors) == (turns, (), ())


@pytest.mark.parametrize("flags", [["--enable-prompt-tokens-details"], []])
def test_only_later_turns_hit_the_cache_even_when_a_conversation_is_sent_again(flags):
    with serve(("m", *flags)) as server:
        each = probes(server)
        speeds = [batch(each, AGENT, numbers) for numbers in ([0], [0], [0, 1], [1, 1])]
    for sample in (sample for found in speeds for sample in found.samples):
        warm = not sample.prompt.endswith(".0")
        assert sample.cached_tokens > 0.9 * sample.prompt_tokens if warm else sample.cached_tokens == 0
        assert bool(sample.prefill_tps) != warm


def test_an_uncached_batch_has_the_same_turns_and_no_hits():
    with serve() as server:
        each = probes(server)
        usual, uncached = (each.converse(Cell(AGENT, 1), [0], within_s=120, uncached=flag) for flag in (False, True))
    assert [sample.prompt for sample in uncached.samples] == [sample.prompt for sample in usual.samples]
    assert usual.cache_hit_rate > 0.4 and uncached.cache_hit_rate == 0


def test_a_cache_that_is_on_but_never_hits_shows_in_the_hit_rate():
    with serve() as sound, serve(cache_never_hits=True) as broken:
        assert speed(sound, AGENT).cache_hit_rate > 0.4
        assert speed(broken, AGENT).cache_hit_rate == 0


def test_acceptance_is_reported_by_position():
    with serve(MTP, acceptance=[0.9, 0.5, 0.2]) as server:
        assert speed(server, CHAT, conversations=3).acceptance == pytest.approx((0.9, 0.5, 0.2), abs=0.08)


@pytest.mark.parametrize("streams", [1, 3])
def test_each_turn_gets_its_own_steps(streams):
    with serve(MTP, step_ms=1, acceptance=[0.05] * 3, acceptance_by_kind={"copy": 1e6, "prose": 0}) as server:
        found = batch(probes(server), numbers=range(streams))
    for sample in found.samples:
        drafted = sample.part == "code"
        assert sample.steps == (1 + -(-(sample.completion_tokens - 1) // 4) if drafted else sample.completion_tokens)


@pytest.mark.parametrize(("speculates", "steps"), [(False, 64), (True, None), (None, None)])
def test_without_counters_steps_are_known_only_if_nothing_is_drafted(speculates, steps):
    with serve(missing=["/metrics"]) as server:
        (sample,) = speed(server, CHAT, speculates=speculates).samples
    assert (sample.steps, sample.cached_tokens) == (steps, None)


def test_there_is_one_warm_up_for_each_concurrency_and_it_is_no_sample():
    with serve() as server:
        each = probes(server)
        speeds = [batch(each, CHAT, numbers) for numbers in ([0], [1], [2, 3], [4, 5])]
    assert {sample.completion_tokens for found in speeds for sample in found.samples} == {64}
    assert sum(request["max_tokens"] == 24 for request in server.requests) == 1 + 2


@pytest.mark.parametrize(("temperature", "sent"), [(None, {}), (0.6, {"temperature": 0.6}), (0, {"temperature": 0})])
def test_the_warm_up_and_the_timed_requests_leave_sampling_to_the_server(temperature, sent):
    with serve() as server:
        speed(server, CHAT, temperature=temperature)
    assert [{key: request[key] for key in SAMPLING if key in request} for request in server.requests[-2:]] == [sent] * 2


@pytest.mark.parametrize(("temperature", "natural"), [(None, True), (0, False)])
def test_stray_characters_may_be_chance_only_in_a_sampled_reply(temperature, natural):
    with serve(garbage=True) as server:
        (flaw,) = speed(server, CHAT, temperature=temperature).flaws
    assert (flaw.kind, flaw.natural) == ("hold stray characters", natural)


def test_no_cell_of_a_sweep_repeats_the_conversations_of_another():
    options = ProbeOptions((Workload("chat", (1, 2)), Workload("new-code", (1,))), quick=True)
    with serve() as server:
        speeds = sweep(HttpProbes(server.url, options), options, say=lambda _: None)
    numbers = [sample.conversation for found in speeds for sample in found.samples]
    assert len(speeds) == 3 and len(numbers) == len(set(numbers))


@pytest.mark.parametrize("depth", [0, 700])
def test_a_prompt_has_the_length_that_was_asked_for(depth):
    with serve() as server:
        each = probes(server)
        for name in ("arena", "spark-arena", "mixed"):
            found = batch(each, Workload(name, prompt_tokens=384, max_tokens=8), [1, 2], depth=depth)
            assert {one.prompt_tokens for one in found.samples if one.prompt[-2:] not in (".1", ".2")} == {384 + depth}
    assert all(one.cached_tokens > 300 + depth for one in found.samples if one.prompt.endswith(".2"))


def test_steps_come_from_the_reply_where_it_tells_them_and_held_back_chunks_count():
    reply = streamed([(1, "a", 1), (2, "", 3), (3, "b", 4)], continuous=True)
    assert (reply.steps, reply.token_chunks) == (None, 3)
    for accepted, steps in ((4, 4), (7, 3)):  # two chunks were merged; drafts were accepted past the limit
        reply.take({"choices": [], "metrics": {"speculative_decoding": {"num_accepted_draft_tokens": accepted}}}, 99)
        assert reply.steps == steps


def test_a_request_of_the_owners_that_always_fails_is_named_and_blames_no_server(monkeypatch):
    usual = Generation._refusal
    monkeypatch.setattr(Generation, "_refusal", lambda self: (500, "No") if "Two" in self.prompt else usual(self))
    workload = own("One?", "Two?", "Three?")
    with serve() as server:
        found = speed(server, workload, conversations=3)
        server.behaviour.fault = "http_500"
        with pytest.raises(ServerFault, match="only gave errors"):
            speed(server, workload)
    assert [sample.prompt for sample in found.samples] == ["mine-0", "mine-2"]
    assert describe_errors(found) == ["HTTP 500 (2 of 4 requests: prompt 2)"]


@pytest.mark.parametrize("fault", ["error", "http_500", "empty", "runaway", "cut"])
def test_a_bad_reply_is_never_speed(fault):
    with serve(fault=fault, fault_every=2, decode_tps=400) as server:
        found = batch(probes(server), CHAT, range(4))
    assert [sample.completion_tokens for sample in found.samples if sample.decode_tps] == [64, 64]
    assert "(2 of 4 requests)" in describe_errors(found)[0]
    failed = [ending for ending in found.endings if ending.result == "failed"]
    statuses = {"error": [200, 200], "http_500": [500, 500], "cut": [200, 200]}
    assert [ending.status for ending in failed] == statuses.get(fault, [])
    assert (found.replies, len(found.flaws)) == ((4, 2) if fault in ("empty", "runaway") else (2, 0))


@pytest.mark.parametrize("script", [{"fault": "empty"}, {"fault": "runaway"}, {"fault": "flood"}, {"usage": "none"}])
def test_what_cannot_be_counted_is_not_measured(script):
    with serve(**script) as server:
        found = speed(server, CHAT)
    assert (found.decode_tps, found.total_tps) == (None, None)
    assert found.errors


def test_a_reply_that_loops_has_no_decode_speed_unless_no_other_came():
    with serve(answers={"Again": "again and " * 40}) as server:
        each, workload = probes(server), own("Again, please.", "Something new.", "Again!")
        found = joined([batch(each, workload, [number]) for number in range(3)])
    assert [bool(sample.decode_tps) for sample in found.samples] == [True, True, False]
    assert all(sample.ttft_ms for sample in found.samples)
    assert [(flaw.kind, flaw.natural) for flaw in found.flaws] == [("end in a loop", True)] * 2


@pytest.mark.parametrize("junk", ["stray", "!!!!", "whitespace", "special"])
def test_one_reply_in_eight_that_overlap_breaks_is_found(junk):
    with serve(overlap_damage=junk, overlap_damage_every=8, overlap_damage_from_tokens=1000) as server:
        each = probes(server)
        assert not batch(each, SOAK, [0]).flaws
        server.behaviour.prefill_tps, server.behaviour.cache_never_hits = 8000, True
        found = batch(each, SOAK, range(12))
    (flaw,) = found.flaws
    assert found.replies == 12 and flaw.reply and not flaw.natural


@pytest.mark.parametrize("script", [{"die_after_requests": 6}, {"fault": "error", "fault_every": 3}])
def test_a_server_that_breaks_in_the_soak_is_a_fault(script):
    with serve(**script) as server, pytest.raises(ServerFault):
        batch(probes(server), SOAK, range(8))


def test_a_blend_that_lacks_a_part_gives_no_figure():
    with serve(answers={"Rename": "No"}) as server:
        found = speed(server)
    assert found.decode_tps is None
    assert "code" in found.errors[-1].text


def test_a_batch_that_is_cut_has_no_samples_but_its_finished_replies_are_judged():
    with serve(stall_on="Wait", answers={"Shout": "!" * 40}) as server:
        each, workload = probes(server, stall_s=500), own("Hello.", "Hello!", "Shout.", "Wait.")
        batch(each, workload, [0, 1])
        found = batch(each, workload, [2, 3], within_s=1.5)
    assert (found.samples, found.replies, [flaw.kind for flaw in found.flaws]) == ((), 1, ["turn to !!!!"])
    assert found.cut and "time cap" in describe_errors(found)[-1]


def test_a_server_too_slow_for_whole_replies_gets_shorter_ones(monkeypatch):
    monkeypatch.setattr(batches, "_AIM_S", 0.1)
    with serve(decode_tps=200) as server:
        (sample,) = batch(probes(server), CHAT).samples
    assert sample.completion_tokens == 16 and sample.decode_tps


def test_a_kernel_that_compiles_during_the_warm_up_shortens_no_reply(monkeypatch):
    monkeypatch.setattr(batches, "_DECODE_SHARE", 0.02)  # so that replies are shortened under 27 tokens a second
    with serve(compiles_s=1.5) as server:
        (sample,) = batch(probes(server), CHAT).samples
    assert sample.completion_tokens == 64


def test_a_batch_during_which_autotune_stood_still_is_measured_again(monkeypatch):
    with serve(stall_on="Wait") as server:

        def wall_clock():
            """An hour passes at once while the server holds the request."""
            if server.counts["stalls"]:
                server.behaviour.stall_on = None
            return time.monotonic() + 3600 * bool(server.counts["stalls"])

        monkeypatch.setattr(suspension, "process_clock", lambda: Clock(wall_clock))
        (sample,) = batch(probes(server), own("Wait.")).samples
    assert sum("Wait" in str(request) for request in server.requests) == 2
    assert sample.decode_tps


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ({"fault": "error"}, "only gave errors"),
        ({"die_after_requests": 2}, "stopped answering"),
        ({"stall_after_requests": 0}, "stalled"),
        ({"stall_after_requests": 0, "keepalive": True}, "stalled"),
    ],
)
def test_a_lost_server_is_a_fault(script, words):
    with serve(**script) as server, pytest.raises(ServerFault, match=words):
        speed(server, CHAT, stall_s=0.4 if words == "stalled" else 30)


@pytest.mark.parametrize("listed", [True, False])
def test_prompts_fit_a_small_context_even_if_it_is_not_listed(listed):
    with serve(context_tokens=1024, lists_context=listed, decode_tps=150) as server:
        found = speed(server)
    assert found.decode_tps and not found.errors
    assert all(sample.prompt_tokens + sample.completion_tokens <= 1024 for sample in found.samples)


def test_full_prompts_stay_under_12k_tokens():
    with serve(context_tokens=262_144) as server:
        (sample,) = batch(HttpProbes(server.url, ProbeOptions()), Workload("long-context", max_tokens=32)).samples
    assert 8000 < sample.prompt_tokens < 12_000


def test_a_plain_server_needs_no_optional_page_or_field():
    script = {"missing": ["/metrics", "/tokenize"], "rejects": ["chat_template_kwargs", "cache_salt"], "usage": "final"}
    with serve(**script) as server:
        found = speed(server, nonce="n")
    assert found.decode_tps and not found.errors
    assert found.cache_hit_rate is None


@pytest.mark.parametrize("missing", [[], ["/tokenize"]])
def test_arena_has_its_lengths_and_prints_as_llama_benchy_does(missing):
    with serve(missing=missing) as server:
        found = batch(probes(server), Workload("arena"), [0, 1], depth=4096)
    assert found.samples[0].prompt_tokens == pytest.approx(2048 + 4096, rel=0.04)
    head, _, prefill, decode = figures.arena_table([found], "m").splitlines()
    assert [cell.strip() for cell in head.split("|")[1:5]] == ["model", "test", "t/s (total)", "t/s (req)"]
    assert "pp2048 @ d4096 (c2)" in prefill and "tg128 @ d4096 (c2)" in decode


def test_own_prompts_go_as_written_and_one_too_long_is_counted():
    with serve(context_tokens=8192) as server:
        found = speed(server, own("One?", "x " * 9000, "Three?"), conversations=3)
    assert [sample.conversation for sample in found.samples] == [0, 2]
    assert [{"role": "user", "content": "Three?"}] in [request["messages"] for request in server.requests]
    assert [(error.kind, error.count) for error in found.errors] == [("too_long", 1)]
    endings = [(one.prompt, one.result, one.finish, one.answered) for one in found.endings]
    assert endings[:2] == [("mine-0", "served", "length", True), ("mine-1", "too_long", None, False)]


def test_no_word_of_own_prompts_or_their_replies_is_kept():
    with serve(answers={"tangerine": "tangerine " * 40}) as server:
        each, workload = probes(server), own("Say tangerine.", "Anything.")
        flawed = batch(each, workload, [0])
        server.behaviour.rejects = ["messages"]  # the refusal quotes a part of the request
        refused = batch(each, workload, [1])
    assert flawed.flaws and "tangerine" not in repr(flawed)
    assert describe_errors(refused) == ["HTTP 400 (1 of 1 requests: prompt 2)"]


def test_on_real_llama_cpp_a_turn_has_its_steps_and_its_cache_hits():
    drafting = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "8")
    counting = replace(own("Repeat this line: 1 2 3 4 5 6 7 8 9"), max_tokens=16)
    with running_llama("-np", "1", *drafting) as url:
        each = HttpProbes(url, ProbeOptions(quick=True), speculates=True)
        drafted = batch(each, counting, within_s=math.inf)
        cold, *warm = batch(each, Workload("agent", prompt_tokens=64, max_tokens=4), within_s=math.inf).samples
    (turn,) = drafted.samples
    assert turn.steps == turn.completion_tokens - (drafted.accepted_tokens or 0)
    assert cold.cached_tokens < 16 and all(sample.cached_tokens > 50 for sample in warm)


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


def test_a_key_that_openai_issued_is_sent_to_another_server_only_on_purpose(monkeypatch):
    monkeypatch.delenv("AUTOTUNE_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "the-servers")
    for key, sent in (("sk-proj-abc", "the-servers"), ("sk-local", "sk-local")):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        assert api_key_of_the_environment() == sent
