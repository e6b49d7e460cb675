"""A space under construction: the baseline joins each knob, aliases merge, and values can be ruled out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from autotune.engines.base import is_named
from autotune.engines.named import method_name
from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes import placeholders
from autotune.records import ModelFacts, Source, Usage
from autotune.space import METHOD, NAMED_KNOBS, Exclusion, Knob, Settings, Space, Value, describe, key_of, same, spell
from autotune.spaces.apply import LaunchMaker, check_placeholder, engine_in, launch_for
from autotune.spaces.file import Choices
from autotune.spaces.knobs import DEFAULTS

_TRIED_VALUES = 3  # of each knob, where they are numbers, to find one that cannot be written before any boot
_TRIED_NAMES = 12


class SpaceBuilder:
    """Collects the knobs of one study, with the baseline's value of each and what was ruled out on the way.

    Until `space` is called, a knob's `values` also hold those `beyond` it, so that every rule covers both.
    """

    def __init__(
        self, source: Source, sets: Settings, facts: ModelFacts, *, cluster: bool, usages: Mapping[str, Usage]
    ) -> None:
        self.sets, self.facts, self.usages = sets, facts, usages
        self._source, self._maker = source, LaunchMaker(source, facts, cluster, usages)
        self._launches: dict[str, Launch] = {}
        self.launch = self.launch_of(sets)
        self.engine = engine_in(self.launch.image, self.launch.engine, usages)
        self.knobs: list[Knob] = []
        self.baseline: dict[str, Value] = {}
        self.ruled_out: dict[str, str] = {}
        self.notes: list[str] = []
        self.warned_of: set[str] = set()  # the reasons of lossy conflicts that the baseline has
        self.origin = source.origin  # of the space, once a knob has been added
        self._exclusions: list[Exclusion] = []

    @property
    def fixed(self) -> Settings:
        varied = {self.engine.subject(knob.name) for knob in self.knobs if not knob.when or is_named(knob.name)}
        return {name: value for name, value in self.sets.items() if self.engine.subject(name) not in varied}

    def launch_of(self, settings: Settings) -> Launch:
        if (key := key_of(settings)) not in self._launches:
            self._launches[key] = self._maker.launch(settings)
        return self._launches[key]

    def respelled(self) -> str:
        """Return the baseline's words that the program knows by another name."""
        as_written = launch_for(self._source, self.sets, self.facts, cluster=self._maker.cluster)
        return " ".join(word for word in as_written.argv if word not in self.launch.argv)

    def changed(self, knob: Knob, value: Value) -> Settings:
        """Return the baseline with this value, and with the method that the knob is under."""
        settings = dict(self.fixed)
        keeps_method = knob.active(self.baseline) and knob.name != METHOD
        conditional = {other.name for other in self.knobs if other.when}
        for name, own in self.baseline.items():
            if keeps_method or name not in conditional:
                settings[name] = own
        return {**settings, **dict([knob.when] if knob.when else ()), knob.name: value}

    def is_set(self, name: str) -> bool:
        """Tell whether `--set` gave this knob, in whatever spelling."""
        return self.engine.subject(name) in map(self.engine.subject, self.sets)

    def _is_own_method(self, method: Value) -> bool:
        return method is None or method_name(method) == self.engine.value_of(self.launch, METHOD, self.facts)

    def own(self, name: str, method: Value = None, *, as_switch: bool = False) -> Value:
        """Return a knob's value in the baseline, or its value once the baseline has changed to `method`."""
        if name.startswith(DEFAULTS):
            placeholder = name.removeprefix(DEFAULTS)
            known = {**placeholders(self._source), **self._source.placeholders}
            return self.sets.get(name, known.get(placeholder))
        launch = self.launch
        if not self._is_own_method(method):
            kept = {knob: value for knob, value in self.sets.items() if knob.startswith(DEFAULTS)}
            launch = self.launch_of({**kept, METHOD: method})
        return self.engine.tidy(launch, name, self.engine.value_of(launch, name, self.facts, as_switch=as_switch))

    def meaning(self, name: str, value: Value) -> str:
        if name.startswith(DEFAULTS):
            return spell(value).lower() if isinstance(value, bool) else str(value)
        meaning = self.engine.meaning(self.launch, name, value, self.facts)
        return spell(float(meaning) if isinstance(meaning, int) and not isinstance(meaning, bool) else meaning)

    def find(self, name: str, method: Value = None) -> Knob | None:
        """Find the knob in the space that `name` means, in whatever spelling."""
        subject = self.engine.subject(name)
        active = (knob for knob in self.knobs if knob.active({METHOD: method}))
        return next((knob for knob in active if self.engine.subject(knob.name) == subject), None)

    def values(self, name: str) -> tuple[Value, ...]:
        return knob.values if (knob := self.find(name)) else ()

    def as_listed(self, name: str, value: Value) -> Value:
        """Return `value` as the space spells it."""
        return next((v for v in self.values(name) if self.meaning(name, v) == self.meaning(name, value)), value)

    def add(self, name: str, choices: Choices, origin: str, *, method: Value = None) -> None:
        self.origin = origin
        self._check_new(name, origin, method)
        when = None if method is None else (METHOD, method)
        values = [v if name.startswith(DEFAULTS) else self.engine.tidy(self.launch, name, v) for v in choices.values]
        if choices.beyond:
            values = sorted({*values, *choices.beyond}, key=lambda value: float(value or 0))
        knob = Knob(name, (), when, choices.beyond, choices.once)
        is_switch = any(isinstance(value, bool) for value in values)
        if not self._is_own_method(method):
            self.knobs.append(replace(knob, values=self._distinct(name, values, ())))
            return
        if is_switch and name.startswith("-"):
            absent = self.engine.arguments(self.launch)
            absent.remove(name)
            values = [absent.switch(name) if value is None else value for value in values]
        own = self.own(name, as_switch=is_switch)
        alike = [value for value in values if self.meaning(name, value) == self.meaning(name, own)]
        if alike and not any(same(value, own) for value in alike):
            own = alike[0]
        self.baseline[name] = own
        listed = self._distinct(name, values if alike else _joined(values, own), (own,))
        self.knobs.append(replace(knob, values=listed))
        if alike:
            return
        only_here = {**dict([when] if when else ()), name: own}
        if choices.pinned:
            reason = f"the space pins {name} to {spell(values[0])}, so only your recipe has it"
            self._exclusions.append(Exclusion(only_here, reason))
        elif own is None and (name in NAMED_KNOBS or ({True, False} <= set(values) and is_switch)):
            reason = "the server's default is not known, so every other trial states its value"
            self._exclusions.append(Exclusion(only_here, reason))

    def _check_new(self, name: str, origin: str, method: Value) -> None:
        if name.startswith(DEFAULTS):
            check_placeholder(name.removeprefix(DEFAULTS), placeholders(self._source), origin)
        if self.engine.subject(name) in ("--host", "--port"):
            raise InputError(f"{origin}: {name} cannot be tuned, since autotune sets it for each trial. Remove it.")
        named = self.engine.named_knob_of
        overlap = (knob for knob in self.knobs if name == named(knob.name) or knob.name == named(name))
        if earlier := self.find(name, method) or next(overlap, None):
            raise InputError(f"{origin}: {earlier.name} and {name} set the same flag. Keep one of them.")

    def _distinct(self, name: str, values: Iterable[Value], preferred: tuple[Value, ...]) -> tuple[Value, ...]:
        kept: dict[str, Value] = {}
        for value in values:
            meaning = self.meaning(name, value)
            kept.setdefault(meaning, next((own for own in preferred if self.meaning(name, own) == meaning), value))
            if spell(value) != spell(kept[meaning]):
                self.ruled_out[describe({name: value})] = f"the same run as {spell(kept[meaning])}"
        return tuple(kept.values())

    def exclude(self, values: Settings, reason: str) -> None:
        """Never boot these values together."""
        if (exclusion := Exclusion(values, reason)) not in self._exclusions:
            self._exclusions.append(exclusion)

    def drop(self, knob: Knob, values: Iterable[Value], reason: str) -> None:
        """Take values out of a knob, with the knobs under them. The baseline's own stays."""
        own = (self.baseline.get(knob.name),) if knob.active(self.baseline) else ()
        if not (dropped := tuple(value for value in values if value not in own)):
            return
        if listed := [value for value in dropped if value not in knob.beyond]:
            under = {knob.when[0]: [knob.when[1]]} if knob.when else {}
            self.ruled_out[described({**under, knob.name: listed})] = reason
        kept = replace(knob, values=tuple(value for value in knob.values if value not in dropped))
        orphaned = [(knob.name, value) for value in dropped]
        remaining = (kept if other == knob else other for other in self.knobs if other.when not in orphaned)
        self.knobs = [other for other in remaining if other.values]
        if len(kept.values) == 1:
            # A pin whose own value is gone must not exclude the only one left.
            pin = {**dict([knob.when] if knob.when else ()), knob.name: kept.values[0]}
            self._exclusions = [other for other in self._exclusions if other.values != pin]

    def space(self) -> Space:
        """Finish the space. Raises InputError for a value that cannot be written, or a knob that changes nothing."""
        for knob in self.knobs:
            self._check_effect(knob)
        knobs = tuple(map(self._finished, self.knobs))
        space = Space(knobs, tuple(filter(self._is_possible, self._exclusions)))
        for exclusion in space.exclusions:
            if not any(
                knob.active(exclusion.values) and exclusion.values.get(knob.name) in knob.beyond for knob in knobs
            ):
                self.ruled_out[described({name: [value] for name, value in exclusion.values.items()})] = (
                    exclusion.reason
                )
        return space if space.allows(self.baseline) else replace(space, exempt=dict(self.baseline))

    def _is_possible(self, exclusion: Exclusion) -> bool:
        """Tell whether the space still has all of an exclusion's values."""
        return all(
            any(knob.name == name and value in knob.values for knob in self.knobs)
            for name, value in exclusion.values.items()
        )

    def _check_effect(self, knob: Knob) -> None:
        is_numeric = all(isinstance(value, int | float) for value in knob.values)
        tried = knob.values[: _TRIED_VALUES if is_numeric else _TRIED_NAMES]
        try:
            launches = [self.launch_of(self.changed(knob, value)) for value in tried]
        except InputError as error:
            raise InputError(f"{self.origin}: {error}") from None
        if len(launches) > 1 and all(launch == launches[0] for launch in launches):
            raise InputError(
                f"{self.origin}: every value of {knob.name} gives the same command, because this engine has no "
                "flag for it or another knob overwrites it. Remove it."
            )

    def _finished(self, knob: Knob) -> Knob:
        own = (self.baseline[knob.name],) if knob.active(self.baseline) else ()
        beyond = [value for value in knob.values if value in knob.beyond and value not in own]
        values = [value for value in knob.values if value not in beyond] or [beyond.pop(0)]
        once = [value for value in values if value in knob.once and value not in own]
        return replace(knob, values=tuple(values), beyond=tuple(beyond), once=tuple(once))


def _joined(values: list[Value], own: Value) -> list[Value]:
    """Put the baseline's value among the others: first, or in order if they are all numbers."""
    joined = [own, *values]
    if all(isinstance(value, int | float) for value in joined):
        return sorted(joined, key=lambda value: float(value or 0))
    return joined


def described(values: Mapping[str, Iterable[Value]]) -> str:
    return " with ".join(f"{name}={' or '.join(map(spell, listed))}" for name, listed in values.items())
