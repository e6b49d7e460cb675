"""A real PostgreSQL on loopback, with a cluster of its own that asks for a password."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from autotune.hosts.agent import machine
from tests.support.needs import need

PASSWORD = "pg-pass-8f3a1c"


class Postgres:
    def __init__(self, folder):
        folders = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)), os.environ["PATH"]]
        self._initdb = shutil.which("initdb", path=os.pathsep.join(folders))
        need(self._initdb, "PostgreSQL")
        self._folder, self._port, self._is_up = folder, machine.free_port(), False
        self._user = "postgres" if os.getuid() == 0 else None  # it refuses to run as root
        self.url = f"postgresql://tuner:{PASSWORD}@127.0.0.1:{self._port}/postgres"
        (folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "-U", "tuner", "-A", "scram-sha-256", "--pwfile", folder / "password", "--no-sync")

    def _run(self, program, *words):
        command = [Path(self._initdb).with_name(program), "-D", self._folder / "data", *words]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        if not self._is_up:
            options = f"-p {self._port} -k {self._folder} -c listen_addresses=127.0.0.1 -c fsync=off"
            self._run("pg_ctl", "-w", "-l", self._folder / "log", "-o", options, "start")
        self._is_up = True

    def stop(self):
        if self._is_up:
            self._run("pg_ctl", "-m", "fast", "stop")
        self._is_up = False


@contextmanager
def postgres_server():
    with tempfile.TemporaryDirectory() as name:
        server = Postgres(Path(name))
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def running_postgres():
    """Yields the URL."""
    with postgres_server() as server:
        yield server.url
