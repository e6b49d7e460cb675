"""The adapter that a scorer loads by path."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

SCRIPT = Path(__file__).parents[2] / "experiments" / "search_benchmark.py"
RATES = {"slow": 30, "quick": 45, "wrong": 70}


class Crash(Exception):
    pass


class Spark:
    """Its own server, one boot at a time."""

    clock = 0.0

    def boot(self, settings):
        self.clock += 100
        self.kernel = settings["kernel"]
        if self.kernel == "missing":
            raise Crash("no such kernel")
        return self

    def _after_a_reply(self, value):
        self.clock += 3
        return value

    def request(self):
        return self._after_a_reply(RATES[self.kernel])

    def acceptance(self):
        return []

    def divergence(self):
        return self._after_a_reply(0.0)

    def scenario(self, index):
        return self._after_a_reply(0 if self.kernel == "wrong" and index % 3 == 0 else 2)


@pytest.mark.parametrize("tuner", ["tune", "without_racing", "tpe_with_racing"])
def test_a_tuner_picks_the_fastest_sound_settings_within_the_budget(tuner):
    knobs = {"kernel": [*RATES, "missing"]}
    model = SimpleNamespace(KNOBS=knobs, TOKENS={}, BASELINE={"kernel": "slow"}, SCENARIOS=30, Crash=Crash)
    spark = Spark()

    assert runpy.run_path(str(SCRIPT))[tuner](spark, model, 3600, 0) == {"kernel": "quick"}
    assert spark.clock <= 3600
