"""What real SGLang wrote, read by the product and held against the scripted server."""

import json
import re
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from autotune.client.endpoint import Endpoint, counted
from autotune.client.http import Client, run, user
from autotune.client.reply import Reply
from autotune.diagnosis import Evidence, diagnose
from autotune.engines import Counters, engine_for, read_counters
from autotune.launchers import failures
from autotune.quality.logprobs import whole_text
from autotune.records import Usage
from tests.support.commands import DENSE, SGLANG, launch
from tests.support.scripted_server import serve

CAPTURES = Path(__file__).parents[1] / "fixtures/sglang"
ENGINE = engine_for("sglang")
NGRAM = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 4"
KILLED = "the engine's process was killed, with no error of its own"


def captured(name):
    return (CAPTURES / name).read_text()


def events(stream):
    return [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", stream)]


def reply_of(stream):
    reply = Reply(started=0)
    for at, event in enumerate(events(stream)):
        reply.take(event, at)
    return reply


def counters():
    return [read_counters(captured(f"metrics-{when}.txt")) for when in ("before", "after")]


@pytest.mark.parametrize("has_pages", [True, False])
def test_a_boot_is_read_from_its_pages_or_from_its_log_alone(has_pages):
    pages = {"/server_info": captured("server-info.json")} if has_pages else {}
    boot = ENGINE.read_boot(launch(f"{SGLANG} {NGRAM}"), seconds=1, log=captured("boot-ngram.log"), pages=pages)
    assert (boot.context_tokens, boot.kv_capacity_tokens, boot.seats, boot.no_effect) == (2048, 8192, 48, {})
    assert (boot.resolved["speculative_method"], boot.resolved["num_speculative_tokens"]) == ("ngram", 3)
    assert boot.phases_s["weights"] > 0


@pytest.mark.parametrize(
    ("name", "cause", "knobs"),
    [
        ("compile", "Failed to build JIT module", ()),
        ("killed-booting", KILLED, ()),
        ("killed-serving", KILLED, ()),
        ("long-context", "User-specified context_length", ("--context-length",)),
        ("no-kv-cache", "Loaded weights leave no GPU memory", ()),
        ("no-mtp", "object has no attribute 'weight'", ("speculative_method", "model", "image")),
        ("removed-flag", "--disable-cuda-graph was removed in SGLang 1.0", ("--disable-cuda-graph",)),
        ("renamed-flag", "ambiguous option: --cuda-graph-max-bs", ("--cuda-graph-max-bs",)),
        ("unknown-method", "Unknown speculative algorithm", ("speculative_method", "model", "image")),
        ("warm-up", "'NoneType' object has no attribute 'shape'", None),
    ],
)
def test_each_crash_is_given_its_own_cause(name, cause, knobs):
    found = failures.diagnose(captured(f"crash-{name}.log"))
    assert cause in found.cause
    assert (found.known and found.known.knobs_for(launch(f"{SGLANG} {NGRAM}"), found.cause)) == knobs


def test_no_line_of_a_healthy_boot_is_taken_for_a_cause():
    before_the_weights = captured("boot-ngram.log").partition("Load weight end")[0]
    assert "Ignore import error" in before_the_weights
    assert failures.diagnose(before_the_weights).cause is None


def test_the_counters_and_the_reply_agree_on_its_steps():
    reply = reply_of(captured("stream-ngram.sse"))
    assert reply.steps == reply.token_chunks == 6
    assert reply.completion_tokens - counted(*counters(), []).accepted_tokens == 6


def test_a_reply_gives_acceptance_by_position():
    seen = counted(Counters(), Counters(), [reply_of(captured("stream-ngram.sse"))])
    assert (seen.drafted_tokens, seen.accepted_tokens, seen.acceptance) == (15, 12, (0.8, 0.8, 0.8))


def test_a_gauge_that_is_not_yet_set_is_no_figure_and_a_counter_that_is_not_yet_listed_is_zero():
    seen = counted(*counters(), [])
    assert (seen.accept_rate, seen.cache_hits, seen.cache_hit_rate, seen.preemptions) == (None, 0, 0, 0)


def test_graph_flags_of_earlier_versions_are_renamed_or_known_to_be_refused():
    engine = ENGINE.knowing(Usage(dict.fromkeys(captured("flags.txt").split(), ())))
    old = launch(f"{SGLANG} --tp 1 --cuda-graph-max-bs 4 --cuda-graph-bs 1 2 --disable-cuda-graph")
    new = engine.apply(old, {}, DENSE)
    assert " ".join(new.argv[5:]).startswith("--tp 1 --cuda-graph-max-bs-decode 4 --cuda-graph-bs-decode 1 2 ")
    assert list(engine.refusals(new)) == ["it has no flag --disable-cuda-graph"]


def test_the_doctor_sees_on_the_servers_page_that_graphs_are_off():
    on_a_cpu = Evidence(ENGINE, pages={"/server_info": captured("server-info.json")})
    on_a_gpu = replace(on_a_cpu, pages={"/server_info": captured("server-info.json").replace('"cpu"', '"cuda"')})
    assert [finding.set for finding in diagnose(on_a_gpu)] == [{"--disable-decode-cuda-graph": False}]
    assert not diagnose(on_a_cpu)


def test_input_logprobs_are_read():
    class Answering:
        async def complete(self, *_, **__):
            return json.loads(captured("logprobs.json"))

    tops = run(whole_text(Answering(), "hello there you", "input_logprobs"))
    assert [max(top, key=top.get) for top in tops] == ["28", "314"]


def test_the_scripted_server_says_nothing_that_the_real_one_does_not():
    def series(page):
        return set(re.findall(r"(?m)^sglang:\w+", page))

    with serve(["m", "--enable-metrics", *NGRAM.split()], engine="sglang") as server:
        target = Endpoint(
            Client(server.url, api_key=None, model=None, stall_timeout_s=30), quick=True, context_tokens=None
        )
        run(target.connect())
        reply = run(
            target.client.stream({"messages": user("Tell a story."), "max_tokens": 40, "return_token_ids": True})
        )
        page = httpx.get(f"{server.url}/metrics").text
    assert reply.steps == reply.token_chunks < 40
    assert reply.drafting.keys() <= reply_of(captured("stream-ngram.sse")).drafting.keys()
    assert "sglang:spec_verify_calls_total" in series(page) <= series(captured("metrics-after.txt"))
