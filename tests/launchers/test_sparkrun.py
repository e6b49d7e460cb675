"""The sparkrun launcher, with the real sparkrun on localhost."""

import shutil
import subprocess

import httpx
import pytest
import yaml

from autotune.errors import InputError, ServerDied
from autotune.hosts.agent import containers, machine
from autotune.launch import Mod
from autotune.launchers.sparkrun.clusters import saved_clusters
from autotune.launchers.sparkrun.recipe import docker_arguments, trial_recipe
from tests.support.cluster import MODEST_DOCKER, NVIDIA_SMI, sparkrun_program
from tests.support.images import need_docker


@pytest.fixture
def sparkrun(bench):
    program = sparkrun_program()
    bench.program("sparkrun", f'echo "$@" >> {bench.folder}/calls; exec {program} "$@"')
    for name in ("git", "ssh", "sudo"):  # it would clone its registries, and drop the page cache
        bench.program(name, "exit 1")
    for name in ("python", "python3"):
        (bench.folder / "bin" / name).unlink()


def test_a_trial_never_has_the_identity_of_the_owners_server(bench, sparkrun):
    speculation = '{"method":"mtp","extra":{"k":2}}'
    launch = bench.launch("--served-model-name", "live", "--speculative-config", speculation, image="org/image:1")

    def dry_run(name, port):
        (bench.folder / "r.yaml").write_text(yaml.safe_dump(trial_recipe(launch, name=name, port=port, env={})))
        command = ["sparkrun", "run", bench.folder / "r.yaml", "-H", "localhost", "--dry-run", "--no-auto-detect"]
        output = subprocess.run([*command, "--no-sync-tuning"], capture_output=True, text=True, check=True).stdout
        assert f"--served-model-name {name}" in output and speculation in output
        return output.partition("Cluster:   ")[2].split("_")[1]

    assert dry_run("live", 8000) != dry_run("autotune-1-ab", 41234)


def test_one_nodes_docker_command_becomes_a_recipe_for_all(bench, sparkrun):
    own = ("-tp", "2", "--nnodes=2", "--node-rank", "1", "--master-addr", "192.0.2.1", "--headless")
    env = {"VLLM_HOST_IP": "192.0.2.2", "NCCL_SOCKET_IFNAME": "eth1", "NCCL_DEBUG": "INFO"}
    flags = (("--entrypoint", "vllm"), ("--mount", "type=bind,src=/my models,dst=/m"), ("--name", "mine"))
    launch = bench.launch(
        *own, image="org/image:1", style="docker", nodes=2, docker_flags=flags, shell_after=" | tee x"
    )

    recipe = trial_recipe(launch, name="trial", port=8000, env=env)

    assert recipe["command"].endswith("--port 8000 -tp 2 --served-model-name trial")
    assert (recipe["env"], recipe["executor_config"]) == ({"NCCL_DEBUG": "INFO"}, {"entrypoint": ""})
    assert docker_arguments(launch) == ["--executor-args=--mount 'type=bind,src=/my models,dst=/m'"]


def test_a_saved_cluster_names_this_machine_and_its_user(bench, sparkrun):
    for words in (
        ("one", "--hosts", "192.0.2.9", "--user", "me"),
        ("two", "--hosts", "127.0.0.1,192.0.2.9", "--default"),
    ):
        subprocess.run(["sparkrun", "cluster", "create", *words], check=True, capture_output=True)
    assert [list(cluster.hosts) for cluster in saved_clusters()] == [["local", "192.0.2.9"], ["me@192.0.2.9"]]


def test_too_few_hosts_are_refused(bench, sparkrun):
    with pytest.raises(InputError, match="needs 2 nodes, not 1"):
        bench.open("sparkrun").prepare([bench.boxed(nodes=2)], None)


@pytest.fixture
def launcher(bench, sparkrun):
    bench.cache_model()
    bench.program("nvidia-smi", NVIDIA_SMI)
    yield bench.open("sparkrun")
    assert not need_docker().containers.list(all=True, filters={"label": f"autotune.study={bench.uid}"})


def test_sparkrun_serves_a_trial_and_it_is_stopped_by_id(bench, launcher):
    bench.program("docker", MODEST_DOCKER % shutil.which("docker"))
    (bench.folder / "fix").mkdir()
    (bench.folder / "fix/run.sh").write_text("#!/bin/bash\necho patched > /tmp/by-mod\n")
    mod = Mod("mods/fix", str(bench.folder / "fix"))
    fields = {"style": "sparkrun", "mods": (mod,), "shell_before": "cat /tmp/by-mod; ls $VLLM_CACHE_ROOT; "}
    fields["docker_flags"] = (("--mount", f"type=bind,src={bench.folder}/fix,dst=/my mods"), ("--volume", "~:/own"))
    launcher.prepare([bench.boxed(**fields)], None)
    with bench.serve(launcher, bench.boxed("--spec-method", "mtp", "--spec-tokens", "2", **fields)) as served:
        assert httpx.get(f"{served.url}/v1/models").json()["data"][0]["id"].startswith("autotune-1-")
        (container,) = need_docker().containers.list(filters={"label": f"autotune.study={bench.uid}"})
        mounts = {mount["Destination"]: mount["Source"] for mount in container.attrs["Mounts"]}
        assert (mounts["/my mods"], mounts["/own"]) == (f"{bench.folder}/fix", str(bench.home))
        watched = machine.family(containers.leader(container.id))
        assert any("scripted_server" in (machine.read(f"/proc/{one.pid}/cmdline") or "") for one in watched)
    assert "\npatched\n" in bench.log.read_text()
    (shared,) = bench.home.glob(".cache/sparkrun/runtime-cache/vllm/*/vllm/autotune/mtp-2-*/modelinfos")
    assert shared.is_symlink() and "\nmodelinfos\n" in bench.log.read_text()
    assert (bench.folder / "calls").read_text().splitlines()[-1].startswith("stop sparkrun_")


def test_a_crash_under_sparkrun_is_named_from_the_log_in_its_container(bench, launcher):
    bench.program("docker", MODEST_DOCKER % shutil.which("docker"))
    recipe = bench.boxed(style="sparkrun", script={"boot_s": 2, "crash": "ValueError: no such backend"})
    with pytest.raises(ServerDied, match=r"^ValueError: no such backend$"), bench.serve(launcher, recipe):
        pass
