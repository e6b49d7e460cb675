"""When the snapshot of a `container:NAME` source is made, and when it is removed again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.launch import OwnFiles
from autotune.records import Source, host_name
from autotune.store.home import home


def _snapshots_of(sources: Iterable[Source]) -> dict[str, OwnFiles]:
    files = (source.launch.own_files for source in sources if source.launch)
    return {each.snapshot: each for each in files if each and each.snapshot}


def make_snapshots(sources: Iterable[Source], host: str, say: Callable[[str], None]) -> None:
    for name, files in _snapshots_of(sources).items():
        from autotune.sources.container import make_snapshot  # Docker's SDK is slow to load

        say(f"Copying the changed files of {files.container} to the image {name}, without its secrets.")
        make_snapshot(files, host)


def keep_for_export(source: Source) -> None:
    """Record that an export runs the source's snapshot, so that deleting the study leaves it."""
    for name in _snapshots_of([source]):
        _export_mark(name).parent.mkdir(parents=True, exist_ok=True)
        _export_mark(name).touch()


def _export_mark(snapshot: str) -> Path:
    return home() / "exported-images" / snapshot.removeprefix("local/")


def remove_snapshots(
    sources: Iterable[Source], host: str, say: Callable[[str], None], *, is_its_machine: bool = True
) -> None:
    """Remove each snapshot that no export and no container needs, and say which are kept."""
    for name in _snapshots_of(sources):
        from autotune.containers.containers import open_docker

        kept, later = f"Kept the image {name} on {host_name(host)}", f"`docker rmi {name}` removes it."
        if _export_mark(name).exists():
            say(f"{kept}, since an export runs it. {later}")
            continue
        if not is_its_machine:
            say(f"Kept the image {name}, since only the machine that started the study knows its exports. {later}")
            continue
        try:
            with open_docker(host) as dockerd, dockerd.client() as client:
                if dockerd.image(name):
                    client.api.remove_image(name)
                    say(f"Removed the image {name}.")
        except AutotuneError as error:  # a container uses it, or the host is out of reach
            say(f"{kept}: {str(error).rstrip('.')}. {later}")
