"""Puts one container in the place of another, so that one of the two serves whatever happens to autotune.

A swap is a pause of the outgoing container, whose record names the incoming one. Until the guard is removed, the end
of its lease withdraws the incoming container and starts the outgoing one. Removing the guard makes the swap final.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from autotune.containers import pausing
from autotune.containers.changed_files import changes_of, deleted, read_changes, write_entries
from autotune.containers.containers import RESTART_NOTE, OwnersContainer, find_container
from autotune.containers.guard import guarded_pause, remove_guard, start_guard
from autotune.containers.replacement import create_like, discard
from autotune.containers.snapshot import image_name, make_image, new_image_name
from autotune.errors import AutotuneError, HostUnavailable, InputError
from autotune.hosts import host as hosts
from autotune.hosts.agent import guard, lease, machine
from autotune.hosts.agent.guard import Pause, Swap
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.job import pauses

_HOLDER = "apply"  # of the lease
_STEADY_S, _STEADY_GIB = 5.0, 0.25

# Calls its argument again and again while a block runs, and interrupts the block with the first error that it returns.
Watch = Callable[[Callable[[], AutotuneError | None]], AbstractContextManager[None]]


@dataclass(frozen=True)
class Incoming:
    """A stopped container that is to serve under another's name."""

    container: OwnersContainer
    restart_policy: dict[str, Any]
    is_a_copy: bool  # which is removed if the swap fails; any other container is kept under its present name

    @property
    def note(self) -> str | None:
        """The file in it that says how to start its server, if the container does not start that by itself."""
        server = self.container.restart_note()
        return RESTART_NOTE if server and not server.starts_with_container else None


def copy_of(
    container: OwnersContainer, name: str, settings: Mapping[str, Any], *, removes_itself: bool
) -> OwnersContainer:
    """Create a container that differs in `settings`. Unless they name an image, it gets the changed files too."""
    has_files = "Image" not in settings and not container.host_config.get("ReadonlyRootfs")
    changes = changes_of(container) if has_files else {}
    image = image_name(container)
    if removed := deleted(changes):
        image = new_image_name(name, "base")
        make_image(container, image, removed)
    copy = create_like(
        container, f"{name}-next-by-autotune", {"Image": image, **settings}, {"AutoRemove": removes_itself}
    )
    try:
        if changes:
            write_entries(container.dockerd, copy.id, read_changes(container, changes))
    except BaseException:
        discard(copy)
        raise
    return copy


def finish_interrupted(dockerd: Dockerd, name: str, say: Callable[[str], None]) -> None:
    """Go back from a swap that a killed command left under way. The caller holds the host's lock."""
    if not (pause := guarded_pause(dockerd, name)):
        return
    if not pause.get("swap"):
        raise InputError(f"{name} is paused by a study. `autotune study stop` starts it again.")
    say(f"An earlier `autotune study apply` was interrupted while it replaced {name}.")
    _go_back(dockerd, pause, say)


@contextmanager
def swapped(
    outgoing: OwnersContainer, incoming: Incoming, *, kept_as: str, watch: Watch, say: Callable[[str], None]
) -> Iterator[str | None]:
    """Start `incoming` in the place of `outgoing`, and go back if the block raises.

    It yields the id of the server's `docker exec`, if it needs one. Afterwards `outgoing` is kept as `kept_as`.
    """
    dockerd, container = outgoing.dockerd, incoming.container
    pause = _guarded(outgoing, incoming)
    try:
        with watch(lambda: _renew(dockerd, pause)):
            say(f"Stopping {outgoing}.")
            pausing.stop(dockerd, pause)
            _wait_for_memory(dockerd, pause)
            yield dockerd.host.call(guard.swap_in, pause, kept_as, incoming.restart_policy, incoming.note)
        remove_guard(dockerd, pause)
        serving = find_container(dockerd, pause["name"])
        if not (serving and serving.id == container.id and serving.is_running):  # the guard may have acted first
            raise AutotuneError(f"The new {outgoing} was stopped before it had been accepted.")
    except BaseException as error:
        _go_back(dockerd, pause, say, after=error)
        raise
    if pause["replacements"]:
        dockerd.host.call(guard.discard_replacements, pause, pause["replacements"][-1])


def _guarded(outgoing: OwnersContainer, incoming: Incoming) -> Pause:
    """Return the pause of the outgoing container, once a guard watches over it. Nothing has stopped yet."""
    dockerd, container, pause = outgoing.dockerd, incoming.container, None
    try:
        pause = pausing.prepare(outgoing)
        pause["swap"] = Swap(
            incoming=container.id,
            kept_as=None if incoming.is_a_copy else container.name,
            restart_policy=outgoing.host_config["RestartPolicy"],
        )
        dockerd.host.call(guard.take, pause["folder"], _HOLDER, hosts.LEASE_S)
        start_guard(dockerd, pause)
    except BaseException:
        if incoming.is_a_copy:
            discard(container)
        if pause:
            dockerd.host.call(guard.discard_replacements, pause, pause["id"])
            outgoing.remove_restart_note()
        raise
    return pause


def _renew(dockerd: Dockerd, pause: Pause) -> AutotuneError | None:
    """Renew the lease, and return the error that ends the swap if the pause no longer holds."""
    with suppress(HostUnavailable):
        dockerd.host.call(lease.renew, f"{pause['folder']}/lease", hosts.LEASE_S)
        status = dockerd.host.call(guard.status, pause)
        if status == "restarted":
            return AutotuneError(
                f"Something else started {pause['name']} again, such as systemd or a loop in a script. "
                "Give that the settings from `autotune study export`."
            )
        if status == "expired":
            return AutotuneError(f"{dockerd.host} restarted, or heard nothing from autotune for {hosts.LEASE_S:g} s.")
    return None


def _wait_for_memory(dockerd: Dockerd, pause: Pause) -> None:
    """Wait until a GPU's driver has stopped giving memory back, since a server sizes its cache by what is free."""
    most_gib = 0.0
    while dockerd.host.gpu and (now := dockerd.host.call(machine.memory)):
        if now["available_gib"] < most_gib + _STEADY_GIB:
            dockerd.host.call(guard.note_memory, pause["folder"])
            return
        most_gib = now["available_gib"]
        time.sleep(_STEADY_S)


def _go_back(dockerd: Dockerd, pause: Pause, say: Callable[[str], None], after: BaseException | None = None) -> None:
    name = pause["name"]
    say(f"Going back to the earlier {name}.")
    cause = f"{after}\n" if isinstance(after, AutotuneError) else ""
    try:
        exec_id = dockerd.host.call(guard.restore, pause)
        remove_guard(dockerd, pause)
    except HostUnavailable as error:
        raise HostUnavailable(
            f"{cause}{name} has NOT come back yet: {str(error).rstrip('.')}. Its guard goes on trying."
        ) from None
    try:
        address = pausing.wait_for_answer(dockerd, pause, exec_id)
    except AutotuneError as error:
        raise AutotuneError(f"{cause}{name} did NOT come back: {str(error).rstrip('.')}.") from None
    if container := find_container(dockerd, name):
        container.remove_restart_note()
    say(f"{name} answers again at {address}." if address else f"{name} is running again.")


def wait_until_healthy(
    container: OwnersContainer, address: str, port: int, *, within_s: float, exec_id: str | None = None
) -> tuple[str, int]:
    """Return the address and port at which the host reaches the server, once /health says that it is ready."""
    deadline = time.monotonic() + within_s
    for wait_s in pauses():
        now = still_running(container, exec_id)
        reached = pausing.reached_at(now, address, port)
        if reached and pausing.health_status(now, address, port) == 200:
            break
        if time.monotonic() > deadline:
            raise AutotuneError(f"The server was not ready after {within_s:.0f} s.")
        time.sleep(max(wait_s, 0.2))
    assert reached
    return reached


def look_again(container: OwnersContainer) -> OwnersContainer | None:
    """Return a new look at a running container; None if it has been stopped, restarted or replaced since."""
    now = find_container(container.dockerd, container.name)
    is_same_run = now and now.is_running and now.attrs["State"]["StartedAt"] == container.attrs["State"]["StartedAt"]
    return now if is_same_run else None


def still_running(container: OwnersContainer, exec_id: str | None = None) -> OwnersContainer:
    """Return a new look at a container. Raise if its server has ended, even if Docker has started it again."""
    now = find_container(container.dockerd, container.id)
    is_first_run = now and now.attrs["State"]["Status"] == "running" and not now.attrs["RestartCount"]
    if not now or not is_first_run or (exec_id and pausing.exec_has_ended(container.dockerd, exec_id)):
        raise AutotuneError("The server ended.")
    return now
