"""Turns a comparison of recipes into a study of the knobs in which its recipes differ."""

from __future__ import annotations

from dataclasses import replace

from autotune.records import Study
from autotune.space import METHOD, RECIPE, Knob, Settings, Space, Value, key_of, same


def by_knobs(study: Study) -> Study | None:
    """Return the study of knobs, or None unless it is a comparison whose recipes all differ in their knobs."""
    recipes = list(study.recipe_knobs.values())
    if not study.is_comparison or len({key_of(knobs) for knobs in recipes}) < max(2, len(recipes)):
        return None

    def knobs_of(settings: Settings) -> Settings:
        return study.recipe_knobs[str(settings[RECIPE])]

    return replace(
        study,
        space=Space(_knobs(recipes)),
        baseline=knobs_of(study.baseline),
        plain=None,
        trials=tuple(replace(trial, settings=knobs_of(trial.settings)) for trial in study.trials),
    )


def _knobs(recipes: list[Settings]) -> tuple[Knob, ...]:
    """List the knobs. One that only some recipes have, such as a token count, belongs to their methods."""
    values: dict[tuple[str, tuple[str, Value] | None], list[Value]] = {}
    for recipe in recipes:
        for name, value in recipe.items():
            is_common = all(name in other for other in recipes) or METHOD not in recipe
            known = values.setdefault((name, None if is_common else (METHOD, recipe[METHOD])), [])
            known += [] if any(same(value, other) for other in known) else [value]
    knobs = [Knob(name, tuple(known), when) for (name, when), known in values.items()]
    return tuple(sorted(knobs, key=lambda knob: knob.when is not None))
