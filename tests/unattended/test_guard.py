"""What stays on the host when autotune is gone, and what happens when a pause does not hold."""

import subprocess
import sys
import time
from dataclasses import replace

import pytest

from autotune.errors import AutotuneError
from autotune.hosts.agent import jobs, lease
from autotune.hosts.context import lock_path
from autotune.hosts.host import open_host
from autotune.records import LOCAL
from autotune.study import unattended
from tests.support.images import scripted_image
from tests.support.owner import wait_until
from tests.unattended.conftest import docker
from tests.unattended.test_pause import KILLED_WHILE_PAUSED, study_that_pauses

SLEEP = ("--init", "--network", "none")


def sleeping(served, *options, twin_of=None):
    return served().start(*SLEEP, *options, scripted_image(), "sleep", "infinity", twin_of=twin_of)


def trial_of(served):
    with open_host(LOCAL) as host:
        return sleeping(served, "--label", "autotune.study=any", "--label", f"autotune.lock={lock_path(host)}")


def is_running(owners):
    return bool(docker("ps", "-q", "--filter", f"name=^{owners.name}$"))


def test_after_a_kill_and_a_restart_the_guard_removes_the_trial_and_starts_the_server(served):
    owners = served().run_as_eugr_does(exports="export HF_TOKEN=hf-s3cret;")
    stored, said = study_that_pauses(owners.name), []
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_PAUSED]).returncode == -9
    trial, (guard,) = trial_of(served), owners.guards()
    assert not owners.answers()
    assert "s3cret" not in docker("inspect", guard)
    assert docker("inspect", "-f", "{{.HostConfig.RestartPolicy.Name}}", guard) == "always"

    # What a reboot does: /tmp is emptied, containers with --rm are removed, and the guard is started again.
    docker("stop", guard)
    subprocess.run(["rm", "-r", jobs.folder_of(f"pause-{owners.name}")], check=True)
    docker("rm", f"{owners.name}-paused-by-autotune")
    docker("start", guard)

    owners.ready()
    wait_until(lambda: not owners.guards())
    assert (trial.containers(), owners.containers()) == ([], [owners.name])
    wait_until(lambda: "autotune" not in owners.shell("ls -a /"))
    assert owners.shell("cat /mods/fix/file /scratch/file") == "patched\nkept"
    assert unattended.still_paused(stored) is None
    unattended.settle(stored, said.append)
    assert "answers again" in said[-1]
    assert docker("top", owners.name).count("llama-server") == 1


def test_the_guard_ends_the_pause_at_until_and_a_server_that_is_then_stopped_stays_stopped(served):
    owners = sleeping(served, "--restart", "unless-stopped")
    stored, said = study_that_pauses(owners.name), []
    with unattended.borrowed(stored, [LOCAL], said.append):
        assert not is_running(owners)
        stored.change(lambda header: replace(header, goal=replace(header.goal, until=time.time())))
        wait_until(lambda: not owners.guards(), 50)
        assert is_running(owners)
        docker("stop", owners.id)

    assert not is_running(owners)
    assert "left as it is" in said[-1]


def test_a_container_that_a_loop_starts_again_ends_the_study_and_is_not_started_twice(served):
    owners = sleeping(served)
    script = f"while :; do docker wait {owners.name}; sleep 2; docker start -a {owners.name}; done"
    loop = subprocess.Popen(["bash", "-c", script], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    trial, said = trial_of(served), []
    try:
        with (
            pytest.raises(AutotuneError, match=rf"most likely by a loop in process {loop.pid} \(bash\)"),
            unattended.borrowed(study_that_pauses(owners.name), [LOCAL], said.append),
        ):
            time.sleep(120)
    finally:
        loop.kill()
        loop.wait()

    assert (is_running(owners), trial.containers(), owners.guards()) == (True, [], [])
    assert not [line for line in said if "Starting" in line]


def test_the_same_docker_run_under_another_name_ends_the_study_and_serves_alone(served):
    owners = sleeping(served, "-e", "MODEL=chat", "-e", "SEATS=4")
    with (
        pytest.raises(AutotuneError, match="was started again during the study"),
        unattended.borrowed(study_that_pauses(owners.name), [LOCAL], print),
    ):
        sleeping(served, "-e", "SEATS=4", "-e", "MODEL=chat", twin_of=owners)
        time.sleep(120)

    assert (is_running(owners), owners.guards()) == (False, [])


def test_other_servers_of_the_same_image_and_command_do_not_keep_the_paused_one_down(served, tmp_path):
    owners, said = sleeping(served), []
    with unattended.borrowed(study_that_pauses(owners.name), [LOCAL], said.append):
        sleeping(served, "-e", "MODEL=embedding", twin_of=owners)
        sleeping(served, "-v", f"{tmp_path}:/models", twin_of=owners)
        sleeping(served, "--mount", f"type=bind,source={tmp_path},target=/models", twin_of=owners)
        sleeping(served, "-p", "127.0.0.1::8080", twin_of=owners)

    assert is_running(owners)
    assert "is running again" in said[-1]


def test_a_job_ends_itself_and_its_containers_once_its_lease_has_ended(served):
    name, trial = f"autotune-test-{time.time_ns()}", sleeping(served)
    with open_host(LOCAL) as host:
        host.call(jobs.start, name, {}, {"argv": ["sleep", "600"], "label": trial.label}, 1.0)
        wait_until(lambda: name not in host.call(jobs.owners), 50)
        assert host.call(jobs.state, name)["lost"]
    assert trial.containers() == []


def test_a_lease_that_has_ended_or_is_from_another_boot_is_not_renewed(tmp_path):
    path = str(tmp_path / "lease")
    lease.grant(path, 60, "study")
    assert lease.holder(path) == "study"
    lease.renew(path, -1)
    lease.renew(path, 60)
    assert lease.holder(path) is None
    (tmp_path / "lease").write_text("an-earlier-boot study")
    assert lease.holder(path) is None
