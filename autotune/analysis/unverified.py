"""Says what no probe has verified of the settings that a verdict names."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.analysis.assessment import Assessment
from autotune.analysis.evidence import blind_checks
from autotune.analysis.findings import Candidate
from autotune.models.encoding import DRAFTER_PREFIX
from autotune.space import METHOD, PREFIX_CACHING, TOKENS, changes


def unverified(assessment: Assessment, chosen: Candidate) -> Iterator[str]:
    evidence, scoring = assessment.evidence, assessment.scoring
    changed = changes(assessment.study.as_resolved, chosen.settings)
    unseen = []
    if any(name in (METHOD, TOKENS) or name.startswith(DRAFTER_PREFIX) for name in changed):
        unseen.append("speculation")
    if changed.get(PREFIX_CACHING):
        unseen.append("cache hits")

    if not scoring.judges:
        yield "No answers were scored, so only the checks looked for damage."
    elif scoring.suite.geometric and unseen:
        yield f"The quality score cannot see damage from {' or '.join(unseen)}, so only the checks looked for that."
    if scoring.judges and not scoring.is_scored(evidence.baseline):
        yield "Your recipe did not run the quality tests, to save time. The score is set against plain settings."
    if ignored := blind_checks(evidence.reference_trial):
        checks = f"{', '.join(ignored)} check{'s' * (len(ignored) > 1)}"
        yield f"The {checks} could show nothing, since the reference does not pass reliably either."
