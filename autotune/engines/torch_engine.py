"""What vLLM and SGLang share: PyTorch's number formats, Hugging Face checkpoints and a `--config` file."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from typing import ClassVar

from autotune.engines.arguments import Arguments
from autotune.engines.base import Conflict, Weights
from autotune.engines.checkpoint import Checkpoint, dtype_name
from autotune.engines.named import DTYPE, KV_DTYPE, KnownEngine
from autotune.engines.values import truth
from autotune.launch import Launch
from autotune.records import ModelFacts
from autotune.space import DRAFTER, METHOD, Settings, Value

_FLAGS = {DTYPE: "--dtype", KV_DTYPE: "--kv-cache-dtype"}
DRAFTER_REVISION = "speculative.revision"
_FAST_LOADER = "instanttensor"  # fastsafetensors is as fast, but its peak of memory has frozen Sparks
_LOADER_OPTIONS = ("--model-loader-extra-config", "--safetensors-load-strategy", "--config")
_NO_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "glm4", "plamo2", "shieldgemma2"}


class TorchEngine(KnownEngine):
    """An engine that serves Hugging Face checkpoints with PyTorch."""

    own_spellings: ClassVar[frozenset[str]]  # short names of formats that the engine takes as they are
    # Flags that name another repository, which the engine reads at the model's revision with no way to say otherwise.
    share_the_revision: ClassVar[tuple[str, ...]]
    compiled_flags: ClassVar[tuple[str, ...]]  # what is compiled depends on these, and on the named knobs

    def _get(self, launch: Launch, knob: str, facts: ModelFacts) -> Value:
        arguments = self.arguments(launch)
        return arguments.text(_FLAGS[knob]) or (None if arguments.has("--config") else "auto")

    def _set(self, launch: Launch, knob: str, value: Value, facts: ModelFacts) -> Launch:
        arguments = self.arguments(launch)
        arguments.set(_FLAGS[knob], self.tidy(launch, knob, value))
        return arguments.launch()

    def tidy(self, launch: Launch, knob: str, value: Value) -> Value:
        if knob in _FLAGS and value is not None and value not in self.own_spellings:
            return dtype_name(value)
        return super().tidy(launch, knob, value)

    def _format(self, launch: Launch, knob: str, name: str, facts: ModelFacts) -> str:
        name, checkpoint = dtype_name(name), Checkpoint(facts)
        if name != "auto":
            return name
        if knob == DTYPE:
            # A float32 checkpoint is lowered to one of the 16-bit formats, by rules that differ between versions.
            return checkpoint.dtype if checkpoint.dtype in ("bfloat16", "float16") else name
        if checkpoint.kv_dtype or not checkpoint.known or checkpoint.may_declare_kv:
            return checkpoint.kv_dtype or name
        return self._dtype(launch, facts)

    def _dtype(self, launch: Launch, facts: ModelFacts, knob: str = DTYPE) -> str:
        """The number format that the launch's dtype or KV dtype comes to."""
        return self._format(launch, knob, str(self._get(launch, knob, facts) or "auto"), facts)

    def plain(self, launch: Launch, facts: ModelFacts) -> Settings:
        checkpoint = Checkpoint(facts)
        hinted = not checkpoint.known and re.search(r"(?i)modelopt|nvfp4", " ".join(launch.argv))
        kv_dtype = "auto"
        if checkpoint.kv_dtype or checkpoint.may_declare_kv or hinted:
            kv_dtype = "float16" if self._dtype(launch, facts) == "float16" else "bfloat16"
        return {**super().plain(launch, facts), KV_DTYPE: kv_dtype}

    def conflicts(self, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
        yield from super().conflicts(launch, facts)
        checkpoint = Checkpoint(facts)
        float16 = {DTYPE: lambda dtype: dtype_name(dtype) == "float16"}
        if checkpoint.model_types & _NO_FLOAT16:
            yield Conflict(float16, "this family of models overflows in float16")
        if checkpoint.quantisation == "mxfp4":
            yield Conflict(float16, "MXFP4 weights run in bfloat16 only")

    def cautions(self, launch: Launch) -> Iterator[str]:
        if file := self.arguments(launch).text("--config"):
            yield (
                f"The server also reads {file}, which autotune cannot see. Speculation or a switch that is set there "
                "cannot be turned off from the command line; move it into the recipe's command to tune it."
            )

    def _set_model(self, arguments: Arguments, old: str | None, new: str) -> None:
        super()._set_model(arguments, old, new)
        arguments.remove("--revision", "--code-revision", "--tokenizer-revision")
        if self._drafts_by_itself(arguments.launch(), old):
            self._set_speculative(arguments, DRAFTER_REVISION, None)

    def _drafts_by_itself(self, launch: Launch, model: str | None) -> bool:
        """Whether the drafts come from the model's own checkpoint, as with MTP."""
        speculation = self.speculation(launch)
        return bool(speculation and speculation.has_draft_model and speculation.drafter in (None, model))

    def _set_speculative(self, arguments: Arguments, knob: str, value: Value) -> None:
        if knob == DRAFTER:
            super()._set_speculative(arguments, DRAFTER_REVISION, None)
        super()._set_speculative(arguments, knob, value)

    def weights(self, launch: Launch) -> tuple[Weights, ...]:
        arguments = self.arguments(launch)
        model = self._model(arguments) or launch.model
        revision = arguments.text("--revision") or (launch.revision if model == launch.model else None)
        found = [Weights(model, revision)] if model else []
        speculation = self.speculation(launch)
        if speculation and speculation.has_draft_model and speculation.drafter and speculation.drafter != model:
            revision = arguments.text(self._speculative_flag(arguments, DRAFTER_REVISION))
            found.append(Weights(speculation.drafter, revision, is_drafter=True))
        return tuple(found)

    def _pin(self, arguments: Arguments, weights: Weights, revision: str) -> None:
        if weights.is_drafter:
            self._set_speculative(arguments, DRAFTER_REVISION, revision)
        elif all(arguments.text(flag) in (None, weights.name) for flag in self.share_the_revision):
            self._pin_model(arguments, weights.name, revision)

    def _pin_model(self, arguments: Arguments, model: str, revision: str) -> None:
        arguments.set("--revision", revision)

    def fast_loader(self, launch: Launch, facts: ModelFacts) -> str | None:
        arguments = self.arguments(launch)
        has_chosen = arguments.text("--load-format") not in (None, "auto") or any(map(arguments.has, _LOADER_OPTIONS))
        safetensors = [name for name in facts.files if name.endswith(".safetensors")]
        # Only `auto` finds weights in another format, or in Mistral's consolidated files.
        needs_auto = facts.files and (not safetensors or any("consolidated" in name for name in safetensors))
        if has_chosen or needs_auto or not self.dialect.allows("--load-format", _FAST_LOADER):
            return None
        return _FAST_LOADER

    def compile_key(self, launch: Launch, facts: ModelFacts) -> Hashable:
        arguments = self.arguments(launch)
        formats = tuple(self._dtype(launch, facts, knob) for knob in _FLAGS)
        flags = tuple(self.meaning(launch, flag, arguments.get(flag), facts) for flag in self.compiled_flags)
        drafting = tuple(self.value_of(launch, knob, facts) for knob in (METHOD, DRAFTER))
        return launch.image, self._model(arguments), formats, flags, drafting

    def cache_salt_is_exact(self, facts: ModelFacts) -> bool:
        checkpoint = Checkpoint(facts)
        return checkpoint.known and not checkpoint.is_hybrid  # prefix caching changes how a hybrid's state is kept

    def loadable(self, repository: str, facts: ModelFacts) -> str | None:
        only_gguf = "gguf" in repository.lower() or (not facts.config and any(".gguf" in f for f in facts.files))
        return None if only_gguf or "mlx" in repository.lower() else repository

    def is_pooling(self, launch: Launch) -> bool:
        arguments = self.arguments(launch)
        return (
            arguments.get("--runner") == "pooling"
            or arguments.get("--task") in ("embed", "embedding", "classify", "score", "reward")
            or arguments.get("--convert") in ("embed", "classify", "reward")
            or bool(truth(arguments.get("--is-embedding")))
        )
