"""The sections of a study's report, in the order in which a reader wants them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from autotune.report.blocks import Block, Section
from autotune.report.review import Review
from autotune.report.sections import effects, failures, provenance, quality, ranking, speed

Writer = Callable[[Review], Iterable[Block]]

_FULL: dict[str, Writer] = {
    "The change to the recipe": provenance.diff,
    "Notes": provenance.notes,
    "The front": ranking.front,
    "Ranking": ranking.ranking,
    "Winners by workload": ranking.winners,
    "What each knob does": effects.knobs,
    "Draft length": effects.draft_length,
    "Quality in detail": quality.details,
    "Speed by workload and concurrency": speed.workloads,
    "Arena": speed.arena,
    "Boot and memory": speed.boots,
    "What to avoid": failures.avoid,
    "Crashes and damage": failures.by_cause,
    "How to reproduce it": provenance.reproduce,
    "Trials": ranking.trials,
}
_BRIEF: dict[str, Writer] = {
    "The front": ranking.front,
    "Winners by workload": ranking.winners,
    "Arena": speed.arena,
    "What each knob does": effects.in_words,
    "What to avoid": failures.avoid,
    "Trials": ranking.trials,
    "Notes": provenance.notes,
}
_BRIEF_COMPARISON: dict[str, Writer] = {
    "Ranking": ranking.ranking,
    **{title: write for title, write in _BRIEF.items() if write is not effects.in_words},
}


def full(review: Review) -> Iterator[Section]:
    """What follows the verdict in a report."""
    return _written(review, _FULL)


def brief(review: Review) -> Iterator[Section]:
    """What follows the verdict in a terminal."""
    return _written(review, _BRIEF_COMPARISON if review.study.is_comparison else _BRIEF)


def _written(review: Review, writers: dict[str, Writer]) -> Iterator[Section]:
    for title, write in writers.items():
        if blocks := list(write(review)):
            yield Section(title, blocks, folded=write is ranking.trials)
