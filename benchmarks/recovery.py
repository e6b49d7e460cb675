"""End a study that has paused a server in every way and at every phase, and time that server's return.

    python -m benchmarks.recovery kills [--only WORD] [--at-once 4]
    python -m benchmarks.recovery reboot

Both run the real command on real Docker, with the tests' scripted server, and type nothing after the fault. `kills`
runs each case on this machine and over ssh. `reboot` needs root. It runs a Docker daemon of its own in new process,
network and mount namespaces, ends all of that in mid-trial, and starts the daemon again with /tmp and /run empty.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

from autotune.store import find_study
from tests.support.images import scripted_image
from tests.support.owner import BRIEF, Owner, wait_until
from tests.support.sshd import running_sshd
from tests.unattended.conftest import Served, docker

LIMIT_S = 120
BOOT_S = 3
SCRIPT = f"SCRIPTED_SERVER={json.dumps({'boot_s': BOOT_S, 'decode_tps': 300})}"
PHASES = ("preparing", "guarded", "stopping", "boot", "probes", "next trial", "restoring")
# Besides kill -9: a process that stands still, a link that stays down, and --until passing while autotune stands still.
CASES = [
    *((host, "kill -9", phase) for host in ("local", "ssh") for phase in PHASES),
    *(("local", "suspended", "probes"), ("ssh", "suspended", "probes")),
    *(("ssh", "link down", "probes"), ("local", "until", "probes")),
]


def start_server(image: str, *, removes_itself: bool, port: int | None = None) -> Served:
    """Start the owner's container: as eugr's launcher does, or as a service with a restart policy."""
    served = Served()
    served.port = port or served.port
    serve = f"vllm serve acme/tiny --host 127.0.0.1 --port {served.port} --max-model-len 4096"
    options = ("--network", "host", "-e", SCRIPT, "--stop-timeout", "3")
    if removes_itself:
        served.start("--rm", *options, image, "sleep", "infinity").shell(f"nohup {serve} >/tmp/serve.log 2>&1 &")
    else:
        served.start("--restart", "unless-stopped", *options, image, *serve.split())
    return served.ready()


def start_study(owner: Owner, served: Served, *more: str, trials: int = 2) -> subprocess.Popen[str]:
    words = ("study", "start", f"container:{served.name}", *BRIEF, "--pause", served.name, "--trials", str(trials))
    return owner.spawn(*words, *more, "--storage", str(owner.folder / "studies.db"))


def stored(owner: Owner):
    return find_study(None, str(owner.folder / "studies.db"))


def wait_for_phase(phase: str, owner: Owner, served: Served, child: subprocess.Popen[str]) -> None:
    def said(words: str) -> None:
        assert any(words in line for line in child.stdout), f"it never said {words!r}: {child.stderr.read()}"

    def has_trial(number: int, *, booted: bool) -> bool:
        assert child.poll() is None, child.stderr.read()
        return any(trial.number == number and (trial.boot or not booted) for trial in stored(owner).load().trials)

    said("Pausing")
    if phase == "guarded":
        wait_until(lambda: docker("ps", "-q", "--filter", f"label=autotune.guards={served.name}"))
    elif phase == "stopping":
        wait_until(lambda: any(owner.home.rglob("paused.json")))
        time.sleep(0.5)
    elif phase == "boot":
        wait_until(lambda: trials_of(owner))
    elif phase in ("probes", "next trial"):
        wait_until(lambda: has_trial(0, booted=True) if phase == "probes" else has_trial(1, booted=False))
    elif phase == "restoring":
        said("Starting")


def trials_of(owner: Owner) -> list[str]:
    return docker("ps", "-aq", "--filter", f"label=autotune.study={stored(owner).header.uid}").split()


def run_case(number: int, host: str, fault: str, phase: str) -> bool:
    removes_itself = bool(number % 2)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        owner = stack.enter_context(closing(Owner(folder)))
        served = start_server(scripted_image(), removes_itself=removes_itself)
        stack.callback(served.remove)
        more = ["--until", "2999-01-01T07:00"]
        if host == "ssh":
            sshd = stack.enter_context(running_sshd(folder / "sshd"))
            owner.env["PATH"] = sshd.path
            more += ["--host", "spark-a"]
        until = time.time() + 75
        if fault == "until":
            more[1] = datetime.fromtimestamp(until).isoformat()
        child = start_study(owner, served, *more, trials=50 if fault == "until" else 2)
        stack.callback(child.kill)
        wait_for_phase(phase, owner, served, child)
        if fault == "until":
            time.sleep(max(0, until - 40 - time.time()))  # so that --until comes before the lease would end
            wait_until(lambda: trials_of(owner))
        if fault == "link down":
            sshd.stop()
        else:
            child.send_signal(signal.SIGKILL if fault == "kill -9" else signal.SIGSTOP)
        began = until if fault == "until" else time.time()
        # A guard that is still there may yet stop the container, so an answer counts only once it has left.
        answering_since, overlaps = None, False
        while time.time() - began < 2 * LIMIT_S and (served.guards() or not answering_since):
            answering_since = (answering_since or time.time()) if served.answers() else None
            overlaps |= bool(answering_since and trials_of(owner))
            time.sleep(1)
        took_s = (answering_since or time.time()) - began
        servers = docker("top", served.name).count("-m scripted_server vllm serve") if answering_since else 0
        left = len(trials_of(owner)) + len(served.guards()) + len(served.containers()) - 1
    is_right = took_s <= LIMIT_S + BOOT_S and servers == 1 and not overlaps
    kind = "--rm and exec" if removes_itself else "unless-stopped"
    outcome = f"{took_s:4.0f} s  {servers} server  {left} left  {'ok' if is_right else 'FAILED'}"
    print(f"{host:6}{fault:10}{phase:11}{kind:15}{outcome}", flush=True)
    return is_right


def kills(only: str, at_once: int) -> bool:
    scripted_image()
    chosen = [(number, *case) for number, case in enumerate(CASES) if only in " ".join(case)]
    with ThreadPoolExecutor(at_once) as pool:
        return all(list(pool.map(lambda case: run_case(*case), chosen)))


_MACHINE = """
set -e
mount --bind "$1" /mnt; mount -t tmpfs none /tmp; mount -t tmpfs none /run; ip link set lo up
echo '{"data-root": "/mnt/docker", "storage-driver": "vfs", "bridge": "none", "iptables": false}' >/run/daemon.json
dockerd --config-file /run/daemon.json --cgroup-parent /autotune-reboot >>/mnt/log 2>&1 &
exec "$2" -m benchmarks.recovery "$3"
"""


def reboot() -> bool:
    with tempfile.TemporaryDirectory() as disk:
        docker("save", "-o", f"{disk}/image.tar", scripted_image())
        machine = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", _MACHINE, "sh", disk]
        env = {
            name: value for name, value in os.environ.items() if not name.startswith(("DOCKER_", "AUTOTUNE_", "TMP"))
        }
        # When the first process of a namespace ends, the kernel kills all the others, as a power cut would.
        has_failed = any(subprocess.call([*machine, sys.executable, step], env=env) for step in ("before", "after"))
    subprocess.call(["find", "/sys/fs/cgroup", "-depth", "-type", "d", "-path", "*/autotune-reboot*", "-delete"])
    return not has_failed


def _docker_answers() -> bool:
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


def before_the_reboot() -> None:
    wait_until(_docker_answers)
    image = docker("load", "-q", "-i", "/mnt/image.tar").rpartition(" ")[2]
    servers = [start_server(image, removes_itself=bool(port % 2), port=port) for port in (8000, 8001)]
    owner = Owner("/mnt/owner")
    child = start_study(owner, servers[0], "--pause", servers[1].name, trials=50)
    wait_for_phase("probes", owner, servers[0], child)
    assert not any(served.answers() for served in servers)
    os._exit(0)


def after_the_reboot() -> bool:
    began = time.time()
    for port, kind in ((8000, "unless-stopped"), (8001, "--rm and exec")):
        served = Served()
        served.port = port
        wait_until(served.answers, LIMIT_S)
        print(f"{kind}: answers {time.time() - began:.0f} s after Docker was started")
    wait_until(lambda: len(docker("ps", "-aq").split()) == 2, LIMIT_S)
    print(docker("ps", "-a", "--format", "{{.Names}}  {{.Status}}"))
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = {"reboot": reboot, "before": before_the_reboot, "after": after_the_reboot}
    parser.add_argument("test", choices=["kills", *steps], metavar="kills|reboot")
    parser.add_argument("--only", default="", help="the cases whose host, fault or phase has this word")
    parser.add_argument("--at-once", type=int, default=4)
    arguments = parser.parse_args()
    os.environ["AUTOTUNE_IGNORE_CPU_LOAD"] = "1"
    is_right = kills(arguments.only, arguments.at_once) if arguments.test == "kills" else steps[arguments.test]()
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
