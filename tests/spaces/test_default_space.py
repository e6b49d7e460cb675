import itertools
import shlex
from dataclasses import replace

import pytest

from autotune.engines import engine_for
from autotune.errors import InputError
from autotune.recipes import render
from autotune.records import ModelFacts
from autotune.space import DRAFTER, METHOD, TOKENS
from autotune.spaces.apply import apply_sets, launch_for
from autotune.spaces.file import shipped_spaces
from autotune.spaces.fit import fit_space
from tests.support.commands import DENSE, GGUFS, HYBRID, LLAMA, SGLANG, UNKNOWN, VLLM, recipe

DFLASH = f"{VLLM} -sc.method dflash -sc.model acme/draft -sc.{TOKENS} 15"


def fitted(command, space=None, facts=DENSE, sets=None, more=""):
    source, knobs = apply_sets(recipe(command, more), sets or {})
    return fit_space(source, space, knobs, facts, origin="study.yaml")


def values(found):
    return {knob.param: knob.values for knob in found.space.knobs}


@pytest.mark.parametrize("name", shipped_spaces())
@pytest.mark.parametrize(("command", "facts"), [(DFLASH, UNKNOWN), (VLLM, HYBRID), (SGLANG, HYBRID), (LLAMA, GGUFS)])
def test_a_shipped_space_holds_the_untouched_recipe_and_leaves_context_and_memory_alone(name, command, facts):
    source = recipe(command)
    found = fit_space(source, name, {}, facts, origin="")
    assert launch_for(source, found.baseline, facts) == render(source)
    assert found.baseline in found.space.all_settings()
    assert found.space.size > 1
    assert not any(word in knob for knob in values(found) for word in ("len", "ctx", "mem", "parallel"))


@pytest.mark.parametrize(("command", "facts"), [(DFLASH, DENSE), (SGLANG, HYBRID), (LLAMA, GGUFS)])
def test_no_two_settings_of_the_default_space_run_the_same_command(command, facts):
    commands = [launch_for(recipe(command), s, facts).argv for s in fitted(command, facts=facts).space.all_settings()]
    assert len(set(commands)) == len(commands) > 10


@pytest.mark.parametrize(("facts", "offered"), [(HYBRID, True), (DENSE, False), (UNKNOWN, False)])
def test_mtp_is_offered_only_if_the_model_has_the_layers(facts, offered):
    found = fitted(VLLM, facts=facts)
    assert values(found)[METHOD] == (("none", "mtp", "ngram") if offered else ("none", "ngram"))
    assert (f"{METHOD}=mtp" in dict(found.ruled_out)) is not offered


def test_the_recipes_own_method_stays_with_its_drafter_and_nearby_counts():
    found = values(fitted(DFLASH))
    assert (found[f"{TOKENS}[dflash]"], found[f"{DRAFTER}[dflash]"]) == ((4, 8, 11, 15), ("acme/draft",))
    assert "mtp" in values(fitted(f"{VLLM} -sc.method mtp", facts=UNKNOWN))[METHOD]


def test_counts_that_the_mtp_layers_do_not_divide_are_ruled_out():
    assert values(fitted(VLLM, facts=ModelFacts({"num_nextn_predict_layers": 2})))[f"{TOKENS}[mtp]"] == (1, 2, 4)


def test_a_backend_that_rules_out_fp8_becomes_a_knob_unless_it_was_set():
    found = fitted(f"{VLLM} --attention-backend flash_attn")
    pairs = {(s["--attention-backend"], s["kv_cache_dtype"]) for s in found.space.all_settings()}
    assert pairs == {("flash_attn", "auto"), ("flashinfer", "auto"), ("flashinfer", "fp8_e4m3")}
    assert values(fitted(VLLM, sets={"--attention-backend": "flash_attn"}))["kv_cache_dtype"] == ("auto",)


def test_a_rule_that_the_recipe_itself_breaks_is_not_applied():
    assert not fitted(f"{VLLM} --attention-backend flash_attn --kv-cache-dtype fp8").space.exclusions


def test_in_the_users_own_space_the_boot_decides():
    found = fitted(LLAMA, {"kv_cache_dtype": ["f16", "q8_0"], "-fa": [True, False]}, GGUFS)
    assert {"kv_cache_dtype": "q8_0", "-fa": "off"} in found.space.all_settings()
    assert "needs flash attention" in found.notes[0]


def test_aliases_are_one_value_and_the_baseline_joins():
    found = fitted(
        f"{VLLM} --kv-cache-dtype fp8 --max-num-seqs 8",
        {
            "dtype": ["bfloat16", "auto", "half", "float16"],
            "kv_cache_dtype": ["fp8_e4m3", "fp8"],
            "--max_num_seqs": [4, 16],
        },
    )
    listed = {"dtype": ("auto", "half"), "kv_cache_dtype": ("fp8",), "--max_num_seqs": (4, 8, 16)}
    assert values(found) == {**listed, METHOD: ("none",), "prefix_caching": (True,)}
    assert dict(found.ruled_out)["dtype=bfloat16"] == "the same run as auto"


def test_only_the_baseline_escapes_a_pin():
    found = fitted(VLLM, {"kv_cache_dtype": "fp8", "prefix_caching": [False, True]})
    assert [tuple(s.values()) for s in found.space.all_settings()] == [("auto", True), ("fp8", False), ("fp8", True)]


def test_only_the_baseline_leaves_a_switch_to_an_unknown_default():
    found = fitted(VLLM, {"prefix_caching": [False, True], "--enforce-eager": [False, True]}, HYBRID)
    assert found.baseline == {"prefix_caching": None, "--enforce-eager": False}
    assert [s for s in found.space.all_settings() if s["prefix_caching"] is None] == [found.baseline]


def test_set_changes_the_baseline_and_pins_what_the_space_lacks():
    sets = {METHOD: "mtp", TOKENS: "5", "--max-num-seqs": "4", "env.A": "true"}
    found = fitted(DFLASH, {METHOD: ["none", "mtp", "ngram"]}, HYBRID, sets)
    assert found.baseline == {METHOD: "mtp", TOKENS: 5, "kv_cache_dtype": "auto", "prefix_caching": None}
    assert found.fixed == {"--max-num-seqs": 4, "env.A": "true"}
    assert values(found)[f"{TOKENS}[ngram]"] == (5,)


def test_a_top_level_count_applies_to_the_recipes_method():
    found = fitted(DFLASH, {TOKENS: [4, 8]})
    assert [s[TOKENS] for s in found.space.all_settings()] == [4, 8, 15]


def test_sglangs_eagle_without_a_drafter_is_the_recipes_own_mtp():
    found = fitted(f"{SGLANG} --speculative-algorithm EAGLE", {METHOD: {"EAGLE": [2, 3]}}, HYBRID)
    assert (values(found)[METHOD], values(found)[f"{TOKENS}[mtp]"]) == (("mtp",), (2, 3))


def test_a_top_level_count_passes_over_a_method_that_has_none():
    found = values(fitted(LLAMA, {METHOD: ["ngram-cache", "ngram"], TOKENS: [2, 4]}))
    assert found.keys() == {METHOD, f"{TOKENS}[ngram]"}


def test_a_key_that_the_recipes_method_lacks_may_stay_absent():
    found = fitted(DFLASH, {METHOD: {"dflash": {"moe_backend": ["triton"], TOKENS: [8]}}})
    assert len(list(found.space.all_settings())) == 4


def test_flags_under_a_method_are_written_only_with_it():
    space = {METHOD: {"ngram": {TOKENS: 8, "size_n": [3], "--cache-ram": [0]}}}
    commands = [launch_for(recipe(LLAMA), s, GGUFS).argv for s in fitted(LLAMA, space, GGUFS).space.all_settings()]
    assert commands[0] == render(recipe(LLAMA)).argv
    assert shlex.join(commands[1]).endswith("-size-m 8 --spec-ngram-simple-size-n 3 --cache-ram 0")


@pytest.mark.parametrize(
    ("command", "facts", "kv_dtype"),
    [
        (DFLASH, DENSE, "auto"),
        (f"{VLLM} --kv-cache-dtype fp8", UNKNOWN, "auto"),
        (VLLM, ModelFacts({"quantization_config": {"kv_cache_quant_algo": "FP8"}}), "bfloat16"),
        (f"{LLAMA} -ctk q8_0", GGUFS, "f16"),
    ],
)
def test_a_baseline_that_speculates_or_quantises_its_cache_gets_plain_settings(command, facts, kv_dtype):
    plain = fitted(command, {"env.A": [1]}, facts).plain
    assert plain == {"env.A": None, "kv_cache_dtype": kv_dtype, METHOD: "none", "prefix_caching": False}


@pytest.mark.parametrize("command", [f"{VLLM} --enable-prefix-caching", f"{SGLANG} --kv-cache-dtype bf16", LLAMA])
def test_other_baselines_are_their_own_reference(command):
    assert fitted(command, facts=UNKNOWN).plain is None


@pytest.mark.parametrize("space", [*shipped_spaces(), {"env.A": [1]}, {"prefix_caching": [False, True]}])
@pytest.mark.parametrize("command", [DFLASH, f"{VLLM} -sc.method mtp -sc.{TOKENS} 2 --kv-cache-dtype fp8"])
def test_every_trial_states_each_knob_that_plain_settings_change(command, space):
    found = fitted(command, space, HYBRID)
    own = engine_for("vllm").speculation(render(recipe(command)))
    assert (found.baseline[METHOD], found.baseline[TOKENS]) == (own.method, own.tokens)
    assert launch_for(recipe(command), found.baseline, HYBRID) == render(recipe(command))
    for settings in itertools.islice(found.space.all_settings(), 50):
        assert found.plain.keys() <= settings.keys()


def test_lossy_acceptance_is_never_proposed_and_is_warned_of():
    flag = "--speculative-accept-threshold-acc"
    assert values(fitted(SGLANG, {flag: [0.5, 1.0], "env.A": [1]}))[flag] == (None, 1.0)
    assert "speed is not real" in fitted(f"{DFLASH} -sc.rejection_sample_method synthetic").notes[0]


def test_an_older_build_of_llama_cpp_is_mentioned():
    source = recipe(LLAMA)
    older = replace(source, text=source.text.replace(":latest", ":b8094-cu131"))
    assert "build 8094" in fit_space(older, None, {}, GGUFS, origin="").notes[0]
    assert not fit_space(source, None, {}, GGUFS, origin="").notes


def test_a_config_file_that_cannot_be_seen_is_mentioned():
    assert "c.yaml" in fitted(f"{VLLM} --config c.yaml").notes[0]


@pytest.mark.parametrize(
    ("command", "space", "advice"),
    [
        (f"{VLLM} --runner pooling", None, "generates text"),
        ("spark serve m --port 1", None, "space of that server's flags"),
        (VLLM, {TOKENS: [1, 2]}, "needs a speculative method"),
        (VLLM, {"-tp": [1], "--tensor_parallel_size": [2]}, "set the same flag"),
        (VLLM, {"kv_cache_dtype": ["fp8"], "--kv-cache-dtype": ["auto"]}, "set the same flag"),
        (VLLM, {"--port": [1, 2]}, "cannot be tuned"),
        (VLLM + " --seed {seed}", {"defaults.sed": [1]}, "Did you mean 'defaults.seed'"),
        (VLLM + " --seed {seed}", {"defaults.seed": [2], "--seed": [3]}, "gives the same command"),
        (f"export A=$(id -u); exec {VLLM}", {"env.A": [2]}, "command itself sets A"),
        (LLAMA, {"dtype": ["q2_k"]}, "llama-quantize"),
    ],
)
def test_a_study_that_cannot_work_is_refused_before_any_boot(command, space, advice):
    with pytest.raises(InputError, match=advice):
        fitted(command, space, GGUFS, more="defaults: {seed: 1}")


def test_another_runtime_is_tuned_by_its_flags():
    found = fitted("spark serve m --size 2", {"--size": [4]})
    assert (values(found), found.plain) == ({"--size": (2, 4)}, None)


@pytest.mark.parametrize(
    ("sets", "reason"),
    [
        ({METHOD: "dflash"}, "needs a drafter"),
        ({METHOD: "mtp"}, "no MTP layers"),
        ({"kv_cache_dtype": "fp8"}, "no fp8"),
    ],
)
def test_a_conflict_that_set_brings_into_the_baseline_is_pointed_out(sets, reason):
    found = fitted(f"{VLLM} --attention-backend flash_attn", sets=sets)
    assert any("your recipe has" in note and reason in note for note in found.notes)
