"""Each settings with its repeats pooled, their ranks, and the front."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from autotune.analysis.contest import Contest
from autotune.analysis.evidence import Evidence, Standing
from autotune.analysis.findings import Candidate
from autotune.models.figures import Noise, figure_of, figures, grouped, log_figures, ratio, t95
from autotune.models.interval import Interval
from autotune.objectives import OBJECTIVES
from autotune.records import Objective

_FIGURES: tuple[Objective, ...] = tuple(objective for objective in get_args(Objective) if objective != "quality")


def candidates(contest: Contest) -> tuple[Candidate, ...]:
    """Fastest first; then those that lose too much quality, or by their relatives likely do; then those that failed."""
    evidence = contest.evidence
    suspects = {c.standing.number for c in contest.contenders.values() if c.risk > 0.5 and not contest.is_acceptable(c)}
    noises = {objective: Noise.between_boots(evidence.measured, figure_of(objective)) for objective in _FIGURES}
    levels = {objective: _host_levels(evidence, objective) for objective in _FIGURES}
    pooled = [_candidate(evidence, standing, noises, levels) for standing in evidence.standings.values()]

    def tier(candidate: Candidate) -> int:
        if candidate.outcome != "measured":
            return 2
        lossy = candidate.loss is not None and candidate.loss.estimate > evidence.max_loss
        unrepaired = candidate.trial == evidence.baseline.number and evidence.needs_repair
        return int(lossy or candidate.trial in suspects or unrepaired or bool(candidate.safety_regressions))

    # Until some settings has been repeated, only the regression has a figure for the noise.
    noise = evidence.boot_noise if evidence.boot_noise.freedom else Noise(evidence.speed.noise_variance, 10)
    ranked: list[Candidate] = []
    head = None
    for candidate in sorted(pooled, key=lambda c: (tier(c), -_log_speedup(c), c.trial)):
        if head is None or tier(head) != tier(candidate) or _is_slower(candidate, head, noise):
            head = replace(candidate, rank=len(ranked) + 1)
        ranked.append(replace(candidate, rank=head.rank) if candidate.outcome == "measured" else candidate)
    return tuple(ranked)


def front(evidence: Evidence, pooled: Sequence[Candidate]) -> tuple[int, ...]:
    """An objective that no trial could measure drops out; of the others, a member has been measured on every one."""
    measured = [candidate for candidate in pooled if candidate.outcome == "measured"]
    objectives = [o for o in evidence.study.goal.objectives if any(o in c.objectives for c in measured)] or ["speed"]
    whole = [candidate for candidate in measured if all(o in candidate.objectives for o in objectives)]
    points = np.array(
        [[c.objectives[o].estimate * (-1 if OBJECTIVES[o].minimised else 1) for o in objectives] for c in whole]
    )
    beaten = [((points >= point).all(axis=1) & (points > point).any(axis=1)).any() for point in points]
    return tuple(candidate.trial for candidate, lost in zip(whole, beaten, strict=True) if not lost)


def _log_speedup(candidate: Candidate) -> float:
    return math.log(candidate.speedup.estimate) if candidate.speedup else -math.inf


def _is_slower(candidate: Candidate, head: Candidate, noise: Noise) -> bool:
    gap = noise.around(0.0, 1 / len(candidate.trials) + 1 / len(head.trials))
    return _log_speedup(head) - _log_speedup(candidate) > math.log(gap.high or math.inf)


def _host_levels(evidence: Evidence, objective: Objective) -> dict[str, float]:
    """How far each host's baseline lies above the first host's, as a log."""
    by_host = grouped(evidence.baseline.measured, lambda trial: trial.host)
    logs = {host: log_figures(trials, figure_of(objective)) for host, trials in by_host.items()}
    means = {host: statistics.fmean(values) for host, values in logs.items() if values}
    return {host: mean - next(iter(means.values())) for host, mean in means.items()}


def _candidate(
    evidence: Evidence,
    standing: Standing,
    noises: Mapping[Objective, Noise],
    levels: Mapping[Objective, Mapping[str, float]],
) -> Candidate:
    ran = [trial for trial in standing.trials if trial.outcome != "crashed"]
    objectives: dict[Objective, Interval] = {}
    for objective in _FIGURES:
        found = [(trial.host, figures(trial)[objective]) for trial in ran if objective in figures(trial)]
        if logs := [math.log(value) - levels[objective].get(host, 0.0) for host, value in found]:
            objectives[objective] = noises[objective].around(statistics.fmean(logs), 1 / len(logs))
    loss = evidence.loss(standing)
    if loss and (quality := _quality(evidence, standing, loss)):
        objectives["quality"] = quality
    speedup = ratio(ran, evidence.baseline.measured, figure_of(evidence.lead), evidence.boot_noise)
    return Candidate(
        standing.number,
        tuple(trial.number for trial in standing.trials),
        standing.settings,
        standing.outcome,
        objectives,
        Interval(1.0, 1.0, 1.0) if standing is evidence.baseline else speedup,
        loss,
        standing.scores.passes,
        standing.safety_regressions,
    )


def _quality(evidence: Evidence, standing: Standing, loss: Interval) -> Interval | None:
    """The reference's quality less the paired loss, so that a pass that stopped early is on the same scale."""
    if (level := evidence.reference.scores.quality) is None:
        return None
    low, high = loss.low, loss.high
    if standing is evidence.reference:
        noise = evidence.repeat_noise
        margin = t95(noise.freedom) * math.sqrt(noise.variance / standing.scores.runs.sum())
        low, high = (-margin, margin) if noise.freedom else (None, None)

    def points(lost: float) -> float:
        return min(100.0, max(0.0, level - lost))

    if low is None or high is None:
        return Interval(points(loss.estimate))
    return Interval(points(loss.estimate), points(high), points(low))
