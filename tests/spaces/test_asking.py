"""What a space becomes once the engine has listed its flags."""

import shlex

import pytest

from autotune.engines import engine_for
from autotune.records import ModelFacts, Usage
from autotune.space import METHOD, TOKENS
from autotune.spaces.fit import fit_space
from tests.spaces.survey import real_parser, survey
from tests.support.commands import DENSE, GGUFS, HYBRID, LLAMA, SGLANG, VLLM, launch, recipe
from tests.support.owner import AS_PROCESS, Owner

IMAGE = "acme/server:latest"
VLLM_HELP = """\
usage: vllm serve [model_tag] [options]

options:
  -h, --help            show this help message and exit
  --host HOST
  --port PORT           Port number. (default: 8000)
  --max-model-len MAX_MODEL_LEN
  --dtype {auto,bfloat16,float16}
  --kv-cache-dtype {auto,fp8}
                        Unlike
                        --made-up, this is a flag.
  --load-format ['auto', 'safetensors']
  --tool-call-parser {hermes} or name registered in --tool-parser-plugin
  --enable-prefix-caching, --disable-prefix-caching
  --spec-method {mtp,dflash,None}
  --speculative-config SPECULATIVE_CONFIG, -sc SPECULATIVE_CONFIG
"""
NEW_LLAMA_HELP = """\
-m,    --model FNAME                    model path
--port PORT                             port to listen (default: 8080)
-lm,   --load-mode MODE                 model loading mode (default: auto)
--spec-draft-n-max N                    number of tokens to draft (default: 3)
--draft, --draft-n, --draft-max N       the argument has been removed. use --spec-draft-n-max
"""
OLD_LLAMA_HELP = "-m, --model FNAME  path\n--port PORT  port\n-md FNAME  drafter\n--draft, --draft-max N  tokens\n"
SGLANG_HELP = "".join(
    f"  --{flag} X\n"
    for flag in ("port", "model-path", "speculative-algorithm", "speculative-num-steps", "speculative-eagle-topk")
)


def usage(command, text):
    return engine_for(launch(command).engine).read_answer(text)


def knowing(command, text):
    return engine_for(launch(command).engine).knowing(usage(command, text))


def fitted(command, space, text=VLLM_HELP, facts=HYBRID):
    return fit_space(recipe(command), space, {}, facts, origin="s.yaml", usages={IMAGE: usage(command, text)})


def values(found):
    return {knob.param: knob.values for knob in found.space.knobs}


def test_what_the_engine_would_refuse_is_left_out_even_of_the_users_own_space():
    space = {"kv_cache_dtype": ["fp8", "nvfp4"], "--made-up": [1], METHOD: {"mtp": [1, 2], "ngram": [3]}}
    found = fitted(VLLM, space)
    assert values(found) == {
        "kv_cache_dtype": ("auto", "fp8"),
        "--made-up": (None,),
        METHOD: ("none", "mtp"),
        f"{TOKENS}[mtp]": (1, 2),
    }
    assert dict(found.ruled_out).keys() == {"kv_cache_dtype=nvfp4", "--made-up=1", f"{METHOD}=ngram"}


def test_a_version_that_takes_any_count_of_mtp_tokens_is_given_them():
    two_layers = ModelFacts({"num_nextn_predict_layers": 2})
    older = VLLM_HELP.replace("--disable-prefix-caching", "--no-enable-prefix-caching")
    counts = [values(fitted(VLLM, None, text, two_layers))[f"{TOKENS}[mtp]"] for text in (older, VLLM_HELP)]
    assert counts == [(1, 2, 4), (1, 2, 3, 4)]


def test_an_open_list_and_a_flag_in_another_spelling_are_not_refused():
    command = f"{VLLM} --load_format mine --tool-call-parser=mine --no-enable-prefix-caching --max-model 9 -sc.x 1"
    assert not list(knowing(VLLM, VLLM_HELP).refusals(launch(command)))


@pytest.mark.parametrize(
    "answer", ["", "usage: vllm serve\n  -h, --help  show help\n", "Traceback:\n  File 'x'\nError"]
)
def test_an_answer_without_flags_drops_nothing(answer):
    assert usage(VLLM, answer) == Usage()
    assert fitted(VLLM, None, answer).space == fit_space(recipe(VLLM), None, {}, HYBRID, origin="").space


def test_an_answer_that_was_cut_short_drops_only_what_it_speaks_of():
    found = fitted(VLLM, {"dtype": ["float16", "float32"], "--seed": [1]}, "  --dtype {auto,float16}\n")
    assert values(found) == {"dtype": ("auto", "float16"), "--seed": (None, 1)}


def test_a_value_that_one_image_refuses_is_still_tried_on_the_other():
    usages = {IMAGE: usage(VLLM, VLLM_HELP), "new:1": usage(VLLM, VLLM_HELP.replace("auto,fp8", "auto,nvfp4"))}
    space = {"image": ["new:1"], "kv_cache_dtype": ["nvfp4"]}
    found = fit_space(recipe(VLLM), space, {}, DENSE, origin="", usages=usages).space
    assert {tuple(s.values()) for s in found.all_settings()} == {(IMAGE, "auto"), ("new:1", "auto"), ("new:1", "nvfp4")}


@pytest.mark.parametrize(
    ("command", "text", "settings", "ending"),
    [
        (VLLM, VLLM_HELP, {"kv_cache_dtype": "fp8_e4m3"}, "--kv-cache-dtype fp8"),
        (f"{LLAMA} --no-mmap", NEW_LLAMA_HELP, {}, "gguf --load-mode none"),
        (f"{LLAMA} --draft-max 4", NEW_LLAMA_HELP, {}, "gguf --spec-draft-n-max 4"),
        (f"{LLAMA} -md d.gguf", OLD_LLAMA_HELP, {TOKENS: 4}, "d.gguf --draft 4"),
        (SGLANG, f"{SGLANG_HELP}  --mamba-scheduler-strategy X\n", {METHOD: "mtp"}, "scheduler-strategy extra_buffer"),
        (
            SGLANG,
            f"{SGLANG_HELP}  --mamba-radix-cache-strategy X\n",
            {METHOD: "mtp"},
            "--speculative-num-draft-tokens 3",
        ),
        (
            f"{SGLANG} --mamba-scheduler-strategy extra_buffer",
            f"{SGLANG_HELP}  --mamba-radix-cache-strategy X\n",
            {},
            "tiny --mamba-radix-cache-strategy extra_buffer",
        ),
    ],
)
def test_a_flag_or_value_is_written_as_this_version_spells_it(command, text, settings, ending):
    assert shlex.join(knowing(command, text).apply(launch(command), settings, HYBRID).argv).endswith(ending)


def test_the_baselines_draft_length_is_the_default_of_the_build_that_was_asked():
    found = fitted(f"{LLAMA} -md d.gguf", {TOKENS: [3, 16]}, NEW_LLAMA_HELP + "-md FNAME  drafter\n", GGUFS)
    assert found.baseline[TOKENS] == 3


def test_a_start_asks_once_stores_the_answer_and_boots_nothing_that_would_be_refused(tmp_path):
    owner = Owner(tmp_path)
    owner.script(help=VLLM_HELP)
    owner.write("space.yaml", "kv_cache_dtype: [auto, fp8_e4m3, nvfp4]")
    options = ("--space", "space.yaml", "--quick", "--quality", "none", "--workload", "chat", "--sampler", "grid")
    try:
        said = owner.run("study", "start", "recipe.yaml", *options, *AS_PROCESS, "--trials", "2").stdout
    finally:
        owner.close()
    study = owner.study()
    assert said.count("Asking vllm") == 1
    assert study.usages["acme-node"].flags["--kv-cache-dtype"] == ("auto", "fp8")
    assert study.space.knobs[0].values == ("auto", "fp8_e4m3")
    assert study.trials[1].argv[-2:] == ("--kv-cache-dtype", "fp8")


def test_real_vllm_takes_every_edit_and_none_is_known_not_to_boot():
    words = "--moe-backend marlin --async-scheduling --kv-cache-dtype fp8 --max-cudagraph-capture-size 12"
    source = recipe(f"vllm serve nvidia/Qwen3.6-35B-A3B-NVFP4 {words}")
    with real_parser() as (help_text, parse):
        counts = survey(source, help_text, parse)
        assert parse(["model", "--kv-cache-dtype", "fp7"])[0]
    assert counts["settings"] > 50
    assert +counts == {"settings": counts["settings"]}
    assert "fp8" in usage(VLLM, help_text).flags["--kv-cache-dtype"]
