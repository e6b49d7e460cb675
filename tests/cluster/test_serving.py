"""`container:NAME`, --pause and `doctor` for a cluster that is serving now. Ray is real, and the server is scripted."""

import json
import shlex
import uuid
from pathlib import Path

import pytest

from tests.cluster.conftest import answers
from tests.support.cluster import HOME
from tests.support.images import scripted_image
from tests.support.needs import need
from tests.support.owner import BRIEF, wait_until
from tests.support.scripted_server import FOLDER, write_shims
from tests.support.vllm import vllm_image, vllm_prefix

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.slow_cluster, pytest.mark.timeout(1500)]
SHORT = (*BRIEF, "--concurrency", "1", "--sampler", "grid", "--trials", "1")


def tune(name):
    return "study", "start", f"container:{name}", "--pause", name, "--launcher", "sparkrun", *SHORT


def names(cluster):
    return [[container.name for container in node.containers()] for node in cluster.nodes]


def test_sparkruns_cluster_is_read_paused_and_brought_back_and_its_export_runs(owner, cluster):
    name = owner.serve("recipe.yaml")
    wait_until(lambda: answers(cluster.head))
    before = names(cluster)

    refused = owner.run("study", "start", "recipe.yaml", "--pause", name, "--host", cluster.head.name, exits=2)
    owner.run(*tune(name))

    assert "part of a server on 2 nodes" in refused.stderr
    assert owner.study().trials[0].outcome == "measured"
    assert answers(cluster.head) and names(cluster) == before

    owner.run("study", "export", "-o", "tuned.yaml")
    for node in cluster.nodes:
        node.empty()
    owner.serve("tuned.yaml")
    wait_until(lambda: answers(cluster.head), within_s=60)


def serve_by_hand(cluster, image, options, scripts):
    """As eugr's launcher does: a container that sleeps on each node, and then each script under `docker exec`."""
    for node in cluster.nodes:
        own = f"-e VLLM_HOST_IP={node.address} -e NCCL_SOCKET_IFNAME=eth0 {options}"
        node.run(f"docker run -d --rm --network host --name vllm_node --stop-timeout 1 {own} {image} sleep infinity")
    for node, script in scripts:
        node.run(f"docker exec -d vllm_node bash -c {shlex.quote(f'{script} >> /proc/1/fd/1 2>&1')}")
    wait_until(lambda: answers(cluster.head))


def test_doctor_reads_nccls_fall_to_tcp_from_a_clusters_log(owner, cluster):
    line = "spark-a:85:85 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0"
    serve = f"vllm serve acme/tiny -tp 2 --nnodes 2 --master-addr {cluster.head.address} --node-rank"
    script = shlex.quote(f"SCRIPTED_SERVER={json.dumps({'boot_log': line})}")
    scripts = [(cluster.worker, f"{serve} 1 --headless"), (cluster.head, f"{serve} 0")]
    serve_by_hand(cluster, scripted_image(), f"-e {script}", scripts)

    done = owner.spawn("doctor", "container:vllm_node", "--host", cluster.head.name).communicate()[0]

    assert "by TCP (NET/Socket), and not by RDMA" in " ".join(done.split())


@pytest.fixture
def with_ray(cluster):
    """An image, with the variables and mounts that give it Ray and the scripted server."""
    ray, prefix = Path(__file__).parents[2] / ".venv-ray", vllm_prefix()
    need(ray.exists(), "Ray (run `make .venv-ray`)")
    for node in cluster.nodes:
        write_shims(node.home / "shims", python=prefix / "bin/python", support=f"{FOLDER.parent}:{ray}")
    env = {"PATH": f"{HOME}/shims:{ray}/bin:{prefix}/bin:/usr/bin:/bin", "PYTHONPATH": str(ray)}
    env |= {"LD_LIBRARY_PATH": f"{prefix}/lib", "RAY_USAGE_STATS_ENABLED": "0", "RAY_num_prestart_python_workers": "0"}
    env |= {"RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 << 20), "RAY_AUTH_TOKEN": uuid.uuid4().hex}
    mounts = [f"{folder}:{folder}:ro" for folder in (ray, prefix, FOLDER, f"{HOME}/shims")]
    return cluster.load(vllm_image(for_a_cluster=True)), env, mounts


def ray_nodes(cluster):
    count = "import ray; ray.init('auto'); print(sum(node['Alive'] for node in ray.nodes()))"
    (head,) = (one for one in cluster.head.containers() if one.status == "running")
    return head.exec_run([f"{vllm_prefix()}/bin/python", "-c", count], stderr=False).output.strip()


def test_a_ray_cluster_started_by_hand_comes_back_after_a_study_and_after_a_kill(owner, cluster, with_ray):
    image, env, mounts = with_ray
    options = [f"-e {name}={value}" for name, value in env.items()] + [f"-v {mount}" for mount in mounts]
    head, ray = cluster.head.address, "ray start --block --num-cpus 1"
    scripts = [
        (cluster.head, f"{ray} --head --port 29501 --include-dashboard=false"),
        (cluster.worker, f"{ray} --address={head}:29501"),
        (cluster.head, "vllm serve acme/tiny -tp 2 --max-model-len 4096 --distributed-executor-backend ray"),
    ]
    serve_by_hand(cluster, image, " ".join(options), scripts)
    wait_until(lambda: ray_nodes(cluster) == b"2", within_s=90)

    owner.run(*tune("vllm_node"))

    (trial,) = owner.study().trials
    assert trial.outcome == "measured" and "[worker 1]" in owner.log(0)
    assert not {"VLLM_HOST_IP", "NCCL_SOCKET_IFNAME"} & set(trial.env)
    assert answers(cluster.head) and names(cluster) == [["vllm_node"], ["vllm_node"]]
    wait_until(lambda: ray_nodes(cluster) == b"2")
    assert "one node of a cluster" in owner.run("study", "apply", "--trial", "0", "--yes", exits=2).stderr

    study = owner.spawn("study", "resume", "--trials", "2", "--yes")
    owner.wait_for_trial(1, booted=False)
    study.kill()
    assert not answers(cluster.head)

    wait_until(lambda: answers(cluster.head) and names(cluster) == [["vllm_node"], ["vllm_node"]])
    wait_until(lambda: ray_nodes(cluster) == b"2")


def test_sparkruns_ray_cluster_comes_back_after_a_study_of_its_recipe(owner, cluster, with_ray):
    image, env, mounts = with_ray
    flags = "--distributed-executor-backend ray"
    owner.recipe(flags=flags, container=image, env=env, executor_config={"volumes": mounts})
    name = owner.serve("recipe.yaml")
    wait_until(lambda: answers(cluster.head))
    before = names(cluster)

    owner.run("study", "start", "recipe.yaml", "--pause", name, "--yes", *SHORT)

    assert owner.study().trials[0].outcome == "measured"
    assert answers(cluster.head) and names(cluster) == before
    wait_until(lambda: ray_nodes(cluster) == b"2")
