"""--pause before anything is stopped: whether it can be done, what else is in the way, and the time that it takes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from autotune.containers.clusters import nodes_of, with_peers
from autotune.containers.containers import find_container, no_such_container, open_docker, running_servers
from autotune.containers.pausing import refuse_unless_restorable
from autotune.errors import HostUnavailable, InputError
from autotune.records import LaunchOptions, Study
from autotune.store import StoredStudy

# The owner's server is taken to boot as the study's slowest trial did, but from a cold page cache.
_BOOTS_KEPT_FREE = 1.5
_RESTART_S = 20.0  # to remove the last trial's server, start the owner's container and see that it answers


def paused_names(options: LaunchOptions) -> tuple[str, ...]:
    return with_peers(options.pause, len(options.hosts))


def check(options: LaunchOptions, say: Callable[[str], None], *, is_new: bool = True) -> None:
    """Refuse a --pause that could not be undone. A study that is not new may have paused its containers already."""
    unknown = dict.fromkeys(options.pause, "")
    sizes: dict[str, int] = {}  # of the clusters that the containers belong to
    for host in options.hosts if options.pause else ():
        with open_docker(host) as dockerd:
            for name in paused_names(options):
                container = find_container(dockerd, name)
                if container is None and name in unknown:
                    unknown[name] = no_such_container(dockerd, name)
                elif container:
                    unknown.pop(name, None)
                    if container.is_running:
                        refuse_unless_restorable(container)
                        if (nodes := nodes_of(container)) > 1:
                            sizes[str(container)] = nodes
    if unknown and is_new:
        raise InputError(f"--pause: {next(iter(unknown.values()))}")
    if len(sizes) < max(sizes.values(), default=0):
        raise InputError(
            f"--pause: {next(iter(sizes))} is part of a server on {max(sizes.values())} nodes, which would not come "
            "back unless all of them were paused. Nothing was stopped. The study's hosts must include each node: give "
            "--launcher sparkrun for sparkrun's default cluster, or a --host for each. If the containers' names "
            "differ, give each a --pause."
        )
    for sentence in unpaused_servers(options):
        say(sentence)


def unpaused_servers(options: LaunchOptions) -> list[str]:
    """Return a sentence for each server of the owner's that would share a host with the trials."""
    sentences = []
    for host in options.hosts:
        with suppress(HostUnavailable), open_docker(host) as dockerd:
            named = filter(None, (find_container(dockerd, name) for name in paused_names(options)))
            paused = {container.name for container in named}
            sentences += [
                f"A server is running in the container {server.container} on {dockerd.host}, and would take memory "
                f"and time from the trials. Add --pause {server.container} to stop it until the study ends."
                for server in running_servers(dockerd)
                if server.container not in paused
            ]
    return sentences


def keep_time_for_hand_back(stored: StoredStudy, study: Study) -> None:
    """Call as the study goes on, so that with --until the owner's server answers again by then."""
    if not study.launch.pause or study.goal.until is None:
        return
    boot_s = max((trial.boot.seconds for trial in study.trials if trial.boot), default=0.0)
    needed_s = _RESTART_S + _BOOTS_KEPT_FREE * boot_s
    if needed_s > study.goal.handback_s:
        stored.change(lambda header: replace(header, goal=replace(header.goal, handback_s=needed_s)))
