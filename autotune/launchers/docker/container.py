"""One trial's container. The server is its main process, so the two end together."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from docker.errors import NotFound

from autotune.containers.replacement import copy_key_files
from autotune.errors import HostUnavailable
from autotune.hosts.agent import jobs
from autotune.hosts.channel import source_of
from autotune.hosts.context import HostContext
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.job import pauses
from autotune.hosts.python_container import empty_image, python_paths
from autotune.launch import Copy, Launch
from autotune.launchers import caches, shell
from autotune.launchers.backend import (
    Attempt,
    Deployment,
    Ending,
    HookFailed,
)
from autotune.launchers.docker.layout import Layout
from autotune.launchers.docker.steps import ContainerShell, LogFollower, mod_folder

RUN_LABEL = "autotune.run"
_GATE = "/.autotune-ready"
_SHELL = re.compile(r"(\S*/)?(ba)?sh( -\w+)*")  # as an entrypoint it runs a script, which the launch was read from


class ContainerMaker(Protocol):
    """What a deployment asks of the backend, which knows the host's Docker and its images."""

    context: HostContext
    dockerd: Dockerd

    def layout(self, launch: Launch) -> Layout: ...
    def image_config(self, launch: Launch) -> dict[str, Any]: ...
    def image_variables(self, launch: Launch) -> dict[str, str]: ...
    def create(
        self, name: str, run: str, image: str | None, layout: Layout, command: Sequence[str], env: Mapping[str, str]
    ) -> None: ...
    def start(self, name: str, layout: Layout) -> bool: ...


def ending_of(dockerd: Dockerd, container: str) -> Ending | None:
    with dockerd.client() as client:
        try:
            state = client.api.inspect_container(container)["State"]
        except NotFound:
            return Ending(lost="its container was removed")
    if state["Status"] in ("removing", "dead"):
        return Ending(lost="its container was removed")
    if state["Running"]:
        return None
    return Ending(state["ExitCode"], state["OOMKilled"])


class DockerDeployment(Deployment):
    """A server's container and its watchdog; with --untrusted, its relay too."""

    def __init__(self, backend: ContainerMaker, attempt: Attempt) -> None:
        super().__init__(backend.context, attempt)
        self._backend, self._dockerd = backend, backend.dockerd
        self._shell = ContainerShell(self._dockerd, attempt.name)
        self._follower = LogFollower(self._dockerd, attempt.name, attempt.log.feed)
        self._relay = f"{attempt.name}-relay"

    def start(self) -> None:
        launch = self.attempt.launch
        self.job.start({"label": f"{RUN_LABEL}={self.attempt.name}", "floor": self.memory_floor()})
        if self.context.options.untrusted:
            start_relay(self._backend, self.attempt, self._relay)
        self._start_container()
        for mod in launch.mods:
            folder = f"/workspace/mods/{PurePosixPath(mod.name).name.removesuffix('.zip')}"
            with mod_folder(Path(mod.path or mod.name)) as source:
                self._shell.copy(source, folder)
            self._step(f"mod {mod.name}", shell.mod_script(folder))
        for number, step in enumerate(launch.pre_exec, 1):
            if isinstance(step, Copy):
                self._shell.copy(Path(step.source), step.dest)
            else:
                self._step(f"pre_exec step {number}", step)
        if launch.mods or launch.pre_exec:
            self._shell.make_folder(_GATE)

    def _step(self, what: str, script: str) -> None:
        self.attempt.log.note(f"Running {what}")
        if self.run_beside(script):
            raise HookFailed(f"{what} failed")

    def _start_container(self) -> None:
        name, launch, port = self.attempt.name, self.attempt.launch, self.attempt.port
        layout, config = self._backend.layout(launch), self._backend.image_config(launch)
        env = layout.env | shell.environment(self.context, launch)
        env |= caches.compiler_limit(self._backend.image_variables(launch) | env)
        self.attempt.log.hide(shell.hidden_values(self.context, env))
        layout.add("--init")
        if self.context.options.untrusted:
            layout.add(f"--network=container:{self._relay}")
        elif not layout.shares_network:
            layout.add(f"--publish=127.0.0.1:{port}:{port}")
        self._backend.create(name, name, launch.image, layout, self._command(config.get("Entrypoint") or []), env)
        if self.context.options.untrusted:
            self._shell.make_folder("/root")  # eugr's recipes expect the weights under it
        elif launch.own_files:
            copy_key_files(self._dockerd, launch.own_files, name)
        if not self._backend.start(name, layout):
            self._start_container()

    def _command(self, entrypoint: list[str]) -> list[str]:
        """Return the container's whole command. It goes through the image's `entrypoint` if the owner's does."""
        launch, wrapper = self.attempt.launch, caches.words_for(self.attempt.cache_folder)
        if launch.mods or launch.pre_exec:
            gate = f"until [ -e {_GATE} ]; do sleep 0.1; done\n"
            return ["bash", "-c", gate + shell.script(launch, wrapper)]
        if launch.style != "docker" or not shell.is_plain(launch):
            return ["bash", "-c", shell.script(launch, wrapper)]
        words = [shell.reveal(self.context, word) if word in launch.shell_words else word for word in launch.argv]
        if "--entrypoint" in dict(launch.docker_flags) or not entrypoint or _SHELL.fullmatch(" ".join(entrypoint)):
            return [*wrapper, *words]
        return [*wrapper, *entrypoint, *words[launch.implied_words :]]

    def copy_log(self, *, to_the_end: bool = False) -> None:
        if to_the_end:
            self._follower.finish(ended=self.ending() is not None)
        else:
            self._follower.keep_following()

    def ending(self) -> Ending | None:
        return ending_of(self._dockerd, self.attempt.name)

    def run_beside(self, script: str) -> int | None:
        try:
            return self._shell.run_as_root(script, self.attempt.log.feed, self.attempt.check)
        except HostUnavailable:
            if ending := self.ending():  # as when the image has no bash
                return ending.status or 1
            raise

    def remove(self, grace_s: float) -> None:
        self._dockerd.remove(self.attempt.name, grace_s)
        if self.context.options.untrusted:
            self._dockerd.remove(self._relay)
        self.job.remove()


def start_relay(backend: ContainerMaker, attempt: Attempt, name: str) -> None:
    """An untrusted trial joins the relay's network, which has no route. It is the host's Python in an empty image."""
    host, account, dockerd = backend.context.host, backend.context.host.account, backend.dockerd
    layout = Layout().add("--network=none", "--hostname=localhost", "--cap-drop=ALL", f"--user={account['uid']}")
    for path in python_paths(host):
        layout.mount(path, path, "ro")
    layout.mount(host.call(jobs.folder_of, attempt.name), "/job")
    command = [account["python"], "-I", "-S", "-c", source_of("relay"), "/job/relay", str(attempt.port)]
    backend.create(name, attempt.name, empty_image(dockerd), layout, command, {})
    with dockerd.client() as client:
        client.api.start(name)
        waits = pauses()
        while not host.call(jobs.hand_over_port, attempt.name, attempt.port):
            if ending_of(dockerd, name):
                reason = client.api.logs(name, tail=1).decode(errors="replace").strip()
                raise HostUnavailable(f"The relay that --untrusted needs did not start on {host}: {reason}")
            attempt.check()
            time.sleep(next(waits))
