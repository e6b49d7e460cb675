import json
import os
import uuid
from contextlib import ExitStack

import pytest

from autotune.hosts.host import open_host
from autotune.launch import Launch
from autotune.launchers import clean_up, open_launcher
from autotune.records import LOCAL, LaunchOptions
from autotune.secrets import Secrets
from tests.support.images import scripted_image
from tests.support.scripted_server import write_shims
from tests.support.sshd import running_sshd


class Bench:
    """One study's launchers, with the scripted server as `vllm` and a home folder of its own."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.home, self.log = folder / "home", folder / "trial.log"
        self.uid, self.said = uuid.uuid4().hex, []

    def open(self, launcher="process", host=LOCAL, secrets=None, **options):
        options = LaunchOptions(launcher, **{"hosts": (host,), **options})
        self.host = self.stack.enter_context(open_host(host))
        where = {"study_uid": self.uid, "state_dir": self.folder}
        self.stack.callback(self._sweep, options, where)
        opened = open_launcher(self.host, options, secrets=Secrets(secrets), say=self.said.append, **where)
        return self.stack.enter_context(opened)

    def _sweep(self, options, where):
        with open_host(LOCAL) as host:
            clean_up(host, LaunchOptions("process" if options.launcher == "process" else "docker"), **where)

    def launch(self, *flags, script=None, env=None, model="org/model", **fields):
        argv = ("vllm", "serve", model, "--host", "0.0.0.0", "--port", "8000", *flags)
        env = {"SCRIPTED_SERVER": json.dumps(script or {}), **(env or {})}
        return Launch(
            **{"engine": "vllm", "style": "eugr", "image": None, "argv": argv, "model": model, **fields}, env=env
        )

    def boxed(self, *flags, **fields):
        return self.launch(*flags, **{"image": scripted_image(), **fields})

    def serve(self, launcher, launch):
        return launcher.serve(launch, trial=1, log=self.log)

    def program(self, name, script):
        (self.folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def cache_model(self, name="org/model", commit="a" * 40):
        repository = self.home / ".cache/huggingface/hub" / f"models--{name.replace('/', '--')}"
        snapshot = repository / "snapshots" / commit
        snapshot.mkdir(parents=True)
        (snapshot / "config.json").write_text('{"model_type": "llama"}')
        (snapshot / "model.safetensors").write_bytes(b"weights")
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return snapshot


@pytest.fixture
def bench(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("PATH", write_shims(tmp_path / "bin")["PATH"])
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "HF_TOKEN", "MAX_JOBS"):
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as stack:
        yield Bench(tmp_path, stack)


@pytest.fixture
def sshd(bench, monkeypatch):
    server = bench.stack.enter_context(running_sshd(bench.folder / "sshd", HOME=bench.home, PATH=os.environ["PATH"]))
    monkeypatch.setenv("PATH", server.path)
    return server
