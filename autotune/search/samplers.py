"""The Optuna samplers, and the Optuna study on which they are asked.

That study is a copy in memory of the stored one, because a stored trial is created whole, by a single write.
"""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from autotune.analysis.assessment import Assessment, assess
from autotune.models.figures import settings_key
from autotune.models.fits import log_gain
from autotune.records import Objective, Study, Trial
from autotune.search import policy
from autotune.search.gain import best_choice, survival
from autotune.search.reach import searched_space
from autotune.space import Knob, Settings, Space, Value, holds, key_of

RECORD = "record"  # the user attribute, of the study and of each trial, that holds autotune's record of it
_NEAR_TRIES = 200


@dataclass(frozen=True)
class Record:
    """A user attribute that Optuna need not copy, since records are frozen."""

    value: Any

    def __deepcopy__(self, _memo: object) -> Record:
        return self


class NothingToPropose(Exception):
    """The sampler has no settings left that are worth a boot."""


class WholeSettingsSampler(BaseSampler):
    """Chooses all the knobs at once from the study's trials, since they only make sense together."""

    def __init__(self) -> None:
        self._params: dict[str, int] = {}

    def choose(self, assessment: Assessment) -> Settings | None:
        raise NotImplementedError

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        frozen = study.get_trials(deepcopy=False)
        trials = tuple(each.user_attrs[RECORD].value for each in frozen if RECORD in each.user_attrs)
        assessment = assess(replace(study.user_attrs[RECORD].value, trials=trials))
        if (settings := self.choose(assessment)) is None:
            raise NothingToPropose
        self._params = _params(searched_space(assessment), settings)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._params[param_name]


class GainSampler(WholeSettingsSampler):
    """The default: the untried settings with the highest expected improvement, if it is `least_gain`."""

    def __init__(self, seed: int, least_gain: float) -> None:
        super().__init__()
        self._rng, self._least_gain = np.random.default_rng(seed), least_gain

    def choose(self, assessment: Assessment) -> Settings | None:
        choice = best_choice(assessment, self._rng)
        return choice.settings if choice and choice.gain >= self._least_gain else None


class GridSampler(WholeSettingsSampler):
    """Every allowed settings in order. Optuna's own grid knows neither conditional knobs nor exclusions."""

    def choose(self, assessment: Assessment) -> Settings | None:
        taken = _taken(assessment.study)
        return next((one for one in searched_space(assessment).all_settings() if key_of(one) not in taken), None)


def has_proposal(assessment: Assessment, least_gain: float) -> bool:
    """Tell whether the study's sampler, if it were asked now, would have new settings that are worth a boot."""
    return sample(assessment, least_gain=least_gain) is not None


def next_settings(study: Study) -> Settings:
    """Return the settings that the sampler chooses once `has_proposal` holds."""
    settings = sample(assess(study), least_gain=0.0)
    assert settings is not None
    return settings


def sample(assessment: Assessment, *, least_gain: float) -> Settings | None:
    """Allowed settings that have never been booted; None if there are none, or none worth a boot."""
    study, space = assessment.study, searched_space(assessment)
    taken, rng = _taken(study), random.Random(f"{study.goal.seed} {len(study.trials)}")
    sampler = _sampler(study, rng.getrandbits(31), least_gain)
    is_own = isinstance(sampler, WholeSettingsSampler)

    def is_new(settings: Settings) -> bool:
        if key_of(settings) in taken or not space.allows(settings):
            return False
        return is_own or bool(
            survival(assessment, assessment.evidence.encoding.encode([settings]))[0] >= policy.RULED_OUT
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        copy = _optuna_study(assessment, space, sampler)
        try:
            for _ in range(policy.ASKS):
                if is_new(settings := _suggest(copy.ask(), space)):
                    return settings
        except NothingToPropose:
            return None
    return next(filter(is_new, _nearby(space, settings, rng)), None)


def _nearby(space: Space, settings: Settings, rng: random.Random) -> Iterator[Settings]:
    """For a stock sampler that keeps repeating itself: its settings with ever more knobs drawn afresh."""
    for attempt in range(_NEAR_TRIES):
        yield space.complete({k: v for k, v in settings.items() if rng.random() > 2 * attempt / _NEAR_TRIES}, rng)


def _taken(study: Study) -> set[str]:
    return {settings_key(trial) for trial in study.trials if trial.outcome != "interrupted"}


def _sampler(study: Study, seed: int, least_gain: float) -> BaseSampler:
    match study.goal.sampler:
        case "tpe":
            return TPESampler(seed=seed, multivariate=True, group=True)
        case "nsga2":
            return NSGAIISampler(seed=seed, population_size=policy.POPULATION)
        case "random":
            return RandomSampler(seed)
        case "grid":
            return GridSampler()
        case "default":
            return GainSampler(seed, least_gain)


def _ordered(knob: Knob) -> list[Value] | None:
    """Its values from the smallest up, if they are numbers."""
    numbers = [value for value in knob.values if isinstance(value, int | float) and not isinstance(value, bool)]
    return [*sorted(numbers)] if len(numbers) == len(knob.values) else None


def distribution(knob: Knob) -> BaseDistribution:
    """Over places rather than values, which Optuna would match by `==` and so confuse `true` with 1."""
    size = len(knob.values)
    return IntDistribution(0, size - 1) if _ordered(knob) else CategoricalDistribution(range(size))


def _suggest(trial: optuna.Trial, space: Space) -> Settings:
    settings: dict[str, Value] = {}
    for knob in space.knobs:
        if knob.active(settings) and (ordered := _ordered(knob)):
            settings[knob.name] = ordered[trial.suggest_int(knob.param, 0, len(ordered) - 1)]
        elif knob.active(settings):
            settings[knob.name] = knob.values[int(trial.suggest_categorical(knob.param, range(len(knob.values))))]
    return settings


def _params(space: Space, settings: Settings) -> dict[str, int]:
    return {
        knob.param: place
        for knob in space.knobs
        if knob.active(settings)
        for place, value in enumerate(_ordered(knob) or knob.values)
        if holds(settings, {knob.name: value})
    }


def _optuna_study(assessment: Assessment, space: Space, sampler: BaseSampler) -> optuna.Study:
    objectives: list[Objective] = [name for name in assessment.study.goal.objectives if name != "quality"]
    objectives = objectives or [assessment.timing.lead]
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    copy = optuna.create_study(sampler=sampler, directions=["maximize"] * len(objectives))
    copy.set_user_attr(RECORD, Record(assessment.source))
    is_stock = not isinstance(sampler, WholeSettingsSampler)
    distributions = {knob.param: distribution(knob) for knob in space.knobs}
    for trial in assessment.source.trials[-policy.HISTORY if is_stock else 0 :]:
        params = _params(space, trial.settings)
        copy.add_trial(
            optuna.create_trial(
                params=params,
                distributions={name: distributions[name] for name in params},
                user_attrs={RECORD: Record(trial)},
                **_result(assessment, trial, objectives),
            )
        )
    return copy


def _result(assessment: Assessment, trial: Trial, objectives: list[Objective]) -> dict[str, Any]:
    """Failures and losses of quality go in as a violated constraint: a sampler takes FAIL for unexplored."""
    if trial.outcome in (None, "interrupted"):
        return {"state": TrialState.FAIL}
    candidate, baseline = assessment.evidence.candidates[settings_key(trial)], assessment.evidence.baseline
    beside = next((boot for boot in baseline.measured if boot.host == trial.host), baseline.measured[0])
    values = []
    for objective in objectives:
        own, theirs = map(assessment.timing.figure(objective), (trial, beside))
        values.append(float(np.exp(log_gain(objective, own) - log_gain(objective, theirs))) if own and theirs else 0.0)
    is_usable = candidate.outcome == "measured" and assessment.is_running(candidate)
    return {
        "values": values,
        "constraints": {"usable": assessment.risk(candidate) - 1 / 2 if is_usable else 1.0},
        "system_attrs": {"NSGAIISampler:generation": trial.number // policy.POPULATION},
    }
