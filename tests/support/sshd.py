"""A real sshd on loopback, with keys and a client configuration of its own. Nothing in ~/.ssh is read or written."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.hosts.agent import machine
from tests.support.needs import need

ALIASES = ("spark-a", "spark-b", "spark-c", "spark-d")


class Sshd:
    """`path` is a PATH whose `ssh` knows ALIASES, which all lead to this machine."""

    def __init__(self, folder, remote_env):
        self._folder, self._port, self._process = folder, machine.free_port(), None
        (folder / "bin").mkdir(parents=True)
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{self._port} {(folder / 'host_key.pub').read_text()}")
        # An empty HOME keeps the shell's start-up files, and the user's caches, out of it.
        (folder / "home").mkdir()
        variables = {"HOME": folder / "home", "PATH": os.environ["PATH"], **remote_env}
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self._port}\nHostKey {folder}/host_key\nPidFile none\nStrictModes no\n"
            f"AuthorizedKeysFile {folder}/user_key.pub\nPasswordAuthentication no\nUsePAM no\nPermitUserRC no\n"
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()) + "\n"
        )
        self.config = folder / "ssh_config"
        self.config.write_text(
            f"Host {' '.join(ALIASES)}\n HostName 127.0.0.1\n Port {self._port}\n User {getpass.getuser()}\n"
            f" IdentityFile {folder}/user_key\n IdentitiesOnly yes\n UserKnownHostsFile {folder}/known_hosts\n"
        )
        wrapper = folder / "bin" / "ssh"
        wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {shlex.quote(str(self.config))} "$@"\n')
        wrapper.chmod(0o755)
        self.path = f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}"

    def start(self):
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self._process = subprocess.Popen(
            [_sshd(), "-D", "-f", self._folder / "sshd_config", "-E", self._folder / "log"]
        )
        while self._process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return
            time.sleep(0.02)
        raise RuntimeError((self._folder / "log").read_text())

    def drop_links(self):
        """End every session, as a lost link would, and go on listening."""
        for one in machine.family(self._process.pid):
            if one.pid != self._process.pid and machine.read(f"/proc/{one.pid}/comm", 4) == "sshd":
                with suppress(ProcessLookupError):
                    os.kill(one.pid, signal.SIGKILL)

    def stop(self):
        if self._process.poll() is None:
            self.drop_links()
            self._process.kill()
            self._process.wait()


def _sshd():
    return shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@contextmanager
def running_sshd(folder, **remote_env):
    """`remote_env` is the environment of commands on the far side; its PATH is this process's unless given."""
    need(_sshd() and shutil.which("ssh"), "sshd and ssh")
    server = Sshd(Path(folder), remote_env)
    server.start()
    try:
        yield server
    finally:
        server.stop()
