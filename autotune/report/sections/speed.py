"""The baseline and the verdict's settings on every workload, concurrency and depth that they were measured on."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from autotune.analysis.findings import Candidate
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Speed
from autotune.report import amounts, charts, wording
from autotune.report.blocks import Block, Chart, Code, Table, Text
from autotune.report.review import Review, figure
from autotune.speed.figures import arena_table, percentiles

_DRAWN: tuple[Objective, ...] = ("latency", "prefill", "speed", "throughput")
_LISTED: tuple[Objective, ...] = (*amounts.NOTICED, "throughput", "prefill")
_SHOWN = 16  # rows before the table folds


@dataclass(frozen=True)
class _Pooled:
    """One settings in one cell, over its boots."""

    speeds: Sequence[Speed]
    figures: Mapping[Objective, float]
    cache_hit_rate: float | None


_Repeats = dict[tuple[str, int, int], _Pooled]  # by workload, concurrency and depth


def workloads(review: Review) -> Iterator[Block]:
    by_name = {review.name(candidate): _repeats(review, candidate) for candidate in _compared(review)}
    keys = list(dict.fromkeys(key for repeats in by_name.values() for key in repeats))
    if not keys:
        return
    names = list(dict.fromkeys(workload for workload, _, _ in keys))
    yield from concurrency_charts(review, review.name, _DRAWN)
    rows = [
        {
            "Workload": review.workload(key[0]),
            "Streams": str(key[1]),
            "Depth": str(key[2]) if any(depth for _, _, depth in keys) else "",
            "Settings": name,
            **{amounts.heading(o): amounts.cell(o, repeats[key].figures.get(o)) for o in _LISTED},
            "Turn, p50 / p90 / p99": times(percentiles(s.latency_ms for r in repeats[key].speeds for s in r.samples)),
            "Drafts accepted": wording.share(accepted_share(repeats[key].speeds)),
            "Cache hits": wording.share(repeats[key].cache_hit_rate),
        }
        for key in sorted(keys, key=lambda key: (names.index(key[0]), key[2], key[1]))
        for name, repeats in by_name.items()
        if key in repeats
    ]
    yield Table(rows, prose=("Workload", "Settings"), shown=_SHOWN)
    legend = "Decode is of one stream, and throughput of all together. Percentiles are of turns at their own lengths."
    yield Text(legend + (" Depth is the context before the prompt, in tokens." if rows[0]["Depth"] else ""), "quiet")


def concurrency_charts(
    review: Review, name: Callable[[Candidate], str], objectives: Sequence[Objective]
) -> Iterator[Chart]:
    """For each workload, the baseline and whatever is recommended anywhere."""
    drawn = {name(candidate): _repeats(review, candidate) for candidate in (*review.principals, *review.recommended)}
    measured = dict.fromkeys(workload for repeats in drawn.values() for workload, _, _ in repeats)
    for index, workload in enumerate(measured, 1):
        yield from _chart(f"concurrency-{index}", workload, drawn, objectives)


def times(by_percent: Mapping[int, float]) -> str:
    return " / ".join(map(amounts.time, by_percent.values()))


def arena(review: Review) -> Iterator[Block]:
    """As llama-benchy prints it, for comparing with other owners' posts."""
    for candidate in _compared(review):
        fullest = max(review.trials(candidate), key=lambda trial: len(trial.speeds), default=None)
        if fullest and (table := arena_table(fullest.speeds, review.study.model or "")):
            yield Text(review.name(candidate), "heading")
            yield Code(table, "markdown")


def boots(review: Review) -> Iterator[Block]:
    """The first boot of each."""
    trials = {review.name(candidate): review.trial(candidate.trial) for candidate in _compared(review)}
    rows = [
        {
            "Settings": name,
            "Boot": wording.duration(trial.boot.seconds),
            "Phases": ", ".join(f"{phase} {wording.duration(took)}" for phase, took in trial.boot.phases_s.items()),
            "Context": wording.whole(trial.boot.context_tokens),
            amounts.heading("kv_capacity"): wording.whole(trial.boot.kv_capacity_tokens),
            amounts.heading("memory"): wording.figure(trial.readings.peak_memory_gib),
            "Highest °C": wording.whole(trial.readings.max_temperature_c),
            "Lowest MHz": wording.whole(trial.readings.min_clock_mhz),
        }
        for name, trial in trials.items()
        if trial.boot
    ]
    if rows:
        yield Table(rows, prose=("Settings", "Phases"), title="Settings")


def accepted_share(speeds: Sequence[Speed]) -> float | None:
    counted = [
        (s.accepted_tokens, s.drafted_tokens) for s in speeds if s.accepted_tokens is not None and s.drafted_tokens
    ]
    return sum(accepted for accepted, _ in counted) / sum(drafted for _, drafted in counted) if counted else None


def _compared(review: Review) -> Sequence[Candidate]:
    if review.study.is_comparison:
        return review.candidates
    return [*review.principals, *(c for c in review.recommended if c not in review.principals)]


def _repeats(review: Review, candidate: Candidate) -> _Repeats:
    """The deciding cell has the figures that every other view gives these settings."""
    trials = review.trials(candidate)
    by_cell = defaultdict(list)
    for speed in (speed for trial in trials for speed in trial.speeds if speed.samples):
        by_cell[speed.workload, speed.concurrency, speed.depth].append(speed)
    repeats = {key: _pooled(speeds) for key, speeds in by_cell.items()}
    for key, pooled in list(repeats.items())[:1]:
        shared = {o: value for o in (*amounts.NOTICED, "prefill") if (value := figure(candidate, o))}
        hits = review.cache_hit_rate(candidate)
        repeats[key] = _Pooled(
            pooled.speeds, {**pooled.figures, **shared}, pooled.cache_hit_rate if hits is None else hits
        )
    return repeats


def _pooled(speeds: Sequence[Speed]) -> _Pooled:
    figures = {}
    for objective, measure in OBJECTIVES.items():
        values = map(wording.finite, map(measure.in_cell, speeds)) if measure.in_cell else ()
        if known := [value for value in values if value]:
            figures[objective] = statistics.geometric_mean(known)
    rates = [speed.cache_hit_rate for speed in speeds if speed.cache_hit_rate is not None]
    return _Pooled(speeds, figures, statistics.fmean(rates) if rates else None)


def _chart(name: str, workload: str, by_name: dict[str, _Repeats], objectives: Sequence[Objective]) -> Iterator[Chart]:
    panels: dict[str, dict[tuple[str, int], dict[int, float]]] = {}
    for objective in objectives:
        points = [
            (settings_name, depth, concurrency, pooled.figures[objective])
            for settings_name, repeats in by_name.items()
            for (measured_on, concurrency, depth), pooled in repeats.items()
            if measured_on == workload and objective in pooled.figures
        ]
        label, factor = amounts.axis(objective, (point[-1] for point in points))
        for settings_name, depth, concurrency, value in points:
            panels.setdefault(label, {}).setdefault((settings_name, depth), {})[concurrency] = factor * value
    places = {(depth, at) for lines in panels.values() for (_, depth), values in lines.items() for at in values}
    if len(places) > 1:
        legend_in = 0.12 * max(map(len, panels.values()))
        draw = partial(charts.sweep, panels=panels)
        yield Chart(name, f"{workload}, by the number of streams.", draw, 0.7 + legend_in + 1.3 * len(panels))
