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


def request(method: str, path: str, body: object = None, timeout_s: float | None = 30) -> bytes | None:
    """Return the engine's reply, or None if the thing does not exist. Any other failure raises OSError."""
    data = b"" if body is None else json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(timeout_s)
        link.connect(socket_path())
        link.sendall(head.encode() + data)
        status_line, _, rest = b"".join(iter(lambda: link.recv(1 << 16), b"")).partition(b"\r\n")
    reply = rest.partition(b"\r\n\r\n")[2]
    if b" 404 " in status_line:
        return None
    if not re.search(rb" [23]\d\d ", status_line):
        raise OSError(f"Docker says {reply.decode(errors='replace').strip() or 'nothing'}")
    return reply


def get(path: str) -> Any:
    return json.loads(request("GET", path) or "null")


def inspect(container: str) -> dict[str, Any] | None:
    return get(f"/containers/{container}/json") or None


def listed(label: str | None = None, *, stopped_too: bool = False) -> list[dict[str, Any]]:
    filters = quote(json.dumps({"label": [label]} if label else {}))
    return list(get(f"/containers/json?all={int(stopped_too)}&filters={filters}"))


def remove(container: str) -> None:
    request("DELETE", f"/containers/{container}?force=1&v=1")


def remove_labelled(label: str) -> None:
    for container in listed(label, stopped_too=True):
        with suppress(OSError):  # something else is removing it
            remove(container["Id"])


def _ask(method: str, path: str) -> Any:
    """Make a request for the watchdog, which must go on whatever happens. Return None if it fails."""
    with suppress(OSError, ValueError):
        return json.loads(request(method, path, timeout_s=10) or "null")
    return None


def labelled(label: str) -> list[str]:
    """Return the ids of the running containers that bear `label`; none if the engine does not answer."""
    with suppress(OSError, ValueError):
        return [container["Id"] for container in listed(label)]
    return []


def leader(container: str) -> int:
    """Return the process from which all of the container's descend; 0 if it is not running.

    That is its shim, where it has one: a server under `docker exec`, as sparkrun's, is no child of its main one.
    """
    pid = int((_ask("GET", f"/containers/{container}/json") or {}).get("State", {}).get("Pid", 0))
    main = machine.process(pid) if pid else None
    parent = machine.process(main.parent) if main else None
    return parent.pid if parent and "shim" in parent.name else pid


def kill(container: str) -> None:
    _ask("POST", f"/containers/{container}/kill")


def memory_holders(least_gib: float) -> list[Holder]:
    """Return every process that computes on the GPU, and any other with `least_gib` resident."""
    found = {one.pid: ("", one.resident_gib or None) for one in machine.processes() if one.resident_gib >= least_gib}
    for pid, name, used in machine.nvidia_smi("compute-apps", "pid,process_name,used_memory"):
        if pid.isdigit():
            found[int(pid)] = (name, machine.gibibytes(used))
    return [
        {"pid": pid, "name": name or _program(pid), "container": _container_of(pid), "gib": gib}
        for pid, (name, gib) in found.items()
    ]


def _program(pid: int) -> str:
    """Return only the first words of its command, since the options may hold a key."""
    words = (machine.read(f"/proc/{pid}/cmdline", 4096) or "").split("\0")[:3]
    return " ".join(Path(word).name for word in words if word).split(" --")[0][:80]


def _container_of(pid: int) -> str | None:
    found = re.search(r"[0-9a-f]{64}", machine.read(f"/proc/{pid}/cgroup") or "")
    details = _ask("GET", f"/containers/{found[0]}/json") if found else None
    return str(details["Name"]).lstrip("/") if details else None


def starter(names: list[str]) -> tuple[str | None, int, str] | None:
    """Find a `docker` command that names one of `names`. Return its systemd unit, and its parent's pid and name."""
    for one in machine.processes():
        words = re.split(r"[\0=]", machine.read(f"/proc/{one.pid}/cmdline") or "")
        if one.name == "docker" and {"run", "start"} & set(words) and set(names) & set(words):
            unit = re.search(r"/([^/\n]+\.service)$", machine.read(f"/proc/{one.pid}/cgroup") or "", re.MULTILINE)
            parent = machine.process(one.parent)
            is_own_unit = unit and not re.match(r"(sshd?|cron|user@.*|.*terminal.*)\.service", unit[1])
            return unit[1] if unit and is_own_unit else None, one.parent, parent.name if parent else ""
    return None


def unit_of(name: str) -> tuple[str, bool] | None:
    """Return the systemd unit that starts the container of this name, and whether it is a user's own unit."""
    running = (starter([name]) or (None,))[0]
    starts_it = re.compile(rf"(?m)^ExecStart=.*\bdocker\b.*(--name[ =]|\bstart\b.* )[\"']?{re.escape(name)}([\"'\s]|$)")
    for folder, is_users in ((Path.home() / ".config/systemd/user", True), (Path("/etc/systemd/system"), False)):
        for unit in sorted(folder.glob("*.service")):
            text = (machine.read(str(unit)) or "").replace("\\\n", " ")
            if unit.name == running or starts_it.search(text):
                return unit.name, is_users
    return (running, False) if running else None
