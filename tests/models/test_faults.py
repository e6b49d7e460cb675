"""What failures say about settings that were not booted."""

import pytest

from autotune.models import priors
from autotune.models.causes import causes_of
from autotune.models.encoding import Encoding
from autotune.models.faults import Faults
from autotune.records import Trial
from autotune.space import METHOD, Knob

ENCODING = Encoding((Knob(METHOD, ("none", "mtp", "dflash", "ngram")), Knob("--backend", tuple("abcd"))))


def chances(failed, asked):
    def settings(pairs):
        return [{METHOD: method, "--backend": backend} for method, backend in pairs]

    trials = [Trial(number, one, "search") for number, one in enumerate(settings(failed))]
    faults = Faults(ENCODING, causes_of(ENCODING, (0, 0)), priors.LOST_HITS, trials, [])
    return faults.chance(ENCODING.encode(settings(asked)))


def test_a_failure_that_is_already_explained_says_nothing_new_about_other_values():
    first, asked = [("mtp", "a"), ("dflash", "a")], [("ngram", "a"), ("mtp", "d")]

    before, after = chances(first, asked), chances([*first, ("mtp", "b"), ("mtp", "c"), ("dflash", "b")], asked)

    assert after[0] == pytest.approx(before[0], abs=0.02)
    assert after[0] < 0.97 < after[1]
