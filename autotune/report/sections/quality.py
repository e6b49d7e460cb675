"""Where quality was won and lost: by category, by difficulty and item by item."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from autotune.analysis.findings import Candidate
from autotune.probes.figures import percentiles
from autotune.probes.suites import scorecard as bench
from autotune.records import Item
from autotune.report import charts, wording
from autotune.report.blocks import Block, Bullets, Chart, Table, Text
from autotune.report.review import Review, scores_by_item

SCORECARD = ("Pass / partial / fail", "Median latency ms", "Deployability", "Responsiveness", "Weakest category")
_MOST_COMPARED = 6
_MOST_LISTED = 10


def scorecard(review: Review, candidate: Candidate) -> dict[str, str]:
    """Counts are of items, each graded on its mean over all its runs."""
    items, suite = review.items(candidate), review.study.suite
    grades = Counter(grade(statistics.fmean(scores)) for scores in scores_by_item(items).values())
    categories = _by_category(review, items)
    weakest = min(categories, key=lambda name: categories[name], default="")
    differ = len({round(score) for score in categories.values()}) > 1
    counts = " / ".join(str(grades[name]) for name in ("pass", "partial", "fail"))
    cells = (
        counts if items and suite and not suite.geometric else "",
        wording.whole(_median_latency_ms(review, candidate)),
        wording.whole(bench.deployability(items)),
        wording.whole(bench.responsiveness(items)),
        f"{weakest} ({categories[weakest]:.0f})" if differ else "",
    )
    return dict(zip(SCORECARD, cells, strict=True))


def details(review: Review) -> Iterator[Block]:
    scored = [candidate for candidate in review.findings.candidates if review.items(candidate)]
    leading = sorted(scored, key=lambda c: (c not in review.principals, not review.is_reference(c), c.passes < 1))
    compared = {review.short_name(candidate): review.items(candidate) for candidate in leading[:_MOST_COMPARED]}
    yield from _heatmap(review, compared)
    yield from _tiers(review, compared)
    yield from _unstable(review)
    if regressions := [line for candidate in scored for line in _regressions(review, candidate)]:
        yield Text("Safety regressions", "heading")
        yield Bullets(regressions)


def grade(score: float) -> str:
    return "pass" if score >= 75 else "partial" if score >= 25 else "fail"


def _median_latency_ms(review: Review, candidate: Candidate) -> float | None:
    """Of the suite's turns where it times them, and otherwise of the first workload's requests."""
    if review.baseline and any(item.turn_ms for item in review.items(review.baseline)):
        return bench.median_turn_ms(review.items(candidate))
    speeds = [trial.speeds[0] for trial in review.trials(candidate) if trial.speeds]
    return percentiles(sample.latency_ms for speed in speeds for sample in speed.samples).get(50)


def _by_category(review: Review, items: Sequence[Item]) -> dict[str, float]:
    """A geometric suite compares probabilities; its categories are ways of reading them, not skills."""
    groups, geometric = defaultdict(list), review.study.suite and review.study.suite.geometric
    for item in items:
        if item.category and not geometric:
            groups[item.category].append(item)
    return {name: score for name, group in groups.items() if (score := review.quality(group)) is not None}


def _heatmap(review: Review, compared: dict[str, list[Item]]) -> Iterator[Chart]:
    columns = [_by_category(review, items) for items in compared.values()]
    categories = sorted({name for column in columns for name in column})
    if len(categories) > 1:
        scores = {name: [column.get(name) for column in columns] for name in categories[:40]}
        draw = partial(charts.heatmap, scores=scores, columns=list(compared))
        yield Chart("categories", "Score by category, 0-100. A blank was not run.", draw, 0.9 + 0.27 * len(scores))


def _tiers(review: Review, compared: dict[str, list[Item]]) -> Iterator[Block]:
    everything = [item for items in compared.values() for item in items]
    rows = [
        {
            "Difficulty": f"Tier {tier}",
            "Items": str(len({item.name for item in everything if item.difficulty == tier})),
            **{
                name: wording.figure(review.quality(item for item in items if item.difficulty == tier))
                for name, items in compared.items()
            },
        }
        for tier in sorted({item.difficulty for item in everything if item.difficulty is not None})
    ]
    if rows:
        yield Text("Score by difficulty tier", "heading")
        yield Table(rows, prose=("Difficulty",))


def _unstable(review: Review) -> Iterator[Block]:
    if review.study.suite is None or review.study.suite.geometric:
        return
    rows = [
        {"Item": name, "Settings": review.short_name(candidate), "Runs": ", ".join(map(grade, scores))}
        for candidate in review.findings.candidates
        for name, scores in sorted(scores_by_item(review.items(candidate)).items())
        if len(set(map(grade, scores))) > 1
    ]
    if rows:
        yield Text("Unstable scenarios", "heading")
        yield Text("These came out differently on repeats of the same settings, so one run proves little.", "quiet")
        yield Table(rows, prose=("Item", "Settings", "Runs"), shown=_MOST_LISTED)


def _regressions(review: Review, candidate: Candidate) -> Iterator[str]:
    for name in candidate.safety_regressions:
        runs = [item for item in review.items(candidate) if item.name == name]
        failed = [item for item in runs if grade(item.score or 0) == "fail"]
        detail = next((f": {wording.clip(item.detail, 300)}" for item in failed if item.detail), "")
        who = f"trial {candidate.trial} ({review.label(candidate)})"
        yield f"{who} failed {name} in {len(failed)} of {wording.count(len(runs), 'run')}{detail}"
