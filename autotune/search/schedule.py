"""Decides what a host boots next. This is a pure function of the study, so resuming and joining need no state."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.analysis.assessment import Assessment, assess
from autotune.analysis.conclusions import why_unmeasurable
from autotune.analysis.timing import replaced_timings
from autotune.errors import InputError
from autotune.models.figures import grouped, settings_key
from autotune.models.threads import on_one_thread
from autotune.records import PROBE_REVISION, Study, Trial
from autotune.search import policy
from autotune.search.budget import Budget
from autotune.search.confirmation import leaves_room, next_confirmation
from autotune.search.earlier import favourites
from autotune.search.proposal import Ask, Proposal, Wait
from autotune.search.samplers import has_proposal
from autotune.search.table import next_gap, once_values
from autotune.space import key_of

Step = Proposal | Ask | None


@on_one_thread
def propose(study: Study, host: str, now: float | None = None) -> Proposal | Ask | Wait | None:
    """Return the next step, or None once the study is done. `now` matters only to a study that ends by the clock.

    Raises InputError if the baseline has shown that an objective cannot be measured.
    """
    if problem := why_unmeasurable(study):
        raise InputError(problem)
    budget = Budget(study, now)
    counted = [t for t in study.trials if t.outcome != "interrupted" and t.probe_revision == PROBE_REVISION]
    if not counted:
        # Trials that were probed with other prompts give nothing to compare with, so the baseline is measured again.
        has_work = not study.boots or budget.fits(1) or _waiting_tries(study)
        return Proposal(study.baseline, "baseline") if has_work else None
    step = None
    if counted[0].outcome == "measured":
        step = _owners_idea(study, counted, host) or _next(study, host, counted, budget)
    # A trial in flight may yet be interrupted, or change what is worth doing.
    return step or (Wait() if any(trial.outcome is None for trial in counted) else None)


def _waiting_tries(study: Study) -> list[Proposal]:
    done = {settings_key(trial) for trial in study.trials if trial.purpose == "try" and trial.outcome != "interrupted"}
    return [Proposal(settings, "try") for settings in study.tries if key_of(settings) not in done]


def _owners_idea(study: Study, counted: list[Trial], host: str) -> Proposal | None:
    """Return a try. It goes next, whatever the limits, on a host that has a baseline to set it against."""
    has_baseline = any(trial.host == host and trial.outcome == "measured" for trial in counted)
    return next(iter(_waiting_tries(study)), None) if has_baseline else None


def _next(study: Study, host: str, counted: list[Trial], budget: Budget) -> Step:
    here = [trial for trial in counted if trial.host == host]
    baseline_key = key_of(study.baseline)
    if not any(settings_key(trial) == baseline_key and trial.outcome == "measured" for trial in here):
        return Proposal(study.baseline, "baseline") if not here and budget.fits(2) else None
    if study.plain is not None and key_of(study.plain) != baseline_key:
        references = [trial for trial in counted if settings_key(trial) == key_of(study.plain)]
        if not any(trial.purpose == "reference" for trial in references):
            return Proposal(study.plain, "reference") if budget.fits(1) else None
        if references[0].outcome is None:
            return None
    assessment = assess(study)
    if _standard_was_cut_short(assessment, budget):
        is_busy = any(trial.outcome is None for trial in counted)
        return None if is_busy else Proposal(assessment.evidence.reference.settings, "reference")
    if study.is_comparison:
        return _comparison(assessment, here) if budget.fits(1) else None
    return next(filter(None, _tuning(assessment, budget, here)), None)


def _standard_was_cut_short(assessment: Assessment, budget: Budget) -> bool:
    """Tell whether an earlier limit stopped the standard's pass, and the present one allows at least twice as much."""
    scoring, trial_s = assessment.scoring, budget.costs.trial_s
    first = scoring.standard.measured[0]
    boots = [trial for trial in assessment.evidence.reference.boots if trial.host == first.host]
    was_retried = sum(trial.purpose in ("baseline", "reference") for trial in boots) > 1
    room_s = min(policy.STANDARD_SHARE * budget.total_s, budget.left_s - trial_s)
    needed_s = 2 * max(first.spent_s.get("suite", 0.0), trial_s)
    return len(scoring.items) < len(scoring.suite.items) and not was_retried and room_s > needed_s and budget.fits(1)


def _tuning(assessment: Assessment, budget: Budget, here: list[Trial]) -> Iterator[Step]:
    """Yield what might be booted, in order of preference."""
    study = assessment.study
    flying = [trial for trial in study.trials if trial.outcome is None]
    if budget.fits(0, 1):
        yield _disturbed(assessment, here[-1])
    if here[-1].purpose == "confirmation" and not flying:
        yield next_confirmation(assessment, budget)
    if leaves_room(assessment, budget, 1):
        yield from _searches(assessment, budget)
    # The finalist is chosen once every trial is in, and each of its boots decides whether it needs another.
    if flying:
        return
    yield next_confirmation(assessment, budget)
    if not budget.fits(1):
        return
    # Time that the decision does not need completes the table, and a number of trials is spent to the last.
    if leaves_room(assessment, budget, 1) or not assessment.winner:
        yield _sampled(assessment, policy.NOTHING_TO_LEARN)
    yield next_gap(assessment)
    if study.goal.trials is not None:
        yield _sampled(assessment, 0.0)
    baseline = assessment.evidence.baseline
    if len(baseline.boots) == 1 < len(assessment.evidence.sound) and not assessment.challengers:
        # Every rival lost to one boot of the recipe, and only a second can show that the host has not slowed since.
        yield Proposal(baseline.settings, "repeat")


def _searches(assessment: Assessment, budget: Budget) -> Iterator[Step]:
    study = assessment.study
    boots = grouped(study.trials, settings_key)
    for trials in boots.values():
        if all(trial.outcome == "interrupted" and trial.purpose == "search" for trial in trials):
            yield Proposal(trials[0].settings, "search")
    for settings in (*study.suggestions, *favourites(study)):
        if key_of(settings) not in boots:
            yield Proposal(settings, "search")
    searches = sum(trial.purpose == "search" for trial in study.trials)
    if searches >= policy.ONCE_AFTER and leaves_room(assessment, budget, policy.ONCE_AFTER):
        yield once_values(assessment)
    yield _sampled(assessment, policy.LITTLE_TO_LEARN if study.goal.trials is None else policy.NOTHING_TO_LEARN)
    if study.goal.trials is not None:
        yield next_gap(assessment) or _sampled(assessment, 0.0)


def _disturbed(assessment: Assessment, last: Trial) -> Proposal | None:
    """Once the host is calm, time again the settings that were only timed while it was busy, the baseline first."""
    if last.outcome != "measured" or last.readings.disturbance:
        return None
    boots = grouped(assessment.study.trials, settings_key)
    for candidate in assessment.contenders:
        own = boots[candidate.key]
        if len(own) <= policy.MOST_REPEATS and all(trial.readings.disturbance for trial in own):
            return Proposal(candidate.settings, "repeat")
    return None


def _sampled(assessment: Assessment, least_gain: float) -> Ask | None:
    return Ask() if has_proposal(assessment, least_gain) else None


def _comparison(assessment: Assessment, here: list[Trial]) -> Proposal | None:
    """Boot every recipe in rounds, the baseline first. The first round only introduces them, and the rest confirm."""
    evidence, study = assessment.evidence, assessment.study
    failed = {key for key, candidate in evidence.candidates.items() if candidate.outcome != "measured"}
    flying = {settings_key(trial) for trial in study.trials if trial.outcome is None}
    recipes = sorted(study.space.all_settings(), key=lambda settings: key_of(settings) != evidence.baseline.key)
    recipes = [settings for settings in recipes if key_of(settings) not in failed]
    replaced = replaced_timings([trial for trial in here if trial.outcome == "measured"])
    boots = grouped((trial for trial in here if trial.number not in replaced), settings_key)
    settings = min(recipes, key=lambda recipe: len(boots.get(key_of(recipe), ())))
    rounds = len(boots.get(key_of(settings), ()))
    is_done = rounds >= policy.COMPARISON_ROUNDS and study.goal.trials is None
    if len(recipes) == 1 or key_of(settings) in flying or is_done:
        return None
    return Proposal(settings, "confirmation" if rounds else "search")
