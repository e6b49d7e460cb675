"""Makes the replacement of a container that was started with --rm, and so is gone once it stops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from autotune.containers.changed_files import changes_of, deleted, read_changes, read_path, write_entries
from autotune.containers.containers import OwnersContainer, find_container
from autotune.containers.snapshot import image_name, make_image, new_image_name, repository_of
from autotune.hosts.dockerd import Dockerd
from autotune.launch import OwnFiles

_BASE = "base"


def replacement_name(name: str) -> str:
    return f"{name}-paused-by-autotune"


def find_or_replacement(dockerd: Dockerd, name: str) -> OwnersContainer | None:
    """Return the container of this name, or the one that waits to replace it while it is paused."""
    return find_container(dockerd, name) or find_container(dockerd, replacement_name(name))


def base_images(dockerd: Dockerd, name: str) -> list[str]:
    """Return the images that were made for the replacements of the container of this name."""
    with dockerd.client() as client:
        return [tag for image in client.api.images(repository_of(name, _BASE)) for tag in image["RepoTags"] or ()]


def copy_key_files(dockerd: Dockerd, files: OwnFiles, container: str) -> None:
    """Give a new container the key files that its server reads, from the owner's container if that is still there."""
    if files.key_files and (owners := find_or_replacement(dockerd, files.container)):
        write_entries(dockerd, container, (entry for path in files.key_files for entry in read_path(owners, path)))


def discard(replacement: OwnersContainer) -> None:
    """Remove it, but not its volumes, which are the owner's."""
    with replacement.dockerd.client() as client:
        client.api.remove_container(replacement.id)


def make_replacements(container: OwnersContainer) -> list[OwnersContainer]:
    """Create two containers with the same settings, volumes and files, and start neither.

    The second is a spare without --rm: when Docker starts after a reboot, it deletes every container that has --rm.
    The changed files go into the new containers themselves, so that the tokens come back and no image holds them. Only
    deletions need an image, since nothing can be deleted in a container that does not run.
    """
    changes = {} if container.host_config.get("ReadonlyRootfs") else changes_of(container)
    image = image_name(container)
    if removed := deleted(changes):
        image = new_image_name(container.name, _BASE)
        make_image(container, image, removed)
    made: list[OwnersContainer] = []
    try:
        for suffix, removes_itself in (("", True), ("-spare", False)):
            name = replacement_name(container.name) + suffix
            made.append(create_like(container, name, {"Image": image}, {"AutoRemove": removes_itself}))
            if changes:
                write_entries(container.dockerd, made[-1].id, read_changes(container, changes))
    except BaseException:  # one with only some of the files must never be started
        for replacement in made:
            discard(replacement)
        raise
    return made


def create_like(
    container: OwnersContainer, name: str, settings: Mapping[str, Any], host_settings: Mapping[str, Any]
) -> OwnersContainer:
    """Create a container that differs only in these fields of its `Config` and `HostConfig`. It gets no files."""
    dockerd = container.dockerd
    if left_over := find_container(dockerd, name):  # by a study that was killed before it stopped the container
        discard(left_over)
    config = {**container.config, **settings, "HostConfig": {**with_named_volumes(container), **host_settings}}
    config["Entrypoint"] = config.get("Entrypoint") or [""]  # or else the image's would come back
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
    mode = container.host_config["NetworkMode"]
    for name, network in container.attrs["NetworkSettings"]["Networks"].items():
        if name not in ("host", "none") and not (name == "bridge" and mode in ("bridge", "default")):
            yield name, {key: network.get(key) for key in ("IPAMConfig", "Aliases", "Links")}


def with_named_volumes(container: OwnersContainer) -> dict[str, Any]:
    """Return its `HostConfig` with each anonymous volume mounted by name, so that another container gets its data."""
    binds = list(container.host_config.get("Binds") or ())
    mounts = [m for m in container.host_config.get("Mounts") or () if m.get("Source") or m["Type"] != "volume"]
    stated = {bind.split(":")[1].rstrip("/") for bind in binds if ":" in bind} | {
        m["Target"].rstrip("/") for m in mounts
    }
    for mount in container.attrs["Mounts"]:
        if mount["Type"] == "volume" and mount["Destination"] not in stated:
            binds.append(f"{mount['Name']}:{mount['Destination']}{'' if mount['RW'] else ':ro'}")
    return {**container.host_config, "Binds": binds or None, "Mounts": mounts}
