import json
import shlex

import pytest

from autotune.engines import Counters, engine_for, read_counters
from autotune.space import METHOD, TOKENS
from tests.support.commands import LLAMA, SGLANG, VLLM, launch

VLLM_LOG = """\
\x1b[0;36m(EngineCore pid=7)\x1b[0m INFO Initializing a V1 LLM engine (v0.23.0) with config: model='acme/tiny', \
speculative_config=SpeculativeConfig(method='mtp', model='acme/tiny', num_spec_tokens=2), dtype=torch.bfloat16, \
max_seq_len=65536, kv_cache_dtype=fp8, enable_prefix_caching=True
WARNING Unknown vLLM environment variable detected: VLLM_OLD
INFO Loading weights took 40.50 seconds
INFO Loading weights took 2.25 seconds
INFO torch.compile took 31.00 s in total
INFO GPU KV cache size: 1,197,336 tokens
"""
VLLM_METRICS = """\
# TYPE vllm:spec_decode_num_drafts_total counter
vllm:spec_decode_num_drafts_total{engine="0",model_name="a} b"} 60.0
vllm:spec_decode_num_drafts_total{engine="1",model_name="a} b"} 4e+01
vllm:spec_decode_num_drafts_created{engine="0"} 1.7e+09
vllm:spec_decode_num_draft_tokens_total 200.0
vllm:spec_decode_num_accepted_tokens_total 130.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{position="1"} 50.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 80.0
vllm:prefix_cache_queries_total 900.0
vllm:prefix_cache_hits_total NaN
vllm:cache_config_info{cache_dtype="fp8",enable_prefix_caching="False"} 1.0
"""


def boot(command, log="", pages=None, **fields):
    found = launch(command, **fields)
    return engine_for(found.engine).read_boot(found, seconds=9.0, log=log, pages=pages or {})


@pytest.mark.parametrize(
    ("start", "before", "after"),
    [
        (
            VLLM,
            "--host=0.0.0.0 --disable-log-stats",
            "--host=::1 --port 9 --enable-prompt-tokens-details --revision abc",
        ),
        (SGLANG, "--port 1", "--port 9 --host ::1 --enable-metrics --enable-cache-report --revision abc"),
        (LLAMA, "--metrics --port 1", "--metrics --port 9 --host ::1"),
        ("spark serve m", "--port 1", "--port 9 --host ::1"),
    ],
)
def test_a_trial_gets_its_own_address_metrics_and_the_pinned_revision(start, before, after):
    engine = engine_for(launch(start).engine)
    trial = engine.for_trial(launch(f"{start} {before}"), host="::1", port=9, revisions={"acme/tiny": "abc"})
    assert shlex.join(trial.argv) == f"{start} {after}"
    assert engine.port_of(trial) == 9


def test_the_key_and_memory_share_are_read_in_any_spelling():
    engine = engine_for("vllm")
    assert engine.api_key(launch(f"{VLLM} --api_key '${{ONE}}' '${{TWO}}'")) == "${ONE}"
    assert engine.api_key(launch(VLLM, env={"VLLM_API_KEY": "${KEY}"})) == "${KEY}"
    assert engine.memory_share(launch(f"{VLLM} --gpu-memory-util=0.70")) == 0.7
    assert engine.memory_share(launch(VLLM)) is None


def test_counters_sum_over_engines_and_leave_out_what_is_not_given():
    assert read_counters(VLLM_METRICS) == Counters(100, 200, 130, (80, 50), cache_queries=900)
    sglang = "sglang:prompt_tokens_total 50\nsglang:cached_tokens_total 20\nsglang:max_total_num_tokens 99"
    assert read_counters(sglang) == Counters(cache_queries=50, cache_hits=20, preemptions=0)
    assert read_counters("<html>404 not found</html>") == Counters()


@pytest.mark.parametrize(
    ("engine", "names", "expected"),
    [
        ("vllm", "num_preemptions_total num_requests_running num_requests_waiting kv_cache_usage_perc", (7, 4, 3, 0.5)),
        ("sglang", "num_retracted_requests_total num_running_reqs num_queue_reqs token_usage", (7, 4, 3, 0.5)),
        ("sglang", "other num_running_reqs num_queue_reqs token_usage", (0, 4, 3, 0.5)),
        ("llamacpp", "other requests_processing requests_deferred other", (None, 4, 3, None)),
    ],
)
def test_preemptions_and_the_queue_are_read_under_each_engines_names(engine, names, expected):
    lines = [f"{engine}:{name} {value}" for name, value in zip(names.split(), (7, 4, 3, 0.5), strict=True)]
    found = read_counters("\n".join(lines))
    assert (found.preemptions, found.running, found.waiting, found.kv_usage) == expected


def test_sglangs_accepted_tokens_follow_from_its_count_of_steps():
    page = "sglang:generation_tokens_total 202\nsglang:num_requests_total 2\n"
    assert read_counters(page).accepted_tokens is None
    assert read_counters(f"{page}sglang:spec_verify_calls_total 80").accepted_tokens == 120


ENGINE_LINE = "Initializing a V1 LLM engine (v0.32.0) with config: model='acme/tiny', device_config=%s\n"


@pytest.mark.parametrize(
    ("command", "log", "seats"),
    [
        (VLLM, ENGINE_LINE % "cuda", 256),
        (VLLM, ENGINE_LINE % "cpu", 128),
        (f"{VLLM} --max_num_seqs=8 -dp 2", "", 16),
        (f"{VLLM} --max-num-seqs 8 --max-num-active-seqs 2", "", 2),
        (f"{VLLM} --config serve.yaml", "non-default args: {'port': 1, 'max_num_seqs': 6}", 6),
        (SGLANG, "max_prefill_tokens=16384, max_running_requests=48, context_len=4096", 48),
        (f"{SGLANG} --max-running-requests 4", "", 4),
        (SGLANG, "", None),
        (LLAMA, "srv load_model: initializing slots, n_slots = 4", 4),
    ],
)
def test_seats_come_from_the_command_the_log_or_the_default(command, log, seats):
    assert boot(command, log).seats == seats


@pytest.mark.parametrize(
    ("command", "log", "varies"),
    [
        (f"{VLLM} -sc.method ngram", "", False),
        (f"{VLLM} -sc.method ngram -sc.num_speculative_tokens_per_batch_size '[[1,4,3],[5,64,0]]'", "", True),
        (f"{VLLM} -sc.method dspark -sc.enable_adaptive_verification false", "", False),
        (VLLM, "non-default args: {'speculative_config': {'method': 'mtp', 'disable_by_batch_size': 4}}", True),
        (f"{SGLANG} --speculative-algorithm NEXTN", "server_args={'speculative_adaptive': False}", False),
        (f"{SGLANG} --speculative-algorithm NEXTN --speculative-adaptive", "", True),
    ],
)
def test_a_boot_says_whether_drafting_follows_the_size_of_the_batch(command, log, varies):
    assert boot(command, log).drafts_by_batch_size is varies


@pytest.mark.parametrize(
    "line",
    [
        "server_args=ServerArgs(dtype='auto', disable_radix_cache=True, speculative_algorithm=None, tp_size=1)",
        "server_args={'dtype': 'auto', 'disable_radix_cache': True, 'speculative_algorithm': None, 'tp_size': 1}",
    ],
)
def test_sglangs_arguments_are_read_from_its_log_in_both_forms(line):
    assert boot(SGLANG, line).resolved == {"dtype": "auto", "prefix_caching": False, METHOD: "none"}


def test_vllm_reports_what_it_resolved_and_the_knobs_that_it_ignored():
    command = f"{VLLM} --enable-prefix-caching --kv-cache-dtype fp8_e4m3 -sc.method qwen3_5_mtp -sc.{TOKENS} 2"
    found = boot(command, VLLM_LOG, {"/metrics": VLLM_METRICS}, env={"VLLM_OLD": "1"})
    assert (found.version, found.context_tokens, found.kv_capacity_tokens) == ("0.23.0", 65536, 1_197_336)
    assert found.phases_s == {"weights": 42.75, "compile": 31.0}
    assert found.resolved == {
        "dtype": "bfloat16",
        "kv_cache_dtype": "fp8",
        "prefix_caching": False,
        METHOD: "mtp",
        TOKENS: 2,
    }
    assert found.no_effect.keys() == {"prefix_caching", "env.VLLM_OLD"}


PINNED = "INFO [cuda.py:446] Using AttentionBackendEnum.FLASHINFER backend.\n"
CHOSEN = "INFO [cuda.py:506] Using FLASH_ATTN attention backend out of potential backends: ['FLASH_ATTN'].\n"
VISION = "INFO [cuda.py:415] Using backend AttentionBackendEnum.TORCH_SDPA for vit attention\n"
TABLE = "INFO [utils.py:415]   attention |    30 | FLASHINFER              | model.layers.[0-29].self_attn.attn\n"


@pytest.mark.parametrize(
    ("log", "backend"), [(VISION + PINNED + CHOSEN, "FLASHINFER"), (TABLE, "FLASHINFER"), (CHOSEN, "FLASH_ATTN")]
)
def test_the_attention_backend_is_the_models_and_not_its_drafters(log, backend):
    found = boot(f"{VLLM} --attention-backend flashinfer", log)
    assert found.resolved["--attention-backend"] == backend
    assert ("--attention-backend" in found.no_effect) is (backend != "FLASHINFER")


def test_a_quiet_vllm_still_tells_its_kv_capacity_and_a_joint_compile_phase_is_read():
    metrics = 'vllm:cache_config_info{cache_dtype="auto",kv_cache_size_tokens="11648"} 1.0'
    found = boot(
        VLLM, "torch.compile and initial profiling/warmup run together took 41.50 s in total", {"/metrics": metrics}
    )
    assert (found.kv_capacity_tokens, found.phases_s) == (11648, {"compile": 41.5})


@pytest.mark.parametrize(
    ("command", "added"),
    [
        (f"{VLLM} --tokenizer acme/words", "--tokenizer-revision main --revision abc"),
        (f"{VLLM} -sc.method mtp", "--revision abc --speculative-config.revision abc"),
        (f"{VLLM} -sc.method ngram", "--revision abc"),
        (f"{VLLM} --hf-config-path acme/other", ""),
        (f"{SGLANG} --tokenizer-path acme/words", ""),
    ],
)
def test_the_models_commit_reaches_its_mtp_head_and_no_other_repository(command, added):
    engine = engine_for(launch(command).engine)
    unpinned, pinned = (
        engine.for_trial(launch(command), host="::1", port=9, revisions=revisions).argv
        for revisions in ({}, {"acme/tiny": "abc"})
    )
    assert pinned == (*unpinned, *added.split())


def test_sglangs_graph_captures_are_timed_in_every_form_of_their_line():
    endings = ("Time elapsed: 1.00 s.", "elapsed=2.00 s, mem usage=1 GB", "bs=[1, 2], elapsed=4.00 s, mem usage=1 GB")
    assert boot(SGLANG, "".join(f"Capture CUDA graph end. {end}\n" for end in endings)).phases_s == {"graphs": 7}


def test_sglang_reports_a_radix_cache_that_it_turned_off():
    info = {
        "disable_radix_cache": True,
        "speculative_algorithm": "EAGLE",
        "speculative_num_steps": 2,
        "version": "1.0.1",
    }
    info |= {"model_path": "acme/tiny", "speculative_draft_model_path": "acme/tiny", "max_total_num_tokens": 5000}
    command = f"{SGLANG} --speculative-algorithm NEXTN --speculative-num-steps 2"
    found = boot(command, "Load weight end. elapsed=12.50 s, type=X", {"/get_server_info": json.dumps(info)})
    assert (found.version, found.kv_capacity_tokens, found.phases_s) == ("1.0.1", 5000, {"weights": 12.5})
    assert found.no_effect == {"prefix_caching": "true was asked for, and the server runs with false"}


@pytest.mark.parametrize("command", [VLLM, SGLANG, LLAMA, "other"])
@pytest.mark.parametrize("page", ["", "[1]", "<html>", '{"total_slots": [], "version": null}'])
def test_a_server_that_says_nothing_useful_gives_no_figures(command, page):
    found = boot(command, "\x00 noise", dict.fromkeys(engine_for(launch(command).engine).info_paths, page))
    assert (found.version, found.kv_capacity_tokens, found.resolved, found.no_effect) == (None, None, {}, {})
