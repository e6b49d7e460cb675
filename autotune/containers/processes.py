"""The processes of a running container, read from its own /proc by a shell that only reads."""

from __future__ import annotations

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.hosts.dockerd import Dockerd
from autotune.recipes.programs import engine_of

# $0 parts the fields. A container that shares another's process table is told apart by its control group.
_LIST = """
own=$(cat /proc/$$/cgroup)
for p in /proc/[0-9]*; do
  [ "$p" != /proc/$$ ] || continue
  [ -z "$1" ] || [ "$(cat $p/cgroup)" = "$own" ] || continue
  cat $p/stat $p/status; printf %s "$0"; cat $p/cmdline; printf %s "$0"
done
exit 0
"""
_SURROUNDINGS = 'cd -P "/proc/$1/cwd" && pwd -P && printf %s "$0" && cat "/proc/$1/environ"'
_SHELL = re.compile(r"(.*/|-)?(ba|da|z|a)?sh")
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
# Places in /proc/PID/stat, counted from the field after the program's name.
_PARENT, _SESSION, _STARTED = 1, 3, 19


@dataclass(frozen=True)
class ContainerProcess:
    """A process in one of the owner's containers."""

    pid: int
    parent: int
    session: int
    started: int  # clock ticks since the host booted
    user: str  # uid:gid
    argv: tuple[str, ...]

    @property
    def is_shell(self) -> bool:
        return bool(_SHELL.fullmatch(self.argv[0]))

    @property
    def is_prompt(self) -> bool:
        """Say whether this is a shell that waits for someone to type."""
        return self.is_shell and all(re.fullmatch(r"-[il]+|--login", word) for word in self.argv[1:])


def server_words(argv: Sequence[str]) -> tuple[str, ...] | None:
    """Return the server's command, if this process is a server itself and not a shell or a wrapper that started one."""
    if engine_of(argv):
        return tuple(argv)
    if not argv or not _PYTHON.fullmatch(argv[0]):
        return None
    if engine_of(argv[1:]):  # the kernel put the script's interpreter first
        return tuple(argv[1:])
    return tuple(argv) if from_program(argv) else None


def ray_words(argv: Sequence[str]) -> tuple[str, ...] | None:
    """Return the command, if this process is the `ray start --block` that keeps a node in a Ray cluster."""
    words = tuple(argv[1:] if argv and _PYTHON.fullmatch(argv[0]) else argv)
    return words if words[1:2] == ("start",) and words[0].rpartition("/")[2] == "ray" and "--block" in words else None


def from_program(argv: Sequence[str]) -> tuple[str, ...]:
    """Return the words from the server's own name on; none if they name no server."""
    return next((tuple(argv[at:]) for at in range(len(argv)) if engine_of(argv[at:])), ())


def list_processes(dockerd: Dockerd, container: str, *, shares_table: bool) -> list[ContainerProcess]:
    """Return the container's processes, oldest first; none if it has no shell to ask."""
    parts = _ask(dockerd, container, _LIST, "shared" if shares_table else "", user="0")
    found = []
    for facts, command_line in zip(parts[0::2], parts[1::2], strict=False):
        ids = re.findall(r"^[UG]id:\s+(\d+)", facts, re.MULTILINE)
        if not command_line or len(ids) != 2:
            continue  # it has ended meanwhile
        stat = facts.partition("\n")[0]
        fields = stat.rpartition(")")[2].split()
        parent, session, started = (int(fields[at]) for at in (_PARENT, _SESSION, _STARTED))
        argv = tuple(command_line.removesuffix("\0").split("\0"))
        found.append(ContainerProcess(int(stat.split()[0]), parent, session, started, ":".join(ids), argv))
    return sorted(found, key=lambda process: (process.started, process.pid))


def surroundings(dockerd: Dockerd, container: str, process: ContainerProcess) -> tuple[str, dict[str, str]] | None:
    """Return its working folder and environment.

    Without CAP_SYS_PTRACE only its own user may read those, not even root.
    """
    parts = _ask(dockerd, container, _SURROUNDINGS, str(process.pid), user=process.user)
    if len(parts) != 2:
        return None
    pairs = (entry.partition("=") for entry in parts[1].split("\0"))
    return parts[0].removesuffix("\n"), {name: value for name, equals, value in pairs if equals}


def ancestors(process: ContainerProcess, processes: Sequence[ContainerProcess]) -> list[ContainerProcess]:
    by_pid = {one.pid: one for one in processes}
    found: list[ContainerProcess] = []
    while process.parent in by_pid and by_pid[process.parent] not in found:
        process = by_pid[process.parent]
        found.append(process)
    return found


def _ask(dockerd: Dockerd, container: str, script: str, argument: str, *, user: str) -> list[str]:
    boundary = uuid.uuid4().hex
    with dockerd.client() as client:
        asked = client.api.exec_create(container, ["sh", "-c", script, boundary, argument], stderr=False, user=user)
        output = client.api.exec_start(asked["Id"])
        if client.api.exec_inspect(asked["Id"])["ExitCode"]:
            return []
    return str(output.decode(errors="replace")).split(boundary)
