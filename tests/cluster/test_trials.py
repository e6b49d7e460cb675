"""Trials on two nodes, through real sparkrun, sshd and Docker. The server is the scripted one."""

import os
import shutil
import signal

import pytest

from tests.cluster.conftest import REPOSITORY, cache_model, in_service, is_clear, kill_in
from tests.support.images import scripted_image
from tests.support.owner import BRIEF, wait_until

pytestmark = pytest.mark.xdist_group("cluster")
slow = pytest.mark.slow_cluster
START = ("study", "start", "recipe.yaml", *BRIEF, "--concurrency", "1", "--sampler", "grid", "--yes")
SLOW_REPLIES = {"decode_tps": 0.5, "chunk_tokens": 1}


def test_a_study_runs_on_sparkruns_cluster_and_names_a_workers_crash(owner, cluster):
    crash = {"when": {"speculative_method": "mtp", "--node-rank": 1}, "crash": "ValueError: no kernel", "boot_s": 24}
    owner.recipe(crash)

    owner.run(*START, "--trials", "2")

    study = owner.study()
    assert (study.launch.launcher, study.launch.hosts) == ("sparkrun", cluster.hosts)
    assert [(trial.outcome, trial.cause) for trial in study.trials] == [
        ("measured", None),
        ("crashed", "ValueError: no kernel (on worker 1)"),  # while the head still waits for it
    ]
    assert "[worker 1] (EngineCore" in owner.log(0)
    assert study.trials[0].boot.phases_s["weights"] == 0.12  # the head's, to which the worker's is not added
    assert is_clear(cluster)
    for node in cluster.nodes:
        assert list(node.home.glob(".cache/sparkrun/runtime-cache/vllm/*/vllm/autotune/mtp-2-*/modelinfos"))


@slow
def test_a_crash_of_the_head_is_not_given_the_workers_complaint(owner):
    owner.recipe({"when": {"speculative_method": "mtp", "--node-rank": 0}, "die_after_requests": 1})
    owner.run(*START, "--trials", "2")
    assert owner.study().trials[1].cause == "RuntimeError: CUDA error: an illegal memory access was encountered"
    assert "[worker 1] RuntimeError: [gloo" in owner.log(1)


@slow
def test_a_head_that_dies_before_the_nodes_meet_is_not_waited_for(owner):
    owner.recipe({"when": {"speculative_method": "mtp"}, "crash": "ValueError: no such method", "boot_s": 30})
    owner.run(*START, "--trials", "2")
    trial = owner.study().trials[1]
    assert trial.cause == "ValueError: no such method" and "failed to become ready" not in owner.log(1)


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_trial_is_removed_from_both_nodes_when_the_study_is_ended(owner, cluster, number):
    owner.recipe(SLOW_REPLIES)
    study = owner.spawn(*START)
    wait_until(lambda: in_service(cluster))
    assert all(node.containers() and node.jobs() for node in cluster.nodes)
    owner.write("solo.sh", f"docker run --network host {scripted_image()} vllm serve acme/tiny\n")
    other = owner.run("study", "start", "solo.sh", *BRIEF, "--host", cluster.worker.name, exits=1)

    os.killpg(study.pid, number)
    study.communicate()

    assert "Another autotune is running trials" in other.stderr
    wait_until(lambda: is_clear(cluster), within_s=0 if number == signal.SIGINT else 120)


@slow
@pytest.mark.parametrize("loss", ["cable", "container"])
def test_a_lost_worker_interrupts_the_trial(owner, cluster, loss):
    owner.recipe(SLOW_REPLIES)
    study = owner.spawn(*START, "--trials", "1")
    wait_until(lambda: in_service(cluster))

    def ended():
        return next((trial for trial in owner.study().trials if trial.outcome), None)

    if loss == "cable":
        with cluster.worker_unplugged():
            kill_in(cluster.head.containers()[0], named="scripted_server")  # as its collective's timeout would
            lost = wait_until(ended, within_s=400)
            assert not cluster.head.containers()
    else:
        cluster.worker.containers()[0].kill()
        lost = wait_until(ended)
    assert lost.outcome == "interrupted" and cluster.worker.address in lost.cause

    wait_until(lambda: cluster.head.containers() and in_service(cluster))
    study.send_signal(signal.SIGINT)
    study.communicate()
    assert is_clear(cluster)


@slow
def test_a_workers_watchdog_ends_the_trial_when_that_node_starves(owner, cluster):
    owner.recipe(SLOW_REPLIES)
    meminfo = cluster.worker.folder / "meminfo"
    meminfo.write_text("MemTotal: 120000000 kB\nMemAvailable: 100000000 kB\n")
    cluster.worker.run("mount --bind /mnt/meminfo /proc/meminfo")
    try:
        study = owner.spawn(*START, "--trials", "1")
        wait_until(lambda: in_service(cluster))
        with meminfo.open("r+") as file:
            file.write("MemTotal: 120000000 kB\nMemAvailable:   1000000 kB\n")
        study.communicate()
        cause = owner.study().trials[0].cause
        again = owner.spawn(*START, "--trials", "1", "--name", "again")
        wait_until(lambda: (found := owner.study("again")) and found.trials and found.trials[0].outcome)
        again.send_signal(signal.SIGINT)
        again.communicate()
    finally:
        cluster.worker.run("umount /proc/meminfo")
    assert cause == "out of memory: the watchdog killed it with under 2 GiB left (on worker 1)"
    assert f"of memory is available on {cluster.worker.address}" in owner.study("again").trials[0].cause


@slow
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"commit": "b" * 40}, "they are at commit bbbbbbbbbbbb, and not aaaaaaaaaaaa"),
        ({"weights": b"WEIGHTS"}, "model.safetensors differs"),
        (None, "Give both the same one"),
    ],
)
def test_a_worker_with_other_weights_or_another_image_is_refused(owner, cluster, change, complaint):
    if change:
        cache_model(cluster.worker, **change)
    else:
        cluster.head.docker.images.get(scripted_image()).tag("acme-node")
        cluster.worker.docker.images.get(cluster.load(scripted_image(entrypoint=["env"]))).tag("acme-node")
        owner.recipe(container="acme-node")
    assert complaint in owner.run(*START, exits=2).stderr
    assert owner.study() is None


@slow
def test_sparkrun_copies_the_image_and_weights_that_a_worker_lacks(owner, cluster):
    shutil.rmtree(cluster.worker.home / REPOSITORY)
    cluster.worker.docker.images.remove(cluster.worker.docker.images.get(scripted_image()).id, force=True)
    owner.run(*START, "--trials", "1")
    assert owner.study().trials[0].outcome == "measured"
    assert list(cluster.worker.home.glob(f"{REPOSITORY}/snapshots/*/model.safetensors"))


@slow
def test_a_head_that_the_workers_cannot_look_up_is_refused(owner, cluster):
    hosts = [f"--host=root@{host}" for host in cluster.hosts]
    assert "cannot look up" in owner.run(*START, *hosts, exits=2).stderr
