"""Which settings did best: the front, the ranking, the winner of each workload, and every trial."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial

from autotune.analysis.findings import Candidate
from autotune.records import Objective, Trial
from autotune.report import amounts, charts, wording
from autotune.report.blocks import Block, Chart, Table, Text
from autotune.report.review import Review
from autotune.report.sections import quality
from autotune.space import holds

_SHOWN = 10


def front(review: Review) -> Iterator[Block]:
    members = [candidate for candidate in review.findings.candidates if candidate.trial in review.findings.front]
    if not members:
        return
    yield from front_charts(review)
    rows = [
        {
            "Trial": str(candidate.trial),
            "Settings": review.label(candidate) + _remark(review, candidate),
            **{amounts.heading(name): wording.measured(candidate.objectives.get(name)) for name in _objectives(review)},
            "Boots": str(len(review.trials(candidate))),
        }
        for candidate in members
    ]
    yield Table(rows, prose=("Settings",), title="Settings", wide=("Boots",), marked=_position(review, members))
    yield Text(
        "No other settings beat these on every objective. Repeats are pooled; ranges are 95% intervals.", "quiet"
    )


def front_charts(review: Review) -> Iterator[Chart]:
    """The first objective against each of the others, or alone if there is no other."""
    if not (objectives := _objectives(review)):
        return
    first, *others = objectives
    ran = [c for c in review.findings.candidates if c.outcome in ("measured", "damaged") and first in c.objectives]
    if not others:
        colours = {"verdict": charts.GREEN, "baseline": charts.INK, "damaged": charts.RED}
        kept = [c for index, c in enumerate(ran) if index < _SHOWN or c in review.principals]
        rows = [(review.label(c), c.objectives[first], colours.get(_role(review, c), charts.BLUE)) for c in kept]
        draw = partial(charts.intervals, rows=rows, axis_label=amounts.heading(first), reference=None)
        yield Chart(
            "pareto-front", "The leading settings, with 95% intervals.", draw, charts.intervals_height(len(rows))
        )
    for second in others:
        points = [
            charts.Point(
                review.label(c) if review.study.is_comparison else f"#{c.trial}",
                c.objectives[first],
                c.objectives[second],
                _role(review, c),
                c.trial in review.findings.front,
            )
            for c in ran
            if second in c.objectives
        ]
        labels = amounts.heading(first), amounts.heading(second)
        caption = "The Pareto front. Each mark is one settings, with its 95% intervals."
        only_x = [c.objectives[first].estimate for c in ran if second not in c.objectives and c.outcome == "measured"]
        if only_x:
            caption += f" Ticks on the axis are settings whose {second.replace('_', ' ')} was not measured."
        floor = _quality_floor(review) if second == "quality" else None
        draw = partial(charts.pareto, points=points, only_x=only_x, axis_labels=labels, floor=floor)
        yield Chart("pareto-front" + ("" if second == others[0] else f"-{second}"), caption, draw, 4.0)


def _objectives(review: Review) -> list[Objective]:
    candidates = [c for c in review.findings.candidates if c.outcome == "measured"]
    return [name for name in review.study.goal.objectives if any(name in c.objectives for c in candidates)]


def _quality_floor(review: Review) -> float | None:
    reference = review.study.reference
    candidate = review.candidate(reference.settings) if reference else None
    score = candidate.objectives.get("quality") if candidate else None
    return score.estimate - review.study.max_loss if score else None


def _role(review: Review, candidate: Candidate) -> charts.Role:
    if candidate is review.baseline:
        return "baseline"
    if candidate is review.chosen:
        return "verdict"
    if candidate.outcome == "damaged":
        return "damaged"
    return "front" if candidate.trial in review.findings.front else "other"


def _position(review: Review, candidates: list[Candidate]) -> int | None:
    return next((index for index, candidate in enumerate(candidates) if candidate is review.chosen), None)


def ranking(review: Review) -> Iterator[Block]:
    ran = [candidate for candidate in review.findings.candidates if candidate.outcome in ("measured", "damaged")]
    if not ran:
        return
    # However low they rank, the baseline and the verdict's settings are never folded away.
    head = [c for index, c in enumerate(ran) if index < _SHOWN or c in review.principals or review.study.is_comparison]
    ran = [*head, *(c for c in ran if c not in head)]
    sharing = Counter(candidate.rank for candidate in ran)
    rows = [
        {
            "Rank": f"{'=' if sharing[c.rank] > 1 else ''}{c.rank}" if c.rank else "",
            "Trial": str(c.trial),
            "Settings": review.label(c) + _remark(review, c),
            "Tokens/s": wording.measured(c.objectives.get("speed")),
            "Speed-up": "" if c is review.baseline else wording.speed_change(c.speedup),
            "Quality": wording.measured(c.objectives.get("quality")),
            **quality.scorecard(review, c),
        }
        for c in ran
    ]
    prose, wide = ("Settings", "Weakest category"), ("Trial", *quality.SCORECARD)
    yield Table(
        rows,
        prose,
        "Settings",
        wide,
        shown=len(head),
        marked=_position(review, ran),
    )
    legend = (
        "Ranges are 95% intervals. A rank with = is a tie: the data cannot tell those settings apart. "
        "These speed-ups pool every boot, while the verdict's rests on fresh boots alone."
    )
    if any(row["Quality"] for row in rows) and not all(row["Quality"] for row in rows):
        legend += " Settings with no quality never ran the suite, so their speed proves little."
    yield Text(legend, "quiet")


def _remark(review: Review, candidate: Candidate) -> str:
    unscored = candidate.outcome == "measured" and "quality" not in candidate.objectives
    remarks = {
        "the verdict": candidate is review.chosen and candidate is not review.baseline,
        "baseline": review.study.is_comparison and candidate is review.baseline,
        "damaged": candidate.outcome == "damaged",
        "barred for safety": bool(candidate.safety_regressions),
        "over the loss limit": candidate.loss is not None and candidate.loss.estimate > review.study.max_loss,
        "has a value to avoid": unscored and any(holds(candidate.settings, a.values) for a in review.findings.avoid),
        f"{candidate.passes:.0%} of the suite": 0 < candidate.passes < 1,
    }
    said = [remark for remark, applies in remarks.items() if applies]
    return f" ({'; '.join(said)})" if said else ""


def winners(review: Review) -> Iterator[Block]:
    rows = [
        {
            "Workload": winner.workload,
            "Streams": str(winner.concurrency),
            "Depth": str(winner.depth or ""),
            "Winner": f"trial {winner.trial}: {wording.label(review.study, review.trial(winner.trial).settings)}",
            "Over the baseline": "" if winner.trial == 0 else wording.speed_change(winner.speedup),
            "Over the verdict": wording.speed_change(winner.lead),
        }
        for winner in review.findings.winners
    ]
    if rows:
        yield Text("The same settings do not win everywhere.")
        yield Table(rows, prose=("Workload", "Winner"), title="Winner")


def trials(review: Review) -> Iterator[Block]:
    several_hosts = len({trial.host for trial in review.study.trials}) > 1
    rows = [
        {
            "Trial": str(trial.number),
            "Settings": wording.label(review.study, trial.settings),
            "Purpose": trial.purpose,
            "Host": trial.host if several_hosts else "",
            "Outcome": _outcome(review, trial),
            "Tokens/s": wording.figure(trial.speed),
            "Quality": wording.figure(review.quality(trial.items)),
            "Took": wording.duration(trial.ended_at - trial.started_at) if trial.outcome else "",
        }
        for trial in review.study.trials
    ]
    if rows:
        yield Table(rows, prose=("Settings", "Purpose", "Host", "Outcome"), title="Settings", wide=("Purpose", "Took"))


def _outcome(review: Review, trial: Trial) -> str:
    if trial.outcome is None:
        return f"{'running' if review.study.state == 'running' else 'cut short'} ({trial.phase})"
    if trial.cause:
        return f"{trial.outcome}: {wording.clip(wording.one_line(trial.cause), 100)}"
    return f"{trial.outcome} (throttled)" if trial.readings.throttled else trial.outcome
