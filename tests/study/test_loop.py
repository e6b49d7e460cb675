"""The loop's handling of faults, on a testbed whose clock is virtual."""

from dataclasses import replace

import pytest

from autotune.errors import AutotuneError
from autotune.records import Speed, Trial
from autotune.store import Store
from autotune.study.loop import BACK_OFF_S, Watcher, run_trials
from tests.study.bench import STUDY, Bench


def run(bench, stored=None, **options):
    stored = stored or Store.in_memory().create(STUDY)
    run_trials(stored, bench, bench, Watcher(paused_s=lambda: bench.paused_s), **options)
    return stored.load()


def test_the_machines_faults_are_retried_with_back_off_and_count_against_nothing():
    bench = Bench({1: "link", 2: "link"})
    study = run(bench)
    assert [t.outcome for t in study.trials] == ["measured", "interrupted", "interrupted", "measured", "measured"]
    assert bench.booted[1] == bench.booted[2] == bench.booted[3]
    assert (bench.pauses, study.state) == (list(BACK_OFF_S[:2]), "finished")


def test_a_boot_that_leaves_no_time_for_a_speed_is_not_held_against_its_settings():
    class Slow(Bench):
        def converse(self, cell, numbers, *, within_s):
            if within_s < 10:
                self.sleep(within_s)
                return Speed(cell.workload.name, cell.concurrency, cell.depth, (), cut=True)
            return super().converse(cell, numbers, within_s=within_s)

    bench = Slow({1: lambda: bench.sleep(795)})
    study = run(bench, Store.in_memory().create(replace(STUDY, goal=replace(STUDY.goal, trials=None, budget_s=1000))))
    assert [(t.outcome, t.cause) for t in study.trials[1:]] == [("interrupted", "the study's time ran out")]
    assert study.state == "finished"


def test_a_machine_that_stays_away_ends_the_run_and_keeps_the_study():
    stored = Store.in_memory().create(STUDY)
    with pytest.raises(AutotuneError, match=r"Gave up on spark.*the link was lost.*resume"):
        run(Bench(dict.fromkeys(range(1, 99), "link")), stored)
    assert (stored.load().state, stored.load().boots) == ("interrupted", 1)
    assert run(Bench({}), stored).boots == 3


def test_the_trial_in_flight_when_the_host_restarted_is_not_booted_again():
    bench = Bench({1: "freeze"})
    study = run(bench)
    assert (study.trials[1].outcome, study.trials[1].cause) == ("crashed", "the host went down during this trial")
    assert bench.booted.count(bench.booted[1]) == 1


def test_a_baseline_that_froze_the_host_is_booted_again_only_when_asked_once_more():
    stored, bench = Store.in_memory().create(STUDY), Bench({0: "freeze"})
    with pytest.raises(AutotuneError, match="the host went down"):
        run(bench, stored)
    assert len(bench.booted) == 1
    assert [(t.number, t.outcome) for t in run(bench, stored).trials] == [(n, "measured") for n in range(3)]


def test_a_baseline_that_fails_only_on_a_further_host_is_that_hosts_fault():
    stored = Store.in_memory().create(replace(STUDY, goal=replace(STUDY.goal, trials=1)))
    run(Bench({}), stored)
    stored.change(lambda study: replace(study, goal=replace(study.goal, trials=8)))
    with pytest.raises(AutotuneError, match="failed on other"):
        run(Bench({0: "crash"}, host="other"), stored)
    assert [trial.outcome for trial in stored.load().trials] == ["measured", "interrupted"]


def test_the_budget_bounds_the_running_time():
    study = run(
        Bench({}), Store.in_memory().create(replace(STUDY, goal=replace(STUDY.goal, trials=None, budget_s=450)))
    )
    assert 200 <= study.elapsed_s <= 450


def test_a_pause_is_no_part_of_the_budget():
    timed = replace(STUDY, goal=replace(STUDY.goal, trials=None, budget_s=650))
    awake, paused = (run(Bench(faults), Store.in_memory().create(timed)) for faults in ({}, {1: "pause"}))
    assert len(awake.trials) > 3
    assert [trial.spent_s for trial in paused.trials] == [trial.spent_s for trial in awake.trials]
    assert (paused.elapsed_s, paused.trials[1].paused_s) == (awake.elapsed_s, 3600)


def test_a_timeout_across_a_pause_is_not_held_against_the_settings():
    bench = Bench({1: "pause and crash"})
    study = run(bench)
    assert [trial.outcome for trial in study.trials] == ["measured", "interrupted", "measured", "measured"]
    assert study.trials[1].cause == "autotune stood still for 3600 s"
    assert bench.booted[1] == bench.booted[2]


def test_a_trial_whose_beginning_was_stored_but_not_answered_is_run_once():
    stored, bench = Store.in_memory().create(replace(STUDY, goal=replace(STUDY.goal, trials=1))), Bench({})
    run(bench, stored)
    stored.change(lambda study: replace(study, goal=STUDY.goal))
    stored.begin(Trial(1, {"--size": "h"}, "search", bench.host))
    study = run(bench, stored)
    assert [trial.outcome for trial in study.trials] == ["measured"] * 3
    assert bench.booted[1] == {"--size": "h"}


def with_a_try(stored):
    stored.change(lambda study: replace(study, tries=({"--size": "outside the space"},)))
    return stored


def test_a_finished_study_boots_a_try_beyond_its_limits_and_is_finished_again():
    stored, bench = Store.in_memory().create(STUDY), Bench({})
    run(bench, stored)
    study = run(bench, with_a_try(stored), only_tries=True)
    assert (study.state, bench.booted[3:], study.trials[-1].purpose) == ("finished", list(study.tries), "try")


def test_an_interrupted_study_that_is_resumed_for_a_try_does_not_search_on():
    stored = Store.in_memory().create(replace(STUDY, goal=replace(STUDY.goal, trials=20)))
    study = run(Bench({}), with_a_try(stored), only_tries=True)
    assert (study.state, [trial.purpose for trial in study.trials]) == ("interrupted", ["baseline", "try"])


def test_a_try_that_is_added_during_a_trial_goes_next():
    stored = Store.in_memory().create(replace(STUDY, goal=replace(STUDY.goal, trials=4)))
    study = run(Bench({1: lambda: with_a_try(stored)}), stored)
    assert [trial.purpose for trial in study.trials][:3] == ["baseline", "search", "try"]


def test_the_search_ends_by_itself_before_the_host_is_due_back():
    goal = replace(STUDY.goal, trials=None, until=600, handback_s=150)
    study = run(Bench({}), Store.in_memory().create(replace(STUDY, goal=goal)))
    assert study.state == "finished"
    assert 200 <= study.trials[-1].ended_at <= 450
