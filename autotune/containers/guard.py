"""The guard's container, which stays on the host for as long as one of the owner's containers is paused."""

from __future__ import annotations

import json
import time
from typing import cast

from docker.types import LogConfig

from autotune.errors import InputError
from autotune.hosts.agent import containers, guard
from autotune.hosts.agent.guard import Pause
from autotune.hosts.channel import program
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.job import new_name, pauses
from autotune.hosts.python_container import empty_image, python_paths

_GUARDED, _PAUSE = "autotune.guards", "autotune.pause"  # labels: the paused container's name, and its record
_MODULES = ("machine", "containers", "lease", "guard")
_READY_S = 60.0


def start_guard(dockerd: Dockerd, pause: Pause) -> None:
    """Return once a guard watches over the pause, in place of any earlier one."""
    name, earlier = new_name("guard"), _guards(dockerd, pause["name"])
    try:
        _run(dockerd, name, pause)
        _await_ready(dockerd, name, pause)
    except BaseException:
        dockerd.remove(name)
        raise
    for container in earlier:
        dockerd.remove(container)


def guarded_pause(dockerd: Dockerd, name: str) -> Pause | None:
    """Return the record that a guard keeps of that container, whichever study paused it."""
    for container in dockerd.labelled(f"{_GUARDED}={name}"):
        return cast(Pause, json.loads(container["Labels"][_PAUSE]))
    return None


def remove_guard(dockerd: Dockerd, pause: Pause) -> None:
    for container in _guards(dockerd, pause["name"]):
        dockerd.remove(container)
    dockerd.host.call(guard.release, pause["folder"])


def _guards(dockerd: Dockerd, name: str) -> list[str]:
    return [container["Id"] for container in dockerd.labelled(f"{_GUARDED}={name}")]


def _run(dockerd: Dockerd, name: str, pause: Pause) -> None:
    host = dockerd.host
    socket = host.call(containers.socket_path)
    # All of /tmp, because Docker would make the lease's folder as root when it starts the guard after a reboot.
    mounts = ["/tmp:/tmp", f"{socket}:/docker.sock", *(f"{path}:{path}:ro" for path in python_paths(host))]
    source = program(_MODULES, f"watch({pause!r}, {name!r})")
    image = empty_image(dockerd)
    with dockerd.client() as client:
        is_rootless = "name=rootless" in (client.info().get("SecurityOptions") or ())
        client.containers.run(
            image,
            name=name,
            detach=True,
            entrypoint=[host.account["python"], "-I", "-S", "-c", "import os; exec(os.environ['GUARD'])"],
            environment={"GUARD": source, "DOCKER_HOST": "unix:///docker.sock"},
            labels={_GUARDED: pause["name"], _PAUSE: json.dumps(pause)},
            restart_policy={"Name": "always"},
            volumes=mounts,
            user="0" if is_rootless else f"{host.account['uid']}:{host.account['gid']}",
            group_add=[] if is_rootless else [str(group) for group in host.account["groups"]],
            userns_mode="host",
            security_opt=["label=disable"],
            cap_drop=["ALL"],
            network_mode="none",
            init=True,  # so that it ends at once when the host shuts down
            log_config=LogConfig(type="json-file", config={"max-size": "1m"}),
        )


def _await_ready(dockerd: Dockerd, name: str, pause: Pause) -> None:
    deadline = time.monotonic() + _READY_S
    with dockerd.client() as client:
        for wait_s in pauses():
            has_failed = client.api.inspect_container(name)["RestartCount"] or time.monotonic() > deadline
            output = client.api.logs(name).decode(errors="replace")
            if guard.READY in output:
                return
            if has_failed:
                reason = output.strip().rpartition("\n")[2] or "it printed nothing"
                fix = "Stop the container yourself, and give --on-end the command that starts it again"
                if pause.get("swap"):
                    fix = "`autotune study export` gives a script with which you can replace it yourself"
                raise InputError(
                    f"The guard that would start {pause['name']} again does not run on {dockerd.host} ({reason}). "
                    f"Nothing was stopped. {fix}."
                )
            time.sleep(wait_s)
