"""The sections of a study's report, in the order in which a reader wants them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from autotune.report.blocks import Block, Section
from autotune.report.review import Review
from autotune.report.sections import effects, failures, front, provenance, quality, ranking, reproduce, speed


class _Entry(NamedTuple):
    title: str
    write: Callable[[Review], Iterable[Block]]
    in_terminal: bool = True


_RANKING = _Entry("Ranking", ranking.ranking, in_terminal=False)
_TRIALS = _Entry("Trials", ranking.trials)
_ENTRIES = (
    _Entry("The change to the recipe", provenance.diff, in_terminal=False),
    _Entry("Your own combinations", ranking.tries),
    _Entry("What to use where", ranking.cells),
    _Entry("The front", front.front),
    _RANKING,
    _Entry("What each knob does", effects.knobs),
    _Entry("Draft length", effects.draft_length),
    _Entry("What to avoid", failures.avoid),
    _Entry("Quality in detail", quality.details, in_terminal=False),
    _Entry("Speed by workload and concurrency", speed.workloads, in_terminal=False),
    _Entry("Arena", speed.arena),
    _Entry("Boot and memory", speed.boots, in_terminal=False),
    _Entry("Crashes and damage", failures.by_cause, in_terminal=False),
    _Entry("Notes", provenance.notes),
    _Entry("How to reproduce it", reproduce.reproduce, in_terminal=False),
    _TRIALS,
)


def full(review: Review) -> Iterator[Section]:
    """Return the sections that follow the verdict in a report."""
    return _written(review, _ENTRIES)


def brief(review: Review) -> Iterator[Section]:
    """Return the sections that follow the verdict in a terminal. Only a comparison has the ranking there."""
    is_comparison = review.study.is_comparison
    return _written(review, (entry for entry in _ENTRIES if entry.in_terminal or (is_comparison and entry is _RANKING)))


def _written(review: Review, entries: Iterable[_Entry]) -> Iterator[Section]:
    for entry in entries:
        if blocks := list(entry.write(review)):
            yield Section(entry.title, blocks, folded=entry is _TRIALS)
