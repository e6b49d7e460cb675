"""What the host is, and what it is doing."""

from __future__ import annotations

import csv
import getpass
import os
import platform
import random
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

GIB = 1 << 30
# Linux gives outgoing connections the ports from 32768 up, and SGLang also takes its own port plus 10000.
# Below 12000 lie the usual ports of servers, which a paused one will want back.
_PORTS = range(12000, 32768 - 10000)


class Account(TypedDict):
    """The user that the agent runs as."""

    home: str
    cwd: str
    user: str
    uid: int
    gid: int
    groups: list[int]
    hf_home: str
    hub: str
    python: str
    python_prefix: str
    system: str
    architecture: str
    hostname: str


class Gpu(TypedDict):
    name: str
    driver: str
    memory_gib: float | None  # None where it shares the host's, as on GB10


class Memory(TypedDict):
    total_gib: float
    available_gib: float


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int  # clock ticks since the host booted; tells a process from a later one with its pid
    resident_gib: float
    name: str = ""
    cpu_s: float = 0.0  # with that of its children that have ended


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


def account() -> Account:
    hf_home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return {
        "home": str(Path.home()),
        "cwd": os.path.realpath("."),
        "user": user(),
        "uid": os.getuid(),
        "gid": os.getgid(),
        "groups": os.getgroups(),
        "hf_home": str(Path(hf_home).expanduser().absolute()),
        "hub": str(Path(os.environ.get("HF_HUB_CACHE") or f"{hf_home}/hub").expanduser().absolute()),
        "python": os.path.realpath(sys.executable),
        "python_prefix": sys.base_prefix,
        "system": platform.system(),
        "architecture": platform.machine(),
        "hostname": socket.gethostname(),
    }


def read(path: str, limit_bytes: int = 1 << 20) -> str | None:
    try:
        with Path(path).open("rb") as file:
            return file.read(limit_bytes).decode(errors="replace")
    except OSError:
        return None


def existing(paths: list[str]) -> list[str]:
    return [path for path in paths if os.access(path, os.F_OK)]


def real_path(path: str) -> str:
    return os.path.realpath(path)


def holds(folder: str, pattern: str, at_any_depth: bool = True) -> bool:
    """Say whether a file of that name lies in `folder`."""
    return any(Path(folder).glob(f"**/{pattern}" if at_any_depth else pattern))


def make_folders(paths: list[str], open_to_all: bool = False) -> None:
    """Make the folders as this user.

    Docker would make a missing one as root. One that cannot be made here is left to it.
    """
    for path in map(Path, paths):
        with suppress(OSError):
            path.mkdir(parents=True, exist_ok=True)
            if open_to_all:  # for whichever user a container has; other users of the host stop at its parent
                path.parent.chmod(0o700)
                path.chmod(0o777)


def remove_folder(path: str) -> bool:
    """Remove a folder with its contents, as far as this user may. Return whether it is gone."""
    shutil.rmtree(path, ignore_errors=True)
    return not Path(path).exists()


def enter(folder: str) -> str:
    """Work in `folder`, if it is still there. Returns the folder that is worked in."""
    with suppress(OSError):
        os.chdir(folder)
    return os.path.realpath(".")


def variable_names() -> list[str]:
    return list(os.environ)


def variable(name: str) -> str | None:
    return os.environ.get(name)


def which(program: str, path: str | None = None) -> str | None:
    return shutil.which(os.path.expandvars(str(Path(program).expanduser())) if "/" in program else program, path=path)


def pythons(program: str) -> list[str]:
    """Return interpreters that may have huggingface_hub: this one, and the one that runs `program`."""
    return list(dict.fromkeys(filter(None, [sys.executable, python_of(which(program) or "")])))


def python_of(script: str) -> str | None:
    """Return the interpreter that a script's first lines name, in any of the ways that installers write them."""
    named = re.match(r"""#!(?:/bin/sh\n'''exec' ['"]?|\S*/env )?(\S*python[\d.]*)['"\s]""", read(script, 512) or "")
    return which(named[1]) if named else None


def resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except (OSError, UnicodeError):
        return False


def free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"every port from {_PORTS[0]} to {_PORTS[-1]} is taken")


def http_status(address: str, port: int, path: str) -> int | None:
    """Return the status with which a server answers a GET; None if it does not answer."""
    from http.client import HTTPConnection, HTTPException  # here, since it would slow every agent's start

    try:
        with closing(HTTPConnection(address, port, timeout=5)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status
    except (OSError, HTTPException):
        return None


def free_disk_gib(path: str) -> float:
    nearest = next(folder for folder in (Path(path), *Path(path).parents) if os.access(folder, os.F_OK))
    return shutil.disk_usage(nearest).free / GIB


def memory() -> Memory | None:
    sizes = dict(re.findall(r"(MemTotal|MemAvailable):\s+(\d+)", read("/proc/meminfo") or ""))
    if len(sizes) < 2:
        return None
    return {"total_gib": int(sizes["MemTotal"]) / 2**20, "available_gib": int(sizes["MemAvailable"]) / 2**20}


def nvidia_smi(subject: str, fields: str) -> list[list[str]]:
    """Return rows of a query; none without a working nvidia-smi."""
    output = nvidia_smi_output(f"--query-{subject}={fields}", "--format=csv,noheader,nounits")
    rows = csv.reader(output.splitlines(), skipinitialspace=True)
    return [row for row in rows if len(row) == fields.count(",") + 1]


def nvidia_smi_output(*arguments: str) -> str:
    command = ["nvidia-smi", *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def number(cell: str) -> float | None:
    """Read a number of nvidia-smi's. Return None for `[N/A]` and `[Not Supported]`."""
    found = re.match(r"\d+(\.\d+)?", cell)
    return float(found[0]) if found else None


def gibibytes(cell_mib: str) -> float | None:
    size = number(cell_mib)
    return size / 1024 if size else None


def gpu() -> Gpu | None:
    for name, driver, total in nvidia_smi("gpu", "name,driver_version,memory.total"):
        return {"name": name, "driver": driver, "memory_gib": gibibytes(total)}
    return None


def process(pid: int, *, unreaped: bool = False) -> Process | None:
    """Read a process. Return None once it has ended, or with `unreaped` only once its parent has reaped it."""
    if not Path("/proc/self").exists():
        return _process_without_proc(pid)
    head, _, rest = (read(f"/proc/{pid}/stat", 4096) or "").rpartition(")")
    fields = rest.split()  # proc(5) numbers them from 3
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1 and not unreaped):
        return None
    return Process(
        pid,
        parent=int(fields[1]),
        session=int(fields[3]),
        started=int(fields[19]),
        resident_gib=int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / GIB,
        name=head.partition("(")[2],
        cpu_s=sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"),
    )


def _process_without_proc(pid: int) -> Process | None:
    listing = subprocess.run(["ps", "-o", "stat=,lstart=", "-p", str(pid)], capture_output=True, text=True).stdout
    state, _, started = listing.strip().partition(" ")
    return Process(pid, 0, pid, int(re.sub(r"\D", "", started)), 0.0) if state and state[0] != "Z" else None


def processes(*, unreaped: bool = False) -> Iterator[Process]:
    for entry in Path("/proc").glob("[0-9]*"):
        if found := process(int(entry.name), unreaped=unreaped):
            yield found


def family(*leaders: int) -> list[Process]:
    """Return the processes in the leaders' sessions, and all that descend from them or from a leader."""
    return family_among(list(processes()), leaders)


def family_among(everyone: list[Process], leaders: Collection[int]) -> list[Process]:
    members = {one.pid: one for one in everyone if one.pid in leaders or one.session in leaders}
    while children := {one.pid: one for one in everyone if one.parent in members and one.pid not in members}:
        members.update(children)
    return list(members.values())


def boot_id() -> str | None:
    return (read("/proc/sys/kernel/random/boot_id") or "").strip() or None
