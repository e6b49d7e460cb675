"""An estimate and how far it can be trusted."""

from __future__ import annotations

import math
from dataclasses import dataclass

Z95 = 1.96


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% interval. The bounds are None where the data cannot give them."""

    estimate: float
    low: float | None = None
    high: float | None = None

    def widened(self, doubt: float) -> Interval:
        """Of a ratio: with one more, independent standard deviation of its log."""
        if not self.low or not self.high:
            return self
        margin = math.hypot(math.log(self.high / self.low) / 2, Z95 * doubt)
        return Interval(self.estimate, self.estimate * math.exp(-margin), self.estimate * math.exp(margin))
