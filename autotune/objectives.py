"""What a study can optimise. A new objective is one row of `OBJECTIVES`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from autotune.cells import joined, measurements
from autotune.records import Goal, Objective, Speed, Target, Trial

Reader = Callable[[Trial, Goal], float | None]


@dataclass(frozen=True)
class Measure:
    """How one objective is read off a trial, and how it is shown."""

    label: str
    unit: str
    minimised: bool
    read: Reader
    in_cell: Callable[[Speed], float | None] | None = None  # where every cell has a figure of its own
    # For a figure of the mean turn: its value from arrays of prefill and decode seconds, and the reply's tokens.
    of_turn: Callable[[Any, Any, float], Any] | None = None
    follows_decode: bool = False  # whether a figure that has no `of_turn` rises with decode speed


def _of_first_cell(label: str, unit: str, minimised: bool, figure: str, of_turn: Any = None) -> Measure:
    """Describe an objective that is the attribute `figure` of each cell's `Speed`."""
    in_cell = attrgetter(figure)
    return Measure(label, unit, minimised, lambda t, _: in_cell(t.speeds[0]) if t.speeds else None, in_cell, of_turn)


def ladder(speeds: Sequence[Speed]) -> list[Speed]:
    """The first cell's workload and depth at every concurrency that was measured, fewest streams first."""
    alike = [speed for speed in speeds if (speed.workload, speed.depth) == (speeds[0].workload, speeds[0].depth)]
    return sorted(alike, key=lambda speed: speed.concurrency)


def strain(speed: Speed, targets: Sequence[Target]) -> float:
    """How near the cell is to the tightest of the targets: up to 1, it meets them all."""
    return max(_strain(speed, target) for target in targets)


def _strain(speed: Speed, target: Target) -> float:
    if target.figure == "decode":
        return target.limit / speed.decode_tps if speed.decode_tps else math.inf
    times_ms = [s.ttft_ms for s in speed.samples if s.ttft_ms] if target.figure == "ttft" else speed.turns_ms
    if len(times_ms) < 2:
        return times_ms[0] / target.limit if times_ms else math.inf
    return statistics.quantiles(times_ms, n=100, method="inclusive")[(target.percent or 50) - 1] / target.limit


def streams_held(speeds: Sequence[Speed], targets: Sequence[Target]) -> int:
    """The most streams at which, as at every lower concurrency, every target was met."""
    held = 0
    for speed in ladder(speeds):
        if strain(speed, targets) > 1:
            break
        held = speed.concurrency
    return held


def _capacity(trial: Trial, goal: Goal) -> float | None:
    """Where the tightest target is crossed, between the concurrencies that were measured, so that ties are rare."""
    if not goal.targets:
        return None
    held = None
    for speed in ladder(trial.speeds):
        streams, load = speed.concurrency, strain(speed, goal.targets)
        if load > 1:
            if held is None:
                return streams / load or None
            share = -math.log(held[1]) / math.log(load / held[1])
            return float(held[0] * (streams / held[0]) ** share)
        held = streams, load
    return held[0] / held[1] if held else None


def _throughput(trial: Trial, _: Goal) -> float | None:
    return ladder(trial.speeds)[-1].total_tps if trial.speeds else None


def _prefill(trial: Trial, _: Goal) -> float | None:
    """Only a cold prompt shows the rate, and a conversation has at most one, so further timed turns count too."""
    return joined(measurements(trial, trial.speeds[0].cell)[0]).prefill_tps if trial.speeds else None


def _kv_capacity(trial: Trial, _: Goal) -> float | None:
    return trial.boot.kv_capacity_tokens if trial.boot else None


OBJECTIVES: Mapping[Objective, Measure] = {
    "latency": _of_first_cell(
        "Turn", "ms", True, "latency_ms", lambda prefill_s, decode_s, _: 1000 * (prefill_s + decode_s)
    ),
    "speed": _of_first_cell("Decode", "tok/s", False, "decode_tps", lambda _, decode_s, tokens: tokens / decode_s),
    # Quality is a comparison of items between trials, so no trial has a figure by itself.
    "quality": Measure("Quality", "points", False, lambda *_: None),
    "throughput": Measure("Throughput", "tok/s", False, _throughput, attrgetter("total_tps"), follows_decode=True),
    "ttft": _of_first_cell("First token", "ms", True, "ttft_ms", lambda prefill_s, *_: 1000 * prefill_s),
    "prefill": Measure("Prefill", "tok/s", False, _prefill, attrgetter("prefill_tps")),
    "capacity": Measure("Capacity", "streams", False, _capacity, follows_decode=True),
    "kv_capacity": Measure("KV pool", "tokens", False, _kv_capacity),
    "memory": Measure("Memory", "GiB", True, lambda trial, _: trial.readings.peak_memory_gib),
}


def figures_of(trial: Trial, goal: Goal) -> dict[Objective, float]:
    """Every objective but quality that the trial measured."""
    found = {name: measure.read(trial, goal) for name, measure in OBJECTIVES.items()}
    return {name: float(value) for name, value in found.items() if value}
