"""The keys of a Compose service, as options of `docker run`."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.recipes.read.docker_flags import Flag
from autotune.recipes.read.document import listed
from autotune.recipes.read.generated import is_true

_FLAGS = {
    "container_name": "--name", "user": "--user", "working_dir": "--workdir", "ipc": "--ipc", "pid": "--pid",
    "uts": "--uts", "userns_mode": "--userns", "cgroup": "--cgroupns", "runtime": "--runtime", "shm_size": "--shm-size",
    "mem_limit": "--memory", "memswap_limit": "--memory-swap", "mem_reservation": "--memory-reservation",
    "mem_swappiness": "--memory-swappiness", "cpus": "--cpus", "cpuset": "--cpuset-cpus", "cpu_shares": "--cpu-shares",
    "pids_limit": "--pids-limit", "oom_score_adj": "--oom-score-adj", "cap_add": "--cap-add", "cap_drop": "--cap-drop",
    "security_opt": "--security-opt", "group_add": "--group-add", "devices": "--device", "dns": "--dns",
    "device_cgroup_rules": "--device-cgroup-rule", "tmpfs": "--tmpfs", "extra_hosts": "--add-host",
    "sysctls": "--sysctl",
}  # fmt: skip
_SWITCHES = {"privileged": "--privileged", "read_only": "--read-only", "oom_kill_disable": "--oom-kill-disable"}


def docker_options(service: Mapping[str, Any], volumes: Mapping[str, str], folder: str) -> Iterator[Flag]:
    """`volumes` has Docker's name for each of the project's. Its networks are left out: a trial runs by itself."""
    for key, flag in _FLAGS.items():
        value = service.get(key)
        items = [f"{name}={item}" for name, item in value.items()] if isinstance(value, dict) else listed(value)
        yield from ((flag, _spec(item)) for item in items if item != "")
    yield from ((flag, None) for key, flag in _SWITCHES.items() if is_true(service.get(key)))
    if service.get("network_mode") == "host":
        yield "--network", "host"
    yield from (("--publish", _spec(port)) for port in listed(service.get("ports")))
    for name, limit in (service.get("ulimits") or {}).items():
        yield "--ulimit", f"{name}={limit['soft']}:{limit['hard']}" if isinstance(limit, dict) else f"{name}={limit}"
    for volume in listed(service.get("volumes")):
        yield _mount(volume, volumes, folder)
    yield from _resources(service)


def _spec(item: object) -> str:
    """The short form of a port or a device."""
    if not isinstance(item, dict):
        return str(item)
    parts = [item.get(key) for key in ("host_ip", "published", "source", "target", "permissions")]
    return ":".join(str(part) for part in parts if part)


def _mount(volume: Any, volumes: Mapping[str, str], folder: str) -> Flag:
    if not isinstance(volume, dict):
        source, *rest = str(volume).split(":")
    elif volume.get("type") == "tmpfs":
        return "--tmpfs", str(volume["target"])
    else:
        source, rest = volume.get("source", ""), [volume["target"], *["ro"] * is_true(volume.get("read_only"))]
    if not source or not rest:
        return "--volume", source or rest[0]
    if source.startswith("."):
        source = posixpath.normpath(posixpath.join(folder, source))
    # Under `~`, a cache is found on a remote host too.
    home = f"{Path.home()}/"
    source = f"~/{source.removeprefix(home)}" if source.startswith(f"{home}.cache") else volumes.get(source, source)
    return "--volume", ":".join([source, *(part for part in rest if part != "rw")])


def _resources(service: Mapping[str, Any]) -> Iterator[Flag]:
    resources = (service.get("deploy") or {}).get("resources") or {}
    limits = resources.get("limits") or {}
    for key, flag in (("memory", "--memory"), ("cpus", "--cpus"), ("pids", "--pids-limit")):
        if limits.get(key):
            yield flag, str(limits[key])
    for request in [*listed((resources.get("reservations") or {}).get("devices")), *listed(service.get("gpus"))]:
        asked = request if isinstance(request, dict) else {}
        ids = [str(each) for each in listed(asked.get("device_ids"))]
        if asked.get("driver") == "cdi":
            yield from (("--device", each) for each in ids)
        elif ids:
            yield "--gpus", f'"device={",".join(ids)}"' if len(ids) > 1 else f"device={ids[0]}"
        else:
            yield "--gpus", str(asked.get("count", "all")).replace("-1", "all")
