import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from autotune.errors import InputError
from autotune.space import TOKENS
from autotune.study.tuning import apply_sets, launch_for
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
        ({"kv_dtype": "fp8"}, "Did you mean kv_cache_dtype"),
        ({"sede": "1"}, "Did you mean seed"),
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
