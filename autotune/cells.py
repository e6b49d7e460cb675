"""Cells: where speed is measured. One is a workload at one concurrency and depth."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.records import ProbeOptions, Problem, Speed, Trial, Workload

CellKey = tuple[str, int, int]  # workload, concurrency, depth

ARENA, SPARK_ARENA = "arena", "spark-arena"
# Streams and depths. The second is Spark Arena's own profile, spark-arena-v2.
_ARENA_GRIDS = {
    ARENA: ((1, 2, 4), (0, 4096, 8192)),
    SPARK_ARENA: ((1, 2, 5, 10), (0, 4096, 8192, 16_384, 32_768, 65_535, 100_000)),
}
# Long requests that share prefixes. Under such load speculation and caching break, so its replies are only judged.
SOAK = Workload("soak")
_MOST_NAMED = 5  # requests in one sentence
FEWEST_TO_SPLIT = 8  # of the owner's conversations, for half to be kept back; fewer give no useful interval


@dataclass(frozen=True)
class Cell:
    """One workload at one concurrency and depth."""

    workload: Workload
    concurrency: int
    depth: int = 0

    @property
    def key(self) -> tuple[str, int, int]:
        return self.workload.name, self.concurrency, self.depth


def named_cells(options: ProbeOptions) -> list[Cell]:
    """Return the cells that the user asked for. The first decides."""
    return [
        Cell(workload, streams, depth)
        for workload in options.workloads
        for depth, streams in itertools.product(workload.depth or (0,), _streams(workload) or (1,))
    ]


def all_cells(options: ProbeOptions) -> list[Cell]:
    """Return the named cells, and the usual concurrencies and depths of a workload that names none."""
    cells = []
    for workload in options.workloads:
        usual_streams, usual_depths = _usual_grid(workload, quick=options.quick)
        grid = itertools.product(workload.depth or usual_depths, _streams(workload) or usual_streams)
        cells += [Cell(workload, streams, depth) for depth, streams in grid]
    return cells


def _usual_grid(workload: Workload, *, quick: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if workload.name in _ARENA_GRIDS and not workload.prompts:
        return ((1, 2), (0, 4096)) if quick else _ARENA_GRIDS[workload.name]
    return (1, 2) if quick else (1, 4), (0,)


def _streams(workload: Workload) -> tuple[int, ...]:
    """Return what the user named, or else what a recording usually had."""
    return workload.concurrency or ((workload.usual_concurrency,) if workload.usual_concurrency else ())


def speed_in(trial: Trial, cell: CellKey) -> Speed | None:
    return next((s for s in trial.speeds if s.cell == cell), None)


def measurements(trial: Trial, cell: CellKey) -> tuple[list[Speed], list[Speed]]:
    """Return what a trial timed in `cell`, and its wide batches of the same workload."""
    if not (first := speed_in(trial, cell)):
        return [], []
    further = trial.further if first is trial.speeds[0] else ()
    timed = [speed for speed in further if speed.concurrency == first.concurrency]
    return [first, *timed], [speed for speed in further if speed.concurrency != first.concurrency]


def joined(batches: Sequence[Speed]) -> Speed:
    """Join batches of one cell into one measurement."""

    def chained(name: str) -> tuple[object, ...]:
        return tuple(entry for batch in batches for entry in getattr(batch, name))

    def total(name: str) -> int | None:
        counts = [getattr(batch, name) for batch in batches if getattr(batch, name) is not None]
        return sum(counts) if counts else None

    lists = ("samples", "flaws", "endings", "batch_tps", "batch_prefill_tps", "batch_peak_tps")
    positions = max(len(batch.acceptance) for batch in batches)
    acceptance = [
        _weighted([(b.acceptance[at], b.drafted_tokens or 1) for b in batches if at < len(b.acceptance)])
        for at in range(positions)
    ]
    hit_rates = [
        (batch.cache_hit_rate, sum(sample.prompt_tokens or 0 for sample in batch.samples) or 1)
        for batch in batches
        if batch.cache_hit_rate is not None
    ]
    return replace(
        batches[0],
        **{name: chained(name) for name in lists},  # type: ignore[arg-type]
        errors=_summed_errors(batches),
        cut=any(batch.cut for batch in batches),
        replies=sum(batch.replies for batch in batches),
        drafted_tokens=total("drafted_tokens"),
        accepted_tokens=total("accepted_tokens"),
        preemptions=total("preemptions"),
        acceptance=tuple(acceptance),
        cache_hit_rate=_weighted(hit_rates) if hit_rates else None,
    )


def _summed_errors(speeds: Sequence[Speed]) -> tuple[Problem, ...]:
    """Return each problem once, with its requests counted over all of `speeds`."""
    summed: dict[tuple[str, str], Problem] = {}
    for problem in (problem for speed in speeds for problem in speed.errors):
        earlier = summed.get((problem.kind, problem.text), replace(problem, count=0))
        named = tuple(dict.fromkeys(earlier.named + problem.named))
        summed[problem.kind, problem.text] = replace(problem, count=earlier.count + problem.count, named=named)
    return tuple(summed.values())


def describe_errors(*speeds: Speed) -> list[str]:
    """Put into words what went wrong in these measurements, each problem once."""
    requests = sum(len(speed.endings) for speed in speeds)
    phrases = []
    for problem in _summed_errors(speeds):
        names = ", ".join(problem.named[:_MOST_NAMED]) + (" and others" if problem.named[_MOST_NAMED:] else "")
        detail = f"{problem.count} of {requests} requests" + (f": {names}" if names else "")
        phrases.append(f"{problem.text} ({detail})" if problem.count else problem.text)
    if any(speed.cut for speed in speeds):
        phrases.append("the time cap came before one whole batch")
    return phrases


def _weighted(pairs: Sequence[tuple[float, int]]) -> float:
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
