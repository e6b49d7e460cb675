"""What a host boots next. This is a pure function of the study, so resuming and joining need no state."""

from __future__ import annotations

from autotune.analysis.contest import Contest
from autotune.analysis.evidence import Evidence
from autotune.models.figures import grouped, settings_key
from autotune.records import Study, Trial
from autotune.search.budget import REFERENCE_SHARE, Budget
from autotune.search.confirmation import leaves_room, next_confirmation, open_boots
from autotune.search.proposal import Proposal, Wait
from autotune.search.samplers import sample
from autotune.space import key_of

_BASELINE_EVERY = 24  # boots on one host
_COMPARISON_ROUNDS = 3


def propose(study: Study, host: str) -> Proposal | Wait | None:
    """None means that the study is done."""
    counted = [trial for trial in study.trials if trial.outcome != "interrupted"]
    flying = [trial for trial in counted if trial.outcome is None]
    if not counted:
        return Proposal(study.baseline, "baseline")
    budget = Budget(study)
    step = _next(study, host, counted, budget) if budget.fits(1) else None
    # A trial in flight may yet be interrupted, or change what is worth doing.
    return step or (Wait() if flying else None)


def _next(study: Study, host: str, counted: list[Trial], budget: Budget) -> Proposal | None:
    if counted[0].outcome != "measured":
        return None
    here = [trial for trial in counted if trial.host == host]
    baseline_key = key_of(study.baseline)
    if not any(settings_key(trial) == baseline_key and trial.outcome == "measured" for trial in here):
        return Proposal(study.baseline, "baseline") if not here and budget.fits(2) else None
    if study.plain is not None and key_of(study.plain) != baseline_key:
        references = [trial for trial in counted if settings_key(trial) == key_of(study.plain)]
        if not references:
            return Proposal(study.plain, "reference")
        if references[0].outcome is None:
            return None
    contest = Contest(Evidence(study))
    if _reference_was_cut_short(contest.evidence, budget):
        flying = any(trial.outcome is None for trial in counted)
        return None if flying else Proposal(contest.evidence.reference.settings, "reference")
    if study.is_comparison:
        return _comparison(contest, here)
    return _tuning(contest, budget, host, here)


def _reference_was_cut_short(evidence: Evidence, budget: Budget) -> bool:
    """Whether an earlier limit stopped its pass, and the present one allows at least twice as much."""
    first = evidence.reference_trial
    retried = any(trial.purpose == "reference" and trial.number > first.number for trial in evidence.finished)
    room_s = min(REFERENCE_SHARE * budget.total_s, budget.left_s - budget.trial_s)
    needed_s = 2 * max(first.spent_s.get("suite", 0.0), budget.trial_s)
    return len(evidence.items) < len(evidence.suite.items) and not retried and room_s > needed_s


def _tuning(contest: Contest, budget: Budget, host: str, here: list[Trial]) -> Proposal | None:
    study = contest.evidence.study
    flying = [trial for trial in study.trials if trial.outcome is None]
    under_way = here[-1].purpose == "confirmation" and _is_finalist(contest, here)
    if under_way and (step := next_confirmation(contest, budget, host)):
        return step
    if leaves_room(contest, budget, 1) and (step := _upkeep(contest, budget, here) or _search(contest, budget)):
        return step
    # The finalist is chosen once every search trial is in, and its first fresh boot may still unseat it.
    if any(
        trial.purpose != "confirmation" or not contest.challengers or not contest.challengers[0].pairs
        for trial in flying
    ):
        return None
    if step := next_confirmation(contest, budget, host):
        return step
    owed = sum(contest.challengers != [] and place != host for place in open_boots(contest))
    spare = study.goal.trials is not None or not contest.challengers
    return _search(contest, budget) if spare and not flying and budget.boots_left > owed else None


def _is_finalist(contest: Contest, here: list[Trial]) -> bool:
    """Whether the confirmation that this host was last part of is still the leader's."""
    return bool(contest.challengers) and contest.challengers[0].standing.key in map(settings_key, here[-2:])


def _search(contest: Contest, budget: Budget) -> Proposal | None:
    study = contest.evidence.study
    for trials in grouped(study.trials, settings_key).values():
        if all(trial.outcome == "interrupted" and trial.purpose == "search" for trial in trials):
            return Proposal(trials[0].settings, "search")
    settings = sample(contest, last=not leaves_room(contest, budget, 2))
    return None if settings is None else Proposal(settings, "search")


def _upkeep(contest: Contest, budget: Budget, here: list[Trial]) -> Proposal | None:
    """Boot the baseline or the reference again: to see drift, or to settle a doubt that hangs on its quality."""
    evidence = contest.evidence
    if any(trial.outcome is None and trial.purpose == "repeat" for trial in evidence.study.trials):
        return None
    if contest.doubts_reference and len(evidence.reference.trials) < 3 and leaves_room(contest, budget, 2):
        return Proposal(evidence.reference.settings, "repeat")
    if not leaves_room(contest, budget, 6):
        return None
    baseline = contest.contenders[evidence.baseline.key]
    doubtful = (
        contest.is_borderline(baseline) and not contest.is_acceptable(baseline) and not evidence.baseline_failures
    )
    if doubtful and len(baseline.standing.trials) + len(evidence.reference.trials) < 5:
        return Proposal(min(baseline.standing, evidence.reference, key=evidence.rounds).settings, "repeat")
    since = next(age for age, trial in enumerate(reversed(here)) if settings_key(trial) == baseline.standing.key)
    return Proposal(baseline.standing.settings, "repeat") if since >= _BASELINE_EVERY else None


def _comparison(contest: Contest, here: list[Trial]) -> Proposal | None:
    """Rounds of every recipe with the baseline first. The first round only introduces them; the rest confirm."""
    evidence = contest.evidence
    study = evidence.study
    failed = {key for key, standing in evidence.standings.items() if standing.outcome != "measured"}
    flying = {settings_key(trial) for trial in study.trials if trial.outcome is None}
    recipes = sorted(study.space.all_settings(), key=lambda settings: key_of(settings) != evidence.baseline.key)
    recipes = [settings for settings in recipes if key_of(settings) not in failed]
    boots = grouped(here, settings_key)
    settings = min(recipes, key=lambda recipe: len(boots.get(key_of(recipe), ())))
    rounds = len(boots.get(key_of(settings), ()))
    if len(recipes) == 1 or key_of(settings) in flying or (rounds >= _COMPARISON_ROUNDS and study.goal.trials is None):
        return None
    return Proposal(settings, "confirmation" if rounds else "search")
