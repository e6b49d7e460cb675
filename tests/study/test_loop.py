"""The loop's handling of faults, on a testbed whose clock is virtual."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from autotune.errors import AutotuneError, HostUnavailable, ServerDied
from autotune.records import Boot, Failure, Goal, HostReadings, Sample, Speed, Study, Suite
from autotune.space import Knob, Space
from autotune.store import Store
from autotune.study.loop import BACK_OFF_S, run_trials

STUDY = Study(
    "loop", Space((Knob("--size", tuple("abcdefgh")),)), {"--size": "a"}, Goal(trials=3, objectives=("speed",))
)


class Bench:
    """Testbed, server, probes and clock at once. `faults` says what goes wrong at each boot, counted from 0."""

    def __init__(self, faults, host="spark"):
        self.host, self.faults, self.probes = host, faults, self
        self.now, self.boot_id, self.booted, self.pauses = 0.0, "first", [], []

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.pauses.append(seconds)
        self.now += seconds

    def recover(self):
        return self.boot_id

    def describe(self, trial):
        return replace(trial, host_boot_id=self.boot_id)

    @contextmanager
    def serve(self, study, trial):
        fault = self.faults.get(len(self.booted))
        self.booted.append(trial.settings)
        self.now += 100
        if fault == "crash":
            raise ServerDied(Failure("no such kernel"))
        if fault:
            self.boot_id = "second" if fault == "freeze" else self.boot_id
            raise HostUnavailable("the link was lost")
        yield self

    def boot(self):
        return Boot(100)

    def readings(self):
        return HostReadings()

    def speed(self, *, within_s):
        return (Speed("chat", 1, 0, (Sample("one", 50.0), Sample("two", 51.0))),)

    def sweep(self, *, within_s):
        return ()

    def checks(self):
        return ()

    def choose_suite(self, checks):
        return Suite("none", ())

    def soak(self, *, within_s):
        pass


def run(bench, stored=None):
    stored = stored or Store.in_memory().create(STUDY)
    run_trials(stored, bench, bench)
    return stored.load()


def test_the_machines_faults_are_retried_with_back_off_and_count_against_nothing():
    bench = Bench({1: "link", 2: "link"})
    study = run(bench)
    assert [t.outcome for t in study.trials] == ["measured", "interrupted", "interrupted", "measured", "measured"]
    assert bench.booted[1] == bench.booted[2] == bench.booted[3]
    assert (bench.pauses, study.state) == (list(BACK_OFF_S[:2]), "finished")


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
    study = run(Bench({}), Store.in_memory().create(replace(STUDY, goal=Goal(budget_s=450, objectives=("speed",)))))
    assert 200 <= study.elapsed_s <= 450
