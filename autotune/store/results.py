"""What Optuna is told of a finished trial: its state, objective values, quality constraint and attributes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from optuna.study import StudyDirection
from optuna.trial import TrialState

from autotune.models.quality import Scores, paired
from autotune.objectives import OBJECTIVES, figures_of
from autotune.records import Goal, Objective, Study, Trial

# Keys of system attributes, as Optuna names them. Constraints are in the list form, which optuna-dashboard reads too.
METRIC_NAMES = "study:metric_names"
CONSTRAINTS = "constraints"


@dataclass(frozen=True)
class Result:
    state: TrialState
    values: list[float] | None
    excess_loss: float | None  # the constraint: points of quality lost beyond `max_loss`; None if no item was run
    attributes: Mapping[str, object]


def _objectives(goal: Goal) -> list[Objective]:
    """Quality is a constraint and no value, because most trials run only part of the suite, or none of it."""
    return [objective for objective in goal.objectives if objective != "quality"] or [goal.lead]


def metric_names(goal: Goal) -> list[str]:
    return [_with_unit(objective) for objective in _objectives(goal)]


def directions(goal: Goal) -> list[StudyDirection]:
    minimised = (OBJECTIVES[objective].minimised for objective in _objectives(goal))
    return [StudyDirection.MINIMIZE if lower else StudyDirection.MAXIMIZE for lower in minimised]


def result_of(study: Study, trial: Trial) -> Result:
    """Return what Optuna is told of `trial`. A crashed or damaged one is PRUNED.

    Only an interrupted trial is FAIL, because Optuna's samplers take a failed region for unexplored.
    """
    figures, objectives = figures_of(trial, study.goal), _objectives(study.goal)
    quality, loss = _quality_and_loss(study, trial)
    if quality is not None:
        figures["quality"] = quality
    attributes: dict[str, object] = {"outcome": trial.outcome, "cause": trial.cause, "quality loss (points)": loss}
    attributes |= {_with_unit(objective): figure for objective, figure in figures.items()}
    known = {key: value for key, value in attributes.items() if value is not None}
    excess_loss = None if loss is None else loss - study.max_loss
    if trial.outcome == "measured" and figures.keys() >= set(objectives):
        return Result(TrialState.COMPLETE, [figures[name] for name in objectives], excess_loss, known)
    return Result(TrialState.FAIL if trial.outcome == "interrupted" else TrialState.PRUNED, None, excess_loss, known)


def _with_unit(objective: Objective) -> str:
    return f"{objective} ({OBJECTIVES[objective].unit})"


def _quality_and_loss(study: Study, trial: Trial) -> tuple[float | None, float | None]:
    """Return the trial's quality, if it ran the whole suite, and its loss on the items shared with the reference."""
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
