"""Finds the values to avoid: the smallest explanations of crashes, damage and lost quality."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.analysis.assessment import Assessment
from autotune.analysis.evidence import Evidence
from autotune.analysis.findings import Avoid, Candidate, Harm
from autotune.models import priors
from autotune.models.faults import Faults
from autotune.models.figures import grouped, settings_key
from autotune.space import Settings, holds, key_of, shared_changes

_HARMS: dict[str, Harm] = {"boot": "crashed", "load": "crashed", "long_context": "long_context"}  # by stage


def values_to_avoid(assessment: Assessment, recommended: Sequence[Settings]) -> tuple[Avoid, ...]:
    """Return the values to avoid, without any that recommended settings have: their own trials cleared those."""
    found = [*_failures(assessment.evidence), *_losses(assessment)]
    found = [avoid for avoid in found if not any(holds(settings, avoid.values) for settings in recommended)]
    return tuple(_merged(assessment.evidence, alike) for alike in grouped(found, lambda a: key_of(a.values)).values())


def _failures(evidence: Evidence) -> Iterator[Avoid]:
    own = evidence.baseline_corruption or f"failed {', '.join(evidence.baseline_failures)}"
    for stage, faults in evidence.faults.items():
        if stage == "capacity":  # a smaller context or pool is a trade, and the ranking names it
            continue
        for values, trials in faults.explanations():
            cause = Counter(trial.cause or own for trial in trials).most_common(1)[0][0]
            numbers = tuple(trial.number for trial in trials)
            yield Avoid(values, _HARMS.get(stage, "damaged"), cause, numbers)


def _losses(assessment: Assessment) -> Iterator[Avoid]:
    evidence, scoring = assessment.evidence, assessment.scoring
    losses = {c.key: loss.estimate for c in evidence.sound if (loss := scoring.loss(c))}

    def is_harmed(candidate: Candidate) -> bool:
        exact = scoring.is_deterministic and (scoring.suite.geometric or scoring.passes(candidate) >= 2)
        beyond = exact and losses[candidate.key] > scoring.max_loss
        return beyond or scoring.is_lossy(candidate) or bool(scoring.safety_regressions(candidate))

    scored = [evidence.candidates[key] for key in losses]
    failed = [c.measured[0] for c in scored if is_harmed(c)]
    passed = [c.measured[0] for c in scored if not is_harmed(c) and losses[c.key] <= scoring.max_loss]
    for values, trials in Faults(
        evidence.encoding, evidence.causes, priors.LOST_QUALITY, failed, passed
    ).explanations():
        harmed = [evidence.candidates[settings_key(trial)] for trial in trials]
        cause = f"loses about {min(losses[candidate.key] for candidate in harmed):.1f} points of quality"
        if unsafe := sorted({name for candidate in harmed for name in scoring.safety_regressions(candidate)}):
            cause = f"repeatedly fails the safety scenario {', '.join(unsafe)}"
        yield Avoid(values, "quality", cause, tuple(trial.number for trial in trials))


def _merged(evidence: Evidence, alike: Sequence[Avoid]) -> Avoid:
    """Merge the entries of values that do harm in several ways into one, under the worst harm."""
    trials = sorted({number for avoid in alike for number in avoid.trials})
    cause = "; ".join(dict.fromkeys(avoid.cause for avoid in alike))
    failed = [trial.settings for trial in evidence.finished if trial.number in trials]
    sound = evidence.study.as_resolved if evidence.reference is evidence.baseline else evidence.reference.settings
    details = {knob.name for knob in evidence.study.space.knobs if knob.when}  # these come with their method
    own = alike[0].values.keys() | details
    only_with = {name: value for name, value in shared_changes(sound, failed).items() if name not in own}
    return replace(alike[0], cause=cause, trials=tuple(trials), only_with=only_with)
