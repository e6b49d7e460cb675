"""Jobs outlive the link. Each has a private folder and a keeper process, which runs its command and its watchdog.

The folder holds `owner`, `label`, `lease`, the `keeper` and `leader` pid files, `state`, and the output in numbered
pieces. Once the lease has ended, autotune is gone, and the keeper removes the job with its processes and containers.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from autotune.hosts.agent import containers, lease, machine, watchdog

_PIECE_BYTES = 1 << 20
_PIECES_KEPT = 3  # at each end of the output
_LONGEST_LINE_BYTES = 1 << 16
_MARK = "AUTOTUNE_JOB"


class Spec(TypedDict, total=False):
    """What a job runs and watches."""

    argv: list[str]
    env: dict[str, str]
    hidden: dict[str, str]  # text that must not reach the disk -> what stands for it
    label: str  # of the containers to watch, in a job with no command
    floor: watchdog.Floor  # of a job that has a watchdog
    client: list[int]  # autotune's own pid, where it runs on this host


class State(TypedDict):
    """How a job is doing."""

    status: int | None
    extremes: watchdog.Extremes
    lost: bool  # the job was removed or its keeper killed, or its lease has ended


def folder_of(job: str) -> str:
    root = Path(f"/tmp/autotune-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} belongs to another user; remove it")
    return str(root / job)


def start(job: str, owner: dict[str, str], spec: Spec, lease_s: float) -> None:
    folder = Path(folder_of(job))
    if folder.exists():  # the call is being repeated after a lost link
        return
    folder.mkdir()
    lease.grant(str(folder / "lease"), lease_s)
    _write(folder / "owner", owner)
    _write(folder / "label", spec.get("label"))
    started, tell_started = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setsid()
            if os.fork() == 0:
                _leave_agent(tell_started)
                _Keeper(folder, spec).run()
        finally:
            os._exit(0)
    os.close(tell_started)
    os.read(started, 1)
    os.close(started)
    os.waitpid(child, 0)


def renew(names: list[str], lease_s: float) -> None:
    for job in names:
        lease.renew(f"{folder_of(job)}/lease", lease_s)


def _is_leased(folder: Path) -> bool:
    return lease.holder(str(folder / "lease")) is not None


def _leave_agent(tell_started: int) -> None:
    """Let go of the agent's pipes and of the host's lock. Only `tell_started` stays, as descriptor 3."""
    os.dup2(tell_started, 3)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    os.closerange(4, 1024)


class _Keeper:
    """The process that stays on the host with a job: it runs the command, spools its output and watches it."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder, self._spec = folder, spec
        self._written = 0
        self._status: int | None = None
        self._leader: int | None = None
        self._containers: dict[str, int] = {}
        self._watchdog = watchdog.Watchdog(self._leaders, self._kill, spec.get("client", []))
        self._saved: object = None
        self._saving = threading.Lock()

    def run(self) -> None:
        _note_pid(self._folder / "keeper", os.getpid())
        child = self._spawn() if "argv" in self._spec else None
        os.close(3)
        if "floor" in self._spec:
            self._watchdog.start(self._spec["floor"], (self._folder / "ready").exists)
        if child:
            self._follow(child)
        while _is_leased(self._folder):
            self._save()
            time.sleep(0.2)
        if "label" in self._spec:
            with suppress(OSError):
                containers.remove_labelled(self._spec["label"])
        shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self) -> subprocess.Popen[bytes] | None:
        try:
            child = subprocess.Popen(
                self._spec["argv"],
                env={**os.environ, **self._spec.get("env", {}), _MARK: self._folder.name},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._append(f"{type(error).__name__}: {error}\n".encode())
            self._status = 127
            return None
        self._leader = child.pid
        _note_pid(self._folder / "leader", child.pid)
        return child

    def _follow(self, child: subprocess.Popen[bytes]) -> None:
        """Spool the output until the command itself ends: its children may hold the pipe open for ever."""
        assert child.stdout
        pipe, pending, last_reads = child.stdout.fileno(), b"", 32
        while last_reads and _is_leased(self._folder):
            ended = child.poll() is not None
            readable = select.select([pipe], [], [], 0 if ended else 0.05)[0]
            data = os.read(pipe, 1 << 16) if readable else b""
            pending = self._spool(pending + data)
            if ended:
                last_reads = last_reads - 1 if data else 0
            elif readable and not data:
                time.sleep(0.01)
            self._save()
        self._append(pending)
        _end_family(self._folder, grace_s=0)
        self._status = child.wait()

    def _spool(self, data: bytes) -> bytes:
        """Write whole lines, so that no secret is cut in two, and return the rest."""
        for value, mask in self._spec.get("hidden", {}).items():
            data = data.replace(value.encode(), mask.encode())
        whole = max(data.rfind(b"\n") + 1, data.rfind(b"\r") + 1, len(data) - _LONGEST_LINE_BYTES)
        self._append(data[:whole])
        return data[whole:]

    def _append(self, data: bytes) -> None:
        with suppress(OSError):  # a full disk must not stop the watchdog
            while data:
                piece, used = divmod(self._written, _PIECE_BYTES)
                with (self._folder / f"output.{piece}").open("ab") as file:
                    self._written += file.write(data[: _PIECE_BYTES - used])
                data = data[_PIECE_BYTES - used :]
                if not used and piece >= 2 * _PIECES_KEPT:
                    (self._folder / f"output.{piece - _PIECES_KEPT}").unlink()

    def _save(self) -> None:
        with self._saving, suppress(OSError):
            state = {"status": self._status, "extremes": dict(self._watchdog.extremes)}
            if state != self._saved:
                _write(self._folder / "state", state)
                self._saved = state

    def _leaders(self) -> list[int]:
        if "label" in self._spec and not (self._containers and all(map(machine.process, self._containers.values()))):
            self._containers = {one: containers.leader(one) for one in containers.labelled(self._spec["label"])}
        return [pid for pid in (self._leader, *self._containers.values()) if pid]

    def _kill(self) -> None:
        self._save()
        _end_family(self._folder, grace_s=0)
        for container in containers.labelled(self._spec["label"]) if "label" in self._spec else ():
            containers.kill(container)


def state(job: str) -> State:
    folder = Path(folder_of(job))
    kept = _living(folder / "keeper") is not None
    saved = _read(folder / "state") or {"status": None, "extremes": {}}
    is_lost = not _is_leased(folder) or (saved["status"] is None and not kept)
    return {"status": saved["status"], "extremes": saved["extremes"], "lost": is_lost}


def extremes(job: str) -> watchdog.Extremes:
    """Return the job's extremes after one more sample, since a short trial may end between two of the watchdog's."""
    found, folder = state(job)["extremes"], Path(folder_of(job))
    label = _read(folder / "label")
    if label:
        leaders = [containers.leader(one) for one in containers.labelled(label)]
    else:
        leaders = [_living(folder / "leader") or 0]
    watchdog.note_resident(found, [pid for pid in leaders if pid])
    watchdog.merge_gpu(found, watchdog.gpu_now())
    return found


def mark_ready(job: str) -> None:
    Path(folder_of(job), "ready").touch()


def output(job: str, offset: int) -> tuple[str, int, int]:
    """Return the next bytes as Latin-1, their start (after `offset` if some were dropped), and where all end."""
    folder = Path(folder_of(job))
    pieces = sorted(int(path.suffix[1:]) for path in folder.glob("output.*"))
    for piece in (piece for piece in pieces if piece >= offset // _PIECE_BYTES):
        with suppress(FileNotFoundError), (folder / f"output.{piece}").open("rb") as file:
            start = max(offset, piece * _PIECE_BYTES)
            file.seek(start % _PIECE_BYTES)
            end = pieces[-1] * _PIECE_BYTES + (folder / f"output.{pieces[-1]}").stat().st_size
            return file.read().decode("latin-1"), start, end
    return "", offset, offset


def remove(job: str, grace_s: float) -> None:
    folder = Path(folder_of(job))
    _end_family(folder, grace_s)
    if keeper := _living(folder / "keeper"):
        with suppress(ProcessLookupError):
            os.killpg(os.getpgid(keeper), signal.SIGKILL)
        _wait(lambda: machine.process(keeper) is None, 5)
    shutil.rmtree(folder, ignore_errors=True)


def owners() -> dict[str, dict[str, str]]:
    return {folder.name: _read(folder / "owner") or {} for folder in Path(folder_of("")).iterdir()}


def hand_over_port(job: str, port: int) -> bool:
    """Open `port` on loopback and give it to the job's relay. False while the relay is not yet listening."""
    with socket.socket(socket.AF_UNIX) as relay:
        if relay.connect_ex(f"{folder_of(job)}/relay"):
            return False
        with socket.create_server(("127.0.0.1", port), backlog=256) as listener:
            socket.send_fds(relay, [b"."], [listener.fileno()])
            return relay.recv(1) == b"."


def _end_family(folder: Path, grace_s: float) -> None:
    if not (folder / "leader").exists():
        return
    for number, wait_s in ((signal.SIGTERM, grace_s), (signal.SIGKILL, 5.0), (signal.SIGKILL, 10.0)):
        if not wait_s:
            continue
        leader = _living(folder / "leader")
        members = {one.pid for one in machine.family(leader)} | {leader} if leader else set()
        if leader:
            with suppress(OSError):
                os.killpg(leader, number)
        if not (members := members | _marked(folder.name)):
            return
        for pid in members - {leader}:
            with suppress(OSError):
                os.kill(pid, number)
        _wait(lambda: not any(map(machine.process, members)), wait_s)  # noqa: B023 - called before the loop goes on


def _marked(job: str) -> set[int]:
    """Return the job's processes whose leader has ended, or that left its session: they still carry its mark."""
    marked = {
        one for one in machine.processes() if f"{_MARK}={job}\0" in (machine.read(f"/proc/{one.pid}/environ") or "")
    }
    noted = _read(Path(folder_of(job), "leader"))
    if noted and noted["boot"] == machine.boot_id() and not machine.process(noted["pid"]):
        # The kernel gives out no pid that a session still bears, so these are the ended leader's, even if retitled.
        marked |= {one for one in machine.processes() if one.session == noted["pid"] and not _settled(job)}
    return {one.pid for one in marked}


def _settled(job: str) -> bool:
    """Say whether the keeper saw the leader end, and so has already ended its session."""
    return (_read(Path(folder_of(job), "state")) or {}).get("status") is not None


def _wait(done: Callable[[], bool], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not done() and time.monotonic() < deadline:
        time.sleep(0.01)


def _note_pid(path: Path, pid: int) -> None:
    found = machine.process(pid)
    _write(path, {"pid": pid, "started": found.started if found else None, "boot": machine.boot_id()})


def _living(pid_file: Path) -> int | None:
    """Return the noted pid, if it is still the same process."""
    noted = _read(pid_file)
    found = machine.process(noted["pid"]) if noted and noted["boot"] == machine.boot_id() else None
    return found.pid if found and found.started == noted["started"] else None


def _write(path: Path, value: object) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None
