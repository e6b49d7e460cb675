"""The five named knobs, as far as they are alike on every engine. An engine's file supplies its spellings."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from autotune.engines.arguments import Arguments
from autotune.engines.base import SPECULATIVE, Conflict, Engine, Speculation, is_named
from autotune.engines.checkpoint import Checkpoint
from autotune.engines.values import truth
from autotune.errors import InputError
from autotune.launch import Launch
from autotune.records import Boot, ModelFacts
from autotune.space import DRAFTER, METHOD, NO_SPECULATION, PREFIX_CACHING, TOKENS, Settings, Value, looks_up, spell

DTYPE, KV_DTYPE = "dtype", "kv_cache_dtype"
NEEDS_DRAFTER = frozenset({"eagle", "eagle3", "dflash", "draft_model", "medusa", "mlp_speculator"})
_METHODS = {
    **dict.fromkeys(("nextn", "draft_mtp"), "mtp"),
    **dict.fromkeys(("standalone", "draft_simple", "draft"), "draft_model"),
    "ngram_simple": "ngram",
    "draft_eagle3": "eagle3",
    **dict.fromkeys(("draft_dflash", "draft_dflash2"), "dflash"),
    "draft_dspark": "dspark",
}
_USUAL_TOKENS = {"mtp": 2, "ngram": 4, "dflash": 8, "dspark": 7}
# The words by which a drafter's name tells its method. Gemma 4's MTP head is published as its "assistant".
_METHOD_IN_NAME = re.compile(r"dflash|dspark|eagle-?3|(?<![a-z])eagle(?![a-z0-9])|(?<=[-_.])assistant$|^mtp(?=[-_.])")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def method_name(method: Value) -> str:
    """The name that a method has on every engine, from its name on any of them."""
    name = str(method).lower().replace("-", "_")
    name = ",".join(part for part in name.split(",") if part != NO_SPECULATION) or NO_SPECULATION  # llama.cpp's lists
    if method is None or name in (NO_SPECULATION, "off", "false"):
        return NO_SPECULATION
    return "mtp" if name.endswith("_mtp") and "," not in name else _METHODS.get(name, name)


def method_in_name(drafter: str) -> str | None:
    """The method that a drafter was trained for, if its name tells."""
    parts = drafter.lower().rstrip("/").split("/")
    name = next((part for part in parts if part.startswith("models--")), parts[-1])
    if not (match := _METHOD_IN_NAME.search(name)):
        return None
    return "mtp" if match[0] == "assistant" else match[0].replace("-", "")


def first(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


def phases(patterns: Mapping[str, str], log: str) -> dict[str, float]:
    """Seconds by phase, summed where a line recurs, as loading does for a drafter."""
    found = {phase: re.findall(line.replace("SECONDS", r"(\d+(?:\.\d+)?)"), log) for phase, line in patterns.items()}
    return {phase: round(sum(map(float, seconds)), 3) for phase, seconds in found.items() if seconds}


class KnownEngine(Engine, ABC):
    """An engine that can read and write the named knobs."""

    has_named_knobs = True
    health_path = "/health"
    help_flag: ClassVar[str | None] = "--help"
    model_description: ClassVar[str] = "config.json"  # where a checkpoint states its architecture

    @abstractmethod
    def _get(self, launch: Launch, knob: str, facts: ModelFacts) -> Value:
        """The dtype, KV dtype or prefix caching: the engine's default if absent, and None if that is not known."""

    @abstractmethod
    def _set(self, launch: Launch, knob: str, value: Value, facts: ModelFacts) -> Launch:
        """Write one of those three, with the flags that are coupled to it."""

    @abstractmethod
    def _format(self, launch: Launch, knob: str, name: str, facts: ModelFacts) -> str:
        """The number format that a dtype or KV dtype of this name comes to."""

    @abstractmethod
    def _speculative_flag(self, arguments: Arguments, knob: str) -> str:
        """The flag for a `speculative.KEY` knob."""

    @abstractmethod
    def _set_method(self, arguments: Arguments, method: str | None) -> None:
        """Replace all speculation by `method`, of which only the name is written."""

    @abstractmethod
    def _set_tokens(self, arguments: Arguments, method: str, tokens: int) -> None: ...

    @abstractmethod
    def _read_boot(self, launch: Launch, boot: Boot, log: str, pages: Mapping[str, str]) -> Boot: ...

    def usual_tokens(self, method: Value) -> int:
        """The token count of a method that was named without one."""
        return _USUAL_TOKENS.get(method_name(method), 3)

    def value_of(self, launch: Launch, knob: str, facts: ModelFacts, *, as_switch: bool = False) -> Value:
        if not is_named(knob):
            return super().value_of(launch, knob, facts, as_switch=as_switch)
        if knob in (DTYPE, KV_DTYPE, PREFIX_CACHING):
            return self._get(launch, knob, facts)
        if not (speculation := self.speculation(launch)):
            return NO_SPECULATION if knob == METHOD else None
        own: Settings = {METHOD: speculation.method, TOKENS: speculation.tokens, DRAFTER: speculation.drafter}
        arguments = self.arguments(launch)
        return own[knob] if knob in own else arguments.get(self._speculative_flag(arguments, knob))

    def tidy(self, launch: Launch, knob: str, value: Value) -> Value:
        if knob == METHOD and method_name(value) == NO_SPECULATION:
            return NO_SPECULATION
        return truth(value) if knob == PREFIX_CACHING else super().tidy(launch, knob, value)

    def meaning(self, launch: Launch, knob: str, value: Value, facts: ModelFacts) -> Value:
        named = self.named_knob_of(knob) or knob
        if named in (DTYPE, KV_DTYPE) and (value is not None or not self.arguments(launch).has("--config")):
            return self._format(launch, named, str(value or "auto"), facts)
        return method_name(value) if knob == METHOD else super().meaning(launch, knob, value, facts)

    def apply(self, launch: Launch, settings: Settings, facts: ModelFacts) -> Launch:
        if METHOD in settings and method_name(settings[METHOD]) == NO_SPECULATION:
            # A flag that belongs to a method would turn speculation half on again.
            settings = {knob: value for knob, value in settings.items() if not self.subject(knob).startswith("--spec")}
        return super().apply(launch, settings, facts)

    def _apply_named(self, launch: Launch, settings: Settings, facts: ModelFacts) -> Launch:
        in_order = {knob: settings[knob] for knob in (DTYPE, KV_DTYPE, METHOD, PREFIX_CACHING) if knob in settings}
        edited = self._apply_each(launch, in_order, facts)
        details = {knob: value for knob, value in settings.items() if knob not in in_order}
        if not (speculation := self.speculation(edited)):
            if details and METHOD not in settings:
                raise InputError(
                    f"{next(iter(details))} needs a speculative method, and the recipe has none. Name one too, as in "
                    f"`--set {METHOD}=mtp`."
                )
            return edited
        if speculation.method != self.value_of(launch, METHOD, facts):
            # A count that happens to be the engine's default is still written, with the flags coupled to it.
            tokens = details.pop(TOKENS, None) or self.usual_tokens(speculation.method)
            edited = self._write(edited, TOKENS, tokens, facts)
        return self._apply_each(edited, details, facts)

    def _write(self, launch: Launch, knob: str, value: Value, facts: ModelFacts) -> Launch:
        if not is_named(knob):
            return super()._write(launch, knob, value, facts)
        arguments = self.arguments(launch)
        if knob == METHOD:
            self._set_method(arguments, None if value == NO_SPECULATION else str(value))
        elif knob == TOKENS:
            method = str(self.value_of(launch, METHOD, facts))
            self._set_tokens(arguments, method, int(value or self.usual_tokens(method)))
        elif knob.startswith(SPECULATIVE):
            self._set_speculative(arguments, knob, value)
        else:
            return self._set(launch, knob, value, facts)
        return arguments.launch()

    def _set_speculative(self, arguments: Arguments, knob: str, value: Value) -> None:
        arguments.set(self._speculative_flag(arguments, knob), value)

    def plain(self, launch: Launch, facts: ModelFacts) -> Settings:
        return {KV_DTYPE: "auto", METHOD: NO_SPECULATION, PREFIX_CACHING: False}

    def conflicts(self, launch: Launch, facts: ModelFacts) -> Iterator[Conflict]:
        checkpoint = Checkpoint(facts)
        if not checkpoint.mtp_layers:
            read = checkpoint.known or facts.gguf is not None
            why = "names no MTP layers" if read else "could not be read, so it may have no MTP layers"
            tests = {METHOD: lambda method: method_name(method) == "mtp", DRAFTER: lambda drafter: not drafter}
            yield Conflict(tests, f"the model's {self.model_description} {why}")
        yield Conflict(
            {METHOD: lambda method: method_name(method) in NEEDS_DRAFTER, DRAFTER: lambda drafter: not drafter},
            f"it needs a drafter: `model:` under the method in a space, or --set {DRAFTER}=NAME",
        )

    def read_boot(self, launch: Launch, *, seconds: float, log: str, pages: Mapping[str, str]) -> Boot:
        boot = super().read_boot(launch, seconds=seconds, log=log, pages=pages)
        boot = self._read_boot(launch, boot, _COLOUR.sub("", log), pages)
        resolved = {knob: value for knob, value in boot.resolved.items() if value is not None}
        return replace(boot, resolved=resolved, no_effect={**dict(self._ignored(launch, resolved)), **boot.no_effect})

    def _ignored(self, launch: Launch, resolved: Settings) -> Iterator[tuple[str, str]]:
        facts = ModelFacts()
        for knob, found in resolved.items():
            asked = self.value_of(launch, knob, facts)
            if asked is None or "auto" in (asked, found):
                continue
            if self.meaning(launch, knob, asked, facts) != self.meaning(launch, knob, found, facts):
                yield knob, f"{spell(asked)} was asked for, and the server runs with {spell(found)}"


def speculating(method: Value, tokens: int | None, drafter: str | None) -> Speculation | None:
    name = method_name(method)
    return None if name == NO_SPECULATION else Speculation(name, tokens, drafter, not looks_up(name))
