"""Real sshd and real PostgreSQL. Each ssh alias stands in for one Spark."""

from collections import Counter

import pytest

from autotune.space import key_of
from tests.support.owner import AS_PROCESS, BRIEF, finish, wait_until
from tests.support.postgres import PASSWORD, running_postgres
from tests.support.sshd import running_sshd

START = ("study", "start", "recipe.yaml", *BRIEF, *AS_PROCESS)


@pytest.fixture
def sshd(owner):
    with running_sshd(owner.folder / "sshd", PATH=owner.env["PATH"], AUTOTUNE_LOCK_DIR=owner.locks) as server:
        owner.env["PATH"] = server.path
        owner.script(decode_tps=300)
        yield server


def assert_nothing_doubled(study):
    searched = Counter(key_of(t.settings) for t in study.trials if t.purpose == "search" and t.outcome != "interrupted")
    assert set(searched.values()) == {1}


def test_hosts_run_side_by_side_each_with_its_own_baseline(owner, sshd):
    owner.run(*START, "--host", "spark-a", "--host", "spark-b", "--trials", 6)
    study = owner.study()
    assert (study.state, study.boots) == ("finished", 6)
    for host in ("spark-a", "spark-b"):
        assert next(trial for trial in study.trials if trial.host == host).settings == study.baseline
    assert study.elapsed_s < sum(trial.ended_at - trial.started_at for trial in study.trials)
    assert_nothing_doubled(study)


def test_a_dropped_link_is_not_held_against_the_settings(owner, sshd):
    running = owner.spawn(*START, "--host", "spark-a", "--trials", 3)
    owner.wait_for_trial(1)
    sshd.drop_links()
    finish(running)
    outcomes = [trial.outcome for trial in owner.study().trials]
    assert [outcome for outcome in outcomes if outcome != "interrupted"] == ["measured"] * 3
    wait_until(lambda: not owner.processes(), 15)


def test_a_worker_joins_through_postgres_and_outlasts_one_that_is_killed(owner, sshd):
    with running_postgres() as url:
        where = {"name": "shared", "storage": url}
        first = owner.spawn(*START, "--name", "shared", "--storage", url, "--host", "spark-a", "--trials", 4)
        wait_until(owner.boots)
        owner.script(hang_at_boot=True)  # so that the first worker is within its next trial, however late the second is
        wait_until(lambda: owner.boots()[1:])
        owner.script(decode_tps=300)
        elsewhere = {"AUTOTUNE_HOME": str(owner.folder / "another-machine")}
        second = owner.spawn("study", "resume", "shared", "--storage", url, "--host", "spark-b", env=elsewhere)
        wait_until(lambda: {t.host for t in owner.study(**where).trials if not t.outcome} == {"spark-a", "spark-b"})
        first.kill()
        output = finish(second)

        study = owner.study(**where)
        assert (study.state, study.boots) == ("finished", 4)
        assert_nothing_doubled(study)
        # The study's folder remembers the database, but not its password.
        assert "PGPASSWORD" in owner.run("study", "status", exits=2).stderr
        owner.run("study", "stop", env={"PGPASSWORD": PASSWORD})
        wait_until(lambda: not owner.processes(), 15)
    assert PASSWORD not in output.stdout + output.stderr
    assert [path for path in owner.home.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()] == []
