"""Which trial to use at each workload and concurrency, and where they cross over."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotune.analysis.findings import Candidate, CellChoice, Verdict
from autotune.objectives import OBJECTIVES
from autotune.records import Objective
from autotune.report import amounts, wording
from autotune.report.review import Review


class _Stretch(NamedTuple):
    """Neighbouring concurrencies of one workload that share their choice."""

    where: str
    cells: Sequence[CellChoice]  # fewest streams first


def sentences(review: Review, verdict: Verdict) -> Iterator[str]:
    if len(review.cells) < 2 or review.chosen is None:
        return
    is_change = review.chosen is not review.baseline
    unknown = [cell for cell in review.cells[1:] if is_change and cell.trial == verdict.trial and cell.speedup is None]
    stretches = list(_stretches(review, [cell for cell in review.cells if cell not in unknown]))
    own = [stretch for stretch in stretches if review.candidate_of(stretch.cells[0].trial) is review.chosen]
    if own:
        places = wording.listed([stretch.where for stretch in own])
        standing = "the best so far" if verdict.kind == "unconfirmed" else "the one to use"
        yield wording.capitalised(f"{review.name(review.chosen)} is {standing} {places}.")
    for stretch in stretches:
        if stretch not in own:
            yield wording.capitalised(f"{stretch.where}, {_advice(review, stretch)}.")
    for trial in dict.fromkeys(cell.unscored for cell in review.cells if cell.unscored is not None):
        places = _named(review, [cell for cell in review.cells if cell.unscored == trial])
        label = wording.label(review.study, review.trial(trial).settings)
        yield f"Trial {trial} ({label}) was faster still on {places}, but has not run the quality tests."
    if unknown:
        yield f"Not yet compared with {wording.baseline_name(review.study)} on {_named(review, unknown)}."


def _named(review: Review, cells: Sequence[CellChoice]) -> str:
    return wording.listed([wording.conditions(review.workload(c.workload), c.concurrency, c.depth) for c in cells])


def places_of(review: Review, candidate: Candidate) -> str:
    """Say where these settings are the ones to use: `at 8 streams or more`. It is empty if nowhere."""
    stretches = _stretches(review, review.cells)
    return wording.listed([s.where for s in stretches if review.candidate_of(s.cells[0].trial) is candidate])


def objective_in_cells(review: Review) -> Objective:
    """Return the objective that cells are compared on: latency, if the deciding one has no figure in a cell."""
    return review.lead if OBJECTIVES[review.lead].in_cell else "latency"


def _stretches(review: Review, cells: Sequence[CellChoice]) -> Iterator[_Stretch]:
    ladders = defaultdict(list)
    for cell in cells:
        ladders[cell.workload, cell.depth].append(cell)
    for (workload, depth), ladder in ladders.items():
        ladder.sort(key=lambda cell: cell.concurrency)
        on = f"on {wording.at_depth(review.workload(workload), depth)} " if len(ladders) > 1 else ""
        for _, group in itertools.groupby(ladder, key=lambda cell: cell.trial):
            run = list(group)
            fewest, most = run[0].concurrency, run[-1].concurrency
            if run[-1] is ladder[-1] and run[0] is not ladder[0]:
                streams = f"{fewest} streams or more"
            else:
                streams = wording.count(most, "stream") if fewest == most else f"{fewest} to {most} streams"
            yield _Stretch(f"{on}at {streams}", run)


def _advice(review: Review, stretch: _Stretch) -> str:
    cell, objective = stretch.cells[0], objective_in_cells(review)
    choice, chosen = review.candidate_of(cell.trial), review.chosen
    assert choice and chosen
    there = "there" if len(stretch.cells) == 1 else f"at {cell.concurrency}"
    if choice is review.baseline:
        theirs = cell.verdict_speedup
        is_worse = theirs and theirs.estimate < 1 and not amounts.is_noise(theirs)
        outcome = amounts.compared(objective, theirs.estimate) if theirs and is_worse else "not clearly better"
        return f"keep {review.name(choice)}: {review.name(chosen)} is {outcome} {there}"
    advice = f"use {review.name(choice)}" + ("" if review.study.is_comparison else f" ({review.label(choice)})")
    if cell.speedup is None or amounts.is_noise(cell.speedup):
        return advice
    gain = amounts.compared(objective, cell.speedup.estimate)
    advice += f": it is {gain} than {wording.baseline_name(review.study)} {there}"
    last = stretch.cells[-1]
    if last is not cell and last.speedup and not amounts.is_noise(last.speedup):
        advice += f", and {amounts.compared(objective, last.speedup.estimate)} at {last.concurrency}"
    return advice
