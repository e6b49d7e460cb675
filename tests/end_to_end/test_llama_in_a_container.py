"""Real llama.cpp in a real container, with real MLflow."""

import re
import signal
from contextlib import closing

import httpx

from autotune.demo.recipe import recipe_text
from tests.support.images import need_docker
from tests.support.llama import llama_image, model_file
from tests.support.owner import Owner, wait_until

# Quantised V without flash attention really crashes, and q4_0 weights really damage the answers.
STUDY = """\
recipe: smol.yaml
trials: 4
quick: true
quality: fidelity
racing: false
sampler: grid
workloads: [code]
set: {--flash-attn: "off"}
space:
  dtype: [q8_0, q4_0]
  kv_cache_dtype: [f16, q8_0]
"""


def containers_of(docker, study):
    labelled = docker.containers.list(all=True, ignore_removed=True)
    return [container for container in labelled if any(study.uid in value for value in container.labels.values())]


def test_a_killed_study_resumes_shows_in_mlflow_and_its_export_starts_another(tmp_path):
    docker = need_docker()
    with closing(Owner(tmp_path, mlflow=True)) as owner:
        owner.write("smol.yaml", recipe_text(model_file("q8_0"), program="llama-server", image=llama_image()))
        owner.write("real.yaml", STUDY)
        running = owner.spawn("study", "start", "real.yaml")
        owner.wait_for_trial(1)
        running.kill()
        running.wait()
        before = owner.study()
        assert len(containers_of(docker, before)) == 1

        shown = owner.json("study", "resume")

        assert containers_of(docker, before) == []
        assert owner.study().trials[0] == before.trials[0]
        trials = [trial for trial in shown["trials"] if trial["outcome"] != "interrupted"]
        assert (shown["state"], len(trials), trials[0]["quality"]) == ("finished", 4, 100)
        crashed = [trial for trial in trials if trial["outcome"] == "crashed"]
        assert {trial["settings"]["kv_cache_dtype"] for trial in crashed} == {"q8_0"}
        assert "V cache quantization requires flash_attn" in crashed[0]["cause"]
        coarse = next(t for t in trials if t["settings"]["dtype"] == "q4_0" and t["outcome"] != "crashed")
        assert coarse["outcome"] == "damaged" or coarse["quality"] < 97
        assert shown["trials"][shown["verdict"]["trial"]]["settings"]["dtype"] == "q8_0"

        ui = owner.spawn("ui")
        link = next(match for line in ui.stdout if (match := re.search(r"(http://\S+)/#/experiments/(\d+)", line)))
        found = httpx.post(f"{link[1]}/api/2.0/mlflow/runs/search", json={"experiment_ids": [link[2]]}, trust_env=False)
        assert len(found.json()["runs"]) == len(shown["trials"]) + 1
        ui.send_signal(signal.SIGINT)
        wait_until(lambda: not owner.processes(), 30)

        owner.run("study", "export", "-o", "out/tuned.yaml")
        brief = ("--trials", 1, "--quick", "--quality", "none", "--workload", "chat")
        second = owner.json("study", "start", "out/tuned.yaml", *brief)
        assert second["trials"][0]["outcome"] == "measured"
        assert second["trials"][0]["argv"] == shown["trials"][shown["verdict"]["trial"]]["argv"]
