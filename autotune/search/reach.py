"""Gives the space that is searched now: without values that are booted once, and wider where the best is at an edge."""

from __future__ import annotations

from dataclasses import replace

from autotune.analysis.assessment import Assessment
from autotune.search import policy
from autotune.space import Knob, Space, Value, same


def searched_space(assessment: Assessment) -> Space:
    space = assessment.study.space
    return replace(space, knobs=tuple(replace(knob, values=_values(assessment, knob)) for knob in space.knobs))


def _values(assessment: Assessment, knob: Knob) -> tuple[Value, ...]:
    crossed = tuple(value for value in knob.values if not any(same(value, once) for once in knob.once))
    return (crossed or knob.values) + _further(assessment, knob)


def _further(assessment: Assessment, knob: Knob) -> tuple[Value, ...]:
    """Return numbers of `beyond`, for as long as the branch's predicted best lies at the edge of the range so far."""
    numbers = [value for value in knob.values if type(value) is int]
    beyond = sorted(value for value in knob.beyond if type(value) is int)
    branch = [c for c in assessment.evidence.sound if knob.active(c.settings) and knob.name in c.settings]
    if not numbers or not beyond or not branch:
        return ()
    best, every = max(branch, key=assessment.net_gain), sorted(numbers + beyond)
    rows = assessment.evidence.encoding.encode({**best.settings, knob.name: number} for number in every)
    gains = dict(zip(every, assessment.timing.predict(rows, rows[0]).mean, strict=True))
    booted = [value for candidate in branch if type(value := candidate.settings[knob.name]) is int]
    reached = [number for number in every if min(numbers + booted) <= number <= max(numbers + booted)]
    peak = max(reached, key=gains.__getitem__)
    low = reached[0] / policy.EDGE_STEP if peak == reached[0] else reached[0]
    high = reached[-1] * policy.EDGE_STEP if peak >= reached[max(0, len(reached) - 2)] else reached[-1]
    return tuple(number for number in beyond if low <= number <= high)
