import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from autotune.engines import engine_for
from autotune.errors import InputError
from autotune.records import Source
from autotune.space import TOKENS
from autotune.spaces.apply import apply_sets, launch_for
from tests.support.commands import SGLANG, UNKNOWN, VLLM, recipe


def launched(source, sets):
    return launch_for(*apply_sets(source, sets), UNKNOWN)


def test_set_fills_a_placeholder_and_the_knob_of_the_same_name():
    source = recipe(VLLM + " -sc.method mtp -sc.num_speculative_tokens {num_speculative_tokens} --seed {seed}")
    filled, knobs = apply_sets(source, {TOKENS: "8", "seed": "3"})
    assert (filled.placeholders, knobs) == ({TOKENS: 8, "seed": 3}, {TOKENS: 8})


def test_a_placeholder_gets_the_engines_own_spelling():
    source = recipe(SGLANG + " --kv-cache-dtype {kv_cache_dtype}", "defaults: {kv_cache_dtype: auto}")
    assert "fp8_e4m3" in launched(source, {"kv_cache_dtype": "fp8"}).argv


def test_a_secret_placeholder_takes_a_reference_and_not_the_secret():
    source = recipe(VLLM + " --api-key {api_key}")
    assert "${MY_KEY}" in launched(source, {"api_key": "${MY_KEY}"}).argv
    with pytest.raises(InputError, match="looks like a secret"):
        apply_sets(source, {"api_key": "hunter22"})


def test_set_values_are_typed():
    sets = {"prefix_caching": "off", "--a": "true", "--b": "0.5", "--c": "unset", "env.D": "007", "image": "x:25.10"}
    assert list(apply_sets(recipe(VLLM), sets)[1].values()) == [False, True, 0.5, None, "007", "x:25.10"]


@pytest.mark.parametrize(
    ("sets", "advice"),
    [
        ({"kv_dtype": "fp8"}, "Did you mean 'kv_cache_dtype'"),
        ({"sede": "1"}, "Did you mean 'seed'"),
        ({"seed": "`id`"}, "shell"),
    ],
)
def test_a_bad_set_is_refused_with_the_fix(sets, advice):
    with pytest.raises(InputError, match=advice):
        apply_sets(recipe(VLLM + " --seed {seed}", "defaults: {seed: 1}"), sets)


@given(st.text("ab$`;'\"(){}*~\\#&|<>! ", min_size=1, max_size=12).map(lambda text: f"x{text}x"))
@example("x; echo $(echo no) x")
def test_a_flags_value_reaches_the_server_as_one_word(text):
    script = launched(recipe(VLLM), {"--chat-template": text}).script()
    shell = subprocess.run(["bash", "-c", f'vllm() {{ printf %s "$4"; }}; {script}'], capture_output=True, text=True)
    assert shell.stdout == text


def test_knobs_see_through_the_commands_own_shell_variables():
    config = '{"method":"dflash","model":"acme/draft","num_speculative_tokens":8}'
    source = recipe(f"""SPEC='{config}'; export M=acme/big; vllm serve $M --speculative-config="$SPEC" --seed $S""")
    assert [found.name for found in engine_for("vllm").weights(launched(source, {}))] == ["acme/big", "acme/draft"]
    assert launched(source, {TOKENS: "8", "model": "acme/big"}) == launched(source, {})
    edited = launched(source, {TOKENS: "4", "model": "acme/small"})
    assert edited.argv[2:] == ("acme/small", f"--speculative-config={config.replace('8', '4')}", "--seed", "${S}")


def test_a_variable_of_further_flags_is_not_taken_for_the_model():
    launch = launched(recipe("vllm serve --model acme/big $MORE"), {})
    assert engine_for("vllm").weights(launch)[0].name == "acme/big"


@pytest.mark.parametrize("words", ["", " -tp 2 --distributed-executor-backend ray"])
def test_a_knob_that_asks_for_two_sparks_needs_two_nodes(words):
    launch = launched(recipe(VLLM + words), {"--tensor-parallel-size": "2"})
    assert (launch.nodes, launch.notes, "ray" in launch.argv) == (2, (), bool(words))


def test_dtype_finds_the_sibling_of_a_gguf_that_a_variable_names():
    source = Source("r.yaml", "command: M=/m/a-Q8_0.gguf; llama-server -m $M")
    launch = launched(source, {"dtype": "q4_0"})
    assert launch.argv[-1] == launch.model == "/m/a-Q4_0.gguf"
