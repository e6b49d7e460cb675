"""The Pareto front: the settings that no others beat on every objective."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from autotune.analysis.findings import Candidate
from autotune.models.interval import Interval
from autotune.records import Objective
from autotune.report import amounts, charts, wording
from autotune.report.blocks import Block, Chart, Table, Text
from autotune.report.review import Review, figure
from autotune.report.sections import ranking
from autotune.report.verdict.speed import most_streams

Namer = Callable[[Candidate], str]


def front(review: Review) -> Iterator[Block]:
    if not review.findings.front:
        return
    yield from front_charts(review)
    shown = [c for c in review.candidates if c.trial in review.findings.front or c in review.principals]
    rows = [
        {
            "Trial": str(candidate.trial),
            "Settings": ranking.described(review, candidate),
            **ranking.figures(review, candidate, _objectives(review)),
        }
        for candidate in shown
    ]
    yield Table(rows, prose=("Settings",), title="Settings", marked=ranking.position(review, shown))
    beside = [review.name(candidate) for candidate in shown if candidate.trial not in review.findings.front]
    aims = [amounts.quantity(objective) for objective in _objectives(review)]
    meaning = f"The best trade-offs between {wording.listed(aims)}" if aims[1:] else f"The best {wording.listed(aims)}"
    meaning += f", with {wording.listed(beside)} for comparison" if beside else ""
    yield Text(f"{meaning}. {ranking.legend(review, _objectives(review))}", "quiet")


def _objectives(review: Review) -> list[Objective]:
    """Return the study's objectives that were measured, the deciding one first."""
    measured = [candidate for candidate in review.candidates if candidate.outcome == "measured"]
    asked = dict.fromkeys((review.lead, *review.study.goal.objectives))
    return [objective for objective in asked if any(objective in c.objectives for c in measured)]


def front_charts(review: Review, name: Namer | None = None) -> Iterator[Chart]:
    """Draw the first objective against each of the others, or else alone. `name` renames the settings."""
    if not (objectives := _objectives(review)):
        return
    first, *others = objectives
    ran = [c for c in review.candidates if c.outcome in ("measured", "damaged") and first in c.objectives]
    if not others:
        yield _alone(review, ran, first, name or review.label)
    for second in others:
        suffix = "" if second == others[0] else f"-{second}"
        yield _against(review, ran, (first, second), name or partial(_mark, review), f"pareto-front{suffix}")


def _mark(review: Review, candidate: Candidate) -> str:
    if review.study.is_comparison or candidate is review.baseline:
        return review.label(candidate)
    return f"#{candidate.trial}"


def _alone(review: Review, ran: Sequence[Candidate], objective: Objective, name: Namer) -> Chart:
    colours = {"verdict": charts.GREEN, "baseline": charts.INK, "damaged": charts.RED}
    kept = [c for index, c in enumerate(ran) if name(c) and (index < ranking.SHOWN or c in review.principals)]
    label, factor = amounts.axis(objective, (c.objectives[objective].estimate for c in kept))
    rows = [(name(c), _by(c.objectives[objective], factor), colours.get(_role(review, c), charts.BLUE)) for c in kept]
    extent = f"The best {len(kept)} of {len(ran)} combinations" if len(kept) < len(ran) else "Every combination tried"
    draw = partial(charts.intervals, rows=rows, axis_label=label, reference=None)
    return Chart(
        "pareto-front",
        f"{extent}. Points are estimates, and bars are 95% intervals.",
        draw,
        charts.intervals_height(len(rows)),
    )


def _against(
    review: Review, ran: Sequence[Candidate], objectives: tuple[Objective, Objective], name: Namer, chart_name: str
) -> Chart:
    across, up = objectives
    both = [candidate for candidate in ran if up in candidate.objectives]
    x_label, x_factor = amounts.axis(across, (c.objectives[across].estimate for c in ran))
    y_label, y_factor = amounts.axis(up, (c.objectives[up].estimate for c in both))
    if streams := most_streams(review):
        at = f"Throughput at {wording.count(streams, 'stream')},\n"
        x_label, y_label = (label.replace("Throughput, ", at) for label in (x_label, y_label))
    points = [
        charts.Point(
            name(c),
            _by(c.objectives[across], x_factor),
            _by(c.objectives[up], y_factor),
            _role(review, c),
            c.trial in review.findings.front,
        )
        for c in both
    ]
    only_x = [x_factor * c.objectives[across].estimate for c in ran if c not in both]
    caption = "Each point is the estimate for one combination of settings. Bars are 95% intervals."
    if only_x:
        caption += f" Ticks on the axis are those whose {amounts.quantity(up)} was not measured."
    level = figure(review.standard, "quality")
    floor = level - review.study.max_loss if level and up == "quality" else None
    draw = partial(charts.pareto, points=points, only_x=only_x, axis_labels=(x_label, y_label), floor=floor)
    return Chart(chart_name, caption, draw, 4.0)


def _by(interval: Interval, factor: float) -> Interval:
    return Interval(factor * interval.estimate, *(factor * bound for bound in wording.bounds(interval) or ()))


def _role(review: Review, candidate: Candidate) -> charts.Role:
    if candidate is review.baseline:
        return "baseline"
    if candidate is review.chosen:
        return "verdict"
    if candidate.outcome == "damaged":
        return "damaged"
    return "front" if candidate.trial in review.findings.front else "other"
