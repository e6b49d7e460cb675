"""Checkpoints on the host's disk."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from autotune.hosts.agent import machine

SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
_MOST_FILES = 5000
_SAMPLES, _SAMPLE_BYTES = 8, 1 << 14


class WeightFiles(TypedDict):
    """A checkpoint as it lies on the disk."""

    path: str
    revision: str | None
    config: dict[str, Any] | None
    files: list[str]
    complete: bool
    sizes: dict[str, int]  # in bytes, of the files that hold weights


def at_path(path: str) -> WeightFiles | None:
    """Return a folder, or a single file with the names of its neighbours."""
    if not os.access(path, os.F_OK):
        return None
    single = not Path(path).is_dir()
    folder = Path(path).parent if single else Path(path)
    files = _files(folder, deep=not single)
    shards = (_json(folder / "model.safetensors.index.json") or {}).get("weight_map", {}).values()
    complete = any(name.endswith(SUFFIXES) for name in files) and set(shards) <= set(files)
    config = _json(folder / "config.json")
    sizes = {name: (folder / name).stat().st_size for name in files if name.endswith(SUFFIXES)}
    return {"path": path, "revision": None, "config": config, "files": files, "complete": complete, "sizes": sizes}


def in_cache(repository: str, revision: str | None) -> WeightFiles | None:
    """Return the snapshot that `revision` names in one repository's folder of a hub cache."""
    commit = (machine.read(f"{repository}/refs/{revision or 'main'}") or revision or "").strip()
    snapshots = list(Path(repository).glob("snapshots/*")) if os.access(repository, os.R_OK) else []
    if not commit and len(snapshots) == 1:  # fetched by its commit, which leaves no ref
        commit = snapshots[0].name
    found = at_path(f"{repository}/snapshots/{commit}") if commit else None
    if found:
        found["revision"] = commit
    return found


def whole_cache(hub: str) -> dict[str, WeightFiles]:
    """Return every model of a hub cache whose weights are all there, by its id."""
    models = {}
    for repository in sorted(Path(hub).glob("models--*")):
        found = in_cache(str(repository), None)
        if found and found["complete"]:
            models[repository.name[len("models--") :].replace("--", "/")] = found
    return models


def digests(path: str) -> dict[str, str]:
    """Return a digest of each file of weights, and of the config. It reads a few samples from all along each file."""
    folder = Path(path) if Path(path).is_dir() else Path(path).parent
    found = {}
    for name in _files(folder, deep=True) if Path(path).is_dir() else [Path(path).name]:
        if name.endswith(SUFFIXES) or name == "config.json":
            with suppress(OSError), (folder / name).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                samples = [os.pread(file.fileno(), _SAMPLE_BYTES, size * at // _SAMPLES) for at in range(_SAMPLES)]
                found[name] = f"{size} {hashlib.sha256(b''.join(samples)).hexdigest()}"
    return found


def drop_pages(paths: list[str]) -> None:
    """Take these checkpoints out of the page cache, which CUDA counts as used memory."""
    if not hasattr(os, "posix_fadvise"):
        return
    for path in map(Path, paths):
        for file in [path / name for name in _files(path, deep=True)] or [path]:
            if file.name.endswith(SUFFIXES):
                with suppress(OSError), file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _files(folder: Path, deep: bool) -> list[str]:
    names: list[str] = []
    for visited, (parent, children, files) in enumerate(os.walk(folder)):
        present = (Path(parent, name) for name in files if os.access(Path(parent, name), os.F_OK))
        names += [str(file.relative_to(folder)) for file in present]
        children[:] = [name for name in children if not name.startswith(".")]
        if not deep or len(names) + visited > _MOST_FILES:
            break
    return sorted(names[:_MOST_FILES])


def _json(path: Path) -> dict[str, Any] | None:
    try:
        found = json.loads(machine.read(str(path), 64 << 20) or "")
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None
