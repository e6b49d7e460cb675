"""The recommendation."""

from __future__ import annotations

import statistics
from dataclasses import replace
from typing import Literal

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.findings import Candidate, Capacity, Repair, Verdict
from autotune.analysis.pairs import Comparison, matched, turn_figures
from autotune.models.interval import Interval
from autotune.objectives import ladder, streams_held
from autotune.records import Objective, Trial
from autotune.space import changes

Kind = Literal["better", "keep", "unconfirmed"]
_NOTICED: tuple[Objective, ...] = ("latency", "ttft", "speed")
_UNSCORABLE = "the quality tests could not score its replies; `--quality tools` or a file of your own prompts may."


def verdict(assessment: Assessment) -> Verdict:
    kind, chosen, reason = _decision(assessment)
    scoring = assessment.scoring
    found = Verdict(
        kind,
        chosen.trial,
        chosen.settings,
        reason,
        _speedup(assessment, chosen),
        fresh_boots=len(assessment.pairs(chosen)),
        loss=scoring.loss(chosen),
        passes=scoring.scores(chosen).passes,
        soaked=chosen.soaked,
        repair=_repair(assessment, chosen) if assessment.needs_repair else None,
        objective=assessment.timing.lead,
        capacity=_capacity(assessment, chosen),
    )
    return _with_turns(assessment, chosen, found)


def _decision(assessment: Assessment) -> tuple[Kind, Candidate, str]:
    challengers, baseline = assessment.challengers, assessment.evidence.baseline
    if winner := next(filter(assessment.is_confirmed, challengers), None):
        reason = "Fresh boots confirmed that it is faster."
        if assessment.needs_repair:
            reason = "Your recipe is clearly worse than plain settings, and these settings repair it."
        if faster := _unscorable_above(assessment, winner):
            reason += f" Trial {faster.trial} was faster still, but {_UNSCORABLE}"
        return "better", winner, reason
    leaders = [candidate for candidate in challengers if _may_lead(assessment, candidate)]
    # The first release put settings that had passed the suite first.
    leaders.sort(key=lambda candidate: not assessment.study.goal.lead and not assessment.is_acceptable(candidate))
    if leaders:
        return "unconfirmed", leaders[0], _what_is_missing(assessment, leaders[0])
    if faster := _unscorable_above(assessment, baseline):
        return "unconfirmed", faster, f"It passed the checks, but {_UNSCORABLE}"
    if any(assessment.pairs(candidate) and not _looks_faster(assessment, candidate) for candidate in challengers):
        return "unconfirmed", baseline, "The fresh boots were too noisy to tell the best rival from your recipe."
    if any(_looks_faster(assessment, candidate) for candidate in challengers):
        return "unconfirmed", baseline, "Faster settings were found, but their quality is in doubt."
    kind, reason = _without_challenger(assessment)
    return kind, baseline, reason


def _may_lead(assessment: Assessment, candidate: Candidate) -> bool:
    """Whether an owner who acts on an unconfirmed verdict is likely to be no worse off."""
    untested = criteria.SAFE_RISK if assessment.study.goal.lead else criteria.ACCEPTABLE_RISK
    likely_sound = assessment.is_acceptable(candidate) or assessment.risk(candidate) < untested
    return likely_sound and (_looks_faster(assessment, candidate) or not assessment.study.goal.lead)


def _looks_faster(assessment: Assessment, candidate: Candidate) -> bool:
    speedup = _speedup(assessment, candidate)
    return assessment.needs_repair or (speedup is not None and speedup.estimate > 1)


def _speedup(assessment: Assessment, candidate: Candidate) -> Interval | None:
    baseline, timed = assessment.evidence.baseline, assessment.timing.timed
    if candidate is baseline or assessment.pairs(candidate):
        return assessment.fresh_speedup(candidate)
    # The boots that chose a leader flatter it, so they give no interval.
    seen = assessment.seen_speedup(timed(candidate.measured), timed(baseline.measured))
    return Interval(seen.estimate) if seen else None


def _unscorable_above(assessment: Assessment, chosen: Candidate) -> Candidate | None:
    """The best settings that are clearly faster than `chosen` and that the suite could not judge."""
    for candidate in sorted(filter(assessment.scoring.is_unscorable, assessment.evidence.sound), key=assessment.merit)[
        ::-1
    ]:
        lead = assessment.merit(candidate) - assessment.merit(chosen)
        if lead > 2 * max(assessment.doubt(candidate), assessment.doubt(chosen)) and assessment.risk(candidate) < 1 / 2:
            return candidate
    return None


def _without_challenger(assessment: Assessment) -> tuple[Kind, str]:
    evidence = assessment.evidence
    tried, size = len(evidence.candidates), evidence.study.space.size
    if tried == 1 < size:
        return "unconfirmed", "No other settings have been tried."
    extent = f" ({tried} of {size} combinations tried)" if tried < size else ""
    if extent and evidence.study.state != "finished":
        return "unconfirmed", f"The study has not finished, and nothing leads yet{extent}."
    if any(map(assessment.is_refuted, evidence.sound)):
        return "keep", f"On fresh boots the best rival was no faster than your recipe{extent}."
    return "keep", f"Nothing else was clearly faster at the same quality{extent}."


def _what_is_missing(assessment: Assessment, leader: Candidate) -> str:
    if assessment.scoring.awaits_standard:
        return "Time ran out before the quality tests had anything to compare with."
    if not assessment.scoring.has_passed(leader):
        return "It has not run all the quality tests."
    if not assessment.pairs(leader):
        return "It has not been booted again beside your recipe."
    if not assessment.is_acceptable(leader):
        return "More runs of the quality tests are needed to tell a real loss from chance."
    if not leader.soaked:
        return "It has not been tried under heavy load."
    return "More fresh boots are needed to tell it from your recipe."


def _repair(assessment: Assessment, chosen: Candidate) -> Repair:
    evidence, scoring, baseline = assessment.evidence, assessment.scoring, assessment.evidence.baseline
    pair = scoring.pair(baseline) if scoring.standard is not baseline else None
    # Only a knob on which plain settings differ from the recipe can be what damaged it.
    suspects = changes(baseline.settings, evidence.reference.settings)
    made = changes(baseline.settings, chosen.settings)
    return Repair(
        pair.loss if pair else None,
        evidence.baseline_failures + scoring.safety_regressions(baseline),
        {name: value for name, value in made.items() if name in suspects} or made,
    )


def _sides(assessment: Assessment, chosen: Candidate) -> tuple[list[Trial], list[Trial]]:
    """The boots of `chosen` and of the baseline that its speed-up comes from."""
    if pairs := assessment.pairs(chosen):
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return assessment.timing.timed(chosen.measured), assessment.timing.timed(assessment.evidence.baseline.measured)


def _with_turns(assessment: Assessment, chosen: Candidate, found: Verdict) -> Verdict:
    timing, pairs = assessment.timing, assessment.pairs(chosen)
    ours, theirs = _sides(assessment, chosen)
    comparison = Comparison.of(pairs or matched(ours, theirs, timing.cell), timing.cell)
    if assessment.is_paired_by_text(chosen):
        after, before = (turn_figures(side) for side in zip(*comparison.sides, strict=True))
    else:
        after, before = (turn_figures([trial.speeds[0] for trial in side]) for side in (ours, theirs))
        if timing.lead == "latency" and before.latency_ms and found.speedup:  # they may have had other prompts
            after = replace(after, latency_ms=before.latency_ms / found.speedup.estimate)
    changed = {name: comparison.speedup(name, timing.pair_noise) for name in _NOTICED}
    worse = [name for name, by in changed.items() if by and by.estimate < criteria.CLEARLY_WORSE and (by.high or 1) < 1]
    searched = {s.prompt for t in timing.trials if t.purpose != "confirmation" for s in t.speeds[0].samples}
    fresh = {sample.prompt for side, _ in comparison.sides for sample in side.samples} - searched
    return replace(found, before=before, after=after, worse=tuple(worse), fresh_turns=len(fresh) if pairs else 0)


def _capacity(assessment: Assessment, chosen: Candidate) -> Capacity | None:
    if not (targets := assessment.study.goal.targets):
        return None
    sides = _sides(assessment, chosen)
    winner, baseline = (statistics.median_low(streams_held(t.speeds, targets) for t in side) for side in sides)
    return Capacity(baseline, winner, max(ladder(trial.speeds)[-1].concurrency for side in sides for trial in side))
