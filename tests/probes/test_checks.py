import json

import pytest

from autotune.errors import ServerFault
from autotune.probes import HttpProbes, symptoms, text
from autotune.records import ProbeOptions
from tests.support.scripted_server import serve

QUICK = ProbeOptions(quick=True, quality="fidelity")


def drafting(method):
    return ("m", "--speculative-config", json.dumps({"method": method, "num_speculative_tokens": 3}))


def checks(server, options=QUICK, **given):
    return {check.name: check for check in HttpProbes(server.url, options, **given).checks()}


def failed(found):
    return {name for name, check in found.items() if check.passed is False}


@pytest.mark.parametrize("context", [2048, 32768])
@pytest.mark.parametrize("quick", [True, False])
def test_a_sound_server_passes_every_check(quick, context):
    with serve(drafting("mtp"), context_tokens=context) as server:
        found = checks(server, ProbeOptions(quick=quick, quality="fidelity"), has_draft_model=True)
    assert list(found) == ["loops", "cache_recall", "tool_call", "json", "copy_edit", "drafter"]
    assert all(check.passed and not check.shaky for check in found.values())


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        ("cache_damage", "cache_recall"),
        ("tool_damage", "tool_call"),
        ("json_damage", "json"),
        ("copy_damage", "copy_edit"),
    ],
)
def test_each_damage_fails_its_own_check_and_the_reply_is_kept(damage, name):
    with serve(**{damage: True}) as server:
        found = checks(server)
    assert failed(found) == {name}
    assert found[name].reply


@pytest.mark.parametrize("script", [{"loops": True}, {"garbage": True}, {"fault": "empty"}, {"fault": "runaway"}])
def test_loops_garbage_and_empty_or_endless_replies_fail(script):
    with serve(**script) as server:
        assert "loops" in failed(checks(server))


def test_cache_damage_needs_real_hits_on_blocks_as_large_as_a_hybrid_model_has():
    with (
        serve(cache_damage=True, block_tokens=2100) as on,
        serve(("m", "--no-enable-prefix-caching"), cache_damage=True) as off,
    ):
        assert "on a cache hit" in checks(on)["cache_recall"].detail
        assert not failed(checks(off))


def test_damage_that_load_brings_on_is_seen_after_the_soak():
    with serve(loops_after_streams=2, decode_tps=400) as server:
        probes = HttpProbes(server.url, QUICK)
        assert probes.checks()[0].passed
        probes.soak(within_s=30)
        assert probes.checks()[0].passed is False
    assert server.peak_streams >= 2


@pytest.mark.parametrize("script", [{"die_after_requests": 6}, {"fault": "error", "fault_every": 3}])
def test_a_server_that_breaks_in_the_soak_is_a_fault(script):
    with serve(**script) as server, pytest.raises(ServerFault):
        HttpProbes(server.url, QUICK).soak(within_s=30)


def test_one_wrong_reply_is_shaky_and_not_a_failure():
    with serve(answers={"Lisbon": "Sorry."}) as server:
        found = checks(server)["json"]
    assert (found.passed, found.shaky) == (True, True)


@pytest.mark.parametrize("acceptance", [[], [0.018]])
def test_a_dead_draft_model_fails_but_useless_ngrams_do_not(acceptance):
    with serve(drafting("mtp"), acceptance=acceptance) as server:
        assert failed(checks(server, has_draft_model=True)) == {"drafter"}
    with serve(drafting("ngram"), acceptance=acceptance) as server:
        assert checks(server)["drafter"].passed is None


def test_a_dead_drafter_shows_in_sglangs_gauges():
    argv = ("m", "--enable-metrics", "--speculative-algorithm", "NEXTN")
    with serve(argv, engine="sglang", acceptance=[]) as server:
        assert failed(checks(server, has_draft_model=True)) == {"drafter"}


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "content"])
def test_a_model_that_will_not_stop_thinking_gets_room_to_answer(field):
    with serve(thinking_tokens=300, thinking_switch=False, thinking_field=field) as server:
        assert sum(bool(check.passed) for check in checks(server).values()) == 5


def test_a_slow_thinking_model_passes():
    with serve(thinking_tokens=900, decode_tps=15, context_tokens=2048) as server:
        assert sum(bool(check.passed) for check in checks(server).values()) == 5


def test_thinking_without_end_decides_nothing():
    with serve(thinking_tokens=5000, thinking_switch=False, context_tokens=1024) as server:
        found = checks(server)
    assert found["json"].passed is None and not failed(found)


def test_full_checks_ask_for_under_a_minute_of_tokens_at_50_a_second():
    with serve(thinking_tokens=900) as server:
        checks(server, ProbeOptions(quality="tools"))
    assert sum(request["max_tokens"] for request in server.requests) < 40 * 50


def test_a_server_that_only_gives_errors_is_a_fault():
    with serve(fault="http_500") as server, pytest.raises(ServerFault, match="only gave errors"):
        checks(server)


def test_a_quick_run_on_a_small_context_skips_what_the_reference_fails():
    with serve(json_damage=True, context_tokens=2048) as server:
        reference = checks(server)
        server.behaviour.copy_damage = True
        found = checks(server, reference_checks=list(reference.values()))
    assert (failed(reference), found["json"].passed, failed(found)) == ({"json"}, None, {"copy_edit"})


def test_a_kept_reply_is_scrubbed():
    with serve(answers={"JSON object": "hunter2-hunter2"}) as server:
        assert checks(server, scrub=lambda words: words.replace("hunter2", "*"))["json"].reply == "*-*"


@pytest.mark.parametrize("reply", ["!" * 20, "The tide turns. " + "It is what it is. " * 6, "the the " * 9 + "th"])
def test_loops_are_recognised(reply):
    assert symptoms.loops(reply)


@pytest.mark.parametrize(
    "reply", [text.prose("a", 900), text.code("a", 900), "1, 2, 3, 4, 5, 6, 7, 8, 9", "Café — 12 °C ☀", "Yes."]
)
def test_sound_text_shows_no_symptom(reply):
    assert not symptoms.loops(reply) and not symptoms.symptom(reply)
