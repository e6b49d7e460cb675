"""Any space that a user can write can be searched."""

import random

import pytest

from autotune.analysis.conclusions import conclude
from autotune.space import DRAFTER, METHOD, TOKENS, Exclusion, Knob, Space, key_of
from tests.support.simulator import EXACT, GRADED, NO_SUITE, World, run

KNOBS = [
    Knob("pinned", ("only",)),
    Knob("--flag", (None, True)),
    Knob("env.MIXED", (0, 1, True, "auto")),
    Knob("--share", (0.5, 0.7, 0.8, None, 0.9)),
    Knob("--long", tuple(range(1, 400))),
]
DRAFTING = [
    [],
    [Knob(TOKENS, (1, 2, 3))],
    [Knob(METHOD, ("mtp",)), Knob(TOKENS, (None, 0, 2), (METHOD, "mtp"))],
    [
        Knob(METHOD, ("none", "ngram", "eagle")),
        Knob(DRAFTER, ("a/b",), (METHOD, "eagle")),
        Knob(TOKENS, (4,), (METHOD, "eagle")),
    ],
]


@pytest.mark.parametrize("seed", range(24))
def test_a_study_of_an_odd_space_boots_allowed_settings_once_and_concludes(seed):
    rng = random.Random(seed)
    space = Space((*rng.sample(KNOBS, rng.randint(1, 3)), *DRAFTING[seed % 4]))
    baseline = space.complete({}, rng)

    def some_value():
        return dict([rng.choice(list(space.complete({}, rng).items()))])

    space = Space(space.knobs, (Exclusion({**some_value(), **some_value()}, "known to fail"),), baseline)
    crashes = [part for part in [some_value()] if not part.items() <= baseline.items()]
    suite = rng.choice([EXACT, GRADED, NO_SUITE])
    world = World(space, baseline, [(some_value(), 1.5)], losses=[(some_value(), 15)], crashes=crashes, suite=suite)

    study = run(world, trials=8, sampler=rng.choice(["default", "default", "default", "tpe", "nsga2", "grid"]))

    allowed = {key_of(settings) for settings in space.all_settings()}
    firsts = [key_of(trial.settings) for trial in study.trials if trial.purpose in ("baseline", "search")]
    assert len(set(firsts)) == len(firsts)
    assert set(firsts) <= allowed
    assert study.boots == 8 or set(firsts) == allowed
    assert key_of(conclude(study).verdict.settings) in allowed
