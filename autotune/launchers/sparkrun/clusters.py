"""The clusters that the owner has told sparkrun of."""

from __future__ import annotations

import json
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import InputError
from autotune.hosts.agent import machine
from autotune.records import LOCAL

_ANSWER_S = 60.0


@dataclass(frozen=True)
class Cluster:
    """A cluster as sparkrun has saved it."""

    name: str
    hosts: Mapping[str, str]  # each as --host names it -> as sparkrun does
    is_default: bool
    cache_dir: str | None  # where its models are kept, if not in the usual place


def saved_clusters() -> list[Cluster]:
    """Return them with the default one first; none if sparkrun is not installed."""
    if not shutil.which("sparkrun"):
        return []
    command = ["sparkrun", "cluster", "list", "--json"]
    try:
        listing = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_ANSWER_S)
        return sorted(map(_cluster, json.loads(listing.stdout)), key=lambda cluster: not cluster.is_default)
    except (OSError, subprocess.SubprocessError, ValueError, KeyError, TypeError):
        raise InputError(
            f"`{' '.join(command)}` did not list sparkrun's clusters. Run it to see why, or upgrade sparkrun."
        ) from None


def cluster_with(hosts: Sequence[str]) -> Cluster | None:
    return next((cluster for cluster in saved_clusters() if set(hosts) <= set(cluster.hosts)), None)


def _cluster(entry: Mapping[str, Any]) -> Cluster:
    hosts = {_destination(host, entry.get("user")): host for host in entry["hosts"]}
    return Cluster(entry["name"], hosts, entry["default"], entry.get("cache_dir"))


def _destination(host: str, user: str | None) -> str:
    if user in (None, machine.user()) and _is_this_machine(host):
        return LOCAL
    return f"{user}@{host}" if user else host


def _is_this_machine(host: str) -> bool:
    try:
        socket.create_server((host, 0)).close()  # only its own addresses can be bound
    except OSError:
        return False
    return True
