"""Figures in real units, and changes in plain words.

Labels, units and directions come from `autotune.objectives` alone. What was not measured is an empty string.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from autotune.analysis import findings
from autotune.models.interval import Interval
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Target
from autotune.report import wording
from autotune.report.blocks import Tone, Toned

TOO_NOISY = "too noisy to tell"
NOT_MEASURED = "not measured"
# What a person notices of a turn. These are shown whatever leads.
NOTICED: tuple[Objective, ...] = ("latency", "ttft", "speed")
WITH_GAINS = findings.NOTICED  # the verdict and each value of each knob have a gain in each of these
# The objectives that have a figure in every workload and concurrency, the noticed ones first.
IN_CELL = tuple(dict.fromkeys((*NOTICED, *(name for name, measure in OBJECTIVES.items() if measure.in_cell))))
# An interval that holds "no change" and spans more than 10% either way says nothing that an owner could act on.
_WIDEST_USEFUL = 1.1**2
# Upper limits in nats. On an H200, a second boot gave 0, float16 0.0006 and fp8 KV 0.011; each step is about tenfold.
_SHIFTS = ((0.00005, "no"), (0.003, "a tiny"), (0.03, "a small"), (math.inf, "a large"))


def name(objective: Objective) -> str:
    """Return the objective's label as it is written inside a sentence."""
    label = OBJECTIVES[objective].label
    return label if label[:2].isupper() else label.lower()


def quantity(objective: Objective) -> str:
    """Name the objective as a noun that stands alone: `turn time`."""
    return f"{name(objective)} time" if is_time(objective) else name(objective)


def gain_name(objective: Objective) -> str:
    """Name a gain in the objective, whichever way is better: `the speed-up of a turn`."""
    measure = OBJECTIVES[objective]
    if is_time(objective):
        return f"the speed-up of {'a' if objective == 'latency' else 'the'} {name(objective)}"
    return f"the {'saving' if measure.minimised else 'rise'} in {name(objective)}"


def is_time(objective: Objective) -> bool:
    return OBJECTIVES[objective].unit == "ms"


def heading(objective: Objective) -> str:
    """Return a column's heading: `Decode, tok/s`. Times carry their own unit, and a score has none."""
    measure = OBJECTIVES[objective]
    return measure.label if is_time(objective) or objective == "quality" else f"{measure.label}, {measure.unit}"


def axis(objective: Objective, values: Iterable[float]) -> tuple[str, float]:
    """Return the label of an axis that holds `values`, and the factor by which to draw them."""
    measure = OBJECTIVES[objective]
    unit, factor = ("s", 0.001) if is_time(objective) and max(values, default=0) >= 1000 else (measure.unit, 1.0)
    return f"{measure.label}, {unit} ({'lower' if measure.minimised else 'higher'} is better)", factor


def _digits(value: float) -> str:
    """Format with three significant digits, which show a change of 1%."""
    rounded = float(f"{value:.3g}")
    return f"{value:,.0f}" if rounded >= 100 else f"{value:.1f}" if rounded >= 10 else f"{value:.2f}"


def time(milliseconds: float | None) -> str:
    if (known := wording.finite(milliseconds)) is None:
        return ""
    return f"{_digits(known / 1000)} s" if known >= 999.5 else f"{known:.0f} ms"


def score(value: float | None) -> str:
    return wording.figure(value).removesuffix(".0")


def cell(objective: Objective, value: float | None) -> str:
    """Format a figure to stand under its `heading`."""
    if is_time(objective):
        return time(value)
    if objective == "quality":
        return score(value)
    return "" if (known := wording.finite(value)) is None else _digits(known)


def amount(objective: Objective, value: float | None) -> str:
    """Format a figure with its unit: `6.12 s`, `63.0 tok/s`."""
    text = cell(objective, value)
    return text if not text or is_time(objective) or objective == "quality" else f"{text} {OBJECTIVES[objective].unit}"


def tone_of(change: Interval | None, neutral: float = 1.0) -> Tone:
    """Call a change good or bad only if its interval excludes `neutral`, which is no change."""
    if change is None or (span := wording.bounds(change)) is None:
        return "plain"
    return "good" if span[0] > neutral else "bad" if span[1] < neutral else "plain"


def is_noise(speedup: Interval) -> bool:
    span = wording.bounds(speedup)
    return span is not None and span[0] <= 1 <= span[1] and span[1] > _WIDEST_USEFUL * span[0]


def with_interval(change: Interval, spelled: Callable[[float], str], neutral: float) -> Toned:
    """Format a change for a table, with its bounds: `+18% (+15 to +21)`."""
    if (span := wording.bounds(change)) is None:
        extent = "no interval"
    elif span[0] == span[1]:
        extent = "exact"
    else:
        extent = " to ".join(spelled(bound).removesuffix("%") for bound in span)
    is_visible = spelled(change.estimate) != spelled(neutral)  # a change that rounds to none gets no colour
    return Toned(f"{spelled(change.estimate)} ({extent})", tone_of(change, neutral) if is_visible else "plain")


def gain(speedup: Interval | None) -> Toned:
    """Format a speed-up for a table, unless it is too noisy to be of use."""
    if speedup is None:
        return Toned("")
    return Toned(TOO_NOISY) if is_noise(speedup) else with_interval(speedup, wording.percent, 1)


def compared(objective: Objective, speedup: float) -> str:
    """Put a speed-up in words: `38% faster`."""
    measure = OBJECTIVES[objective]
    better, worse = ("better", "worse") if measure.minimised else ("higher", "lower")
    if measure.unit in ("ms", "tok/s"):
        better, worse = "faster", "slower"
    return f"{wording.percent(speedup)[1:]} {better if speedup >= 1 else worse}"


def gain_in_words(objective: Objective, speedup: Interval) -> str:
    """Put a speed-up and its interval in words: `38% faster; 95% interval 31-45%`."""
    if is_noise(speedup):
        return TOO_NOISY
    size = compared(objective, speedup.estimate)
    if (span := wording.bounds(speedup)) is None:
        return f"{size}, with no interval yet"
    low, high = map(wording.percent, span)
    if span[0] <= 1 <= span[1]:
        return f"{size}; 95% interval {low} to {high}"
    near, far = (low, high) if span[0] > 1 else (high, low)
    return f"{size}; 95% interval {near[1:-1]}-{far[1:]}"


def points(value: float) -> str:
    """Format the size of a difference in quality. A small one keeps two decimals."""
    size = f"{abs(value):.2f}" if abs(value) < 0.095 else f"{abs(value):.1f}"
    size = size.rstrip("0").removesuffix(".")
    return f"{size} point{'' if size == '1' else 's'}"


def shift(kl: float) -> str:
    """Put a teacher-forced divergence in words: `a small shift in token probabilities (KL 0.011)`."""
    size = next(words for limit, words in _SHIFTS if kl < limit or limit == math.inf)
    return f"{size} shift in token probabilities" + ("" if size == "no" else f" (KL {kl:.2g})")


def promise(target: Target) -> str:
    """Put a target in words: `p90 first token under 2 s`."""
    if target.figure == "decode":
        return f"{name('speed')} over {target.limit:g} {OBJECTIVES['speed'].unit}"
    return f"p{target.percent or 50} {name(target.figure)} under {target.limit / 1000:g} s"
