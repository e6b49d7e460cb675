"""The figures of one trial, and ratios between boots with boot-to-boot noise in their intervals."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from autotune.models.interval import Interval
from autotune.models.memo import per_record
from autotune.records import Objective, Speed, Study, Trial
from autotune.space import key_of

Member = TypeVar("Member")
Key = TypeVar("Key", bound=Hashable)
Figure = Callable[[Trial], float | None]

# No two boots are known to agree more closely than this, however alike a few of them happen to be.
_LEAST_NOISE = 0.003
_UNKNOWN_SAMPLING = 0.03


@per_record
def settings_key(trial: Trial) -> str:
    return key_of(trial.settings)


def grouped(members: Iterable[Member], key: Callable[[Member], Key]) -> dict[Key, list[Member]]:
    groups: defaultdict[Key, list[Member]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return dict(groups)


@per_record
def figures(trial: Trial) -> Mapping[Objective, float]:
    """Every objective but quality that the trial measured."""
    found: dict[Objective, float | None] = {
        "kv_capacity": trial.boot.kv_capacity_tokens if trial.boot else None,
        "memory": trial.readings.peak_memory_gib,
    }
    if trial.speeds:
        first = trial.speeds[0]
        alike = [speed for speed in trial.speeds if (speed.workload, speed.depth) == (first.workload, first.depth)]
        busiest = max(alike, key=lambda speed: speed.concurrency)
        found |= {
            "speed": first.decode_tps,
            "throughput": busiest.total_tps,
            "ttft": first.ttft_ms,
            "prefill": first.prefill_tps,
        }
    return {objective: float(value) for objective, value in found.items() if value}


def figure_of(objective: Objective) -> Figure:
    return lambda trial: figures(trial).get(objective)


def lead_objective(study: Study, baseline: Trial) -> Objective:
    """What "faster" means in the verdict: speed for each stream, unless the study asks for throughput instead."""
    objectives = study.goal.objectives
    instead = "throughput" in objectives and "speed" not in objectives
    return "throughput" if instead and "throughput" in figures(baseline) else "speed"


@per_record
def sampling_variance(speed: Speed) -> float:
    """Of the log of its decode rate, from the spread of requests within each part of the blend."""
    parts = grouped((sample for sample in speed.samples if sample.decode_tps), lambda sample: sample.part)
    logs = [[math.log(sample.decode_tps or 1) for sample in part] for part in parts.values()]
    noise = Noise.within(logs)
    if not noise.freedom:
        return _UNKNOWN_SAMPLING**2
    return noise.variance * sum(1 / len(part) for part in logs) / len(logs) ** 2


def t95(freedom: float) -> float:
    """Student's 97.5% point, within 0.5% and without loading scipy."""
    if freedom < 3:
        return 12.706 if freedom < 2 else 4.303
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 3.2 / freedom**3


@dataclass(frozen=True)
class Noise:
    """A pooled variance."""

    variance: float
    freedom: int

    @classmethod
    def within(cls, groups: Iterable[Sequence[float]]) -> Noise:
        squares, freedom = 0.0, 0
        for group in groups:
            if len(group) > 1:
                centre = statistics.fmean(group)
                squares += sum((value - centre) ** 2 for value in group)
                freedom += len(group) - 1
        return cls(squares / freedom if freedom else 0.0, freedom)

    @classmethod
    def between_boots(cls, trials: Iterable[Trial], figure: Figure) -> Noise:
        """Of the log of a figure, over boots of the same settings on the same host."""
        groups = grouped(trials, lambda trial: (trial.host, settings_key(trial)))
        return cls.within(log_figures(group, figure) for group in groups.values())

    def around(self, log_estimate: float, weight: float) -> Interval:
        """The interval of a figure whose log has `weight` times this variance."""
        if not self.freedom:
            return Interval(math.exp(log_estimate))
        margin = t95(self.freedom) * math.sqrt(max(self.variance, _LEAST_NOISE**2) * weight)
        return Interval(math.exp(log_estimate), math.exp(log_estimate - margin), math.exp(log_estimate + margin))


def log_figures(trials: Iterable[Trial], figure: Figure) -> list[float]:
    return [math.log(value) for value in map(figure, trials) if value]


def ratio(trials: Sequence[Trial], others: Sequence[Trial], figure: Figure, noise: Noise) -> Interval | None:
    """`trials` over `others`, compared within each host; None if no host ran both."""
    total = precision = 0.0
    for host, here in grouped(trials, lambda trial: trial.host).items():
        above, below = log_figures(here, figure), log_figures((t for t in others if t.host == host), figure)
        if above and below:
            weight = 1 / (1 / len(above) + 1 / len(below))
            total += weight * (statistics.fmean(above) - statistics.fmean(below))
            precision += weight
    return noise.around(total / precision, 1 / precision) if precision else None
