"""One study on a scripted vLLM, looked at in every way that the command line offers."""

import csv
import difflib
import json
from contextlib import closing

import optuna
import pytest

from tests.support.owner import AS_PROCESS, RECIPE, Owner

TOKEN, KEY = "hf-literal-0a1b2c3d", "key-literal-4e5f6a7b"
SECRET_RECIPE = RECIPE.replace("--max-model", f"--api-key {KEY} --max-model") + f"env:\n  HF_TOKEN: {TOKEN}\n"
RULES = [
    {"when": {"speculative_method": "mtp"}, "speedup": 2},
    {"when": {"kv_cache_dtype": "fp8"}, "crash": "ValueError: No valid attention backend found for cuda"},
    {"when": {"speculative_method": "mtp", "prefix_caching": True}, "loops": True, "speedup": 1.5},
]

pytestmark = pytest.mark.xdist_group("a-day")


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    with closing(Owner(tmp_path_factory.mktemp("day"), mlflow=True)) as owner:
        owner.write("recipe.yaml", SECRET_RECIPE)
        owner.script(decode_tps=250, boot_log=f"INFO logged in with {TOKEN}", rules=RULES)
        options = "space: space.yaml\ntrials: 16\nquick: true\nquality: fidelity\nworkloads: [chat]\n"
        owner.write("tiny.yaml", f"recipe: recipe.yaml\n{options}")
        owner.output = owner.run("study", "start", "tiny.yaml", *AS_PROCESS).stdout
        owner.shown = json.loads(owner.read("study", "show", "--json").stdout)
        yield owner


def test_the_verdict_is_the_fast_settings_that_do_no_damage(day):
    verdict, trials = day.shown["verdict"], day.shown["trials"]
    assert (day.shown["name"], day.shown["state"], verdict["kind"]) == ("tiny", "finished", "better")
    winner = trials[verdict["trial"]]["settings"]
    assert (winner["speculative_method"], winner["prefix_caching"], winner["kv_cache_dtype"]) == ("mtp", False, "auto")
    assert 1 < verdict["speedup"]["low"] <= verdict["speedup"]["estimate"] <= verdict["speedup"]["high"]
    assert verdict["trial"] in day.shown["front"]
    assert f"Use trial {verdict['trial']}" in day.output


def test_trial_zero_runs_the_owners_own_words(day):
    assert day.shown["trials"][0]["argv"] == day.json("recipe", "render", "recipe.yaml")["argv"]


def test_a_crash_is_a_result_with_its_cause_and_no_figures(day):
    crashed = [trial for trial in day.shown["trials"] if trial["outcome"] == "crashed"]
    assert crashed
    for trial in crashed:
        assert "No valid attention backend" in trial["cause"]
        assert (trial["speed"], trial["quality"]) == (None, None)


def test_no_settings_are_booted_twice_by_accident(day):
    searched = [json.dumps(t.settings) for t in day.study().trials if t.purpose in ("baseline", "search")]
    assert len(searched) == len(set(searched))
    assert len(day.boots()) == len(day.shown["trials"]) <= 16


def test_trials_listen_on_loopback_and_get_the_real_secrets(day):
    for boot in day.boots():
        assert boot["argv"][boot["argv"].index("--host") + 1] == "127.0.0.1"
        assert KEY in boot["argv"]
        assert boot["env"]["HF_TOKEN"] == TOKEN


def test_the_export_is_the_owners_file_and_renders_to_what_the_winner_ran(day):
    day.read("study", "export", "-o", "out/tuned.yaml")
    winner = day.shown["trials"][day.shown["verdict"]["trial"]]
    assert day.json("recipe", "render", "out/tuned.yaml")["argv"] == winner["argv"]
    tuned = (day.folder / "out/tuned.yaml").read_text()
    assert "# Notes that the owner wrote." in tuned
    assert "port: 8000  # the owner's port" in tuned
    assert sum(line.startswith("+ ") for line in difflib.ndiff(RECIPE.splitlines(), tuned.splitlines())) <= 11


def test_any_measured_trial_exports_but_a_crashed_one_is_refused(day):
    assert "--speculative-config" not in day.read("study", "export", "--trial", 0).stdout
    assert "docker run" in day.read("study", "export", "--format", "docker", "--pick", "fastest").stdout
    crashed = next(trial["number"] for trial in day.shown["trials"] if trial["outcome"] == "crashed")
    assert "was not measured" in day.read("study", "export", "--trial", crashed, exits=2).stderr
    assert "chat" in day.read("study", "export", "--workload", "code", exits=2).stderr


def test_reports_go_to_the_studys_folder_or_where_asked(day):
    page = day.read("study", "report").stdout.strip()
    assert page.startswith(str(day.home))
    assert page.endswith(".html")
    day.read("study", "report", "-o", "out/trials.csv")
    with (day.folder / "out/trials.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == len(day.shown["trials"])


def test_mlflow_has_a_parent_and_a_child_for_each_trial(day):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{day.home / 'mlflow.db'}")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert sum("mlflow.parentRunId" in run.data.tags for run in runs) == len(day.shown["trials"]) == len(runs) - 1


def test_optuna_itself_reads_the_study(day):
    study = optuna.load_study(study_name="tiny", storage=f"sqlite:///{day.home / 'studies.db'}")
    assert study.trials[0].params["kv_cache_dtype"] == "auto"
    baseline = day.shown["trials"][0]
    assert study.trials[0].values == [baseline["latency_ms"]]
    assert study.trials[0].user_attrs["quality (points)"] == baseline["quality"]
    complete = [trial.number for trial in study.trials if trial.values]
    assert complete == [trial["number"] for trial in day.shown["trials"] if trial["outcome"] == "measured"]


def test_no_secret_is_written_anywhere(day):
    day.read("study", "export", "-o", "out/tuned.yaml")
    day.read("study", "report", "--format", "markdown", "-o", "out/post.md")
    files = [path for folder in (day.home, day.folder / "out") for path in folder.rglob("*") if path.is_file()]
    assert any(b"logged in with" in path.read_bytes() for path in files)
    for secret in (TOKEN, KEY):
        assert [path for path in files if secret.encode() in path.read_bytes()] == []
        assert secret not in day.output


def test_status_and_list_name_the_study(day):
    assert json.loads(day.read("study", "status", "--json").stdout)["state"] == "finished"
    assert "tiny" in day.read("study", "list").stdout
    assert "Did you mean 'tiny'?" in day.read("study", "show", "tini", exits=2).stderr
