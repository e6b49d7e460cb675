import math
import random
from dataclasses import replace

import pytest

from autotune.analysis.conclusions import conclude
from autotune.analysis.findings import Avoid, Findings, Verdict
from autotune.analysis.sensitivity import sensitivity
from autotune.records import Item, Sample, Speed, Study, Suite, Trial
from autotune.space import METHOD, TOKENS, Knob, Space, holds
from tests.support import simulator

SPACE = Space(
    (
        Knob("kv", ("auto", "fp8", "fp4")),
        Knob("cache", (False, True)),
        Knob("backend", ("a", "b")),
        Knob(METHOD, ("none", "mtp")),
        Knob(TOKENS, (1, 2, 3, 4), (METHOD, "mtp")),
    )
)
BASELINE = {"kv": "auto", "cache": False, "backend": "a", METHOD: "none"}
SUITE = Suite("tools", tuple(f"item-{n}" for n in range(69)))
ACCEPTANCE = (0.8, 0.6, 0.4, 0.2)
FP8, FP4, CACHE, BACKEND = {"kv": "fp8"}, {"kv": "fp4"}, {"cache": True}, {"backend": "b"}


def mtp(tokens):
    return {METHOD: "mtp", TOKENS: tokens}


def drafting_gain(tokens):
    return (1 + sum(ACCEPTANCE[:tokens])) / (1.1 + 0.2 * tokens)


class World:
    """Known truths: `gains` are ratios of speed and `losses` points of quality, each for a set of values."""

    def __init__(self, gains=(), losses=(), *, noise=0.01, seed=0):
        self.gains, self.losses, self.noise, self.rng = gains, losses, noise, random.Random(seed)
        self.trials = []

    def boot(self, change, *, host="local", level=50.0, items=0, outcome="measured"):
        settings = BASELINE | change
        tokens = settings.get(TOKENS, 0)
        tps = level * math.prod(gain for part, gain in self.gains if holds(settings, part))
        tps *= math.exp(self.rng.gauss(0, self.noise)) * (drafting_gain(tokens) if tokens else 1)
        samples = tuple(Sample(str(n), tps * math.exp(self.rng.gauss(0, 0.01)), conversation=n) for n in range(6))
        chance = 0.9 - sum(loss for part, loss in self.losses if holds(settings, part)) / 100
        self.trials.append(
            Trial(
                len(self.trials),
                settings,
                "search" if self.trials else "baseline",
                host,
                outcome=outcome,
                speeds=() if outcome == "crashed" else (Speed("mixed", 1, 0, samples, acceptance=ACCEPTANCE[:tokens]),),
                items=tuple(Item(name, 100.0 * (self.rng.random() < chance)) for name in (SUITE.items * 9)[:items]),
                suite=SUITE,
            )
        )

    def boot_all(self, *changes, times=1, **how):
        for change in changes * times:
            self.boot(change, **how)
        return self

    def read(self, winner=None, avoid=()):
        verdict = None if winner is None else Verdict("better", 1, BASELINE | winner, "")
        study = Study("s", SPACE, BASELINE, trials=tuple(self.trials))
        return sensitivity(study, Findings((), (), verdict, avoid))


def row(effects, values):
    (effect,) = (effect for effect in effects if effect.values == values)
    return effect


def covers(interval, truth):
    return interval.low <= truth <= interval.high


def test_each_value_has_its_direction_or_is_said_to_have_none():
    world = World([(FP8, 1.2), (BACKEND, 0.85)]).boot_all({}, FP8, BACKEND, CACHE, times=2)

    effects = world.read().effects

    assert [row(effects, values).speed_reading for values in (FP8, BACKEND, CACHE, FP4)] == [
        "raises",
        "lowers",
        "no measurable effect",
        "not tested",
    ]
    assert covers(row(effects, FP8).speed, 1.2)
    assert (row(effects, FP8).instead_of, row(effects, FP8).trials) == ({"kv": "auto"}, 2)
    assert row(effects, FP4).speed is None


def test_a_study_with_nothing_measured_has_tested_nothing():
    for world in (World(), World().boot_all({}, outcome="crashed"), World().boot_all({})):
        found = world.read()

        assert {(e.speed_reading, e.quality_reading) for e in found.effects} == {("not tested", "not tested")}
        assert found.interactions == found.contributions == found.curves == ()


def test_values_that_only_changed_together_are_only_credited_together():
    effects = World([(FP8, 1.3)]).boot_all({}, FP8 | CACHE, BACKEND, times=2).read().effects

    assert row(effects, FP8).speed_reading == row(effects, CACHE).speed_reading == "not tested"
    assert covers(row(effects, FP8 | CACHE).speed, 1.3)
    assert row(effects, FP8 | CACHE).instead_of == {"kv": "auto", "cache": False}


def test_a_method_and_its_own_token_count_are_not_a_joint_change():
    world = World().boot_all({}, items=69).boot_all(mtp(1)).boot_all(mtp(3) | FP8, items=69)

    effects = world.read().effects

    assert row(effects, FP8 | {METHOD: "mtp"}).instead_of == {"kv": "auto", METHOD: "none"}
    assert row(effects, mtp(3)).quality_reading == "not tested"


def test_a_faster_host_is_not_taken_for_an_effect():
    world = World().boot_all({}, {}, BACKEND).boot_all({}, FP8, FP8, host="spark2", level=70.0)
    world.boot_all(CACHE, host="spark3", level=90.0)

    effects = world.read().effects

    assert row(effects, FP8).speed_reading == "no measurable effect"
    assert row(effects, CACHE).speed_reading == "not tested"


def test_quality_is_read_from_whatever_part_of_the_suite_ran():
    world = World(losses=[(FP4, 60)]).boot_all({}, FP8, items=138).boot_all(FP4, items=25).boot_all(CACHE)

    effects = world.read().effects

    assert [row(effects, values).quality_reading for values in (FP4, FP8, CACHE)] == [
        "lowers",
        "no measurable effect",
        "not tested",
    ]


def test_a_damaged_trial_does_not_bend_what_sound_trials_show():
    world = World([(FP8 | CACHE, 3.0), (FP4, 0.5)]).boot_all({}, FP8, CACHE, times=2)
    world.boot_all(FP8 | CACHE, FP4, outcome="damaged")

    effects = world.read().effects

    assert row(effects, FP8).speed_reading == "no measurable effect"
    assert row(effects, FP4).speed_reading == "lowers"


def test_only_a_real_interaction_is_named():
    world = World([(FP8, 1.1), (CACHE, 1.05), (FP8 | BACKEND, 0.75)])
    world.boot_all({}, FP8, CACHE, BACKEND, FP8 | CACHE, FP8 | BACKEND, CACHE | BACKEND, times=2)

    (interaction,) = world.read().interactions

    assert (interaction.values, interaction.speed_reading) == (FP8 | BACKEND, "lowers")
    assert covers(interaction.speed, 0.75)


def test_the_winners_changes_are_credited_one_by_one_with_the_method_as_one():
    winner = FP8 | CACHE | mtp(2)
    world = World([(FP8, 1.15)]).boot_all({}, FP8, FP8 | CACHE, CACHE | mtp(2), winner, times=2)

    fp8, cache, method = world.read(winner).contributions

    assert covers(fp8.speed, 1.15)
    assert cache.speed_reading == "no measurable effect"
    assert (method.values, method.instead_of) == (mtp(2), {METHOD: "none"})
    assert covers(method.speed, drafting_gain(2))


def test_a_change_without_which_the_winner_crashes_gets_no_figure():
    world = World([(FP8, 1.2)]).boot_all({}, BACKEND, FP8 | BACKEND, times=2)
    crash = Avoid({"kv": "fp8", "backend": "a"}, "crashed", "no such kernel", ())

    contributions = world.read(FP8 | BACKEND, (crash,)).contributions

    assert row(contributions, BACKEND).speed is None
    assert row(contributions, FP8).speed_reading == "raises"


def test_the_curve_tells_measured_token_counts_from_predicted_ones():
    found = World().boot_all({}, mtp(1), mtp(4), times=2).read()

    (curve,) = found.curves

    assert (curve.method, curve.acceptance) == ("mtp", pytest.approx(ACCEPTANCE))
    assert [(point.tokens, point.measured) for point in curve.points] == [(1, True), (2, False), (3, False), (4, True)]
    assert all(covers(point.speedup, drafting_gain(point.tokens)) for point in curve.points)
    assert row(found.effects, mtp(4)).instead_of == mtp(1)
    assert row(found.effects, mtp(2)).speed_reading == "not tested"


def test_token_counts_that_the_boots_cannot_tell_apart_get_no_effect_from_the_model_of_drafts():
    """The model expects each drafted token to slow a step. Here none does, and the host is too noisy to show that."""
    space = Space((Knob(METHOD, ("none", "lookup")), Knob(TOKENS, (2, 4, 8, 16, 48), (METHOD, "lookup"))))
    truth = simulator.World(space, {METHOD: "none"}, yields=[({METHOD: "lookup"}, 1.3)], counters=True, boot_noise=0.2)
    readings = []
    for seed in range(24):
        study = simulator.run(replace(truth, suite=simulator.NO_SUITE, seed=seed), trials=12, sampler="grid")
        effects = sensitivity(study, conclude(study)).effects
        readings += [effect.speedup_reading for effect in effects if TOKENS in effect.instead_of]

    assert readings.count("no measurable effect") >= 0.85 * len(readings) > 0


def simulated_coverage(seeds, *, noise, spread, boots=12):
    """Shares of intervals that hold the truth, for speed and quality, and of idle values that are called active."""
    speed, quality, alarms = [], [], []
    for seed in seeds:
        rng = random.Random(seed)
        gains = [(part, math.exp(rng.choice([0, rng.gauss(0, spread)]))) for part in (FP8, FP4, CACHE, BACKEND)]
        losses = [(part, rng.choice([0, 0, 2, 5, 20])) for part, _ in gains]
        world = World(gains, losses, noise=noise, seed=seed).boot_all({}, items=138)
        for _ in range(boots - 3):
            world.boot(SPACE.complete({}, rng), items=rng.choice([0, 30, 69, 69]))
        effects = world.boot_all({}, {}).read().effects
        for (part, gain), (_, loss) in zip(gains, losses, strict=True):
            effect = row(effects, part)
            speed += [covers(effect.speed, gain)] if effect.speed else []
            quality += [covers(effect.quality, -loss)] if effect.quality else []
            alarms += [effect.speed_reading != "no measurable effect"] if effect.speed and gain == 1 else []
    return tuple(sum(hits) / len(hits) for hits in (speed, quality, alarms))


@pytest.mark.parametrize(("noise", "spread"), [(0.01, 0.05), (0.03, 0.1), (0.08, 0.4)])
def test_intervals_cover_the_truth_in_simulation(noise, spread):
    speed, quality, false_alarms = simulated_coverage(range(80), noise=noise, spread=spread)

    assert speed >= 0.9
    assert quality >= 0.9
    assert false_alarms <= 0.09  # 5%, and two standard errors of so small a simulation
