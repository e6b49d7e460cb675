"""A space under construction: the baseline joins each knob, aliases merge, and known conflicts are kept out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace

from autotune.engines import Conflict, engine_for
from autotune.engines.base import is_named
from autotune.engines.named import method_name
from autotune.errors import InputError
from autotune.recipes import placeholders
from autotune.recipes.launch import Launch
from autotune.records import ModelFacts, Source
from autotune.space import METHOD, NAMED_KNOBS, Exclusion, Knob, Settings, Space, Value, describe, key_of, same, spell
from autotune.spaces.apply import check_placeholder, launch_for
from autotune.spaces.file import Choices
from autotune.spaces.knobs import DEFAULTS

_TRIED_VALUES = 12  # of each knob, to find one that cannot be written before any boot


class SpaceBuilder:
    """Collects the knobs of one study, with the baseline's value of each and what was ruled out on the way."""

    def __init__(self, source: Source, sets: Settings, facts: ModelFacts, *, cluster: bool) -> None:
        self.sets, self.facts = sets, facts
        self._source, self._cluster = source, cluster
        self._launches: dict[str, Launch] = {}
        self.launch = self._launch(sets)
        self.engine = engine_for(self.launch.engine)
        self.knobs: list[Knob] = []
        self.baseline: dict[str, Value] = {}
        self.ruled_out: dict[str, str] = {}
        self.notes: list[str] = []
        self._exclusions: list[Exclusion] = []
        self._origin = source.origin

    @property
    def fixed(self) -> Settings:
        varied = {self.engine.subject(knob.name) for knob in self.knobs if not knob.when or is_named(knob.name)}
        return {name: value for name, value in self.sets.items() if self.engine.subject(name) not in varied}

    def _launch(self, settings: Settings) -> Launch:
        if (key := key_of(settings)) not in self._launches:
            self._launches[key] = launch_for(self._source, settings, self.facts, cluster=self._cluster)
        return self._launches[key]

    def _is_own_method(self, method: Value) -> bool:
        return method is None or method_name(method) == self.engine.value_of(self.launch, METHOD, self.facts)

    def own(self, name: str, method: Value = None, *, as_switch: bool = False) -> Value:
        """A knob's value in the baseline, or once the baseline has changed to `method`."""
        if name.startswith(DEFAULTS):
            placeholder = name.removeprefix(DEFAULTS)
            known = {**placeholders(self._source), **self._source.placeholders}
            return self.sets.get(name, known.get(placeholder))
        launch = self.launch
        if not self._is_own_method(method):
            kept = {knob: value for knob, value in self.sets.items() if knob.startswith(DEFAULTS)}
            launch = self._launch({**kept, METHOD: method})
        return self.engine.tidy(launch, name, self.engine.value_of(launch, name, self.facts, as_switch=as_switch))

    def meaning(self, name: str, value: Value) -> str:
        if name.startswith(DEFAULTS):
            return spell(value).lower() if isinstance(value, bool) else str(value)
        meaning = self.engine.meaning(self.launch, name, value, self.facts)
        return spell(float(meaning) if isinstance(meaning, int) and not isinstance(meaning, bool) else meaning)

    def _find(self, name: str, method: Value = None) -> Knob | None:
        """The knob in the space that `name` means, in whatever spelling."""
        subject = self.engine.subject(name)
        active = (knob for knob in self.knobs if knob.active({METHOD: method}))
        return next((knob for knob in active if self.engine.subject(knob.name) == subject), None)

    def values(self, name: str) -> tuple[Value, ...]:
        return knob.values if (knob := self._find(name)) else ()

    def as_listed(self, name: str, value: Value) -> Value:
        """`value` under the name that the space has for it."""
        return next((v for v in self.values(name) if self.meaning(name, v) == self.meaning(name, value)), value)

    def add(self, name: str, choices: Choices, origin: str, *, method: Value = None) -> None:
        self._origin = origin
        self._check_new(name, origin, method)
        when = None if method is None else (METHOD, method)
        values = [v if name.startswith(DEFAULTS) else self.engine.tidy(self.launch, name, v) for v in choices.values]
        is_switch = any(isinstance(value, bool) for value in values)
        if not self._is_own_method(method):
            self.knobs.append(Knob(name, self._distinct(name, values, ()), when))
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
        self.knobs.append(Knob(name, self._distinct(name, values if alike else _joined(values, own), (own,)), when))
        if alike:
            return
        only_here = {**dict([when] if when else ()), name: own}
        if choices.pinned:
            reason = f"the space pins {name} to {spell(values[0])}, so only the baseline has it"
            self._exclusions.append(Exclusion(only_here, reason))
        elif own is None and (name in NAMED_KNOBS or ({True, False} <= set(values) and is_switch)):
            reason = "the server's default is not known, so every trial but the baseline states its value"
            self._exclusions.append(Exclusion(only_here, reason))

    def _check_new(self, name: str, origin: str, method: Value) -> None:
        if name.startswith(DEFAULTS):
            check_placeholder(name.removeprefix(DEFAULTS), placeholders(self._source), origin)
        if self.engine.subject(name) in ("--host", "--port"):
            raise InputError(f"{origin}: {name} cannot be tuned, since autotune sets it for each trial. Remove it.")
        named = self.engine.named_knob_of
        overlap = (knob for knob in self.knobs if name == named(knob.name) or knob.name == named(name))
        if twin := self._find(name, method) or next(overlap, None):
            raise InputError(f"{origin}: {twin.name} and {name} set the same flag. Keep one of them.")

    def _distinct(self, name: str, values: Iterable[Value], preferred: tuple[Value, ...]) -> tuple[Value, ...]:
        kept: dict[str, Value] = {}
        for value in values:
            meaning = self.meaning(name, value)
            kept.setdefault(meaning, next((own for own in preferred if self.meaning(name, own) == meaning), value))
            if spell(value) != spell(kept[meaning]):
                self.ruled_out[describe({name: value})] = f"the same run as {spell(kept[meaning])}"
        return tuple(kept.values())

    def avoid(self, conflict: Conflict, *, strictly: bool) -> None:
        """Keep a conflict out of the space, or unless `strictly` only warn of it. Lossy values never stay."""
        own = {name: self.own(name) for name in conflict.tests}
        if all(test(own[name]) for name, test in conflict.tests.items()):
            if not conflict.lossy:
                # If the recipe itself has it, the user runs it, so the rule is wrong for this image.
                if set(map(self.engine.subject, own)) & set(map(self.engine.subject, self.sets)):
                    stated = {name: value for name, value in own.items() if value is not None}
                    self.notes.append(f"The baseline has {describe(stated)}, and may not boot, as {conflict.reason}.")
                return
            if not any(conflict.reason in note for note in self.notes):
                self.notes.append(f"The recipe has {describe(own)}: {conflict.reason}, so its speed is not real.")
        for method in self.values(METHOD) or (None,):
            if not (matched := self._matches(conflict, method)):
                continue
            if strictly and conflict.way_out:
                name, value = conflict.way_out
                if not self._find(name) and self.engine.subject(name) not in map(self.engine.subject, self.sets):
                    self.add(name, Choices((value,)), self._origin)
                    self.notes.append(f"{name} is a knob too, because {conflict.reason}.")
                    matched = self._matches(conflict, method)
            if strictly or conflict.lossy:
                self._exclude(matched, conflict.reason)
            else:
                self.notes.append(f"{_described(matched)} may not boot, as {conflict.reason}.")

    def _matches(self, conflict: Conflict, method: Value) -> dict[Knob, tuple[Value, ...]]:
        """The values that take part in a conflict under one method, for each knob that also has others."""
        matched = {}
        for name, test in conflict.tests.items():
            knob = self._find(name, method)
            candidates = (method,) if knob and name == METHOD else knob.values if knob else (self.own(name, method),)
            if not (values := tuple(filter(test, candidates))):
                return {}
            if knob and (len(values) < len(knob.values) or (conflict.lossy and len(conflict.tests) == 1)):
                matched[knob] = values
        return matched

    def _exclude(self, matched: dict[Knob, tuple[Value, ...]], reason: str) -> None:
        # A knob under a method already says which method it belongs to.
        implied = any(knob.when for knob in matched)
        narrowed = {knob: values for knob, values in matched.items() if not (implied and knob.name == METHOD)}
        if len(narrowed) > 1:
            for values in itertools.product(*matched.values()):
                exclusion = Exclusion({knob.name: value for knob, value in zip(matched, values, strict=True)}, reason)
                if exclusion not in self._exclusions:
                    self._exclusions.append(exclusion)
            return
        [(knob, values)] = narrowed.items()
        own = (self.baseline.get(knob.name),) if knob.active(self.baseline) else ()
        if not (dropped := tuple(value for value in values if value not in own)):
            return
        self.ruled_out[_described({**matched, knob: dropped})] = reason
        kept = replace(knob, values=tuple(value for value in knob.values if value not in dropped))
        orphaned = [(knob.name, value) for value in dropped]
        remaining = (kept if other == knob else other for other in self.knobs if other.when not in orphaned)
        self.knobs = [other for other in remaining if other.values]
        if len(kept.values) == 1:
            # A pin whose own value is gone must not exclude the only one left.
            pin = {**dict([knob.when] if knob.when else ()), knob.name: kept.values[0]}
            self._exclusions = [other for other in self._exclusions if other.values != pin]

    def space(self) -> Space:
        """The finished space. Raises InputError for a value that cannot be written, or a knob that changes nothing."""
        for knob in self.knobs:
            base = {**self.fixed, **self.baseline}
            if (knob.when and not knob.active(self.baseline)) or knob.name == METHOD:
                conditional = {other.name for other in self.knobs if other.when}
                base = {name: value for name, value in base.items() if name not in conditional}
            base.update([knob.when] if knob.when else ())
            try:
                launches = [self._launch({**base, knob.name: value}) for value in knob.values[:_TRIED_VALUES]]
            except InputError as error:
                raise InputError(f"{self._origin}: {error}") from None
            if len(launches) > 1 and all(launch == launches[0] for launch in launches):
                raise InputError(
                    f"{self._origin}: every value of {knob.name} gives the same command, because this engine has no "
                    "flag for it or another knob overwrites it. Remove it."
                )
        space = Space(tuple(self.knobs), tuple(self._exclusions))
        for exclusion in space.exclusions:
            self.ruled_out[" with ".join(describe(dict([pair])) for pair in exclusion.values.items())] = (
                exclusion.reason
            )
        return space if space.allows(self.baseline) else replace(space, exempt=dict(self.baseline))


def _joined(values: list[Value], own: Value) -> list[Value]:
    """The baseline's value among the others: first, or in its place if they are all numbers."""
    joined = [own, *values]
    if all(isinstance(value, int | float) for value in joined):
        return sorted(joined, key=lambda value: float(value or 0))
    return joined


def _described(matched: dict[Knob, tuple[Value, ...]]) -> str:
    return " with ".join(f"{knob.name}={' or '.join(map(spell, values))}" for knob, values in matched.items())
