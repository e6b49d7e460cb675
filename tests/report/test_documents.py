import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest

from autotune.records import Conversation, Divergence, Flaw, Item, ProbeOptions, Problem, Sample, Speed, Workload
from autotune.report.documents import probe_document, status_document, study_document
from tests.report import studies


def strictly(document):
    return json.loads(json.dumps(document, allow_nan=False))


def test_a_study_has_the_contracts_keys_and_null_for_what_was_not_measured():
    document = strictly(study_document(studies.finished()))

    assert (document["name"], document["state"]) == ("made-up", "finished")
    assert (document["verdict"]["kind"], document["verdict"]["trial"]) == ("better", 4)
    assert document["verdict"]["speedup"]["low"] < 1.3 < document["verdict"]["speedup"]["high"]
    assert (document["verdict"]["objective"], document["verdict"]["capacity"]) == ("speed", None)
    assert [document["verdict"][side]["kv_tokens"] for side in ("before", "after")] == [900_000, 900_000]
    assert 4 in document["front"]
    assert document["trials"][0]["latency_ms"] == pytest.approx(180 + 199 * 20, rel=0.03)
    assert document["trials"][0]["latency_ms"] == document["trials"][0]["workloads"][0]["latency_ms"]
    assert document["trials"][3] == {
        "number": 3,
        "settings": dict(studies.finished().trials[3].settings),
        "argv": ["vllm", "serve", "example/model-35b", "--kv-cache-dtype", "fp8_e4m3"],
        "outcome": "crashed",
        "cause": "flash_attn does not support an fp8 KV cache",
        "speed": None,
        "quality": None,
        "purpose": "search",
        "host": "local",
        "workloads": [],
        "checks": [],
        "latency_ms": None,
        "soak": None,
        "divergence": None,
        "disturbance": None,
    }
    assert document["trials"][0]["speed"] == pytest.approx(50, rel=0.03)
    assert document["trials"][2]["quality"] is None
    assert any(effect["speed_reading"] == "raises" for effect in document["sensitivity"]["effects"])


@pytest.mark.parametrize("study", [studies.study_of(), studies.unbootable()], ids=["empty", "failed"])
def test_a_study_without_a_measured_baseline_has_no_verdict(study):
    document = strictly(study_document(study))

    assert (document["verdict"], document["front"], document["cells"]) == (None, [], [])


def test_a_trial_in_flight_is_in_the_status_and_not_among_the_trials():
    study = studies.running()

    assert [trial["number"] for trial in study_document(study)["trials"]] == [0, 1, 2, 3, 4]
    assert [(trial["number"], trial["phase"], trial["progress"]) for trial in status_document(study)["in_flight"]] == [
        (5, "suite", {"done": 41, "total": 69})
    ]
    assert status_document(replace(study, state="interrupted"))["in_flight"] == []


def test_figures_that_are_not_finite_become_null():
    endless = Speed("mixed", 1, 0, (Sample("p0", math.nan),))
    odd = replace(studies.damaged(1, studies.FP8, 50), speeds=(endless,), items=(Item("TC-01", math.nan),))

    trial = strictly(study_document(studies.study_of(studies.unbootable().trials[0], odd)))["trials"][1]

    assert (trial["speed"], trial["quality"]) == (None, None)


def test_a_trials_divergence_and_flaws_are_there_without_the_packed_probabilities():
    trial = studies.finished().trials[0]
    speed = replace(trial.speeds[0], replies=8, flaws=(Flaw("p3", "repeat one character", "!!!!"),))
    read = replace(trial, speeds=(speed,), divergence=Divergence(0.011, 9000, 0.001, 0.94, "prompt", "PACKED"))

    found = strictly(study_document(studies.study_of(read)))["trials"][0]

    assert found["divergence"] == {"kl": 0.011, "error": 0.001, "same_top": 0.94, "positions": 9000, "method": "prompt"}
    assert found["workloads"][0]["flaws"] == [{"prompt": "p3", "kind": "repeat one character", "reply": "!!!!"}]


def test_an_error_under_load_does_not_quote_the_owners_prompt():
    prompt = "Refactor the billing module of project Nightingale before Friday"
    own = Workload("mixed", prompts=(Conversation(({"role": "user", "content": prompt},)),))
    trial = studies.finished().trials[0]
    soak = replace(trial.speeds[0], errors=(Problem("failed", f"HTTP 500 on {prompt}"),))

    text = json.dumps(study_document(studies.study_of(replace(trial, soak=soak), probes=ProbeOptions((own,)))))

    assert "HTTP 500" in text
    assert "Nightingale" not in text


def test_a_probe_has_the_contracts_keys_and_null_where_every_request_failed():
    document = strictly(probe_document(studies.probed()))
    first, _, lost = document["workloads"]

    assert (first["name"], first["concurrency"], first["depth"]) == ("mixed", 1, 0)
    assert [first[key] for key in ("decode_tps", "prefill_tps", "ttft_ms")] == pytest.approx([50, 4000, 180], rel=0.02)
    assert [lost[key] for key in ("decode_tps", "prefill_tps", "ttft_ms", "latency_percentiles_ms")] == [None] * 4
    assert [check["passed"] for check in document["checks"]] == [True, False]
    assert document["quality"] == studies.probed().quality


def test_status_loads_no_heavy_library():
    script = "import sys, autotune.report.terminal, autotune.mlflow; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert not {"numpy", "scipy", "pandas", "matplotlib", "mlflow", "jinja2", "httpx"} & set(loaded)
