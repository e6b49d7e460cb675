import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.engines import engine_for
from autotune.errors import InputError
from tests.support.commands import LLAMA, SGLANG, VLLM, applied, edited, launch, read


@pytest.mark.parametrize(
    ("words", "flag", "value"),
    [
        ("--max_num_seqs 4", "--max-num-seqs", 4),
        ("--max-num-seqs=4", "--max_num_seqs", 4),
        ("-tp 2", "--tensor-parallel-size", 2),
        ("--kv-cache-memory 8G", "--kv-cache-memory-bytes", "8G"),
        ("--tokenizer-mode mistral", "--tokenizer", None),
        ("--seed 1 --seed 2", "--seed", 2),
        ("--max-model-len -1 --seed 2", "--max-model-len", -1),
        ("--served-model-name a b --seed 2", "--served-model-name", "a b"),
        ("--enforce-eager --no-enforce-eager", "--enforce-eager", False),
        ("--no-brand-new", "--no-brand-new", True),
        ("-O3", "--optimization-level", 3),
        ("-cc.mode=0", "--compilation-config.mode", 0),
        ("""-cc '{"a": {"b": true}}'""", "--compilation_config.a.b", True),
        ("""-cc.mode 0 -cc '{"a": 1}'""", "-cc", '{"mode":0}'),
        ("-cc.ops+ x,y", "-cc.ops", '["x","y"]'),
    ],
)
def test_every_spelling_of_a_flag_reads_as_that_flag(words, flag, value):
    assert read(f"{VLLM} {words}", flag) == value


@pytest.mark.parametrize(
    ("start", "before", "settings", "after"),
    [
        (VLLM, "--max_num_seqs=4 --seed 1", {"--max-num-seqs": 8}, "--max_num_seqs=8 --seed 1"),
        (VLLM, "-tp 1 --seed 1 --tensor-parallel-size 2", {"-tp": 4}, "--seed 1 --tensor-parallel-size 4"),
        (VLLM, "-tp 1 --seed 1 --tensor-parallel-size 2", {"-tp": None}, "--seed 1"),
        (VLLM, "--async-scheduling --seed 1", {"--async-scheduling": False}, "--no-async-scheduling --seed 1"),
        (VLLM, "--no-async-scheduling", {"--no-async-scheduling": False}, "--async-scheduling"),
        (
            VLLM,
            "--cudagraph-capture-sizes 1 2",
            {"--cudagraph-capture-sizes": "4 8 16"},
            "--cudagraph-capture-sizes 4 8 16",
        ),
        (VLLM, """-cc '{"a": 1}'""", {"-cc.b.c": "x"}, """-cc '{"a": 1, "b": {"c": "x"}}'"""),
        (VLLM, "--disable-log-stats", {"--disable-log-stats": False}, ""),
        (VLLM, "-cc.a 1 -cc.b 2", {"-cc.a": False}, "-cc.a false -cc.b 2"),
        (VLLM, """-cc '{"z":1}' -cc.a 1""", {"-cc.a": None}, ""),
        (VLLM, "--gpu-memory-utilization 0.80", {"--gpu-memory-utilization": 0.8}, "--gpu-memory-utilization 0.80"),
        (
            VLLM,
            "--attention-backend FLASHINFER",
            {"--attention-backend": "flashinfer"},
            "--attention-backend FLASHINFER",
        ),
        (VLLM, "", {"--chat-template": "--enforce-eager"}, "--chat-template=--enforce-eager"),
        (SGLANG, "--tp 2 --disable-cuda-graph", {"--tp-size": 1, "--disable-cuda-graph": False}, "--tp 1"),
        (SGLANG, "", {"--max_running_requests": 4, "-m": 1}, "--max-running-requests 4 -m 1"),
        (LLAMA, "-fa on -nkvo", {"--flash-attn": False, "--kv-offload": True}, "-fa off --kv-offload"),
        (LLAMA, "--no-host", {"-fa": True, "--mmap": False, "--host": "h"}, "--no-host -fa on --no-mmap --host h"),
        ("spark serve m", "--fast --size 2", {"--fast": False, "--size": 3, "--a_b": True}, "--size 3 --a_b"),
    ],
)
def test_an_edit_keeps_the_place_and_spelling_of_its_flag(start, before, settings, after):
    assert edited(f"{start} {before}", settings) == f"{start} {after}".strip()


def test_a_switch_refuses_other_values():
    with pytest.raises(InputError, match="--enforce-eager is a switch"):
        edited(VLLM, {"--enforce-eager": "sometimes"})


def test_a_variable_follows_the_recipes_own_words_for_yes_and_no():
    env = applied(VLLM, {"env.A": False, "env.B": True, "env.C": None}, env={"A": "True", "C": "1"}).env
    assert env == {"A": "False", "B": "1"}


WORDS = st.sampled_from(["-tp", "--seed=1", "--x", "--no-x", "-cc.a", "-O3", "--", "-", "-1", "a b", "", "{}", "--y="])


@given(st.sampled_from([VLLM, SGLANG, LLAMA, "other"]), st.lists(WORDS | st.text(max_size=6), max_size=10))
def test_any_words_come_back_as_they_were(start, words):
    before = launch(start)
    before = type(before)(before.engine, before.style, before.image, (*before.argv, *words))
    assert engine_for(before.engine).arguments(before).launch() == before
