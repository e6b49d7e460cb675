"""An estimate and how far it can be trusted."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% interval. The bounds are None where the data cannot give them."""

    estimate: float
    low: float | None = None
    high: float | None = None
