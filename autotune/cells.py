"""Cells: where speed is measured. One is a workload at one concurrency and depth."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.records import ProbeOptions, Speed, Workload

ARENA = "arena"
# Long requests that share prefixes. Under such load speculation and caching break, so its replies are only judged.
SOAK = Workload("soak")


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
        for depth, streams in itertools.product(workload.depth or (0,), workload.concurrency or (1,))
    ]


def all_cells(options: ProbeOptions) -> list[Cell]:
    """The named cells, and the usual concurrencies and depths of a workload that names none."""
    cells = []
    for workload in options.workloads:
        arena = workload.name == ARENA and not workload.prompts
        usual_streams = (1, 2) if options.quick else (1, 2, 4) if arena else (1, 4)
        usual_depths = (0,) if not arena else (0, 4096) if options.quick else (0, 4096, 8192)
        grid = itertools.product(workload.depth or usual_depths, workload.concurrency or usual_streams)
        cells += [Cell(workload, streams, depth) for depth, streams in grid]
    return cells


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
        errors=tuple(dict.fromkeys(error for batch in batches for error in batch.errors)),
        replies=sum(batch.replies for batch in batches),
        drafted_tokens=total("drafted_tokens"),
        accepted_tokens=total("accepted_tokens"),
        acceptance=tuple(acceptance),
        cache_hit_rate=_weighted(hit_rates) if hit_rates else None,
    )


def _weighted(pairs: Sequence[tuple[float, int]]) -> float:
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
