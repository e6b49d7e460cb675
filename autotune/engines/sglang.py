"""SGLang."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from autotune.engines.arguments import Arguments, Syntax
from autotune.engines.base import ENV, SPECULATIVE, Batching, Conflict, Speculation
from autotune.engines.checkpoint import Checkpoint, dtype_name
from autotune.engines.metrics import Metrics
from autotune.engines.named import DTYPE, KV_DTYPE, first, method_name, phases, speculating
from autotune.engines.torch_engine import TorchEngine
from autotune.engines.values import flat, gist, json_object, truth, whole
from autotune.launch import Launch
from autotune.recipes.programs import PYTHON_MODULE, Program
from autotune.records import Boot, ModelFacts
from autotune.space import METHOD, NO_SPECULATION, PREFIX_CACHING, TOKENS, Settings, Value

_NO_CACHE, _NO_OVERLAP = "--disable-radix-cache", "--disable-overlap-schedule"
_ALGORITHM = "--speculative-algorithm"
_DRAFTER = "--speculative-draft-model-path"
_STEPS, _TOPK, _DRAFT_TOKENS = "--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens"
_DFLASH_BLOCK, _DSPARK_BLOCK = "--speculative-dflash-block-size", "--speculative-dspark-block-size"
_STRATEGY, _OLD_STRATEGY = "--mamba-radix-cache-strategy", "--mamba-scheduler-strategy"
_FIRST_WITH_HYBRID_NGRAM, _LAST_WITH_OLD_STRATEGY = 14, 18  # of the versions 0.5.x
_ALGORITHMS = {"mtp": "NEXTN", "draft_model": "STANDALONE"}
# These draft one token a step. The others draft a block, whose size counts the token that it starts from.
_STEPWISE = frozenset({"mtp", "eagle", "eagle3", "draft_model"})
_KEY_FLAGS = {
    "model": _DRAFTER,
    "revision": "--speculative-draft-model-revision",
    "quantization": "--speculative-draft-model-quantization",
    "attention-backend": "--speculative-draft-attention-backend",
}
# With either of these, the number of drafted or verified tokens follows the size of the batch.
_BY_BATCH_SIZE = ("--speculative-adaptive", "--speculative-dspark-sps-table-path")
_THRESHOLDS = ("accept-threshold-single", "accept-threshold-acc")

_SINGLE = """
    --api-key --attention-backend --chat-template --chunked-prefill-size --config --context-length --cuda-graph-max-bs
    --dp-size --dtype --host --kv-cache-dtype --load-format --mamba-ssm-dtype --max-prefill-tokens --max-total-tokens
    --max-running-requests --mem-fraction-static --model-path --moe-runner-backend --page-size --port --pp-size
    --quantization --reasoning-parser --revision --schedule-policy --served-model-name --tool-call-parser --tp-size
    --speculative-accept-threshold-acc --speculative-accept-threshold-single
"""
_SWITCHES = """
    --disable-cuda-graph --disable-decode-cuda-graph --disable-overlap-schedule --disable-radix-cache --is-embedding
    --enable-cache-report --enable-metrics --enable-mixed-chunk --enable-torch-compile --trust-remote-code
"""
_PHASES = {
    "weights": r"Load weight end\. elapsed=SECONDS s",
    "graphs": r"(?i)cuda graph end\.? (?:bs=\[.*\], |time )?elapsed[:=] ?SECONDS s",
}


class Sglang(TorchEngine):
    """SGLang 0.5 and 1.0."""

    program = Program(
        rf"sglang serve |{PYTHON_MODULE}sglang\.launch_server ",
        entrypoint=("python3", "-m", "sglang.launch_server"),
        image="sglang",
        own_flags=r"--mem-fraction-static|--model-path",
    )
    batching = Batching("--chunked-prefill-size", (4096, 8192, 16384), "--max-running-requests", more_tokens=(32768,))
    share_the_revision = ("--tokenizer-path",)
    compiled_flags = ("--attention-backend", "--enable-torch-compile", "--moe-runner-backend", "--quantization")
    syntax = Syntax(
        program=r"serve|sglang\.launch_server",
        single=frozenset(
            (
                *_SINGLE.split(),
                *_KEY_FLAGS.values(),
                *(_ALGORITHM, _STEPS, _TOPK, _DRAFT_TOKENS, _DFLASH_BLOCK, _DSPARK_BLOCK, _STRATEGY),
            )
        ),
        several=frozenset({"--cuda-graph-bs", "--lora-paths"}),
        switches=dict.fromkeys(_SWITCHES.split(), False),
        aliases={
            "--model": "--model-path",
            "--speculative-draft-model": _DRAFTER,
            "--tensor-parallel-size": "--tp-size",
            "--pipeline-parallel-size": "--pp-size",
            "--data-parallel-size": "--dp-size",
            "--cuda-graph-max-bs-decode": "--cuda-graph-max-bs",
            "--cuda-graph-bs-decode": "--cuda-graph-bs",
            _OLD_STRATEGY: _STRATEGY,
        },
        prefixes=True,
    )
    info_paths = ("/server_info", "/get_server_info", "/v1/models", "/metrics")
    default_port = 30000
    memory_flag = "--mem-fraction-static"
    own_spellings = frozenset({"half", "float"})
    named_flags: ClassVar[Mapping[str, str]] = {
        "--dtype": DTYPE,
        "--kv-cache-dtype": KV_DTYPE,
        _NO_CACHE: PREFIX_CACHING,
        _ALGORITHM: METHOD,
    }
    trial_flags: ClassVar[Settings] = {"--enable-metrics": True, "--enable-cache-report": True}

    def _model(self, arguments: Arguments) -> str | None:
        return arguments.text("--model-path") or next(iter(arguments.positionals), None)

    def _get(self, launch: Launch, knob: str, facts: ModelFacts) -> Value:
        if knob == PREFIX_CACHING:
            return not self.arguments(launch).switch(_NO_CACHE)
        return super()._get(launch, knob, facts)

    def _set(self, launch: Launch, knob: str, value: Value, facts: ModelFacts) -> Launch:
        if knob != PREFIX_CACHING:
            return super()._set(launch, knob, value, facts)
        arguments = self.arguments(launch)
        arguments.set(_NO_CACHE, value is False)
        return arguments.launch()

    def _apply_named(self, launch: Launch, settings: Settings, facts: ModelFacts) -> Launch:
        edited = super()._apply_named(launch, settings, facts)
        if all(self.value_of(launch, k, facts) == self.value_of(edited, k, facts) for k in (METHOD, PREFIX_CACHING)):
            return edited
        # On a hybrid model, extra_buffer is rejected without the radix cache, and required with it and speculation.
        arguments = self.arguments(edited)
        strategy = arguments.text(_STRATEGY)
        buffered = (strategy or "").startswith("extra_buffer")
        must_choose = strategy or (Checkpoint(facts).is_hybrid and self._has_old_strategy(launch))
        if arguments.switch(_NO_CACHE):
            if buffered:
                arguments.set(_STRATEGY, "no_buffer")
        elif self.speculation(edited) and must_choose and not buffered:
            arguments.set(_OLD_STRATEGY, "extra_buffer")
        elif strategy == "no_buffer" and not (self._has_old_strategy(launch) or arguments.switch(_NO_OVERLAP)):
            arguments.remove(_STRATEGY)  # with the cache, it is refused beside the overlap scheduler
        return arguments.launch()

    def _has_old_strategy(self, launch: Launch) -> bool:
        """The versions that renamed the flag also choose the strategy themselves. The tag is only a stand-in for
        the program's answer, where nothing was asked."""
        if self.dialect.usage.flags:
            return _OLD_STRATEGY in self.dialect.usage.flags
        return _patch_of(launch) <= _LAST_WITH_OLD_STRATEGY

    def _predates_hybrid_ngram(self, launch: Launch) -> bool:
        """The version that made NGRAM work on hybrid models is also the first with the strategy flag's new name."""
        if self.dialect.usage.flags:
            return _OLD_STRATEGY in self.dialect.usage.flags and _STRATEGY not in self.dialect.usage.flags
        return _patch_of(launch) < _FIRST_WITH_HYBRID_NGRAM

    def plain(self, launch: Launch, facts: ModelFacts) -> Settings:
        plain = super().plain(launch, facts)
        return {**plain, KV_DTYPE: "bfloat16"} if plain[KV_DTYPE] == "float16" else plain  # it has no such KV name

    def speculation(self, launch: Launch) -> Speculation | None:
        return self._speculation({flag: self.arguments(launch).get(flag) for flag in _SPECULATION_FLAGS})

    def _speculation(self, flags: Settings) -> Speculation | None:
        method = method_name(flags[_ALGORITHM])
        drafter = str(flags[_DRAFTER]) if flags[_DRAFTER] else None
        if method == "eagle" and drafter in (None, flags["--model-path"]):
            method = "mtp"
        if method in _STEPWISE:
            return speculating(method, whole(flags[_STEPS]) or (3 if method == "mtp" else None), drafter)
        block = whole(flags[_DRAFT_TOKENS] or flags[_DFLASH_BLOCK]) or (12 if method == "ngram" else None)
        return speculating(method, block - 1 if block else whole(flags[_DSPARK_BLOCK]), drafter)

    def _speculative_flag(self, arguments: Arguments, knob: str) -> str:
        key = knob.removeprefix(SPECULATIVE).replace("_", "-")
        return _KEY_FLAGS.get(key, f"--speculative-{key}")

    def _set_method(self, arguments: Arguments, method: str | None) -> None:
        arguments.remove_where(lambda flag: flag.startswith("--speculative-") and flag != _ALGORITHM)
        name = method_name(method)
        arguments.set(_ALGORITHM, method and _ALGORITHMS.get(name, name.upper()))

    def _set_tokens(self, arguments: Arguments, method: str, tokens: int) -> None:
        if method in _STEPWISE:
            arguments.set(_STEPS, tokens)
            arguments.set(_TOPK, 1)
        blocks = {
            flag: size for flag, size in ((_DFLASH_BLOCK, tokens + 1), (_DSPARK_BLOCK, tokens)) if arguments.has(flag)
        }
        if method in _STEPWISE or not blocks or arguments.has(_DRAFT_TOKENS):
            blocks[_DRAFT_TOKENS] = tokens + 1
        for flag, size in blocks.items():
            arguments.set(flag, size)

    def obstacles(self, launch: Launch) -> Iterator[str]:
        arguments = self.arguments(launch)
        if arguments.program[-1:] == ("serve",) and len(arguments.positionals) == 1 and not arguments.flags:
            yield (
                "With no flags, `sglang serve MODEL` takes its settings from SGLang's cookbook, and a trial's own "
                "flags would turn that off. Run it with --dry-run, and put the command that it prints in the recipe. "
                "If that command has no flags either, add `--port 30000`."
            )

    def conflicts(self, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
        yield from super().conflicts(launch, facts)
        yield Conflict(
            {DTYPE: lambda name: dtype_name(name) == "float16", KV_DTYPE: lambda name: dtype_name(name) == "bfloat16"},
            "a 16-bit KV cache must have the model's dtype, and SGLang has no name for a float16 one",
        )
        if Checkpoint(facts).is_hybrid and self._predates_hybrid_ngram(launch):
            reason = "before 0.5.14, NGRAM leaves a hybrid model's state out of step, which garbles its replies"
            yield Conflict({METHOD: lambda method: method_name(method) == "ngram"}, reason)
        reason = "it accepts drafts that the model would not have written"
        for key in _THRESHOLDS:
            for knob in (f"--speculative-{key}", f"{SPECULATIVE}{key.replace('-', '_')}"):
                yield Conflict({knob: lambda share: share is not None and gist(share) != 1}, reason, lossy=True)
        yield Conflict(
            {f"{ENV}SGLANG_SIMULATE_ACC_LEN": lambda length: length not in (None, 0, -1)}, reason, lossy=True
        )

    def _read_boot(self, launch: Launch, boot: Boot, log: str, pages: Mapping[str, str]) -> Boot:
        info = json_object(pages.get("/server_info")) or json_object(pages.get("/get_server_info")) or {}
        known = {**_logged_arguments(log), **info}
        flags = {f"--{key.replace('_', '-')}": flat(value) for key, value in known.items()}
        cache_off = truth(flags.get(_NO_CACHE))
        resolved: dict[str, Value] = {
            DTYPE: flags.get("--dtype"),
            KV_DTYPE: flags.get("--kv-cache-dtype"),
            PREFIX_CACHING: None if cache_off is None else not cache_off,
            "--attention-backend": flags.get("--attention-backend"),
            "--max-running-requests": whole(flags.get("--max-running-requests")),
        }
        if _ALGORITHM in flags:
            speculation = self._speculation({flag: flags.get(flag) for flag in _SPECULATION_FLAGS})
            resolved[METHOD] = speculation.method if speculation else NO_SPECULATION
            resolved[TOKENS] = speculation.tokens if speculation else None

        def stated(flag: str) -> Value:
            return flags.get(flag) or self.arguments(launch).get(flag)

        gauge = Metrics(pages.get("/metrics", "")).gauge("max_total_num_tokens")
        capacity = info.get("max_total_num_tokens") or first(r"max_total_num_tokens=(\d+)", log) or round(gauge or 0)
        return replace(
            boot,
            phases_s=phases(_PHASES, log),
            version=str(info["version"]) if info.get("version") else None,
            context_tokens=boot.context_tokens or whole(first(r"context_len=(\d+)", log) or info.get("context_length")),
            kv_capacity_tokens=whole(capacity) or None,
            resolved=resolved,
            seats=whole(first(r"max_running_requests=(\d+), context_len", log) or stated("--max-running-requests")),
            drafts_by_batch_size=any(map(stated, _BY_BATCH_SIZE)),
        )


def _patch_of(launch: Launch) -> float:
    """Return the x of an image that is tagged 0.5.x. Any other tag is taken for a later version."""
    return float(first(r":v?0\.5\.(\d+)", launch.image or "") or "inf")


def _logged_arguments(log: str) -> dict[str, Value]:
    """Read the single values of the `server_args` line: `ServerArgs(key=value)` in 0.5, and a dict in 1.0."""
    line = first(r"server_args=(?:ServerArgs\(|\{)(.*)", log) or ""
    constants = {"None": None, "True": True, "False": False}
    arguments: dict[str, Value] = {}
    for key, text in re.findall(r"(\w+)(?:=|': )('[^']*'|[\w.]+)", line):
        arguments.setdefault(key, constants.get(text, text.strip("'")))
    return arguments


_SPECULATION_FLAGS = (_ALGORITHM, _DRAFTER, "--model-path", _STEPS, _DRAFT_TOKENS, _DFLASH_BLOCK, _DSPARK_BLOCK)
ENGINE = Sglang("sglang")
