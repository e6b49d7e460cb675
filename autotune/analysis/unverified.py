"""Says what no probe has verified of the settings that a verdict names."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.analysis.assessment import Assessment
from autotune.analysis.evidence import blind_checks
from autotune.analysis.findings import Candidate
from autotune.analysis.shortfalls import long_context_of, longest_recorded_prompt
from autotune.models.encoding import DRAFTER_PREFIX
from autotune.space import METHOD, PREFIX_CACHING, TOKENS, changes

_NEAR = 0.85  # of a recording's longest prompt


def beyond_probabilities(knob: str) -> str | None:
    """Name what a knob changes, if a comparison of token probabilities over given texts does not exercise that."""
    if knob in (METHOD, TOKENS) or knob.startswith(DRAFTER_PREFIX):
        return "speculation"
    return "cache hits" if knob == PREFIX_CACHING else None


def unverified(assessment: Assessment, chosen: Candidate) -> Iterator[str]:
    evidence, scoring = assessment.evidence, assessment.scoring
    changed = changes(assessment.study.as_resolved, chosen.settings)
    kinds = {beyond_probabilities(name) for name, value in changed.items() if value or name != PREFIX_CACHING}
    unseen = sorted(filter(None, kinds), reverse=True)

    if not scoring.judges:
        yield "No answers were scored, so only the checks looked for damage."
    elif scoring.suite.geometric and unseen:
        yield f"The quality score cannot see damage from {' or '.join(unseen)}, so only the checks looked for that."
    if scoring.judges and not scoring.is_scored(evidence.baseline):
        yield "Your recipe did not run the quality tests, to save time. The score is set against plain settings."
    if ignored := blind_checks(evidence.reference_trial):
        checks = f"{', '.join(ignored)} check{'s' * (len(ignored) > 1)}"
        whose = "your recipe does" if evidence.reference is evidence.baseline else "plain settings do"
        yield f"The {checks} could show nothing, since {whose} not pass reliably either."
    if refused := [c.name for c in evidence.reference_trial.checks if c.passed is None and c.intact is False]:
        yield f"The server refuses the requests of the {', '.join(refused)} check{'s' * (len(refused) > 1)}."
    if any(check.name == "thinking" and check.passed is None for check in chosen.measured[-1].checks):
        yield "The checks with thinking on could show nothing, since the model was still thinking at their token limit."
    tested, recorded = long_context_of(chosen.measured), longest_recorded_prompt(assessment.study)
    if not (tested and tested.tokens):
        yield "It was not tested at long context."
    elif recorded and tested.tokens < _NEAR * recorded:
        yield f"Your recording reaches {recorded:,} tokens, which is beyond the longest context that was tested."
