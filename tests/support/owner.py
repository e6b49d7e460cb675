"""Someone at a terminal: runs the real `autotune` command in a folder, with a scripted `vllm` on PATH."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import pytest

from autotune import cli
from autotune.errors import InputError
from autotune.store import find_study
from tests.support.scripted_server import write_shims

RECIPE = """\
# Notes that the owner wrote.
recipe_version: "1"
name: tiny
model: acme/tiny
container: acme-node
defaults:
  port: 8000  # the owner's port
command: |
  vllm serve acme/tiny --host 0.0.0.0 --port {port} \\
    --max-model-len 4096 --no-enable-prefix-caching
"""
SPACE = """\
kv_cache_dtype: [auto, fp8_e4m3]
prefix_caching: [false, true]
speculative_method:
  none:
  mtp: {num_speculative_tokens: [1, 2]}
"""
BRIEF = ("--space", "space.yaml", "--quick", "--quality", "none", "--workload", "chat")
AS_PROCESS = ("--launcher", "process")


class Owner:
    """MLflow is broken unless `mlflow` is set: importing it fails, which spares every study seconds of work."""

    def __init__(self, folder, *, mlflow=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home = self.folder / "autotune-home"
        self.locks = self.folder / "owner-locks"
        self.boot_record = self.folder / "boots.jsonl"
        self._children = []
        self.env = {
            **os.environ,
            **write_shims(self.folder / "bin"),
            "HOME": str(self.folder),
            "AUTOTUNE_HOME": str(self.home),
            "AUTOTUNE_LOCK_DIR": str(self.locks),
            "HF_HUB_OFFLINE": "1",
        }
        if not mlflow:
            broken = self.write("no-mlflow/mlflow.py", "raise ImportError('MLflow is broken')\n").parent
            self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(broken), os.environ.get("PYTHONPATH")]))
        self.script()
        self.write("recipe.yaml", RECIPE)
        self.write("space.yaml", SPACE)

    def script(self, **behaviour):
        self.write("bin/script.json", json.dumps({"record": str(self.boot_record), **behaviour}))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)
        return self.folder / name

    def spawn(self, *words, cwd=None, env=None):
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "autotune", *map(str, words)],
            cwd=cwd or self.folder,
            env={**self.env, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._children.append(child)
        return child

    def run(self, *words, exits=0, **options):
        return finish(self.spawn(*words, **options), exits)

    def read(self, *words, exits=0):
        """Run a command that only reads a study. It runs in this process, which saves seconds of imports."""
        stdout, stderr = io.StringIO(), io.StringIO()
        with (
            mock.patch.dict(os.environ, self.env),
            chdir(self.folder),
            redirect_stdout(stdout),
            redirect_stderr(stderr),
            pytest.raises(SystemExit) as end,
        ):
            cli.run(list(map(str, words)))
        assert end.value.code == exits, f"exit {end.value.code}\n{stdout.getvalue()}\n{stderr.getvalue()}"
        return subprocess.CompletedProcess(words, exits, stdout.getvalue(), stderr.getvalue())

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def study(self, name=None, storage=None):
        """Read straight from the store, which is quicker than asking the command."""
        with mock.patch.dict(os.environ, AUTOTUNE_HOME=str(self.home)), suppress(InputError):
            return find_study(name, storage).load()
        return None

    def wait_for_trial(self, number, *, booted=True, **where):
        def in_flight():
            study = self.study(**where)
            return study and any(t.number >= number and not t.outcome and (t.boot or not booted) for t in study.trials)

        wait_until(in_flight)

    def boots(self):
        lines = self.boot_record.read_text().splitlines() if self.boot_record.exists() else []
        return [json.loads(line) for line in lines]

    def processes(self):
        """The ids of live processes that descend from this owner's commands, known by their environment."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"AUTOTUNE_LOCK_DIR={self.locks}\0".encode() in (entry / "environ").read_bytes():
                    found.append(int(entry.name))
        return found

    def close(self):
        for child in self._children:
            if child.poll() is None:
                child.terminate()
            child.communicate()
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def finish(child, exits=0):
    stdout, stderr = child.communicate()
    assert child.returncode == exits, f"exit {child.returncode}\n{stdout}\n{stderr}"
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)


def wait_until(condition, within_s=240):
    deadline = time.monotonic() + within_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return result
