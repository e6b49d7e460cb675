"""What Optuna's own API, and so its dashboard, makes of a study."""

from dataclasses import replace

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from autotune.records import Failure, Goal, Item, Sample, Speed, Study, Suite, Trial
from autotune.space import Knob, Space
from autotune.store import Store

KNOBS = (
    Knob("method", ("none", "mtp")),
    Knob("tokens", (1, 2, 3), when=("method", "mtp"), beyond=(5, 11)),
    Knob("--share", (0.6, 0.7, 0.8)),
)
BASELINE = {"method": "none", "--share": 0.6}
STUDY = Study("one", Space(KNOBS), BASELINE, Goal(objectives=("speed", "quality", "ttft"), max_loss=3))
SUITE = Suite("own", ("a", "b"))


def measured(number, settings, purpose, speed, scores=(), **more):
    speeds = (Speed("chat", 1, 0, (Sample("a", speed, ttft_ms=100.0),)),)
    items = tuple(Item(name, score) for name, score in zip(SUITE.items, scores, strict=False))
    return Trial(number, {**BASELINE, **settings}, purpose, outcome="measured", speeds=speeds, items=items, **more)


def add(stored, *trials):
    for trial in trials:
        stored.load()
        stored.begin(replace(trial, outcome=None))
        stored.seal(trial)


@pytest.fixture
def study():
    stored = Store.in_memory().create(STUDY)
    add(
        stored,
        measured(0, {}, "baseline", 10, (100, 80), suite=SUITE),
        measured(1, {"method": "mtp", "tokens": 11, "--share": 0.7}, "search", 40, (50,)),
        measured(2, {"method": "mtp", "tokens": 2}, "confirmation", 20),
        Trial(3, {"method": "mtp", "tokens": 16, "--share": 0.9}, "try", outcome="crashed", failure=Failure("why")),
        Trial(4, {**BASELINE, "method": "dflash"}, "try", outcome="interrupted", failure=Failure("stopped")),
    )
    return optuna.load_study(study_name="one", storage=stored.database.storage)


def test_every_measured_trial_has_named_values_and_only_the_machines_fault_fails(study):
    assert study.metric_names == ["speed (tok/s)", "ttft (ms)"]
    assert [direction.name for direction in study.directions] == ["MAXIMIZE", "MINIMIZE"]
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 3 + ["PRUNED", "FAIL"]
    assert study.trials[2].values == pytest.approx([20, 100])


def test_the_loss_limit_is_a_constraint_and_no_quality_is_invented(study):
    assert [list(trial.constraints.values()) for trial in study.trials[:3]] == [[-3], [47], []]
    assert [trial.user_attrs.get("quality (points)") for trial in study.trials[:3]] == [90, None, None]
    assert 1 not in [trial.number for trial in study.best_trials]


def test_attributes_say_what_each_trial_was(study):
    confirmation, crash = study.trials[2].user_attrs, study.trials[3].user_attrs
    assert (confirmation["purpose"], confirmation["changes"]) == ("confirmation", "method=mtp tokens=2")
    assert confirmation["speed (tok/s)"] == pytest.approx(20)
    assert (crash["outcome"], crash["cause"]) == ("crashed", "why")


def test_numbers_are_ordered_and_reach_beyond_the_space(study):
    assert study.trials[1].distributions == {
        "method": CategoricalDistribution(("none", "mtp")),
        "tokens[mtp]": IntDistribution(1, 11),
        "--share": FloatDistribution(0.6, 0.8),
    }
    assert study.trials[3].params == {"method": "mtp", "tokens[mtp]": 16, "--share": 0.9}
    assert study.trials[4].params == {"--share": 0.6}
