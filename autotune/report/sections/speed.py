"""What single boots of the baseline and the recommended settings measured, at each workload, concurrency and depth."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from autotune.analysis.findings import Candidate
from autotune.cells import joined, measurements
from autotune.objectives import OBJECTIVES, figures_of
from autotune.records import Objective, Speed
from autotune.report import amounts, charts, wording
from autotune.report.blocks import Block, Chart, Code, Table, Text
from autotune.report.review import Review
from autotune.speed.figures import arena_table, latency_percentiles

_SHOWN = 16  # rows before the table folds


class _Measured(NamedTuple):
    """What one boot measured in one cell."""

    trial: int
    speed: Speed


_ByCell = dict[tuple[str, int, int], _Measured]  # by workload, concurrency and depth


def workloads(review: Review) -> Iterator[Block]:
    by_name = {review.name(candidate): _by_cell(review, candidate) for candidate in _compared(review)}
    keys = list(dict.fromkeys(key for cells in by_name.values() for key in cells))
    if not keys:
        return
    names = list(dict.fromkeys(workload for workload, _, _ in keys))
    keys.sort(key=lambda key: (names.index(key[0]), key[2], key[1]))
    has_depth = any(depth for _, _, depth in keys)
    yield Text(
        f"Each row is one boot: the one that timed the most turns there. {wording.WHY_ESTIMATES_DIFFER}",
        "quiet",
    )
    yield from concurrency_charts(review, review.name, amounts.IN_CELL)
    rows = [
        _row(review, name, cells[key], has_depth=has_depth)
        for key in keys
        for name, cells in by_name.items()
        if key in cells
    ]
    yield Table(rows, prose=("Workload", "Settings"), shown=_SHOWN)
    legend = "Decode is of one stream, and throughput of all together. Percentiles are of turns at their own lengths."
    yield Text(legend + (" Depth is the context before the prompt, in tokens." if has_depth else ""), "quiet")


def _row(review: Review, name: str, measured: _Measured, *, has_depth: bool) -> dict[str, str]:
    speed = measured.speed
    return {
        "Workload": review.workload(speed.workload),
        "Streams": str(speed.concurrency),
        "Depth": str(speed.depth) if has_depth else "",
        "Settings": name,
        "From trial": str(measured.trial),
        "Turns": str(len(speed.samples)),
        **measured_cells(speed),
        "Turn, p50 / p90 / p99": times(latency_percentiles(speed)),
        "Drafts accepted": wording.share(accepted_share([speed])),
        "Cache hits": wording.share(speed.cache_hit_rate),
        "Pre-emptions": str(speed.preemptions or ""),
    }


def measured_cells(speed: Speed) -> dict[str, str]:
    """Format every objective that one cell has a figure for, by column heading."""
    return {amounts.heading(name): amounts.cell(name, _in_cell(name, speed)) for name in amounts.IN_CELL}


def _in_cell(objective: Objective, speed: Speed) -> float | None:
    read = OBJECTIVES[objective].in_cell
    return wording.finite(read(speed)) if read else None


def concurrency_charts(
    review: Review, name: Callable[[Candidate], str], objectives: Sequence[Objective]
) -> Iterator[Chart]:
    """Draw, for each workload, the baseline and whatever is recommended anywhere."""
    drawn = {name(candidate): _by_cell(review, candidate) for candidate in (*review.principals, *review.recommended)}
    measured = dict.fromkeys(workload for cells in drawn.values() for workload, _, _ in cells)
    for index, workload in enumerate(measured, 1):
        yield from _chart(f"concurrency-{index}", workload, drawn, objectives)


def times(by_percent: Mapping[int, float]) -> str:
    return " / ".join(map(amounts.time, by_percent.values()))


def arena(review: Review) -> Iterator[Block]:
    """Show the arena workload as llama-benchy prints it, for comparing with other owners' posts."""
    for candidate in _compared(review):
        fullest = max(review.trials(candidate), key=lambda trial: len(trial.speeds), default=None)
        if fullest and (table := arena_table(fullest.speeds, review.study.model or "")):
            yield Text(review.name(candidate), "heading")
            yield Code(table, "markdown")


def boots(review: Review) -> Iterator[Block]:
    """Show one boot of each of the compared settings, with every objective that belongs to a whole boot."""
    rows = []
    for candidate in _compared(review):
        trial = review.served(candidate)
        if trial.boot is None:
            continue
        measured = figures_of(trial, review.study.goal)
        of_the_boot = [name for name in OBJECTIVES if name not in amounts.IN_CELL]
        phases = [f"{phase} {wording.duration(took)}" for phase, took in trial.boot.phases_s.items()]
        rows.append(
            {
                "Settings": review.name(candidate),
                "From trial": str(trial.number),
                "Boot": wording.duration(trial.boot.seconds) + (" (fast loader)" if trial.fast_loader else ""),
                "Phases": ", ".join(phases),
                "Context": wording.whole(trial.boot.context_tokens),
                **{amounts.heading(name): amounts.cell(name, measured.get(name)) for name in of_the_boot},
                "Highest °C": wording.whole(trial.readings.max_temperature_c),
                "Lowest MHz": wording.whole(trial.readings.min_clock_mhz),
            }
        )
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


def _by_cell(review: Review, candidate: Candidate) -> _ByCell:
    """Return, for each cell, the boot that timed the most turns there. Of equals, that is the latest."""
    found: _ByCell = {}
    for trial in review.trials(candidate):
        for key in (speed.cell for speed in trial.speeds):
            speed = joined(measurements(trial, key)[0])
            if len(speed.samples) >= (len(found[key].speed.samples) if key in found else 1):
                found[key] = _Measured(trial.number, speed)
    return found


def _chart(name: str, workload: str, by_name: dict[str, _ByCell], objectives: Sequence[Objective]) -> Iterator[Chart]:
    panels: dict[str, dict[tuple[str, int], dict[int, float]]] = {}
    for objective in objectives:
        points = [
            (settings_name, depth, concurrency, value)
            for settings_name, cells in by_name.items()
            for (measured_on, concurrency, depth), measured in cells.items()
            if measured_on == workload and (value := _in_cell(objective, measured.speed))
        ]
        label, factor = amounts.axis(objective, (point[-1] for point in points))
        for settings_name, depth, concurrency, value in points:
            panels.setdefault(label, {}).setdefault((settings_name, depth), {})[concurrency] = factor * value
    places = {(depth, at) for lines in panels.values() for (_, depth), values in lines.items() for at in values}
    if len(places) > 1:
        legend_in = 0.12 * max(map(len, panels.values()))
        draw = partial(charts.sweep, panels=panels)
        caption = f"{workload}, by the number of streams, as single boots measured it."
        yield Chart(name, caption, draw, 0.7 + legend_in + 1.3 * len(panels))
