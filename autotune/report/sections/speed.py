"""The baseline and the verdict's settings on every workload, concurrency and depth that they were measured on."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from autotune.analysis.findings import Candidate
from autotune.probes.figures import arena_table, percentiles
from autotune.records import Speed
from autotune.report import charts, wording
from autotune.report.blocks import Block, Chart, Code, Table, Text
from autotune.report.review import Review

_PANELS = {
    "prefill_tps": "Prefill, tokens/s",
    "decode_tps": "Decode, tokens/s per stream",
    "total_tps": "Decode, tokens/s in total",
}

# The repeats of each (workload, concurrency, depth).
_Repeats = dict[tuple[str, int, int], list[Speed]]


def workloads(review: Review) -> Iterator[Block]:
    by_name = {review.short_name(candidate): _repeats(review, candidate) for candidate in _compared(review)}
    keys = list(dict.fromkeys(key for repeats in by_name.values() for key in repeats))
    if not keys:
        return
    names = list(dict.fromkeys(workload for workload, _, _ in keys))
    drawn = {name: by_name[name] for name in map(review.short_name, review.principals)}
    for index, workload in enumerate(names, 1):
        yield from _chart(f"concurrency-{index}", workload, drawn)
    rows = [
        {
            "Workload": key[0] if len(names) > 1 else "",
            "Streams": str(key[1]),
            "Depth": str(key[2]) if any(depth for _, _, depth in keys) else "",
            "Settings": name,
            "Decode tokens/s": wording.figure(_pooled(repeats[key], "decode_tps")),
            "Total tokens/s": wording.figure(_pooled(repeats[key], "total_tps")),
            "Prefill tokens/s": wording.figure(_pooled(repeats[key], "prefill_tps")),
            "TTFT ms": wording.figure(_pooled(repeats[key], "ttft_ms")),
            "Latency ms, p50 / p90 / p99": wording.percentiles(
                percentiles(sample.latency_ms for speed in repeats[key] for sample in speed.samples)
            ),
            "Drafts accepted": wording.share(accepted_share(repeats[key])),
            "Cache hits": wording.share(_cache_hit_rate(repeats[key])),
        }
        for key in sorted(keys, key=lambda key: (names.index(key[0]), key[2], key[1]))
        for name, repeats in by_name.items()
        if key in repeats
    ]
    yield Table(rows, prose=("Workload", "Settings"), shown=12)
    yield Text(
        f"Measured on {', '.join(names)}. Decode is per stream. Depth is the context before the prompt, in tokens.",
        "quiet",
    )


def arena(review: Review) -> Iterator[Block]:
    """As llama-benchy prints it, for comparing with other owners' posts."""
    for candidate in _compared(review):
        fullest = max(review.trials(candidate), key=lambda trial: len(trial.speeds), default=None)
        if fullest and (table := arena_table(fullest.speeds, review.study.model or "")):
            yield Text(review.short_name(candidate), "heading")
            yield Code(table, "markdown")


def boots(review: Review) -> Iterator[Block]:
    """The first boot of each."""
    trials = {review.short_name(candidate): review.trial(candidate.trial) for candidate in _compared(review)}
    rows = [
        {
            "Settings": name,
            "Boot": wording.duration(trial.boot.seconds),
            "Phases": ", ".join(f"{phase} {wording.duration(took)}" for phase, took in trial.boot.phases_s.items()),
            "Context": wording.whole(trial.boot.context_tokens),
            "KV tokens": wording.whole(trial.boot.kv_capacity_tokens),
            "Peak memory GiB": wording.figure(trial.readings.peak_memory_gib),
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
    return review.findings.candidates if review.study.is_comparison else review.principals


def _cache_hit_rate(speeds: Sequence[Speed]) -> float | None:
    rates = [speed.cache_hit_rate for speed in speeds if speed.cache_hit_rate is not None]
    return statistics.fmean(rates) if rates else None


def _repeats(review: Review, candidate: Candidate) -> _Repeats:
    repeats = defaultdict(list)
    for trial in review.trials(candidate):
        for speed in trial.speeds:
            if speed.samples:
                repeats[speed.workload, speed.concurrency, speed.depth].append(speed)
    return dict(repeats)


def _pooled(speeds: Sequence[Speed], figure: str) -> float | None:
    values = [value for speed in speeds if (value := wording.finite(getattr(speed, figure)))]
    return statistics.geometric_mean(values) if values else None


def _chart(name: str, workload: str, by_name: dict[str, _Repeats]) -> Iterator[Chart]:
    panels: dict[str, dict[tuple[str, int], dict[int, float]]] = {}
    for figure, axis_label in _PANELS.items():
        for settings_name, repeats in by_name.items():
            for (measured_on, concurrency, depth), speeds in repeats.items():
                if measured_on == workload and (value := _pooled(speeds, figure)):
                    panels.setdefault(axis_label, {}).setdefault((settings_name, depth), {})[concurrency] = value
    places = {(depth, at) for lines in panels.values() for (_, depth), values in lines.items() for at in values}
    if len(places) > 1:
        caption = f"{workload}: prefill and decode against concurrency, one line for each depth."
        legend_in = 0.12 * max(map(len, panels.values()))
        yield Chart(name, caption, partial(charts.sweep, panels=panels), 0.7 + legend_in + 1.5 * len(panels))
