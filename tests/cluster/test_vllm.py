"""Real vLLM on the CPU, at tensor parallel 2 across two nodes, by its own --nnodes and through real sparkrun."""

import pytest

from tests.cluster.conftest import answers, is_clear, kill_in
from tests.support.owner import wait_until
from tests.support.vllm import SPLIT_MODEL, cache_split_model, vllm_image, vllm_prefix

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.slow_cluster, pytest.mark.timeout(3600)]
COMMAND = (
    f"vllm serve {SPLIT_MODEL} --port {{port}} --tensor-parallel-size {{tensor_parallel}} "
    "--max-model-len 512 --kv-cache-memory-bytes 256M --dtype float32 --enforce-eager"
)
SHORT = ("--space", "space.yaml", "--quick", "--workload", "code", "--concurrency", "1", "--quality", "none", "--yes")
BOOT_S = 600


@pytest.fixture(scope="module")
def image(two_nodes):
    cache_split_model([node.home for node in two_nodes.nodes])
    return two_nodes.load(vllm_image(for_a_cluster=True))


def write_recipe(owner, image, before=""):
    config = {"volumes": [f"{vllm_prefix()}:{vllm_prefix()}:ro"]}
    owner.recipe(model=SPLIT_MODEL, container=image, env={}, executor_config=config, command=before + COMMAND)
    owner.write("space.yaml", "speculative_method: {none: null, ngram: {num_speculative_tokens: 3}}\n")


def test_a_serving_cluster_is_paused_tuned_and_brought_back_and_its_export_runs(owner, cluster, image):
    write_recipe(owner, image)
    name = owner.serve("recipe.yaml")
    wait_until(lambda: answers(cluster.head), BOOT_S)

    owner.run("study", "start", f"container:{name}", "--pause", name, "--launcher", "sparkrun", "--trials", "2", *SHORT)

    shown = owner.json("study", "show")
    assert [trial["outcome"] for trial in shown["trials"]] == ["measured", "measured"] and shown["verdict"]
    assert "[worker 1] (Worker_TP1" in owner.log(1)
    assert answers(cluster.head) and all(len(node.containers()) == 1 for node in cluster.nodes)

    owner.run("study", "export", "--trial", "1", "-o", "tuned.yaml")
    for node in cluster.nodes:
        node.empty()
    owner.serve("tuned.yaml")
    wait_until(lambda: answers(cluster.head), BOOT_S)
    assert b"method='ngram'" in cluster.head.containers()[0].exec_run("cat /tmp/sparkrun_serve.log").output


def test_a_worker_that_crashes_at_boot_gives_the_cause(owner, cluster, image):
    write_recipe(owner, image, 'test "$HOSTNAME" = spark-a || export GLOO_SOCKET_IFNAME=eth9; ')
    owner.run("study", "start", "recipe.yaml", "--trials", "1", *SHORT, exits=1)
    cause = owner.study().trials[0].cause
    assert "eth9" in cause and cause.endswith("(on worker 1)")
    assert is_clear(cluster)


def test_a_worker_that_is_killed_in_service_gives_the_cause_and_a_killed_study_leaves_nothing(owner, cluster, image):
    write_recipe(owner, image)
    study = owner.spawn("study", "start", "recipe.yaml", "--trials", "1", *SHORT)
    wait_until(lambda: (found := owner.study()) and found.trials and found.trials[0].boot, BOOT_S)
    kill_in(cluster.worker.containers()[0], named="VLLM::Worker")
    study.communicate()
    assert owner.study().trials[0].cause == "the engine's process was killed, with no error of its own (on worker 1)"

    study = owner.spawn("study", "resume", "--trials", "2")
    wait_until(lambda: any("VLLM::Worker" in str(one.top()) for one in cluster.worker.docker.containers.list()), BOOT_S)
    study.kill()
    wait_until(lambda: is_clear(cluster), within_s=120)
