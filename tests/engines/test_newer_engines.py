"""Where the engines' newer versions differ from their earlier ones."""

import shlex
from dataclasses import replace

import pytest

from autotune.engines import engine_for
from autotune.recipes import render
from autotune.recipes.conventions import conventions_of
from autotune.records import Source, Usage
from autotune.space import DRAFTER, METHOD, TOKENS
from tests.support.commands import DENSE, HYBRID, LLAMA, SGLANG, UNKNOWN, VLLM, applied, edited, launch, read

LLAMA_CPP = engine_for("llama_cpp")
DRAFTING = {"LLAMA_ARG_SPEC_TYPE": "ngram-mod"}
LOG = """\
0.00.002.000 I srv  llama_server: initializing ...
0.00.500.000 I srv    load_model: loading model '/models/tiny-F16.gguf'
0.04.900.000 I srv    load_model: initializing, n_slots = 2, n_ctx_slot = 2048, kv_unified = 'false'
0.05.000.000 I srv  llama_server: model loaded
"""


@pytest.mark.parametrize("flags", ["", "--spec-type draft-mtp", "--spec-type none"])
@pytest.mark.parametrize(("method", "written"), [("none", "none"), ("ngram", "ngram-simple")])
def test_a_new_method_replaces_the_variable_to_which_llama_cpp_would_add_it(flags, method, written):
    trial = applied(f"{LLAMA} {flags}", {METHOD: method}, env=DRAFTING)
    assert trial.env == {}
    assert trial.argv.count("--spec-type") == 1
    assert trial.argv[trial.argv.index("--spec-type") + 1] == written


@pytest.mark.parametrize(
    ("flags", "env", "method"),
    [
        ("--spec-type none", DRAFTING, "ngram_mod"),
        ("--spec-type ngram-cache", DRAFTING, "ngram_mod,ngram_cache"),
        ("--spec-type ngram-mod", DRAFTING, "ngram_mod"),
        ("--spec-type ngram-mod --spec-type draft-mtp", {}, "ngram_mod,draft_mtp"),
    ],
)
def test_llama_cpps_types_add_up(flags, env, method):
    assert read(f"{LLAMA} {flags}", METHOD, env=env) == method


@pytest.mark.parametrize("program", ["llama serve", "/opt/bin/llama server"])
def test_llama_serve_is_llama_cpp(program):
    found = render(Source("/recipes/start.sh", f"{program} -m /models/tiny-F16.gguf -c 4096\n", form="script"))
    assert found.engine == "llama_cpp"
    assert shlex.join(LLAMA_CPP.question(found)) == f"{program} --help"
    trial = LLAMA_CPP.apply(found, {"prefix_caching": False}, UNKNOWN)
    assert trial.argv == (*found.argv, "--no-cache-prompt")


def test_the_log_of_llama_cpp_1_is_read():
    boot = LLAMA_CPP.read_boot(launch(LLAMA), seconds=6, log=LOG, pages={})
    assert (boot.phases_s, boot.context_tokens, boot.seats) == ({"weights": 4.5}, 2048, 2)
    assert boot.kv_capacity_tokens == 4096


def test_a_dflash2_drafter_gets_its_own_type_where_the_build_has_that():
    second = f"{LLAMA} --spec-type draft-dflash2 -md /m/tiny-DFlash2.gguf --spec-draft-n-max 8"
    settings = {METHOD: "dflash", DRAFTER: "/m/tiny-DFlash2.gguf", TOKENS: 8}
    assert read(second, METHOD) == "dflash"
    assert edited(second, settings) == second
    assert "draft-dflash2" in applied(LLAMA, settings).argv
    assert "draft-dflash" in applied(second, {DRAFTER: "/m/tiny-DFlash.gguf"}).argv
    older = LLAMA_CPP.knowing(Usage({"--spec-type": ("none", "draft-dflash")}))
    assert "draft-dflash" in older.apply(launch(LLAMA), settings, UNKNOWN).argv


@pytest.mark.parametrize(
    ("command", "env", "fix"),
    [
        ("llama-server --models-dir /models", {}, "-m FILE"),
        ("llama-server --spec-default", {}, "-m FILE"),
        ("llama-server --models-preset all.ini", {}, "all.ini, as the recipe with `--service"),
        ("llama-server --models-dir /models -m tiny.gguf", {}, None),
        ("llama-server", {"LLAMA_ARG_MODEL": "tiny.gguf"}, None),
        ("llama-server --gpt-oss-20b-default", {}, None),
        ("llama-server --help", {}, None),
        ("sglang serve acme/tiny", {}, "--dry-run"),
        ("sglang serve acme/tiny --port 30000", {}, None),
        ("sglang serve --help", {}, None),
    ],
)
def test_a_command_that_a_trial_would_not_reproduce_is_refused_with_its_fix(command, env, fix):
    found = launch(command, env=env)
    obstacles = list(engine_for(found.engine).obstacles(found))
    assert [fix in obstacle for obstacle in obstacles] == ([True] if fix else [])


@pytest.mark.parametrize(
    ("tag", "flags", "facts", "ruled_out"),
    [
        ("v0.5.13", (), HYBRID, True),
        ("v0.5.13", (), DENSE, False),
        ("v0.5.14", (), HYBRID, False),
        ("latest", ("--mamba-scheduler-strategy",), HYBRID, True),
        ("latest", ("--mamba-radix-cache-strategy",), HYBRID, False),
    ],
)
def test_ngram_is_ruled_out_on_a_hybrid_model_only_in_old_sglang(tag, flags, facts, ruled_out):
    engine = engine_for("sglang").knowing(Usage(dict.fromkeys(flags, ())))
    conflicts = engine.conflicts(launch(SGLANG, image=f"lmsysorg/sglang:{tag}"), facts)
    assert any(c.tests.keys() == {METHOD} and c.holds({METHOD: "ngram"}) for c in conflicts) is ruled_out


@pytest.mark.parametrize("style", ["docker", "eugr"])
def test_sglangs_compiled_kernels_are_kept_on_the_host(style):
    sglang, vllm = (conventions_of(replace(launch(command), style=style)).kernel_caches for command in (SGLANG, VLLM))
    assert sglang.items() - vllm.items() == {("/root/.cache/sglang", "~/.cache/sglang")}


def test_vllm_is_asked_for_each_replys_acceptance_only_if_it_speculates_and_lists_the_flag():
    flag, drafting = "--per-request-spec-decode-metrics", launch(f"{VLLM} -sc.method ngram")
    newer = engine_for("vllm").knowing(Usage({flag: ()}))
    assert newer.with_reply_metrics(drafting).argv == (*drafting.argv, flag, "summary")
    assert newer.with_reply_metrics(launch(VLLM)) == launch(VLLM)
    assert engine_for("vllm").with_reply_metrics(drafting) == drafting
