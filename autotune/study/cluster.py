"""The hosts of a study that was given none, and whose launcher is sparkrun."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autotune.launchers.sparkrun.clusters import saved_clusters
from autotune.sources.notes import CONTAINER
from autotune.study.options import Options


def on_sparkruns_cluster(options: Options, references: Sequence[str]) -> Options:
    """Return the options with the hosts of sparkrun's default cluster, if it has one."""
    if options.launcher != "sparkrun" or options.hosts:
        return options
    hosts = next((list(cluster.hosts) for cluster in saved_clusters() if cluster.is_default), [])
    if references[0].startswith(CONTAINER):  # a running server may be on any of them, and trials take the first ones
        name, nodes = references[0].removeprefix(CONTAINER).strip(), len(hosts)
        hosts.sort(key=lambda host: _distance(host, name, nodes))
    return replace(options, hosts=tuple(hosts) or None)


def _distance(host: str, name: str, nodes: int) -> int:
    """Return 0 for the host whose container of this name has the server, 1 for its peers, and 2 for the others."""
    from autotune.containers.clusters import with_peers  # Docker's SDK is slow to load
    from autotune.containers.containers import find_container, open_docker

    with open_docker(host) as dockerd:
        found = [find_container(dockerd, peer) for peer in with_peers([name], nodes)]
        if found[0] and any("--headless" not in server.argv for server in found[0].servers):
            return 0
        return 1 if any(found) else 2
