"""vLLM."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from autotune.engines.arguments import Arguments, Syntax
from autotune.engines.base import ENV, SPECULATIVE, Batching, Conflict, Speculation
from autotune.engines.checkpoint import Checkpoint, dtype_name
from autotune.engines.metrics import Metrics
from autotune.engines.named import DTYPE, KV_DTYPE, first, method_in_name, method_name, phases, speculating
from autotune.engines.torch_engine import DRAFTER_REVISION, TorchEngine
from autotune.engines.values import gist, json_object, truth, whole
from autotune.engines.vllm_conflicts import BATCH_TOKENS, SEQUENCES, conflicts_of, needs_fp8_cache
from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes.programs import PYTHON_MODULE, Program
from autotune.records import Boot, ModelFacts
from autotune.space import METHOD, NO_SPECULATION, PREFIX_CACHING, TOKENS, Settings, Value

_CONFIG = "--speculative-config"
_PREFIX = "--enable-prefix-caching"
# Giving a key both in the JSON and by its own flag is an error.
_KEY_FLAGS = {"method": "--spec-method", "model": "--spec-model", TOKENS: "--spec-tokens"}
_ASYNC = "--async-scheduling"
_REPLY_METRICS = "--per-request-spec-decode-metrics"
_MOE_BACKENDS = ("--moe-backend", "--kernel-config.moe_backend")
_DRAFT_MOE_BACKEND = f"{SPECULATIVE}moe_backend"
# The MoE backends that every version from 0.22 on also takes for unquantised weights, such as an MTP head's.
_ANY_WEIGHTS = ("auto", "triton", "flashinfer_trtllm", "flashinfer_cutlass", "aiter")
_SIXTEEN_BITS = {"float16", "bfloat16"}
_HYBRIDS_CACHE_FROM = 28  # the minor version

_SINGLE = """
    --attention-backend --attention-config --block-size --chat-template --code-revision --compilation-config --config
    --config-format --convert --disable-access-log-for-endpoints --hf-config-path --kernel-config
    --data-parallel-size --default-chat-template-kwargs --distributed-executor-backend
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
_COMPILED = """
    --attention-backend --attention-config --block-size --compilation-config --cudagraph-capture-sizes
    --enable-expert-parallel --enforce-eager --kernel-config --mamba-block-size --mamba-cache-dtype --mamba-cache-mode
    --mamba-ssm-cache-dtype --max-cudagraph-capture-size --max-model-len --max-num-batched-tokens --max-num-seqs
    --moe-backend --optimization-level --pipeline-parallel-size --quantization --revision --tensor-parallel-size
"""
# Keys of the speculative config by which the number of drafted or verified tokens follows the size of the batch.
_BY_BATCH_SIZE = ("num_speculative_tokens_per_batch_size", "disable_by_batch_size", "enable_adaptive_verification")
# The default of --max-num-seqs. It is 1,024 on GPUs of 70 GiB or more, but on a GB10 only in older versions.
_SEATS, _CPU_SEATS = 256, 128
_PHASES = {
    "weights": r"Loading weights took SECONDS seconds",
    "compile": r"torch\.compile (?:took|takes|and initial profiling/warmup run together took) SECONDS s in total",
    "graphs": r"Graph capturing finished in SECONDS secs",
    "engine": r"init engine \(profile, create kv cache, warmup model\) took SECONDS",
}


class Vllm(TorchEngine):
    """vLLM 0.22 and later."""

    program = Program(
        rf"(?:vllm|{PYTHON_MODULE}vllm\.entrypoints\.cli\.main) serve |{PYTHON_MODULE}vllm\.entrypoints\.\S*server ",
        entrypoint=("vllm", "serve"),
        runtime=".*vllm.*",
        image="vllm",
        own_flags=r"--(gpu.memory.utilization|max.model.len|max.num.seqs|tensor.parallel.size)",
        likely_flags=r"--(model|served.model.name)(=|$)",
    )
    help_flag = "--help=all"
    varying_defaults = (TorchEngine.memory_flag,)
    # An owner measured twice the speed from 8,192 to 65,536 tokens, at 4 streams of 16k.
    batching = Batching(BATCH_TOKENS, (8192, 16384, 32768), SEQUENCES, more_tokens=(65536,))
    share_the_revision = ("--hf-config-path",)
    compiled_flags = tuple(_COMPILED.split())
    syntax = Syntax(
        program=r"serve|vllm\.entrypoints\.\S+",
        single=frozenset(_SINGLE.split()),
        several=frozenset({"--served-model-name", "--cudagraph-capture-sizes", "--api-key", "--lora-modules"}),
        switches={
            **dict.fromkeys(_OFF_BY_DEFAULT.split(), False),
            **dict.fromkeys((_PREFIX, "--enable-chunked-prefill", _ASYNC)),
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
        pairs_disable=True,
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
        guess = (method_in_name(drafter) or "draft_model") if drafter else "mtp"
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

    def _coupled(self, recipe: Launch, edited: Launch, stated: Collection[str], facts: ModelFacts) -> Launch:
        arguments = self.arguments(edited)

        def is_new(clash: Callable[[Launch], bool]) -> bool:
            return clash(edited) and not clash(recipe)

        if is_new(self._waits_for_lookups) and _ASYNC not in stated:
            arguments.remove(_ASYNC)
        if is_new(self._head_lacks_a_backend) and not {_DRAFT_MOE_BACKEND, f"{_CONFIG}.moe_backend"} & {*stated}:
            self._set_speculative(arguments, _DRAFT_MOE_BACKEND, "triton")
        if is_new(self._head_lacks_the_revision):
            self._set_speculative(arguments, DRAFTER_REVISION, arguments.text("--revision"))
        if is_new(lambda launch: self._mixes_sixteen_bits(launch, facts)):
            arguments.set("--kv-cache-dtype", self._dtype(edited, facts))
        return arguments.launch()

    def _waits_for_lookups(self, launch: Launch) -> bool:
        """Drafts that the CPU looks up cannot be scheduled ahead. Without the flag, vLLM sees to that itself."""
        speculation = self.speculation(launch)
        return bool(speculation and speculation.method in ("ngram", "suffix") and self.arguments(launch).switch(_ASYNC))

    def _head_lacks_a_backend(self, launch: Launch) -> bool:
        """An MTP head is unquantised, and inherits the model's MoE backend unless it is given its own."""
        arguments, speculation = self.arguments(launch), self.speculation(launch)
        backend = next(filter(None, map(arguments.text, _MOE_BACKENDS)), "auto").lower().replace("-", "_")
        has_own = arguments.has(self._speculative_flag(arguments, _DRAFT_MOE_BACKEND))
        return bool(speculation and speculation.method == "mtp" and backend not in _ANY_WEIGHTS and not has_own)

    def _head_lacks_the_revision(self, launch: Launch) -> bool:
        """The head is read from the model's repository, but at the speculative config's revision."""
        arguments = self.arguments(launch)
        if not arguments.has("--revision") or not self._drafts_by_itself(launch, self._model(arguments)):
            return False
        is_json = not arguments.has(_CONFIG) or arguments.document(_CONFIG) is not None
        return is_json and not arguments.has(self._speculative_flag(arguments, DRAFTER_REVISION))

    def _mixes_sixteen_bits(self, launch: Launch, facts: ModelFacts) -> bool:
        """FlashInfer asserts, late in the boot, that a 16-bit cache has the model's dtype."""
        return {self._dtype(launch, facts), self._dtype(launch, facts, KV_DTYPE)} == _SIXTEEN_BITS

    def _pin_model(self, arguments: Arguments, model: str, revision: str) -> None:
        if arguments.text("--tokenizer") not in (None, model) and not arguments.has("--tokenizer-revision"):
            # Else the model's commit would be looked for in the tokenizer's repository.
            arguments.set("--tokenizer-revision", arguments.text("--revision") or "main")
        super()._pin_model(arguments, model, revision)
        if self._head_lacks_the_revision(arguments.launch()):
            self._set_speculative(arguments, DRAFTER_REVISION, revision)

    def refusals(self, launch: Launch) -> Iterator[str]:
        yield from super().refusals(launch)
        # The JSON's method takes the same names as this flag.
        method = self.arguments(launch).text(f"{_CONFIG}.method")
        if method and not self.dialect.allows(_KEY_FLAGS["method"], method):
            yield f"it has no speculative method {method}"

    def with_reply_metrics(self, launch: Launch) -> Launch:
        if _REPLY_METRICS in self.dialect.usage.flags and self.speculation(launch):  # refused without speculation
            return self._write(launch, _REPLY_METRICS, "summary", ModelFacts())
        return launch

    def compile_key(self, launch: Launch, facts: ModelFacts) -> Hashable:
        arguments, speculation = self.arguments(launch), self.speculation(launch)
        if arguments.switch("--enforce-eager"):
            return launch.image
        # The default CUDA graph sizes follow the token count, and a drafter has a cache folder for each count.
        follows_count = speculation and (speculation.has_draft_model or not arguments.has("--cudagraph-capture-sizes"))
        tokens = speculation.tokens if speculation and follows_count else None
        variables = frozenset((name, value) for name, value in launch.env.items() if name.startswith("VLLM_"))
        # On a hybrid model, prefix caching changes the cache's mode and block size, which are in the key.
        caches_state = Checkpoint(facts).is_hybrid and self._get(launch, PREFIX_CACHING, facts)
        return super().compile_key(launch, facts), tokens, variables, caches_state

    def draft_sampling(self) -> str | None:
        return f"{SPECULATIVE}draft_sample_method"

    def plain(self, launch: Launch, facts: ModelFacts) -> Settings:
        plain = super().plain(launch, facts)
        return {**plain, KV_DTYPE: self._get(launch, KV_DTYPE, facts)} if needs_fp8_cache(facts) else plain

    def conflicts(self, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
        yield from super().conflicts(launch, facts)
        yield from conflicts_of(self, launch, facts)

    def cautions(self, launch: Launch) -> Iterator[str]:
        yield from super().cautions(launch)
        sized_by = (self.memory_flag, f"{self.memory_flag}-gb", "--kv-cache-memory-bytes", "--config")
        if not any(map(self.arguments(launch).has, sized_by)):
            default = gist(self.dialect.default(self.memory_flag))
            share = f"{default:.0%}" if isinstance(default, float) else "92% or, from 0.35 on, all"
            yield (
                f"Your recipe has no {self.memory_flag}, so vLLM takes {share} of the memory. A Spark shares that "
                f"with its system and can freeze. Add `--set {self.memory_flag}=0.8`."
            )

    def _read_boot(self, launch: Launch, boot: Boot, log: str, pages: Mapping[str, str]) -> Boot:
        config = first(r"LLM engine \([^)]*\) with config:(.*)", log) or ""
        cache = Metrics(pages.get("/metrics", "")).labels("cache_config_info")
        dtype = first(r"\bdtype=([\w.]+)", config)
        resolved: dict[str, Value] = {
            DTYPE: dtype and dtype_name(dtype),
            KV_DTYPE: cache.get("cache_dtype") or first(r"\bkv_cache_dtype='?(\w+)", config),
            PREFIX_CACHING: truth(cache.get("enable_prefix_caching") or first(r"enable_prefix_caching=(\w+)", config)),
            "--attention-backend": _attention_backend(log),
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
            kv_capacity_tokens=whole(
                first(r"KV cache size: ([\d,]+) tokens", log) or cache.get("kv_cache_size_tokens")
            ),
            resolved=resolved,
            no_effect={f"{ENV}{name}": "this vLLM does not know it" for name in unknown if name in launch.env},
            seats=self._seats(launch, log, device=first(r"\bdevice_config=(\w+)", config)),
            drafts_by_batch_size=any(self._as_run(launch, log, f"{SPECULATIVE}{key}") for key in _BY_BATCH_SIZE),
        )

    def _seats(self, launch: Launch, log: str, device: str | None) -> int | None:
        stated = self._as_run(launch, log, "--max-num-active-seqs") or self._as_run(launch, log, SEQUENCES)
        each = whole(stated) if stated else _CPU_SEATS if device == "cpu" else _SEATS
        return each and each * (whole(self._as_run(launch, log, "--data-parallel-size")) or 1)

    def _as_run(self, launch: Launch, log: str, knob: str) -> Value:
        """Return a knob's value from the command, or else from the log, which also lists what a file has set."""
        key = knob.removeprefix(SPECULATIVE).lstrip("-").replace("-", "_")
        logged = first(rf"non-default args: .*'{key}': (?!None|False)([^,}}]+)", log)
        return self.value_of(launch, knob, ModelFacts()) or logged


def _attention_backend(log: str) -> str | None:
    """The model's own, which is logged before its drafter's. A vision encoder's is worded otherwise."""
    lines = (
        r"Using (?:AttentionBackendEnum\.|_Backend\.)([A-Z][A-Z0-9_]+) backend\.",  # pinned
        r"Using (?:AttentionBackendEnum\.)?([A-Z][A-Z0-9_]+) attention backend",  # chosen
        r"\] +attention +\| +\d+ +\| +([A-Z][A-Z0-9_]+)",  # a row of the table that 0.35 prints
    )
    match = re.search("|".join(lines), log)
    return next(filter(None, match.groups())) if match else None


ENGINE = Vllm("vllm")
