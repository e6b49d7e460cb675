"""The recommendation, and the evidence that is shown with it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal

from autotune.analysis import criteria, shortfalls
from autotune.analysis.assessment import Assessment
from autotune.analysis.costs import Costs
from autotune.analysis.findings import (
    NOTICED,
    Candidate,
    Capacity,
    LongContextFigures,
    Repair,
    TurnFigures,
    Verdict,
)
from autotune.analysis.unverified import unverified
from autotune.models.interval import Z95, Interval
from autotune.objectives import ladder, streams_held
from autotune.records import LongContext, Objective, Trial
from autotune.space import changes

Kind = Literal["better", "keep", "unconfirmed"]
_UNSCORABLE = "the quality tests could not score its replies; `--quality tools` or a file of your own prompts may."


def verdict(assessment: Assessment, ranked: Sequence[Candidate]) -> Verdict:
    """Decide, and take the figures from `ranked`, which holds the candidates with their estimates."""
    kind, chosen, reason = _decision(assessment)
    baseline = assessment.evidence.baseline
    before, after = (next(one for one in ranked if one.key == side.key) for side in (baseline, chosen))
    gains = {name: assessment.speedup(chosen, objective=name) for name in NOTICED if chosen is not baseline}
    return Verdict(
        kind,
        chosen.trial,
        chosen.settings,
        reason,
        None if chosen is baseline else after.speedup,
        fresh_boots=0 if chosen is baseline else len(assessment.fresh_boots(chosen)),
        loss=after.loss,
        passes=after.passes,
        soaked=chosen.soaked,
        repair=_repair(assessment, chosen) if assessment.needs_repair else None,
        objective=assessment.timing.lead,
        before=_turn_figures(assessment, baseline, before.objectives),
        after=_turn_figures(assessment, chosen, after.objectives),
        worse=tuple(name for name, gain in gains.items() if name != "kv_capacity" and _is_clearly_worse(gain)),
        fresh_turns=0 if chosen is baseline else _fresh_turns(assessment, chosen),
        capacity=_capacity(assessment, chosen),
        gains={name: gain for name, gain in gains.items() if gain},
        before_sample=before.sample,
        after_sample=after.sample,
        unverified=() if chosen is baseline else tuple(unverified(assessment, chosen)),
        passed_over=_passed_over(assessment, chosen),
        long_context=_long_context(chosen, baseline),
        settling_s=_settling_s(assessment) if kind == "unconfirmed" else None,
    )


# ---- The decision


def _decision(assessment: Assessment) -> tuple[Kind, Candidate, str]:
    """Return the kind of verdict, the candidate that it names, and the reason."""
    baseline = assessment.evidence.baseline
    if winner := assessment.winner:
        reason = "A fresh boot confirmed that it is faster."
        if assessment.needs_repair:
            reason = "Your recipe is clearly worse than plain settings, and these settings repair it."
        if faster := _unscorable_above(assessment, winner):
            reason += f" Trial {faster.trial} was faster still, but {_UNSCORABLE}"
        return "better", winner, reason
    rivals = _open_rivals(assessment)
    if leader := next((rival for rival in rivals if _may_lead(assessment, rival)), None):
        return "unconfirmed", leader, _what_is_missing(assessment, leader)
    if faster := _unscorable_above(assessment, baseline):
        return "unconfirmed", faster, f"It passed the checks, but {_UNSCORABLE}"
    if doubtful := [r for r in rivals if _looks_faster(assessment, r) and not _is_likely_sound(assessment, r)]:
        return "unconfirmed", baseline, f"Trial {doubtful[0].trial} may be faster, but its quality is not known yet."
    if rivals:
        return "unconfirmed", baseline, "The boots were too noisy to tell the best rival from your recipe."
    kind, reason = _without_rival(assessment)
    return kind, baseline, reason


def _open_rivals(assessment: Assessment) -> list[Candidate]:
    """Return the challengers that stand in the way of keeping the recipe."""
    return [c for c in assessment.challengers if assessment.needs_repair or assessment.may_be_noticed(c)]


def _may_lead(assessment: Assessment, candidate: Candidate) -> bool:
    """Tell whether an owner who acts on an unconfirmed verdict is likely to be no worse off."""
    least_gain = assessment.gain(candidate) - Z95 * assessment.gain_error(candidate)
    is_likely_as_fast = assessment.needs_repair or least_gain > -criteria.NOTICED_GAIN
    return _is_likely_sound(assessment, candidate) and is_likely_as_fast and _looks_faster(assessment, candidate)


def _is_likely_sound(assessment: Assessment, candidate: Candidate) -> bool:
    return assessment.is_acceptable(candidate) or assessment.risk(candidate) < criteria.SAFE_RISK


def _looks_faster(assessment: Assessment, candidate: Candidate) -> bool:
    speedup = assessment.speedup(candidate)
    return assessment.needs_repair or (speedup is not None and speedup.estimate > 1)


def _unscorable_above(assessment: Assessment, chosen: Candidate) -> Candidate | None:
    """Return the best settings that are clearly faster than `chosen` and that the suite could not judge."""
    unscorable = filter(assessment.scoring.is_unscorable, assessment.evidence.sound)
    for candidate in sorted(unscorable, key=assessment.net_gain, reverse=True):
        lead = assessment.speedup(candidate, chosen)
        if lead and (lead.low or 0.0) > 1 and assessment.risk(candidate) < 1 / 2:
            return candidate
    return None


def _passed_over(assessment: Assessment, chosen: Candidate) -> int | None:
    """Return the trial of the best settings that seem faster than `chosen` but have a shortfall."""
    short = [assessment.evidence.candidates[key] for key in assessment.evidence.shortfalls]
    leads = {rival.trial: lead.estimate for rival in short if (lead := assessment.speedup(rival, chosen))}
    return max(
        (trial for trial, lead in leads.items() if lead > criteria.CLEAR_LEAD), key=leads.__getitem__, default=None
    )


def _without_rival(assessment: Assessment) -> tuple[Kind, str]:
    evidence = assessment.evidence
    tried, size = len(evidence.candidates), evidence.study.space.size
    if tried == 1 < size:
        return "unconfirmed", "No other settings have been tried."
    extent = f" ({tried} of {size} combinations tried)" if tried < size else ""
    if extent and evidence.study.state != "finished":
        return "unconfirmed", f"The study has not finished, and nothing leads yet{extent}."
    if _passed_over(assessment, evidence.baseline) is not None:
        return "keep", f"Nothing else was clearly faster without giving something up{extent}."
    if any(assessment.fresh_boots(candidate) for candidate in evidence.sound if candidate is not evidence.baseline):
        return "keep", f"On fresh boots no rival was noticeably faster than your recipe at the same quality{extent}."
    return "keep", f"Nothing else was clearly faster at the same quality{extent}."


def _what_is_missing(assessment: Assessment, leader: Candidate) -> str:
    if assessment.scoring.awaits_standard:
        return "Time ran out before the quality tests had anything to compare with."
    if not assessment.scoring.has_passed(leader):
        return "It has not run all the quality tests."
    if not assessment.fresh_boots(leader):
        return "It has not been booted again, on new prompts."
    if not assessment.is_acceptable(leader):
        return "More runs of the quality tests are needed to tell a real loss from chance."
    if assessment.awaits_long_context(leader):
        return "It has not been tested at long context."
    if assessment.awaits_baseline(leader):
        return "It failed on requests that your recipe has not been sent yet."
    if not leader.soaked:
        return "It has not been tried under heavy load."
    return "More fresh boots are needed to tell it from your recipe."


def _settling_s(assessment: Assessment) -> float:
    """Estimate the time that it takes to find a rival of sound quality, and then to show its gain."""
    costs, scoring, baseline = Costs(assessment.source), assessment.scoring, assessment.evidence.baseline
    rival, boots = next(iter(_open_rivals(assessment)), baseline), 2.0
    if rival is not baseline and not assessment.has_shown_its_gain(rival):
        boots = max(boots, min(assessment.boots_to_show(rival), criteria.MOST_LOOKS) - assessment.looks(rival))
    risk = min(assessment.risk(rival), criteria.HOPELESS_RISK)
    rejected = risk / (1 - risk)  # the finalists that are expected to fail the suite before one passes it
    boots_s = (math.ceil(boots) + rejected) * (costs.reboot_s + costs.trial_s)
    pass_s = len(scoring.suite.items) * costs.item_s(baseline.measured[-1].speed)
    return boots_s + costs.finals_s + (1 + rejected + scoring.awaits_standard) * pass_s


# ---- Its evidence


def _is_clearly_worse(gain: Interval | None) -> bool:
    return gain is not None and gain.estimate < criteria.CLEARLY_WORSE and (gain.high or 1.0) < 1


def _repair(assessment: Assessment, chosen: Candidate) -> Repair:
    evidence, scoring, baseline = assessment.evidence, assessment.scoring, assessment.evidence.baseline
    # Only a knob on which plain settings differ from the recipe can be what damaged it.
    suspects = changes(baseline.settings, evidence.reference.settings)
    made = changes(baseline.settings, chosen.settings)
    return Repair(
        scoring.loss(baseline) if scoring.standard is not baseline else None,
        evidence.baseline_failures + scoring.safety_regressions(baseline),
        {name: value for name, value in made.items() if name in suspects} or made,
    )


def _turn_figures(assessment: Assessment, candidate: Candidate, figures: Mapping[Objective, Interval]) -> TurnFigures:
    latency, ttft, speed, pool = (figures[name].estimate if name in figures else None for name in NOTICED)
    hits = [trial.speeds[0].cache_hit_rate for trial in assessment.boots(candidate)]
    known = [rate for rate in hits if rate is not None]
    hit_rate, preemptions = statistics.fmean(known) if known else None, shortfalls.preemptions(candidate.measured)
    return TurnFigures(latency, ttft, speed, hit_rate, round(pool) if pool else None, preemptions)


def _long_context(chosen: Candidate, baseline: Candidate) -> LongContextFigures | None:
    ours, theirs = (shortfalls.long_context_of(side.measured) for side in (chosen, baseline))
    if theirs is None:
        return None

    def mean_ms(side: LongContext | None, candidate: Candidate) -> float | None:
        is_calm = any(trial.long_context is side and not trial.readings.disturbance for trial in candidate.measured)
        if not (side and side.turns and side.tokens == theirs.tokens and is_calm):
            return None
        return statistics.fmean(shortfalls.turn_ms(turn, theirs.reply_tokens) for turn in side.turns)

    failure = next((step for step in theirs.steps if step.broken or step.missed >= shortfalls.LOST_FACTS), None)
    return LongContextFigures(ours.tokens if ours else None, mean_ms(theirs, baseline), mean_ms(ours, chosen), failure)


def _fresh_turns(assessment: Assessment, chosen: Candidate) -> int:
    """Count the prompts of its fresh boots that played no part in choosing it."""

    def prompts(trials: Sequence[Trial]) -> set[str]:
        return {
            sample.prompt for trial in trials for speed in (trial.speeds[0], *trial.further) for sample in speed.samples
        }

    searched = [trial for trial in assessment.timing.trials if trial.purpose not in ("confirmation", "baseline")]
    return len(prompts(assessment.fresh_boots(chosen)) - prompts(searched))


def _capacity(assessment: Assessment, chosen: Candidate) -> Capacity | None:
    if not (targets := assessment.study.goal.targets):
        return None
    # Only the baseline's first boot and fresh boots look for the exact number of streams.
    sides = [assessment.fresh_boots(chosen) or assessment.boots(chosen), assessment.boots(assessment.evidence.baseline)]
    winner, baseline = (statistics.median_low(streams_held(t.speeds, targets) for t in side) for side in sides)
    return Capacity(baseline, winner, max(ladder(trial.speeds)[-1].concurrency for side in sides for trial in side))
