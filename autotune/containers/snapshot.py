"""Local images that keep what was changed in a container's own files, and none of its secrets.

The container itself is never committed, since a layer keeps whatever was in it. A new container of the same image is
given the changes that may be kept, and that one is committed.
"""

from __future__ import annotations

import hashlib
import io
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence

from autotune.containers.changed_files import Entry, changes_of, deleted, patient_client, read_changes, write_entries
from autotune.containers.containers import OwnersContainer
from autotune.containers.key_files import is_key_file, masked
from autotune.errors import HostUnavailable
from autotune.launch import OwnFiles

# A trial is given the host's own cache of models. The others may quote any secret, and no server needs them.
_NOT_NEEDED = re.compile(r".*(/\.cache/huggingface/(hub|xet)/|(\.log|_history|nohup\.out)$)")
_LARGEST_MASKED_BYTES = 32 << 20  # anything larger is weights or a library


def repository_of(container: str, kind: str) -> str:
    return "local/" + "-".join([*re.findall(r"[a-z0-9]+", container.lower()), kind])


def new_image_name(container: str, kind: str = "snapshot") -> str:
    """Return a name that no image has, so that each belongs to one study or export."""
    return f"{repository_of(container, kind)}:{uuid.uuid4().hex[:12]}"


def take_snapshot(container: OwnersContainer, files: OwnFiles, secrets: Collection[str]) -> None:
    """Make the image `files.snapshot`, while the container goes on running."""

    def is_left_out(path: str) -> bool:
        return path in files.key_files or bool(_NOT_NEEDED.match(path)) or (is_key_file(path) and path not in folders)

    assert files.snapshot
    changes = changes_of(container)
    folders = {path.rpartition("/")[0] for path in changes}
    entries = _without_secrets(read_changes(container, changes, is_left_out), secrets)
    make_image(container, files.snapshot, deleted(changes), entries)


def differing_files(
    container: OwnersContainer, snapshot: str, paths: Collection[str], secrets: Collection[str]
) -> list[str]:
    """Return those of the container's changed files that the snapshot lacks, or holds with another content."""
    changes, dockerd = changes_of(container), container.dockerd

    def digests(holder: OwnersContainer) -> dict[str, object]:
        found: dict[str, object] = {}
        for entry, content in _without_secrets(read_changes(holder, changes, _NOT_NEEDED.match), secrets):
            data = content.read() if content and entry.size <= _LARGEST_MASKED_BYTES else b""
            found[entry.name] = (entry.size, entry.linkname, hashlib.sha256(data).digest())
        return found

    with dockerd.client() as client:
        reader = client.api.create_container(snapshot, entrypoint=["never-started"])["Id"]
        try:
            then = digests(OwnersContainer(dockerd, client.api.inspect_container(reader)))
        finally:
            dockerd.remove(reader)
    now = digests(container)
    return [path for path in paths if now.get(path) != then.get(path)]


def _without_secrets(entries: Iterable[Entry], secrets: Collection[str]) -> Iterator[Entry]:
    for entry, content in entries:
        if content and entry.size <= _LARGEST_MASKED_BYTES:
            content = io.BytesIO(masked(entry.name, content.read(), secrets))
        yield entry, content


def make_image(container: OwnersContainer, name: str, removed: Sequence[str], entries: Iterable[Entry] = ()) -> None:
    """Make an image from the container's own, without the `removed` paths and with `entries`."""
    dockerd, base = container.dockerd, container.image_config
    request = {
        "Image": container.attrs["Image"],
        "Entrypoint": ["rm", "-rf", "--", *removed],
        "User": "0" if base.get("User") else "",
        "HostConfig": {"NetworkMode": "none", "Runtime": "runc"},  # NVIDIA's runtime would add its files
    }
    # Docker takes whatever is not stated here from the container that it commits.
    config = {"Entrypoint": base.get("Entrypoint") or [], "Cmd": base.get("Cmd"), "User": base.get("User")}
    with patient_client(dockerd) as client:
        builder = client.api.create_container_from_config(request)["Id"]  # type: ignore[no-untyped-call]
        try:
            if removed:
                client.api.start(builder)
                if client.api.wait(builder)["StatusCode"]:
                    reason = client.api.logs(builder, tail=1).decode(errors="replace").strip()
                    raise HostUnavailable(f"The files of {container} cannot be copied: {reason}")
            write_entries(dockerd, builder, entries)
            repository, _, tag = name.partition(":")
            client.api.commit(builder, repository, tag, conf=config)
        finally:
            dockerd.remove(builder)


def image_name(container: OwnersContainer) -> str:
    """Return the name that it was started by, or its image's id if that name has come to mean another image."""
    named, used = str(container.config["Image"]), str(container.attrs["Image"])
    return named if (container.dockerd.image(named) or {}).get("Id") == used else used
