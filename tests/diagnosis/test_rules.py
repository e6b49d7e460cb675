"""Each rule, from evidence that shows its cause and from evidence that only looks like it."""

import pytest

from autotune.diagnosis import Evidence, diagnose
from autotune.diagnosis.ceiling import bytes_per_step
from autotune.diagnosis.evidence import Drafts, Machine, Probed, Repeat
from autotune.engines import Counters, engine_for, read_counters
from autotune.records import ModelFacts
from tests.support.commands import DENSE, HYBRID, LLAMA, SGLANG, VLLM, launch

MTP = "-sc.method mtp -sc.num_speculative_tokens"
CONFIG = "Initializing a V1 LLM engine (v0.26.0) with config: enforce_eager={}, device_config=cuda, compilation_config="
DEFAULT_SIZES = CONFIG.format(False) + "{'cudagraph_capture_sizes': [1, 2, 4, 8, 16, 24]}"
SOCKET = "spark:9:9 [0] NCCL INFO Using network Socket\n"
CHANNEL = "spark:9:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/{}/0\n"
LOOP = "end in a loop"


def seen(command=VLLM, *, env=None, log="", facts=DENSE, **more):
    started = launch(command, env=env)
    engine = engine_for(started.engine)
    boot = engine.read_boot(started, seconds=0, log=log, pages={})
    return Evidence(engine, started, facts, log, boot=boot, **more)


def load(*running, **counters):
    return tuple(Counters(running=count, **counters) for count in running)


def at_a_url(**more):
    return Evidence(engine_for("vllm"), **more)


def probed(**found):
    return Probed(natural_flaws=frozenset({LOOP}), **found)


FAULTY = [
    ("eager", seen(f"{VLLM} --enforce-eager"), {"--enforce-eager": False}),
    ("eager", seen(f"{VLLM} -cc.cudagraph_mode none"), {"--compilation-config.cudagraph_mode": None}),
    ("eager", seen(f"{VLLM} -O0"), {"--optimization-level": None}),
    ("eager", seen(log=CONFIG.format(True)), {"--enforce-eager": False}),
    ("eager", seen(log=CONFIG.format(False) + "{'cudagraph_mode': <CUDAGraphMode.NONE: 0>}"), None),
    ("eager", seen(f"{SGLANG} --disable-cuda-graph"), {"--disable-cuda-graph": False}),
    ("eager", seen(f"{SGLANG} --disable-decode-cuda-graph"), {"--disable-decode-cuda-graph": False}),
    ("eager", seen(f"{SGLANG} --cuda-graph-backend-decode disabled"), {"--cuda-graph-backend-decode": None}),
    ("eager", seen(LLAMA, env={"GGML_CUDA_DISABLE_GRAPHS": "1"}), {"env.GGML_CUDA_DISABLE_GRAPHS": None}),
    # Of 3, 6, 9 and 18, vLLM keeps what 4 seats can fill, so their 12 tokens have no graph.
    (
        "graph_sizes",
        seen(f"{VLLM} {MTP} 2 --max-num-seqs 4", log=DEFAULT_SIZES),
        {"--cudagraph-capture-sizes": "1 2 3 4 6 8 9 12 16 32 64 128 256 512"},
    ),
    ("graph_sizes", seen(f"{VLLM} --cudagraph-capture-sizes 64"), {"--cudagraph-capture-sizes": "1 64"}),
    ("graph_sizes", seen(f"{SGLANG} --cuda-graph-max-bs 2", load=load(6)), {"--cuda-graph-max-bs": 6}),
    ("graph_sizes", seen(f"{SGLANG} --cuda-graph-max-bs-decode 2", load=load(6)), {"--cuda-graph-max-bs-decode": 6}),
    ("prefix_caching_off", seen(f"{LLAMA} --no-cache-prompt"), {"prefix_caching": True}),
    ("no_cache_hits", seen(probed=probed(repeat=Repeat(9000, 0, 4, 4, True))), None),
    ("no_cache_hits", at_a_url(probed=probed(repeat=Repeat(9000, None, 4, 3.9, True))), None),
    ("dead_drafter", at_a_url(probed=probed(drafts=Drafts(128, 380, 3, 0.02))), {"speculative_method": "none"}),
    (
        "dead_drafter",
        seen(f"{LLAMA} -md d.gguf", probed=probed(drafts=Drafts(128, 0, 0))),
        {"speculative_method": "none"},
    ),
    ("unused_mtp", seen(facts=HYBRID), {"speculative_method": "mtp"}),
    (
        "unused_mtp",
        seen(LLAMA, facts=ModelFacts(gguf={"qwen35.nextn_predict_layers": 1})),
        {"speculative_method": "mtp"},
    ),
    ("preemptions", seen(load=load(0, preemptions=9, requests=40)), {"kv_cache_dtype": "fp8_e4m3"}),
    ("preemptions", seen(f"{VLLM} --kv-cache-dtype fp8", load=load(0, preemptions=9, requests=40)), None),
    ("kv_pool_full", seen(load=load(3, 3, waiting=5, kv_usage=0.97)), {"kv_cache_dtype": "fp8_e4m3"}),
    ("queueing", at_a_url(load=load(2, 2, waiting=5, kv_usage=0.1)), {"--max-num-seqs": 8}),
    (
        "queueing",
        seen(f"{VLLM} --max-num-seqs 4", load=load(0, requests=50, request_s=900, queue_s=500)),
        {"--max-num-seqs": 8},
    ),
    ("broken_replies", seen(probed=probed(flaws=(LOOP,) * 3)), None),
    (
        "broken_replies",
        seen(f"{LLAMA} -ctk q4_0", probed=probed(overlap_flaws=("turn to !!!!", "turn to !!!!", None))),
        {"kv_cache_dtype": "f16"},
    ),
    ("failing_requests", seen(load=load(0, requests=40, failed_requests=6)), None),
    ("no_tool_parser", seen(probed=probed(call_as_text=True)), None),
    ("stuck_clock", seen(machine=Machine("NVIDIA GB10", slow_clock_mhz=812)), None),
    ("swapping", seen(machine=Machine(swapped_mib=900)), None),
    ("emulated_kernels", seen(log="INFO Using EmulationNvFp4LinearKernel for NVFP4 GEMM"), None),
    ("nccl_on_tcp", seen(log=SOCKET + CHANNEL.format("Socket")), None),
    ("nccl_on_tcp", seen(log=SOCKET + "spark:9:9 [0] NCCL INFO comm 0x1 rank 0 nRanks 2 nNodes 2 localRanks 1"), None),
]
SOUND = {
    "vLLM": seen(log=DEFAULT_SIZES),
    "SGLang": seen(SGLANG),
    "llama.cpp": seen(LLAMA),
    "nothing is known": Evidence(engine_for("unknown")),
    "eager is turned off": seen(f"{VLLM} --no-enforce-eager"),
    "sizes that fit": seen(f"{VLLM} {MTP} 4 --max-num-seqs 4 --cudagraph-capture-sizes 5 10 15 20", facts=HYBRID),
    "small graphs for one user": seen(f"{VLLM} --max-cudagraph-capture-size 4"),
    "a prompt under a block": seen(probed=probed(repeat=Repeat(480, 0, 1, 1, False))),
    "a quick reading that is not counted": at_a_url(probed=probed(repeat=Repeat(9000, None, 0.1, 0.1, True))),
    "a look-up that rarely drafts": seen(f"{VLLM} -sc.method ngram", probed=probed(drafts=Drafts(128, 12, 0, 0.0))),
    "a long block": at_a_url(probed=probed(drafts=Drafts(128, 1200, 45, 0.5))),
    "an MTP head, and speculation unknown": at_a_url(facts=HYBRID),
    "one old pre-emption": seen(load=load(0, preemptions=1, requests=5000)),
    "a moment's wait": at_a_url(load=(Counters(running=1, waiting=1), Counters(running=2, waiting=0))),
    "a wait behind long prompts": at_a_url(load=load(1, 2, 3, waiting=4, kv_usage=0.2)),
    "old waits with many seats": seen(load=load(0, requests=50, request_s=900, queue_s=500)),
    "a small model's own loops": seen(probed=probed(flaws=(LOOP, None, LOOP))),
    "Marlin": seen(log="Using MarlinNvFp4LinearKernel for NVFP4 GEMM"),
    "NCCL on one node": seen(log=SOCKET),
    "NCCL by RDMA": seen(log=SOCKET + CHANNEL.format("IB")),
}


@pytest.mark.parametrize(("cause", "evidence", "knobs"), FAULTY, ids=[cause for cause, *_ in FAULTY])
def test_a_cause_is_found_alone_and_its_knobs_can_be_written(cause, evidence, knobs):
    assert [(finding.cause, finding.set) for finding in diagnose(evidence)] == [(cause, knobs)]
    if knobs and evidence.launch and not evidence.log:
        assert evidence.engine.apply(evidence.launch, knobs, evidence.facts) != evidence.launch


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_server_has_no_finding(name):
    assert diagnose(SOUND[name]) == ()


def test_wrong_answers_come_before_slow_ones():
    evidence = seen(f"{VLLM} --enforce-eager", facts=HYBRID, probed=probed(flaws=(LOOP,) * 3))
    assert [finding.cause for finding in diagnose(evidence)] == ["broken_replies", "eager", "unused_mtp"]


def test_the_requests_history_is_read_from_vllms_page():
    page = """
        vllm:request_success_total{finished_reason="stop"} 30.0
        vllm:request_success_total{finished_reason="error"} 4.0
        vllm:e2e_request_latency_seconds_count{engine="0"} 34.0
        vllm:e2e_request_latency_seconds_sum{engine="0"} 700.2
        vllm:request_queue_time_seconds_sum{engine="0"} 250.4
    """
    found = read_counters(page)
    assert (found.requests, found.failed_requests, found.request_s, found.queue_s) == (34, 4, 700, 250)


def test_a_step_reads_all_of_a_dense_model_and_only_the_chosen_experts():
    assert bytes_per_step(ModelFacts(DENSE.config, size_bytes=10**10)) == 10**10
    # The shape of gpt-oss-120b, whose card gives 5.1 of 117 billion parameters as active.
    shape = {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "vocab_size": 201_088}
    config = {**shape, "num_local_experts": 128, "num_experts_per_tok": 4}
    assert bytes_per_step(ModelFacts(config, size_bytes=117 * 10**9)) == pytest.approx(5.1e9, rel=0.1)
    assert bytes_per_step(ModelFacts({"num_experts": 8}, size_bytes=10**10)) is None
