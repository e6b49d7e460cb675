"""Which knob did what."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from autotune.analysis.findings import Effect, Reading, TokenCurve
from autotune.models.interval import Interval
from autotune.report import charts, wording
from autotune.report.blocks import Block, Bullets, Chart, Table, Text
from autotune.report.review import Review
from autotune.space import METHOD, TOKENS, holds

_COLOURS: dict[Reading, str] = {"raises": charts.GREEN, "lowers": charts.RED}
_MOST_DRAWN = 20


def knobs(review: Review) -> Iterator[Block]:
    if review.study.is_comparison or not (tested := _tested(review.sensitivity.effects)):
        return
    speeds = [(_change(e), _gained(e.speed), _COLOURS.get(e.speed_reading, charts.GREY)) for e in tested if e.speed]
    scores = [(_change(e), e.quality, _COLOURS.get(e.quality_reading, charts.GREY)) for e in tested if e.quality]
    for name, rows, axis_label in (("speed", speeds, "Speed, % gained"), ("quality", scores, "Quality, points gained")):
        if largest := sorted(rows, key=lambda row: -abs(row[1].estimate))[:_MOST_DRAWN]:
            draw = partial(
                charts.intervals, rows=sorted(largest, key=lambda row: -row[1].estimate), axis_label=axis_label
            )
            caption = f"Effects on {name}, with 95% intervals. Grey is no measurable effect."
            yield Chart(f"effects-{name}", caption, draw, charts.intervals_height(len(largest)))
    for title, effects in _groups(review):
        yield Text(title, "heading")
        rows_ = [{"Change": _change(e), "Speed": _speed(e), "Quality": _quality(e)} for e in effects]
        yield Table(rows_, prose=("Change", "Speed", "Quality"), title="Change", shown=_MOST_DRAWN)
    yield from _untested(review)


def in_words(review: Review) -> Iterator[Block]:
    if not _tested(review.sensitivity.effects):
        return
    for title, effects in _groups(review):
        yield Text(title, "heading")
        yield Bullets([f"{_change(e)}: speed {_speed(e)}; quality {_quality(e)}" for e in effects])
    if curves := _curves(review):
        yield Text("Speed by draft length, against the baseline", "heading")
        yield Bullets([_curve_in_words(curve) for curve in curves])
    yield from _untested(review)


def draft_length(review: Review) -> Iterator[Block]:
    curves = [] if review.study.is_comparison else _curves(review)
    for index, curve in enumerate(curves, 1):
        gains = [(point.tokens, _gained(point.speedup), point.measured) for point in curve.points]
        caption = f"{curve.method}: speed against the baseline for each token count"
        caption += ", and the share of drafts accepted up to each position." if curve.acceptance else "."
        draw = partial(charts.token_curve, gains=gains, acceptance=curve.acceptance)
        yield Chart(f"draft-length-{index}", caption, draw, 4.2 if curve.acceptance else 3.0)
    if curves:
        yield Bullets([_curve_in_words(curve) for curve in curves])


def _curves(review: Review) -> list[TokenCurve]:
    return [curve for curve in review.sensitivity.curves if curve.points]


def _tested(effects: Sequence[Effect]) -> list[Effect]:
    return [effect for effect in effects if effect.speed or effect.quality]


def _groups(review: Review) -> list[tuple[str, list[Effect]]]:
    found = review.sensitivity
    groups = {
        "Each value against the baseline's": found.effects,
        "Together, beyond their own effects": found.interactions,
        "What each of the winner's changes contributes": found.contributions,
    }
    return [(title, tested) for title, effects in groups.items() if (tested := _tested(effects))]


def _untested(review: Review) -> Iterator[Text]:
    if names := [wording.brief(e.values) for e in review.sensitivity.effects if not (e.speed or e.quality)]:
        yield Text(f"Not tested on their own in a sound trial: {'; '.join(names)}.", "quiet")


def _change(effect: Effect) -> str:
    steps = wording.transitions(effect.instead_of, effect.values)
    if len(steps) > 2:
        return f"all {len(steps)} changes together"
    text = " with ".join(steps) or wording.assignments(effect.values)
    if METHOD in effect.values and holds(effect.instead_of, {METHOD: effect.values[METHOD]}):
        return f"{effect.values[METHOD]}: {text.replace(TOKENS, 'tokens')}"
    return text


def _speed(effect: Effect) -> str:
    return _read(effect.speed_reading, wording.speed_change(effect.speed))


def _quality(effect: Effect) -> str:
    return _read(effect.quality_reading, wording.quality_change(effect.quality).replace(" (", " points ("))


def _read(reading: Reading, size: str) -> str:
    if reading in ("raises", "lowers"):
        return size
    return f"{reading}, {size}" if size and reading == "no measurable effect" else reading


def _curve_in_words(curve: TokenCurve) -> str:
    best = max(curve.points, key=lambda point: point.speedup.estimate)
    steps = ", ".join(
        f"{point.tokens}: {wording.percent(point.speedup.estimate)}{'' if point.measured else ' (predicted)'}"
        for point in curve.points
    )
    tokens = wording.count(best.tokens, "token")
    if best.measured:
        peak = f"looks fastest at {tokens}, {wording.speed_change(best.speedup)}"
    else:
        peak = f"may be fastest at {tokens}, which no trial measured"
    text = f"{curve.method} {peak}. By token count, {steps}."
    accepted = ", ".join(map(wording.share, curve.acceptance))
    return f"{text} Accepted by position: {accepted}." if accepted else text


def _gained(ratio: Interval) -> Interval:
    return Interval(100 * (ratio.estimate - 1), *(100 * (bound - 1) for bound in wording.bounds(ratio) or ()))
