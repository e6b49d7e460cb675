import time
from dataclasses import replace
from datetime import datetime

import pytest
import typer

from autotune.cli import app
from autotune.errors import InputError
from autotune.records import Goal, Target, Trial
from autotune.space import Space, changes
from autotune.store import Store
from autotune.study.earlier_study import earlier_study, succeeding
from autotune.study.limits import extended, for_a_try
from autotune.study.loop import run_trials
from autotune.study.options import OPTIONS, Options, read_options
from tests.report import studies
from tests.study.bench import STUDY, Bench


def test_every_option_is_a_flag_of_plan_and_start():
    commands = typer.main.get_command(app).commands["study"].commands
    flags = {f"--{option.flag.replace('_', '-')}" for option in OPTIONS.values()}
    for name in ("plan", "start"):
        assert {parameter.opts[0] for parameter in commands[name].params} >= flags


@pytest.mark.parametrize("written", ["4,1,16", ["4, 1", "16"], [4, 1, 16, 4]])
def test_concurrency_keeps_its_order_and_fills_the_workloads_that_name_none(written):
    options = read_options({"workloads": ["chat", {"name": "code", "concurrency": 2}], "concurrency": written})
    assert [workload.concurrency for workload in options.probe_options().workloads] == [(4, 1, 16), (2,)]


@pytest.mark.parametrize(
    ("written", "target"),
    [
        ("ttft_p90<2s", Target("ttft", 2000, 90)),
        ("TTFT p99 <= 500 ms", Target("ttft", 500, 99)),
        ("latency_p50<1m30s", Target("latency", 90_000, 50)),
        ("decode>20", Target("decode", 20)),
        ("decode >= 7.5 tok/s", Target("decode", 7.5)),
    ],
)
def test_a_target_makes_capacity_lead(written, target):
    goal = read_options({"target": [written]}).goal()
    assert (goal.targets, goal.objectives) == ((target,), ("capacity", "quality"))


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"target": "decode"}, "A shell needs the quotes"),
        ({"target": "ttft_p90<2000"}, "with a unit"),
        ({"target": "ttft_p95<2s"}, "p50, p90 or p99"),
        ({"target": "decode<20"}, "decode>20"),
        ({"objective": "capacity"}, "--target"),
        ({"concurrency": "0"}, "from 1 to 1024"),
        ({"temperature": "nan"}, "from 0 to 2"),
        ({"trials": "9" * 400}, "from 1 to 1000000"),
        ({"budget": "9" * 400}, "under 100 years"),
        ({"until": "8h"}, "A length of time is a budget"),
        ({"until": "25:00"}, "such as 07:00"),
        ({"until": "2999-01-01"}, "date and time"),
        ({"until": "2001-01-01T07:00"}, "has passed"),
        ({"pause": "--all"}, "docker ps"),
    ],
)
def test_a_wrong_value_gets_the_fix(given, named):
    with pytest.raises(InputError, match=named):
        read_options(given).goal()


@pytest.fixture
def evening_before_the_clocks_go_forward(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    now = datetime(2031, 3, 29, 22).timestamp()
    monkeypatch.setattr(time, "time", lambda: now)
    yield now
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("written", "hours"),
    [("07:00", 8), ("7 am", 8), ("23:30", 1.5), ("22:00", 23), ("2031-03-30 07:00", 8), ("2031-03-30T07:00Z", 10)],
)
def test_until_is_the_next_such_local_time_and_a_limit(evening_before_the_clocks_go_forward, written, hours):
    goal = read_options({"until": written}).goal()
    assert (goal.until - evening_before_the_clocks_go_forward, goal.budget_s) == (hours * 3600, None)


def test_new_totals_drop_an_until_that_has_passed_and_keep_one_that_is_to_come():
    for until, kept in ((time.time() - 60, False), (time.time() + 3600, True)):
        study = replace(STUDY, goal=Goal(budget_s=900, until=until), state="finished")
        assert extended(study, Options(trials=9)) == Goal(trials=9, until=until if kept else None)


def test_a_try_after_until_leaves_the_study_with_its_limit_spent():
    trials = (Trial(0, STUDY.baseline, "baseline", ended_at=500, outcome="measured"),)
    study = replace(STUDY, goal=Goal(until=time.time() - 60), trials=trials)
    assert for_a_try(study, Options()) == Goal(budget_s=500)


@pytest.mark.parametrize(
    ("given", "lead", "objectives"),
    [
        ({}, "latency", ("latency", "quality")),
        ({"quality": "none"}, "latency", ("latency",)),
        ({"objective": "quality"}, "latency", ("latency", "quality")),
        ({"objective": "quality,ttft,speed"}, "ttft", ("quality", "ttft", "speed")),
        ({"objective": "speed", "target": "decode>20"}, "speed", ("speed",)),
    ],
)
def test_the_first_objective_other_than_quality_leads(given, lead, objectives):
    goal = read_options(given).goal()
    assert (goal.lead, goal.objectives) == (lead, objectives)


def test_from_tries_a_winner_again_that_was_the_owners_idea_and_lies_outside_the_space():
    earlier = studies.finished()
    winner = succeeding(earlier, earlier).lessons.favourites[0]
    narrow = replace(earlier, space=Space(earlier.space.knobs[:1]), baseline={"dtype": "auto"}, trials=())

    assert succeeding(narrow, earlier).tries == ()
    (again,) = succeeding(narrow, replace(earlier, tries=(winner,))).tries
    assert again == {"dtype": "auto", **changes(earlier.baseline, winner)}


def test_from_takes_the_lessons_of_a_study_that_has_some(tmp_path):
    stored, bench = Store.open().create(STUDY), Bench({1: "crash"})
    options = read_options({"from": "loop", "storage": str(tmp_path / "another.db")})
    with pytest.raises(InputError, match="learned nothing"):
        earlier_study(options)
    with pytest.raises(InputError, match=r"from: .*Did you mean 'loop'"):
        earlier_study(read_options({"from": "lopo"}))
    run_trials(stored, bench, bench)

    lessons = succeeding(STUDY, earlier_study(options)).lessons

    assert (lessons.study, lessons.failed) == ("loop", (bench.booted[1],))
