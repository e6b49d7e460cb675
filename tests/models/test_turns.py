"""The factors of a turn, and what is predicted from them, against values worked out by hand."""

import numpy as np
import pytest

from autotune.models.encoding import Encoding
from autotune.models.factors import Factors
from autotune.models.turns import TurnModel
from autotune.objectives import OBJECTIVES
from autotune.records import Sample, Speed, Trial
from autotune.space import Knob

CELL = ("agent", 1, 0)
ENCODING = Encoding((Knob("prefix_caching", (False, True)),))
ON, OFF = {"prefix_caching": True}, {"prefix_caching": False}


def boot(number, settings):
    """Two turns of 101 tokens at 50 tokens/s, with prefill at 1,000 tokens/s. A request costs 32 tokens besides."""
    cached = 968 * settings["prefix_caching"]
    samples = tuple(
        Sample(
            f"turn{turn}",
            50.0,
            ttft_ms=prompt - hits + 32.0,
            prompt_tokens=prompt,
            cached_tokens=hits,
            completion_tokens=101,
            steps=101,
            conversation=0,
        )
        for turn, (prompt, hits) in enumerate([(968, 0), (1968, cached)])
    )
    return Trial(number, settings, "search", outcome="measured", speeds=(Speed(*CELL, samples),))


def test_a_boot_is_split_into_its_two_times_and_its_share_of_cache_hits():
    factors = Factors([boot(0, ON), boot(1, OFF)], CELL)

    assert np.exp(factors.prefill.mean) == pytest.approx([0.001, 0.001], rel=1e-3)
    assert np.exp(factors.step.mean) == pytest.approx([0.02, 0.02], rel=1e-3)
    assert factors.hit_shares == pytest.approx([1, 0])
    assert factors.traffic.uncached_tokens(factors.hit_shares) == pytest.approx([(3000 - 968) / 2, 3000 / 2])


@pytest.mark.parametrize(("objective", "gain"), [("latency", 3.016 / 3.5), ("ttft", 1.016 / 1.5), ("speed", 1.0)])
@pytest.mark.parametrize(("booted", "other", "power"), [(ON, OFF, 1), (OFF, ON, -1)])
def test_one_boot_prices_the_other_value_of_prefix_caching(objective, gain, booted, other, power):
    model = TurnModel(ENCODING, Factors([boot(0, booted)], CELL), [0])

    (predicted,) = model.predict(OBJECTIVES[objective], ENCODING.encode([other]), ENCODING.encode([booted])[0]).mean

    assert np.exp(predicted) == pytest.approx(gain**power, rel=0.005)
