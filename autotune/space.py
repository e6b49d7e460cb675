"""Knobs, settings and the space of all allowed settings."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

# None leaves a flag or variable out.
Value = bool | int | float | str | None
Settings = Mapping[str, Value]

METHOD = "speculative_method"
TOKENS = "num_speculative_tokens"
DRAFTER = "speculative.model"
NO_SPECULATION = "none"
PREFIX_CACHING = "prefix_caching"
NAMED_KNOBS = ("dtype", "kv_cache_dtype", PREFIX_CACHING, METHOD, TOKENS)
# The only knob of a comparison; its values label the recipes.
RECIPE = "recipe"


def same(one: Value, other: Value) -> bool:
    """Equality that tells `true` from 1, as a command line does."""
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def looks_up(method: str) -> bool:
    """Whether a speculative method copies its drafts from earlier text, and so needs no weights."""
    return all(part.startswith(("ngram", "suffix")) for part in method.split(","))


def key_of(settings: Settings) -> str:
    """An identity for `settings` that does not depend on the order of its knobs."""
    return json.dumps(dict(settings), sort_keys=True)


def holds(settings: Settings, part: Settings) -> bool:
    """Whether `settings` has every value of `part`."""
    return all(name in settings and same(settings[name], value) for name, value in part.items())


def changes(baseline: Settings, settings: Settings) -> dict[str, Value]:
    """The values of `settings` that the baseline does not have."""
    return {name: value for name, value in settings.items() if not holds(baseline, {name: value})}


def shared_changes(baseline: Settings, many: Sequence[Settings]) -> dict[str, Value]:
    """The changes from the baseline that every one of `many` has."""
    first = changes(baseline, many[0]) if many else {}
    return {name: value for name, value in first.items() if all(holds(one, {name: value}) for one in many)}


def spell(value: Value) -> str:
    """A value as a user types it."""
    if value is None:
        return "unset"
    return str(value).lower() if isinstance(value, bool) else str(value)


def describe(settings: Settings) -> str:
    """Settings as `--set` takes them."""
    return " ".join(f"{name}={spell(value)}" for name, value in settings.items())


@dataclass(frozen=True)
class Knob:
    """One thing to vary. With `when`, it exists only while that earlier, unconditional knob has that value.

    Several knobs may share a name if their conditions differ: each method has its own token counts.
    """

    name: str
    values: tuple[Value, ...]
    when: tuple[str, Value] | None = None
    beyond: tuple[Value, ...] = ()  # further numbers, which the search adds while the best lies at an edge
    once: tuple[Value, ...] = ()  # those of `values` that are booted once, for their effect, and crossed with nothing

    @property
    def param(self) -> str:
        """The name in Optuna, where one name has one set of choices."""
        return f"{self.name}[{spell(self.when[1])}]" if self.when else self.name

    def active(self, settings: Settings) -> bool:
        return self.when is None or holds(settings, dict([self.when]))


@dataclass(frozen=True)
class Exclusion:
    """Values that are never booted together, and why."""

    values: Settings
    reason: str


@dataclass(frozen=True)
class Space:
    """Every settings that a study may boot."""

    knobs: tuple[Knob, ...]
    exclusions: tuple[Exclusion, ...] = ()
    exempt: Settings | None = None  # the baseline, where it alone may have some value, as when a knob is pinned

    def allows(self, settings: Settings) -> bool:
        if self.exempt is not None and holds(settings, self.exempt):
            return True
        return not any(holds(settings, exclusion.values) for exclusion in self.exclusions)

    @property
    def size(self) -> int:
        """The number of settings before exclusions, which is cheap to count however large it is."""
        return math.prod(
            sum(self._branch_size(knob.name, value) for value in knob.values) for knob in self.knobs if not knob.when
        )

    def _branch_size(self, name: str, value: Value) -> int:
        return math.prod(len(knob.values) for knob in self.knobs if knob.when and knob.active({name: value}))

    def all_settings(self) -> Iterator[Settings]:
        """Every allowed settings, lazily."""
        return filter(self.allows, self._extend({}, 0))

    def _extend(self, settings: Settings, index: int) -> Iterator[Settings]:
        if index == len(self.knobs):
            yield settings
        elif not (knob := self.knobs[index]).active(settings):
            yield from self._extend(settings, index + 1)
        else:
            for value in knob.values:
                yield from self._extend({**settings, knob.name: value}, index + 1)

    def complete(self, part: Settings, rng: random.Random) -> Settings:
        """Whole settings that keep what they can of `part` and draw the rest. They may be excluded."""
        settings: dict[str, Value] = {}
        for knob in self.knobs:
            if knob.active(settings):
                kept = [value for value in knob.values if holds(part, {knob.name: value})]
                settings[knob.name] = kept[0] if kept else rng.choice(knob.values)
        return settings
