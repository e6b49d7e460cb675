"""Kills, Ctrl-C, second processes and other terminals."""

import json
import os
import signal

from tests.support.owner import AS_PROCESS, BRIEF, finish, wait_until

START = ("study", "start", "recipe.yaml", *BRIEF, *AS_PROCESS)


def outcomes(study):
    return [trial.outcome for trial in study.trials]


def test_kill_9_loses_only_the_trial_in_flight_even_if_the_recipe_is_gone(owner, tmp_path_factory):
    owner.script(decode_tps=300)
    running = owner.spawn(*START, "--trials", 4)
    owner.wait_for_trial(1)
    running.kill()
    running.wait()
    before = owner.study()
    assert (before.state, outcomes(before)[-1]) == ("interrupted", "interrupted")
    (owner.folder / "recipe.yaml").unlink()

    owner.run("study", "resume", cwd=tmp_path_factory.mktemp("elsewhere"))

    after = owner.study()
    assert (after.state, outcomes(after).count("measured"), len(after.trials)) == ("finished", 4, 5)
    assert after.trials[: len(before.trials) - 1] == before.trials[:-1]
    wait_until(lambda: not owner.processes(), 10)


def test_ctrl_c_during_the_baseline_keeps_its_number(owner):
    owner.script(decode_tps=100)
    running = owner.spawn(*START, "--trials", 1)
    owner.wait_for_trial(0)
    os.killpg(running.pid, signal.SIGINT)
    assert "autotune study resume" in finish(running, 130).stderr
    assert outcomes(owner.study()) == ["interrupted"]
    wait_until(lambda: not owner.processes(), 10)

    owner.script()
    shown = owner.json("study", "resume")

    assert [(trial["number"], trial["outcome"]) for trial in shown["trials"]] == [(0, "measured")]


def test_a_detached_study_is_followed_and_stopped_from_another_terminal(owner):
    owner.script(decode_tps=20)
    owner.run(*START, "--trials", 8, "--detach", "--name", "night")
    assert owner.json("study", "status")["state"] == "running"
    owner.wait_for_trial(0)
    assert "already running" in owner.run("study", "resume", exits=1).stderr
    assert "study night" in owner.run(*START, "--name", "rival", exits=1).stderr
    assert "autotune study stop night" in owner.run("study", "delete", "night", exits=2).stderr

    assert "Stopped night" in owner.run("study", "stop").stdout

    assert owner.study().state == "interrupted"
    wait_until(lambda: not owner.processes(), 30)
    owner.run("study", "delete", "night")
    assert (owner.study(), list((owner.home / "studies").iterdir())) == (None, [])


def test_stop_removes_the_server_that_a_kill_left(owner):
    owner.script(decode_tps=20)
    running = owner.spawn(*START)
    owner.wait_for_trial(0)
    running.kill()
    running.wait()

    owner.run("study", "stop")

    wait_until(lambda: not owner.processes(), 10)
    assert outcomes(owner.study()) == ["interrupted"]


def test_a_finished_study_is_extended_by_a_higher_total(owner):
    assert "MLflow" in owner.run(*START, "--trials", 2).stdout  # it is down, and the study ended well all the same
    assert "is finished" in owner.run("study", "resume").stdout
    assert "already spent 2 trials" in owner.run("study", "resume", "--trials", 1, exits=2).stderr

    owner.run("study", "resume", "--trials", 3, "--detach")

    wait_until(lambda: not owner.processes())
    shown = owner.json("study", "show")
    assert (shown["state"], len(shown["trials"]), len(owner.boots())) == ("finished", 3, 3)


def test_a_baseline_that_does_not_boot_stops_the_study_with_its_cause(owner):
    owner.script(crash="ValueError: To serve at least one request with the model's max seq len, more KV is needed")
    result = owner.run(*START, "--set", "kv_cache_dtype=fp8", "--json", exits=1)
    assert "To serve at least one request" in result.stderr
    assert "--set kv_cache_dtype=auto" in result.stderr
    assert json.loads(result.stdout)["verdict"] is None
    assert (outcomes(owner.study()), len(owner.boots())) == (["crashed"], 1)
    assert "nothing to export" in owner.run("study", "export", exits=1).stderr


def test_a_healthy_server_that_sends_no_token_is_a_crash(owner):
    owner.write("space.yaml", "prefix_caching: [false, true]")
    owner.script(rules=[{"when": {"prefix_caching": True}, "stall_after_requests": 0}])
    trials = owner.json(*START, "--trials", 2, "--stall-timeout", "3s")["trials"]
    assert [trial["outcome"] for trial in trials] == ["measured", "crashed"]
    assert "no token" in trials[1]["cause"]
