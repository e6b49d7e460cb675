"""The little that must be asked of Docker on the host itself, because it has to work while the link is down."""

from __future__ import annotations

import json
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

from autotune.hosts.agent import machine


class Holder(TypedDict):
    """A process that holds the GPU or much memory."""

    pid: int
    name: str
    container: str | None
    gib: float | None


def socket_path() -> str:
    named = os.environ.get("DOCKER_HOST", "")
    if named.startswith("unix://"):
        return named[len("unix://") :]
    candidates = ["/var/run/docker.sock", f"/run/user/{os.getuid()}/docker.sock"]
    return next((path for path in candidates if os.access(path, os.W_OK)), candidates[0])


def socket_fault() -> str | None:
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(socket_path())
    except OSError as error:
        return f"{socket_path()}: {error.strerror}"
    return None


def _ask(method: str, path: str) -> Any:
    """None if the engine gives no answer."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as link:
        link.settimeout(10)
        link.connect(socket_path())
        link.sendall(f"{method} {path} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())
        head, _, body = b"".join(iter(lambda: link.recv(1 << 16), b"")).partition(b"\r\n\r\n")
        return json.loads(body) if b" 200 " in head[:16] else None
    return None


def labelled(label: str) -> list[str]:
    """The ids of the running containers that bear `label`."""
    found = _ask("GET", "/containers/json?filters=" + quote(json.dumps({"label": [label]})))
    return [container["Id"] for container in found or []]


def leader(container: str) -> int:
    """The process from which all of the container's descend; 0 if it is not running.

    That is its shim, where it has one: a server under `docker exec`, as sparkrun's, is no child of its main one.
    """
    pid = int((_ask("GET", f"/containers/{container}/json") or {}).get("State", {}).get("Pid", 0))
    main = machine.process(pid) if pid else None
    parent = machine.process(main.parent) if main else None
    return parent.pid if parent and "shim" in parent.name else pid


def kill(container: str) -> None:
    _ask("POST", f"/containers/{container}/kill")


def memory_holders(least_gib: float) -> list[Holder]:
    """Every process that computes on the GPU, and any other with `least_gib` resident."""
    found = {one.pid: ("", one.resident_gib or None) for one in machine.processes() if one.resident_gib >= least_gib}
    for pid, name, used in machine.nvidia_smi("compute-apps", "pid,process_name,used_memory"):
        if pid.isdigit():
            found[int(pid)] = (name, machine.gibibytes(used))
    return [
        {"pid": pid, "name": name or _program(pid), "container": _container_of(pid), "gib": gib}
        for pid, (name, gib) in found.items()
    ]


def _program(pid: int) -> str:
    """Its first words only: the options may hold a key."""
    words = (machine.read(f"/proc/{pid}/cmdline", 4096) or "").split("\0")[:3]
    return " ".join(Path(word).name for word in words if word).split(" --")[0][:80]


def _container_of(pid: int) -> str | None:
    found = re.search(r"[0-9a-f]{64}", machine.read(f"/proc/{pid}/cgroup") or "")
    details = _ask("GET", f"/containers/{found[0]}/json") if found else None
    return str(details["Name"]).lstrip("/") if details else None
