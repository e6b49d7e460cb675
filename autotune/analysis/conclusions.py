"""The entry point of the analysis: `conclude` gives the ranking, the front and the verdict of a study."""

from __future__ import annotations

from autotune.analysis import caveats
from autotune.analysis.assessment import Assessment
from autotune.analysis.avoid import values_to_avoid
from autotune.analysis.candidates import front, ranked
from autotune.analysis.cell_choices import CellChoices
from autotune.analysis.evidence import blind_checks
from autotune.analysis.findings import Findings
from autotune.analysis.verdict import verdict
from autotune.models.memo import per_record
from autotune.models.threads import on_one_thread
from autotune.objectives import OBJECTIVES, figures_of
from autotune.records import Study, Trial


def _baselines(study: Study) -> list[Trial]:
    return [trial for trial in study.trials if trial.outcome == "measured" and trial.purpose == "baseline"]


def can_conclude(study: Study) -> bool:
    """Tell whether the baseline has measured the objective that decides."""
    return any(study.goal.lead in figures_of(trial, study.goal) for trial in _baselines(study))


def why_unmeasurable(study: Study) -> str | None:
    """Explain which of the study's objectives its measured baseline has no figure for, if any."""
    if not (baselines := _baselines(study)):
        return None
    measured = {"quality", *(name for trial in baselines for name in figures_of(trial, study.goal))}
    if not (missing := [name for name in (study.goal.lead, *study.goal.objectives) if name not in measured]):
        return None
    return (
        f"The objective {missing[0]} cannot be measured here: the baseline gave no figure for "
        f"{OBJECTIVES[missing[0]].label}. Start a study with another --objective."
    )


@per_record
@on_one_thread
def conclude(study: Study) -> Findings:
    """Analyse the finished trials. Those in flight and interrupted ones play no part."""
    if not can_conclude(study):
        return Findings((), (), None, warnings=tuple(filter(None, [why_unmeasurable(study)])))
    assessment = Assessment(study)
    candidates, drift = ranked(assessment), caveats.drift(assessment)
    decided = verdict(assessment, candidates)
    choices = CellChoices(assessment, decided)
    cells, winners = choices.choices(), choices.winners()
    chosen = {decided.trial, *(cell.trial for cell in cells), *(winner.trial for winner in winners)}
    if assessment.needs_repair:
        chosen.discard(assessment.evidence.baseline.trial)
    return Findings(
        candidates,
        front(assessment, candidates),
        decided,
        values_to_avoid(assessment, [candidate.settings for candidate in candidates if candidate.trial in chosen]),
        winners,
        drift,
        blind_checks(assessment.evidence.reference_trial),
        tuple(caveats.warnings(assessment)),
        cells,
        caveats.alarm(assessment),
        caveats.unsteadiness(drift),
    )
