"""Two nodes on this machine. Each has its own address, host name, processes, home folder, /tmp, sshd and Docker engine.

A node is a set of namespaces. The switch that joins them is in the head's, so the machine gains only one interface,
which goes with the head. They share the kernel, and so the memory and the CPU. No route leads to the outside.
"""

import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import docker

from autotune.hosts.agent import machine
from tests.support.images import need_docker
from tests.support.needs import need

HOME = "/mnt/home"
# Enough of a GPU for sparkrun to place a job on.
NVIDIA_SMI = """case "$*" in
  *query-gpu=name,driver_version,memory.total*) echo "NVIDIA GB10, 580.95, [N/A]";;
  *compute-apps*) ;;
  *) echo "NVIDIA GB10";;
esac"""
# Takes the GPU, the privileges and the raised limits out of `docker run`, so that any engine can start the container.
MODEST_DOCKER = """words=()
while (($#)); do
  case "$1" in --gpus | --ulimit) shift;; --gpus=* | --ulimit=* | --privileged) ;; *) words+=("$1");; esac
  shift
done
exec %s "${words[@]}"
"""
# The first process of a node. A new /sys shows the node's own interfaces, and keeps the control groups.
_INIT = """set -e
mount --bind "$1" /mnt
mount --rbind /sys/fs/cgroup /mnt/cgroup && mount -t sysfs sysfs /sys && mount --move /mnt/cgroup /sys/fs/cgroup
mount --bind /mnt/hosts /etc/hosts && mount --bind /mnt/resolv.conf /etc/resolv.conf
mount --bind /mnt/tmp /tmp && mount -t tmpfs tmpfs /run && mkdir /run/sshd
hostname "$2" && ip link set lo up
dockerd --config-file /mnt/daemon.json >/mnt/dockerd.log 2>&1 &
/usr/sbin/sshd -D -f /mnt/sshd_config -E /mnt/sshd.log &
wait
"""
_DAEMON = {"data-root": "/mnt/docker", "bridge": "none", "iptables": False, "ip-forward": False, "ip-masq": False}


def sparkrun_program():
    program = os.environ.get("AUTOTUNE_TEST_SPARKRUN") or shutil.which("sparkrun")
    need(program, "sparkrun")
    return program


def _write_programs(folder, scripts):
    folder.mkdir(parents=True)
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)


class Node:
    """`home` is where this machine sees the node's HOME, and `docker` is a client of its engine."""

    def __init__(self, folder, name, address):
        self.folder, self.name, self.address, self.home = folder, name, address, folder / "home"
        self.env = {
            "HOME": HOME,
            "PATH": "/mnt/bin:/usr/sbin:/usr/bin:/sbin:/bin:" + os.environ["PATH"],
            "SPARKRUN_NO_TELEMETRY": "1",
        }

    def start(self):
        namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen(["unshare", *namespaces, "bash", "-c", _INIT, "init", self.folder, self.name])
        deadline = time.monotonic() + 120
        while "API listen on" not in (machine.read(f"{self.folder}/dockerd.log") or ""):
            assert self._process.poll() is None and time.monotonic() < deadline, f"see {self.folder}/dockerd.log"
            time.sleep(0.05)
        self.pid = int(Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text())
        self.docker = docker.DockerClient(f"unix:///proc/{self.pid}/root/run/docker.sock", timeout=180)

    def command(self, script):
        variables = [f"{name}={value}" for name, value in self.env.items()]
        return ["nsenter", "-t", str(self.pid), "-a", f"--wdns={HOME}", "env", "-i", *variables, "bash", "-c", script]

    def run(self, script):
        done = subprocess.run(self.command(script), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def containers(self):
        return self.docker.containers.list(all=True, ignore_removed=True)

    def jobs(self):
        """The names of autotune's jobs, such as a trial's watchdog."""
        return [folder.name for folder in self.folder.glob("tmp/autotune-0/*")]

    def empty(self):
        for container in self.containers():
            container.remove(force=True)

    def close(self):
        try:
            self.empty()
        finally:
            self._process.kill()  # and so every process of the node
            self._process.wait()


class Cluster:
    """`path` is a PATH whose `ssh` and `sparkrun` reach the nodes, by name or by address."""

    def __init__(self, folder):
        self._link = f"autotune{os.getpid()}"
        self._network = f"198.18.{os.getpid() % 256}"  # set aside for tests by RFC 2544
        names = ("spark-a", "spark-b")
        self.nodes = [Node(folder / name, name, f"{self._network}.{at}") for at, name in enumerate(names, 2)]
        self.head, self.worker = self.nodes
        self.hosts = tuple(node.address for node in self.nodes)
        self.path = f"{folder}/bin{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        self._give_programs(folder, folder, {})
        for node in self.nodes:
            self._furnish(node, folder / "key")

    def _give_programs(self, folder, seen_as, more):
        (folder / "known_hosts").write_text(f"* {(folder / 'key.pub').read_text()}")
        (folder / "ssh_config").write_text(
            "".join(f"Host {node.name}\n HostName {node.address}\n" for node in self.nodes)
            + f"Host *\n IdentityFile {seen_as}/key\n IdentitiesOnly yes\n UserKnownHostsFile {seen_as}/known_hosts\n"
            + " KexAlgorithms curve25519-sha256\n"  # the default takes ten times the CPU, and sparkrun connects often
        )
        programs = {name: f'exec {shutil.which(name)} -F {seen_as}/ssh_config "$@"' for name in ("ssh", "scp")}
        programs["sparkrun"] = f'exec {sparkrun_program()} "$@"'
        programs |= dict.fromkeys(("git", "sudo"), "exit 1")  # it would clone its registries, and drop the page cache
        _write_programs(folder / "bin", programs | more)

    def _furnish(self, node, key):
        for name in ("home", "tmp", "cgroup"):
            (node.folder / name).mkdir(parents=True)
        (node.folder / "tmp").chmod(0o1777)
        for file in (key, key.with_suffix(".pub")):
            shutil.copy(file, node.folder)
        # sparkrun's Ray workers need NODE_IP, which it sets only where it finds an RDMA card.
        own_address = f'[ "$1" != run ] || set -- run -e NODE_IP={node.address} "${{@:2}}"\n'
        hardware = {"nvidia-smi": NVIDIA_SMI, "docker": own_address + MODEST_DOCKER % shutil.which("docker")}
        self._give_programs(node.folder, "/mnt", hardware)
        names = "".join(f"{one.address} {one.name}\n" for one in self.nodes)
        (node.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (node.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")  # so that other names fail at once
        (node.folder / "daemon.json").write_text(json.dumps(_DAEMON))
        (node.folder / "sshd_config").write_text(
            "HostKey /mnt/key\nAuthorizedKeysFile /mnt/key.pub\nStrictModes no\nPasswordAuthentication no\nUsePAM no\n"
            "Subsystem sftp internal-sftp\nSetEnv " + " ".join(f'"{k}={v}"' for k, v in node.env.items()) + "\n"
        )

    def connect(self):
        head, worker, link = self.head, self.worker, self._link
        ip = f"""ip link add {link} type veth peer name uplink netns {head.pid}
            ip link add name worker netns {head.pid} type veth peer name eth0 netns {worker.pid}
            ip address add {self._network}.1/24 dev {link} && ip link set {link} up"""
        subprocess.run(["bash", "-ec", ip], check=True)
        head.run("ip link add eth0 type bridge && for end in uplink worker; do ip link set $end master eth0 up; done")
        for node in self.nodes:
            node.run(f"ip address add {node.address}/24 dev eth0 && ip link set eth0 up")
            node.run("ip route add default dev eth0")  # by which sparkrun finds the interface

    @contextmanager
    def worker_unplugged(self):
        self.head.run("ip link set worker down")
        try:
            yield
        finally:
            self.head.run("ip link set worker up")

    def load(self, image):
        """Copy an image of this machine's engine to both nodes, and return its name."""
        lacking = [node for node in self.nodes if not node.docker.images.list(image)]
        packed = b"".join(need_docker().images.get(image).save(named=image)) if lacking else b""
        for node in lacking:
            node.docker.images.load(packed)
        return image


@contextmanager
def running_cluster(folder):
    need_docker()
    programs = ("dockerd", "/usr/sbin/sshd", "ssh", "ip", "rsync", "unshare", "nsenter")
    need(os.getuid() == 0 and all(map(shutil.which, programs)), f"root, and {', '.join(programs)}")
    cluster = Cluster(Path(folder))
    with ExitStack() as stack:
        for node in cluster.nodes:
            stack.enter_context(closing(node)).start()
        cluster.connect()
        yield cluster
