"""Where quality was won and lost: by category, by difficulty and item by item."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from autotune.analysis.findings import Candidate
from autotune.quality.suites import scorecard as bench
from autotune.records import Item
from autotune.report import amounts, charts, wording
from autotune.report.blocks import Block, Bullets, Chart, Table, Text
from autotune.report.review import Review, figure, scores_by_item
from autotune.report.sections import ranking
from autotune.report.verdict.quality import reference_name

_MOST_COLUMNS = 8  # of one heatmap, so that its figures stay readable on a phone
_MOST_LISTED = 10  # rows before a table folds


def details(review: Review) -> Iterator[Block]:
    scored = [candidate for candidate in review.candidates if review.items(candidate)]
    scored.sort(key=lambda c: (c not in review.principals, c is not review.reference, review.share_of_suite(c) < 1))
    yield from _scorecard(review, scored)
    yield from _divergences(review)
    yield from _heatmaps(review, scored)
    yield from _tiers(review, scored)
    yield from _unstable(review)
    if regressions := [line for candidate in scored for line in _regressions(review, candidate)]:
        yield Text("Safety regressions", "heading")
        yield Bullets(regressions)


def spread(review: Review, candidate: Candidate) -> dict[str, str]:
    """Return the score and its range over whole runs. The nth whole run is every item's nth result."""
    suite, scores = review.study.suite, scores_by_item(review.items(candidate))
    is_whole = review.share_of_suite(candidate) >= 1
    runs = [suite.pool(run) for run in zip(*scores.values(), strict=False)] if suite and is_whole else []
    # The score also pools runs that stopped early, so it may lie outside the whole ones.
    known = [score for score in (*runs, figure(candidate, "quality")) if runs and score is not None]
    return {
        "Score": ranking.cell(review, candidate, "quality"),
        "Min": amounts.score(min(known, default=None)),
        "Max": amounts.score(max(known, default=None)),
        "Runs": str(len(runs)),
    }


def _scorecard(review: Review, scored: Sequence[Candidate]) -> Iterator[Table]:
    """Tabulate the scores. Counts are of items, each graded on its mean over all its runs."""
    suite, rows = review.study.suite, []
    for candidate in scored:
        items = review.items(candidate)
        grades = Counter(grade(statistics.fmean(scores)) for scores in scores_by_item(items).values())
        counts = " / ".join(str(grades[name]) for name in ("pass", "partial", "fail"))
        categories = _by_category(review, items)
        weakest = min(categories, key=lambda name: categories[name], default="")
        differ = len({round(score) for score in categories.values()}) > 1
        rows.append(
            {
                "Trial": str(candidate.trial),
                "Settings": ranking.described(review, candidate),
                **spread(review, candidate),
                "Pass / partial / fail": "" if suite and suite.geometric else counts,
                "Median test turn": amounts.time(bench.median_turn_ms(items)),
                "Deployability": wording.whole(bench.deployability(items)),
                "Responsiveness": wording.whole(bench.responsiveness(items)),
                "Weakest category": f"{weakest} ({categories[weakest]:.0f})" if differ else "",
            }
        )
    if rows:
        marked = ranking.position(review, scored)
        yield Table(rows, ("Settings", "Weakest category"), "Settings", shown=_MOST_LISTED, marked=marked)


def _divergences(review: Review) -> Iterator[Block]:
    rows = []
    for candidate in review.candidates:
        if (reading := review.divergence(candidate)) and reading.kl is not None:
            is_reference = candidate is review.reference
            rows.append(
                {
                    "Trial": str(candidate.trial),
                    "Settings": review.label(candidate) + (" (read twice)" if is_reference else ""),
                    "Reading": amounts.shift(reading.kl),
                    "Same likeliest token": "" if reading.same_top is None else f"{reading.same_top:.1%}",
                    "Positions": wording.whole(reading.positions),
                }
            )
    if rows:
        yield Text(f"Token probabilities on the same text, against {reference_name(review)}", "heading")
        yield Table(rows, ("Settings", "Reading"), "Settings", shown=_MOST_LISTED)


def grade(score: float) -> str:
    return "pass" if score >= 75 else "partial" if score >= 25 else "fail"


def _by_category(review: Review, items: Sequence[Item]) -> dict[str, float]:
    """Score each category. A geometric suite gets none, since its categories are not skills."""
    groups, geometric = defaultdict(list), review.study.suite and review.study.suite.geometric
    for item in items:
        if item.category and not geometric:
            groups[item.category].append(item)
    return {name: score for name, group in groups.items() if (score := review.quality(group)) is not None}


def _heatmaps(review: Review, scored: Sequence[Candidate]) -> Iterator[Chart]:
    """Draw the score of all settings in every category, in as many pictures as that takes."""
    columns = {review.name(candidate): _by_category(review, review.items(candidate)) for candidate in scored}
    categories = sorted({name for column in columns.values() for name in column})
    for start in range(0, len(columns) if len(categories) > 1 else 0, _MOST_COLUMNS):
        names = list(columns)[start : start + _MOST_COLUMNS]
        scores = {category: [columns[name].get(category) for name in names] for category in categories}
        draw = partial(charts.heatmap, scores=scores, columns=names)
        chart_name = f"categories-{start // _MOST_COLUMNS + 1}" if start else "categories"
        yield Chart(chart_name, "Score by category, 0-100. A blank was not run.", draw, 0.9 + 0.27 * len(scores))


def _tiers(review: Review, scored: Sequence[Candidate]) -> Iterator[Block]:
    tiers = sorted({item.difficulty for c in scored for item in review.items(c) if item.difficulty is not None})
    if not tiers:
        return
    rows = []
    for candidate in scored:
        items = review.items(candidate)
        scores = {f"Tier {tier}": review.quality(item for item in items if item.difficulty == tier) for tier in tiers}
        rows.append({"Settings": review.name(candidate), **{name: amounts.score(s) for name, s in scores.items()}})
    yield Text("Score by difficulty", "heading")
    yield Table(rows, prose=("Settings",), shown=_MOST_LISTED)


def _unstable(review: Review) -> Iterator[Block]:
    if review.study.suite is None or review.study.suite.geometric:
        return
    rows = [
        {"Item": name, "Settings": review.name(candidate), "Runs": ", ".join(map(grade, scores))}
        for candidate in review.candidates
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
