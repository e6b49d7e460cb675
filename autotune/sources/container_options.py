"""The options of `docker run` that make a container like one that exists."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from autotune.containers.containers import OwnersContainer
from autotune.containers.replacement import with_named_volumes
from autotune.launch import Flag
from autotune.recipes.docker_options import OPTIONS, inspected_flags

# A launcher finds its own containers by these labels, and would take the new one for its own.
_LAUNCHERS_LABELS = ("com.docker.", "desktop.docker.", "sparkrun")
# Docker derives these from the terminal and from other options.
_DERIVED = {"ConsoleSize", "ContainerIDFile", "MaskedPaths", "ReadonlyPaths"}


def options_of(container: OwnersContainer) -> Iterator[Flag]:
    """Yield the container's options, but for its command, its variables and whatever a new one would have anyway."""
    with container.dockerd.client() as client:
        engine = client.info()
    networks = dict(container.attrs["NetworkSettings"]["Networks"])
    mode = container.host_config["NetworkMode"]
    main = next((name for name, one in networks.items() if mode in (name, one.get("NetworkID"))), "bridge")
    inspected = {
        "Name": container.name,
        "Config": container.config,
        "HostConfig": with_named_volumes(container),
        "Endpoint": networks.pop(main, None),
    }
    anyway = {
        *inspected_flags({"Config": container.image_config}),
        ("--hostname", container.id[:12]),
        ("--hostname", engine["Name"] if mode == "host" or container.host_config.get("UTSMode") else None),
        ("--network-alias", container.id[:12]),
        ("--log-driver", engine["LoggingDriver"]),
        ("--cgroupns", "private" if engine.get("CgroupVersion") == "2" else "host"),
        *(("--expose", port.removesuffix("/tcp")) for port in container.host_config.get("PortBindings") or ()),
    }
    for flag, value in inspected_flags(inspected):
        if (flag, value) not in anyway and not (flag == "--label" and str(value).startswith(_LAUNCHERS_LABELS)):
            yield flag, value
    for request in container.host_config.get("DeviceRequests") or ():
        if request.get("Driver") == "cdi":
            yield from (("--device", name) for name in request["DeviceIDs"])
    for name, endpoint in networks.items():
        yield "--network", ",".join([f"name={name}", *_endpoint_fields(endpoint, container)])


def _endpoint_fields(endpoint: Mapping[str, Any], container: OwnersContainer) -> Iterator[str]:
    for flag, value in inspected_flags({"Endpoint": endpoint}):
        if value != container.id[:12]:
            yield f"{flag.removeprefix('--').removeprefix('network-')}={value}"


def fields_left_out(container: OwnersContainer) -> list[str]:
    """Return the settings in its `HostConfig` that the table of options has no row for."""
    known = {row.field.split(".")[1] for row in OPTIONS.values() if row.field.startswith("HostConfig.")}
    return [name for name, value in container.host_config.items() if value and name not in known | _DERIVED]
