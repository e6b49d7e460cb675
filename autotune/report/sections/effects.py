"""Which knob did what."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from autotune.analysis.findings import Effect, TokenCurve
from autotune.models.interval import Interval
from autotune.objectives import OBJECTIVES
from autotune.records import Objective
from autotune.report import amounts, charts, wording
from autotune.report.blocks import Block, Bullets, Chart, Table, Text, Toned
from autotune.report.review import Review
from autotune.space import METHOD, PREFIX_CACHING, TOKENS, Settings, holds, shared_changes

_COLOURS = {"good": charts.GREEN, "bad": charts.RED, "plain": charts.GREY}
_MOST_DRAWN = 20  # lines of a chart that fit one screen


def knobs(review: Review) -> Iterator[Block]:
    found = review.sensitivity
    if not (tested := _tested(found.effects)):
        return
    yield from effect_charts(review, tested)
    groups = {
        "": tested,
        "What two changes do together, beyond their own effects": _tested(found.interactions),
        "What each of the winner's changes adds to the others": _tested(found.contributions),
    }
    for title, effects in groups.items():
        if effects:
            yield from [Text(title, "heading")] if title else []
            yield Table([_row(review, effect) for effect in effects], prose=("Change",), title="Change")
    legend = (
        "Each figure is an estimated gain with its 95% interval. Plus is better: a shorter time, a higher rate, a "
        "larger pool. Quality is in points."
    )
    untested = [effect for effect in found.effects if effect not in tested]
    for opening, has_run in (("Not measured by itself", True), ("Not measured at all", False)):
        if values := [wording.brief(effect.values) for effect in untested if bool(effect.trials) == has_run]:
            legend += f" {opening}: {'; '.join(values)}."
    if any(PREFIX_CACHING in effect.values and not effect.trials for effect in tested):
        legend += " No server was booted without prefix caching: its figures are from turns sent with new cache salts."
    yield Text(legend, "quiet")
    if remarks := [f"{change(review, e)}: {'; '.join(said)}" for e in tested if (said := list(_remarks(review, e)))]:
        yield Bullets(remarks)


def _remarks(review: Review, effect: Effect) -> Iterator[str]:
    if partners := _ran_only_with(review, effect.values):
        yield f"it ran only with {partners}, and may do otherwise without that"
    if effect.divergence:
        yield f"it adds {amounts.shift(effect.divergence.estimate)}"


def _ran_only_with(review: Review, values: Settings) -> str:
    """Name the other changes from the baseline that every trial with these values had."""
    ran = [t.settings for t in review.finished if t.outcome in ("measured", "damaged") and holds(t.settings, values)]
    own = {*values, *(knob.name for knob in review.study.space.knobs if knob.when and knob.when[0] in values)}
    shared = {name: value for name, value in shared_changes(review.study.baseline, ran).items() if name not in own}
    return wording.assignments(shared) if shared else ""


def gains(review: Review, effect: Effect) -> dict[Objective, Interval | None]:
    """Return the gain in every figure that sensitivity reports, and in the deciding objective. None is not measured."""
    found = {objective: effect.gains.get(objective) for objective in amounts.WITH_GAINS}
    return {**found, review.lead: effect.speedup}


def effect_charts(review: Review, effects: Sequence[Effect]) -> Iterator[Chart]:
    speedups = [(change(review, e), _gained(e.speedup), _colour(review, e)) for e in effects if e.speedup]
    scores = [(change(review, e), e.quality, _COLOURS[_points(e.quality).tone]) for e in effects if e.quality]
    lead = amounts.quantity(review.lead)
    gained = amounts.gain_name(review.lead).removeprefix("the ").capitalize()
    for name, subject, rows, label in (
        ("speed", lead, speedups, f"{gained}, %"),
        ("quality", "quality", scores, "Gain in quality, points"),
    ):
        if largest := sorted(rows, key=lambda row: -abs(row[1].estimate))[:_MOST_DRAWN]:
            largest.sort(key=lambda row: -row[1].estimate)
            draw = partial(charts.intervals, rows=largest, axis_label=label)
            caption = f"What each change does to {subject}, with 95% intervals. Green is clearly good, red clearly bad."
            if len(largest) < len(rows):
                caption += f" These are the largest {len(largest)} of {len(rows)}."
            yield Chart(f"effects-{name}", caption, draw, charts.intervals_height(len(largest)))


def _tested(effects: Sequence[Effect]) -> list[Effect]:
    return [effect for effect in effects if effect.gains or effect.speedup or effect.quality or effect.divergence]


def _row(review: Review, effect: Effect) -> dict[str, str]:
    cells = {
        OBJECTIVES[objective].label: gain and amounts.with_interval(gain, wording.percent, 1)
        for objective, gain in gains(review, effect).items()
    }
    cells["Quality"] = effect.quality and _points(effect.quality)
    row = {"Change": change(review, effect)}
    for column, cell in cells.items():
        is_misleading = cell and cell.tone == "good" and review.is_avoided(effect.values)
        row[column] = Toned(cell) if cell and is_misleading else cell or amounts.NOT_MEASURED
    return row


def _points(gained: Interval) -> Toned:
    return amounts.with_interval(gained, lambda points: f"{points:+z.2f}" if abs(points) < 1 else f"{points:+.1f}", 0)


def _colour(review: Review, effect: Effect) -> str:
    tone = amounts.tone_of(effect.speedup)
    return _COLOURS["plain" if tone == "good" and review.is_avoided(effect.values) else tone]


def change(review: Review, effect: Effect) -> str:
    """Name an effect by its values, from and to."""
    values = wording.telling(review.study, effect.values)
    text = " with ".join(wording.transitions(effect.instead_of, values)) or wording.assignments(values)
    if METHOD in effect.values and holds(effect.instead_of, {METHOD: effect.values[METHOD]}):
        text = f"{effect.values[METHOD]}: {text}"
    text = text.replace(TOKENS, "draft tokens")
    return f"{text} (avoid)" if review.is_avoided(effect.values) else text


def draft_charts(review: Review) -> Iterator[Chart]:
    """Draw each curve that has at least two points, the longest first."""
    curves = sorted((curve for curve in review.sensitivity.curves if curve.points[1:]), key=lambda c: -len(c.points))
    lead = amounts.gain_name(review.lead)
    for index, curve in enumerate(curves, 1):
        points = [(point.tokens, _gained(point.speedup), point.measured) for point in curve.points]
        caption = f"{curve.method}: {lead} at each number of draft tokens"
        if curve.acceptance:
            caption += f", and the share of drafts accepted up to each position{_drafted(curve)}"
        draw = partial(charts.token_curve, gains=points, acceptance=curve.acceptance)
        yield Chart(f"draft-length-{index}", f"{caption}.", draw, 4.2 if curve.acceptance else 3.0)


def draft_length(review: Review) -> Iterator[Block]:
    curves = [curve for curve in review.sensitivity.curves if curve.points]
    if not curves:
        return
    lead = amounts.gain_name(review.lead)
    yield from draft_charts(review)
    yield Bullets([_curve_in_words(review, curve) for curve in curves])
    yield Text(
        f"Each is an estimate of {lead} over {wording.baseline_name(review.study)}, with its 95% interval. "
        "Nothing else is changed.",
        "quiet",
    )


def _curve_in_words(review: Review, curve: TokenCurve) -> str:
    steps = []
    for point in curve.points:
        size: str = amounts.gain(point.speedup)
        if holds({**review.study.fixed, **review.study.baseline}, {METHOD: curve.method, TOKENS: point.tokens}):
            size = f"({wording.baseline_name(review.study)})"
        steps.append(f"{wording.count(point.tokens, 'token')} {size}{'' if point.measured else ' (predicted)'}")
    is_avoided = review.is_avoided({METHOD: curve.method})
    text = f"{curve.method}{' (avoid)' if is_avoided else ''}: {', '.join(steps)}."
    if partners := _ran_only_with(review, {METHOD: curve.method}):
        text += f" These are inferred from trials that also had {partners}."
    best = max(curve.points, key=lambda point: point.speedup.estimate)
    if not best.measured and not is_avoided and best.speedup.estimate > 1:
        text += f" It may be fastest at {wording.count(best.tokens, 'token')}, which is only predicted."
    accepted = ", ".join(map(wording.share, curve.acceptance))
    return f"{text} Drafts accepted, by position: {accepted}{_drafted(curve)}." if accepted else text


def _drafted(curve: TokenCurve) -> str:
    return f" (from {curve.drafted_tokens:,} drafted tokens)" if curve.drafted_tokens else ""


def _gained(ratio: Interval) -> Interval:
    return Interval(100 * (ratio.estimate - 1), *(100 * (bound - 1) for bound in wording.bounds(ratio) or ()))
