"""Gives each settings its figures and its rank, and finds the Pareto front."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.analysis.assessment import Assessment
from autotune.analysis.findings import Candidate, SampleSize
from autotune.analysis.scoring import Scoring
from autotune.analysis.shortfalls import side_effects
from autotune.cells import measurements
from autotune.models.figures import t95
from autotune.models.interval import Interval
from autotune.objectives import OBJECTIVES
from autotune.records import Objective


def ranked(assessment: Assessment) -> tuple[Candidate, ...]:
    """Order the candidates: the fastest first, then those that give up too much, then those that failed."""
    evidence, scoring = assessment.evidence, assessment.scoring

    def tier(candidate: Candidate) -> int:
        if candidate.outcome != "measured":
            return 2
        loss = scoring.loss(candidate)
        is_lossy = (loss is not None and loss.estimate > scoring.max_loss) or scoring.safety_regressions(candidate)
        is_suspect = assessment.risk(candidate) > 1 / 2 and not assessment.is_acceptable(candidate)
        is_unfit = assessment.needs_repair if candidate is evidence.baseline else candidate.key in evidence.shortfalls
        return int(bool(is_lossy or is_suspect or is_unfit))

    def slowness(candidate: Candidate) -> float:
        speedup = assessment.speedup(candidate)
        return -speedup.estimate if speedup else math.inf

    levels = {
        name: assessment.timing.estimates().level(name, assessment.boots(evidence.baseline)) for name in OBJECTIVES
    }
    ordered: list[Candidate] = []
    head, rank = None, 0
    for candidate in sorted(evidence.candidates.values(), key=lambda c: (tier(c), slowness(c), c.trial)):
        if head is None or tier(head) != tier(candidate) or _is_slower(assessment, candidate, head):
            head, rank = candidate, len(ordered) + 1
        figures = _with_figures(assessment, candidate, levels)
        ordered.append(replace(figures, rank=rank) if candidate.outcome == "measured" else figures)
    return tuple(ordered)


def front(assessment: Assessment, pooled: Sequence[Candidate]) -> tuple[int, ...]:
    """Return the trials that no other beats on every objective. A member has a figure for every one.

    Quality is compared in tenths of a point, as it is shown, so that a last digit keeps no slow settings on the front.
    """
    measured = [candidate for candidate in pooled if candidate.outcome == "measured"]
    wanted = assessment.study.goal.objectives
    objectives = [name for name in wanted if any(name in c.objectives for c in measured)] or [assessment.timing.lead]
    whole = [candidate for candidate in measured if all(name in candidate.objectives for name in objectives)]
    signs = [-1 if OBJECTIVES[name].minimised else 1 for name in objectives]
    points = np.array([[candidate.objectives[name].estimate for name in objectives] for candidate in whole]) * signs
    points = np.where([name == "quality" for name in objectives], points.round(1), points)
    beaten = [((points >= point).all(axis=1) & (points > point).any(axis=1)).any() for point in points]
    return tuple(candidate.trial for candidate, lost in zip(whole, beaten, strict=True) if not lost)


def _is_slower(assessment: Assessment, candidate: Candidate, head: Candidate) -> bool:
    behind = assessment.speedup(candidate, head)
    return behind is None or (behind.high or math.inf) < 1


def _with_figures(assessment: Assessment, candidate: Candidate, levels: dict[Objective, Interval | None]) -> Candidate:
    """Add its figures. Each is the baseline's, moved by its gain over the baseline, so that the two always agree."""
    scoring, objectives = assessment.scoring, {}
    for name, level in levels.items():
        if level and candidate is assessment.evidence.baseline:
            objectives[name] = level
        elif level and (gain := assessment.speedup(candidate, objective=name)) and gain.low and gain.high:
            power = -1 if OBJECTIVES[name].minimised else 1
            low, high = sorted(level.estimate * bound**power for bound in (gain.low, gain.high))
            objectives[name] = Interval(level.estimate * gain.estimate**power, low, high)
    loss = scoring.loss(candidate)
    if loss and (quality := _quality(scoring, candidate, loss)):
        objectives["quality"] = quality
    evidence = assessment.evidence
    shortfall = evidence.shortfalls.get(candidate.key)
    boots = candidate.measured or candidate.boots
    return replace(
        candidate,
        objectives=objectives,
        speedup=assessment.speedup(candidate),
        loss=loss,
        sample=_sample_size(assessment, candidate),
        passes=scoring.scores(candidate).passes,
        safety_regressions=scoring.safety_regressions(candidate),
        shortfall=shortfall.sentence if shortfall else None,
        side_effects=side_effects(assessment.study, boots[0], evidence.baseline.measured[0]),
    )


def _sample_size(assessment: Assessment, candidate: Candidate) -> SampleSize:
    boots = [measurements(trial, assessment.timing.cell) for trial in assessment.boots(candidate)]
    timed, wide = (sum(len(speed.samples) for boot in boots for speed in boot[side]) for side in (0, 1))
    return SampleSize(len(boots), timed, wide)


def _quality(scoring: Scoring, candidate: Candidate, loss: Interval) -> Interval | None:
    """Return the standard's quality less the paired loss, so that a pass that stopped early is on the same scale."""
    standard = scoring.scores(scoring.standard)
    if (level := standard.quality) is None:
        return None
    low, high = loss.low, loss.high
    if candidate is scoring.standard:
        noise = scoring.repeat_noise
        margin = t95(noise.freedom) * math.sqrt(noise.variance / standard.runs.sum())
        low, high = (-margin, margin) if noise.freedom else (None, None)

    def points(lost: float) -> float:
        return min(100.0, max(0.0, level - lost))

    if low is None or high is None:
        return Interval(points(loss.estimate))
    return Interval(points(loss.estimate), points(high), points(low))
