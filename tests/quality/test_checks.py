import functools
import json
from dataclasses import replace

import pytest

from autotune.cells import SOAK, Cell
from autotune.errors import ServerFault
from autotune.quality.checks import has_vision
from autotune.records import ModelFacts, ProbeOptions, Study, Workload
from autotune.space import Space
from autotune.trial.http_probes import HttpProbes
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
    assert list(found) == [
        "loops",
        "cache_recall",
        "tool_call",
        "json",
        "json_schema",
        "copy_edit",
        "overlap",
        "drafter",
    ]
    assert all(check.passed and not check.shaky for check in found.values())


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        ("cache_damage", "cache_recall"),
        ("tool_damage", "tool_call"),
        ("json_damage", "json"),
        ("schema_whitespace", "json_schema"),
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


@pytest.mark.parametrize("junk", ["stray", "!!!!"])
def test_damage_that_needs_overlapping_requests_fails_only_that_check(junk):
    with serve(overlap_damage=junk, decode_tps=600) as server:
        server.behaviour.tps_by_kind = {"prose": 0.5}
        found = checks(server)
    assert failed(found) == {"overlap"}
    assert found["overlap"].detail.startswith("while requests overlap, replies")


def test_damage_that_load_brings_on_is_seen_after_the_soak():
    with serve(loops_after_streams=5) as server:
        probes = HttpProbes(server.url, QUICK)
        assert probes.checks()[0].passed
        server.behaviour.decode_tps = 200
        probes.converse(Cell(SOAK, 8), range(8), within_s=60)
        server.behaviour.decode_tps = 2000
        assert probes.checks()[0].passed is False


def test_refusing_tools_or_schemas_is_no_failure_unless_the_reference_serves_them():
    with serve() as able, serve(rejects=["tools", "response_format"]) as unable:
        alone, compared = checks(unable), checks(unable, reference_checks=list(checks(able).values()))
    assert not failed(alone) and "refuses tools" in alone["tool_call"].detail
    assert failed(compared) == {"tool_call", "json_schema"}


def test_one_wrong_reply_is_shaky_and_not_a_failure():
    with serve(answers={"Lisbon": "Sorry."}) as server:
        found = checks(server)["json"]
    assert (found.passed, found.shaky) == (True, True)


@pytest.mark.parametrize(
    ("argv", "engine", "acceptance"),
    [
        (drafting("mtp"), "vllm", []),
        (drafting("mtp"), "vllm", [0.018]),
        (("m", "--enable-metrics", "--speculative-algorithm", "NEXTN"), "sglang", []),
    ],
)
def test_a_drafter_that_is_never_accepted_only_wastes_time(argv, engine, acceptance):
    with serve(argv, engine=engine, acceptance=acceptance) as server:
        found = checks(server, has_draft_model=True)
    assert not failed(found)
    assert "wastes time" in found["drafter"].detail


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "content"])
def test_a_model_that_will_not_stop_thinking_gets_room_to_answer(field):
    with serve(thinking_tokens=300, thinking_switch=False, thinking_field=field) as server:
        assert sum(bool(check.passed) for check in checks(server).values()) == 10


def test_thinking_without_end_decides_nothing():
    with serve(thinking_tokens=5000, thinking_switch=False, context_tokens=1024) as server:
        found = checks(server)
    assert found["json"].passed is None and not failed(found)


def test_full_checks_ask_for_under_a_minute_of_tokens_at_50_a_second_and_one_batch_of_thinking():
    with serve(thinking_tokens=900) as server:
        checks(server, ProbeOptions(quality="tools"))
    limits = [request["max_tokens"] for request in server.requests]
    assert sum(limits[:-6]) < 50 * 50 and limits[-6:] == [1024] * 6 and server.peak_streams >= 6


def test_a_server_that_only_gives_errors_is_a_fault():
    with serve(fault="http_500") as server, pytest.raises(ServerFault, match="only gave errors"):
        checks(server)


def test_a_quick_run_on_a_small_context_skips_what_the_reference_fails():
    with serve(json_damage=True, context_tokens=2048) as server:
        reference = checks(server)
        server.behaviour.copy_damage = True
        found = checks(server, reference_checks=list(reference.values()))
    assert (failed(reference), found["json"].passed, failed(found)) == ({"json"}, None, {"copy_edit"})


def test_a_kept_reply_has_no_secret_and_no_terminal_code():
    with serve(answers={"JSON object": "hunter2-\x1b[31mhunter2\x1b]0;title\x07"}) as server:
        assert checks(server, scrub=lambda words: words.replace("hunter2", "*"))["json"].reply == "*-*"


THINKER = {"thinking_tokens": 40, "vision": True, "context_tokens": 5000}


@functools.cache
def sound_checks():
    with serve(**THINKER) as server:
        return checks(server, has_vision=True)


def test_a_sound_model_that_thinks_and_sees_passes_those_checks_too():
    found = sound_checks()
    assert list(found)[-4:] == ["thinking", "thinking_schema", "thinking_tool_call", "image"]
    assert all(check.passed and not check.shaky for name, check in found.items() if name != "drafter")


@pytest.mark.parametrize(
    ("script", "names"),
    [
        ({"on": {"thinking": {"doubled_brace": True}}}, {"thinking_schema"}),
        ({"on": {"thinking+schema": {"fault": "http_400"}}}, {"thinking_schema"}),
        ({"on": {"thinking": {"tool_damage": True}}}, {"thinking_tool_call"}),
        ({"on": {"schema": {"fault": "http_400"}}}, {"json_schema", "thinking_schema"}),
        ({"on": {"image": {"fault": "http_500"}}}, {"image"}),
        ({"on": {"image": {"junk": "!!!!"}}}, {"image"}),
        ({"vision": False}, {"image"}),
    ],
)
def test_damage_that_needs_thinking_a_schema_or_an_image_fails_its_check(script, names):
    with serve(**{**THINKER, **script}) as server:
        assert failed(checks(server, has_vision=True, reference_checks=list(sound_checks().values()))) == names


@pytest.mark.parametrize(("field", "every"), [("reasoning", 3), ("content", 5)])
def test_replies_that_end_after_their_thinking_fail(field, every):
    with serve(thinking_tokens=100, thinking_field=field, fault="no_answer", fault_every=every) as server:
        assert "with no answer" in checks(server)["thinking"].detail


def test_an_image_is_sent_only_where_the_model_or_the_recording_calls_for_one():
    recorded = replace(QUICK, workloads=(Workload("day", has_images=True),))
    with serve(vision=True) as server:
        assert "image" not in checks(server) and checks(server, recorded)["image"].passed
    with serve() as blind:
        assert checks(blind, has_vision=True)["image"].passed is None


@pytest.mark.parametrize(
    ("config", "sees"),
    [
        ({"vision_config": {}}, True),
        ({"thinker_config": {"vision_config": {}}}, True),
        ({"mm_vision_tower": "clip"}, True),
        ({"image_token_id": 9}, True),
        ({"vision_config": None, "revision": "main"}, False),
        (None, False),
    ],
)
def test_config_json_says_whether_a_model_reads_images(config, sees):
    assert has_vision(Study("s", Space(()), {}, facts=ModelFacts(config))) is sees
