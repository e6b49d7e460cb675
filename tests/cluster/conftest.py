"""An owner with a laptop and two nodes. One test runs with all the others; `make test-cluster` runs the rest."""

import json
import shutil
import subprocess
from contextlib import closing

import pytest
import yaml

from tests.support.cluster import running_cluster
from tests.support.images import scripted_image
from tests.support.owner import Owner

REPOSITORY = ".cache/huggingface/hub/models--acme--tiny"


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if item.get_closest_marker("slow_cluster")]
    if slow and "slow_cluster" not in config.option.markexpr:
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def two_nodes(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("nodes")) as cluster:
        yield cluster


@pytest.fixture
def cluster(two_nodes):
    """Both nodes have the scripted server's image and the model acme/tiny, and nothing runs."""
    two_nodes.load(scripted_image())
    for node in two_nodes.nodes:
        shutil.rmtree(node.home / REPOSITORY, ignore_errors=True)
        cache_model(node)
    yield two_nodes
    for node in two_nodes.nodes:
        node.empty()


def cache_model(node, commit="a" * 40, weights=b"weights"):
    snapshot = node.home / REPOSITORY / "snapshots" / commit
    snapshot.mkdir(parents=True, exist_ok=True)
    (snapshot / "config.json").write_text('{"model_type": "llama"}')
    (snapshot / "model.safetensors").write_bytes(weights)
    (node.home / REPOSITORY / "refs").mkdir(exist_ok=True)
    (node.home / REPOSITORY / "refs/main").write_text(commit)


class ClusterOwner(Owner):
    """They have told sparkrun of their cluster."""

    def __init__(self, folder, cluster):
        super().__init__(folder)
        self.cluster = cluster
        self.env |= {"PATH": cluster.path, "AUTOTUNE_LOCK_DIR": "/tmp/autotune-locks"}
        for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
            self.env.pop(name, None)
        self.sparkrun("cluster", "create", "lab", "--hosts", ",".join(cluster.hosts), "--default")
        self.write("space.yaml", "speculative_method: {none: null, mtp: {num_speculative_tokens: 2}}\n")
        self.recipe()

    def recipe(self, *rules, flags="", **fields):
        recipe = {
            "recipe_version": "2",
            "model": "acme/tiny",
            "runtime": "vllm",
            "container": scripted_image(),
            "min_nodes": 2,
            "defaults": {"port": 8000, "tensor_parallel": 2},
            "env": {"SCRIPTED_SERVER": json.dumps({"rules": rules})},
            "command": f"vllm serve acme/tiny --port {{port}} -tp {{tensor_parallel}} --max-model-len 4096 {flags}",
        }
        self.write("recipe.yaml", yaml.safe_dump(recipe | fields))

    def sparkrun(self, *words):
        done = subprocess.run(["sparkrun", *words], cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def serve(self, recipe):
        """Start a server as they usually do, and return the name of its head's container."""
        self.sparkrun("run", recipe, "--no-ready-wait", "--no-sync-tuning", "--trust", "--offline", "--no-dashboard")
        (container,) = self.cluster.head.containers()
        return container.name

    def log(self, number):
        (path,) = self.home.glob(f"studies/*/logs/trial-{number:03}.log")
        return path.read_text()


@pytest.fixture
def owner(tmp_path, cluster):
    with closing(ClusterOwner(tmp_path, cluster)) as someone:
        yield someone


def answers(node, port=8000):
    probe = f"from urllib.request import urlopen; urlopen('http://127.0.0.1:{port}/health', timeout=5)"
    return subprocess.run(node.command(f'python3 -S -c "{probe}"'), capture_output=True).returncode == 0


def in_service(cluster):
    """Whether a trial has booted, as each node's watchdog has been told."""
    return all(any(node.folder.glob("tmp/autotune-0/*/ready")) for node in cluster.nodes)


def is_clear(cluster):
    return not any(node.containers() or node.jobs() for node in cluster.nodes)


def kill_in(container, *, named):
    """Send SIGKILL to the container's processes that have a word in their command line that begins so."""
    script = 'for p in /proc/[0-9]*; do grep -qz "^$NAMED" $p/cmdline && kill -9 ${p#/proc/}; done'
    container.exec_run(["bash", "-c", script], environment={"NAMED": named})
