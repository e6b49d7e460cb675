"""Stop a container of the owner's so that it can come back whole, and bring it back.

`docker start` is not enough for two kinds. One that was started with --rm is gone once it stops, so a twin with its
settings and files is made first. A server that was started by `docker exec` is started that way again.
"""

from __future__ import annotations

import re
import time
from contextlib import suppress
from dataclasses import dataclass

from docker.errors import NotFound

from autotune.containers.containers import OwnersContainer, ServerProcess, find_container
from autotune.containers.processes import ContainerProcess, ancestors, from_program
from autotune.containers.replacement import discard, make_replacement
from autotune.engines import engine_for
from autotune.errors import AutotuneError, InputError
from autotune.hosts.agent import machine
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.host import Host
from autotune.hosts.job import pauses
from autotune.recipes.launch import Launch

_ANSWER_S = 1800.0  # the largest models that fit a Spark load in some 15 minutes
_MEMORY_S = 20.0  # memory that is not back by then is some other program's
_SLACK_GIB = 2.0
_SECOND_LOOK_S = 2.0  # a health check has ended by then
# Programs that someone runs beside a server to watch it, and that it does not need.
_ONLOOKER = re.compile(
    r"sleep|tail|tee|cat|less|grep|watch|[hb]?top|nvtop|nvidia-smi|curl|wget|vim?|nano|tmux.*|screen"
)
_ON_DEMAND = re.compile(r"(.*/)?(llama-swap|ollama)")  # these start a server only when a request comes
# Nobody is attached to a server that is started again, so its output goes to `docker logs` where it may.
_TO_THE_LOG = 'if [ -w "$0" ]; then exec "$@" >>"$0" 2>&1; fi; exec "$@" >/dev/null 2>&1'


@dataclass(frozen=True)
class PausedContainer:
    """What it takes to bring one container back. It holds no secret."""

    name: str
    id: str
    twin_id: str | None
    needs_exec: bool
    ports: tuple[int, ...]  # inside the container; those that answered before
    address: str  # that it listens on, if it shares the host's network


def refuse_unless_restorable(container: OwnersContainer) -> None:
    if obstacle := _obstacle(container):
        raise InputError(
            f"--pause {container.name}: {obstacle}. Nothing was stopped. Stop {container} yourself, and give "
            "--on-end the command that starts it again."
        )


def _obstacle(container: OwnersContainer) -> str | None:
    if container.is_trial:
        return "it is a trial of a study"
    if container.attrs["State"]["Status"] != "running":
        return f"Docker shows it as {container.attrs['State']['Status']}"
    if not container.processes:
        return _unseen_commands(container)
    added = [server for server in container.servers if not container.starts_with_container(server)]
    if added and len(container.servers) > 1:
        return f"it runs {len(container.servers)} servers, which would not all come back"
    if added and container.host_config.get("ReadonlyRootfs"):
        return "its server was started by `docker exec`, and its read-only disk cannot hold how to start it again"
    if strangers := _strangers(container):
        time.sleep(_SECOND_LOOK_S)
        again = find_container(container.dockerd, container.id)
        if again and (lasting := [process for process in strangers if process in again.processes]):
            program = lasting[0].argv[0].rpartition("/")[2]
            return f"{program} (process {lasting[0].pid}) was started in it later, and would not come back"
    return None


def _unseen_commands(container: OwnersContainer) -> str | None:
    with container.dockerd.client() as client:
        running = any(client.api.exec_inspect(one)["Running"] for one in container.attrs.get("ExecIDs") or ())
    return "something runs in it under `docker exec`, and it has no shell to say what" if running else None


def _strangers(container: OwnersContainer) -> list[ContainerProcess]:
    """Processes that neither the container nor its server would start again."""
    needed = set(container.servers)
    for server in container.servers:
        needed.update(ancestors(server, container.processes))
    server_sessions = {server.session for server in container.servers}

    def is_stranger(process: ContainerProcess) -> bool:
        if process in needed or process.is_shell or _ONLOOKER.fullmatch(process.argv[0].rpartition("/")[2]):
            return False
        if set(ancestors(process, container.processes)) & set(container.servers):
            return False
        # A worker whose parent has ended is still in its server's session, and younger.
        is_worker = process.session in server_sessions and process.started > container.servers[0].started
        return not (is_worker and process.parent <= 1) and not container.starts_with_container(process)

    return list(filter(is_stranger, container.processes))


def prepare(container: OwnersContainer) -> PausedContainer:
    """Make sure that it can come back. It goes on running."""
    refuse_unless_restorable(container)
    server = container.server() if len(container.servers) <= 1 else None
    address, ports = _listening(container, server)
    ports = [port for port in ports if _status(container, address, port) is not None]
    twin = make_replacement(container) if container.host_config.get("AutoRemove") else None
    # A resume also reads the note, for the secrets that a start-up script gave the server.
    if server and server.argv != container.command and not container.host_config.get("ReadonlyRootfs"):
        (twin or container).leave_restart_note(server)
    needs_exec = bool(server and container.servers and not server.starts_with_container)
    return PausedContainer(container.name, container.id, twin.id if twin else None, needs_exec, tuple(ports), address)


def stop(dockerd: Dockerd, pause: PausedContainer) -> None:
    """Returns once it has stopped, and is gone if it removes itself. It gets the time to end that its owner set."""
    with dockerd.client() as client, suppress(NotFound):
        grace_s = client.api.inspect_container(pause.id)["Config"].get("StopTimeout")
        client.api.stop(pause.id, timeout=10 if grace_s is None or grace_s < 0 else grace_s)  # 10 is Docker's own
        if pause.twin_id:
            client.api.wait(pause.id, timeout=120, condition="removed")


def available_gib(host: Host) -> float | None:
    """Only where a GPU's driver has memory to give back."""
    memory = host.call(machine.memory) if host.gpu else None
    return memory["available_gib"] if memory else None


def wait_for_memory(host: Host, wanted_gib: float | None) -> None:
    """A server that is started before the last trial's memory is back refuses to start, or gets a smaller cache."""
    deadline = time.monotonic() + _MEMORY_S
    while wanted_gib and (available_gib(host) or wanted_gib) < wanted_gib - _SLACK_GIB and time.monotonic() < deadline:
        time.sleep(0.5)


def start_again(dockerd: Dockerd, pause: PausedContainer) -> str | None:
    """Does only what is left to do. Returns the id of the `docker exec` that runs the server, if it made one."""
    container = _to_start(dockerd, pause)
    with dockerd.client() as client:
        if not container.is_running:
            client.api.start(container.id)
    started = find_container(dockerd, container.id)
    if not started or not started.is_running:
        raise AutotuneError(f"it ended at once. See `docker logs {pause.name}`")
    if not pause.needs_exec or container.id not in (pause.id, pause.twin_id) or started.servers:
        return None
    server = started.restart_note()
    return _exec(started, server) if server else None


def _to_start(dockerd: Dockerd, pause: PausedContainer) -> OwnersContainer:
    """If someone has made a new container of that name meanwhile, it is theirs that serves."""
    named = find_container(dockerd, pause.id) or find_container(dockerd, pause.name)
    twin = find_container(dockerd, pause.twin_id or "")
    if twin and not named:
        with dockerd.client() as client:
            client.api.rename(twin.id, pause.name)
        return twin
    if not named:
        raise AutotuneError("it has been removed meanwhile. Start it as you usually do")
    if twin and twin.id != named.id:
        discard(twin)
    return named


def _exec(container: OwnersContainer, server: ServerProcess) -> str:
    log = "/dev/null" if container.host_config.get("PidMode") else "/proc/1/fd/1"
    with container.dockerd.client() as client:
        made = client.api.exec_create(
            container.id,
            ["sh", "-c", _TO_THE_LOG, log, *server.argv],
            user=server.user,
            environment=dict(server.env),
            workdir=server.folder,
        )
        client.api.exec_start(made["Id"], detach=True)
    return str(made["Id"])


def wait_for_answer(dockerd: Dockerd, pause: PausedContainer, exec_id: str | None) -> str | None:
    """The address at which it answers again; None if it answered at none before."""
    deadline = time.monotonic() + _ANSWER_S
    for wait_s in pauses():
        container = find_container(dockerd, pause.name)
        if not container or _has_ended(container, pause, exec_id):
            raise AutotuneError(f"its server ended while it was starting. See `docker logs {pause.name}`")
        statuses = [_status(container, pause.address, port) for port in pause.ports]
        if all(status is not None and status < 500 for status in statuses):  # 503 while the model loads
            break
        if time.monotonic() > deadline:
            minutes = round(_ANSWER_S / 60)
            raise AutotuneError(f"it runs, but has not answered in {minutes} minutes. See `docker logs {pause.name}`")
        time.sleep(max(wait_s, 0.2))
    assert container
    container.remove_restart_note()
    reached = _reached_at(container, pause.address, pause.ports[0]) if pause.ports else None
    return reached and f"{reached[0]}:{reached[1]}"


def _has_ended(container: OwnersContainer, pause: PausedContainer, exec_id: str | None) -> bool:
    if container.attrs["State"]["Status"] != "running":
        return True
    if exec_id:
        with container.dockerd.client() as client:
            state = client.api.exec_inspect(exec_id)
        return not state["Running"] and state["ExitCode"] is not None
    return pause.needs_exec and container.id in (pause.id, pause.twin_id) and not container.servers


def _listening(container: OwnersContainer, server: ServerProcess | None) -> tuple[str, list[int]]:
    """Where it may answer: at its server's port, or else at those that it publishes."""
    if server is None or any(_ON_DEMAND.fullmatch(process.argv[0]) for process in container.processes):
        published = container.attrs["NetworkSettings"].get("Ports") or {}
        return "", [int(port.partition("/")[0]) for port, bound in published.items() if bound and port.endswith("/tcp")]
    engine = engine_for(server.engine)
    launch = Launch(server.engine, "docker", None, from_program(server.argv), server.env)
    return engine.arguments(launch).text("--host") or "", [engine.port_of(launch)]


def _reached_at(container: OwnersContainer, address: str, port: int) -> tuple[str, int] | None:
    """From the host."""
    settings = container.attrs["NetworkSettings"]
    if container.host_config["NetworkMode"] == "host":
        return _or_loopback(address), port
    if bound := (settings.get("Ports") or {}).get(f"{port}/tcp"):
        return _or_loopback(bound[0]["HostIp"]), int(bound[0]["HostPort"])
    own = (network["IPAddress"] for network in settings["Networks"].values() if network.get("IPAddress"))
    return next(((ip, port) for ip in own), None)


def _or_loopback(address: str) -> str:
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)


def _status(container: OwnersContainer, address: str, port: int) -> int | None:
    reached = _reached_at(container, address, port)
    return container.dockerd.host.call(machine.http_status, *reached, "/health") if reached else None
