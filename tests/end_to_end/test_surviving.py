"""Kills, Ctrl-C, second processes and other terminals."""

import json
import os
import signal
import time
from dataclasses import replace
from datetime import datetime

from autotune.clock import SHORTEST_SUSPENSION_S
from autotune.store import find_study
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
    for _ in range(3):  # an impatient owner
        os.killpg(running.pid, signal.SIGINT)
        time.sleep(0.05)
    assert "autotune study resume" in finish(running, 130).stderr
    assert [(trial.outcome, trial.cause) for trial in owner.study().trials] == [("interrupted", "stopped")]
    wait_until(lambda: not owner.processes(), 10)

    owner.script()
    resumed = owner.run("study", "resume", "--json")

    assert [(t["number"], t["outcome"]) for t in json.loads(resumed.stdout)["trials"]] == [(0, "measured")]
    assert "trial 0" in resumed.stderr.lower()


def test_a_closed_pipe_a_hang_up_and_ctrl_z_end_nothing_and_blame_nothing(owner):
    owner.script(decode_tps=100)
    running = owner.spawn(*START, "--trials", 2, "--stall-timeout", "4s")
    owner.wait_for_trial(0, booted=False)
    running.stdout.close()
    os.killpg(running.pid, signal.SIGHUP)
    owner.wait_for_trial(1, booted=False)
    os.killpg(running.pid, signal.SIGSTOP)
    time.sleep(5)
    os.killpg(running.pid, signal.SIGCONT)

    assert running.wait() == 0, running.stderr.read()

    study = owner.study()
    assert (study.state, study.boots, set(outcomes(study)) - {"interrupted"}) == ("finished", 2, {"measured"})
    assert sum(trial.paused_s for trial in study.trials) >= SHORTEST_SUSPENSION_S
    assert study.elapsed_s <= time.time() - study.trials[0].started_at - SHORTEST_SUSPENSION_S
    running.stdout = None  # it has been read to its end, as far as closing the owner is concerned


def test_until_ends_a_boot_that_overruns_and_resume_then_needs_a_new_limit(owner):
    owner.script(hang_at_boot=True)
    running = owner.spawn(*START, "--until", datetime.fromtimestamp(time.time() + 3600).isoformat())
    owner.wait_for_trial(0, booted=False)
    assert owner.study().goal.budget_s is None
    # The night passes. The worker reads the header at each heartbeat.
    find_study().change(lambda study: replace(study, goal=replace(study.goal, until=time.time() + 30)))

    assert "recipe was not measured" in " ".join(finish(running, 1).stderr.split())

    wait_until(lambda: not owner.processes(), 10)
    assert "ran out" in owner.run("study", "resume", exits=2).stderr
    assert len(owner.boots()) <= 1


def test_a_detached_study_is_followed_and_stopped_from_another_terminal(owner):
    owner.script(hang_at_boot=True, boot_log="INFO loading \x1b[31mweights")
    owner.run(*START, "--trials", 8, "--detach", "--name", "night")
    assert json.loads(owner.read("study", "status", "--json").stdout)["state"] == "running"
    owner.wait_for_trial(0, booted=False)
    wait_until(lambda: "weights" in owner.read("study", "logs").stdout)
    assert "already running" in owner.run("study", "resume", exits=1).stderr
    assert "study night" in owner.run(*START, "--name", "rival", exits=1).stderr
    assert "autotune study stop night" in owner.read("study", "delete", "night", exits=2).stderr

    assert "next in line" in owner.read("study", "try", "--set", "kv_cache_dtype=fp8_e5m2").stdout
    assert [settings["kv_cache_dtype"] for settings in owner.study().tries] == ["fp8_e5m2"]
    following = owner.spawn("study", "logs", "--follow", "--trial", 0)
    assert "Trial 0" in following.stderr.readline()

    assert "Stopped night" in owner.run("study", "stop").stdout

    assert finish(following).stdout == owner.read("study", "logs", "--trial", 0).stdout
    assert "\x1b" not in owner.read("study", "logs").stdout
    assert "Its trials are 0 to 0" in owner.read("study", "logs", "--trial", 7, exits=2).stderr
    assert owner.study().state == "interrupted"
    wait_until(lambda: not owner.processes(), 30)
    owner.read("study", "delete", "night")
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


def test_a_finished_study_is_extended_by_a_higher_total_and_by_a_try(owner):
    assert "MLflow" in owner.run(*START, "--trials", 2).stdout  # it is broken, and the study ended well all the same
    assert "is finished" in owner.run("study", "resume").stdout
    assert "already spent 2 trials" in owner.run("study", "resume", "--trials", 1, exits=2).stderr

    owner.run("study", "resume", "--trials", 3, "--detach")

    wait_until(lambda: not owner.processes())
    shown = json.loads(owner.read("study", "show", "--json").stdout)
    assert (shown["state"], len(shown["trials"]), len(owner.boots())) == ("finished", 3, 3)

    idea = ("study", "try", "--set", "--max-num-seqs=7")
    shown = owner.json(*idea)

    assert (shown["state"], [trial.purpose for trial in owner.study().trials[3:]]) == ("finished", ["try"])
    assert owner.boots()[-1]["argv"][owner.boots()[-1]["argv"].index("--max-num-seqs") + 1] == "7"
    assert "That is trial 3" in owner.read(*idea).stdout


def test_a_baseline_that_does_not_boot_stops_the_study_with_its_cause(owner):
    owner.script(crash="ValueError: To serve at least one request with the model's max seq len, more KV is needed")
    result = owner.run(*START, "--set", "kv_cache_dtype=fp8", "--json", exits=1)
    assert "To serve at least one request" in result.stderr
    assert "--set kv_cache_dtype=auto" in result.stderr
    assert json.loads(result.stdout)["verdict"] is None
    assert (outcomes(owner.study()), len(owner.boots())) == (["crashed"], 2)  # a cold boot gets another
    assert "nothing to export" in owner.read("study", "export", exits=1).stderr


def test_a_healthy_server_that_sends_no_token_is_a_crash(owner):
    owner.write("space.yaml", "prefix_caching: [false, true]")
    owner.script(rules=[{"when": {"prefix_caching": True}, "stall_after_requests": 0}])
    trials = owner.json(*START, "--trials", 2, "--stall-timeout", "3s")["trials"]
    assert [trial["outcome"] for trial in trials] == ["measured", "crashed"]
    assert "no token" in trials[1]["cause"]
