"""A trial as Optuna's own tools see it: parameters, state and objective values."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from autotune.models.figures import figures
from autotune.models.quality import Scores
from autotune.objectives import OBJECTIVES
from autotune.records import Study, Trial
from autotune.space import holds


def directions(study: Study) -> list[StudyDirection]:
    return [
        StudyDirection.MINIMIZE if OBJECTIVES[o].minimised else StudyDirection.MAXIMIZE for o in study.goal.objectives
    ]


def template(study: Study, trial: Trial, attributes: dict[str, Any]) -> FrozenTrial:
    """A running trial, whole, so that one write creates it. A reference's values may lie outside the space."""
    knobs = [
        knob
        for knob in study.space.knobs
        if knob.active(trial.settings) and any(holds(trial.settings, {knob.name: value}) for value in knob.values)
    ]
    distributions: dict[str, BaseDistribution] = {knob.param: CategoricalDistribution(knob.values) for knob in knobs}
    frozen = optuna.create_trial(
        state=TrialState.RUNNING,
        params={knob.param: trial.settings[knob.name] for knob in knobs},
        distributions=distributions,
        user_attrs=attributes,
    )
    frozen.datetime_start = datetime.now()
    return frozen


def ending(study: Study, trial: Trial) -> tuple[TrialState, list[float] | None]:
    """FAIL is kept for the machine's faults, since Optuna's samplers take a failed region for unexplored."""
    if trial.outcome == "interrupted":
        return TrialState.FAIL, None
    measured = dict(figures(trial))
    if suite := trial.suite or study.suite:
        scores = Scores.of_items(suite, trial.items)
        if scores.passes >= 1 and scores.quality is not None:
            measured["quality"] = scores.quality
    if trial.outcome == "measured" and measured.keys() >= set(study.goal.objectives):
        return TrialState.COMPLETE, [measured[objective] for objective in study.goal.objectives]
    return TrialState.PRUNED, None
