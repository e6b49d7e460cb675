"""Kill `study apply` and its --undo after each of their steps, and see that exactly one server is left running.

It needs Docker, and uses the tests' scripted server. From the repository's root: `python -m benchmarks.apply_kills`.
The guard's lease is ended early after each kill; with --wait it runs out by itself, which takes a minute each time.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile

from autotune.hosts.agent import lease
from tests.apply.conftest import Scripted
from tests.support.owner import wait_until
from tests.unattended.conftest import docker

APPLY, UNDO = ["study", "apply", "--trial", "1", "--yes"], ["study", "apply", "--undo"]
# Functions of `containers/swap.py`, in the order in which they run. Removing the guard makes the swap final.
STEPS = ("pausing.prepare", "start_guard", "pausing.stop", "pausing.reached_at", "wait_until_healthy", "remove_guard")
KILLED_AFTER = """
import os, sys
from autotune import cli
from autotune.containers import swap
step = swap.{step}
def step_then_kill(*args, **kwargs):
    result = step(*args, **kwargs)
    if "{step}" != "pausing.reached_at" or sys._getframe(1).f_code.co_name == "wait_until_healthy":
        os.kill(os.getpid(), 9)
    return result
swap.{step} = step_then_kill
cli.run(sys.argv[1:])
"""


def start(kind):
    served = Scripted()
    if kind == "plain":
        return served.run("--restart", "always")
    served.run("--rm", command=["sleep", "infinity"])
    docker("exec", "-d", served.name, "bash", "-c", f"{shlex.join(served.argv)} >/tmp/serve.log 2>&1; true")
    return served


def kill_after(step, words, served, *, waits):
    """Return whether the server that runs in the end is the tuned one."""
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER.format(step=step), *words], capture_output=True)
    assert killed.returncode == -9, killed.stderr.decode()
    for guard in () if waits else served.guards():
        pause = json.loads(served.inspect(guard)["Config"]["Labels"]["autotune.pause"])
        lease.renew(f"{pause['folder']}/lease", -1)
    wait_until(lambda: not served.guards())
    served.ready()
    assert docker("ps", "--filter", f"label={served.label}", "--format", "{{.Names}}").split() == [served.name]
    return "fp8" in served.serves()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wait", action="store_true")
    waits = parser.parse_args().wait
    for kind in ("plain", "--rm and exec"):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(AUTOTUNE_HOME=folder, AUTOTUNE_LOCK_DIR=folder)
            served = start(kind)
            try:
                served.ready().study(slice(2))
                policy = served.inspect()["HostConfig"]["RestartPolicy"]
                for words in (APPLY, UNDO):
                    for step in STEPS:
                        is_tuned = kill_after(step, words, served, waits=waits)
                        command, server = "apply" if words is APPLY else "undo", "tuned" if is_tuned else "earlier"
                        print(f"{kind}: {command} killed after {step}: the {server} server runs", flush=True)
                        assert is_tuned == ((words is APPLY) == (step == STEPS[-1]))
                        assert served.inspect()["HostConfig"]["RestartPolicy"] == policy
                print(f"{kind}: containers at the end: {', '.join(served.containers())}")
            finally:
                served.remove()


if __name__ == "__main__":
    main()
