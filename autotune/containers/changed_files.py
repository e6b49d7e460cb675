"""The files that mods, the server or the owner changed in a container: which they are, and how to copy them."""

from __future__ import annotations

import io
import re
import tarfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO

import docker

from autotune.containers.containers import RESTART_NOTE, OwnersContainer, ServerProcess
from autotune.hosts.agent.guard import RAY_NOTE
from autotune.hosts.dockerd import Dockerd

Entry = tuple[tarfile.TarInfo, IO[bytes] | None]  # named by its absolute path; a regular file has its content

_ADDED, _DELETED = 1, 2  # in Docker's list of changes
_REMADE = re.compile(r"/(dev|proc|sys)(/|$)|.*/__pycache__(/|$)")
# Put there at each start by Docker, and by NVIDIA's runtime and its CDI hooks: empty files to mount the driver on,
# links to those, and the loader's settings for them.
_INJECTED = re.compile(
    r"(/var)?/run(/|$)|(/usr)?/s?bin/(docker-init|nvidia-[\w.-]+|nv-[\w-]+)$|/var/cache/ldconfig"
    r"|/etc/(ld\.so\.cache|ld\.so\.conf\.d/[^/]*(nvcr|nvidia|compat)|nvidia|vulkan|OpenCL)"
    r"|(/usr)?/(lib|lib64|share)/(?!python)([\w.-]+/){0,3}"
    r"(lib(cuda|nv|GLX_indirect)[^/]*$|[^/]*nvidia|(vdpau|glvnd|egl|vulkan|gbm)(/|$))"
)
# What a server leaves behind by running, and makes again if it is missing.
_SCRATCH = re.compile(
    r"/tmp/(?!\.local)|.*/(\.cache|\.triton|\.tilelang|\.nv|\.config/vllm)(/|$)|.*(\.log|\.pid|_history|nohup\.out)$"
)
_COPY_S = 3600  # Docker is silent while it copies, and weights that were fetched into a container are tens of GB
_MANY_FILES = 20  # with so many changed in one folder, one request for the folder is faster than one for each
_CHUNK_BYTES = 1 << 20


def changed_files(container: OwnersContainer) -> list[str]:
    """Return the files that were added, changed or deleted since it was made. Of a new folder, its contents count."""
    changes = _diff(container)
    places = [container.config["WorkingDir"], RESTART_NOTE, RAY_NOTE, *_mount_points(container)]
    not_files = {*places, *_parents([*places, *changes]), "/tmp", "/root", "/var/tmp"}
    return sorted(path for path in changes.keys() - not_files if not (_INJECTED.match(path) or _REMADE.match(path)))


def changes_of(container: OwnersContainer) -> dict[str, int]:
    """Return the kind of each change that a copy of the container needs, by its path. Folders count too."""
    changes = _diff(container)
    skipped = {RESTART_NOTE, RAY_NOTE, *_mount_points(container), *filter(_REMADE.match, changes)}
    folders = _parents(changes)
    holding_changes = _parents(changes.keys() - skipped - folders)
    # Python leaves compiled files in hundreds of its own folders, and each folder would cost a request.
    skipped |= {path for path in folders - holding_changes if "/lib/python" in path}
    return {path: kind for path, kind in changes.items() if path not in skipped}


def _diff(container: OwnersContainer) -> dict[str, int]:
    with patient_client(container.dockerd) as client:
        return {change["Path"]: change["Kind"] for change in client.api.diff(container.id) or ()}


def deleted(changes: Mapping[str, int]) -> list[str]:
    return [path for path, kind in changes.items() if kind == _DELETED]


def that_matter(paths: Sequence[str], server: ServerProcess) -> list[str]:
    """Return those that may change what the server does: all but scratch files, and those if its command names them."""
    words = [*server.argv, *(value for name, value in server.env.items() if name != "HOME"), server.folder]
    named = {path.rstrip("/") for word in words for path in re.findall(r"/[^\s:,=\"']+", word)} - {"/tmp"}

    def is_named(path: str) -> bool:
        # A cache that a variable merely points to is still a cache.
        folders = () if "cache" in path else PurePosixPath(path).parents
        return path in named or any(str(folder) in named for folder in folders)

    return [path for path in paths if not _SCRATCH.match(path) or (is_named(path) and not path.endswith(".log"))]


def read_changes(
    container: OwnersContainer, changes: Mapping[str, int], is_left_out: Callable[[str], object] = lambda path: False
) -> Iterator[Entry]:
    """Yield each added or changed file and folder. The content of one must be read before the next is asked for."""
    wanted = {path for path, kind in changes.items() if kind != _DELETED and not is_left_out(path)}
    changed_in = Counter(str(PurePosixPath(path).parent) for path in wanted if not _INJECTED.match(path))
    # Docker's archive of a folder has everything in it, the weights that are mounted there too.
    too_wide = _parents([*_mount_points(container), *(changes.keys() - wanted)])
    copied: set[str] = set()
    for path in sorted(wanted):
        if path in copied:
            continue
        is_whole = path not in too_wide and (changes[path] == _ADDED or changed_in[path] >= _MANY_FILES)
        for entry, content in read_path(container, path, is_whole=is_whole):
            is_stub = _INJECTED.match(entry.name) and not (entry.size or entry.isdir())
            if entry.name in wanted and not is_stub and (entry.linkname in copied or not entry.islnk()):
                copied.add(entry.name)
                yield entry, content


def read_path(container: OwnersContainer, path: str, *, is_whole: bool = False) -> Iterator[Entry]:
    """Yield a file or a folder, and with `is_whole` the folder's contents. Yield nothing if it is gone."""
    folder = PurePosixPath(path).parent
    with container.dockerd.client() as client:
        # The SDK's `get_archive` cannot be closed early, and Docker locks the container until it is.
        url = f"{client.api.base_url}/v{client.api.api_version}/containers/{container.id}/archive"
        plain = {"Accept-Encoding": "identity"}
        with client.api.get(url, params={"path": path}, headers=plain, stream=True, timeout=_COPY_S) as response:
            if response.status_code == 404:
                return
            response.raise_for_status()
            with tarfile.open(fileobj=response.raw, mode="r|") as archive:
                for entry in archive:
                    content = archive.extractfile(entry) if entry.isreg() else None
                    entry.name = str(folder / entry.name)
                    entry.linkname = str(folder / entry.linkname) if entry.islnk() else entry.linkname
                    yield entry, content
                    if not is_whole:
                        return


def write_entries(dockerd: Dockerd, container: str, entries: Iterable[Entry]) -> None:
    """Put files into a container, with their owners and permissions. They are streamed, and never lie on a disk."""

    def chunks() -> Iterator[bytes]:
        for entry, content in entries:
            entry.pax_headers = {key: text for key, text in entry.pax_headers.items() if "xattr" in key}
            yield entry.replace(name=entry.name.lstrip("/"), deep=False).tobuf()
            while data := (content or io.BytesIO()).read(_CHUNK_BYTES):
                yield data
            if padding := -entry.size % tarfile.BLOCKSIZE:
                yield bytes(padding)
        yield bytes(2 * tarfile.BLOCKSIZE)

    with patient_client(dockerd) as client:
        client.api.put_archive(container, "/", chunks())


@contextmanager
def patient_client(dockerd: Dockerd) -> Iterator[docker.DockerClient]:
    with dockerd.client() as client:
        usual, client.api.timeout = client.api.timeout, _COPY_S
        try:
            yield client
        finally:
            client.api.timeout = usual


def _mount_points(container: OwnersContainer) -> set[str]:
    return {*(mount["Destination"] for mount in container.attrs["Mounts"]), *(container.host_config.get("Tmpfs") or ())}


def _parents(paths: Collection[str]) -> set[str]:
    return {str(parent) for path in paths for parent in PurePosixPath(path).parents}
