"""Cells: where speed is measured. One is a workload at one concurrency and depth."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.records import ProbeOptions, Speed, Workload

ARENA, SPARK_ARENA = "arena", "spark-arena"
# Streams and depths. The second is Spark Arena's own profile, spark-arena-v2.
_ARENA_GRIDS = {
    ARENA: ((1, 2, 4), (0, 4096, 8192)),
    SPARK_ARENA: ((1, 2, 5, 10), (0, 4096, 8192, 16_384, 32_768, 65_535, 100_000)),
}
# Long requests that share prefixes. Under such load speculation and caching break, so its replies are only judged.
SOAK = Workload("soak")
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
    """Those that the user asked for. The first decides."""
    return [
        Cell(workload, streams, depth)
        for workload in options.workloads
        for depth, streams in itertools.product(workload.depth or (0,), _streams(workload) or (1,))
    ]


def all_cells(options: ProbeOptions) -> list[Cell]:
    """The named cells, and the usual concurrencies and depths of a workload that names none."""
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
    """What the user named, or else what a recording usually had."""
    return workload.concurrency or ((workload.usual_concurrency,) if workload.usual_concurrency else ())


def joined(batches: Sequence[Speed]) -> Speed:
    """Batches of one cell as one measurement."""

    def chained(name: str) -> tuple[object, ...]:
        return tuple(entry for batch in batches for entry in getattr(batch, name))

    def total(name: str) -> int | None:
        counts = [getattr(batch, name) for batch in batches if getattr(batch, name) is not None]
        return sum(counts) if counts else None

    lists = ("samples", "flaws", "batch_tps", "batch_prefill_tps", "batch_peak_tps")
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
        errors=summed_errors(batches),
        replies=sum(batch.replies for batch in batches),
        drafted_tokens=total("drafted_tokens"),
        accepted_tokens=total("accepted_tokens"),
        acceptance=tuple(acceptance),
        cache_hit_rate=_weighted(hit_rates) if hit_rates else None,
    )


def summed_errors(batches: Sequence[Speed]) -> tuple[str, ...]:
    """Each reason once. One that ends in "(2 of 7 requests)" is counted over all the batches."""
    counts: Counter[str] = Counter()
    requests = 0
    for batch in batches:
        sent = batch.replies
        for error in batch.errors:
            counted = re.fullmatch(r"(.*) \((\d+) of (\d+) requests\)", error)
            counts[counted[1] if counted else error] += int(counted[2]) if counted else 0
            sent = int(counted[3]) if counted else sent
        requests += sent
    return tuple(f"{why} ({count} of {requests} requests)" if count else why for why, count in counts.items())


def _weighted(pairs: Sequence[tuple[float, int]]) -> float:
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
