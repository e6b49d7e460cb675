"""Starts a paused container again. autotune calls `restore` when a study ends, and the guard does if autotune is gone.

The guard is `watch`, in a container that Docker starts again after a kill or a reboot. What has been done so far is
read from Docker, so either of them can finish what the other began.
"""

from __future__ import annotations

import fcntl
import hashlib
import io
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypedDict

from autotune.hosts.agent import containers, lease, machine

READY = "Watching"  # the guard's first output, once it has reached Docker
RAY_NOTE = "/.autotune-restart-ray.json"  # in a container that is a node of a Ray cluster: how Ray was started
_LOOK_S = 1.0
_RELEASE_S = 20.0  # for a trial to end, and again for its memory to come back; what is not back is another program's
_SLACK_GIB = 2.0
_ATTEMPTS, _RETRY_S = 60, 10.0  # after a reboot, the GPU's driver or a disk may be ready later than Docker
# Nobody is attached to a server that is started again, so its output goes to `docker logs` where it may.
_TO_THE_LOG = 'if [ -w "$0" ]; then exec "$@" >>"$0" 2>&1; fi; exec "$@" >/dev/null 2>&1'
# A server that finds no Ray would start one of its own, with no other node. $0 is Ray's program.
_AFTER_RAY = 'n=0; until "$0" status >/dev/null 2>&1 || [ $((n += 1)) -gt 60 ]; do sleep 2; done; exec "$@"'

Status = Literal["held", "expired", "restarted"]


class Swap(TypedDict):
    """The container that is put in the place of a paused one. It is withdrawn again if the pause ends."""

    incoming: str  # its id
    kept_as: str | None  # the name that it then gets back; None if it is removed
    restart_policy: dict[str, Any]  # of the paused container, which has none while it is set aside


class Pause(TypedDict):
    """What it takes to bring one container back. It holds no secret."""

    name: str
    id: str
    started_at: str  # tells the run that is paused from any later one
    grace_s: int  # the time that its owner gives it to stop
    replacements: list[str]  # ids, best first, of the containers that can take the place of one that removes itself
    needs_exec: bool  # whether its server was started by `docker exec`
    note: str  # the file in it that says how
    ports: list[int]  # inside the container; those that answered before
    address: str  # that it listens on, if it shares the host's network
    image: str
    command: str  # its `run_digest`
    running: list[str]  # ids of the containers that ran before the pause
    folder: str  # on the host; it holds the lease, and lies beside the folders of the trials' jobs
    lock: str  # the host's lock, by which the trials are labelled
    swap: Swap | None


def command_digest(command: str) -> str:
    """Return a digest that tells commands apart, and is too short to give away a key that one holds."""
    return hashlib.sha256(command.encode()).hexdigest()[:5]


def run_digest(details: Mapping[str, Any]) -> str:
    """Return what two containers of one image share if the same `docker run` made them, whatever their names.

    The command alone would not do: an image such as llama.cpp's or Ollama's is often set up by variables and mounts.
    """
    given = details["HostConfig"]
    lists = (details["Config"].get("Env"), given.get("Binds"), given.get("Mounts"))
    unordered = [sorted(json.dumps(entry, sort_keys=True) for entry in entries or ()) for entries in lists]
    parts = [details["Path"], details["Args"], given.get("PortBindings") or {}, unordered]
    return command_digest(json.dumps(parts, sort_keys=True))


def take(folder: str, study: str, seconds: float) -> None:
    """Give the study the lease, once any restoring that is under way has ended."""
    with _exclusive(folder):
        lease.grant(f"{folder}/lease", seconds, study)


def holder(folder: str) -> str | None:
    return lease.holder(f"{folder}/lease")


def release(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def wait_until_restored(folder: str) -> None:
    with _exclusive(folder):
        pass


def note_memory(folder: str) -> None:
    """Record how much memory the pause has freed, which is what the server will need again."""
    if now := machine.memory():
        Path(folder, "available_gib").write_text(str(now["available_gib"]))


def status(pause: Pause) -> Status:
    """Say whether the pause still holds, its lease has ended, or something else has started the server again."""
    if not holder(pause["folder"]):
        return "expired"
    return "restarted" if _successor(pause) else "held"


def is_paused(pause: Pause) -> bool:
    """Say whether the container is there to be started, and nothing has started it since the pause."""
    for container in filter(None, map(containers.inspect, [pause["id"], *pause["replacements"]])):
        if container["State"]["StartedAt"] == pause["started_at"] or container["State"]["Status"] == "created":
            return not _successor(pause)
    return False


def restore(pause: Pause) -> str | None:
    """Remove the trials and start the container. Return the id of the `docker exec` of its server, if one was made."""
    with _exclusive(pause["folder"]):
        return _restore(pause)


def give_way(pause: Pause) -> None:
    """Remove the trials, and leave the server to whatever has started it."""
    _remove_trials(pause)
    _withdraw(pause)
    discard_replacements(pause, keep=_successor(pause))


def set_aside(container: str, name: str) -> None:
    """Stop a container, and keep it under another name. Docker does not start it again, even after a reboot."""
    # It is stopped first, because Docker cannot change a container that keeps crashing and restarting.
    containers.request("POST", f"/containers/{container}/stop", timeout_s=None)
    found = containers.inspect(container)
    if found and found["HostConfig"]["AutoRemove"]:
        _wait(lambda: not containers.inspect(container))
    _configure(container, name, {"Name": "no"})


def put_in_service(container: str, name: str, restart_policy: dict[str, Any], note: str | None) -> str | None:
    """Start a container under this name, and the server that `note` describes. Return the id of its `docker exec`."""
    _configure(container, name, restart_policy)
    containers.request("POST", f"/containers/{container}/start", timeout_s=60)
    return _start_noted(container, _read_note(container, note)) if note else None


def swap_in(pause: Pause, kept_as: str, restart_policy: dict[str, Any], note: str | None) -> str | None:
    """Set the paused container aside and put the incoming one in service, unless the guard has begun to restore."""
    assert pause["swap"]
    with _exclusive(pause["folder"]):
        if status(pause) != "held":
            raise OSError(f"the pause of {pause['name']} has ended")
        # The last replacement of a container that has removed itself is the one that survives a reboot.
        set_aside([pause["id"], *pause["replacements"]][-1], kept_as)
        return put_in_service(pause["swap"]["incoming"], pause["name"], restart_policy, note)


def _withdraw(pause: Pause) -> None:
    """Take the incoming container out of service, and give the paused one its name and restart policy back."""
    if not (swap := pause.get("swap")):
        return
    if swap["kept_as"]:
        set_aside(swap["incoming"], swap["kept_as"])
    else:
        with suppress(OSError):  # it may be removing itself
            containers.request("DELETE", f"/containers/{swap['incoming']}?force=1")
        _wait(lambda: not containers.inspect(swap["incoming"]))
        if containers.inspect(swap["incoming"]):
            raise OSError("Docker has not removed the container that took its place")
    named = containers.inspect(pause["name"])
    is_taken = named and named["Name"] == f"/{pause['name']}" and named["Id"] != pause["id"]
    if not is_taken and not pause["replacements"]:
        _configure(pause["id"], pause["name"], swap["restart_policy"])


def _configure(container: str, name: str, restart_policy: dict[str, Any]) -> None:
    found = containers.inspect(container)
    if found and (found["HostConfig"]["RestartPolicy"]["Name"] or "no") != (restart_policy["Name"] or "no"):
        containers.request("POST", f"/containers/{container}/update", {"RestartPolicy": restart_policy})
    if found and found["Name"] != f"/{name}":
        containers.request("POST", f"/containers/{container}/rename?name={name}")


def watch(pause: Pause, guard: str) -> None:
    """Wait until the pause no longer holds, act on that, and remove the container `guard`, in which this runs."""
    if not containers.inspect(guard):
        raise OSError(f"{containers.socket_path()} is not the engine that runs {pause['name']}")
    print(READY, pause["name"], flush=True)
    attempts = 0
    while True:
        with _exclusive(pause["folder"]):
            now = status(pause)
            if now == "restarted":
                give_way(pause)
                break
            attempts = attempts + 1 if now == "expired" else 0
            if attempts and (_try_to_restore(pause) or attempts == _ATTEMPTS):
                release(pause["folder"])
                break
        time.sleep(_RETRY_S if attempts else _LOOK_S)
    containers.remove(guard)


def _try_to_restore(pause: Pause) -> bool:
    try:
        _restore(pause)
    except OSError as error:
        print(error, flush=True)
        return False
    with suppress(OSError):  # the note may hold secrets
        _exec(pause["name"], {"Cmd": ["rm", "-f", pause["note"], RAY_NOTE], "User": "0"})
    return True


def _restore(pause: Pause) -> str | None:
    _remove_trials(pause)
    _withdraw(pause)
    if _is_first_run(pause):  # Docker is still stopping it
        containers.request("POST", f"/containers/{pause['id']}/stop?t={pause['grace_s']}", timeout_s=None)
    if pause["replacements"] and not _successor(pause):
        _wait(lambda: not containers.inspect(pause["id"]))
    container = _successor(pause) or _start(pause)
    discard_replacements(pause, keep=container)
    if container not in (pause["id"], *pause["replacements"]):
        return None
    ray = _read_note(container, RAY_NOTE)
    if ray and not ray["starts_with_container"]:
        _start_noted(container, ray)
    before = ["sh", "-c", _AFTER_RAY, ray["argv"][0]] if ray else []
    return _start_noted(container, _read_note(container, pause["note"]), before) if pause["needs_exec"] else None


def _is_first_run(pause: Pause) -> bool:
    container = containers.inspect(pause["id"])
    return bool(container and container["State"]["Running"] and container["State"]["StartedAt"] == pause["started_at"])


def _successor(pause: Pause) -> str | None:
    """Return the id of the container that runs in place of the paused run, whoever started it."""
    swap = pause.get("swap")
    for one in containers.listed():
        if swap and one["Id"] == swap["incoming"]:
            continue
        is_named = one["Id"] == pause["id"] or f"/{pause['name']}" in one["Names"]
        # A loop around `docker run` may give each container another name.
        is_new = one["Id"] not in pause["running"] and "autotune.study" not in (one["Labels"] or {})
        may_be_copy = is_new and one["ImageID"] == pause["image"] and not pause["needs_exec"]
        if (is_named or may_be_copy) and (details := containers.inspect(one["Id"])):
            is_later_run = details["State"]["Running"] and details["State"]["StartedAt"] != pause["started_at"]
            if is_later_run and (is_named or run_digest(details) == pause["command"]):
                return str(one["Id"])
    return None


def _start(pause: Pause) -> str:
    """Start the container. If someone has made a new one of that name meanwhile, it is theirs that serves."""
    named = containers.inspect(pause["name"])
    candidates = [containers.inspect(pause["id"]), named if named and named["Name"] == f"/{pause['name']}" else None]
    container = next(filter(None, [*candidates, *map(containers.inspect, pause["replacements"])]), None)
    if not container:
        raise OSError("it has been removed meanwhile. Start it as you usually do")
    if container["Id"] in pause["replacements"] and container["Name"] != f"/{pause['name']}":
        containers.request("POST", f"/containers/{container['Id']}/rename?name={pause['name']}")
    # A server that starts before the last trial's memory is back refuses to start, or gets a smaller cache.
    if wanted_gib := machine.number(machine.read(f"{pause['folder']}/available_gib") or ""):
        _wait(lambda: not (now := machine.memory()) or now["available_gib"] >= wanted_gib - _SLACK_GIB)
    containers.request("POST", f"/containers/{container['Id']}/start", timeout_s=60)
    return str(container["Id"])


def _read_note(container: str, note: str) -> dict[str, Any] | None:
    import tarfile  # here, since it would slow every agent's start

    packed = containers.request("GET", f"/containers/{container}/archive?path={note}")
    if not packed:
        return None
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        return dict(json.load(archive.extractfile(Path(note).name) or io.BytesIO()))


def _start_noted(container: str, server: dict[str, Any] | None, before: Sequence[str] = ()) -> str | None:
    """Start the process that a note describes, behind the words `before`, unless it runs already."""
    if not server:
        return None
    first_words = " ".join(" ".join(server["argv"]).split()[:3])
    processes = containers.get(f"/containers/{container}/top?ps_args=-ww%20-o%20pid,args") or {}
    if any(first_words in row[-1] for row in processes.get("Processes") or ()):
        return None
    shares_processes = (containers.inspect(container) or {}).get("HostConfig", {}).get("PidMode")
    command = ["sh", "-c", _TO_THE_LOG, "/dev/null" if shares_processes else "/proc/1/fd/1", *before, *server["argv"]]
    variables = [f"{name}={value}" for name, value in server["env"].items()]
    return _exec(container, {"Cmd": command, "User": server["user"], "Env": variables, "WorkingDir": server["folder"]})


def _exec(container: str, config: dict[str, Any]) -> str:
    made = containers.request("POST", f"/containers/{container}/exec", config)
    if not made:
        raise OSError("it ended at once")
    exec_id = str(json.loads(made)["Id"])
    containers.request("POST", f"/exec/{exec_id}/start", {"Detach": True})
    return exec_id


def discard_replacements(pause: Pause, keep: str | None) -> None:
    """Remove the replacements other than `keep`, the container that serves; none if there is no such container."""
    for replacement in pause["replacements"]:
        if keep and replacement != keep:
            with suppress(OSError):  # without its volumes, which are the owner's
                containers.request("DELETE", f"/containers/{replacement}")


def _remove_trials(pause: Pause) -> None:
    """End the lease of each job, whose keeper then ends it, and remove the containers even if no keeper is left."""
    jobs = []
    for owner in Path(pause["folder"]).parent.glob("*/owner"):
        with suppress(OSError, ValueError):
            if json.loads(owner.read_text()).get("autotune.lock") == pause["lock"]:
                owner.with_name("lease").unlink()
                jobs.append(owner.parent)
    containers.remove_labelled(f"autotune.lock={pause['lock']}")
    _wait(lambda: not any(job.exists() for job in jobs))


def _wait(done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _RELEASE_S
    while not done() and time.monotonic() < deadline:
        time.sleep(0.1)


@contextmanager
def _exclusive(folder: str) -> Iterator[None]:
    Path(folder).parent.mkdir(mode=0o700, exist_ok=True)  # a reboot empties /tmp
    Path(folder).mkdir(exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        Path(folder).mkdir(exist_ok=True)  # it may have been released meanwhile
        yield
    finally:
        os.close(descriptor)
