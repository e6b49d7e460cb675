"""The containers that serve one model together, one on each node."""

from __future__ import annotations

import re
from collections.abc import Iterable

from autotune.containers.containers import OwnersContainer
from autotune.recipes.nodes import spanned

_SPARKRUNS = re.compile(r"(sparkrun_\w+?)_(node_\d+|head|worker)")


def with_peers(names: Iterable[str], nodes: int) -> tuple[str, ...]:
    """Add the names that sparkrun gives the same server's containers on other nodes. eugr's all have one name."""
    found = list(names)
    for match in filter(None, map(_SPARKRUNS.fullmatch, tuple(found))):
        found += [f"{match[1]}_{role}" for role in ("head", "worker", *(f"node_{rank}" for rank in range(nodes)))]
    return tuple(dict.fromkeys(found))


def nodes_of(container: OwnersContainer) -> int:
    """Return the fewest nodes on which the server runs that this container is a part of."""
    is_ray_worker = bool(container.ray and "--head" not in container.ray.argv)
    sizes = [spanned(server.argv, has_ray=bool(container.ray)) for server in container.servers]
    return max([2 if is_ray_worker else 1, *sizes])
