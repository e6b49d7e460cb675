"""The known failures of catalogue.yaml, and what each means for the settings that crashed."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

import yaml

from autotune.engines import engine_for
from autotune.engines.base import SPECULATIVE
from autotune.errors import InputError
from autotune.launch import Launch
from autotune.records import ModelFacts
from autotune.space import DRAFTER, METHOD, TOKENS

Blame = Literal["settings", "cache", "cold", "machine", "memory"]

_REFUSED_FLAG = re.compile(r"(?:unrecognized arguments:|argument:?|option:|error:) \"?(--[\w-]+)")
_REFUSED_KEY = re.compile(r"ValidationError: (\w+): ")


@dataclass(frozen=True)
class KnownFailure:
    """One entry of the catalogue, whose head says what each field means."""

    pattern: re.Pattern[str]
    blame: Blame
    advice: str
    advice_with: Mapping[str, str]
    knobs: tuple[str, ...]
    fatal: bool

    def advice_for(self, launch: Launch) -> str:
        traits = set(_traits(launch))
        fitting = [sentence for trait, sentence in self.advice_with.items() if trait in traits]
        return " ".join([self.advice, *fitting])

    def knobs_for(self, launch: Launch, message: str) -> tuple[str, ...]:
        """The knobs that this failure points to, of those that play a part in `launch`."""
        engine = engine_for(launch.engine)
        speculation = engine.speculation(launch)
        idle = set()
        if not speculation:
            idle = {METHOD, TOKENS, DRAFTER}
        elif not speculation.drafter:
            idle = {DRAFTER}
        knobs = [knob for knob in self.knobs if knob not in idle]
        if "FLAG" in knobs:
            flag = _REFUSED_FLAG.search(message)
            return (engine.named_knob_of(flag[1]) or flag[1],) if flag else ()
        if "KEY" in knobs:
            named = [key if key == TOKENS else f"{SPECULATIVE}{key}" for key in _REFUSED_KEY.findall(message)]
            return tuple(knob for knob in named if value_of(launch, knob) is not None)
        return tuple(knobs)


@dataclass(frozen=True)
class Catalogue:
    """The known failures, and the patterns of the lines that are no cause."""

    failures: tuple[KnownFailure, ...]
    places: tuple[KnownFailure, ...]
    killed: KnownFailure
    echoes: re.Pattern[str]
    lost_peer: re.Pattern[str]
    waited_for_peer: re.Pattern[str]
    harmless: re.Pattern[str]
    starts: re.Pattern[str]
    milestones: re.Pattern[str]
    compiling: re.Pattern[str]

    def lookup(self, message: str) -> KnownFailure | None:
        return next((known for known in self.failures if known.pattern.search(message)), None)

    def place(self, source_line: str) -> KnownFailure | None:
        return next((known for known in self.places if known.pattern.search(source_line)), None)


@functools.cache
def catalogue() -> Catalogue:
    data = yaml.safe_load(files(__package__).joinpath("catalogue.yaml").read_text(encoding="utf-8"))
    lists = ("echoes", "lost_peer", "waited_for_peer", "harmless", "starts", "milestones", "compiling")
    patterns = {name: re.compile("|".join(data[name])) for name in lists}
    failures, places = (tuple(map(_known, data[name])) for name in ("failures", "places"))
    return Catalogue(failures, places, _known(data["killed"]), **patterns)


def _known(entry: Mapping[str, Any]) -> KnownFailure:
    return KnownFailure(
        pattern=re.compile(entry["match"]),
        blame=entry.get("blame", "settings"),
        advice=entry["advice"],
        advice_with=entry.get("with", {}),
        knobs=tuple(entry.get("knobs", ())),
        fatal=entry.get("fatal", False),
    )


def value_of(launch: Launch, knob: str) -> object:
    """As the launch states it; None for a knob that its engine lacks."""
    engine = engine_for(launch.engine)
    if knob == DRAFTER:
        speculation = engine.speculation(launch)
        return speculation.drafter if speculation else None
    try:
        return engine.value_of(launch, knob, ModelFacts())
    except InputError:
        return None


def _traits(launch: Launch) -> Iterator[str]:
    speculation = engine_for(launch.engine).speculation(launch)
    if speculation:
        yield "speculation"
    yield "drafter" if speculation and speculation.has_draft_model else "no drafter"
    is_quantised = re.search(r"fp[48]|int[48]|q\d|quant", str(value_of(launch, "kv_cache_dtype")))
    yield "quantised kv" if is_quantised else "plain kv"
