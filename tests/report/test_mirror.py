"""The mirror against real MLflow."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient

from autotune.errors import AutotuneError
from autotune.mlflow import Mirror, sync, tracking_uri_for
from autotune.mlflow.writer import Writer
from autotune.report.review import Review
from tests.report import studies

FOLLOW_FOR_EVER = """
import sys, time
from pathlib import Path
from autotune.mlflow import Mirror
from tests.report import studies
home = Path(sys.argv[1])
with Mirror(home, studies.night, home / "study", lambda study: None, print):
    time.sleep(3600)
"""


def recipes(_study):
    return studies.ORIGINAL, studies.TUNED


def until(condition):
    while not (found := condition()):
        time.sleep(0.05)
    return found


def client_of(home):
    return MlflowClient(f"sqlite:///{home / 'mlflow.db'}")


def runs_in(home, filter_string=""):
    client = client_of(home)
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()], filter_string)


def keys(runs):
    return sorted(run.data.tags["autotune.trial"] for run in runs)


def one_each(study):
    return sorted(["study", *(str(trial.number) for trial in study.trials if trial.outcome)])


def artifacts(home, run):
    return {file.path for file in client_of(home).list_artifacts(run.info.run_id)}


@pytest.fixture
def ready(home, blank_mlflow):
    """A home whose database is already built."""
    home.mkdir()
    shutil.copy(blank_mlflow, home / "mlflow.db")
    return home


def writer_in(home, folder="study"):
    return Writer(tracking_uri_for(studies.study_of(), home), home, home / folder)


def test_mlflow_follows_a_study_and_holds_all_of_it_at_the_end(ready, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    (ready / "study/logs").mkdir(parents=True)
    (ready / "study/logs/trial-003.log").write_text("ValueError: no fp8")
    stages, said = [studies.running()], []

    with Mirror(ready, lambda: stages[-1], ready / "study", recipes, said.append):
        (parent,) = until(lambda: runs_in(ready, "tags.state = 'running'"))
        until(lambda: artifacts(ready, parent) >= {"report.html", "tuned.yaml", "pareto-front.png", "front.json"})
        assert keys(runs_in(ready)) == one_each(stages[-1])
        assert "Unconfirmed" in parent.data.tags["mlflow.note.content"]
        stages.append(studies.night())

    runs = {run.data.tags["autotune.trial"]: run for run in runs_in(ready)}
    parent, winner, crash = runs["study"], runs["4"], runs["3"]
    assert keys(runs_in(ready)) == one_each(studies.night())
    assert parent.info.status == "FINISHED"
    assert parent.data.tags["mlflow.note.content"].startswith("**Use trial 4")
    assert winner.info.run_name == "4: kv_cache_dtype=fp8_e4m3, mtp x2"
    assert winner.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert winner.data.params["--attention-backend"] == "flashinfer"
    assert winner.data.metrics["speed"] == pytest.approx(studies.night().trials[4].speed, abs=1e-3)
    assert (crash.info.status, crash.data.tags["outcome"]) == ("FAILED", "crashed")
    assert "speed" not in crash.data.metrics
    assert artifacts(ready, crash) == {"trial-003.log"}
    front = sorted(map(str, Review(studies.night()).findings.front))
    table = json.loads(next(ready.glob("mlflow-artifacts/*/*/artifacts/front.json")).read_text())
    assert keys(runs_in(ready, "tags.front = 'true'")) == front == sorted(str(row[0]) for row in table["data"])
    assert next(ready.glob("mlflow-artifacts/*/*/artifacts/tuned.yaml")).read_text() == studies.TUNED
    assert said == []
    assert list(Path.cwd().iterdir()) == []


def count_runs(home):
    with closing(sqlite3.connect(f"file:{home / 'mlflow.db'}?mode=ro", uri=True)) as database:
        return database.execute("select count(*) from runs").fetchone()[0]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state and not state.startswith("Z")


def kill_a_follower(home, when):
    with subprocess.Popen([sys.executable, "-c", FOLLOW_FOR_EVER, home], cwd=Path(__file__).parents[2]) as process:
        try:
            until(when)
            workers = subprocess.check_output(["pgrep", "-P", str(process.pid)], text=True).split()
        finally:
            os.kill(process.pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, workers)))


def test_kill_9_while_building_the_database_or_writing_leaves_no_worker_and_no_double(home):
    draft = home / "mlflow.db.new"
    kill_a_follower(home, lambda: draft.exists() and draft.stat().st_size > 100_000)
    kill_a_follower(home, lambda: (home / "mlflow.db").exists() and count_runs(home) > 3)

    writer_in(home).write_runs(Review(studies.night()))

    assert keys(runs_in(home)) == one_each(studies.night())
    assert not [run for run in runs_in(home) if run.info.status == "RUNNING"]


def test_writers_that_take_turns_share_the_runs_and_each_adds_its_own_logs(ready):
    one, other = writer_in(ready), writer_in(ready, "other")
    (ready / "other/logs").mkdir(parents=True)
    (ready / "other/logs/trial-001.log").write_text("only on the other machine")
    study = studies.hostile()

    for writer, count in ((one, 2), (other, 6), (one, 9), (other, 20), (one, 20)):
        writer.write_runs(Review(replace(study, trials=study.trials[:count])))

    assert keys(runs_in(ready)) == one_each(study)
    assert keys(runs_in(ready, "tags.verdict = 'better'")) == ["4", "study"]
    assert runs_in(ready, "tags.verdict = 'unconfirmed'") == []
    assert artifacts(ready, *runs_in(ready, "tags.`autotune.trial` = '1'")) == {"trial-001.log"}


def test_two_processes_that_sync_at_once_make_no_double(ready):
    with ThreadPoolExecutor() as pool:
        for job in [pool.submit(sync, ready, studies.unbootable, ready / "study", recipes) for _ in range(2)]:
            job.result()

    assert keys(runs_in(ready)) == ["0", "study"]


def test_what_was_deleted_in_mlflow_comes_back(ready):
    writer, review = writer_in(ready), Review(studies.running())
    writer.write_runs(review)
    client_of(ready).delete_experiment(runs_in(ready)[0].info.experiment_id)
    writer.write_runs(review)
    assert keys(runs_in(ready)) == one_each(review.study)

    client_of(ready).delete_run(runs_in(ready, "tags.`autotune.trial` = 'study'")[0].info.run_id)
    writer.write_runs(review)

    (parent,) = runs_in(ready, "tags.`autotune.trial` = 'study'")
    assert len(runs_in(ready, f"tags.mlflow.parentRunId = '{parent.info.run_id}'")) == 5


def test_a_note_that_the_owner_wrote_on_a_trial_is_kept(ready):
    writer_in(ready).write_runs(Review(studies.running()))
    (run,) = runs_in(ready, "tags.`autotune.trial` = '1'")
    client_of(ready).set_tag(run.info.run_id, "mlflow.note.content", "try this again")

    writer_in(ready).write_runs(Review(studies.running()))

    assert client_of(ready).get_run(run.info.run_id).data.tags["mlflow.note.content"] == "try this again"


def test_a_new_study_under_an_old_name_gets_runs_of_its_own(ready):
    for uid in ("1" * 16, "2" * 16):
        writer_in(ready).write_runs(Review(replace(studies.unbootable(), uid=uid)))

    assert len({run.info.experiment_id for run in runs_in(ready)}) == 2
    assert len(runs_in(ready)) == 4


@pytest.mark.parametrize(("listening", "cause"), [(False, "Connection refused"), (True, "it did not answer")])
def test_a_server_that_is_down_or_silent_gets_a_warning_without_its_password(home, listening, cause):
    said = []
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        uri = f"http://owner:hunter2hunter2@127.0.0.1:{server.getsockname()[1]}"
        with Mirror(home, studies.night, home / "study", recipes, said.append, tracking_uri=uri):
            pass

    assert cause in said[-1]
    assert "autotune ui" in said[-1]
    assert "hunter2" not in "".join(said)


def test_a_nudge_does_not_wait_and_a_failing_store_does_not_fail_the_study(home):
    released, said = threading.Event(), []

    def load():
        released.wait()
        raise OSError("the store is gone")

    with Mirror(home, load, home / "study", recipes, said.append) as mirror:
        mirror.nudge()
        released.set()

    assert "the store is gone" in said[-1]


def test_a_rebuild_that_fails_says_where_and_why(home):
    home.mkdir()
    (home / "mlflow.db").write_text("not a database, though long enough to be taken for one" * 20)

    with pytest.raises(AutotuneError, match=r"mlflow\.db.*not a database"):
        sync(home, studies.night, home / "study", recipes)


def test_the_uri_is_the_override_then_the_studys_then_the_environments(home, tmp_path, monkeypatch):
    plain, masked = studies.study_of(), studies.study_of(tracking_uri="https://me:***@tracker")
    monkeypatch.chdir(tmp_path)

    assert tracking_uri_for(plain, home) == f"sqlite:///{home}/mlflow.db"
    assert tracking_uri_for(masked, home, "sqlite:///mine.db") == f"sqlite:///{tmp_path}/mine.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://other")
    assert [tracking_uri_for(study, home) for study in (plain, masked)] == ["http://other", masked.tracking_uri]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:secret@tracker")
    assert tracking_uri_for(masked, home) == "https://me:secret@tracker"
