"""tool-eval-bench's summary figures, from stored items. Pure, and cheap to import."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable

from autotune.records import Item

_HALF_MARKS_MS = 3000
_QUALITY_WEIGHT = 0.7


def median_turn_ms(items: Iterable[Item]) -> float | None:
    turns = [ms for item in items for ms in item.turn_ms]
    return statistics.median(turns) if turns else None


def responsiveness(items: Iterable[Item]) -> int | None:
    """Score the median turn from 0 to 100, with 50 at three seconds."""
    median = median_turn_ms(items)
    return None if median is None else round(100 / (1 + math.pow(median / _HALF_MARKS_MS, 1.5)))


def deployability(items: Iterable[Item]) -> int | None:
    """Weigh quality by 0.7 and responsiveness by 0.3. Each scenario counts once, however often it ran."""
    items = list(items)
    scores: dict[str, list[float]] = {}
    for item in items:
        if item.score is not None:
            scores.setdefault(item.name, []).append(item.score)
    pace = responsiveness(items)
    if pace is None or not scores:
        return None
    quality = round(statistics.fmean(map(statistics.fmean, scores.values())))
    return round(_QUALITY_WEIGHT * quality + (1 - _QUALITY_WEIGHT) * pace)
