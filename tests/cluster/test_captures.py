"""Which node a failure is laid to, from the logs of real vLLM on two nodes."""

from contextlib import closing
from pathlib import Path

import pytest

from autotune.errors import HostUnavailable, ServerFault
from autotune.hosts.context import HostContext
from autotune.launchers.backend import Ending
from autotune.launchers.log import Log, of_the_head
from autotune.launchers.post_mortem import NodeState, PostMortem
from autotune.records import LaunchOptions
from autotune.secrets import Secrets
from tests.support.commands import VLLM, launch

CAPTURES = Path(__file__).parents[1] / "fixtures/cluster"
KILLED = "the engine's process was killed, with no error of its own"


def trial_log(folder, head, worker):
    with closing(Log(folder / "log", str)) as log:
        log.feed((CAPTURES / f"{head}.log").read_bytes())
        log.feed_from_worker(1, (CAPTURES / f"{worker}.log").read_bytes() if worker else b"")
        return log.text()


def error_of(log, *endings):
    watchdog = {"status": None, "extremes": {}, "lost": False}
    nodes = [NodeState(f"node-{rank}", ending, watchdog, False) for rank, ending in enumerate(endings)]
    context = HostContext("node-0", LaunchOptions(), Secrets())
    return PostMortem(context, launch(VLLM), ServerFault("no reply"), "probe", log, False, nodes, 1).error()


@pytest.mark.parametrize(
    ("head", "worker", "endings", "cause"),
    [
        ("killed-head", "killed-worker", (Ending(0), Ending(0)), f"{KILLED} (on worker 1)"),
        ("killed-worker", "killed-head", (Ending(0), Ending(0)), KILLED),
        ("killed-head", None, (Ending(0), Ending(137)), "the server was killed by SIGKILL (on worker 1)"),
        ("booting-head", "booting-worker", (None, Ending(1)), "Unable to find address for: eth9 (on worker 1)"),
        ("booting-worker", "booting-worker", (Ending(1), Ending(1)), "Unable to find address for: eth9"),
    ],
)
def test_the_cause_is_that_of_the_node_where_it_began(tmp_path, head, worker, endings, cause):
    assert error_of(trial_log(tmp_path, head, worker), *endings).failure.cause.endswith(cause)


@pytest.mark.parametrize(("worker", "ending"), [("killed-head", Ending(0)), (None, None)])
def test_a_lost_connection_that_no_node_explains_is_not_held_against_the_settings(tmp_path, worker, ending):
    error = error_of(trial_log(tmp_path, "killed-head", worker), Ending(0), ending)
    assert isinstance(error, HostUnavailable) and "The nodes lost each other" in str(error)


def test_the_heads_log_is_found_again_among_the_workers_lines(tmp_path):
    log = trial_log(tmp_path, "killed-head", "killed-worker")
    assert of_the_head(log) == (CAPTURES / "killed-head.log").read_text() != log
