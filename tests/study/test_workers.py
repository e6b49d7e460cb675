"""Workers on the real clock, with the real stores: nothing incidental ends or hangs a study."""

import sys
import time
from dataclasses import replace

import pytest

from autotune.clock import Clock, Suspension
from autotune.errors import AutotuneError
from autotune.records import Goal
from autotune.store import Store
from autotune.store.workers import Worker
from autotune.study.deadline import TimeIsUp, hard_stop
from autotune.study.loop import Watcher
from autotune.study.workers import errors_file, run_workers
from tests.study.bench import STUDY, Bench
from tests.support.postgres import postgres_server


def outcomes(stored):
    return [trial.outcome for trial in stored.load().trials]


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize("fault", [divide_by_zero, sys.exit])
def test_a_fault_in_the_display_costs_nothing_and_one_in_a_trial_costs_one_boot(fault):
    stored = Store.in_memory().create(STUDY)
    run_workers(stored, [Bench({1: fault})], Watcher(changed=fault, say=lambda text: fault()))
    assert (stored.load().state, outcomes(stored)) == ("finished", ["measured", "interrupted", "measured", "measured"])
    assert "Traceback" in errors_file(stored).read_text()


def test_settings_on_which_autotune_fails_twice_are_set_aside():
    stored, bench = Store.in_memory().create(STUDY), Bench({1: divide_by_zero, 2: divide_by_zero})
    run_workers(stored, [bench], Watcher())
    assert outcomes(stored) == ["measured", "interrupted", "crashed", "measured"]
    assert "The fault is autotune's" in stored.load().trials[2].failure.advice


def test_a_fault_in_every_trial_ends_the_run_with_a_sentence():
    stored = Store.in_memory().create(replace(STUDY, goal=replace(STUDY.goal, trials=8)))
    with pytest.raises(AutotuneError, match=r"ZeroDivisionError.*errors\.log.*4 times in a row"):
        run_workers(stored, [Bench(dict.fromkeys(range(1, 99), divide_by_zero))], Watcher())
    assert stored.load().state == "interrupted"


def test_a_restart_of_postgres_loses_nothing():
    with postgres_server() as server:
        stored, said = Store.open(server.url).create(STUDY), []

        def start_again_once_it_is_missed(text):
            said.append(text)
            server.start()

        run_workers(stored, [Bench({1: server.stop})], Watcher(say=start_again_once_it_is_missed))

        assert (stored.load().state, outcomes(stored)) == ("finished", ["measured"] * 3)
    assert "Trying again in 2 s" in said[0]


def test_the_hard_stop_ends_a_boot_that_hangs():
    stored, goal = Store.in_memory().create(STUDY), [Goal()]

    def run_out_of_time():
        goal[0] = Goal(until=time.time() + 60, handback_s=60)
        bench._suffer("hang")

    bench = Bench({1: run_out_of_time})
    with pytest.raises(TimeIsUp), hard_stop(lambda: goal[0]):
        run_workers(stored, [bench], Watcher())
    assert [(trial.outcome, trial.cause) for trial in stored.load().trials][1] == ("interrupted", "stopped")


def test_the_hard_stop_ends_a_blocking_call_and_leaves_ctrl_c_alone():
    with pytest.raises(TimeIsUp), hard_stop(lambda: Goal(until=time.time())):
        time.sleep(600)
    with pytest.raises(KeyboardInterrupt), hard_stop(lambda: Goal(until=time.time() + 3600)):
        raise KeyboardInterrupt


def test_a_gap_in_the_clock_is_a_suspension_and_a_step_back_is_nothing():
    readings = iter([1000, 1000.5, 1110.5, 50, 51, 51, 51.5])
    clock = Clock(lambda: next(readings))
    assert [clock.time() for _ in range(4)] == [1000.5, 1110.5, 1110.5, 1111.5]
    assert clock.suspensions() == (Suspension(1110.5, 110),)
    assert clock.awake_time() == 1002


def test_a_trial_in_flight_is_not_charged_for_its_workers_pauses():
    worker = Worker("spark", "token", 1, started_at=0, beat_at=500, pauses=(Suspension(90, 50), Suspension(400, 110)))
    assert worker.awake_until(100) == 390
