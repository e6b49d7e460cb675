"""The end of a study: fresh boots of the finalist and the baseline in turn."""

from __future__ import annotations

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.findings import Candidate
from autotune.models.figures import settings_key
from autotune.records import Trial
from autotune.search import policy
from autotune.search.budget import Budget
from autotune.search.proposal import Proposal


def suite_s(assessment: Assessment, budget: Budget, candidate: Candidate) -> float:
    """The rest of its first pass of the suite, or else one more round of the unsteady items."""
    scoring = assessment.scoring
    items = (
        scoring.unsteady.sum()
        if scoring.has_passed(candidate)
        else (1 - scoring.passes(candidate)) * len(scoring.items)
    )
    return float(items) * budget.item_s(candidate.measured[-1].speed)


def leaves_room(assessment: Assessment, budget: Budget, searches: int) -> bool:
    """Whether confirmation would still fit after so many more search trials, which may yet find a new finalist."""
    boots = 2 * budget.planned_pairs
    if not assessment.challengers and assessment.study.goal.trials is not None:
        return budget.fits(searches)
    leader = (assessment.challengers or [assessment.evidence.baseline])[0]
    pass_s = len(assessment.scoring.items) * budget.item_s(leader.measured[-1].speed)
    extra_s = min(budget.finals_s + pass_s, max(0.0, policy.MOST_RESERVED * budget.total_s - boots * budget.side_s))
    return budget.fits(searches, boots, extra_s if boots else 0.0)


def open_boots(assessment: Assessment) -> dict[str, Trial]:
    """By host, a finalist's confirmation boot that the baseline's has yet to follow."""
    boots = [t for t in assessment.study.trials if t.purpose == "confirmation" and t.outcome in (None, "measured")]
    latest = {trial.host: trial for trial in boots}
    return {host: trial for host, trial in latest.items() if settings_key(trial) != assessment.evidence.baseline.key}


def _is_given_up(assessment: Assessment) -> bool:
    failures = sum(trial.outcome != "measured" for trial in assessment.evidence.baseline.boots)
    return failures >= policy.BASELINE_FAILURES


def closing_boot(assessment: Assessment, budget: Budget, host: str) -> Proposal | None:
    """The baseline's side of a pair that is open on `host`, unless its finalist has dropped out."""
    opened = open_boots(assessment).get(host)
    finalist = assessment.evidence.candidates.get(settings_key(opened)) if opened else None
    if (
        not finalist
        or finalist.outcome != "measured"
        or not assessment.is_running(finalist)
        or _is_given_up(assessment)
    ):
        return None
    # Its probes can be cut short, and half a pair is worth nothing.
    fits = budget.boots_left >= 1 and budget.left_s > budget.side_s - budget.fresh_s / 2
    return Proposal(assessment.study.baseline, "confirmation") if fits else None


def next_confirmation(assessment: Assessment, budget: Budget) -> Proposal | None:
    """The first boot of the next pair that the finalist's case needs, or a boot for its quality, if that fits."""
    if _is_given_up(assessment):
        return None
    opened = [settings_key(trial) for trial in open_boots(assessment).values()]
    for finalist in assessment.challengers:
        mine = opened.count(finalist.key)
        first_pass_s = 0.0 if assessment.scoring.has_passed(finalist) else suite_s(assessment, budget, finalist)
        fits = budget.fits(0, 2, first_pass_s / 2) and budget.boots_left >= 2 + mine
        is_wanted = fits and _wants_pair(assessment, budget, finalist, mine)
        pair = Proposal(finalist.settings, "confirmation") if is_wanted else None
        quality = None if mine else _for_quality(assessment, budget, finalist)
        # Once a pair has shown the gain, further pairs matter less than doubts about quality.
        if step := (quality or pair) if assessment.has_earned(finalist) else (pair or quality):
            return step
        # Only a finalist whose first pass does not fit gives way to the next.
        if not first_pass_s or mine:
            break
    return None


def _wants_pair(assessment: Assessment, budget: Budget, finalist: Candidate, opened: int) -> bool:
    baseline = assessment.evidence.baseline.key
    closing = sum(trial.outcome is None and settings_key(trial) == baseline for trial in assessment.study.trials)
    pairs = len(assessment.pairs(finalist)) + opened + closing
    if assessment.is_faster(finalist) or assessment.needs_repair:
        return pairs < (policy.WANTED_PAIRS if assessment.study.goal.trials is None else max(2, budget.planned_pairs))
    return pairs < policy.MOST_PAIRS


def _for_quality(assessment: Assessment, budget: Budget, finalist: Candidate) -> Proposal | None:
    """A boot only for more items or the soak: of the standard, where its one lucky pass may be all that is wrong."""
    scoring = assessment.scoring
    doubted = assessment.is_borderline(finalist) and not assessment.is_acceptable(finalist)
    unsoaked = bool(assessment.pairs(finalist)) and not finalist.soaked
    if not doubted and not unsoaked:
        return None
    thin = (
        scoring.rounds(scoring.standard) < scoring.rounds(finalist)
        and assessment.risk(finalist) < criteria.HOPELESS_RISK
    )
    candidate = scoring.standard if doubted and thin else finalist
    repeats = sum(trial.purpose == "repeat" for trial in candidate.boots)
    needed_s = suite_s(assessment, budget, candidate) if doubted else budget.finals_s
    return (
        Proposal(candidate.settings, "repeat")
        if repeats < policy.MOST_REPEATS and budget.fits(0, 1, needed_s)
        else None
    )
