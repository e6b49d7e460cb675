"""The Optuna samplers. Each is asked on a replica in memory, so that it sees the study and nothing else."""

from __future__ import annotations

import random
import warnings
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from autotune.analysis.contest import Contest
from autotune.models.figures import figure_of, ratio, settings_key
from autotune.objectives import OBJECTIVES
from autotune.records import Objective
from autotune.search.gain import best_choice
from autotune.search.pool import first_untried
from autotune.space import Knob, Settings, Space, Value, holds, key_of

# An expected gain in log speed below which a boot is not worth making.
_NOTHING_TO_LEARN = 2e-4
_ASKS = 12
_POPULATION = 12
_HISTORY = 150


class NothingToPropose(Exception):
    """The sampler has no settings left that are worth a boot."""


class WholeSettingsSampler(BaseSampler):
    """Chooses all the knobs at once, since they only make sense together, and then answers for each."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._params: dict[str, Value] = {}

    def choose(self) -> Settings | None:
        raise NotImplementedError

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if (settings := self.choose()) is None:
            raise NothingToPropose
        self._params = _params(self._space, settings)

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
    """The default: the untried settings with the highest expected gain per second."""

    def __init__(self, contest: Contest, seed: int, *, last: bool, may_stop: bool) -> None:
        super().__init__(contest.evidence.study.space)
        self._contest, self._rng, self._last = contest, np.random.default_rng(seed), last
        self._least_gain = _NOTHING_TO_LEARN if may_stop else -np.inf

    def choose(self) -> Settings | None:
        choice = best_choice(self._contest, self._rng, last=self._last)
        return choice.settings if choice and choice.gain > self._least_gain else None


class GridSampler(WholeSettingsSampler):
    """Every allowed settings in order. Optuna's own grid knows neither conditional knobs nor exclusions."""

    def __init__(self, space: Space, taken: set[str]) -> None:
        super().__init__(space)
        self._taken = taken

    def choose(self) -> Settings | None:
        return first_untried(self._space, self._taken)


def sample(contest: Contest, *, last: bool = False) -> Settings | None:
    """Allowed settings that have never been booted; None if there are none, or none worth a boot."""
    study = contest.evidence.study
    taken = {settings_key(trial) for trial in study.trials if trial.outcome != "interrupted"}
    rng = random.Random(f"{study.goal.seed} {len(study.trials)}")
    may_stop = study.goal.sampler == "default" and study.goal.trials is None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        replica = _replica(contest, _sampler(contest, rng.getrandbits(31), taken, last=last, may_stop=may_stop))
        try:
            for _ in range(_ASKS):
                settings = _suggest(replica.ask(), study.space)
                if key_of(settings) not in taken and study.space.allows(settings):
                    return settings
        except NothingToPropose:
            return None if may_stop else first_untried(study.space, taken)
    # A stock sampler that keeps repeating itself gets the nearest settings that are new.
    for attempt in range(200):
        kept = {name: value for name, value in settings.items() if rng.random() > 0.2 + attempt / 100}
        if key_of(near := study.space.complete(kept, rng)) not in taken and study.space.allows(near):
            return near
    return first_untried(study.space, taken)


def _sampler(contest: Contest, seed: int, taken: set[str], *, last: bool, may_stop: bool) -> BaseSampler:
    study = contest.evidence.study
    match study.goal.sampler:
        case "tpe":
            return TPESampler(seed=seed, multivariate=True, group=True)
        case "nsga2":
            return NSGAIISampler(seed=seed, population_size=_POPULATION)
        case "random":
            return RandomSampler(seed)
        case "grid":
            return GridSampler(study.space, taken)
        case "default":
            return GainSampler(contest, seed, last=last, may_stop=may_stop)


def _suggest(trial: optuna.Trial, space: Space) -> Settings:
    settings: dict[str, Value] = {}
    for knob in space.knobs:
        if knob.active(settings):
            settings[knob.name] = knob.values[int(trial.suggest_categorical(knob.param, range(len(knob.values))))]
    return settings


def _params(space: Space, settings: Settings) -> dict[str, Value]:
    """Indices rather than values, which Optuna would match by `==` and so confuse `true` with 1."""
    return {
        knob.param: index
        for knob in space.knobs
        for index, value in enumerate(knob.values)
        if knob.active(settings) and holds(settings, {knob.name: value})
    }


def _replica(contest: Contest, sampler: BaseSampler) -> optuna.Study:
    """Failures and losses of quality go in as a violated constraint: a sampler takes FAIL for unexplored."""
    evidence = contest.evidence
    space = evidence.study.space
    objectives: list[Objective] = [o for o in evidence.study.goal.objectives if o != "quality"] or ["speed"]
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    replica = optuna.create_study(sampler=sampler, directions=["maximize"] * len(objectives))
    if not isinstance(sampler, TPESampler | NSGAIISampler):
        return replica
    knobs: dict[str, Knob] = {knob.param: knob for knob in space.knobs}
    standings = list(evidence.standings.values())
    recent = {s.key for s in standings[-_HISTORY:]} | set(list(contest.contenders)[: _HISTORY // 5])
    for order, standing in enumerate(s for s in standings if s.key in recent):
        contender, params = contest.contenders.get(standing.key), _params(space, standing.settings)
        values = []
        for objective in objectives:
            gain = ratio(standing.measured, evidence.baseline.measured, figure_of(objective), evidence.boot_noise)
            values.append(gain.estimate ** (-1 if OBJECTIVES[objective].minimised else 1) if gain else 0.0)
        violation = 1.0 if not contender else contender.risk - 0.5 if contest.is_running(contender) else 0.5
        replica.add_trial(
            optuna.create_trial(
                params=params,
                distributions={name: CategoricalDistribution(range(len(knobs[name].values))) for name in params},
                values=values,
                constraints={"usable": violation},
                system_attrs={"NSGAIISampler:generation": order // _POPULATION},
            )
        )
    return replica
