"""What vLLM refuses on a Spark, as read in the source of 0.23, 0.27 and 0.35."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from autotune.engines.base import ENV, SPECULATIVE, Conflict, Engine
from autotune.engines.checkpoint import Checkpoint
from autotune.engines.named import KV_DTYPE, method_name
from autotune.engines.values import truth, whole
from autotune.launch import Launch
from autotune.records import ModelFacts
from autotune.space import METHOD, NO_SPECULATION, PREFIX_CACHING, TOKENS, Settings, Value, looks_up

BATCH_TOKENS, SEQUENCES = "--max-num-batched-tokens", "--max-num-seqs"
_BACKENDS = ("--attention-backend", "--attention-config.backend", f"{ENV}VLLM_ATTENTION_BACKEND")
# The default tokens and sequences of a batch on a Spark: in 0.23, and in 0.35.
_DEFAULT_BATCHES = ((8192, 1024), (2048, 256))
_ROOMY_BATCH = 32768  # what DFlash's authors serve with
_HYBRID_BLOCK = 2100  # tokens; the largest attention block in owners' logs


def conflicts_of(engine: Engine, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
    yield from _of_the_cache(engine, launch, facts)
    yield from _of_methods(engine, launch)
    yield from _of_token_counts(engine, launch, facts)
    for knob in (f"{SPECULATIVE}rejection_sample_method", "--speculative-config.rejection_sample_method"):
        reason = "it accepts drafts that the model would not have written"
        yield Conflict({knob: lambda name: name in ("synthetic", "fly")}, reason, lossy=True)


def needs_fp8_cache(facts: ModelFacts) -> bool:
    return "deepseek_v4" in Checkpoint(facts).model_types


def _is_fp8(name: Value) -> bool:
    return "fp8" in str(name)


def _method_is(*names: str) -> Callable[[Value], bool]:
    return lambda method: method_name(method) in names


def _speculates(method: Value) -> bool:
    return method_name(method) != NO_SPECULATION


def _anything(value: Value) -> bool:
    return True


def _of_the_cache(engine: Engine, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
    checkpoint = Checkpoint(facts)
    backend = next((knob for knob in _BACKENDS if engine.value_of(launch, knob, facts)), _BACKENDS[0])
    other = "flashinfer" if str(engine.value_of(launch, backend, facts)).islower() else "FLASHINFER"
    yield Conflict(
        {backend: lambda name: str(name).lower() == "flash_attn", KV_DTYPE: _is_fp8},
        "FLASH_ATTN has no fp8 KV cache on the Spark's GPU",
        way_out=(backend, other),
    )
    methods = engine.dialect.choices("--spec-method")
    if methods and "dspark" not in methods:  # 0.23 has neither that method nor non-causal attention in FlashInfer
        reason = "in this version, no attention backend has both an fp8 KV cache and DFlash"
        yield Conflict({METHOD: _method_is("dflash"), KV_DTYPE: _is_fp8}, reason)
    if needs_fp8_cache(facts):
        yield Conflict({KV_DTYPE: lambda name: not _is_fp8(name)}, "this model's attention needs an fp8 KV cache")
    if checkpoint.quantisation == "fp8" or checkpoint.kv_dtype or checkpoint.may_declare_kv:
        yield Conflict({KV_DTYPE: lambda name: name == "fp8_e5m2"}, "fp8 checkpoints do not take an fp8_e5m2 cache")
    if checkpoint.is_hybrid:
        caching = {PREFIX_CACHING: lambda on: on is True}
        yield Conflict(
            {**caching, BATCH_TOKENS: lambda tokens: 0 < (whole(tokens) or 0) < _HYBRID_BLOCK},
            "a hybrid model's cache block must fit into one batch",
            way_out=(BATCH_TOKENS, _DEFAULT_BATCHES[0][0]),
        )
        yield Conflict(
            {**caching, "--enable-chunked-prefill": lambda on: truth(on) is False},
            "a hybrid model's prefix cache needs chunked prefill",
            way_out=("--enable-chunked-prefill", True),
        )


def _of_methods(engine: Engine, launch: Launch) -> Iterator[Conflict]:
    if engine.arguments(launch).has("--diffusion-config"):
        yield Conflict({METHOD: _speculates}, "a diffusion model already writes a block at a time")
    yield Conflict(
        {
            METHOD: lambda method: _speculates(method) and not looks_up(method_name(method)),
            "--pipeline-parallel-size": lambda stages: (whole(stages) or 1) > 1,
        },
        "up to 0.27 at least, a drafter cannot be split into pipeline stages",
    )
    yield Conflict(
        {METHOD: _method_is("ngram", "suffix"), "--async-scheduling": lambda on: truth(on) is True},
        "drafts that are looked up cannot be scheduled ahead",
        if_stated="--async-scheduling",
    )


def _of_token_counts(engine: Engine, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
    checkpoint = Checkpoint(facts)
    takes_any_count = "--disable-prefix-caching" in engine.dialect.usage.flags  # 0.35 has both, and 0.32 neither
    if (layers := checkpoint.mtp_layers) > 1 and not takes_any_count:
        yield Conflict(
            {METHOD: _method_is("mtp"), TOKENS: lambda tokens: _count(tokens) > layers and _count(tokens) % layers > 0},
            f"before 0.35, with {layers} MTP layers a larger token count must be a multiple of {layers}",
        )
    if block := checkpoint.count("dspark_block_size"):
        yield Conflict(
            {METHOD: _method_is("dspark"), TOKENS: lambda tokens: 0 < _count(tokens) < block},
            f"DSpark drafts at least its block of {block} tokens",
        )
    arguments = engine.arguments(launch)
    sizes = (
        arguments.text("--max-cudagraph-capture-size") or arguments.text("--cudagraph-capture-sizes") or ""
    ).split()
    if largest := max(map(_count, sizes), default=0):
        yield Conflict(
            {METHOD: _speculates, TOKENS: lambda tokens: _count(tokens) + 1 > largest},
            f"a step's tokens must fit the largest CUDA graph, which the recipe sets to {largest}",
        )
    yield Conflict(
        {METHOD: _method_is("dflash", "dspark"), TOKENS: _anything, SEQUENCES: _anything, BATCH_TOKENS: _anything},
        "each sequence's draft is taken from the batch's tokens, and none would be left",
        way_out=(BATCH_TOKENS, _ROOMY_BATCH),
        jointly=_drafts_fill_the_batch,
    )


def _count(value: Value) -> int:
    return whole(value) or 0


def _drafts_fill_the_batch(values: Settings) -> bool:
    if values[BATCH_TOKENS] is not None and not whole(values[BATCH_TOKENS]):
        return False  # such as 32k
    return any(
        (_count(values[TOKENS]) - 1) * (whole(values[SEQUENCES]) or sequences)
        >= (whole(values[BATCH_TOKENS]) or tokens)
        for tokens, sequences in _DEFAULT_BATCHES
    )
