"""A container of the owner's, and the server in it, as Docker shows them now."""

from __future__ import annotations

import io
import json
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from docker.errors import APIError, NotFound

from autotune.containers.processes import (
    ContainerProcess,
    ancestors,
    from_program,
    list_processes,
    ray_words,
    server_words,
    surroundings,
)
from autotune.errors import InputError
from autotune.hosts.agent.guard import RAY_NOTE
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.host import open_host
from autotune.recipes.programs import engine_of
from autotune.spelling import did_you_mean

_TRIAL_LABEL = "autotune.study"
# How to start a paused server again. It may hold secrets, so it is kept in the container that they came from.
RESTART_NOTE = "/.autotune-restart.json"


@dataclass(frozen=True)
class ServerProcess:
    """All that it takes to start a server in its container."""

    argv: tuple[str, ...]
    env: Mapping[str, str]
    folder: str
    user: str  # empty for the image's own
    starts_with_container: bool  # or else someone started it later, as by `docker exec`

    @property
    def engine(self) -> str:
        return engine_of(from_program(self.argv)) or ""


@dataclass(frozen=True)
class RunningServer:
    """A line in the list of a host's servers."""

    container: str
    argv: tuple[str, ...]  # split at spaces, so fit for showing only


class OwnersContainer:
    """One look at a container. `attrs` is what `docker inspect` prints."""

    def __init__(self, dockerd: Dockerd, attrs: Mapping[str, Any]) -> None:
        self.dockerd, self.attrs = dockerd, attrs
        self.id: str = attrs["Id"]
        self.name: str = attrs["Name"].lstrip("/")
        self.config: Mapping[str, Any] = attrs["Config"]
        self.host_config: Mapping[str, Any] = attrs["HostConfig"]
        self.is_running: bool = attrs["State"]["Running"]

    def __str__(self) -> str:
        return self.name if self.dockerd.host.is_local else f"{self.name} on {self.dockerd.host}"

    @property
    def is_trial(self) -> bool:
        return bool((self.config.get("Labels") or {}).get(_TRIAL_LABEL))

    @property
    def command(self) -> tuple[str, ...]:
        return (*(self.config.get("Entrypoint") or ()), *(self.config.get("Cmd") or ()))

    @cached_property
    def image_config(self) -> Mapping[str, Any]:
        return (self.dockerd.image(self.attrs["Image"]) or {}).get("Config") or {}

    @cached_property
    def processes(self) -> list[ContainerProcess]:
        if self.attrs["State"]["Status"] != "running":
            return []
        return list_processes(self.dockerd, self.id, shares_table=bool(self.host_config.get("PidMode")))

    @cached_property
    def servers(self) -> list[ContainerProcess]:
        """Without the workers that they forked."""
        found = [process for process in self.processes if server_words(process.argv)]
        return [process for process in found if not set(ancestors(process, self.processes)) & set(found)]

    @cached_property
    def ray(self) -> ContainerProcess | None:
        return next((process for process in self.processes if ray_words(process.argv)), None)

    def starts_with_container(self, process: ContainerProcess) -> bool:
        """`docker exec` gives each command a session of its own, and a start-up script keeps to the container's."""
        is_typed = any(one.is_prompt for one in ancestors(process, self.processes))
        return not is_typed and process.session == self.processes[0].session

    def server(self) -> ServerProcess | None:
        """What serves in it; or, if autotune has paused it, what did."""
        if len(self.servers) > 1:
            raise InputError(
                f"The container {self} runs {len(self.servers)} servers, and autotune tunes one. "
                "Stop the others, or give the file that starts the one to tune."
            )
        if engine_of(self.command):
            env = variables_of(self.config)
            return ServerProcess(self.command, env, self.config["WorkingDir"], self.config["User"], True)
        if not self.servers:
            return self.restart_note()
        return self.as_started(self.servers[0])

    def as_started(self, process: ContainerProcess) -> ServerProcess:
        """Return what it takes to start this process again, which is a server or Ray."""
        found = surroundings(self.dockerd, self.id, process)
        if found is None:
            raise InputError(
                f"The environment of the server in {self} (process {process.pid}) cannot be read. "
                "If it is still running, give the file that starts it instead."
            )
        user = self.config["User"] if process.user == self.processes[0].user else process.user
        argv = server_words(process.argv) or ray_words(process.argv) or ()
        return ServerProcess(argv, found[1], found[0], user, self.starts_with_container(process))

    def leave_restart_note(self, server: ServerProcess, path: str = RESTART_NOTE) -> None:
        data, packed = json.dumps(asdict(server)).encode(), io.BytesIO()
        entry = tarfile.TarInfo(path.lstrip("/"))
        entry.size, entry.mode = len(data), 0o600
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.addfile(entry, io.BytesIO(data))
        with self.dockerd.client() as client:
            client.api.put_archive(self.id, "/", packed.getvalue())

    def remove_restart_note(self) -> None:
        if notes := [path for path in (RESTART_NOTE, RAY_NOTE) if self.restart_note(path)]:
            with self.dockerd.client() as client:
                client.api.exec_start(client.api.exec_create(self.id, ["rm", "-f", *notes], user="0")["Id"])

    def restart_note(self, path: str = RESTART_NOTE) -> ServerProcess | None:
        with self.dockerd.client() as client:
            try:
                chunks, _ = client.api.get_archive(self.id, path)
            except NotFound:
                return None
            with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
                fields = json.load(archive.extractfile(path.lstrip("/")) or io.BytesIO())
        return ServerProcess(**{**fields, "argv": tuple(fields["argv"])})


def variables_of(config: Mapping[str, Any]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in config.get("Env") or ())
    return {name: value for name, equals, value in pairs if equals}


@contextmanager
def open_docker(host: str) -> Iterator[Dockerd]:
    with open_host(host) as machine, closing(Dockerd(machine)) as dockerd:
        yield dockerd


def find_container(dockerd: Dockerd, name: str) -> OwnersContainer | None:
    """By its name or its id. Docker also takes any first letters of an id, which `db` or `a1` could be by chance."""
    if not name or "/" in name:
        return None
    with dockerd.client() as client:
        try:
            found = OwnersContainer(dockerd, client.api.inspect_container(name))
        except NotFound:
            return None
    return found if name in (found.name, found.id, found.id[:12]) else None


def no_such_container(dockerd: Dockerd, name: str) -> str:
    with dockerd.client() as client:
        names = [one["Names"][0].lstrip("/") for one in client.api.containers()]
    return (
        f"there is no container named {name!r} on {dockerd.host}.{did_you_mean(name, names)} "
        "`autotune study plan` lists the servers that are running."
    )


def running_servers(dockerd: Dockerd) -> list[RunningServer]:
    """Those of the owner's. Nothing is run in any container."""
    found = []
    with dockerd.client() as client:
        for container in client.api.containers():
            if (container["Labels"] or {}).get(_TRIAL_LABEL):
                continue
            with suppress(APIError):  # it has ended meanwhile
                rows = client.api.top(container["Id"], ps_args="-ww -o pid,args")["Processes"] or ()
                argv = next(filter(None, (server_words(row[-1].split()) for row in rows)), None)
                if argv:
                    found.append(RunningServer(container["Names"][0].lstrip("/"), from_program(argv)))
    return sorted(found, key=lambda server: server.container)
