"""An estimate with its interval."""

from __future__ import annotations

from dataclasses import dataclass

Z95 = 1.96


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% interval. The bounds are None where the data cannot give them."""

    estimate: float
    low: float | None = None
    high: float | None = None
