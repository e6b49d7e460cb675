"""The end of a study: a fresh boot of the finalist, and then boots of whichever side leaves the result open."""

from __future__ import annotations

import math

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.findings import Candidate
from autotune.search import policy
from autotune.search.budget import Budget
from autotune.search.proposal import Proposal


def suite_s(assessment: Assessment, budget: Budget, candidate: Candidate) -> float:
    """Return the time for the rest of its first pass of the suite, or else for one more pass."""
    scoring = assessment.scoring
    share = 1.0 if scoring.has_passed(candidate) else 1 - scoring.passes(candidate)
    return share * len(scoring.items) * budget.costs.item_s(candidate.measured[-1].speed)


def leaves_room(assessment: Assessment, budget: Budget, searches: int) -> bool:
    """Tell whether confirmation would still fit after so many more search trials, which may find a new finalist."""
    fresh = budget.planned_fresh
    if not fresh or (not assessment.challengers and assessment.study.goal.trials is not None):
        return budget.fits(searches)
    leader = (assessment.challengers or [assessment.evidence.baseline])[0]
    pass_s = len(assessment.scoring.items) * budget.costs.item_s(leader.measured[-1].speed)
    # A long study keeps the time for a second finalist, in case the first fails.
    finals_s = math.ceil(fresh / 2) * (budget.costs.finals_s + pass_s)
    if assessment.challengers and assessment.may_be_noticed(leader) and not assessment.has_shown_its_gain(leader):
        boots = min(budget.total_s / (budget.costs.reboot_s + budget.fresh_s), assessment.study.goal.trials or math.inf)
        fresh = max(fresh, math.ceil(min(assessment.boots_to_show(leader), policy.SHOWING_SHARE * boots)))
    return budget.fits(searches, fresh, min(finals_s, policy.MOST_RESERVED * budget.total_s))


def next_confirmation(assessment: Assessment, budget: Budget) -> Proposal | None:
    """Return the next boot that the best challenger's case needs, if one fits."""
    is_done = False  # with a finalist, which only a rival with much at stake may then follow
    for finalist in assessment.challengers:
        if is_done and not (assessment.may_be_noticed(finalist) and _has_much_at_stake(assessment, finalist)):
            continue
        if assessment.fresh_boots(finalist):
            if step := _for_quality(assessment, budget, finalist) or _for_speed(assessment, budget, finalist):
                return step
            is_done = True
            continue
        first_pass_s = 0.0 if assessment.scoring.has_passed(finalist) else suite_s(assessment, budget, finalist)
        # Its further conversations and its soak can be cut short, but the suite cannot.
        if _is_worth_a_boot(assessment, finalist) and budget.fits(0, 1, first_pass_s - budget.fresh_s / 2):
            return Proposal(finalist.settings, "confirmation")
    baseline = assessment.evidence.baseline
    is_suspect = assessment.risk(baseline) > criteria.ACCEPTABLE_RISK
    return _for_quality(assessment, budget, baseline) if is_suspect and not is_done else None


def _is_worth_a_boot(assessment: Assessment, finalist: Candidate) -> bool:
    """Tell whether the study may spend one more fresh boot. It may spend only a few once nothing much is at stake."""
    trials = assessment.study.trials
    spent = sum(trial.purpose == "confirmation" and trial.outcome != "interrupted" for trial in trials)
    most = 2 * criteria.MOST_LOOKS if _has_much_at_stake(assessment, finalist) else policy.SPARE_FRESH
    return spent < most and assessment.looks(finalist) < criteria.MOST_LOOKS


def _has_much_at_stake(assessment: Assessment, finalist: Candidate) -> bool:
    """Tell whether it is expected to be clearly quicker than what the owner would be told to run without it."""
    confirmed = map(assessment.gain, filter(assessment.is_confirmed, assessment.challengers))
    best = max(confirmed, default=-math.inf if assessment.needs_repair else 0.0)
    return assessment.gain(finalist) - best > criteria.NOTICED_GAIN / 2


def _for_speed(assessment: Assessment, budget: Budget, finalist: Candidate) -> Proposal | None:
    """Boot the side that has had fewer boots, until the gain is shown and its interval is narrow."""
    speedup, baseline = assessment.speedup(finalist), assessment.evidence.baseline
    is_narrow = speedup is not None and speedup.estimate < policy.WANTED_MARGIN * (speedup.low or 0.0)
    is_done = assessment.is_confirmed(finalist) and is_narrow
    if is_done or not _is_worth_a_boot(assessment, finalist) or not budget.fits(0, 1, -budget.fresh_s / 2):
        return None
    is_reliable = sum(trial.outcome != "measured" for trial in baseline.boots) < policy.BASELINE_FAILURES
    is_behind = len(assessment.boots(baseline)) <= len(assessment.fresh_boots(finalist))
    return Proposal((baseline if is_behind and is_reliable and finalist.soaked else finalist).settings, "confirmation")


def _for_quality(assessment: Assessment, budget: Budget, candidate: Candidate) -> Proposal | None:
    """Boot for one more pass of the suite. The standard gets it if it has had fewer, since its error counts as much."""
    scoring = assessment.scoring
    if not assessment.is_undecided(candidate):
        return None
    side = scoring.standard if scoring.passes(scoring.standard) + 1 / 2 < scoring.passes(candidate) else candidate
    repeats = sum(trial.purpose == "repeat" for trial in side.boots)
    fits = budget.fits(0, 1, suite_s(assessment, budget, side) - budget.fresh_s)
    return Proposal(side.settings, "repeat") if repeats < policy.MOST_REPEATS and fits else None
