"""What a host boots next. This is a pure function of the study, so resuming and joining need no state."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.analysis.assessment import Assessment, assess
from autotune.analysis.evidence import measured_again
from autotune.models.figures import grouped, settings_key
from autotune.models.threads import on_one_thread
from autotune.records import Study, Trial
from autotune.search import policy
from autotune.search.budget import Budget
from autotune.search.confirmation import closing_boot, leaves_room, next_confirmation, open_boots
from autotune.search.earlier import favourites
from autotune.search.proposal import Ask, Proposal, Wait
from autotune.search.samplers import has_proposal
from autotune.search.table import next_gap, once_values
from autotune.space import key_of


@on_one_thread
def propose(study: Study, host: str, now: float | None = None) -> Proposal | Ask | Wait | None:
    """None means that the study is done. `now` matters only to a study that ends by the wall clock."""
    counted = [trial for trial in study.trials if trial.outcome != "interrupted"]
    if not counted:
        return Proposal(study.baseline, "baseline")
    step = None
    if counted[0].outcome == "measured":
        step = _owners_idea(study, counted, host) or _next(study, host, counted, Budget(study, now))
    # A trial in flight may yet be interrupted, or change what is worth doing.
    return step or (Wait() if any(trial.outcome is None for trial in counted) else None)


def _owners_idea(study: Study, counted: list[Trial], host: str) -> Proposal | None:
    """It goes next, whatever the limits, on a host that has a baseline to set it against."""
    done = {settings_key(trial) for trial in counted if trial.purpose == "try"}
    waiting = [settings for settings in study.tries if key_of(settings) not in done]
    if not waiting or not any(trial.host == host and trial.outcome == "measured" for trial in counted):
        return None
    confirming = [trial for trial in counted if trial.host == host][-1]
    is_half_a_pair = confirming.purpose == "confirmation" and settings_key(confirming) != key_of(study.baseline)
    if is_half_a_pair and not study.is_comparison and closing_boot(assess(study), Budget(study), host):
        return None
    return Proposal(waiting[0], "try")


def _next(study: Study, host: str, counted: list[Trial], budget: Budget) -> Proposal | Ask | None:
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
        flying = any(trial.outcome is None for trial in counted)
        return None if flying else Proposal(assessment.evidence.reference.settings, "reference")
    if step := _after_a_slow_host(assessment, budget, here):
        return step
    if study.is_comparison:
        return _comparison(assessment, here) if budget.fits(1) else None
    return closing_boot(assessment, budget, host) or next(filter(None, _tuning(assessment, budget, host, here)), None)


def _standard_was_cut_short(assessment: Assessment, budget: Budget) -> bool:
    """Whether an earlier limit stopped its pass, and the present one allows at least twice as much."""
    scoring, reference = assessment.scoring, assessment.evidence.reference
    first = scoring.standard.measured[0]
    retried = (
        sum(trial.purpose in ("baseline", "reference") and trial.host == first.host for trial in reference.boots) > 1
    )
    room_s = min(policy.STANDARD_SHARE * budget.total_s, budget.left_s - budget.trial_s)
    needed_s = 2 * max(first.spent_s.get("suite", 0.0), budget.trial_s)
    return len(scoring.items) < len(scoring.suite.items) and not retried and room_s > needed_s and budget.fits(1)


def _after_a_slow_host(assessment: Assessment, budget: Budget, here: list[Trial]) -> Proposal | None:
    """Measure a disturbed trial again, once. A host that is disturbed more often than not is simply that slow."""
    last, measured = here[-1], [trial for trial in here if trial.outcome == "measured"]
    if last.outcome != "measured" or not last.readings.disturbance:
        return None
    is_second = len(measured) > 1 and measured[-2].number in measured_again(measured)
    is_usual = 2 * sum(bool(trial.readings.disturbance) for trial in measured[:-1]) > len(measured)
    owed = last.host in open_boots(assessment)
    if is_second or is_usual or not budget.fits(0, 1 + owed):
        return None
    return Proposal(last.settings, "confirmation" if last.purpose == "confirmation" else "repeat")


def _tuning(assessment: Assessment, budget: Budget, host: str, here: list[Trial]) -> Iterator[Proposal | Ask | None]:
    """What might be booted, in order of preference."""
    study, challengers = assessment.study, assessment.challengers
    flying = [trial for trial in study.trials if trial.outcome is None]
    finalist = challengers[0] if challengers else None
    if finalist and here[-1].purpose == "confirmation" and finalist.key in map(settings_key, here[-2:]):
        yield next_confirmation(assessment, budget)
    if leaves_room(assessment, budget, 1):
        yield from _searches(assessment, budget)
    # The finalist is chosen once every search trial is in, and its first fresh boot may still unseat it.
    if any(trial.purpose != "confirmation" or not finalist or not assessment.pairs(finalist) for trial in flying):
        return
    yield next_confirmation(assessment, budget)
    owed = sum(place != host for place in open_boots(assessment)) if finalist else 0
    if flying or not budget.fits(1) or budget.boots_left <= owed:
        return
    # What the decision does not need completes the table, and a number of trials is spent to the last.
    if not finalist or not assessment.is_confirmed(finalist) or leaves_room(assessment, budget, 1):
        yield _sampled(assessment, policy.NOTHING_TO_LEARN)
    yield next_gap(assessment)
    if study.goal.trials is not None:
        yield _sampled(assessment, 0.0)


def _searches(assessment: Assessment, budget: Budget) -> Iterator[Proposal | Ask | None]:
    study = assessment.study
    boots = grouped(study.trials, settings_key)
    for trials in boots.values():
        if all(trial.outcome == "interrupted" and trial.purpose == "search" for trial in trials):
            yield Proposal(trials[0].settings, "search")
    yield from (Proposal(settings, "search") for settings in favourites(study) if key_of(settings) not in boots)
    yield _clouded(assessment)
    searches = sum(trial.purpose == "search" for trial in study.trials)
    if searches >= policy.ONCE_AFTER and leaves_room(assessment, budget, policy.ONCE_AFTER):
        yield once_values(assessment)
    yield _sampled(assessment, policy.NOTHING_TO_LEARN)
    if study.goal.trials is not None:
        yield next_gap(assessment) or _sampled(assessment, 0.0)


def _clouded(assessment: Assessment) -> Proposal | None:
    """Once the host is calm: the baseline, and settings that could be the best, if only timed while it was slow."""
    evidence = assessment.evidence
    disturbed = [bool(trial.readings.disturbance) for trial in evidence.measured]
    if disturbed[-1] or not any(disturbed):
        return None
    running = sorted(filter(assessment.is_running, evidence.sound), key=assessment.merit, reverse=True)
    hopeful = [c for c in running if assessment.merit(c) + 2 * assessment.doubt(c) >= assessment.merit(running[0])]
    boots = grouped(assessment.study.trials, settings_key)
    for candidate in (evidence.baseline, *hopeful):
        own = boots[candidate.key]
        if len(own) <= policy.MOST_REPEATS and all(trial.readings.disturbance for trial in own):
            return Proposal(candidate.settings, "repeat")
    return None


def _sampled(assessment: Assessment, least_gain: float) -> Ask | None:
    return Ask() if has_proposal(assessment, least_gain) else None


def _comparison(assessment: Assessment, here: list[Trial]) -> Proposal | None:
    """Rounds of every recipe with the baseline first. The first round only introduces them; the rest confirm."""
    evidence, study = assessment.evidence, assessment.study
    failed = {key for key, candidate in evidence.candidates.items() if candidate.outcome != "measured"}
    flying = {settings_key(trial) for trial in study.trials if trial.outcome is None}
    recipes = sorted(study.space.all_settings(), key=lambda settings: key_of(settings) != evidence.baseline.key)
    recipes = [settings for settings in recipes if key_of(settings) not in failed]
    replaced = measured_again(here)
    boots = grouped((trial for trial in here if trial.number not in replaced), settings_key)
    settings = min(recipes, key=lambda recipe: len(boots.get(key_of(recipe), ())))
    rounds = len(boots.get(key_of(settings), ()))
    is_done = rounds >= policy.COMPARISON_ROUNDS and study.goal.trials is None
    if len(recipes) == 1 or key_of(settings) in flying or is_done:
        return None
    return Proposal(settings, "confirmation" if rounds else "search")
