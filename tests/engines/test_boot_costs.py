"""What a study learns at set-up about the cost of its boots."""

import json
import sys

import pytest

from autotune.engines import engine_for
from autotune.records import ModelFacts, Study, Trial
from autotune.secrets import Secrets
from autotune.space import METHOD, TOKENS, Knob, Space
from autotune.study.boot_costs import compile_knobs
from autotune.study.options import read_options
from autotune.study.setup import ask_engines, set_up_study
from autotune.study.study_file import StudyRequest
from autotune.study.testbed import open_testbeds
from tests.support.commands import DENSE, HYBRID, LLAMA, SGLANG, UNKNOWN, VLLM, applied, launch
from tests.support.owner import Owner

KNOBS = (
    Knob("dtype", ("auto", "bfloat16")),
    Knob("kv_cache_dtype", ("auto", "fp8_e4m3")),
    Knob("prefix_caching", (False, True)),
    Knob("--max-num-seqs", (8, 16)),
    Knob("--max-num-active-seqs", (4, 8)),
    Knob("--gpu-memory-utilization", (0.7, 0.8)),
    Knob(METHOD, ("none", "ngram", "mtp")),
    Knob(TOKENS, (2, 4), when=(METHOD, "ngram")),
)
SIZED = f"{VLLM} --cudagraph-capture-sizes 8 16"
MTP_TOKENS = Knob(TOKENS, (1, 2), when=(METHOD, "mtp"))


@pytest.mark.parametrize(
    ("command", "facts", "knobs", "expected"),
    [
        (VLLM, DENSE, KNOBS, {"kv_cache_dtype", "--max-num-seqs", METHOD, TOKENS}),
        (SIZED, DENSE, KNOBS, {"kv_cache_dtype", "--max-num-seqs", METHOD}),
        (SIZED, HYBRID, (*KNOBS, MTP_TOKENS), {"kv_cache_dtype", "prefix_caching", "--max-num-seqs", METHOD, TOKENS}),
        (f"{VLLM} --enforce-eager", DENSE, KNOBS, set()),
        (VLLM, DENSE, (Knob("--enforce-eager", (True, False)),), {"--enforce-eager"}),
        (SGLANG, DENSE, KNOBS[:3], {"kv_cache_dtype"}),
        (LLAMA, UNKNOWN, (Knob("kv_cache_dtype", ("f16", "q8_0")),), set()),
    ],
)
def test_compile_knobs_are_those_that_change_what_is_compiled(command, facts, knobs, expected):
    baseline = {knob.name: knob.values[0] for knob in knobs if not knob.when}
    study = Study("s", Space(knobs), baseline, engine=launch(command).engine, facts=facts)
    assert set(compile_knobs(study, lambda settings: applied(command, settings, facts))) == expected


@pytest.mark.parametrize(
    ("command", "files", "added"),
    [
        (VLLM, ("model.safetensors",), ("--load-format", "instanttensor")),
        (SGLANG, (), ("--load-format", "instanttensor")),
        (f"{VLLM} --load-format fastsafetensors", (), ()),
        (f"{VLLM} --safetensors-load-strategy eager", (), ()),
        (VLLM, ("pytorch_model.bin",), ()),
        (VLLM, ("consolidated.safetensors", "params.json"), ()),
        (LLAMA, (), ()),
    ],
)
def test_the_fast_loader_is_added_only_where_the_recipe_chose_none_and_it_can_read_the_weights(command, files, added):
    before = launch(command)
    assert engine_for(before.engine).with_fast_loader(before, ModelFacts(files=files)).argv == (*before.argv, *added)


@pytest.mark.parametrize(
    ("engine", "facts", "exact"),
    [
        ("vllm", DENSE, True),
        ("sglang", DENSE, True),
        ("vllm", HYBRID, False),
        ("vllm", UNKNOWN, False),
        ("llama_cpp", DENSE, False),
    ],
)
def test_a_cache_salt_is_exact_only_on_a_model_that_is_known_not_to_be_hybrid(engine, facts, exact):
    assert engine_for(engine).cache_salt_is_exact(facts) is exact


@pytest.fixture
def owner(tmp_path, monkeypatch):
    owner = Owner(tmp_path)
    owner.write(
        "bin/nvidia-smi", '#!/bin/sh\ncase "$1" in *memory.total*) echo "NVIDIA GB10, 580.95, [N/A]";; esac\n'
    ).chmod(0o755)
    owner.write("bin/python3", f'#!/bin/sh\nPYTHONPATH="{tmp_path}/packages" exec "{sys.executable}" "$@"\n').chmod(
        0o755
    )
    for name, value in owner.env.items():
        monkeypatch.setenv(name, value)
    yield owner
    owner.close()


def asked_study(owner):
    options = read_options({"launcher": "process", "space": "space.yaml", "quality": "none"}, folder=owner.folder)
    return ask_engines(set_up_study(StudyRequest((str(owner.folder / "recipe.yaml"),), options)), print).study


def test_a_study_has_no_fast_loader_where_the_package_is_not_installed(owner):
    assert not asked_study(owner).has_fast_loader


def test_a_trial_that_asks_for_the_fast_loader_boots_with_it_and_its_stored_command_stays_the_owners(owner):
    owner.write("packages/instanttensor.py", "")
    study = asked_study(owner)
    assert study.has_fast_loader
    assert "kv_cache_dtype" in study.compile_knobs
    with open_testbeds(study, Secrets(), print) as [testbed]:
        testbed.prepare()
        for number, fast in enumerate((True, False)):
            trial = testbed.describe(Trial(number, study.baseline, "search", fast_loader=fast))
            with testbed.serve(study, trial):
                assert "instanttensor" not in trial.argv
    assert ["instanttensor" in json.dumps(boot) for boot in owner.boots()] == [True, False]
