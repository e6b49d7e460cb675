"""The Optuna samplers that a stored study asks for new settings."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from autotune.analysis.assessment import Assessment, assess
from autotune.models.threads import on_one_thread
from autotune.records import Study
from autotune.search import policy
from autotune.search.acquisition import Choice, best_choice, survival
from autotune.search.parameters import distribution_of, is_number, params_of
from autotune.search.reach import searched_space
from autotune.space import Knob, Settings, Space, Value, key_of

_NEAR_TRIES = 200


class SettingsSampler(BaseSampler):
    """The default sampler. It chooses all knobs at once: the untried settings with the highest expected improvement.

    It reads the trials' raw samples, which say more than their objective values. With `--sampler grid` it takes the
    allowed settings in order instead, because Optuna's own grid knows neither conditional knobs nor exclusions.
    """

    def __init__(self, record: Study) -> None:
        self._record = record

    def choose(self, study: optuna.Study, trial: FrozenTrial) -> Settings:
        return next_settings(self._record)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {knob.param: distribution_of(self._record, knob) for knob in self._record.space.knobs}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return params_of(self._record.space, self.choose(study, trial))

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is no knob of the chosen settings.")


class StockSampler(SettingsSampler):
    """Asks one of Optuna's own samplers until it gives settings that are allowed, untried and not ruled out."""

    def __init__(self, record: Study, sampler: BaseSampler) -> None:
        super().__init__(record)
        self._sampler = sampler

    @on_one_thread
    def choose(self, study: optuna.Study, trial: FrozenTrial) -> Settings:
        assessment, rng = assess(self._record), _rng(self._record)
        space = searched_space(assessment)
        self._sampler.before_trial(study, trial)
        for _ in range(policy.ASKS):
            settings = self._sample(study, trial, space, rng)
            if _is_new(assessment, space, settings):
                return settings
        return _nearest_new(assessment, space, settings, rng) or super().choose(study, trial)

    def _sample(self, study: optuna.Study, trial: FrozenTrial, space: Space, rng: random.Random) -> Settings:
        sampler = self._sampler
        relative = sampler.sample_relative(study, trial, sampler.infer_relative_search_space(study, trial))
        settings: dict[str, Value] = {}
        for whole, searched in zip(self._record.space.knobs, space.knobs, strict=True):
            if not whole.active(settings):
                continue
            if whole.param in relative:
                value = relative[whole.param]
            elif isinstance(sampler, RandomSampler):  # a range would favour the numbers that lie far from the others
                value = sampler.sample_independent(study, trial, whole.param, CategoricalDistribution(searched.values))
            else:
                value = sampler.sample_independent(study, trial, whole.param, distribution_of(self._record, whole))
            settings[whole.name] = _rounded(searched, value)
        return space.complete(settings, rng)


def sampler_for(study: Study) -> BaseSampler:
    """Return the sampler for the study's next trial. It is seeded by the number of trials, so it needs no state."""
    seed = _rng(study).getrandbits(31)
    match study.goal.sampler:
        case "tpe":
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                return StockSampler(study, TPESampler(seed=seed, multivariate=True, group=True))
        case "nsga2":
            return StockSampler(study, NSGAIISampler(seed=seed, population_size=policy.POPULATION))
        case "random":
            return StockSampler(study, RandomSampler(seed))
        case "default" | "grid":
            return SettingsSampler(study)


def has_proposal(assessment: Assessment, least_gain: float) -> bool:
    """Tell whether the study's sampler, if it were asked now, would have new settings that are worth a boot."""
    choice = _choice(assessment)
    return choice is not None and choice.gain >= least_gain


@on_one_thread
def next_settings(study: Study) -> Settings:
    """Return the settings that `has_proposal` found."""
    choice = _choice(assess(study))
    if choice is None:
        raise ValueError("The sampler was asked although no settings are left.")
    return choice.settings


@lru_cache(maxsize=1)  # the schedule looks ahead, and then the sampler is asked about the same trials
def _choice(assessment: Assessment) -> Choice | None:
    """Find new settings. Only the default sampler weighs them; for the others, any new settings are worth a boot."""
    study = assessment.source
    rng = _rng(study)
    if study.goal.sampler == "default":
        return best_choice(assessment, np.random.default_rng(rng.getrandbits(31)))
    space = searched_space(assessment)
    if study.goal.sampler == "grid":
        tried = _tried(assessment.study)
        settings = next((settings for settings in space.all_settings() if key_of(settings) not in tried), None)
    else:
        settings = _nearest_new(assessment, space, study.baseline, rng)
    return None if settings is None else Choice(settings, math.inf)


def _rng(study: Study) -> random.Random:
    return random.Random(f"{study.goal.seed} {len(study.trials)}")


def _tried(study: Study) -> set[str]:
    return {key_of(trial.settings) for trial in study.trials if trial.outcome != "interrupted"}


def _is_new(assessment: Assessment, space: Space, settings: Settings) -> bool:
    if not space.allows(settings) or key_of(settings) in _tried(assessment.study):
        return False
    return bool(survival(assessment, assessment.evidence.encoding.encode([settings]))[0] >= policy.RULED_OUT)


def _nearest_new(assessment: Assessment, space: Space, settings: Settings, rng: random.Random) -> Settings | None:
    return next((near for near in _ever_further(space, settings, rng) if _is_new(assessment, space, near)), None)


def _ever_further(space: Space, settings: Settings, rng: random.Random) -> Iterator[Settings]:
    """Yield `settings` with more and more of its knobs drawn at random."""
    for attempt in range(_NEAR_TRIES):
        redrawn_share = 2 * attempt / _NEAR_TRIES
        yield space.complete({name: value for name, value in settings.items() if rng.random() > redrawn_share}, rng)


def _rounded(knob: Knob, value: Value) -> Value:
    """Return the knob's nearest number, since a range also holds the numbers between those that the knob lists."""
    if not all(map(is_number, (value, *knob.values))):
        return value
    return min(knob.values, key=lambda listed: abs(float(listed or 0) - float(value or 0)))
