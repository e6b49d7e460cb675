"""What Optuna's own API, and so its dashboard, makes of a study."""

from dataclasses import replace

import httpx
import optuna
import optuna_dashboard
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from autotune.objectives import figures_of
from autotune.records import Failure, Goal, Item, Sample, Speed, Study, Suite, Trial
from autotune.search.parameters import params_of, suggest
from autotune.space import METHOD, Knob, Space, key_of
from autotune.store import Store
from autotune.study.loop import run_trials
from tests.study import bench
from tests.support.simulator import NO_SUITE, Machine, World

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


WORLD = World(gains=[({METHOD: "draft"}, 1.4), ({"keys": "q8"}, 1.1)], crashes=[{"keys": "q4"}], suite=NO_SUITE)


def searched(store, **goal):
    stored, machine = store.create(WORLD.study(None, **goal)), Machine(WORLD)
    run_trials(stored, machine, machine)
    return stored.load(), optuna.load_study(study_name=stored.name, storage=stored.database.storage)


@pytest.mark.parametrize("sampler", ["default", "tpe", "nsga2", "random", "grid"])
def test_the_stored_study_asks_the_sampler_for_searches_and_enqueues_the_rest(sampler):
    study, theirs = searched(Store.in_memory(), trials=20, sampler=sampler)

    assert {"baseline", "search", "confirmation"} <= {trial.purpose for trial in study.trials}
    sampled = []
    for frozen, trial in zip(theirs.trials, study.trials, strict=True):
        assert (frozen.number, frozen.params) == (trial.number, params_of(study.space, trial.settings))
        if "fixed_params" not in frozen.system_attrs:
            assert trial.purpose == "search" and trial.settings in list(study.space.all_settings())
            sampled.append(key_of(trial.settings))
    assert len(set(sampled)) == len(sampled) >= 3
    has_generations = any("NSGAIISampler:generation" in frozen.system_attrs for frozen in theirs.trials)
    assert has_generations == (sampler == "nsga2")


@pytest.mark.filterwarnings("ignore:Some regimes")
def test_optunas_samplers_and_importances_work_on_a_default_study():
    study, theirs = searched(Store.open(), trials=20)

    importances = optuna.importance.get_param_importances(theirs)
    assert importances.keys() >= study.baseline.keys() and sum(importances.values()) == pytest.approx(1)
    theirs.sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=3)
    assert theirs.best_params[METHOD] == "draft"
    assert "draft" in {suggest(theirs.ask(), study)[METHOD] for _ in range(10)}


@pytest.mark.filterwarnings("ignore:Some regimes")
def test_the_dashboard_shows_every_trial_with_its_parameters_and_values(home):
    study, _ = searched(Store.open(), trials=12)
    app = optuna_dashboard.wsgi(f"sqlite:///{home}/studies.db")

    with httpx.Client(transport=httpx.WSGITransport(app), base_url="http://dashboard") as client:
        shown = client.get("/api/studies/1").json()
        (importances,) = client.get("/api/studies/1/param_importances").json()["param_importances"]

    assert [trial["number"] for trial in shown["trials"]] == list(range(12))
    first = shown["trials"][0]
    assert {p["name"]: p["param_external_value"] for p in first["params"]}[METHOD] == study.baseline[METHOD]
    assert first["values"] == [figures_of(study.trials[0], study.goal)[study.goal.lead]]
    assert METHOD in [entry["name"] for entry in importances]


def test_the_sampler_tells_true_from_one_and_can_leave_a_knob_unset():
    values = (True, 1, None, "1")
    goal = replace(bench.STUDY.goal, trials=4, sampler="grid")
    stored = Store.in_memory().create(Study("one", Space((Knob("--x", values),)), {"--x": True}, goal))
    run_trials(stored, machine := bench.Bench({}), machine)
    assert list(map(key_of, machine.booted)) == [key_of({"--x": value}) for value in values]


def test_a_trial_that_another_program_enqueued_does_not_take_a_number_from_the_records():
    stored, machine = Store.open().create(bench.STUDY), bench.Bench({1: lambda: theirs.enqueue_trial({"--size": "h"})})
    theirs = optuna.load_study(study_name="loop", storage=stored.database.address)

    run_trials(stored, machine, machine)

    records = [trial.user_attrs.get("autotune", {}).get("number") for trial in theirs.trials]
    assert (records, theirs.trials[2].state.name) == ([0, 1, None, 3], "FAIL")
