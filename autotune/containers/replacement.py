"""Makes the replacement of a container that was started with --rm, and so is gone once it stops."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from autotune.containers.containers import OwnersContainer, find_container
from autotune.containers.snapshot import changed_files, image_name, snapshot


def replacement_name(name: str) -> str:
    return f"{name}-paused-by-autotune"


def discard(replacement: OwnersContainer) -> None:
    """Without its volumes, which are the owner's."""
    with replacement.dockerd.client() as client:
        client.api.remove_container(replacement.id)


def make_replacement(container: OwnersContainer) -> OwnersContainer:
    dockerd, name = container.dockerd, replacement_name(container.name)
    if left_over := find_container(dockerd, name):  # by a study that was killed before it stopped the container
        discard(left_over)
    image = snapshot(container, time.time()) if changed_files(container) else image_name(container)
    config = {
        **container.config,
        "Image": image,
        "Entrypoint": container.config.get("Entrypoint") or [""],  # or else the image's would come back
        "HostConfig": _with_named_volumes(container),
    }
    networks = dict(_endpoints(container))
    # Older engines take one network when a container is made, and the others afterwards.
    first = container.host_config["NetworkMode"]
    if first in networks:
        config["NetworkingConfig"] = {"EndpointsConfig": {first: networks.pop(first)}}
    with dockerd.client() as client:
        replacement_id = client.api.create_container_from_config(config, name)["Id"]  # type: ignore[no-untyped-call]
        for network, endpoint in networks.items():
            address = (endpoint["IPAMConfig"] or {}).get("IPv4Address")
            client.api.connect_container_to_network(replacement_id, network, address, aliases=endpoint["Aliases"])
        return OwnersContainer(dockerd, client.api.inspect_container(replacement_id))


def _endpoints(container: OwnersContainer) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, network in container.attrs["NetworkSettings"]["Networks"].items():
        if name not in ("bridge", "host", "none"):
            yield name, {key: network.get(key) for key in ("IPAMConfig", "Aliases", "Links")}


def _with_named_volumes(container: OwnersContainer) -> dict[str, Any]:
    """--rm also removes a volume that has no name of the owner's, unless another container holds it."""
    binds = list(container.host_config.get("Binds") or ())
    mounts = [m for m in container.host_config.get("Mounts") or () if m.get("Source") or m["Type"] != "volume"]
    stated = {bind.split(":")[1].rstrip("/") for bind in binds if ":" in bind} | {
        m["Target"].rstrip("/") for m in mounts
    }
    for mount in container.attrs["Mounts"]:
        if mount["Type"] == "volume" and mount["Destination"] not in stated:
            binds.append(f"{mount['Name']}:{mount['Destination']}{'' if mount['RW'] else ':ro'}")
    return {**container.host_config, "Binds": binds, "Mounts": mounts}
