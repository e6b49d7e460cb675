import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.engines import Speculation, Weights, engine_for
from autotune.errors import InputError
from autotune.records import ModelFacts
from autotune.space import DRAFTER, METHOD, TOKENS
from tests.support.commands import DENSE, GGUFS, HYBRID, LLAMA, SGLANG, UNKNOWN, VLLM, applied, edited, launch, read

DFLASH = {"method": "dflash", "model": "acme/draft", "num_speculative_tokens": 15, "moe_backend": "triton"}
SPELLINGS = [
    f"--speculative-config '{json.dumps(DFLASH)}'",
    f"-sc='{json.dumps(DFLASH)}'",
    " ".join(f"--speculative_config.{key} {value}" for key, value in DFLASH.items()),
    """--spec-method dflash --spec-model acme/draft --spec-tokens 15 -sc '{"moe_backend":"triton"}'""",
]


@pytest.mark.parametrize("words", SPELLINGS)
def test_vllm_speculation_is_one_thing_in_every_spelling(words):
    command = f"{VLLM} {words}"
    assert engine_for("vllm").speculation(launch(command)) == Speculation("dflash", 15, "acme/draft", True)
    assert edited(command, {METHOD: "dflash", TOKENS: 8}) == shlex.join(shlex.split(command.replace("15", "8")))
    assert edited(command, {METHOD: "none"}) == VLLM
    assert json.loads(read(edited(command, {METHOD: "mtp"}), "-sc")) == {"method": "mtp", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("command", "settings", "facts"),
    [
        (f"{VLLM} --kv-cache-dtype fp8", {"kv_cache_dtype": "fp8_e4m3"}, UNKNOWN),
        (VLLM, {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16", "prefix_caching": True}, DENSE),
        (f"{VLLM} --dtype half", {"dtype": "float16", METHOD: "none"}, UNKNOWN),
        (f"{VLLM} -sc.method deepseek_mtp -sc.num_speculative_tokens 2", {METHOD: "mtp", TOKENS: 2}, UNKNOWN),
        (f"{SGLANG} --speculative-algorithm EAGLE", {METHOD: "NEXTN", TOKENS: 3, "prefix_caching": True}, UNKNOWN),
        (f"{LLAMA} --spec-type ngram-simple", {METHOD: "ngram", TOKENS: 48, "kv_cache_dtype": "auto"}, UNKNOWN),
        (LLAMA, {"dtype": "float16", "kv_cache_dtype": "f16", "prefix_caching": True, "-fa": "auto"}, UNKNOWN),
    ],
)
def test_an_alias_of_the_recipes_own_value_leaves_its_words_untouched(command, settings, facts):
    assert edited(command, settings, facts) == command


@pytest.mark.parametrize(
    ("start", "before", "settings", "after"),
    [
        (VLLM, "", {"prefix_caching": False}, "--no-enable-prefix-caching"),
        (VLLM, "--enable_prefix_caching --mamba-block-size 8", {"prefix_caching": False}, "--no-enable-prefix-caching"),
        (VLLM, "", {"dtype": "bf16", "kv_cache_dtype": "int3_new"}, "--dtype bfloat16 --kv-cache-dtype int3_new"),
        (
            VLLM,
            "",
            {METHOD: "new", TOKENS: 5},
            """--speculative-config '{"method":"new","num_speculative_tokens":5}'""",
        ),
        (VLLM, "--config c.yaml", {"kv_cache_dtype": "auto"}, "--config c.yaml --kv-cache-dtype auto"),
        (VLLM, "-sc.method mtp", {METHOD: "none", "-sc.moe_backend": "triton"}, ""),
        (
            SGLANG,
            "",
            {"kv_cache_dtype": "fp8", "prefix_caching": False},
            "--kv-cache-dtype fp8_e4m3 --disable-radix-cache",
        ),
        (
            SGLANG,
            "",
            {METHOD: "mtp", TOKENS: 3},
            "--speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 "
            "--speculative-num-draft-tokens 4",
        ),
        (
            SGLANG,
            "--speculative-algo DSPARK --speculative-draft-model d --speculative-dspark-block-size 7",
            {TOKENS: 4},
            "--speculative-algo DSPARK --speculative-draft-model d --speculative-dspark-block-size 4",
        ),
        (
            SGLANG,
            "--speculative-algorithm DFLASH --speculative-draft-model-path d --mamba-scheduler-strategy extra_buffer",
            {METHOD: "none", "prefix_caching": False},
            "--mamba-scheduler-strategy no_buffer --disable-radix-cache",
        ),
        (
            SGLANG,
            "--disable-radix-cache --mamba-radix-cache-strategy no_buffer",
            {METHOD: "ngram", TOKENS: 3, "prefix_caching": True},
            "--mamba-radix-cache-strategy extra_buffer --speculative-algorithm NGRAM --speculative-num-draft-tokens 4",
        ),
        (
            SGLANG,
            "--disable-radix-cache --mamba-radix-cache-strategy no_buffer --tp 1",
            {"prefix_caching": True},
            "--tp 1",
        ),
        (LLAMA, "--cache-type-k q4_0", {"kv_cache_dtype": "q8_0"}, "--cache-type-k q8_0 -ctv q8_0"),
        (LLAMA, "", {"kv_cache_dtype": "q8_0/q4_0", "prefix_caching": False}, "-ctk q8_0 -ctv q4_0 --no-cache-prompt"),
        (LLAMA, "-md d.gguf --draft-max 8 -ngld 9", {METHOD: "none"}, ""),
        (LLAMA, "-md d.gguf --draft-max 8", {TOKENS: 4}, "-md d.gguf --draft-max 4"),
        (LLAMA, "--spec-type ngram-mod", {METHOD: "none"}, "--spec-type none"),
        (
            LLAMA,
            "-md d.gguf",
            {METHOD: "ngram", TOKENS: 4},
            "--spec-type ngram-simple --spec-ngram-simple-size-m 4 --spec-ngram-simple-size-n 4",
        ),
    ],
)
def test_each_engine_writes_a_named_knob_with_the_flags_coupled_to_it(start, before, settings, after):
    assert edited(f"{start} {before}", settings) == f"{start} {after}".strip()


MARLIN = "--moe-backend marlin"


@pytest.mark.parametrize(
    ("before", "settings", "after"),
    [
        (
            MARLIN,
            {METHOD: "mtp"},
            f"""{MARLIN} --speculative-config '{{"method":"mtp","{TOKENS}":2,"moe_backend":"triton"}}'""",
        ),
        (
            "-sc.method mtp",
            {"--moe-backend": "b12x"},
            "-sc.method mtp --moe-backend b12x --speculative-config.moe_backend triton",
        ),
        ("--async-scheduling", {METHOD: "ngram"}, f"""--speculative-config '{{"method":"ngram","{TOKENS}":4}}'"""),
        (
            "--revision v2",
            {METHOD: "mtp"},
            f"""--revision v2 --speculative-config '{{"method":"mtp","{TOKENS}":2,"revision":"v2"}}'""",
        ),
        (
            "--kv-cache-dtype fp8",
            {"dtype": "float16", "kv_cache_dtype": "bfloat16"},
            "--kv-cache-dtype float16 --dtype float16",
        ),
        ("--dtype half --kv-cache-dtype float16", {"dtype": "auto"}, "--dtype auto --kv-cache-dtype bfloat16"),
        # The owner runs these pairs, so this image takes them.
        (f"{MARLIN} -sc.method mtp", {"--seed": 1}, f"{MARLIN} -sc.method mtp --seed 1"),
        ("--async-scheduling -sc.method ngram", {"--seed": 1}, "--async-scheduling -sc.method ngram --seed 1"),
    ],
)
def test_an_edit_brings_what_vllm_needs_to_boot_with_it(before, settings, after):
    assert edited(f"{VLLM} {before}", settings, DENSE) == f"{VLLM} {after}"


@pytest.mark.parametrize(
    ("before", "settings", "after"),
    [
        ("--disable-prefix-caching", {"prefix_caching": True}, "--enable-prefix-caching"),
        ("--disable-prefix-caching", {"prefix_caching": False}, "--disable-prefix-caching"),
        ("--disable_chunked_prefill", {"--enable-chunked-prefill": True}, "--enable-chunked-prefill"),
        ("--disable-anything", {"--enable-anything": True}, "--enable-anything"),
        ("--disable-sliding-window", {"--disable-sliding-window": False}, "--no-disable-sliding-window"),
        ("", {"--disable-sliding-window": True}, "--disable-sliding-window"),
    ],
)
def test_vllms_disable_flags_undo_its_enable_flags(before, settings, after):
    assert edited(f"{VLLM} {before}", settings, DENSE) == f"{VLLM} {after}"


def test_llama_cpps_draft_length_is_always_written_since_its_default_differs_between_builds():
    command = f"{LLAMA} --spec-type draft-mtp"
    assert read(command, TOKENS) is None
    assert edited(command, {TOKENS: 16}) == f"{command} --spec-draft-n-max 16"


def test_llama_cpp_names_and_detects_block_drafters():
    assert "--spec-type draft-dspark" in edited(LLAMA, {METHOD: "dspark", DRAFTER: "d.gguf"})
    assert read(f"{LLAMA} -md /dflash/tiny-DSpark-Q8_0.gguf", METHOD) == "dspark"


def test_sglang_0_5_is_told_the_strategy_that_a_speculating_hybrid_needs():
    settings = {METHOD: "mtp"}
    assert "--mamba-scheduler-strategy extra_buffer" in edited(SGLANG, settings, HYBRID, image="acme/sglang:v0.5.12")
    assert "--mamba" not in edited(SGLANG, settings, HYBRID, image="acme/sglang:v1.0.1")


@pytest.mark.parametrize(
    ("facts", "image", "default"),
    [
        (DENSE, "vllm-node", True),
        (UNKNOWN, "vllm-node", None),
        (HYBRID, "vllm-node", None),
        (HYBRID, "vllm/vllm-openai:v0.23.0", False),
        (HYBRID, "vllm/vllm-openai:v0.29.1", True),
    ],
)
def test_vllms_absent_prefix_flag_reads_as_its_default_only_where_that_is_known(facts, image, default):
    assert read(VLLM, "prefix_caching", facts, image=image) is default


def test_sixteen_bits_are_asked_for_by_name_where_the_checkpoint_declares_fp8():
    facts = ModelFacts({"dtype": "bfloat16", "quantization_config": {"kv_cache_scheme": {"num_bits": 8}}})
    assert edited(VLLM, {"kv_cache_dtype": "fp8"}, facts) == VLLM
    assert engine_for("vllm").plain(launch(VLLM), facts)["kv_cache_dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("before", "files", "after"),
    [
        ("-m /m/tiny-F16.gguf", GGUFS.files, "-m /m/tiny-Q8_0.gguf"),
        ("-m /m/tiny.gguf", ("tiny.gguf", "tiny.q8_0.gguf"), "-m /m/tiny.q8_0.gguf"),
        ("-m /f16/tiny-q4_k_m.gguf", (), "-m /f16/tiny-q8_0.gguf"),
        ("-hf acme/tiny-GGUF:Q4_K_M", GGUFS.files, "-hf acme/tiny-GGUF:Q8_0"),
        (
            "-hf acme/big -hff big-UD-Q4_K_XL.gguf",
            ("Q8_0/big-Q8_0-00002-of-00002.gguf", "Q8_0/big-Q8_0-00001-of-00002.gguf"),
            "-hf acme/big -hff Q8_0/big-Q8_0-00001-of-00002.gguf",
        ),
    ],
)
def test_llama_cpps_dtype_picks_the_same_model_in_another_type(before, files, after):
    assert edited(f"llama-server {before}", {"dtype": "q8_0"}, ModelFacts(files=files)) == f"llama-server {after}"


def test_llama_cpps_dtype_never_picks_another_model():
    with pytest.raises(InputError, match="choose from f16, q4_0, q8_0"):
        edited(LLAMA, {"dtype": "q6_k"}, GGUFS)


def test_llama_cpp_reads_and_clears_the_variables_that_stand_in_for_flags():
    env = {"LLAMA_ARG_CACHE_TYPE_K": "q8_0", "LLAMA_ARG_SPEC_DRAFT_MODEL": "d.gguf"}
    assert read(LLAMA, "kv_cache_dtype", env=env) == "q8_0/f16"
    assert applied(LLAMA, {METHOD: "none"}, env=env).env == {"LLAMA_ARG_CACHE_TYPE_K": "q8_0"}


def test_another_model_or_drafter_drops_the_old_ones_revision():
    command = f"{VLLM} --revision abc -sc.method dflash -sc.model acme/draft -sc.revision def"
    after = applied(command, {"model": "acme/big", DRAFTER: "acme/new"})
    assert engine_for("vllm").weights(after) == (Weights("acme/big"), Weights("acme/new", is_drafter=True))
    assert after.model == "acme/big"


def test_a_named_knob_on_another_runtime_is_refused_with_the_way_out():
    with pytest.raises(InputError, match="server's own flag"):
        edited("spark serve m", {"kv_cache_dtype": "fp8"})


def test_a_token_count_without_a_method_is_refused():
    with pytest.raises(InputError, match="needs a speculative method"):
        edited(VLLM, {TOKENS: 3})


BYSTANDERS = ["--port 8000", "--odd_flag=1", "--names a b", "--offset -1", "--no-thing", """--json '{"a": 1}'"""]
OWN_WORDS = {
    VLLM: ["--dtype=half", "--kv_cache_dtype fp8", "--enable-prefix-caching", *SPELLINGS[:3]],
    SGLANG: [
        "--kv-cache-dtype bf16",
        "--disable-radix-cache",
        "--speculative-algorithm EAGLE3 --speculative-draft-model d",
    ],
    LLAMA: ["-ctv q4_0", "--no-cache-prompt", "-md d.gguf --spec-draft-n-max 4", "--spec-type ngram-mod"],
}


@st.composite
def commands_and_settings(draw):
    start = draw(st.sampled_from(list(OWN_WORDS)))
    parts = draw(st.lists(st.sampled_from(BYSTANDERS + OWN_WORDS[start]), unique=True))
    dtypes = ["q8_0", "q4_0", "f16"] if start == LLAMA else ["auto", "float16", "fp8_e5m2"]
    settings = {
        "dtype": draw(st.sampled_from(dtypes)),
        "kv_cache_dtype": draw(st.sampled_from(dtypes)),
        "prefix_caching": draw(st.booleans()),
        METHOD: draw(st.sampled_from(["none", "mtp", "ngram", "dflash", "eagle3", "draft_model"])),
    }
    if settings[METHOD] != "none":
        settings[TOKENS] = draw(st.integers(1, 64))
    if settings[METHOD] in ("dflash", "eagle3", "draft_model"):
        settings[DRAFTER] = "acme/drafter"
    return start, parts, settings


@given(commands_and_settings())
def test_settings_read_back_as_they_were_applied_and_nothing_else_changes(case):
    start, parts, settings = case
    after = applied(" ".join([start, *parts]), settings, GGUFS)
    engine = engine_for(after.engine)
    for knob, value in settings.items():
        found = engine.value_of(after, knob, GGUFS)
        assert engine.meaning(after, knob, found, GGUFS) == engine.meaning(after, knob, value, GGUFS)
    assert engine.value_of(after, DRAFTER, GGUFS) == settings.get(DRAFTER)
    assert engine.apply(after, settings, GGUFS) == after
    bystanders = [word for part in parts if part in BYSTANDERS for word in shlex.split(part)]
    remaining = iter(after.argv)
    assert all(word in remaining for word in bystanders)
