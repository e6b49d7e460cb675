"""What `study apply` has replaced. It is kept outside the studies, so that --undo works after one is deleted."""

from __future__ import annotations

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

from autotune.containers.containers import OwnersContainer
from autotune.files import write_text
from autotune.hosts.agent.guard import command_digest
from autotune.store import home


@dataclass(frozen=True)
class Applied:
    """One replacement. It is saved before anything stops, and has taken effect if the container `kept_as` exists."""

    study: str
    host: str
    name: str  # of the container
    kept_as: str  # the name of the earlier container
    new_command: str  # the `command_of` the container that took its place
    restart_policy: dict[str, Any]  # this and the rest are the earlier container's
    removes_itself: bool
    address: str  # at which its server listens
    port: int


def command_of(container: OwnersContainer) -> str:
    """Return what a container is recognised by. Its id will not do: with --rm, it gets a new one at each pause."""
    return command_digest(" ".join(container.command))


def save(applied: Applied) -> None:
    folder = home() / "applied"
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / f"{time.time_ns()}.json", json.dumps(asdict(applied)))


def newest_first() -> list[Applied]:
    files = sorted((home() / "applied").glob("*.json"), reverse=True)
    return [Applied(**json.loads(file.read_bytes())) for file in files]


def name_to_keep(container: str, why: str) -> str:
    """Return the name for a container that is set aside now."""
    return f"{container}-{why}-{time.strftime('%Y%m%d-%H%M%S')}"
