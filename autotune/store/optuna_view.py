"""A study as Optuna's own tools see it: parameters, states, objective values, a constraint and attributes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from autotune.models.quality import Scores, paired
from autotune.objectives import OBJECTIVES, figures_of, lead_of
from autotune.records import Objective, Study, Trial
from autotune.space import Knob, Value, changes, describe, same

# Keys of system attributes, as Optuna names them. Constraints are in the list form, which optuna-dashboard reads too.
METRIC_NAMES = "study:metric_names"
_CONSTRAINTS = "constraints"


@dataclass(frozen=True)
class FinalState:
    """What Optuna is told of a trial once its outcome is final."""

    state: TrialState
    values: list[float] | None
    user_attributes: Mapping[str, object]
    system_attributes: Mapping[str, Any]


@dataclass(frozen=True)
class OptunaView:
    """How one study appears in Optuna. That is settled when it is created, since Optuna refuses any change."""

    objectives: tuple[Objective, ...]
    is_ordered: bool  # whether numbers are on a scale, and not unrelated choices

    @classmethod
    def for_new(cls, study: Study) -> OptunaView:
        """Quality is a constraint and no value: most trials run only part of the suite, or none of it."""
        objectives = tuple(objective for objective in study.goal.objectives if objective != "quality")
        return cls(objectives or (lead_of(study.goal),), is_ordered=True)

    @classmethod
    def of_stored(cls, study: Study, system_attributes: Mapping[str, Any]) -> OptunaView:
        """A study of the first release has no metric names, quality among its values, and only choices."""
        names = system_attributes.get(METRIC_NAMES)
        if names is None:
            return cls(study.goal.objectives, is_ordered=False)
        return cls(tuple(name.partition(" ")[0] for name in names), is_ordered=True)

    @property
    def metric_names(self) -> list[str]:
        return [_with_unit(objective) for objective in self.objectives]

    @property
    def directions(self) -> list[StudyDirection]:
        minimised = (OBJECTIVES[objective].minimised for objective in self.objectives)
        return [StudyDirection.MINIMIZE if lower else StudyDirection.MAXIMIZE for lower in minimised]

    def running(self, study: Study, trial: Trial, attributes: Mapping[str, Any]) -> FrozenTrial:
        """A running trial, whole, so that one write creates it."""
        params: dict[str, Value] = {}
        distributions: dict[str, BaseDistribution] = {}
        for knob in study.space.knobs:
            if knob.active(trial.settings) and knob.name in trial.settings:
                value = trial.settings[knob.name]
                distribution = self._distribution(knob, value)
                if distribution is not None:
                    params[knob.param], distributions[knob.param] = value, distribution
        described = {"purpose": trial.purpose, "changes": describe(changes(study.baseline, trial.settings))}
        frozen = optuna.create_trial(
            state=TrialState.RUNNING, params=params, distributions=distributions, user_attrs={**attributes, **described}
        )
        frozen.datetime_start = datetime.now()
        return frozen

    def _distribution(self, knob: Knob, value: Value) -> BaseDistribution | None:
        """None where it cannot hold the value: a reference or a try may lie outside the space."""
        scale = _scale(knob) if self.is_ordered else []
        if not scale:
            return CategoricalDistribution(knob.values) if any(same(value, known) for known in knob.values) else None
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        # A range may differ between trials, though its kind may not.
        low, high = min(*scale, value), max(*scale, value)
        if any(isinstance(number, float) for number in scale):
            return FloatDistribution(low, high)
        return IntDistribution(int(low), int(high)) if isinstance(value, int) else None

    def ending(self, study: Study, trial: Trial) -> FinalState:
        """FAIL is kept for the machine's faults, since Optuna's samplers take a failed region for unexplored."""
        figures = figures_of(trial, study.goal)
        quality, loss = _quality_and_loss(study, trial)
        if quality is not None:
            figures["quality"] = quality
        attributes: dict[str, object] = {"outcome": trial.outcome, "cause": trial.cause, "quality loss (points)": loss}
        attributes |= {_with_unit(objective): figure for objective, figure in figures.items()}
        known = {key: value for key, value in attributes.items() if value is not None}
        constraints = {} if loss is None else {_CONSTRAINTS: [loss - study.max_loss]}
        if trial.outcome == "measured" and figures.keys() >= set(self.objectives):
            return FinalState(TrialState.COMPLETE, [figures[name] for name in self.objectives], known, constraints)
        state = TrialState.FAIL if trial.outcome == "interrupted" else TrialState.PRUNED
        return FinalState(state, None, known, constraints)


def _with_unit(objective: Objective) -> str:
    return f"{objective} ({OBJECTIVES[objective].unit})"


def _scale(knob: Knob) -> list[float]:
    """The numbers of a knob that takes nothing else, but may be left unset; empty for any other knob."""
    values = [value for value in (*knob.values, *knob.beyond) if value is not None]
    numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    is_on_or_off = len(numbers) == 1 and None in knob.values
    return numbers if len(numbers) == len(values) and not is_on_or_off else []


def _quality_and_loss(study: Study, trial: Trial) -> tuple[float | None, float | None]:
    """The trial's own quality, if it ran the whole suite, and its loss on the items shared with the reference."""
    suite = trial.suite or study.suite
    if suite is None or not trial.items:
        return None, None
    scores = Scores.of_items(suite, trial.items)
    quality = scores.quality if scores.passes >= 1 else None
    reference = study.reference
    if reference is None or trial.purpose == "reference":
        return quality, 0.0
    pair = paired(scores, Scores.of_items(suite, reference.items))
    return quality, pair.loss.estimate if pair else None
