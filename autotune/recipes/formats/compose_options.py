"""The keys of a Compose service, as options of `docker run`."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.launch import Flag
from autotune.recipes.docker_options import OPTIONS, value_at
from autotune.recipes.docker_values import spell_mount
from autotune.recipes.formats.compose_keys import names_a_service
from autotune.recipes.read.document import listed
from autotune.recipes.read.generated import is_true


def docker_options(service: Mapping[str, Any], volumes: Mapping[str, Any], folder: str) -> Iterator[Flag]:
    """`volumes` are the project's, each with Docker's name. Its networks are left out: a trial runs by itself."""
    for row in OPTIONS.values():
        for key in row.compose:
            value = value_at(service, key)
            if not row.kind.takes_value:
                yield from [(row.flag, None)] if is_true(value) else []
                continue
            if isinstance(value, dict):
                value = [f"{name}={item}" for name, items in value.items() for item in listed(items)]
            specs = [_spec(item) for item in listed(value) if item != "" and not names_a_service(key, item)]
            yield from (
                (row.flag, spec.removeprefix("container:") if key == "volumes_from" else spec) for spec in specs
            )
    if service.get("network_mode") == "host":
        yield "--network", "host"
    for name, limit in (service.get("ulimits") or {}).items():
        yield "--ulimit", f"{name}={limit['soft']}:{limit['hard']}" if isinstance(limit, dict) else f"{name}={limit}"
    for volume in listed(service.get("volumes")):
        if value_at(volume, "type") in (None, "bind", "volume", "tmpfs"):
            yield _mount(volume, volumes, folder)
    yield from _gpus(service)


def _spec(item: object) -> str:
    """The short form of a port or a device."""
    if not isinstance(item, dict):
        return str(item)
    parts = [item.get(key) for key in ("host_ip", "published", "source", "target", "permissions")]
    protocol = f"/{item['protocol']}" if item.get("protocol", "tcp") != "tcp" else ""
    return ":".join(str(part) for part in parts if part) + protocol


def _mount(volume: Any, volumes: Mapping[str, Any], folder: str) -> Flag:
    if not isinstance(volume, dict):
        source, *rest = str(volume).split(":")
    elif volume.get("type") == "tmpfs":
        return "--tmpfs", str(volume["target"]) + ":ro" * is_true(volume.get("read_only"))
    else:
        modes = [
            mode for mode, key in (("ro", "read_only"), ("nocopy", "volume.nocopy")) if is_true(value_at(volume, key))
        ]
        modes += filter(None, (value_at(volume, key) for key in ("bind.propagation", "bind.selinux")))
        source, rest = volume.get("source", ""), [volume["target"], ",".join(modes) or "rw"]
    if not source or not rest:
        return "--volume", source or rest[0]
    if source.startswith("."):
        source = posixpath.normpath(posixpath.join(folder, source))
    declared = volumes.get(source, {})
    if declared.get("driver_opts") or declared.get("driver", "local") != "local":
        return "--mount", _with_its_driver(declared, rest[0], ",".join(rest[1:]).split(","), folder)
    # Under `~`, a cache is found on a remote host too.
    home = f"{Path.home()}/"
    source = f"~/{source.removeprefix(home)}" if source.startswith(f"{home}.cache") else declared.get("name", source)
    return "--volume", ":".join([source, *(part for part in rest if part != "rw")])


def _with_its_driver(volume: Mapping[str, Any], target: str, modes: list[str], folder: str) -> str:
    """A volume that is more than an empty folder, such as a share, with what Docker needs to make it."""
    options = {key: str(value) for key, value in (volume.get("driver_opts") or {}).items()}
    if "bind" in options.get("o", "") and options.get("device", "").startswith("."):
        options["device"] = posixpath.normpath(posixpath.join(folder, options["device"]))
    made = {"NoCopy": "nocopy" in modes, "DriverConfig": {"Name": volume.get("driver"), "Options": options}}
    mount = {"Type": "volume", "Source": volume["name"], "Target": target, "ReadOnly": "ro" in modes}
    return spell_mount(mount | {"VolumeOptions": made})


def _gpus(service: Mapping[str, Any]) -> Iterator[Flag]:
    reserved = value_at(service, "deploy.resources.reservations.devices")
    for request in [*listed(reserved), *listed(service.get("gpus"))]:
        asked = request if isinstance(request, dict) else {}
        ids = [str(each) for each in listed(asked.get("device_ids"))]
        if asked.get("driver") == "cdi":
            yield from (("--device", each) for each in ids)
        elif ids:
            yield "--gpus", f'"device={",".join(ids)}"' if len(ids) > 1 else f"device={ids[0]}"
        else:
            yield "--gpus", str(asked.get("count", "all")).replace("-1", "all")
