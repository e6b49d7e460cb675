"""`study apply` and its --undo, against real containers."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from autotune.hosts.agent import containers
from autotune.sources.changes import by_flag
from tests.apply.conftest import FP8_TRIAL, KEY, MTP_TRIAL, TOKEN
from tests.support.owner import wait_until
from tests.unattended.conftest import docker

APPLY, UNDO = ("study", "apply", "--yes"), ("study", "apply", "--undo")
FP8 = ("--kv-cache-dtype", "fp8_e4m3")
KILLED_IN_THE_CHECKS = """
import os
from autotune import cli
from autotune.trial.http_probes import HttpProbes
HttpProbes.checks = lambda self: os.kill(os.getpid(), 9)
cli.run(["study", "apply", "--trial", "1", "--yes"])
"""


def settings_of(inspected):
    """All that the owner chose, but for the server's arguments."""
    networks = inspected["NetworkSettings"]["Networks"]
    aliases = {name: {*(one["Aliases"] or ())} & {"llm"} for name, one in networks.items()}
    return {**inspected["Config"], "Cmd": None}, inspected["HostConfig"], inspected["Mounts"], aliases


def restart_policy(served, name=None):
    return served.inspect(name)["HostConfig"]["RestartPolicy"]["Name"]


def test_only_the_tuned_flags_differ_and_undo_works_after_the_study_is_deleted(network, served, owner, tmp_path):
    port = f"127.0.0.1:{served.port}:{served.port}"
    options = ("--restart", "always", "-p", port, "-v", f"{tmp_path}:/data:ro", "--shm-size", "96m")
    served.run(*options, "--network", network, "--network-alias", "llm", command=[*served.argv, "--host", "0.0.0.0"])
    docker("network", "connect", "bridge", served.id)
    served.ready().study()
    before = served.inspect()

    assert "autotune study apply made-up" in owner.read("study", "show").stdout
    unasked = owner.read("study", "apply", exits=2)
    assert f"add     {shlex.join(FP8)}" in unasked.stdout
    assert "--yes" in unasked.stderr
    assert served.containers() == [served.name]

    said = owner.read(*APPLY).stdout
    after, (kept,) = served.inspect(), set(served.containers()) - {served.name}
    assert served.answers()
    assert settings_of(after) == settings_of(before)
    old, new = (set(by_flag(one["Config"]["Cmd"])) for one in (before, after))
    assert old < new
    assert sorted(flag for flag, *_ in new - old) == ["--kv-cache-dtype", "--speculative-config"]
    assert (served.inspect(kept)["Id"], restart_policy(served, kept), served.guards()) == (served.id, "no", [])
    written = said.encode() + b"".join(path.read_bytes() for path in owner.home.rglob("*") if path.is_file())
    assert KEY.encode() not in written
    assert TOKEN.encode() not in written

    assert "already runs" in owner.read(*APPLY).stdout
    owner.read("study", "delete", "made-up", "--yes")
    owner.read("study", "apply", "made-up", "--undo")
    assert served.answers()
    assert (served.inspect()["Id"], served.containers()) == (served.id, [served.name])
    assert settings_of(served.inspect()) == settings_of(before)
    assert "nothing to undo" in owner.read(*UNDO, exits=2).stderr


@pytest.mark.parametrize(
    ("fault", "told"), [({"crash": "ValueError: no such kernel"}, "no such kernel"), ({"loops": True}, "loops")]
)
def test_it_goes_back_if_the_server_crashes_or_fails_a_check(served, owner, fault, told):
    served.run("--restart", "always", rules=[{"when": {"kv_cache_dtype": "fp8"}, **fault}]).ready().study(slice(2))

    assert told in owner.read(*APPLY, "--trial", FP8_TRIAL, exits=1).stderr

    assert served.answers()
    assert (served.inspect()["Id"], served.containers(), served.guards()) == (served.id, [served.name], [])
    assert restart_policy(served) == "always"
    assert "nothing to undo" in owner.read(*UNDO, exits=2).stderr


def test_undo_goes_back_to_the_tuned_container_if_the_earlier_one_keeps_crashing(served, owner, tmp_path):
    served.run("--restart", "always").ready().study(slice(2))
    owner.read(*APPLY, "--trial", FP8_TRIAL)
    (broken := tmp_path / "vllm").write_text("#!/bin/sh\nexit 3\n")
    broken.chmod(0o755)
    docker("cp", broken, f"{served.id}:/opt/shims/vllm")

    assert "did not start" in owner.read(*UNDO, exits=1).stderr

    assert served.answers()
    assert "fp8" in served.serves()
    assert (restart_policy(served), restart_policy(served, served.id)) == ("always", "no")


def test_after_kill_9_and_a_reboot_the_guard_brings_the_earlier_container_back(served, owner):
    served.run("--restart", "unless-stopped").ready().study(slice(2))
    assert subprocess.run([sys.executable, "-c", KILLED_IN_THE_CHECKS]).returncode == -9
    assert "fp8" in served.serves()
    (guard,) = served.guards()
    assert KEY not in docker("inspect", guard)

    folder = json.loads(served.inspect(guard)["Config"]["Labels"]["autotune.pause"])["folder"]
    shutil.rmtree(folder)  # as a reboot does, which spares the test the minute of the lease

    wait_until(lambda: not served.guards())
    assert (served.ready().inspect()["Id"], served.containers()) == (served.id, [served.name])
    assert restart_policy(served) == "unless-stopped"


def test_an_rm_container_with_a_mod_and_a_server_under_exec_goes_forward_twice_and_back_twice(served, owner):
    served.run("--rm", "-v", "/scratch", command=["sleep", "infinity"])
    served.shell("mkdir -p /mods/fix && echo patched > /mods/fix/file && echo kept > /scratch/file && rm /bin/tr")
    script = f"cd /mods/fix; export VLLM_X=1; {shlex.join(served.argv)} >/tmp/serve.log 2>&1; true"
    docker("exec", "-d", served.name, "bash", "-c", script)
    served.ready().study(slice(3))

    served.shell("echo another > /mods/fix/file")
    assert "/mods/fix/file" in owner.read(*APPLY, "--trial", FP8_TRIAL, exits=2).stderr
    served.shell("echo patched > /mods/fix/file")

    owner.read(*APPLY, "--trial", FP8_TRIAL)
    owner.read(*APPLY, "--trial", MTP_TRIAL)
    owner.read("study", "delete", "made-up", "--yes")
    assert "mtp" in served.serves()
    assert served.inspect()["HostConfig"]["AutoRemove"]
    assert served.shell("cat file /scratch/file; echo $VLLM_X $HF_TOKEN") == f"patched\nkept\n1 {TOKEN}"

    owner.read(*UNDO)
    assert "fp8" in served.serves()
    assert "mtp" not in served.serves()
    owner.read(*UNDO)
    assert served.answers()
    assert "fp8" not in served.serves()
    assert served.inspect()["Config"]["Cmd"] == ["sleep", "infinity"]
    assert served.inspect()["HostConfig"]["AutoRemove"]
    assert served.containers() == [served.name]
    assert served.shell("cat /mods/fix/file /scratch/file; ls /bin/tr /.autotune* 2>&-; true") == "patched\nkept"


def test_a_script_keeps_its_secrets_as_written_and_undo_replaces_a_server_that_has_stopped(served, owner):
    script = f'exec {shlex.join(served.argv)} --served-model-name "${{NAME}}" --hf-token "${{HF_TOKEN}}"'
    served.run("-e", "NAME=tiny", command=["bash", "-c", script]).ready().study(slice(2))
    before = served.inspect()

    owner.read(*APPLY, "--trial", FP8_TRIAL)

    assert settings_of(served.inspect()) == settings_of(before)
    assert served.inspect()["Config"]["Cmd"] == ["bash", "-c", f"{script} {shlex.join(FP8)}"]
    assert "already runs" in owner.read(*APPLY, "--trial", FP8_TRIAL).stdout
    docker("stop", served.name)
    owner.read(*UNDO)
    assert served.answers()
    assert served.inspect()["Id"] == served.id


def test_it_refuses_an_unconfirmed_verdict_a_running_study_and_a_container_that_has_changed(served, owner):
    stored = served.run().ready().study(slice(2))
    refusal = " ".join(owner.read(*APPLY, exits=2).stderr.split())
    assert "--trial" in refusal and "autotune study resume" in refusal
    assert "no trial 7" in owner.read(*APPLY, "--trial", 7, exits=2).stderr
    with stored.working_on("local"):
        assert "is running" in owner.read(*APPLY, "--trial", FP8_TRIAL, exits=2).stderr

    docker("rm", "-f", served.id)
    served.run("--shm-size", "96m", command=[*served.argv, "--max-num-seqs", "3"]).ready()
    refusal = owner.read(*APPLY, "--trial", FP8_TRIAL, exits=2).stderr

    assert "now     --max-num-seqs 3" in refusal
    assert "now     --shm-size" in refusal
    assert (served.inspect()["Id"], served.containers()) == (served.id, [served.name])


@pytest.mark.parametrize(
    ("labels", "command"),
    [
        (
            {"project": "home", "service": "llm", "project.config_files": "/srv/my llm/compose.yaml"},
            "docker compose -p home -f '/srv/my llm/compose.yaml' up -d llm",
        ),
        ({"recipe": "tiny"}, "sparkrun run tiny"),
    ],
)
def test_a_managed_container_is_left_alone_and_its_owner_gets_the_export(served, owner, labels, command):
    prefix = "sparkrun." if "recipe" in labels else "com.docker.compose."
    served.run(*(f"--label={prefix}{name}={value}" for name, value in labels.items())).study(slice(2))

    refusal = owner.read(*APPLY, "--trial", FP8_TRIAL, exits=2)

    assert shlex.join(FP8) in refusal.stdout
    assert command in refusal.stderr
    assert (served.inspect()["Id"], served.containers()) == (served.id, [served.name])


def test_a_systemd_unit_is_found_by_the_container_that_it_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (units := tmp_path / ".config/systemd/user").mkdir(parents=True)
    (units / "llm.service").write_text("[Service]\nExecStart=/usr/bin/docker run -d \\\n  --name owners-qwen image\n")
    (units / "old.service").write_text("[Service]\nExecStart=/usr/bin/docker start -a owners-smol\n")

    assert containers.unit_of("owners-qwen") == ("llm.service", True)
    assert containers.unit_of("owners-smol") == ("old.service", True)
    assert containers.unit_of("owners") is None
