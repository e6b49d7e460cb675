"""Chooses which of a workload's conversations a trial gets. A number stands for the same text in every trial.

The first half of the conversations serves the search, and the second half is held out for fresh boots.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from autotune.cells import FEWEST_TO_SPLIT, Cell, all_cells, speed_in
from autotune.models.figures import settings_key
from autotune.records import Speed, Study, Trial
from autotune.search import policy
from autotune.space import METHOD

Entry = TypeVar("Entry")

_ENDLESS = 200_000  # conversations that a shipped workload is taken to have


def common(study: Study, cell: Cell) -> list[int] | None:
    """Return the conversations of the first trial to time `cell`, which every later one gets too."""
    speeds = (speed_in(trial, cell.key) for trial in study.trials if trial.outcome == "measured")
    return next(filter(None, (_numbers([speed]) for speed in speeds if speed)), None)


def first_choice(study: Study, cell: Cell) -> list[int]:
    """Return the conversations from which the first trial to time `cell` takes as many as its time allows.

    Each cell has its own, as far as they go, because some drafters remember a boot's earlier replies.
    """
    searched, cells = _halves(cell)[0], [other.key for other in all_cells(study.probes)]
    if cell.key == cells[0]:
        return _filled(cell, searched[: policy.MOST_BATCHES * cell.concurrency])
    if cell.key in cells:
        streams_before = sum(key[1] for key in cells[1 : cells.index(cell.key)] if key[0] == cell.workload.name)
    else:  # a concurrency at which a target is tried
        streams_before = sum(key[1] for key in cells) + sum(range(cell.concurrency))
    start = policy.OTHER_CELL_BATCHES * streams_before
    places = range(start, start + policy.OTHER_CELL_BATCHES * cell.concurrency)
    return _filled(cell, dict.fromkeys(searched[-1 - place % len(searched)] for place in places))


def further(study: Study, trial: Trial, cell: Cell) -> Iterator[int]:
    """Yield the conversations that a trial may have beyond the common ones, in order.

    A search trial goes on where the last boot of its method stopped, so that all methods meet the same text. Any other
    takes the held-out conversations that its settings have not had, so that a finalist meets those of the baseline.
    """
    searched, held_out = _halves(cell)
    if trial.purpose == "search":
        pool, earlier = searched, [t for t in study.trials if t.settings.get(METHOD) == trial.settings.get(METHOD)]
    else:
        pool, earlier = held_out, [t for t in study.trials if settings_key(t) == settings_key(trial)]
    had = set(_numbers(itertools.chain(trial.speeds[:1], *(other.further for other in earlier))))
    return (number for number in pool if number not in had)


def in_batches(entries: Sequence[Entry], streams: int) -> list[Sequence[Entry]]:
    return [entries[start : start + streams] for start in range(0, len(entries), streams)]


def _numbers(speeds: Iterable[Speed]) -> list[int]:
    return list(dict.fromkeys(sample.conversation or 0 for speed in speeds for sample in speed.samples))


def _halves(cell: Cell) -> tuple[range, range]:
    """Return the conversations of the search and the held-out ones. Too few of the owner's are all in both."""
    count = len(cell.workload.prompts) or _ENDLESS
    return (range(count), range(count)) if count < FEWEST_TO_SPLIT else (range(count // 2), range(count // 2, count))


def _filled(cell: Cell, chosen: Iterable[int]) -> list[int]:
    """Give every stream of the last batch a conversation. A number beyond the end stands for one of them again."""
    numbers, count = list(chosen), len(cell.workload.prompts)
    missing = range(-len(numbers) % cell.concurrency)
    return numbers + [numbers[at % len(numbers)] + count * (1 + at // len(numbers)) for at in missing]
