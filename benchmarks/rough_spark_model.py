"""A second simulated Spark, whose effects do not have the shape that the search's models assume.

It has the knobs, owners and faults of `spark_model.py`. But acceptance depends on the other knobs and does not fall
geometrically, a step's cost jumps at some token counts, and every settings has a speed of its own besides.
"""

from __future__ import annotations

import math
import random

import spark_model
from spark_model import CONVERSATIONS, COUNT, KNOBS, KV, METHOD, SCENARIOS, TOKENS, Crash, Settings, Spark

__all__ = ["CONVERSATIONS", "KNOBS", "SCENARIOS", "TOKENS", "Crash", "Spark", "Truth"]


class Truth(spark_model.Truth):
    """What one owner's model really does under each setting."""

    def draw_effects(self) -> None:
        super().draw_effects()
        self._factors: dict[tuple[object, ...], float] = {}
        self._plateau = self.rng.uniform(0.6, 1.5)  # below 1, late positions are accepted more often than a curve says
        self._padding = self.rng.choice([1, 2, 4])  # token counts are rounded up to a multiple of this, less one

    def _factor(self, spread: float, *what: object) -> float:
        """Return a fixed random factor for this combination of values."""
        if what not in self._factors:
            self._factors[what] = random.Random(f"{self.seed}-{what}").lognormvariate(0, spread)
        return self._factors[what]

    def acceptance(self, settings: Settings, ease: float = 0.0) -> list[float]:
        numerics = self._factor(0.25, "drafts", settings[METHOD], settings[KV], settings["dtype"])
        shares = super().acceptance(settings, ease + math.log(numerics))
        decay = shares[1] / shares[0] if len(shares) > 1 else 1.0
        return [shares[0] * decay ** (position**self._plateau) for position in range(len(shares))]

    def step_time(self, settings: Settings, streams: int) -> float:
        if COUNT in settings:
            settings = {**settings, COUNT: math.ceil((settings[COUNT] + 1) / self._padding) * self._padding - 1}
        kernels = self._factor(0.04, "kernels", settings[METHOD], settings[KV], settings["attention_backend"])
        own = self._factor(0.015, "own", *sorted(settings.items()))
        return super().step_time(settings, streams) * kernels * own

    def prefill_time(self, settings: Settings, streams: int) -> float:
        chunks = self._factor(0.06, "chunks", settings["max_num_batched_tokens"], settings["attention_backend"])
        return super().prefill_time(settings, streams) * chunks
