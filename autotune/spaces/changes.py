"""The owner's own changes to the baseline, in the words of a study's space."""

from __future__ import annotations

from autotune.engines import Engine
from autotune.engines.base import SPECULATIVE
from autotune.launch import Launch
from autotune.records import ModelFacts
from autotune.space import METHOD, NO_SPECULATION, TOKENS, Knob, Settings, Space, Value


def with_changes(
    space: Space, baseline: Settings, changes: Settings, engine: Engine, launch: Launch, facts: ModelFacts
) -> Settings:
    """Return the baseline with `changes`, as whole settings.

    A name or value that the space has in another spelling gets the space's, so that a trial which was already booted
    is recognised. Any other is kept as it was given.
    """

    def as_listed(knob: Knob, value: Value) -> Value:
        meaning = engine.meaning(launch, knob.name, value, facts)
        listed = (*knob.values, *knob.beyond)
        return next((other for other in listed if engine.meaning(launch, knob.name, other, facts) == meaning), value)

    left = {name: engine.tidy(launch, name, value) for name, value in changes.items()}
    settings: dict[str, Value] = {}
    for knob in space.knobs:
        if not knob.active(settings):
            continue
        given = next((name for name in left if _is_name_of(knob, name, engine)), None)
        if given is not None:
            settings[knob.name] = as_listed(knob, left.pop(given))
        elif knob.active(baseline):
            settings[knob.name] = baseline[knob.name]
        else:
            # Under another method than the baseline's, the middle of what the space lists is the likeliest to be meant.
            settings[knob.name] = knob.values[(len(knob.values) - 1) // 2]
    if settings.get(METHOD) == NO_SPECULATION and METHOD not in changes and any(map(_needs_a_method, left)):
        del settings[METHOD]  # so that applying them asks for one, where `none` would pass over them in silence
    return {**settings, **left}


def _is_name_of(knob: Knob, name: str, engine: Engine) -> bool:
    return engine.subject(name) == engine.subject(knob.name)


def _needs_a_method(name: str) -> bool:
    return name == TOKENS or name.startswith(SPECULATIVE)
