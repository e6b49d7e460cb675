"""The pipe to an agent: starts it from its source, and carries calls to it."""

from __future__ import annotations

import json
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from autotune.hosts import agent

PYTHON_ARGUMENTS = ("-I", "-S", "-c", "import sys,json;exec(json.loads(sys.stdin.buffer.readline())) # autotune")
_LOADER = """
import sys, types
if sys.version_info < (3, 9):
    sys.exit("python3 is older than 3.9")
for name, source in {sources!r}:
    module = sys.modules[name] = types.ModuleType(name)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    exec(compile(source, name, "exec"), vars(module))
module.{call}
"""


class Broken(Exception):
    """The agent is gone or silent."""


def source_of(module: str) -> str:
    return files(agent).joinpath(f"{module}.py").read_text(encoding="utf-8")


def program(modules: Sequence[str], call: str) -> str:
    """Return Python source that loads those of the agent's modules, and makes `call` in the last of them."""
    sources = [(name, "") for name in ("autotune", "autotune.hosts", agent.__name__)]
    sources += [(f"{agent.__name__}.{name}", source_of(name)) for name in modules]
    return _LOADER.format(sources=sources, call=call)


class Channel:
    """A running agent, for one thread at a time. It ends when this process does, however: its input closes."""

    def __init__(self, command: Sequence[str], *, silence_s: float | None, timeout_s: float) -> None:
        self._pending = b""
        self._calls = 0
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115 - lives until close()
        # In a session of its own, so that Ctrl-C leaves it there for the cleaning up.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            bufsize=0,
            start_new_session=True,
        )
        try:
            self._write(json.dumps(program(agent.MODULES, f"answer({silence_s!r})")) + "\n")
            self._reply(timeout_s)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def call(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], timeout_s: float
    ) -> dict[str, Any]:
        request = {"module": function.__module__, "function": function.__name__, "args": args, "kwargs": kwargs}
        self._calls += 1
        self._write(f"\n{json.dumps({**request, 'id': self._calls})}\n")
        return self._reply(timeout_s)

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self._complaints.close()

    def _write(self, text: str) -> None:
        assert self._process.stdin
        data = text.encode()
        try:
            while data:
                data = data[self._process.stdin.write(data) :]
        except OSError:
            raise self._broken() from None

    def _reply(self, timeout_s: float) -> dict[str, Any]:
        """Passes over a login shell's greetings, and the replies to calls that were interrupted."""
        assert self._process.stdout
        deadline = time.monotonic() + timeout_s
        while select.select([self._process.stdout], [], [], max(0.0, deadline - time.monotonic()))[0]:
            if not (data := os.read(self._process.stdout.fileno(), 1 << 20)):
                raise self._broken()
            *lines, self._pending = (self._pending + data).split(b"\n")
            for line in lines:
                if line.startswith(b'{"id": %d,' % self._calls):
                    return dict(json.loads(line))
        raise Broken(f"no answer in {timeout_s:.0f} s")

    def _broken(self) -> Broken:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._complaints.seek(0)
        lines = self._complaints.read().decode(errors="replace").strip().splitlines()
        return Broken(" ".join(line.strip() for line in lines[-2:]) or "the connection closed")
