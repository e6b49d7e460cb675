"""What would make a worker serve something other than the head does, or keep it from joining."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from autotune.hosts.agent import weights as disk
from autotune.hosts.host import Host
from autotune.launch import Launch
from autotune.launchers.docker.backend import DockerBackend


def is_same_image(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Docker's two image stores give one image different ids."""
    is_same_build = one["RootFS"] == other["RootFS"] and one.get("Created") == other.get("Created")
    return bool(one["Id"] == other["Id"] or is_same_build)


def other_image(head: DockerBackend, worker: DockerBackend, reference: str) -> Iterator[str]:
    """A worker that lacks the image is no fault, since sparkrun copies the head's."""
    ours, theirs = head.dockerd.image(reference), worker.dockerd.image(reference)
    if ours and theirs and not is_same_image(ours, theirs):
        yield (
            f"The image {reference} is {ours['Id'][:19]} on {head.context.host} and {theirs['Id'][:19]} on "
            f"{worker.context.host}. Give both the same one: copy it with `docker save` and `docker load`."
        )


def other_weights(head: DockerBackend, worker: DockerBackend, launch: Launch) -> Iterator[str]:
    """sparkrun copies what a worker lacks of a model from the hub, but not weights that are named by a path."""
    first, second = head.context.host, worker.context.host
    for ours, theirs in zip(head.locations(launch), worker.locations(launch), strict=True):
        name = ours.weights.name
        here, there = ours.find(first), theirs.find(second)
        if here and not there and not ours.repository:
            yield f"The weights {theirs.host_path} are on {first} and not on {second}. Copy them there."
        elif here and there and (reason := _difference(first, here, second, there)):
            yield (
                f"The weights {name} on {second} are not those on {first}: {reason}. Copy {ours.host_path} from the "
                "node that has the right ones."
            )


def _difference(head: Host, here: disk.WeightFiles, worker: Host, there: disk.WeightFiles) -> str | None:
    if here["revision"] != there["revision"]:
        return f"they are at commit {str(there['revision'])[:12]}, and not {str(here['revision'])[:12]}"
    ours, theirs = head.call(disk.digests, here["path"]), worker.call(disk.digests, there["path"])
    for file, digest in ours.items():
        if file not in theirs and not here["revision"]:
            return f"{file} is missing"
        if theirs.get(file, digest) != digest:
            return f"{file} differs"
    return None
