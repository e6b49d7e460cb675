"""The regression, on trials whose truth is known."""

import math
import random

import pytest

from autotune.analysis.assessment import Assessment
from autotune.records import Sample, Speed, Study, Trial
from autotune.space import METHOD, TOKENS, Knob, Space


def study_of(space, rows):
    """Each row is settings, speed, host and acceptance."""
    trials = []
    for number, (settings, rate, host, shares) in enumerate(rows):
        counts = {"completion_tokens": 100, "steps": 100 / (1 + sum(shares))}
        speed = Speed(
            "w", 1, 0, tuple(Sample(str(n), rate, conversation=n, **counts) for n in (0, 1)), acceptance=shares
        )
        trials.append(Trial(number, settings, "search", host, outcome="measured", speeds=(speed,)))
    return Study("s", space, rows[0][0], trials=tuple(trials))


def predicted_gain(study):
    assessment = Assessment(study)
    encode = assessment.evidence.encoding.encode
    return lambda settings, other: assessment.timing.predict(encode([settings]), encode([other])[0]).mean[0]


def test_effects_and_an_interaction_are_recovered_across_hosts_that_differ():
    rng = random.Random(0)
    space = Space(tuple(Knob(name, (0, 1)) for name in "abcd"))
    rows = []
    for settings in list(space.all_settings()) * 2:
        host = "fast" if rng.random() < 0.2 + 0.6 * settings["d"] else "slow"
        log = 0.2 * settings["a"] - 0.15 * settings["b"] * settings["c"] + 0.5 * (host == "fast")
        rows.append((settings, 30 * math.exp(log + rng.gauss(0, 0.01)), host, ()))
    gain = predicted_gain(study_of(space, rows))

    def at(*names):
        return {name: int(name in names) for name in "abcd"}

    assert gain(at("a"), at()) == pytest.approx(0.2, abs=0.02)
    assert gain(at("d"), at()) == pytest.approx(0, abs=0.02)
    assert gain(at("b", "c"), at("b")) - gain(at("c"), at()) == pytest.approx(-0.15, abs=0.03)


@pytest.mark.parametrize(("decay", "per_token"), [(0.6, 0.25), (0.9, 0.05)])
def test_acceptance_read_in_one_boot_predicts_the_other_token_counts(decay, per_token):
    space = Space((Knob(METHOD, ("none", "draft")), Knob(TOKENS, tuple(range(1, 9)), (METHOD, "draft"))))
    shares = [0.8 * decay**position for position in range(8)]

    def speedup(count):
        return (1 + sum(shares[:count])) / (1.1 + per_token * count)

    plain, drafted = {METHOD: "none"}, [{METHOD: "draft", TOKENS: count} for count in range(1, 9)]
    gain = predicted_gain(study_of(space, [(plain, 30, "h", ()), (drafted[5], 30 * speedup(6), "h", shares[:6])]))

    predicted = max(drafted, key=lambda settings: gain(settings, plain))
    assert speedup(predicted[TOKENS]) > 0.97 * max(map(speedup, range(1, 9)))
