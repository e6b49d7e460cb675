"""Studies on a scripted server, on which the settings with a fault are the fastest."""

import functools
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from autotune.analysis.assessment import assess
from autotune.analysis.conclusions import conclude
from autotune.client import text
from autotune.records import Boot, Goal, HostReadings, ProbeOptions, Study, Trial, Workload
from autotune.space import Knob, Space
from autotune.traffic.prompt_files import read_prompts
from autotune.trial.examine import examine
from autotune.trial.http_probes import HttpProbes
from tests.support.scripted_server import serve

BASELINE, FAST = {"kv_cache_dtype": "auto"}, {"kv_cache_dtype": "fp8_e4m3"}
SOUND = {"context_tokens": 49_152, "kv_tokens": 1_000_000, "reply_tokens": 40, "thinking_tokens": 12, "vision": True}

# ---- Whole studies, as an owner runs them


def whole_study(owner, fast, **script):
    """Return the verdict's JSON, and all that `study show` says."""
    model = owner.write("model/config.json", json.dumps({"vision_config": {}})).parent
    owner.write("model/model.safetensors", "")
    owner.write("serve.sh", f"vllm serve {model} --max-model-len auto\n")
    owner.write("space.yaml", "kv_cache_dtype: [auto, fp8_e4m3]\n")
    owner.script(**{**SOUND, "decode_tps": 600, **script}, rules=[{"when": FAST, "speedup": 4, **fast}])
    owner.read("study", "start", "serve.sh", "--space", "space.yaml", "--quick", "--quality=none", "--workload=chat")
    said = " ".join(owner.read("study", "show").stdout.split())
    return json.loads(owner.read("study", "show", "--json").stdout)["verdict"], said


def test_harmless_faster_settings_win_and_the_verdict_says_what_they_give_up(owner):
    harmless = {"kv_tokens": 370_000, "forces": {"prefix_caching": False}, "preempts_every": 5}
    verdict, said = whole_study(owner, harmless, context_tokens=131_072)
    assert (verdict["kind"], verdict["settings"]) == ("better", FAST)
    assert "KV pool 1,000,000 -> 370,000 tokens" in said
    assert verdict["side_effects"]["prefix_caching"] == {"before": True, "after": False}
    assert "prefix_caching true -> false (the server did this by itself)" in said
    assert verdict["long_context"]["tokens"] == 125_445 and "longest context tested was 125,445 tokens" in said
    assert verdict["before"]["preemptions"] == 0 < verdict["after"]["preemptions"] and "pre-empted" in said
    checks = {check.name: check.passed for check in owner.study().trials[1].checks}
    assert checks["thinking"] and checks["thinking_schema"] and checks["image"]


def test_settings_that_turn_to_exclamation_marks_at_long_context_are_to_be_avoided(owner):
    verdict, said = whole_study(owner, {"on": {"30000": {"junk": "!!!!"}}})
    assert verdict["kind"] == "keep" and "Avoid: kv_cache_dtype=fp8_e4m3 (breaks at a context of 46,801 tokens" in said


# ---- A baseline and a fresh boot of the faster settings, with real probes and no search


def with_boot(study, settings, purpose, argv=("m",), **script):
    with serve(argv, **{**SOUND, **script}) as server:
        context, checks = server.behaviour.context_tokens, study.reference.checks if study.trials else ()
        known = {"has_vision": True, "speculates": len(argv) > 1, "context_tokens": context}
        probes = HttpProbes(server.url, study.probes, reference_checks=checks, **known)
        boot = Boot(1.0, context_tokens=context, kv_capacity_tokens=server.behaviour.kv_tokens)
        trial = Trial(len(study.trials), settings, purpose, started_at=time.time(), boot=boot)
        served = SimpleNamespace(probes=probes, boot=lambda: boot, readings=HostReadings)
        trial = examine(study, trial, served, time, lambda _: None)
    return replace(study, trials=(*study.trials, replace(trial, ended_at=time.time())))


def baseline_on(workload, **script):
    space = Space((Knob("kv_cache_dtype", ("auto", "fp8_e4m3")),))
    goal, probes = (
        Goal(budget_s=200, objectives=("latency", "quality")),
        ProbeOptions((workload,), quality="none", quick=True),
    )
    return with_boot(Study("s", space, BASELINE, goal, probes=probes, state="finished"), BASELINE, "baseline", **script)


@functools.cache
def on_chat():
    return baseline_on(Workload("chat", concurrency=(1,)))


def day(folder, lengths, streams=1):
    """Return a recording with one request for each of these prompt lengths. None names a temperature."""
    prompts = (f"Request {number}: {text.prose(str(number), 4 * length)}" for number, length in enumerate(lengths))
    lines = (json.dumps({"model": "m", "messages": [{"role": "user", "content": prompt}]}) for prompt in prompts)
    (folder / "day.jsonl").write_text("\n".join(lines))
    return replace(read_prompts(folder / "day.jsonl", "day", most_streams=8), concurrency=(streams,))


def opening(workload, place):
    return workload.prompts[place].turns[0].messages[0]["content"].partition(":")[0]


def objection(baseline, **fault):
    """Return why the faster settings are not recommended."""
    study = with_boot(baseline, FAST, "confirmation", decode_tps=8000, **fault)
    found, trial = conclude(study), study.trials[1]
    assert (found.verdict.kind, found.verdict.settings) == ("keep", BASELINE)
    if trial.outcome == "damaged":
        return " ".join((trial.cause, *trial.failure.lines))
    return next(candidate.shortfall for candidate in found.candidates if candidate.settings == FAST)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"on": {"30000": {"forgets": True}}}, "loses facts in a context of 46,801 tokens"),
        ({"on": {"30000": {"decode_tps": 50}}}, "times as long as your recipe for a turn at a context of 46,801"),
        ({"context_tokens": 27_000}, "serves a context of 27,000 tokens, where your recipe serves 49,152"),
        ({"on": {"thinking": {"doubled_brace": True}}}, "thinking_schema: the reply was not a valid JSON object"),
        ({"fault": "no_answer", "fault_every": 3}, "with no answer"),
        ({"on": {"image": {"fault": "http_500"}}}, "image: HTTP 500"),
    ],
)
def test_faster_settings_with_a_fault_are_not_recommended(fault, words):
    assert words in objection(on_chat(), **fault)


def test_refusing_the_days_long_prompts_is_damage_and_a_pool_that_no_longer_holds_them_is_a_shortfall(tmp_path):
    baseline = baseline_on(day(tmp_path, [300, 20_000, 300] * 2, streams=2))
    assert "refuses requests that your recipe serves" in objection(baseline, on={"16000": {"fault": "http_400"}})
    assert "KV pool of 37,000 tokens, which cannot hold 2 prompts" in objection(baseline, kv_tokens=37_000)


def test_drafts_that_are_accepted_only_at_temperature_0_do_not_win(tmp_path):
    argv = ("m", "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}')
    drafts = {"step_ms": 0.8, "draft_cost": 0.6, "acceptance": [1, 1, 1], "sampled_acceptance": []}
    study = with_boot(baseline_on(day(tmp_path, [300] * 4), **drafts), FAST, "search", argv, **drafts)
    assert study.trials[1].speeds[0].accepted_tokens == 0 and conclude(study).verdict.kind == "keep"


@pytest.mark.parametrize("place", [0, 20], ids=["first in the search", "first in confirmation"])
def test_a_request_that_fails_under_any_settings_is_named_and_no_trial_is_blamed(tmp_path, place):
    workload = day(tmp_path, [200] * 40)
    failing = {"on": {f"~{opening(workload, place)}:": {"fault": "http_500"}}}
    study = with_boot(baseline_on(workload, **failing), FAST, "confirmation", decode_tps=8000, **failing)
    found = conclude(study)
    assert [trial.outcome for trial in study.trials] == ["measured"] * 2
    assert not found.avoid and not any(candidate.shortfall for candidate in found.candidates)
    assert f"line {int(opening(workload, place).split()[1]) + 1}" in " ".join(found.warnings)


def test_a_finalist_that_fails_a_new_request_waits_for_the_baseline_to_serve_it(tmp_path):
    workload = day(tmp_path, [200] * 40)
    failing = {f"~{opening(workload, 20)}:": {"fault": "http_500"}}
    study = with_boot(baseline_on(workload), FAST, "confirmation", decode_tps=8000, on=failing)
    assessment = assess(study)
    assert assessment.awaits_baseline(assessment.evidence.sound[1]) and conclude(study).verdict.kind != "better"
    found = conclude(with_boot(study, BASELINE, "confirmation"))
    assert found.verdict.kind == "keep" and "gives errors on requests" in found.candidates[1].shortfall
