"""Words what a reader should know beside the verdict: drift, warnings, and a recipe that fails most of the suite."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.endings import speeds_of
from autotune.cells import describe_errors
from autotune.models.figures import Noise, grouped
from autotune.models.interval import Interval
from autotune.models.noise import BootNoise
from autotune.records import Trial
from autotune.space import describe, key_of

_MOST_NAMED = 8  # trials in one sentence


def drift(assessment: Assessment) -> Interval | None:
    """Estimate the gain of the later half of the baseline's boots on each host over the earlier half."""
    timing = assessment.timing
    early: list[Trial] = []
    late: list[Trial] = []
    for boots in grouped(assessment.boots(assessment.evidence.baseline), lambda trial: trial.host).values():
        # These are halves in time, since confirmation boots come close together.
        middle = (boots[0].number + boots[-1].number) / 2
        early += [trial for trial in boots if trial.number <= middle]
        late += [trial for trial in boots if trial.number > middle]
    if not (gain := timing.estimates().gain(timing.lead, late, early)):
        return None
    # The drift itself must not count as noise, so the noise is the usual one, and not what these boots show.
    return replace(gain, noise=BootNoise((), Noise(0.0, 0))).interval()


def unsteadiness(drifted: Interval | None) -> str | None:
    """Word a drift that is clear and large enough to matter."""
    if not (drifted and drifted.low and drifted.high) or drifted.low <= 1 <= drifted.high:
        return None
    if 1 / criteria.CLEAR_LEAD < drifted.estimate < criteria.CLEAR_LEAD:
        return None
    change = f"{abs(drifted.estimate - 1):.0%} {'faster' if drifted.estimate > 1 else 'slower'}"
    return f"Your recipe itself ran {change} late in the study than early, so the machine was not steady."


def alarm(assessment: Assessment) -> str | None:
    scoring = assessment.scoring
    scored = assessment.evidence.baseline if scoring.is_scored(assessment.evidence.baseline) else scoring.standard
    quality = scoring.scores(scored).quality
    if quality is None or quality >= criteria.FAILING_SUITE or scoring.suite.geometric:
        return None
    advice = "The usual cause is the wrong tool-call parser or chat template, which no knob repairs."
    if assessment.needs_repair:
        advice = "Plain settings do clearly better."
    who = "Your recipe" if scored is assessment.evidence.baseline else "Even with plain settings, your recipe"
    return f"{who} scores only {quality:.0f} of 100 on the quality tests. {advice}"


def warnings(assessment: Assessment) -> Iterator[str]:
    evidence = assessment.evidence
    if throttled := [trial for trial in evidence.measured if trial.readings.throttled]:
        yield f"The GPU was throttled during {_named(throttled)}, which may understate the speed."
    yield from _disturbances(assessment)
    idle = [(t, knob, why) for t in evidence.finished if t.boot for knob, why in t.boot.no_effect.items()]
    for knob, rows in grouped(idle, lambda row: row[1]).items():
        yield f"{knob} had no effect in {_named([row[0] for row in rows])}: {rows[0][2].rstrip('.')}."
    lengths = grouped(evidence.measured, lambda trial: trial.boot.context_tokens if trial.boot else None)
    if len(known := {length: trials for length, trials in lengths.items() if length}) > 1:
        each = "; ".join(f"{length} tokens in {_named(trials)}" for length, trials in known.items())
        yield f"The context lengths differ, which confounds speed, memory and KV capacity: {each}."
    yield from _gaps(assessment)
    yield from _replay(assessment)


def _disturbances(assessment: Assessment) -> Iterator[str]:
    disturbed = [trial for trial in assessment.evidence.measured if trial.readings.disturbance]
    for counts, trials in grouped(disturbed, lambda trial: bool(assessment.timing.timed([trial]))).items():
        outcome = "Those timings count for less" if counts else "Those settings were measured again"
        why = (trials[0].readings.disturbance or "").rstrip(".")
        yield f"The machine was slow during {_named(trials)}: {why[:1].lower()}{why[1:]}. {outcome}."


def _gaps(assessment: Assessment) -> Iterator[str]:
    evidence, scoring, study = assessment.evidence, assessment.scoring, assessment.study
    plain = evidence.candidates.get(key_of(study.plain)) if study.plain is not None else None
    if plain and not plain.measured:
        yield f"Plain settings ({describe(plain.settings)}) failed, so damage in your own recipe would go unseen."
    if scoring.judges and scoring.standard is not evidence.reference:
        yield "To save time plain settings did not run the quality tests, so scores are set against your recipe's."
    if failed := [trial for trial in evidence.baseline.boots if trial.outcome != "measured"]:
        yield f"Your own recipe failed in {_named(failed)}: {failed[0].cause}."
    if len(scoring.items) < len(scoring.suite.items):
        yield f"The budget allowed only {len(scoring.items)} of the {len(scoring.suite.items)} quality tests."
    if blank := [c.boots[0] for c in evidence.candidates.values() if scoring.is_unscorable(c)]:
        yield f"The quality tests could not score the replies of {_named(blank)}, whose quality is therefore unknown."
        details = Counter(item.detail for trial in blank for item in trial.items if item.score is None and item.detail)
        yield from (f"{why[:1].upper()}{why[1:].rstrip('.')}." for why, _ in details.most_common(1))
    for objective in study.goal.objectives:
        if objective != "quality" and not any(map(assessment.timing.measured(objective), evidence.measured)):
            yield f"No trial could measure {objective}, so the front leaves it out."


def _replay(assessment: Assessment) -> Iterator[str]:
    """Name the owner's turns that did not fit, were refused or converted, or got a broken reply."""
    measured = assessment.evidence.measured
    for workload in (workload for workload in assessment.study.probes.workloads if workload.prompts):
        speeds = [speed for speed in speeds_of(measured) if speed.workload == workload.name]
        yield from (f"On {workload.file or workload.name}, over all trials: {why}." for why in describe_errors(*speeds))


def _named(trials: Sequence[Trial]) -> str:
    numbers = ", ".join(str(trial.number) for trial in trials[:_MOST_NAMED])
    more = f" and {len(trials) - _MOST_NAMED} more" if len(trials) > _MOST_NAMED else ""
    return f"trial{'s' * (len(trials) > 1)} {numbers}{more}"
