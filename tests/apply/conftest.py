"""An owner's container with the scripted server in it, and a made-up study of that container."""

import json
import subprocess
import uuid
from dataclasses import replace

import pytest

from autotune.records import LaunchOptions, Pins, ProbeOptions
from autotune.sources import open_source
from autotune.sources.snapshots import make_snapshots
from autotune.store import Store
from autotune.study.machine import this_machine
from autotune.study.setup import launch_of
from tests.report import studies
from tests.support.images import need_docker, scripted_image
from tests.unattended.conftest import Served, docker

KEY, TOKEN = "k3y-of-the-owner", "t0ken-of-the-owner"
FP8_TRIAL, MTP_TRIAL = 1, 2  # in `studies.finished`, whose reference passes the check `loops` and fails `json`


class Scripted(Served):
    def __init__(self):
        super().__init__()
        self.argv = ["vllm", "serve", "acme/tiny", "--port", str(self.port), "--max-model-len", "4096"]
        self.argv += ["--no-enable-prefix-caching", "--api-key", KEY]

    def run(self, *options, command=None, rules=()):
        script = json.dumps({"decode_tps": 20_000, "json_damage": True, "rules": rules})
        network = () if "--network" in options else ("--network", "host")
        variables = ("-e", f"SCRIPTED_SERVER={script}", "-e", f"HF_TOKEN={TOKEN}")
        return self.start("--init", *network, *variables, *options, scripted_image(), *(command or self.argv))

    def inspect(self, name=None):
        return json.loads(docker("inspect", name or self.name))[0]

    def serves(self):
        return docker("top", self.name)

    def study(self, trials=slice(None), host="local"):
        """Store a study of this container, in which trial 4 is confirmed to be better."""
        source, _ = open_source(f"container:{self.name}", host=host)
        make_snapshots([source], host, print)
        made_up = studies.finished()
        pins = Pins({source.launch.image: self.inspect(source.launch.image)["Id"]})
        header = replace(
            made_up,
            uid="",
            trials=(),
            sources={"recipe": source},
            pins={host: pins},
            launch=LaunchOptions(hosts=(host,)),
            machine=this_machine(),
            probes=ProbeOptions(made_up.probes.workloads, quick=True),
        )
        stored = Store.open().create(header)
        for trial in made_up.trials[trials]:
            changes = {knob: value for knob, value in trial.settings.items() if knob != "--attention-backend"}
            launch = launch_of(header, changes)
            stored.load()
            boot = trial.boot and replace(trial.boot, context_tokens=4096)
            stored.seal(stored.begin(replace(trial, argv=launch.argv, env=launch.env, image=launch.image, boot=boot)))
        return stored

    def remove(self):
        super().remove()
        for image in docker("images", "-q", f"local/{self.name}-base").split():
            subprocess.run(["docker", "rmi", "-f", image], capture_output=True)


@pytest.fixture
def served():
    need_docker()
    container = Scripted()
    yield container
    container.remove()


@pytest.fixture
def network():
    need_docker()
    made = docker("network", "create", f"owners-{uuid.uuid4().hex[:8]}")
    yield docker("network", "inspect", "-f", "{{.Name}}", made)
    docker("network", "rm", made)
