"""What a study learns at set-up about the cost of its boots."""

import pytest

from autotune.engines import engine_for
from autotune.records import ModelFacts, Study
from autotune.space import METHOD, TOKENS, Knob, Space
from autotune.study.boot_costs import compile_knobs
from tests.support.commands import DENSE, HYBRID, LLAMA, SGLANG, UNKNOWN, VLLM, applied, launch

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
MTP_TOKENS = Knob(TOKENS, (1, 2), when=(METHOD, "mtp"))


@pytest.mark.parametrize(
    ("command", "facts", "knobs", "expected"),
    [
        (VLLM, DENSE, KNOBS, {"kv_cache_dtype", "--max-num-seqs", METHOD}),
        (VLLM, HYBRID, (*KNOBS, MTP_TOKENS), {"kv_cache_dtype", "prefix_caching", "--max-num-seqs", METHOD, TOKENS}),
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
