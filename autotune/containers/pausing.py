"""Stops a container of the owner's so that it can come back whole, and sees that it has.

`docker start` is not enough for two kinds. One that was started with --rm is gone once it stops, so a replacement with
its settings and files is made first. A server that was started by `docker exec` is started that way again. The
starting itself is done on the host, by `hosts/agent/guard.py`.
"""

from __future__ import annotations

import re
import time
from contextlib import suppress

from docker.errors import NotFound

from autotune.containers.containers import RESTART_NOTE, OwnersContainer, ServerProcess, find_container
from autotune.containers.processes import ContainerProcess, ancestors, from_program
from autotune.containers.replacement import make_replacements
from autotune.engines import engine_for
from autotune.errors import AutotuneError, InputError
from autotune.hosts.agent import containers, guard, jobs, machine
from autotune.hosts.agent.guard import Pause
from autotune.hosts.context import lock_path
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.job import pauses
from autotune.launch import Launch

_ANSWER_S = 1800.0  # the largest models that fit a Spark load in some 15 minutes
_SECOND_LOOK_S = 2.0  # a health check has ended by then
# Programs that someone runs beside a server to watch it, and that it does not need.
_ONLOOKER = re.compile(
    r"sleep|tail|tee|cat|less|grep|watch|[hb]?top|nvtop|nvidia-smi|curl|wget|vim?|nano|tmux.*|screen"
)
_INIT = re.compile(r"(.*/)?(docker-init|tini|dumb-init)")
_ON_DEMAND = re.compile(r"(.*/)?(llama-swap|ollama)")  # these start a server only when a request comes


def refuse_unless_restorable(container: OwnersContainer) -> None:
    if obstacle := obstacle_to_restoring(container):
        raise InputError(
            f"--pause {container.name}: {obstacle}. Nothing was stopped. Stop {container} yourself, and give "
            "--on-end the command that starts it again."
        )


def obstacle_to_restoring(container: OwnersContainer) -> str | None:
    """Return why the container would not come back whole if it were stopped, if there is a reason."""
    if container.is_trial:
        return "it is a trial of a study"
    if container.attrs["State"]["Status"] != "running":
        return f"Docker shows it as {container.attrs['State']['Status']}"
    if not container.processes:
        return _unseen_commands(container)
    added = [server for server in container.servers if not container.starts_with_container(server)]
    if added and len(container.servers) > 1:
        return f"it runs {len(container.servers)} servers, which would not all come back"
    is_ray_added = container.ray and not container.starts_with_container(container.ray)
    if (added or is_ray_added) and container.host_config.get("ReadonlyRootfs"):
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
    """Return processes that neither the container nor its server would start again, nor its Ray."""
    processes, others = container.processes, _other_programs(container)
    if ray := container.ray:
        others = [one for one in others if one.session != ray.session and ray not in ancestors(one, processes)]
    return [process for process in others if not container.starts_with_container(process)]


def companions(container: OwnersContainer) -> list[ContainerProcess]:
    """Return the programs that would be missing if the server alone were the container's command."""
    on_demand = [process for process in container.processes if _ON_DEMAND.fullmatch(process.argv[0])]
    return [*on_demand, *(process for process in _other_programs(container) if not _INIT.fullmatch(process.argv[0]))]


def _other_programs(container: OwnersContainer) -> list[ContainerProcess]:
    """Return the processes that are no part of the server, and are not there only to start or watch it."""
    needed = set(container.servers)
    for server in container.servers:
        needed.update(ancestors(server, container.processes))
    server_sessions = {server.session for server in container.servers}

    def is_other(process: ContainerProcess) -> bool:
        if process in needed or process.is_shell or _ONLOOKER.fullmatch(process.argv[0].rpartition("/")[2]):
            return False
        if set(ancestors(process, container.processes)) & set(container.servers):
            return False
        # A worker whose parent has ended is still in its server's session, and younger.
        is_worker = process.session in server_sessions and process.started > container.servers[0].started
        return not (is_worker and process.parent <= 1)

    return list(filter(is_other, container.processes))


def prepare(container: OwnersContainer) -> Pause:
    """Make sure that the container can come back, and return what that will take. It goes on running."""
    refuse_unless_restorable(container)
    dockerd = container.dockerd
    server = container.server() if len(container.servers) <= 1 else None
    address, ports = _listening(container, server)
    replacements = make_replacements(container) if container.host_config.get("AutoRemove") else []
    # A resume also reads the note, for the secrets that a start-up script gave the server.
    if server and server.argv != container.command and not container.host_config.get("ReadonlyRootfs"):
        for holder in replacements or [container]:
            holder.leave_restart_note(server)
    if container.ray and not container.host_config.get("ReadonlyRootfs"):
        for holder in replacements or [container]:
            holder.leave_restart_note(container.as_started(container.ray), guard.RAY_NOTE)
    with dockerd.client() as client:
        running = [one["Id"] for one in client.api.containers()]
    grace_s = container.config.get("StopTimeout")
    return Pause(
        name=container.name,
        id=container.id,
        started_at=container.attrs["State"]["StartedAt"],
        grace_s=10 if grace_s is None or grace_s < 0 else grace_s,  # 10 is Docker's own
        replacements=[replacement.id for replacement in replacements],
        needs_exec=bool(server and container.servers and not server.starts_with_container),
        note=RESTART_NOTE,
        ports=[port for port in ports if health_status(container, address, port) is not None],
        address=address,
        image=container.attrs["Image"],
        command=guard.run_digest(container.attrs),
        running=running,
        folder=dockerd.host.call(jobs.folder_of, f"pause-{container.name}"),
        lock=lock_path(dockerd.host),
        swap=None,
    )


def stop(dockerd: Dockerd, pause: Pause) -> None:
    """Return once the container has stopped, and is gone if it removes itself."""
    with dockerd.client() as client, suppress(NotFound):
        client.api.stop(pause["id"], timeout=pause["grace_s"])
        if pause["replacements"]:
            client.api.wait(pause["id"], timeout=120, condition="removed")
    if dockerd.host.gpu:  # whose driver is slow to give memory back
        dockerd.host.call(guard.note_memory, pause["folder"])


def restarted_error(dockerd: Dockerd, pause: Pause, called: str) -> AutotuneError:
    """Return the error for a pause that did not hold, which names what is likely to have started the container."""
    tags = (dockerd.image(pause["image"]) or {}).get("RepoTags") or []
    found = dockerd.host.call(containers.starter, [pause["name"]])
    found = found or dockerd.host.call(containers.starter, [*tags, *(tag.removesuffix(":latest") for tag in tags)])
    unit, pid, program = found or (None, 0, "")
    if unit:
        who = f"the systemd unit {unit}"
        fix = f"Run `systemctl stop {unit}`, and resume with --on-end 'systemctl start {unit}'"
    else:
        who = f"a loop in process {pid} ({program})" if pid else "a systemd unit with Restart=always, or a script"
        fix = "Stop that and the container, and resume with the command that starts it again as --on-end"
    return AutotuneError(
        f"--pause: {called} was started again during the study, most likely by {who}. Two servers could freeze the "
        f"machine, so the trial's server was removed, and yours is left running. {fix}. Finished trials are kept."
    )


def wait_for_answer(dockerd: Dockerd, pause: Pause, exec_id: str | None) -> str | None:
    """Return the address at which the server answers again; None if it answered at none before."""
    deadline = time.monotonic() + _ANSWER_S
    for wait_s in pauses():
        container = find_container(dockerd, pause["name"])
        if not container or _has_ended(container, pause, exec_id):
            raise AutotuneError(f"its server ended while it was starting. See `docker logs {pause['name']}`")
        statuses = [health_status(container, pause["address"], port) for port in pause["ports"]]
        if all(status is not None and status < 500 for status in statuses):  # 503 while the model loads
            break
        if time.monotonic() > deadline:
            minutes = round(_ANSWER_S / 60)
            raise AutotuneError(
                f"it runs, but has not answered in {minutes} minutes. See `docker logs {pause['name']}`"
            )
        time.sleep(max(wait_s, 0.2))
    assert container
    reached = reached_at(container, pause["address"], pause["ports"][0]) if pause["ports"] else None
    return reached and f"{reached[0]}:{reached[1]}"


def _has_ended(container: OwnersContainer, pause: Pause, exec_id: str | None) -> bool:
    if container.attrs["State"]["Status"] != "running":
        return True
    if exec_id:
        return exec_has_ended(container.dockerd, exec_id)
    is_starting = any(from_program(process.argv) for process in container.processes)  # or still waits for Ray
    return pause["needs_exec"] and container.id in (pause["id"], *pause["replacements"]) and not is_starting


def exec_has_ended(dockerd: Dockerd, exec_id: str) -> bool:
    with dockerd.client() as client:
        state = client.api.exec_inspect(exec_id)
    return not state["Running"] and state["ExitCode"] is not None


def _listening(container: OwnersContainer, server: ServerProcess | None) -> tuple[str, list[int]]:
    """Return where it may answer: at its server's port, or else at those that it publishes."""
    if server is None or any(_ON_DEMAND.fullmatch(process.argv[0]) for process in container.processes):
        published = container.attrs["NetworkSettings"].get("Ports") or {}
        return "", [int(port.partition("/")[0]) for port, bound in published.items() if bound and port.endswith("/tcp")]
    engine = engine_for(server.engine)
    launch = Launch(server.engine, "docker", None, from_program(server.argv), server.env)
    return engine.arguments(launch).text("--host") or "", [engine.port_of(launch)]


def reached_at(container: OwnersContainer, address: str, port: int) -> tuple[str, int] | None:
    """Return the address and port at which the host reaches a server that listens so in the container."""
    settings = container.attrs["NetworkSettings"]
    if container.host_config["NetworkMode"] == "host":
        return _or_loopback(address), port
    if bound := (settings.get("Ports") or {}).get(f"{port}/tcp"):
        return _or_loopback(bound[0]["HostIp"]), int(bound[0]["HostPort"])
    own = (network["IPAddress"] for network in settings["Networks"].values() if network.get("IPAddress"))
    return next(((ip, port) for ip in own), None)


def _or_loopback(address: str) -> str:
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)


def health_status(container: OwnersContainer, address: str, port: int) -> int | None:
    """Return the status with which the server answers at /health; None if it does not answer."""
    reached = reached_at(container, address, port)
    return container.dockerd.host.call(machine.http_status, *reached, "/health") if reached else None
