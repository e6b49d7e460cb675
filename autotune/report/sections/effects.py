"""Which knob did what."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from autotune.analysis.findings import Effect, TokenCurve
from autotune.models.interval import Interval
from autotune.report import amounts, charts, wording
from autotune.report.blocks import Block, Bullets, Chart, Table, Text, Toned
from autotune.report.review import Review
from autotune.space import METHOD, TOKENS, holds

_COLOURS = {"good": charts.GREEN, "bad": charts.RED, "plain": charts.GREY}
_MOST_DRAWN = 20  # lines of a chart that fit one screen
_NOT_TESTED = "not tested"
_SAME_GAIN = 0.02  # about what two boots of one recipe differ by
# An interval on quality that reaches this many times the limit on the loss says nothing about that limit.
_NOISY_IN_LIMITS = 3


def knobs(review: Review) -> Iterator[Block]:
    found = review.effects
    if not (tested := _tested(found.effects)):
        return
    yield from effect_charts(review, tested)
    groups = {
        "": found.effects,
        "What two changes do together, beyond their own effects": found.interactions,
        "What each of the winner's changes adds to the others": _news(found.contributions, found.effects),
    }
    for title, effects in groups.items():
        if rows := [_row(review, effect) for effect in _tested(effects)]:
            yield from [Text(title, "heading")] if title else []
            yield Table(rows, prose=("Change", "Quality"), title="Change")
    legend = f"Gain is {amounts.gain_name(review.lead)}, averaged over the trials with that change."
    if untested := [wording.brief(effect.values) for effect in found.effects if effect not in tested]:
        legend += f" No trial tells the effect of: {'; '.join(untested)}."
    yield Text(legend, "quiet")


def effect_charts(review: Review, effects: Sequence[Effect]) -> Iterator[Chart]:
    gains = [(_change(review, e), _gained(e.speedup), _COLOURS[_gain(review, e).tone]) for e in effects if e.speedup]
    scores = [(_change(review, e), e.quality, _COLOURS[amounts.tone_of(e.quality, 0)]) for e in effects if e.quality]
    lead = amounts.quantity(review.lead)
    gained = amounts.gain_name(review.lead).removeprefix("the ").capitalize()
    for name, subject, rows, label in (
        ("speed", lead, gains, f"{gained}, %"),
        ("quality", "quality", scores, "Gain in quality, points"),
    ):
        if largest := sorted(rows, key=lambda row: -abs(row[1].estimate))[:_MOST_DRAWN]:
            largest.sort(key=lambda row: -row[1].estimate)
            draw = partial(charts.intervals, rows=largest, axis_label=label)
            caption = f"What each change does to {subject}, with 95% intervals. Green is clearly good, red clearly bad."
            if len(largest) < len(rows):
                caption += f" These are the largest {len(largest)} of {len(rows)}."
            yield Chart(f"effects-{name}", caption, draw, charts.intervals_height(len(largest)))


def _news(contributions: Sequence[Effect], effects: Sequence[Effect]) -> Sequence[Effect]:
    """The contributions, unless each only repeats what that value does anywhere."""

    def repeats(own: Effect, effect: Effect) -> bool:
        if not (own.speedup and effect.speedup and holds(own.values, effect.values)):
            return False
        return math.isclose(own.speedup.estimate, effect.speedup.estimate, rel_tol=_SAME_GAIN)

    return () if all(any(repeats(own, effect) for effect in effects) for own in contributions) else contributions


def _tested(effects: Sequence[Effect]) -> list[Effect]:
    return [effect for effect in effects if effect.speedup or effect.quality or effect.divergence]


def _row(review: Review, effect: Effect) -> dict[str, str]:
    quality = "" if review.study.probes.quality == "none" else _quality(review, effect)
    return {"Change": _change(review, effect), "Gain": _gain(review, effect), "Quality": quality}


def _change(review: Review, effect: Effect) -> str:
    values = wording.telling(review.study, effect.values)
    text = " with ".join(wording.transitions(effect.instead_of, values)) or wording.assignments(values)
    if METHOD in effect.values and holds(effect.instead_of, {METHOD: effect.values[METHOD]}):
        text = f"{effect.values[METHOD]}: {text}"
    text = text.replace(TOKENS, "draft tokens")
    return f"{text} (avoid)" if review.is_avoided(effect.values) else text


def _gain(review: Review, effect: Effect) -> Toned:
    if effect.speedup is None:
        is_joint = any(other.speedup and holds(other.values, effect.values) for other in review.effects.effects)
        return Toned("not tried by itself" if is_joint else _NOT_TESTED)
    gain, span = amounts.gain(effect.speedup), wording.bounds(effect.speedup)
    if span and gain.tone == "plain" and not amounts.is_noise(effect.speedup):
        return Toned(f"none seen ({' to '.join(map(wording.percent, span))})")
    return Toned(gain) if gain.tone == "good" and review.is_avoided(effect.values) else gain


def _quality(review: Review, effect: Effect) -> Toned:
    """Points, and the teacher-forced reading wherever there is one. Where the value is to be avoided, why."""
    tone = amounts.tone_of(effect.quality, 0)
    said = [_points(effect.quality, review.study.max_loss)] if effect.quality else []
    for avoid in review.findings.avoid:
        if tone == "plain" and avoid.harm == "quality" and holds(effect.values, avoid.values):
            said, tone = [avoid.cause], "bad"
    if effect.divergence:
        said.append(amounts.shift(effect.divergence.estimate).replace("token ", ""))
    return Toned("; ".join(said) or _NOT_TESTED, tone)


def _points(gained: Interval, limit: float) -> str:
    span = wording.bounds(gained)
    if amounts.tone_of(gained, 0) != "plain" and round(gained.estimate, 2):
        return f"{'gains' if gained.estimate > 0 else 'loses'} {amounts.points(gained.estimate)}"
    if span is None or -span[0] > _NOISY_IN_LIMITS * max(limit, 1):
        return f"score {amounts.TOO_NOISY}"
    return f"no loss seen (at most {amounts.points(span[0])})" if round(span[0], 2) else "no loss"


def draft_charts(review: Review) -> Iterator[Chart]:
    """The longest curve first. One point makes no picture."""
    curves = sorted((curve for curve in review.effects.curves if curve.points[1:]), key=lambda c: -len(c.points))
    lead = amounts.gain_name(review.lead)
    for index, curve in enumerate(curves, 1):
        gains = [(point.tokens, _gained(point.speedup), point.measured) for point in curve.points]
        caption = f"{curve.method}: {lead} at each number of draft tokens"
        caption += ", and the share of drafts accepted up to each position." if curve.acceptance else "."
        draw = partial(charts.token_curve, gains=gains, acceptance=curve.acceptance)
        yield Chart(f"draft-length-{index}", caption, draw, 4.2 if curve.acceptance else 3.0)


def draft_length(review: Review) -> Iterator[Block]:
    curves = [curve for curve in review.effects.curves if curve.points]
    if not curves:
        return
    lead = amounts.gain_name(review.lead)
    yield from draft_charts(review)
    yield Bullets([_curve_in_words(review, curve) for curve in curves])
    yield Text(f"This is {lead} over {wording.baseline_name(review.study)}, with nothing else changed.", "quiet")


def _curve_in_words(review: Review, curve: TokenCurve) -> str:
    steps = []
    for point in curve.points:
        size = amounts.TOO_NOISY if amounts.is_noise(point.speedup) else wording.percent(point.speedup.estimate)
        if holds({**review.study.fixed, **review.study.baseline}, {METHOD: curve.method, TOKENS: point.tokens}):
            size = f"({wording.baseline_name(review.study)})"
        steps.append(f"{wording.count(point.tokens, 'token')} {size}{'' if point.measured else ' (predicted)'}")
    is_avoided = review.is_avoided({METHOD: curve.method})
    text = f"{curve.method}{' (avoid)' if is_avoided else ''}: {', '.join(steps)}."
    best = max(curve.points, key=lambda point: point.speedup.estimate)
    if not best.measured and not is_avoided:
        text += f" It may be fastest at {wording.count(best.tokens, 'token')}, which no trial measured."
    accepted = ", ".join(map(wording.share, curve.acceptance))
    return f"{text} Drafts accepted, by position: {accepted}." if accepted else text


def _gained(ratio: Interval) -> Interval:
    return Interval(100 * (ratio.estimate - 1), *(100 * (bound - 1) for bound in wording.bounds(ratio) or ()))
