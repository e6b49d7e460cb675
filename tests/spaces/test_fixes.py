"""A default study starts from what diagnosis finds in its baseline."""

import json
from dataclasses import replace

import pytest

from autotune.diagnosis import Evidence
from autotune.engines import engine_for
from autotune.records import Boot
from autotune.space import DRAFTER, METHOD, TOKENS, changes
from autotune.study.options import read_options
from autotune.study.setup import diagnosed, launch_of, offer_a_drafter, set_up_study
from autotune.study.study_file import StudyRequest
from tests.support.commands import DENSE, HYBRID
from tests.support.owner import Owner

SIZES = "--cudagraph-capture-sizes"
MTP = """--speculative-config '{"method":"mtp","num_speculative_tokens":3}'"""


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))

    def set_up(flags, facts=DENSE, *, program=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(facts.config))
        (tmp_path / "model.safetensors").write_text("weights")
        (tmp_path / "serve.sh").write_text(f"{program or f'vllm serve {tmp_path}'} {flags}\n")
        return set_up_study(StudyRequest((str(tmp_path / "serve.sh"),), read_options({"temperature": "0", **options})))

    return set_up


def suggested(study):
    assert all(study.space.allows(settings) for settings in study.suggestions)
    return [changes(study.baseline, settings) for settings in study.suggestions]


def names(study):
    return [knob.name for knob in study.space.knobs]


def test_a_sound_recipe_has_no_finding_and_no_further_knob(set_up):
    study = set_up("").study
    assert (study.findings, study.suggestions) == ((), ())
    assert not [name for name in names(study) if name.startswith("-")]


def test_the_fixes_are_booted_together_and_then_the_worst_alone(set_up):
    study = set_up("--enforce-eager --no-enable-prefix-caching", HYBRID).study
    assert [finding.cause for finding in study.findings] == ["eager", "prefix_caching_off", "unused_mtp"]
    together = {"--enforce-eager": False, "prefix_caching": True, METHOD: "mtp", TOKENS: 2}
    assert suggested(study) == [together, {"--enforce-eager": False}]
    assert "--enforce-eager" in launch_of(study, study.baseline).argv
    assert "--enforce-eager" not in launch_of(study, study.suggestions[0]).argv


@pytest.mark.parametrize("options", [{"set": ["--enforce-eager=true"]}, {"space": "kv-cache"}])
def test_a_pinned_knob_and_another_space_are_left_alone(set_up, options):
    study = set_up("--enforce-eager", **options).study
    assert "--enforce-eager" not in names(study)
    assert study.suggestions == ()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        f"{SIZES} 1 2 4 8",
        "--max-cudagraph-capture-size 8",
        f"{SIZES} 4 8 --max-cudagraph-capture-size 8",
        """-cc '{"cudagraph_capture_sizes":[1,2,4]}'""",
    ],
)
def test_graph_sizes_match_the_streams_at_every_token_count_that_may_be_tried(set_up, flags):
    study = set_up(f"{MTP} --enable-prefix-caching {flags}", HYBRID, concurrency=["4"]).study
    assert [finding.cause for finding in study.findings] == (["graph_sizes"] if flags else [])
    assert study.plain.keys() == {knob.name for knob in study.space.knobs if not knob.when}
    matched = {knob.name: knob.values[1] for knob in study.space.knobs if "cudagraph" in knob.name}
    launch = launch_of(study, {**study.baseline, **matched})
    arguments = engine_for("vllm").arguments(launch)
    sizes = arguments.text(SIZES) or arguments.text("-cc.cudagraph_capture_sizes").strip("[]").replace(",", " ")
    counts = [count for knob in study.space.knobs if knob.name == TOKENS for count in (*knob.values, *knob.beyond)]
    assert {4 * (count + 1) for count in (0, *counts)} <= set(map(int, sizes.split()))
    assert not arguments.has("--max-cudagraph-capture-size")
    assert suggested(study) == ([matched] if flags else [])
    assert len(matched) == 1 or not study.space.allows({**study.baseline, SIZES: matched[SIZES]})


def test_what_only_the_boot_shows_joins_later_and_keeps_the_baselines_command(set_up):
    study = set_up("-c 8192", program="llama-server -m /models/tiny-Q8_0.gguf", concurrency=["8"]).study
    launch = launch_of(study, study.baseline)
    evidence = Evidence(engine_for("llama_cpp"), launch, boot=Boot(1.0, seats=4))
    later = diagnosed(replace(study, tries=(study.baseline,)), evidence)
    assert (study.suggestions, suggested(later)) == ((), [{"--parallel": 8, "--kv-unified": True}])
    assert launch_of(later, later.baseline) == launch
    assert later.tries == (later.baseline,)
    assert diagnosed(later, evidence) == later


@pytest.mark.parametrize("agrees", [False, True])
def test_a_known_drafter_that_needs_a_download_is_asked_about_once(set_up, agrees):
    drafter, asked = "z-lab/Qwen3.6-35B-A3B-DFlash", []
    new = set_up("", program="vllm serve Qwen/Qwen3.6-35B-A3B-FP8")
    study = offer_a_drafter(new, lambda offer: asked.append(offer.name) or agrees).study
    assert asked == [drafter]
    assert any(knob.name == DRAFTER and drafter in knob.values for knob in study.space.knobs) is agrees
    assert list(study.untried_drafters) == ([] if agrees else [f"--drafter {drafter}"])
    assert study.asked.get("drafters") == ([drafter] if agrees else None)


def test_a_study_diagnoses_its_baselines_boot_and_stores_the_knob_that_its_log_calls_for(tmp_path):
    owner = Owner(tmp_path)
    channel = "node:7:7 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0"
    owner.script(boot_log=channel, thinking_tokens=40, answers={"eggs": "36."})
    owner.write("serve.sh", "NCCL_IB_DISABLE=1 vllm serve acme/tiny --max-model-len 4096 --enable-prefix-caching\n")
    owner.run("study", "start", "serve.sh", "--quick", "--quality", "none", "--workload", "chat", "--trials", "1")
    study = owner.study()
    assert [finding.cause for finding in study.findings] == ["nccl_on_tcp"]
    assert study.trials[0].settings == study.baseline
    assert (study.baseline["env.NCCL_IB_DISABLE"], suggested(study)) == (1, [{"env.NCCL_IB_DISABLE": 0}])
    assert any(note.startswith("Thinking was") for note in study.notes)
