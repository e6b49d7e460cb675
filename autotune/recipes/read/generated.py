"""The command that sparkrun builds from `defaults` when a recipe has none, written as a template."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.recipes.read.template import as_text


@dataclass(frozen=True)
class Runtime:
    """`keys` lists the defaults that become flags, in order; `a_b` is `--a-b` unless `=FLAG` follows it.

    `?` marks a switch, `!` one whose false is written `--no-...`, and `~` one that only has that form.
    """

    image: str
    program: str | None = None
    keys: str = ""
    platform: Mapping[str, object] = field(default_factory=dict)  # what sparkrun supplies on a Spark
    synonyms: Mapping[str, str] = field(default_factory=dict)
    passes_other_keys: bool = False


RUNTIMES = {
    "vllm": Runtime(
        "ghcr.io/spark-arena/dgx-vllm-eugr-nightly-tf5:latest",
        "vllm serve {model}",
        """model_revision=--revision tensor_parallel=-tp port host gpu_memory_utilization max_model_len
        max_num_batched_tokens max_num_seqs served_model_name dtype quantization ?enforce_eager !enable_prefix_caching
        ?trust_remote_code pipeline_parallel=-pp data_parallel=--data-parallel-size kv_cache_dtype otlp_traces_endpoint
        api_key attention_backend load_format reasoning_parser tool_call_parser chat_template speculative_config
        tokenizer_mode mm_encoder_tp_mode block_size seed ?enable_auto_tool_choice !enable_chunked_prefill
        !async_scheduling generation_config hf_overrides compilation_config attention_config model_loader_extra_config
        default_chat_template_kwargs limit_mm_per_prompt mm_processor_cache_gb kv_cache_memory_bytes
        max_cudagraph_capture_size long_prefill_token_threshold mamba_cache_mode mamba_cache_dtype
        mamba_ssm_cache_dtype reasoning_parser_plugin media_io_kwargs video_pruning_rate allowed_local_media_path
        prefix_match_unit ?enable_mamba_shared_prefix_checkpoint safetensors_load_strategy moe_backend
        ?enable_prompt_tokens_details ?enable_force_include_usage ?enable_request_id_headers
        !enable_flashinfer_autotune linear_backend gdn_prefill_backend gdn_decode_kernel kda_prefill_backend
        mamba_backend recurrent_checkpoint_policy prefix_cache_retention_interval engram_config dcp_comm_backend
        prefill_policy prefill_compute_share prefill_compute_half_life prefill_schedule_interval max_parallel_prefills
        decode_refill_target !scheduler_reserve_full_isl jit_monitor_mode ?disable_custom_all_reduce""",
        {"gpu_memory_utilization": 0.8},
    ),
    "sglang": Runtime(
        "scitrera/dgx-spark-sglang:latest",
        "sglang serve --model-path {model}",
        """tensor_parallel=--tp-size port host pipeline_parallel=--pp-size expert_parallel=--ep-size
        ?enable_dp_attention gpu_memory_utilization=--mem-fraction-static max_model_len=--context-length
        max_num_seqs=--max-running-requests served_model_name dtype quantization ?trust_remote_code
        chunked_prefill=--chunked-prefill-size kv_cache_dtype tokenizer_path api_key attention_backend load_format
        revision model_type max_total_tokens random_seed reasoning_parser tool_call_parser mm_feature_transport
        speculative_algorithm speculative_draft_model_path speculative_draft_model_revision speculative_num_steps
        speculative_eagle_topk speculative_num_draft_tokens speculative_dspark_block_size cuda_graph_bs
        cuda_graph_max_bs cuda_graph_max_bs_decode torch_compile_max_bs num_continuous_decode_steps fp8_gemm_backend
        fp4_gemm_backend moe_runner_backend mamba_ssm_dtype mamba_full_memory_ratio ?enable_torch_compile
        ?disable_radix_cache ?disable_prefill_cuda_graph ?enable_decoder_swa_bounded_replay""",
        {"gpu_memory_utilization": 0.8},
        {"speculative_draft_model_path": "speculative_draft_model"},
    ),
    "llama_cpp": Runtime(
        "scitrera/dgx-spark-llama-cpp:latest",
        "llama-server -hf {model}",
        """port host ctx_size n_gpu_layers parallel threads chat_template reasoning_format split_mode
        served_model_name=--alias api_key top_p top_k temperature=--temp min_p presence_penalty ?cont_batching
        ?no_webui ?jinja flash_attn ~webui ~mmap""",
        {"mmap": False, "split_mode": "layer"},
        {"ctx_size": "max_model_len"},
    ),
    "atlas": Runtime(
        "azeezish/atlas-gb10:latest",
        "spark serve {model}",
        """port host tensor_parallel=--tp-size gpu_memory_utilization max_model_len=--max-seq-len
        max_num_batched_tokens=--max-prefill-tokens served_model_name=--model-name api_key=--auth-token
        ?enable_prefix_caching ?speculative ?self_speculative ?ngram_speculative ?dflash ?disable_thinking
        ?high_speed_swap ?require_auth ?adaptive_sampling ?no_fast_load ?no_tui""",
        passes_other_keys=True,
    ),
    "trtllm": Runtime(
        "nvcr.io/nvidia/tensorrt-llm/release:latest",
        "trtllm-serve {model}",
        """backend port host tensor_parallel=--tp_size pipeline_parallel=--pp_size expert_parallel=--ep_size
        max_num_tokens=--max_num_tokens max_batch_size=--max_batch_size max_model_len=--max_seq_len tokenizer
        kv_cache_free_gpu_memory_fraction=--kv_cache_free_gpu_memory_fraction ?trust_remote_code=--trust_remote_code""",
        {"backend": "pytorch"},
    ),
    "modular-max": Runtime("modular/max-nvidia-full:latest"),
    "tokenary": Runtime("scitrera/tokenary:latest"),
}
_IMPLIED = ("model", "resolved_model_path", "model_revision", "pipeline_parallel", "data_parallel")


def is_true(value: object) -> bool:
    return str(value).strip().lower() in ("true", "yes", "y", "t", "on", "1")


def default_names(runtime: Runtime) -> set[str]:
    """The defaults that reach a generated command."""
    return {entry.lstrip("?!~").partition("=")[0] for entry in runtime.keys.split()} | {*runtime.synonyms.values()}


def generate(runtime: Runtime, stated: Mapping[str, object]) -> str:
    """A template with a placeholder for each value that the recipe states."""
    values = {**runtime.platform, **{name: value for name, value in stated.items() if value is not None}}
    model = str(values.get("model"))
    program = runtime.program or ""
    if model.lower().endswith(".gguf") or "/" not in model:
        program = program.replace("-hf", "-m")
    if model.startswith(("/", "~", ".")) or ":" in model:
        values.pop("model_revision", None)
    lines = [program]
    unlisted = [name for name in values if name not in {*default_names(runtime), *_IMPLIED}]
    for entry in runtime.keys.split() + (unlisted if runtime.passes_other_keys else []):
        name, _, flag = entry.lstrip("?!~").partition("=")
        flag = flag or "--" + name.replace("_", "-")
        name = name if name in values else runtime.synonyms.get(name, name)
        if name in values:
            lines += _words(entry[0], flag, name, values[name], is_stated=stated.get(name) is not None)
    return " \\\n  ".join(lines) + "\n"


def _words(kind: str, flag: str, name: str, value: object, *, is_stated: bool) -> list[str]:
    if kind in "?!" and is_true(value):
        return [flag]
    if kind in "?!~":
        return [f"--no-{flag[2:]}"] if kind != "?" and not is_true(value) else []
    if name == "flash_attn" and isinstance(value, bool):
        return [f"{flag} {'on' if value else 'off'}"]
    if isinstance(value, bool):
        return [f"{flag} {str(value).lower()}"]
    if not is_stated:
        return [f"{flag} {shlex.quote(as_text(value))}"]
    return [f"{flag} '{{{name}}}'" if as_text(value).lstrip().startswith(("{", "[")) else f"{flag} {{{name}}}"]
