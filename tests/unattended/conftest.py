"""An owner's containers, with real llama.cpp in them."""

import shlex
import subprocess
import uuid
from contextlib import suppress

import httpx
import pytest

from autotune.hosts.agent import machine
from tests.support.images import need_docker
from tests.support.llama import llama_image, model_file
from tests.support.owner import wait_until


def docker(*words):
    return subprocess.run(["docker", *map(str, words)], check=True, capture_output=True, text=True).stdout.strip()


class Served:
    """One container of the owner's. Whatever takes its place bears its label too."""

    def __init__(self):
        self.name, self.port = f"owners-{uuid.uuid4().hex[:8]}", machine.free_port()
        self.label = f"test.owner={self.name}"
        self.argv = [
            "llama-server",
            "-m",
            f"/models/{model_file().name}",
            "--host",
            "127.0.0.1",
            "--port",
            str(self.port),
        ]
        self.argv += ["-t", "1", "-c", "2048", "--offline", "--no-ui", "--cache-ram", "0"]

    def start(self, *words, twin_of=None):
        """The variable keeps a test that runs beside this one from taking the container for a copy of its own."""
        own = ("--name", self.name, "--label", self.label, "-e", f"OWNER={(twin_of or self).name}")
        self.id = docker("run", "-d", *own, "--stop-timeout", "1", *words)
        return self

    def run(self, *options, command=None):
        models = f"{model_file().parent}:/models:ro"
        return self.start("--network", "host", "-v", models, *options, llama_image(), *(command or self.argv))

    def run_as_eugr_does(self, *arguments, exports=""):
        """A container that sleeps and removes itself, a mod, and then the server under `docker exec`."""
        self.run("--rm", "-v", "/scratch", command=["sleep", "infinity"])
        self.shell("mkdir -p /mods/fix && echo patched > /mods/fix/file && echo kept > /scratch/file")
        script = f"cd /mods/fix; {exports} {shlex.join([*self.argv, *arguments])} >/tmp/serve.log 2>&1; true"
        docker("exec", "-d", self.name, "bash", "-c", script)
        return self.ready()

    def shell(self, script):
        return docker("exec", self.name, "bash", "-c", script)

    def answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self.port}/health", trust_env=False).is_success
        return False

    def ready(self):
        wait_until(self.answers)
        return self

    def containers(self):
        return docker("ps", "-a", "--filter", f"label={self.label}", "--format", "{{.Names}}").split()

    def guards(self):
        return docker("ps", "-aq", "--filter", f"label=autotune.guards={self.name}").split()

    def remove(self):
        for container in [*self.guards(), *self.containers()]:
            subprocess.run(["docker", "rm", "-fv", container], capture_output=True)
        for image in docker("images", "-q", f"local/{self.name}-snapshot").split():
            subprocess.run(["docker", "rmi", "-f", image], capture_output=True)


@pytest.fixture
def served():
    need_docker()
    made = []

    def make():
        made.append(Served())
        return made[-1]

    yield make
    for one in made:
        one.remove()
