"""Figures derived from a Speed's samples. Pure."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from autotune.records import Speed

_PERCENTS = (50, 90, 99)


def percentiles(values: Iterable[float | None]) -> dict[int, float]:
    """Return p50, p90 and p99, interpolated, or nothing if there are no values."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return dict.fromkeys(_PERCENTS, known[0]) if known else {}
    cuts = statistics.quantiles(known, n=100, method="inclusive")
    return {percent: cuts[percent - 1] for percent in _PERCENTS}


def latency_percentiles(speed: Speed) -> dict[int, float]:
    return percentiles(sample.latency_ms for sample in speed.samples)


def ttft_percentiles(speed: Speed) -> dict[int, float]:
    return percentiles(sample.ttft_ms for sample in speed.samples)


def arena_table(speeds: Sequence[Speed], model: str = "") -> str:
    """Return the arena workloads as llama-benchy's Markdown table; empty if none was measured."""
    measured = [speed for speed in speeds if speed.batch_prefill_tps]
    if not measured:
        return ""
    several = any(speed.concurrency > 1 for speed in measured)
    head = ["model", "test", "t/s (total)" if several else "t/s", "t/s (req)", "peak t/s", "peak t/s (req)"]
    rows = [[*head, "ttfr (ms)", "est_ppt (ms)", "e2e_ttft (ms)"]]
    rows += [[model.replace("|", "\\|"), *row] for speed in measured for row in _rows(speed, several)]
    if not several:
        rows = [[cell for column, cell in enumerate(row) if column not in (3, 5)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |" for row in rows]
    rule = "|:" + "-" * (widths[0] + 1) + "|" + "".join("-" * (width + 1) + ":|" for width in widths[1:])
    return "\n".join([lines[0], rule, *lines[1:]])


def _rows(speed: Speed, several: bool) -> list[list[str]]:
    samples = speed.samples
    where = (f" @ d{speed.depth}" if speed.depth else "") + (f" (c{speed.concurrency})" if several else "")
    prompt = round(statistics.fmean(s.prompt_tokens for s in samples if s.prompt_tokens)) - speed.depth
    prompt = 2048 if abs(prompt - 2048) <= 0.04 * (2048 + speed.depth) else prompt
    reply = max(s.completion_tokens or 0 for s in samples)
    prefill_ms = [
        1000 * (s.prompt_tokens - (s.cached_tokens or 0)) / s.prefill_tps
        for s in samples
        if s.prompt_tokens and s.prefill_tps
    ]
    reading: tuple[Sequence[float | None], ...] = (speed.batch_prefill_tps, [s.prefill_tps for s in samples], (), ())
    waits: tuple[Sequence[float | None], ...] = ([s.ttfr_ms for s in samples], prefill_ms, [s.ttft_ms for s in samples])
    writing = (speed.batch_tps, [s.decode_tps for s in samples], speed.batch_peak_tps, [s.peak_tps for s in samples])
    return [
        [f"pp{prompt}{where}", *map(_spread, reading), *map(_spread, waits)],
        [f"tg{reply}{where}", *map(_spread, writing), "", "", ""],
    ]


def _spread(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{statistics.fmean(known):.2f} ± {statistics.pstdev(known):.2f}" if known else ""
