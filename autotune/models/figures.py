"""Ratios between boots, with boot-to-boot noise in their intervals."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from scipy.special import stdtrit

from autotune.models import priors
from autotune.models.interval import Interval
from autotune.models.memo import per_record
from autotune.records import Speed, Trial
from autotune.space import key_of

Member = TypeVar("Member")
Key = TypeVar("Key", bound=Hashable)
Figure = Callable[[Trial], float | None]
CellKey = tuple[str, int, int]  # workload, concurrency, depth


@per_record
def settings_key(trial: Trial) -> str:
    return key_of(trial.settings)


def grouped(members: Iterable[Member], key: Callable[[Member], Key]) -> dict[Key, list[Member]]:
    groups: defaultdict[Key, list[Member]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return dict(groups)


def speed_in(trial: Trial, cell: CellKey) -> Speed | None:
    return next((s for s in trial.speeds if (s.workload, s.concurrency, s.depth) == cell), None)


@per_record
def sampling_variance(speed: Speed) -> float:
    """Of the log of its decode rate, from the spread of requests within each part of the blend."""
    parts = grouped((sample for sample in speed.samples if sample.decode_tps), lambda sample: sample.part)
    logs = [[math.log(sample.decode_tps or 1) for sample in part] for part in parts.values()]
    noise = Noise.within(logs)
    if not noise.freedom:
        return priors.REQUEST_NOISE**2
    return noise.variance * sum(1 / len(part) for part in logs) / len(logs) ** 2


def t95(freedom: float) -> float:
    """Student's 97.5% point."""
    return float(stdtrit(max(freedom, 1.0), 0.975))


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
        margin = t95(self.freedom) * math.sqrt(max(self.variance, priors.LEAST_NOISE**2) * weight)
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
