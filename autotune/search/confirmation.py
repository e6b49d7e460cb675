"""The end of a study: fresh boots of the finalist and the baseline in turn."""

from __future__ import annotations

from autotune.analysis.contest import MOST_PAIRS, Contender, Contest
from autotune.models.figures import settings_key
from autotune.records import Trial
from autotune.search.budget import Budget
from autotune.search.proposal import Proposal

_WANTED_PAIRS = 3
_PASSES_KEPT = 0.9  # of the suite, in the time kept for confirmation
_BASELINE_FAILURES = 2  # after which confirmation is given up
_MOST_RESERVED = 0.45  # of the budget


def suite_s(contest: Contest, budget: Budget, contender: Contender) -> float:
    """The contender's first pass of the suite, or else one more round of the unsteady items."""
    evidence = contest.evidence
    items = int(evidence.unsteady.sum()) if evidence.passes(contender.standing) >= 1 else len(evidence.items)
    return items * budget.item_s(contender.standing.measured[-1].speed)


def leaves_room(contest: Contest, budget: Budget, searches: int) -> bool:
    """Whether confirmation would still fit after so many more search trials."""
    if not contest.challengers:
        return budget.fits(searches + (2 * budget.planned_pairs if contest.evidence.study.goal.trials is None else 0))
    boots, finalist = 2 * budget.planned_pairs, contest.challengers[0]
    # The search may yet find a new finalist, and a doubtful one needs more rounds or a successor.
    passes = _PASSES_KEPT + min(1.0, 2 * finalist.risk)
    pass_s = len(contest.evidence.items) * budget.item_s(finalist.standing.measured[-1].speed)
    extra_s = budget.finals_s + passes * pass_s
    extra_s = min(extra_s, max(0.0, _MOST_RESERVED * budget.total_s - boots * budget.trial_s))
    return budget.fits(searches + boots, extra_s)


def open_boots(contest: Contest) -> dict[str, Trial]:
    """By host, a finalist's confirmation boot that the baseline's has yet to follow."""
    evidence = contest.evidence
    latest = {
        trial.host: trial
        for trial in evidence.study.trials
        if trial.purpose == "confirmation" and trial.outcome in (None, "measured")
    }
    return {host: trial for host, trial in latest.items() if settings_key(trial) != evidence.baseline.key}


def next_confirmation(contest: Contest, budget: Budget, host: str) -> Proposal | None:
    """The next boot that the finalist's case needs on `host`, if it fits."""
    evidence = contest.evidence
    if sum(trial.outcome != "measured" for trial in evidence.baseline.trials) >= _BASELINE_FAILURES:
        return None
    opened = open_boots(contest)
    for contender in contest.challengers:
        key, settings = contender.standing.key, contender.standing.settings
        mine = [place for place, trial in opened.items() if settings_key(trial) == key]
        if host in mine and budget.fits(1):
            return Proposal(evidence.baseline.settings, "confirmation")
        unscored = evidence.judges_quality and evidence.passes(contender.standing) < 1
        extra_s = suite_s(contest, budget, contender) if contest.is_borderline(contender) else 0.0
        fits = budget.fits(2, extra_s) and budget.boots_left >= 2 + len(mine)
        if fits and _wants_pair(contest, budget, contender, len(mine)):
            return Proposal(settings, "confirmation")
        unfinished = contest.is_borderline(contender) or (contender.pairs and not contender.standing.soaked)
        if unfinished and not mine and budget.fits(1, extra_s or budget.finals_s) and _repeats(contender) < MOST_PAIRS:
            return Proposal(settings, "repeat")
        # Only a finalist whose first pass does not fit gives way to the next.
        if not unscored or mine:
            break
    return None


def _repeats(contender: Contender) -> int:
    return sum(trial.purpose == "repeat" for trial in contender.standing.trials)


def _wants_pair(contest: Contest, budget: Budget, contender: Contender, opened: int) -> bool:
    evidence = contest.evidence
    closing = sum(t.outcome is None and settings_key(t) == evidence.baseline.key for t in evidence.study.trials)
    pairs = len(contender.pairs) + opened + closing
    if contender.is_faster or evidence.needs_repair:
        return pairs < (_WANTED_PAIRS if evidence.study.goal.trials is None else max(2, budget.planned_pairs))
    return pairs < MOST_PAIRS
