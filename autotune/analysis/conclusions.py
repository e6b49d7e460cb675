"""Everything that is concluded from a study, in one call."""

from __future__ import annotations

from autotune.analysis import caveats
from autotune.analysis.candidates import candidates, front
from autotune.analysis.contest import Contest
from autotune.analysis.evidence import Evidence, blind_checks
from autotune.analysis.findings import Findings
from autotune.analysis.verdict import verdict
from autotune.models.memo import per_record
from autotune.records import Study


@per_record
def conclude(study: Study) -> Findings:
    """Trials in flight and interrupted ones play no part."""
    if not any(trial.outcome == "measured" and trial.purpose == "baseline" for trial in study.trials):
        return Findings((), (), None)
    evidence = Evidence(study)
    contest = Contest(evidence)
    pooled, decided, drift = candidates(contest), verdict(contest), caveats.drift(evidence)
    return Findings(
        pooled,
        front(evidence, pooled),
        decided,
        caveats.values_to_avoid(evidence),
        caveats.winners(contest, decided),
        drift,
        blind_checks(evidence.reference_trial),
        tuple(caveats.warnings(evidence, drift)),
    )
