"""The speed of every cell for `autotune probe`: batches until the interval is tight or the time is up."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from scipy.special import stdtrit

from autotune import cells
from autotune.cells import Cell
from autotune.records import ProbeOptions, Problem, Speed
from autotune.speed.batches import OnlyErrors
from autotune.trial.http_probes import HttpProbes

_FIRST_CELL_S, _CELL_S, _QUICK_CELL_S = 110.0, 60.0, 3.0
_LEAST_BATCHES, _MOST_BATCHES = 3, 12
_TIGHT = 0.02  # half the 95% interval of log speed
_ARENA_TOKENS = 2560  # its prompt and reply, beside the depth


def sweep(probes: HttpProbes, options: ProbeOptions, say: Callable[[str], None]) -> tuple[Speed, ...]:
    speeds: list[Speed] = []
    # No cell repeats another's conversations, since a drafter that remembers replies would draft them perfectly.
    numbers = {workload.name: itertools.count() for workload in options.workloads if workload.prompts}
    shipped_numbers = itertools.count()  # `mixed` holds the text of the other shipped workloads
    for cell in cells.all_cells(options):
        if cell.depth and not cell.workload.depth and cell.depth + _ARENA_TOKENS > probes.context_tokens:
            continue  # nobody asked for this depth
        streams = f"{cell.concurrency} stream{'s' if cell.concurrency > 1 else ''}"
        say(f"{cell.workload.name}, {streams}{f', depth {cell.depth}' if cell.depth else ''}")
        usual_s = _QUICK_CELL_S if options.quick else _CELL_S if speeds else _FIRST_CELL_S
        unused = numbers.get(cell.workload.name, shipped_numbers)
        try:
            speeds.append(_measure(probes, cell, unused, cell.workload.time_cap_s or usual_s, quick=options.quick))
        except OnlyErrors as error:
            if not speeds:
                raise
            speeds.append(Speed(*cell.key, samples=(), errors=(Problem("failed", str(error)),)))
    return tuple(speeds)


def _measure(probes: HttpProbes, cell: Cell, unused: Iterator[int], aim_s: float, *, quick: bool) -> Speed:
    """Measure a cell in batches that end by `aim_s`. The user's own prompts are each sent once, if time allows."""
    one_lap = math.ceil(len(cell.workload.prompts) / cell.concurrency)
    most = max(one_lap, _LEAST_BATCHES if quick or one_lap else _MOST_BATCHES)
    batches: list[Speed] = []
    start = time.monotonic()
    for _ in range(most):
        began = time.monotonic()
        left_s = (cell.workload.time_cap_s or math.inf) - (began - start)
        numbers = list(itertools.islice(unused, cell.concurrency))
        batch = probes.converse(cell, numbers, within_s=left_s)
        batches.append(replace(batch, cut=False) if batches else batch)  # the time cap is expected to end a later one
        now, so_far = time.monotonic(), cells.joined(batches)
        out_of_time = now - start + (now - began) > aim_s
        has_spread = sum(bool(sample.decode_tps) for sample in so_far.samples) > 1
        if out_of_time and (has_spread or len(batches) >= _LEAST_BATCHES):
            break
        if not one_lap and _is_tight(batches):
            break
    return cells.joined(batches)


def _is_tight(batches: Sequence[Speed]) -> bool:
    logs = [math.log(batch.decode_tps) for batch in batches if batch.decode_tps]
    if len(logs) < _LEAST_BATCHES:
        return not logs and len(batches) >= _LEAST_BATCHES  # more of the same would tell nothing
    t = float(stdtrit(len(logs) - 1, 0.975))
    return t * statistics.stdev(logs) / math.sqrt(len(logs)) <= _TIGHT
