"""The knobs in which compared recipes differ, so that a comparison has effects as a tuning has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from autotune.engines import engine_for
from autotune.engines.base import ENV
from autotune.launch import Launch
from autotune.records import ModelFacts
from autotune.space import DRAFTER, NAMED_KNOBS, TOKENS, Settings, Value

# These say where a server listens, what it is called and who may use it, or are read as another knob.
_NO_KNOBS = ("--host", "--port", "--api-key", "--served-model-name", "--alias", "--model", "--model-path", "--hf-repo")
_UNKNOWN = ModelFacts()


def differences(launches: Mapping[str, Launch]) -> dict[str, Settings]:
    """Return the knobs in which launches differ, by label. One that does not speculate has no count or drafter."""
    differing: dict[str, dict[str, Value]] = {label: {} for label in launches}
    for knob in dict.fromkeys(_knobs(list(launches.values()))):
        values = _values(launches, knob)
        if len(set(map(repr, values.values()))) > 1:
            for label, value in values.items():
                if value is not None or knob not in (TOKENS, DRAFTER):
                    differing[label][knob] = value
    return dict(differing)


def _knobs(launches: list[Launch]) -> Iterator[str]:
    yield from ("image", "model")
    engines = [engine_for(launch.engine) for launch in launches]
    if all(engine.has_named_knobs for engine in engines):
        yield from (*NAMED_KNOBS, DRAFTER)
    if len({engine.name for engine in engines}) > 1:
        return  # their flags and variables are not each other's
    for engine, launch in zip(engines, launches, strict=True):
        yield from (ENV + name for name in launch.env)
        for spelling, _ in engine.arguments(launch).flags:
            flag = engine.syntax.resolve(spelling).name
            is_named = engine.has_named_knobs and (engine.named_knob_of(flag) or flag.startswith("--spec"))
            if flag not in _NO_KNOBS and not is_named:
                yield flag


def _values(launches: Mapping[str, Launch], knob: str) -> dict[str, Value]:
    """Return each launch's value, with all that mean the same spelled as the first of them."""
    is_switch = knob.startswith("-") and any(
        isinstance(engine_for(launch.engine).value_of(launch, knob, _UNKNOWN), bool) for launch in launches.values()
    )
    by_meaning: dict[str, Value] = {}
    values = {}
    for label, launch in launches.items():
        engine = engine_for(launch.engine)
        value = engine.value_of(launch, knob, _UNKNOWN, as_switch=is_switch)
        meaning = engine.meaning(launch, knob, value, _UNKNOWN)
        key = repr(float(meaning) if type(meaning) is int else meaning)
        values[label] = by_meaning.setdefault(key, value)
    return values
