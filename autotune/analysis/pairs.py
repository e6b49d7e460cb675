"""Two settings on the same conversations, with an interval that covers both the text's luck and the boots'."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from autotune.analysis.findings import TurnFigures
from autotune.models import priors
from autotune.models.figures import CellKey, Noise, grouped, settings_key, speed_in, t95
from autotune.models.fits import log_gain
from autotune.models.interval import Interval
from autotune.models.memo import per_record
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Sample, Speed, Trial

Pair = tuple[Trial, Trial]  # a rival's boot, and the one that it is set against


def fresh_pairs(measured: Sequence[Trial], baseline_key: str) -> dict[str, list[Pair]]:
    """Each confirmation boot with the next confirmation boot of the baseline on its host, by settings."""
    pairs: dict[str, list[Pair]] = {}
    for boots in grouped((t for t in measured if t.purpose == "confirmation"), lambda trial: trial.host).values():
        waiting: dict[str, Trial] = {}
        for trial in boots:
            if settings_key(trial) != baseline_key:
                waiting[settings_key(trial)] = trial
                continue
            for key, fresh in waiting.items():
                pairs.setdefault(key, []).append((fresh, trial))
            waiting = {}
    return pairs


def _text_of(sample: Sample) -> int | str:
    return sample.prompt if sample.conversation is None else sample.conversation


def _turn_of(sample: Sample) -> tuple[int | None, str]:
    return sample.conversation, sample.prompt


@per_record
def _texts(speed: Speed) -> dict[int | str, Speed]:
    return {text: replace(speed, samples=tuple(turns)) for text, turns in grouped(speed.samples, _text_of).items()}


def _shared(pair: Pair, cell: CellKey) -> set[tuple[int | None, str]]:
    """By the turn, or settings that refuse a conversation's longest prompt would look the quicker for it."""
    ours, theirs = (speed_in(trial, cell) for trial in pair)
    return {*map(_turn_of, ours.samples)} & {*map(_turn_of, theirs.samples)} if ours and theirs else set()


def matched(trials: Sequence[Trial], others: Sequence[Trial], cell: CellKey) -> list[Pair]:
    """Each of `trials` with the nearest of `others` that had its conversations on its host. None serves twice."""
    pairs, free = [], list(others)
    for trial in trials:
        alike = [other for other in free if other.host == trial.host and _shared((trial, other), cell)]
        if alike:
            partner = min(alike, key=lambda other: abs(other.number - trial.number - 0.5))
            pairs.append((trial, partner))
            free = [other for other in free if other is not partner]
    return pairs


@dataclass(frozen=True)
class Comparison:
    """Pairs of boots in one cell, each cut down to the turns that both sides had."""

    sides: tuple[tuple[Speed, Speed], ...]

    @classmethod
    def of(cls, pairs: Sequence[Pair], cell: CellKey) -> Comparison:
        sides = []
        for pair in pairs:
            shared = _shared(pair, cell)
            speeds = [speed for trial in pair if shared and (speed := speed_in(trial, cell))]
            cut = [replace(s, samples=tuple(one for one in s.samples if _turn_of(one) in shared)) for s in speeds]
            if cut:
                sides.append((cut[0], cut[1]))
        return cls(tuple(sides))

    @property
    def turns(self) -> int:
        return sum(len(ours.samples) for ours, _ in self.sides)

    def speedup(self, objective: Objective, boots: Noise) -> Interval | None:
        """Above 1 when the first side is better. `boots` is the noise between boots of the same settings."""
        gains = [gain for side in self.sides if (gain := _gain(objective, *side)) is not None]
        if not gains:
            return None
        parts = [(2 * boots.variance / len(gains), boots.freedom), self._luck(objective)]
        variance = sum(part for part, _ in parts)
        freedom = variance**2 / sum(part**2 / count for part, count in parts)  # Welch and Satterthwaite
        if len(gains) > 1:  # the pairs' own spread holds whatever else there is
            variance = max(variance, statistics.variance(gains) / len(gains))
        gain, margin = statistics.fmean(gains), t95(freedom) * math.sqrt(variance)
        return Interval(math.exp(gain), math.exp(gain - margin), math.exp(gain + margin))

    def gains(self, objective: Objective) -> list[float]:
        """The log gain on each conversation, however often it ran, since a fresh boot repeats a text's luck."""
        by_text: dict[int | str, list[float]] = {}
        for ours, theirs in self.sides:
            for text, own in _texts(ours).items():
                if (gain := _gain(objective, own, _texts(theirs)[text])) is not None:
                    by_text.setdefault(text, []).append(gain)
        return [statistics.fmean(repeats) for repeats in by_text.values()]

    def _luck(self, objective: Objective) -> tuple[float, int]:
        """The variance that the choice of conversations leaves, and its degrees of freedom."""
        gains = self.gains(objective)
        if len(gains) < 2:
            return priors.TEXT_LUCK**2, int(priors.TEXT_LUCK_WEIGHT)
        return statistics.variance(gains) / len(gains), len(gains) - 1


def _gain(objective: Objective, ours: Speed, theirs: Speed) -> float | None:
    read = OBJECTIVES[objective].in_cell
    one, other = (read(ours), read(theirs)) if read else (None, None)
    return log_gain(objective, one) - log_gain(objective, other) if one and other else None


def turn_figures(speeds: Sequence[Speed]) -> TurnFigures:
    """Means over boots, geometric as the speed-up is."""

    def mean(figure: Callable[[Speed], float | None]) -> float | None:
        known = [value for speed in speeds if (value := figure(speed))]
        return statistics.geometric_mean(known) if known else None

    hits = [speed.cache_hit_rate for speed in speeds if speed.cache_hit_rate is not None]
    return TurnFigures(
        mean(lambda speed: speed.latency_ms),
        mean(lambda speed: speed.ttft_ms),
        mean(lambda speed: speed.decode_tps),
        statistics.fmean(hits) if hits else None,
    )
