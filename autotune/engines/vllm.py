"""vLLM."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from autotune.engines.arguments import Arguments, Syntax
from autotune.engines.base import ENV, SPECULATIVE, Conflict, Speculation
from autotune.engines.checkpoint import Checkpoint, dtype_name
from autotune.engines.metrics import Metrics
from autotune.engines.named import DTYPE, KV_DTYPE, first, method_name, phases, speculating
from autotune.engines.torch_engine import TorchEngine
from autotune.engines.values import json_object, truth, whole
from autotune.errors import InputError
from autotune.recipes.launch import Launch
from autotune.records import Boot, ModelFacts
from autotune.space import METHOD, NO_SPECULATION, PREFIX_CACHING, TOKENS, Settings, Value

_CONFIG = "--speculative-config"
_PREFIX = "--enable-prefix-caching"
# Giving a key both in the JSON and by its own flag is an error.
_KEY_FLAGS = {"method": "--spec-method", "model": "--spec-model", TOKENS: "--spec-tokens"}
_BACKENDS = ("--attention-backend", "--attention-config.backend", f"{ENV}VLLM_ATTENTION_BACKEND")
_HYBRIDS_CACHE_FROM = 28  # the minor version

_SINGLE = """
    --attention-backend --attention-config --block-size --chat-template --code-revision --compilation-config --config
    --config-format --convert --data-parallel-size --default-chat-template-kwargs --distributed-executor-backend
    --download-dir --dtype --generation-config --gpu-memory-utilization --hf-overrides --host --kv-cache-dtype
    --kv-cache-memory-bytes --limit-mm-per-prompt --load-format --mamba-block-size --mamba-cache-dtype
    --mamba-cache-mode --mamba-ssm-cache-dtype --max-cudagraph-capture-size --max-logprobs --max-model-len
    --max-num-batched-tokens --max-num-seqs --model --moe-backend --optimization-level --override-generation-config
    --pipeline-parallel-size --port --quantization --reasoning-parser --reasoning-parser-plugin --revision --runner
    --seed --spec-method --spec-model --spec-tokens --speculative-config --ssl-certfile --ssl-keyfile --stream-interval
    --task --tensor-parallel-size --tokenizer --tokenizer-mode --tokenizer-revision --tool-call-parser --uds
"""
_OFF_BY_DEFAULT = """
    --calculate-kv-scales --disable-log-stats --enable-auto-tool-choice --enable-expert-parallel
    --enable-prompt-tokens-details --enforce-eager --language-model-only --trust-remote-code
"""
_PHASES = {
    "weights": r"Loading weights took SECONDS seconds",
    "compile": r"torch\.compile (?:took|takes) SECONDS s in total",
    "graphs": r"Graph capturing finished in SECONDS secs",
    "engine": r"init engine \(profile, create kv cache, warmup model\) took SECONDS",
}


class Vllm(TorchEngine):
    syntax = Syntax(
        program=r"serve|vllm\.entrypoints\.\S+",
        single=frozenset(_SINGLE.split()),
        several=frozenset({"--served-model-name", "--cudagraph-capture-sizes", "--api-key", "--lora-modules"}),
        switches={
            **dict.fromkeys(_OFF_BY_DEFAULT.split(), False),
            **dict.fromkeys((_PREFIX, "--enable-chunked-prefill", "--async-scheduling")),
        },
        aliases={
            "-tp": "--tensor-parallel-size",
            "-pp": "--pipeline-parallel-size",
            "-dp": "--data-parallel-size",
            "-ep": "--enable-expert-parallel",
            "-q": "--quantization",
            "-sc": _CONFIG,
            "-cc": "--compilation-config",
            "-ac": "--attention-config",
            "-O": "--optimization-level",
            "--device-memory-utilization": "--gpu-memory-utilization",
        },
        attached=("-O",),
        prefixes=True,
        dotted=True,
        negates_all=True,
        never_negated=frozenset({"--disable-log-stats"}),
    )
    info_paths = ("/version", "/v1/models", "/metrics")
    key_variable = "VLLM_API_KEY"
    own_spellings = frozenset({"half", "float", "fp8"})
    named_flags: ClassVar[Mapping[str, str]] = {
        "--dtype": DTYPE,
        "--kv-cache-dtype": KV_DTYPE,
        _PREFIX: PREFIX_CACHING,
        _CONFIG: METHOD,
    }
    trial_flags: ClassVar[Settings] = {
        "--enable-prompt-tokens-details": True,
        **dict.fromkeys(("--disable-log-stats", "--uds", "--ssl-keyfile", "--ssl-certfile")),
    }

    def _model(self, arguments: Arguments) -> str | None:
        return arguments.text("--model") or next(iter(arguments.positionals), None)

    def _get(self, launch: Launch, knob: str, facts: ModelFacts) -> Value:
        if knob != PREFIX_CACHING:
            return super()._get(launch, knob, facts)
        arguments, checkpoint = self.arguments(launch), Checkpoint(facts)
        if arguments.has(_PREFIX) or arguments.has("--config"):
            return arguments.switch(_PREFIX)
        minor = whole(first(r"vllm[^:]*:(?:.*-)?v?0\.(\d+)\.\d", launch.image or ""))
        if (checkpoint.known and not checkpoint.is_hybrid) or (minor or 0) >= _HYBRIDS_CACHE_FROM:
            return True
        return False if checkpoint.is_hybrid and minor else None

    def _set(self, launch: Launch, knob: str, value: Value, facts: ModelFacts) -> Launch:
        if knob != PREFIX_CACHING:
            return super()._set(launch, knob, value, facts)
        arguments = self.arguments(launch)
        arguments.set(_PREFIX, value)
        if value is False:
            arguments.remove("--mamba-block-size")  # rejected without the cache
        return arguments.launch()

    def speculation(self, launch: Launch) -> Speculation | None:
        arguments = self.arguments(launch)
        method, drafter, tokens = (arguments.text(self._speculative_flag(arguments, key)) for key in _KEY_FLAGS)
        if not (method or drafter or arguments.has(_CONFIG)):
            return None
        if not method and drafter in ("ngram", "[ngram]"):
            method, drafter = "ngram", None
        guess = first(r"(eagle3|eagle(?=-)|dflash)", drafter.lower()) or "draft_model" if drafter else "mtp"
        return speculating(method or guess, whole(tokens), drafter)

    def _speculative_flag(self, arguments: Arguments, knob: str) -> str:
        key = knob.removeprefix(SPECULATIVE).replace("-", "_")
        if key in _KEY_FLAGS and arguments.has(_KEY_FLAGS[key]):
            return _KEY_FLAGS[key]
        document = arguments.document(_CONFIG)
        if document is None and key in _KEY_FLAGS and any(map(arguments.has, _KEY_FLAGS.values())):
            return _KEY_FLAGS[key]
        return f"{_CONFIG}.{next((own for own in document or () if own.replace('-', '_') == key), key)}"

    def _set_method(self, arguments: Arguments, method: str | None) -> None:
        arguments.remove(*_KEY_FLAGS.values())
        if method is None:
            arguments.remove(_CONFIG)
        else:
            own_name = method.endswith("_mtp") and method != "draft_mtp"
            arguments.set_document(_CONFIG, {"method": method if own_name else method_name(method)})

    def _set_tokens(self, arguments: Arguments, method: str, tokens: int) -> None:
        self._set_speculative(arguments, TOKENS, tokens)

    def _set_speculative(self, arguments: Arguments, knob: str, value: Value) -> None:
        if arguments.has(_CONFIG) and arguments.document(_CONFIG) is None:
            raise InputError(
                f"The recipe's {_CONFIG} is not a JSON object: {arguments.get(_CONFIG)!r}. Write it as in "
                """'{"method": "mtp", "num_speculative_tokens": 2}'."""
            )
        super()._set_speculative(arguments, knob, value)

    def conflicts(self, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
        yield from super().conflicts(launch, facts)
        backend = next((knob for knob in _BACKENDS if self.value_of(launch, knob, facts)), _BACKENDS[0])
        other = "flashinfer" if str(self.value_of(launch, backend, facts)).islower() else "FLASHINFER"
        yield Conflict(
            {backend: lambda name: str(name).lower() == "flash_attn", KV_DTYPE: lambda name: "fp8" in str(name)},
            "FLASH_ATTN has no fp8 KV cache on the Spark's GPU",
            way_out=(backend, other),
        )
        if (layers := Checkpoint(facts).mtp_layers) > 1:
            yield Conflict(
                {
                    METHOD: lambda method: method_name(method) == "mtp",
                    TOKENS: lambda tokens: isinstance(tokens, int) and tokens > layers and tokens % layers > 0,
                },
                f"with {layers} MTP layers, a larger token count must be a multiple of {layers}",
            )
        for knob in (f"{SPECULATIVE}rejection_sample_method", f"{_CONFIG}.rejection_sample_method"):
            reason = "it accepts drafts that the model would not have written"
            yield Conflict({knob: lambda name: name in ("synthetic", "fly")}, reason, lossy=True)

    def _read_boot(self, launch: Launch, boot: Boot, log: str, pages: Mapping[str, str]) -> Boot:
        config = first(r"LLM engine \([^)]*\) with config:(.*)", log) or ""
        cache = Metrics(pages.get("/metrics", "")).labels("cache_config_info")
        dtype = first(r"\bdtype=([\w.]+)", config)
        resolved: dict[str, Value] = {
            DTYPE: dtype and dtype_name(dtype),
            KV_DTYPE: cache.get("cache_dtype") or first(r"\bkv_cache_dtype='?(\w+)", config),
            PREFIX_CACHING: truth(cache.get("enable_prefix_caching") or first(r"enable_prefix_caching=(\w+)", config)),
            "--attention-backend": first(r"Using (?:AttentionBackendEnum\.)?([A-Z][A-Z0-9_]+) attention backend", log),
        }
        if "speculative_config=None" in config:
            resolved[METHOD] = NO_SPECULATION
        elif speculative := first(r"speculative_config=SpeculativeConfig\(([^)]*)\)", config):
            method = first(r"method='([^']+)'", speculative)
            resolved[METHOD] = method and method_name(method)
            resolved[TOKENS] = whole(first(r"num_spec\w*_tokens=(\d+)", speculative))
        unknown = re.findall(r"Unknown vLLM environment variable detected: (\w+)", log)
        version = (json_object(pages.get("/version")) or {}).get("version")
        return replace(
            boot,
            phases_s=phases(_PHASES, log),
            version=str(version) if version else first(r"LLM engine \(v([^)]+)\)", log),
            context_tokens=boot.context_tokens or whole(first(r"\bmax_seq_len=(\d+)", config)),
            kv_capacity_tokens=whole(first(r"KV cache size: ([\d,]+) tokens", log)),
            resolved=resolved,
            no_effect={f"{ENV}{name}": "this vLLM does not know it" for name in unknown if name in launch.env},
        )


ENGINE = Vllm("vllm")
