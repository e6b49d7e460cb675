"""The mirror against real MLflow."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient

from autotune.errors import AutotuneError
from autotune.mlflow import tracking_uri_for
from autotune.mlflow.sync import Experiment, sync
from autotune.records import Conversation, ProbeOptions, Problem, Workload
from autotune.report.review import Review
from autotune.store import Store
from autotune.study.mirroring import Mirror, open_ui
from tests.report import studies

FOLLOW_FOR_EVER = """
import time
from autotune.store import find_study
from autotune.study.mirroring import Mirror
with Mirror(find_study(), None, print) as mirror:
    mirror.nudge()
    print(mirror._background._process.pid, flush=True)
    time.sleep(3600)
"""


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


def store(study):
    stored = Store.open().create(replace(study, trials=()))
    for trial in study.trials:
        stored.begin(trial)
        stored.seal(trial)
    stored.mark_finished(len(study.trials))
    return stored


def write_runs(home, study, logs=None):
    Experiment(Review(study), tracking_uri_for(study, home), home).write_runs(logs)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state and not state.startswith("Z")


def test_a_sync_ends_with_its_killed_study_and_the_next_writes_all_of_it(home, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    stored, said = store(studies.finished()), []
    stored.log_file(3).parent.mkdir(parents=True)
    stored.log_file(3).write_text("ValueError: no fp8")
    with subprocess.Popen([sys.executable, "-c", FOLLOW_FOR_EVER], stdout=subprocess.PIPE) as follower:
        try:
            syncing = int(follower.stdout.readline())
            assert os.getpriority(os.PRIO_PROCESS, syncing) == 19
            with suppress(PermissionError):  # only so that a busy machine gets on with it
                os.setpriority(os.PRIO_PROCESS, syncing, 0)
            until(lambda: list(home.glob("mlflow.db.new")) or (home / "mlflow.db").exists())
        finally:
            follower.kill()
    until(lambda: not is_running(syncing))

    with Mirror(stored, None, said.append):
        pass

    assert said == []
    runs = {run.data.tags["autotune.trial"]: run for run in runs_in(home)}
    parent, winner, crash = runs["study"], runs["4"], runs["3"]
    assert keys(runs_in(home)) == one_each(studies.finished())
    assert parent.info.status == "FINISHED"
    assert "Use trial 4" in parent.data.tags["mlflow.note.content"]
    assert artifacts(home, parent) >= {"report.html", "front.json", "sensitivity.json", "trials.csv"}
    assert [key for key, run in runs.items() if run.info.run_name.startswith("\u2605")] == ["4"]
    assert winner.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert winner.data.params["--attention-backend"] == "flashinfer"
    metrics, measured = winner.data.metrics, studies.finished().trials[4]
    assert metrics["speed"] == metrics["decode_tps"] == pytest.approx(measured.speed, abs=1e-3)
    assert metrics["latency_ms"] == pytest.approx(measured.speeds[0].latency_ms, abs=0.1)
    assert (crash.info.status, crash.data.tags["outcome"]) == ("FAILED", "crashed")
    assert "speed" not in crash.data.metrics
    assert artifacts(home, crash) == {"trial-003.log"}
    front = sorted(map(str, Review(stored.load()).findings.front))
    table = json.loads(next(home.glob("mlflow-artifacts/*/*/artifacts/front.json")).read_text())
    assert keys(runs_in(home, "tags.front = 'true'")) == front == sorted(str(row[0]) for row in table["data"])
    assert list(Path.cwd().iterdir()) == []


def test_machines_that_take_turns_share_the_runs_and_each_adds_its_own_logs(ready):
    (ready / "logs").mkdir()
    (ready / "logs/trial-001.log").write_text("only on the other machine")
    study = studies.hostile()

    for logs, count in ((None, 2), (ready / "logs", 6), (None, 20), (None, 20)):
        write_runs(ready, replace(study, trials=study.trials[:count]), logs)

    assert keys(runs_in(ready)) == one_each(study)
    assert keys(runs_in(ready, "tags.verdict = 'better'")) == ["4", "study"]
    assert runs_in(ready, "tags.verdict = 'unconfirmed'") == []
    assert keys(run for run in runs_in(ready) if run.info.run_name.startswith("\u2605")) == ["4"]
    assert artifacts(ready, *runs_in(ready, "tags.`autotune.trial` = '1'")) == {"trial-001.log"}


def test_what_was_deleted_in_mlflow_comes_back_and_the_owners_note_stays(ready):
    study, client = studies.running(), client_of(ready)
    write_runs(ready, study)
    (run,) = runs_in(ready, "tags.`autotune.trial` = '1'")
    client.set_tag(run.info.run_id, "mlflow.note.content", "try this again")
    client.delete_experiment(run.info.experiment_id)
    write_runs(ready, study)
    assert keys(runs_in(ready)) == one_each(study)

    client.delete_run(runs_in(ready, "tags.`autotune.trial` = 'study'")[0].info.run_id)
    write_runs(ready, study)

    (parent,) = runs_in(ready, "tags.`autotune.trial` = 'study'")
    assert len(runs_in(ready, f"tags.mlflow.parentRunId = '{parent.info.run_id}'")) == 5
    assert client.get_run(run.info.run_id).data.tags["mlflow.note.content"] == "try this again"


def test_a_new_study_under_an_old_name_gets_runs_of_its_own(ready):
    for uid in ("1" * 16, "2" * 16):
        write_runs(ready, replace(studies.unbootable(), uid=uid))

    assert len({run.info.experiment_id for run in runs_in(ready)}) == 2
    assert len(runs_in(ready)) == 4


def test_the_owners_prompts_and_replies_stay_out_even_where_a_server_quoted_them(ready):
    private, study = "our plan for the merger, in full", studies.running()
    (ready / "logs").mkdir()
    (ready / "logs/trial-003.log").write_text(f"Received request: {private}")
    trials = tuple(
        replace(
            trial,
            failure=trial.failure and replace(trial.failure, phase="probe", lines=(private,)),
            speeds=tuple(
                replace(speed, errors=(Problem("refused", f"HTTP 400: {private}"),)) for speed in trial.speeds
            ),
        )
        for trial in study.trials
    )
    workload = Workload("mixed", prompts=(Conversation(({"role": "user", "content": private},)),))
    study = replace(study, trials=trials, probes=ProbeOptions((workload,)))

    sync(study, (studies.ORIGINAL, studies.TUNED), uri=tracking_uri_for(study, ready), home=ready, folder=ready)

    held = [ready / "mlflow.db", *ready.glob("mlflow-artifacts/*/*/artifacts/*")]
    assert {"report.html", "tuned.yaml"} <= {path.name for path in held}
    assert [path.name for path in held if private.encode() in path.read_bytes()] == []


def test_a_silent_server_holds_up_no_nudge_and_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    stored, said = store(studies.unbootable()), []
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"http://owner:hunter2hunter2@127.0.0.1:{server.getsockname()[1]}"
        with Mirror(stored, uri, said.append) as mirror:
            mirror.nudge()
            assert said == []

    assert "it did not answer" in said[-1]
    assert "autotune ui" in said[-1]
    assert "hunter2" not in "".join(said)


def test_the_ui_says_why_it_cannot_write_and_when_it_has_timed_out(home, monkeypatch):
    stored = store(studies.unbootable())
    (home / "mlflow.db").write_text("not a database, though long enough to be taken for one" * 20)

    with pytest.raises(AutotuneError, match=r"mlflow\.db.*not a database"):
        open_ui(stored, None, None, print)
    monkeypatch.setattr("autotune.study.mirroring._SYNC_S", 0)
    with pytest.raises(AutotuneError, match="timed out"):
        open_ui(stored, None, None, print)


def test_the_uri_is_the_override_then_the_studys_then_the_environments(home, tmp_path, monkeypatch):
    plain, masked = studies.study_of(), studies.study_of(tracking_uri="https://me:***@tracker")
    monkeypatch.chdir(tmp_path)

    assert tracking_uri_for(plain, home) == f"sqlite:///{home}/mlflow.db"
    assert tracking_uri_for(masked, home, "sqlite:///mine.db") == f"sqlite:///{tmp_path}/mine.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://other")
    assert [tracking_uri_for(study, home) for study in (plain, masked)] == ["http://other", masked.tracking_uri]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:secret@tracker")
    assert tracking_uri_for(masked, home) == "https://me:secret@tracker"
