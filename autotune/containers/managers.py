"""Tells which program manages a container, and so would undo any change that autotune made to it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from autotune.containers.containers import OwnersContainer
from autotune.hosts.agent import containers

_COMPOSE = "com.docker.compose."
_ORCHESTRATORS = {"com.docker.swarm.": "Docker Swarm", "io.kubernetes.": "Kubernetes"}


@dataclass(frozen=True)
class Manager:
    """A program that makes a container from a file of its own."""

    name: str
    file: str  # as a sentence calls it
    command: str | None = None  # that makes the container again


def manager_of(container: OwnersContainer) -> Manager | None:
    inherited = container.image_config.get("Labels") or {}  # an image that Compose has built bears its labels
    labels: Mapping[str, str] = container.config.get("Labels") or {}
    own = [name for name, value in labels.items() if inherited.get(name) != value]
    if any(name.startswith(_COMPOSE) for name in own):
        return _compose(labels)
    if any(name.startswith("sparkrun.") for name in own):
        recipe = shlex.quote(labels.get("sparkrun.recipe", "RECIPE"))
        return Manager("sparkrun", f"the recipe {recipe}", f"sparkrun stop {recipe} && sparkrun run {recipe}")
    for prefix, orchestrator in _ORCHESTRATORS.items():
        if any(name.startswith(prefix) for name in own):
            return Manager(orchestrator, "its manifest")
    if found := container.dockerd.host.call(containers.unit_of, container.name):
        unit, systemctl = shlex.quote(found[0]), "systemctl --user" if found[1] else "sudo systemctl"
        return Manager("systemd", f"the unit {unit}", f"{systemctl} daemon-reload && {systemctl} restart {unit}")
    return None


def _compose(labels: Mapping[str, str]) -> Manager:
    files = list(filter(None, labels.get(f"{_COMPOSE}project.config_files", "").split(",")))
    words = ["docker", "compose"]
    for flag, label in (("-p", "project"), ("--env-file", "project.environment_file")):
        for value in filter(None, labels.get(_COMPOSE + label, "").split(",")):
            words += [flag, value]
    for file in files:
        words += ["-f", file]
    words += filter(None, ("up", "-d", labels.get(f"{_COMPOSE}service")))
    return Manager("Compose", ", ".join(files) or "its Compose file", shlex.join(words))


def dependants(container: OwnersContainer) -> list[str]:
    """Return the running containers that use this one's network, which they would not find in a new one."""
    modes = {f"container:{known_as}" for known_as in (container.name, container.id, container.id[:12])}
    with container.dockerd.client() as client:
        running = client.api.containers()
    return [one["Names"][0].lstrip("/") for one in running if one["HostConfig"].get("NetworkMode") in modes]
