"""The decode speed that memory bandwidth allows: a step cannot be faster than reading the weights that it uses."""

from __future__ import annotations

from autotune.engines.checkpoint import Checkpoint
from autotune.engines.values import whole
from autotune.records import ModelFacts

GB10_BYTES_PER_S = 273e9  # NVIDIA's rating
# Each size under its names in config.json, then under the end of its key in a GGUF header.
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", ".expert_count")
_USED = ("num_experts_per_tok", "top_k_experts", "moe_top_k", ".expert_used_count")
_EXPERT_WIDTH = ("moe_intermediate_size", "intermediate_size", ".expert_feed_forward_length", ".feed_forward_length")
_WIDTH = ("hidden_size", ".embedding_length")
_LAYERS = ("num_hidden_layers", ".block_count")
_VOCABULARY = ("vocab_size", ".vocab_size")


def bytes_per_step(facts: ModelFacts) -> float | None:
    """Estimate the bytes of weights that one stream's step reads; None if the model's size or shape is not known."""
    if not facts.size_bytes or not (facts.config or facts.gguf):
        return None
    experts, used, expert_width, width, layers, vocabulary = (
        _size(facts, keys) for keys in (_EXPERTS, _USED, _EXPERT_WIDTH, _WIDTH, _LAYERS, _VOCABULARY)
    )
    if experts <= 1:
        return facts.size_bytes
    if not (used and expert_width and width and layers):
        return None
    # In parameters: attention's four matrices and the output layer are always read, and an expert's three if chosen.
    always = layers * 4 * width**2 + vocabulary * width
    expert = layers * 3 * width * expert_width
    return facts.size_bytes * (always + used * expert) / (always + experts * expert)


def _size(facts: ModelFacts, keys: tuple[str, ...]) -> int:
    checkpoint, header = Checkpoint(facts), facts.gguf or {}
    for key in keys:
        in_header = next((value for name, value in header.items() if name.endswith(key)), None)
        if size := whole(in_header) or checkpoint.count(key):
            return size
    return 0
