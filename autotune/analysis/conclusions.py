"""Everything that is concluded from a study, in one call."""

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
from autotune.records import Study


@per_record
@on_one_thread
def conclude(study: Study) -> Findings:
    """Trials in flight and interrupted ones play no part."""
    if not any(trial.outcome == "measured" and trial.purpose == "baseline" for trial in study.trials):
        return Findings((), (), None)
    assessment = Assessment(study)
    candidates, decided, drift = ranked(assessment), verdict(assessment), caveats.drift(assessment)
    choices = CellChoices(assessment, decided)
    cells, winners = choices.named(), choices.winners()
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
        tuple(caveats.warnings(assessment, drift)),
        cells,
        caveats.alarm(assessment),
    )
