"""What one study has to tell the next, on a new image or checkpoint."""

from __future__ import annotations

from autotune.analysis.conclusions import conclude
from autotune.records import Lessons, Study

_RUNNERS_UP = 2  # each costs a boot, and beyond the second they are seldom different enough to win


def lessons_from(study: Study) -> Lessons:
    findings = conclude(study)
    if findings.verdict is None:
        return Lessons(study.name)
    failed = {number for avoid in findings.avoid for number in avoid.trials}
    sound = [c for c in findings.candidates if c.outcome == "measured" and not failed.intersection(c.trials)]
    rivals = [c.settings for c in sound if c.trial not in (0, findings.verdict.trial)][:_RUNNERS_UP]
    return Lessons(
        study.name,
        (findings.verdict.settings, *rivals),
        tuple((c.settings, c.speedup.estimate) for c in findings.candidates if c.outcome == "measured" and c.speedup),
        tuple(candidate.settings for candidate in findings.candidates if candidate not in sound),
    )
