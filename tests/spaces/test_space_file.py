import pytest

from autotune.errors import InputError
from autotune.space import DRAFTER, METHOD, TOKENS
from autotune.spaces.file import Choices, read_space


@pytest.fixture
def read(tmp_path):
    def read(text, engine="vllm", encoding="utf-8"):
        path = tmp_path / "space.yaml"
        path.write_bytes(text.encode(encoding))
        return read_space(path, engine, "unused")

    return read


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--x: {low: 1, high: 4}", (1, 2, 3, 4)),
        ("--x: {low: 0.7, high: 0.9, step: 0.1}", (0.7, 0.8, 0.9)),
        ("--x: {low: 1e-3, high: 2e-3, step: 1e-3}", (0.001, 0.002)),
        ("--x: {low: 2, high: 7, step: 2}", (2, 4, 6)),
        ("--x: [null, unset, none]", (None, None, "none")),
        ("--x: [[1, 2], {a: 0.50}]", ("1 2", '{"a":0.5}')),
        ("env.X: [12.10, 010, 1:30, 2026-01-02]", ("12.10", "010", "1:30", "2026-01-02")),
        ("env: {X: [0, 1]}", (0, 1)),
        ("prefix_caching: [off, 'yes']", (False, True)),
        (f"{METHOD}: [off, mtp]", ("none", "mtp")),
    ],
)
def test_values_are_read_as_they_were_meant(read, line, values):
    assert list(read(line).knobs.values()) == [Choices(values)]


def test_keys_under_a_method_belong_to_it(read):
    space = read(f"{METHOD}:\n  none:\n  NEXTN: [1, 2]\n  dflash: {{model: a/b, moe_backend: [x], env.A: 1}}")
    assert space.knobs == {METHOD: Choices(("none", "NEXTN", "dflash"))}
    assert space.under_method == {
        "mtp": {TOKENS: Choices((1, 2))},
        "dflash": {
            DRAFTER: Choices(("a/b",), True),
            "speculative.moe_backend": Choices(("x",)),
            "env.A": Choices((1,), True),
        },
    }


def test_an_engines_section_overrides_the_top_level(read):
    text = "kv_cache_dtype: [fp8]\nvllm: &a\n  --x: [1]\nllama-cpp:\n  <<: *a\n  --x: [2]\n  kv_cache_dtype: [q8_0]\n"
    assert read(text, "llama_cpp").knobs == {"kv_cache_dtype": Choices(("q8_0",)), "--x": Choices((2,))}
    assert read(text, "sglang").knobs == {"kv_cache_dtype": Choices(("fp8",))}


def test_a_file_from_windows_or_a_forum_reads_like_a_clean_one(read):
    pasted = "dtype:\u00a0[\u201cauto\u201d, float16]\r\n\u2013max-num-seqs: [4, 8]\r\n"
    assert read(pasted, encoding="utf-16") == read("dtype: [auto, float16]\n--max-num-seqs: [4, 8]\n")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "holds no knobs"),
        ("- dtype", "holds no knobs"),
        ("recipe: a.yaml", "study file"),
        ("kv_cache_dtpye: [fp8]", "Did you mean 'kv_cache_dtype'?"),
        ("max_num_seqs: [4]", "Did you mean '--max-num-seqs'?"),
        ("VLLM_X: [4]", "Did you mean 'env.VLLM_X'?"),
        ("vlm: {dtype: auto}", "Did you mean 'vllm'?"),
        ("sglang: {dtype: auto}", "no knobs for vllm"),
        ("dtype: [auto]\nsglang: {dtyp: auto}", "under sglang"),
        ("dtype: [auto]\ndtype: [half]", "line 2: 'dtype' is given twice"),
        ("dtype: []", "has no values"),
        ("dtype:", "has no values"),
        ("dtype: auto, half", "square brackets"),
        ("prefix_caching: [maybe]", "true or false"),
        (f"{TOKENS}: [0, 1]", "from 1 up"),
        (f"{TOKENS}: [1.5]", "whole number"),
        (f"{METHOD}: {{mtp: {{num_speculative_token: 2}}}}", f"Did you mean '{TOKENS}'?"),
        (f"{METHOD}: {{mtp: , {TOKENS}: 2}}", "Indent it under one"),
        (f"{METHOD}: {{none: {{{TOKENS}: 2}}}}", "takes no keys"),
        (f"{METHOD}: {{mtp: {{prefix_caching: false}}}}", "top level"),
        ("--x: {min: 1, max: 4}", "unknown key 'min'"),
        ("--x: {low: 4, high: 1}", "low above high"),
        ("--x: {low: 0.1, high: 0.5}", "needs a step"),
        ("--x: {low: 1, high: 4, step: 0}", "step above 0"),
        ("--x: {low: 1, high: .inf}", "number for high"),
        ("--x: {low: 1, high: 1000000000}", "larger step"),
        ("env.A;id: [1]", "is not a knob"),
        ("env.BASH_ENV: [x]", "shell would run"),
        ("defaults.x: ['1; id']", "no shell syntax"),
        ("""defaults.x: ['{"a": "$(id)"}']""", "no shell syntax"),
        ("image: [--privileged]", "image reference"),
        ("env.HF_TOKEN: [hunter22]", "looks like a secret"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(read, text, advice):
    with pytest.raises(InputError) as error:
        read(text)
    assert "space.yaml" in str(error.value)
    assert advice in str(error.value)
    assert "hunter22" not in str(error.value)


def test_a_misspelt_shipped_name_gets_a_suggestion():
    with pytest.raises(InputError, match=r"Did you mean 'kv-cache'\?"):
        read_space("kv_cache", "vllm", "unused")
