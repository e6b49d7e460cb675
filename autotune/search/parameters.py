"""Knobs as Optuna's parameters, under their real values."""

from __future__ import annotations

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from autotune.records import Study
from autotune.space import Knob, Settings, Space, Value, same


def is_number(value: Value) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def distribution_of(study: Study, knob: Knob) -> BaseDistribution:
    """Return a range for a knob that takes only numbers, and a list of choices for any other."""
    values = [*knob.values, *knob.beyond]
    plain = study.plain or {}
    if knob.name in plain and knob.active(plain) and not any(same(plain[knob.name], value) for value in values):
        values.append(plain[knob.name])
    if len(values) == 1 or not all(map(is_number, values)):
        return CategoricalDistribution(values)
    numbers = [float(value or 0) for value in values]
    if all(isinstance(value, int) for value in values):
        return IntDistribution(int(min(numbers)), int(max(numbers)))
    return FloatDistribution(min(numbers), max(numbers))


def params_of(space: Space, settings: Settings) -> dict[str, Value]:
    return {knob.param: settings[knob.name] for knob in space.knobs if knob.active(settings) and knob.name in settings}


def distributions_holding(study: Study, settings: Settings) -> dict[str, BaseDistribution]:
    """Return the distribution of each parameter of `settings`, which may lie outside the space.

    Optuna lets a range differ between trials, but not a list of choices. So a range is widened to hold the value,
    and a value that is none of the choices gets no parameter.
    """
    params, distributions = params_of(study.space, settings), {}
    for knob in study.space.knobs:
        if knob.param in params and (distribution := _holding(distribution_of(study, knob), params[knob.param])):
            distributions[knob.param] = distribution
    return distributions


def _holding(distribution: BaseDistribution, value: Value) -> BaseDistribution | None:
    match distribution, value:
        case CategoricalDistribution(choices=choices), _ if any(same(value, choice) for choice in choices):
            return distribution
        case _, bool():
            return None
        case IntDistribution(low=low, high=high), int(number):
            return IntDistribution(min(low, number), max(high, number))
        case FloatDistribution(low=low, high=high), int(number) | float(number):
            return FloatDistribution(min(low, number), max(high, number))
    return None


def suggest(trial: optuna.Trial, study: Study) -> Settings:
    """Ask Optuna for each knob in turn, skipping those whose condition the earlier answers do not meet."""
    settings: dict[str, Value] = {}
    for knob in study.space.knobs:
        if not knob.active(settings):
            continue
        match distribution_of(study, knob):
            case IntDistribution(low=low, high=high):
                settings[knob.name] = trial.suggest_int(knob.param, low, high)
            case FloatDistribution(low=low, high=high):
                settings[knob.name] = trial.suggest_float(knob.param, low, high)
            case CategoricalDistribution(choices=choices):
                settings[knob.name] = trial.suggest_categorical(knob.param, choices)
    return settings
