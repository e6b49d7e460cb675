"""The options of `docker run` that make a container like one that exists."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from autotune.containers.containers import OwnersContainer

Option = tuple[str, ...]  # a flag, and its value if it takes one

# By their keys in what `docker inspect` calls HostConfig.
_SWITCHES = {"AutoRemove": "--rm", "Privileged": "--privileged", "ReadonlyRootfs": "--read-only", "Init": "--init"}
_VALUES = {
    "NetworkMode": "--network",
    "IpcMode": "--ipc",
    "PidMode": "--pid",
    "UTSMode": "--uts",
    "UsernsMode": "--userns",
    "Runtime": "--runtime",
    "CpusetCpus": "--cpuset-cpus",
    "CpusetMems": "--cpuset-mems",
    "CpuShares": "--cpu-shares",
    "CpuPeriod": "--cpu-period",
    "CpuQuota": "--cpu-quota",
    "PidsLimit": "--pids-limit",
    "OomScoreAdj": "--oom-score-adj",
}
_SIZES = {
    "ShmSize": "--shm-size",
    "Memory": "--memory",
    "MemorySwap": "--memory-swap",
    "MemoryReservation": "--memory-reservation",
}
_LISTS = {
    "CapAdd": "--cap-add",
    "CapDrop": "--cap-drop",
    "SecurityOpt": "--security-opt",
    "GroupAdd": "--group-add",
    "Dns": "--dns",
    "ExtraHosts": "--add-host",
    "DeviceCgroupRules": "--device-cgroup-rule",
}
# What Docker fills in by itself.
_DEFAULTS = {
    "NetworkMode": ("default", "bridge"),
    "IpcMode": ("private",),
    "Runtime": ("runc",),
    "ShmSize": (64 << 20,),
}
# A launcher finds its own containers by these, and would take the new one for its own.
_LAUNCHERS_LABELS = ("com.docker.", "desktop.docker.", "sparkrun")
# Docker keeps a profile's text, and takes only the name of a file.
INLINE_PROFILE = "seccomp={"


def run_options(container: OwnersContainer) -> Iterator[Option]:
    """All but those that say how its server starts: entrypoint, environment, user and folder."""
    config = container.host_config
    yield "--name", container.name
    yield from _restart(config.get("RestartPolicy") or {})
    yield from _devices(config)
    stated = {key: value for key, value in config.items() if value and value not in _DEFAULTS.get(key, ())}
    yield from ((flag,) for key, flag in _SWITCHES.items() if key in stated)
    yield from ((flag, str(stated[key])) for key, flag in _VALUES.items() if key in stated)
    yield from ((flag, _size(stated[key])) for key, flag in _SIZES.items() if key in stated)
    if "NanoCpus" in stated:
        yield "--cpus", f"{stated['NanoCpus'] / 1e9:g}"
    for key, flag in _LISTS.items():
        yield from ((flag, value) for value in stated.get(key, ()) if not value.startswith(INLINE_PROFILE))
    yield from (("--ulimit", f"{one['Name']}={one['Soft']}:{one['Hard']}") for one in stated.get("Ulimits", ()))
    yield from (("--sysctl", f"{name}={value}") for name, value in stated.get("Sysctls", {}).items())
    yield from _ports(stated.get("PortBindings", {}))
    yield from _mounts(container)
    yield from _labels(container)


def _size(count: int) -> str:
    units = (("g", 1 << 30), ("m", 1 << 20), ("", 1))
    return next(f"{count // size}{unit}" for unit, size in units if count % size == 0)


def _restart(policy: Mapping[str, Any]) -> Iterator[Option]:
    if policy.get("Name") not in (None, "", "no"):
        retries = policy.get("MaximumRetryCount")
        yield "--restart", f"{policy['Name']}:{retries}" if retries else policy["Name"]


def _devices(config: Mapping[str, Any]) -> Iterator[Option]:
    for request in config.get("DeviceRequests") or ():
        ids = request.get("DeviceIDs") or ()
        if request.get("Driver") == "cdi":
            yield from (("--device", one) for one in ids)
        elif len(ids) > 1:
            yield "--gpus", f'"device={",".join(ids)}"'
        elif ids:
            yield "--gpus", f"device={ids[0]}"
        else:
            yield "--gpus", str(request["Count"]) if request.get("Count", 0) > 0 else "all"
    for device in config.get("Devices") or ():
        yield "--device", f"{device['PathOnHost']}:{device['PathInContainer']}:{device['CgroupPermissions'] or 'rwm'}"


def _ports(bindings: Mapping[str, Any]) -> Iterator[Option]:
    for port, bound in bindings.items():
        for binding in bound or ():
            address = f"[{binding['HostIp']}]" if ":" in binding["HostIp"] else binding["HostIp"]
            yield "-p", f"{address}:{binding['HostPort']}:{port.removesuffix('/tcp')}".lstrip(":")


def _mounts(container: OwnersContainer) -> Iterator[Option]:
    for mount in sorted(container.attrs["Mounts"], key=lambda mount: mount["Destination"]):
        source, target = mount.get("Name") or mount.get("Source"), mount["Destination"]
        if mount["Type"] == "tmpfs":
            yield "--tmpfs", target
        elif ":" in source + target:
            yield "--mount", f"type={mount['Type']},src={source},dst={target}{'' if mount['RW'] else ',readonly'}"
        else:
            yield "-v", f"{source}:{target}{'' if mount['RW'] else ':ro'}"
    for target, options in (container.host_config.get("Tmpfs") or {}).items():
        yield "--tmpfs", f"{target}:{options}" if options else target


def _labels(container: OwnersContainer) -> Iterator[Option]:
    of_image = container.image_config.get("Labels") or {}
    for name, value in (container.config.get("Labels") or {}).items():
        if of_image.get(name) != value and not name.startswith(_LAUNCHERS_LABELS):
            yield "--label", f"{name}={value}"
