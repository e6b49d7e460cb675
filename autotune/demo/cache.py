"""The folder that holds the demo's downloads. An entry is either whole or absent."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from autotune.errors import InputError

Say = Callable[[str], None]


def cache_folder() -> Path:
    chosen = os.environ.get("AUTOTUNE_CACHE")
    return (Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("autotune")).absolute()


def cached(name: str, build: Callable[[Path], None], say: Say) -> Path:
    """The cache's folder `name`. If it is absent, `build` fills a draft, which takes that name only once whole."""
    folder = cache_folder() / name
    if folder.is_dir():
        return folder
    try:
        with locked(name, say):
            if not folder.is_dir():
                _build_and_rename(folder, build)
    except OSError as error:
        raise InputError(
            f"The demo cannot write to {folder.parent}: {error.strerror or error}. It needs 3 GB there. "
            "Make room, or set AUTOTUNE_CACHE to another folder."
        ) from error
    return folder


def _build_and_rename(folder: Path, build: Callable[[Path], None]) -> None:
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
    draft.mkdir()
    try:
        build(draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def locked(name: str, say: Say) -> Iterator[None]:
    """Be the only process that builds `name`. The kernel frees the lock however its holder ends."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(cache_folder() / f".{name}.lock")
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        say(f"Waiting for another autotune process, which is preparing {name}.")
        held = lock.acquire()
    with held:
        yield
