"""What mods, or the owner, changed in a container's own files, kept as a local image."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

import docker

from autotune.containers.containers import RESTART_NOTE, OwnersContainer, ServerProcess, variables_of
from autotune.hosts.dockerd import Dockerd
from autotune.secrets import is_secret_name

_MODIFIED = 0  # in Docker's list of changes
# Put there by Docker and by NVIDIA's runtime at each start.
_INJECTED = re.compile(
    r"/(dev|run|var/run|proc|sys)(/|$)|(/usr)?/s?bin/(docker-init|nvidia-[\w-]+)$|/etc/(ld\.so\.|nvidia|vulkan)"
    r"|(/usr)?/(lib|lib64|share)/([\w-]+/)?(lib(cuda|nv|\w+_nvidia)[\w.-]*$|(nvidia|vdpau|glvnd|egl|vulkan)(/|$))"
    r"|/var/cache/ldconfig"
)
# What a server leaves behind by running, and makes again if it is missing.
_SCRATCH = re.compile(
    r"/tmp/(?!\.local)|.*/(__pycache__|\.cache|\.triton|\.tilelang|\.nv|\.config/vllm)(/|$)"
    r"|.*(\.log|\.pid|_history|nohup\.out)$"
)
_COPY_S = 3600  # Docker is silent while it copies, and weights that were fetched into a container are tens of GB


def changed_files(container: OwnersContainer) -> list[str]:
    """Files that were added, changed or deleted since it was made. Of a new folder, its contents are listed."""
    with _patient_client(container.dockerd) as client:
        changes = client.api.diff(container.id) or ()
    mounted = {mount["Destination"] for mount in container.attrs["Mounts"]}
    not_files = {RESTART_NOTE, container.config["WorkingDir"], *mounted, *(container.host_config.get("Tmpfs") or ())}
    for path in [*not_files, *(change["Path"] for change in changes)]:
        not_files.update(map(str, PurePosixPath(path).parents))
    emptied = {change["Path"] for change in changes if change["Kind"] == _MODIFIED} & {"/tmp", "/root", "/var/tmp"}
    paths = {change["Path"] for change in changes} - not_files - emptied
    return sorted(path for path in paths if not _INJECTED.match(path))


def that_matter(paths: Sequence[str], server: ServerProcess) -> list[str]:
    """Those that may change what the server does: all but scratch files, and those too if its command names them."""
    words = [*server.argv, *(value for name, value in server.env.items() if name != "HOME"), server.folder]
    named = {path.rstrip("/") for word in words for path in re.findall(r"/[^\s:,=\"']+", word)} - {"/tmp"}

    def is_named(path: str) -> bool:
        # A cache that a variable merely points to is still a cache.
        folders = () if "cache" in path else PurePosixPath(path).parents
        return path in named or any(str(folder) in named for folder in folders)

    return [path for path in paths if not _SCRATCH.match(path) or (is_named(path) and not path.endswith(".log"))]


def snapshot(container: OwnersContainer, version: object) -> str:
    """The name of an image with the container's files as they are. One `version` is taken once. It keeps running."""
    repository = "local/" + "-".join([*re.findall(r"[a-z0-9]+", container.name.lower()), "snapshot"])
    tag = hashlib.sha256(repr((container.id, version)).encode()).hexdigest()[:12]
    if not container.dockerd.image(f"{repository}:{tag}"):
        # Docker copies the container's variables and labels into the image, unless it is given others.
        own_labels = set(container.config.get("Labels") or ()) - set(container.image_config.get("Labels") or ())
        secrets = filter(is_secret_name, variables_of(container.config))
        blanked = {"Env": [f"{name}=" for name in secrets], "Labels": dict.fromkeys(own_labels, "")}
        with _patient_client(container.dockerd) as client:
            client.api.commit(container.id, repository, tag, pause=False, conf=blanked)
    return f"{repository}:{tag}"


def image_name(container: OwnersContainer) -> str:
    """The name that it was started by, unless that has come to mean another image."""
    named, used = str(container.config["Image"]), str(container.attrs["Image"])
    return named if (container.dockerd.image(named) or {}).get("Id") == used else used


@contextmanager
def _patient_client(dockerd: Dockerd) -> Iterator[docker.DockerClient]:
    with dockerd.client() as client:
        usual, client.api.timeout = client.api.timeout, _COPY_S
        try:
            yield client
        finally:
            client.api.timeout = usual
