"""The adapter that a scorer loads by path."""

import runpy
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "search.py"
RATES = {"slow": 30, "quick": 45, "wrong": 70, "corrupt": 90}


class Crash(Exception):
    pass


class Spark:
    """Its own server, one boot at a time."""

    clock, streams = 0.0, 1
    baseline = plain = MappingProxyType({"kernel": "slow"})

    def boot(self, settings):
        self.clock += 100
        self.kernel = settings["kernel"]
        if self.kernel == "missing":
            raise Crash("no such kernel")
        return self

    def _after_a_reply(self, value):
        self.clock += 3
        return value

    def converse(self, conversations):
        turn = {"prompt_tokens": 100, "cached_tokens": 0, "reply_tokens": 90, "steps": 90, "acceptance": ()}
        turn |= {
            "ttft_s": 0.1,
            "decode_s": 90 / RATES[self.kernel],
            "sound": self.kernel != "corrupt" or len(conversations) == 1,
        }
        return self._after_a_reply([SimpleNamespace(conversation=number, **turn) for number in conversations])

    def divergence(self, positions):
        return self._after_a_reply(0.0)

    def scenario(self, index, variant):
        return self._after_a_reply(0 if self.kernel == "wrong" and index % 3 == 0 else 2)


@pytest.mark.parametrize("tuner", ["tune", "without_racing", "tpe_with_racing"])
def test_a_tuner_picks_the_fastest_sound_settings_within_the_budget(tuner):
    knobs = {"kernel": [*RATES, "missing"]}
    model = SimpleNamespace(KNOBS=knobs, TOKENS={}, CONVERSATIONS=40, SCENARIOS=30, Crash=Crash)
    spark = Spark()

    assert runpy.run_path(str(SCRIPT))[tuner](spark, model, 7200, 0) == {"kernel": "quick"}
    assert spark.clock <= 7200
