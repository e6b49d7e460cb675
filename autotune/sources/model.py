"""`org/model`: a plain recipe to start from, sized for one Spark."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from autotune.errors import HostUnavailable, InputError
from autotune.hosts.host import open_host
from autotune.launch import Launch
from autotune.launchers import model_facts
from autotune.records import ModelFacts, Source
from autotune.sources.notes import NOTE

MODEL_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)

_GIB = 1 << 30
_SPARK_GIB = 119.0  # what Linux reports of its 128 GB
_LARGEST_SHARE = 0.85  # the rest is the system's: the GPU has no memory of its own
_UNSIZED_SHARE = 0.7  # usual in owners' recipes
_WORKING_GIB = 8.0  # activations, CUDA graphs and a drafter
_CONTEXT_TOKENS = 65536  # enough for a coding agent
_LEAST_CONTEXT_TOKENS = 4096
_CACHED_CONTEXTS = 4  # room for a few conversations at once, where there is memory for it
_USUAL_TOKEN_BYTES = 256 << 10  # 16-bit KV of a dense 32B model, where the config does not tell
_VLLM_IMAGE = "ghcr.io/spark-arena/dgx-vllm-eugr-nightly:latest"  # the commonest published one in owners' recipes
_LLAMA_IMAGE = "ghcr.io/ggml-org/llama.cpp:server-cuda13"
# By the model's type and name: vLLM's parsers of its tool calls and of its reasoning. The first match counts.
_PARSERS = (
    (r"qwen3.*coder", "qwen3_coder", None),
    (r"qwen3_5", "qwen3_xml", "qwen3"),
    (r"qwen3.*instruct|qwen2", "hermes", None),
    (r"qwen3", "hermes", "qwen3"),
    (r"gpt_oss", "openai", "openai_gptoss"),
    (r"gemma4", "gemma4", "gemma4"),
    (r"minimax_m2", "minimax_m2", "minimax_m2"),
)


def starting_recipe(name: str, host: str, *, must_be_known: bool) -> Source | None:
    facts = _facts(name, host)
    if must_be_known and not facts.files:
        return None
    weights = [file for file in facts.files if file.endswith((".safetensors", ".gguf"))]
    if weights and ":" not in name:
        is_gguf = all(file.endswith(".gguf") for file in weights)
    else:
        is_gguf = ":" in name or name.lower().endswith("-gguf")
    context_tokens, share = _fitted(name, facts)
    notes = [f"This is a starting recipe for {name} on one Spark. Choose another image with --set image=NAME."]
    if facts.size_bytes is None:
        notes.append(
            f"{name} is no file here, and neither the host's cache nor Hugging Face told its size, so it may not fit. "
            "Check the name; a gated model needs HF_TOKEN."
        )
    if is_gguf:
        kind = ["runtime: llama-cpp", f"container: {_LLAMA_IMAGE}", "executor_config:", '  entrypoint: ""']
        defaults = [f"ctx_size: {context_tokens}"]
        command = ["/app/llama-server -hf {model}", "--ctx-size {ctx_size}", "--n-gpu-layers 999", "--jinja"]
    else:
        kind = ["runtime: vllm", f"container: {_VLLM_IMAGE}"]
        defaults = [f"max_model_len: {context_tokens}", f"gpu_memory_utilization: {share:g}"]
        command = ["vllm serve {model}", "--max-model-len {max_model_len}"]
        command += ["--gpu-memory-utilization {gpu_memory_utilization}", "--enable-prefix-caching"]
        parsers = _parser_flags(name, facts.config or {})
        command += parsers
        if not parsers:
            notes.append("It names no tool-call parser, since none is known for this model. An agent needs one.")
    lines = [
        *(NOTE + note for note in notes),
        'recipe_version: "2"',
        f'model: "{name}"',
        *kind,
        "max_nodes: 1",
        "defaults:",
        *(f"  {line}" for line in ("host: 127.0.0.1", "port: 8000", *defaults)),
        "command: |",
        "  " + " \\\n    ".join([command[0], "--host {host} --port {port}", *command[1:]]),
    ]
    return Source(name, "\n".join(lines) + "\n", form="recipe")


def _facts(name: str, host: str) -> ModelFacts:
    with suppress(HostUnavailable), open_host(host) as machine:
        return model_facts(machine, Launch("vllm", "sparkrun", None, ("vllm", "serve", name), model=name))
    return ModelFacts()


def _fitted(name: str, facts: ModelFacts) -> tuple[int, float]:
    """The longest usual context that fits, and the share of memory that it takes."""
    config = {**(facts.config or {}), **((facts.config or {}).get("text_config") or {})}
    trained = (value for key, value in (facts.gguf or {}).items() if key.endswith(".context_length"))
    context_tokens = min(_CONTEXT_TOKENS, _whole(config, "max_position_embeddings") or next(trained, _CONTEXT_TOKENS))
    if facts.size_bytes is None:
        return context_tokens, _UNSIZED_SHARE
    weights_gib, token_gib = facts.size_bytes / _GIB, _token_bytes(config) / _GIB
    free_gib = _SPARK_GIB * _LARGEST_SHARE - _WORKING_GIB - weights_gib
    while context_tokens * token_gib > free_gib and context_tokens > _LEAST_CONTEXT_TOKENS:
        context_tokens //= 2
    if context_tokens * token_gib > free_gib:
        raise InputError(
            f"{name} does not fit one Spark: its weights take {weights_gib:.0f} GiB, and there is room for about "
            f"{_SPARK_GIB * _LARGEST_SHARE - _WORKING_GIB:.0f}. Name a smaller quantisation of it, or give a recipe "
            "for several nodes with --launcher sparkrun."
        )
    wanted_gib = weights_gib + _WORKING_GIB + _CACHED_CONTEXTS * context_tokens * token_gib
    return context_tokens, min(_LARGEST_SHARE, math.ceil(20 * wanted_gib / _SPARK_GIB) / 20)


def _token_bytes(config: Mapping[str, Any]) -> int:
    """Of 16-bit KV cache. Layers with a sliding window or a fixed state do not grow with the context."""
    layers = list(config.get("layer_types") or ()).count("full_attention") or _whole(config, "num_hidden_layers")
    if rank := _whole(config, "kv_lora_rank"):
        values = rank + _whole(config, "qk_rope_head_dim")
    else:
        heads = _whole(config, "num_attention_heads")
        head_size = _whole(config, "head_dim") or _whole(config, "hidden_size") // max(1, heads)
        values = 2 * (_whole(config, "num_key_value_heads") or heads) * head_size
    return 2 * layers * values or _USUAL_TOKEN_BYTES


def _whole(config: Mapping[str, Any], key: str) -> int:
    value = config.get(key)
    return value if isinstance(value, int) and value > 0 else 0


def _parser_flags(name: str, config: Mapping[str, Any]) -> list[str]:
    described = f"{config.get('model_type')} {name.partition('/')[2]}".lower()
    for pattern, tools, reasoning in _PARSERS:
        if re.match(pattern, described):
            flags = [f"--enable-auto-tool-choice --tool-call-parser {tools}"]
            return [*flags, f"--reasoning-parser {reasoning}"] if reasoning else flags
    return []
