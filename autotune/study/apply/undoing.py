"""`study apply --undo`: bring back the container that was kept."""

from __future__ import annotations

from autotune.containers import pausing, swap
from autotune.containers.changed_files import changed_files, that_matter
from autotune.containers.containers import OwnersContainer, find_container
from autotune.containers.managers import manager_of
from autotune.containers.replacement import discard
from autotune.errors import AutotuneError, HostUnavailable, InputError
from autotune.hosts.agent import guard
from autotune.study.apply import history
from autotune.study.apply.applying import BOOT_LIMIT_S, Confirm, Say, locked_docker
from autotune.study.apply.history import Applied
from autotune.study.deadline import interrupted_by


def undo(study: str | None, *, confirm: Confirm, say: Say) -> None:
    """Go back one step from what this study applied; without a study, in the container that was last replaced."""
    records = [applied for applied in history.newest_first() if study in (None, applied.study)]
    if not records:
        what = f"No study named {study} has" if study else "No study has"
        raise InputError(f"{what} been applied from this machine, so there is nothing to undo.")
    host, name = records[0].host, records[0].name
    with locked_docker(host, name, say) as dockerd:
        for applied in records:
            if (applied.host, applied.name) == (host, name) and (kept := find_container(dockerd, applied.kept_as)):
                _bring_back(applied, kept, confirm, say)
                return
    raise InputError(f"There is nothing to undo: no earlier {name} is kept. It was brought back already, or removed.")


def _bring_back(applied: Applied, kept: OwnersContainer, confirm: Confirm, say: Say) -> None:
    dockerd, name = kept.dockerd, applied.name
    current = find_container(dockerd, name)
    if kept.is_running:
        raise InputError(f"The earlier container, {kept}, is running. Stop it, and run the command again.")
    is_serving = bool(current and current.is_running and pausing.health_status(current, applied.address, applied.port))
    if current and (manager := manager_of(current)):
        raise InputError(f"{manager.name} now manages {current}, so nothing was changed. Change {manager.file}.")
    is_as_applied = bool(current and history.command_of(current) == applied.new_command)
    is_disposable = bool(current and is_as_applied and _has_no_new_files(current, kept))
    if current and not is_as_applied:
        confirm(f"{current} is not the container that was applied. Stop it, and bring back {kept.name}?")
        is_serving = current.is_running
    if current and is_serving and (obstacle := pausing.obstacle_to_restoring(current)):
        raise InputError(f"{current}: {obstacle}. Nothing was changed. Stop it yourself, and run the command again.")

    incoming, undone_as = _incoming(applied, kept), history.name_to_keep(name, "undone")
    if current and is_serving:
        with swap.swapped(current, incoming, kept_as=undone_as, watch=interrupted_by, say=say) as exec_id:
            address, port = _wait(applied, incoming, exec_id, say)
    else:  # there is no server to go back to
        if current:
            dockerd.host.call(guard.set_aside, current.id, undone_as)
        exec_id = dockerd.host.call(
            guard.put_in_service, incoming.container.id, name, applied.restart_policy, incoming.note
        )
        address, port = _wait(applied, incoming, exec_id, say)

    incoming.container.remove_restart_note()
    if incoming.is_a_copy:
        discard(kept)
    say(f"{name} is as it was before the study {applied.study} was applied, and answers at {address}:{port}.")
    if undone := find_container(dockerd, undone_as):
        if is_disposable:
            discard(undone)
        else:
            say(f"The container that it replaces may hold work of yours, so it is kept, stopped, as {undone_as}.")


def _has_no_new_files(current: OwnersContainer, kept: OwnersContainer) -> bool:
    """Return whether the container has changed no files that the kept one has not, other than logs and caches."""
    server = current.server()
    return bool(server and set(that_matter(changed_files(current), server)) <= set(changed_files(kept)))


def _incoming(applied: Applied, kept: OwnersContainer) -> swap.Incoming:
    """Return the container to restore. One that had --rm is copied, since an existing one cannot be given that."""
    if not applied.removes_itself:
        return swap.Incoming(kept, applied.restart_policy, is_a_copy=False)
    copy = swap.copy_of(kept, applied.name, {}, removes_itself=True)
    if server := kept.restart_note():
        copy.leave_restart_note(server)
    return swap.Incoming(copy, applied.restart_policy, is_a_copy=True)


def _wait(applied: Applied, incoming: swap.Incoming, exec_id: str | None, say: Say) -> tuple[str, int]:
    say(f"Starting the earlier {applied.name}, and waiting for /health.")
    try:
        return swap.wait_until_healthy(
            incoming.container, applied.address, applied.port, within_s=BOOT_LIMIT_S, exec_id=exec_id
        )
    except HostUnavailable:
        raise
    except AutotuneError as error:
        log = "" if incoming.is_a_copy else f" See `docker logs {incoming.container.id[:12]}`."
        raise AutotuneError(f"The earlier {applied.name} did not start. {error}{log}") from None
