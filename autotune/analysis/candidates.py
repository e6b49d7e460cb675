"""Each settings with its repeats pooled, their ranks, and the front."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.analysis.assessment import Assessment
from autotune.analysis.findings import Candidate
from autotune.analysis.scoring import Scoring
from autotune.models.figures import Figure, Noise, grouped, log_figures, t95
from autotune.models.interval import Interval
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Trial

_MODELLED_FREEDOM = 10  # that the regression's figure for the noise is worth


def ranked(assessment: Assessment) -> tuple[Candidate, ...]:
    """Fastest first; then those that lose too much quality, or by their relatives likely do; then those that failed."""
    evidence, timing = assessment.evidence, assessment.timing
    suspects = {c.key for c in evidence.sound if assessment.risk(c) > 1 / 2 and not assessment.is_acceptable(c)}
    if assessment.needs_repair:
        suspects.add(evidence.baseline.key)
    pools = {objective: _Pool(assessment, timing.figure(objective)) for objective in OBJECTIVES}
    pooled = [_with_figures(assessment, candidate, pools) for candidate in evidence.candidates.values()]

    def tier(candidate: Candidate) -> int:
        if candidate.outcome != "measured":
            return 2
        lossy = candidate.loss is not None and candidate.loss.estimate > assessment.scoring.max_loss
        return int(lossy or candidate.key in suspects or bool(candidate.safety_regressions))

    # Until some settings has been repeated, only the regression has a figure for the noise.
    noise = timing.boot_noise if timing.boot_noise.freedom else Noise(timing.beliefs.noise_variance, _MODELLED_FREEDOM)
    ordered: list[Candidate] = []
    head = None
    for candidate in sorted(pooled, key=lambda c: (tier(c), -_log_speedup(c), c.trial)):
        if head is None or tier(head) != tier(candidate) or _is_slower(candidate, head, noise):
            head = replace(candidate, rank=len(ordered) + 1)
        ordered.append(replace(candidate, rank=head.rank) if candidate.outcome == "measured" else candidate)
    return tuple(ordered)


def front(assessment: Assessment, pooled: Sequence[Candidate]) -> tuple[int, ...]:
    """An objective that no trial could measure drops out; of the others, a member has been measured on every one."""
    measured = [candidate for candidate in pooled if candidate.outcome == "measured"]
    wanted = assessment.study.goal.objectives
    objectives = [name for name in wanted if any(name in c.objectives for c in measured)] or [assessment.timing.lead]
    whole = [candidate for candidate in measured if all(name in candidate.objectives for name in objectives)]
    signs = [-1 if OBJECTIVES[name].minimised else 1 for name in objectives]
    points = np.array([[candidate.objectives[name].estimate for name in objectives] for candidate in whole]) * signs
    beaten = [((points >= point).all(axis=1) & (points > point).any(axis=1)).any() for point in points]
    return tuple(candidate.trial for candidate, lost in zip(whole, beaten, strict=True) if not lost)


def _log_speedup(candidate: Candidate) -> float:
    return math.log(candidate.speedup.estimate) if candidate.speedup else -math.inf


def _is_slower(candidate: Candidate, head: Candidate, noise: Noise) -> bool:
    gap = noise.around(0.0, 1 / len(candidate.trials) + 1 / len(head.trials))
    return _log_speedup(head) - _log_speedup(candidate) > math.log(gap.high or math.inf)


class _Pool:
    """Averages one figure over boots, on the scale of the first host."""

    def __init__(self, assessment: Assessment, figure: Figure) -> None:
        self._figure, self._noise = figure, Noise.between_boots(assessment.timing.trials, figure)
        by_host = grouped(assessment.timing.timed(assessment.evidence.baseline.measured), lambda trial: trial.host)
        logs = {host: log_figures(trials, figure) for host, trials in by_host.items()}
        means = {host: statistics.fmean(values) for host, values in logs.items() if values}
        self._levels = {host: mean - next(iter(means.values())) for host, mean in means.items()}

    def of(self, trials: Sequence[Trial]) -> Interval | None:
        logs = [math.log(value) - self._levels.get(t.host, 0.0) for t in trials if (value := self._figure(t))]
        return self._noise.around(statistics.fmean(logs), 1 / len(logs)) if logs else None


def _with_figures(assessment: Assessment, candidate: Candidate, pools: dict[Objective, _Pool]) -> Candidate:
    scoring, timing, baseline = assessment.scoring, assessment.timing, assessment.evidence.baseline
    ran = timing.timed(candidate.boots) + [trial for trial in candidate.boots if trial.outcome == "damaged"]
    objectives = {name: figure for name, pool in pools.items() if (figure := pool.of(ran))}
    loss = scoring.loss(candidate)
    if loss and (quality := _quality(scoring, candidate, loss)):
        objectives["quality"] = quality
    speedup = assessment.seen_speedup(ran, timing.timed(baseline.measured))
    if speedup and timing.lead == "latency" and timing.turns:
        luck = timing.turns.decode_share * timing.turns.text_doubt(candidate.settings, baseline.settings)
        speedup = speedup.widened(luck)
    return replace(
        candidate,
        objectives=objectives,
        speedup=Interval(1.0, 1.0, 1.0) if candidate is baseline else speedup,
        loss=loss,
        passes=scoring.scores(candidate).passes,
        safety_regressions=scoring.safety_regressions(candidate),
    )


def _quality(scoring: Scoring, candidate: Candidate, loss: Interval) -> Interval | None:
    """The standard's quality less the paired loss, so that a pass that stopped early is on the same scale."""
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
