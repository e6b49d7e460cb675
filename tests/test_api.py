import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import autotune
from autotune.objectives import OBJECTIVES
from autotune.records import Study
from autotune.space import Knob, Space
from autotune.store import Store

ROOT = Path(__file__).parent.parent
FRAMES = (
    "trials",
    "front",
    "cells",
    "effects",
    "interactions",
    "contributions",
    "token_curve",
    "avoid",
    "samples",
    "items",
)


@pytest.fixture
def storage(tmp_path):
    return shutil.copy(ROOT / "tests" / "fixtures" / "demo-1.db", tmp_path)


@pytest.fixture
def study(storage):
    return autotune.open_study(storage=Path(storage))


@pytest.fixture
def unstarted():
    Store.open().create(Study("fresh", Space((Knob("dtype", ("auto", "float16")),)), {"dtype": "auto"}))
    return autotune.open_study()


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, autotune; assert not {'pandas', 'optuna', 'numpy'} & set(sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_name_that_is_not_public_is_an_attribute_error():
    assert not hasattr(autotune, "find_study")
    assert all(getattr(autotune, name) for name in autotune.__all__)


def test_an_unknown_study_is_named_in_the_error(storage):
    with pytest.raises(autotune.InputError, match="no study named 'other'"):
        autotune.open_study("other", storage=storage)


def test_a_study_with_no_trials_has_empty_frames(unstarted):
    assert (unstarted.name, unstarted.verdict) == ("fresh", None)
    assert all(getattr(unstarted, name).empty for name in FRAMES if name != "effects")
    assert unstarted.effects[["settings", "speed_reading"]].to_numpy().tolist() == [["dtype=float16", "not tested"]]
    with pytest.raises(autotune.AutotuneError, match="nothing to export"):
        unstarted.export()


@pytest.mark.parametrize("name", FRAMES)
def test_frames_have_the_columns_that_the_manual_lists(unstarted, name):
    rows = dict(re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE))
    listed = re.findall(r"`(\w+)`( ±)?", rows["effects" if rows[name].startswith("as ") else name])
    columns = [column + suffix for column, bounds in listed for suffix in (("", "_low", "_high") if bounds else ("",))]

    assert [column for column in getattr(unstarted, name).columns if column in columns] == columns
    assert set(getattr(unstarted, name).columns) - {*columns, *OBJECTIVES} <= {"dtype"}  # a new objective adds one


def test_a_crash_has_a_cause_and_no_speed(study):
    crashed = study.trials.query("outcome == 'crashed'")

    assert len(crashed)
    assert crashed["cause"].notna().all()
    assert crashed["speed"].isna().all()
    assert set(crashed.index) & set(study.avoid["trials"].explode())


def test_the_frames_agree_with_each_other(study):
    trials, front = study.trials, study.front
    requests = study.samples.query("trial == 0")
    first = requests.groupby(["workload", "concurrency", "depth"], sort=False)["decode_tps"].agg(["min", "max"]).iloc[0]

    assert first["min"] <= trials["speed"][0] <= first["max"]
    assert trials["quality"][0] == pytest.approx(study.items.query("trial == 0")["score"].mean(), abs=0.5)
    assert len(front)
    pd.testing.assert_series_equal(front["settings"], trials["settings"][front.index], check_dtype=False)


@pytest.mark.filterwarnings("ignore:These settings")
def test_export_writes_the_chosen_trial(study, tmp_path):
    number = study.trials.query("outcome == 'measured' and dtype == 'q8_0'").index[0]

    text = study.export(tmp_path / "tuned.yaml", trial=number)

    assert (tmp_path / "tuned.yaml").read_text() == text
    assert "Q8_0.gguf" in text
    assert "Q8_0.gguf" not in study.export(trial=0)


def test_export_refuses_an_unknown_pick(study):
    with pytest.raises(autotune.InputError, match="'fastest'"):
        study.export(pick="fast")
