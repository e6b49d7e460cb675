"""Holds a study to the mods and the engine on which it began, as an image's id holds it to one image."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from autotune.launch import Copy, Launch

_LITTER = {".git", "__pycache__", ".DS_Store"}  # these change without anyone's meaning to change the mod


def copied_files(launch: Launch) -> dict[str, str]:
    """A digest of each mod, and of what `pre_exec` copies into the container, by a name for a message."""
    digests = {f"the mod {mod.path}": _digest(Path(mod.path)) for mod in launch.mods if mod.path}
    for step in launch.pre_exec:
        if isinstance(step, Copy):
            digests[f"the pre_exec source {step.source}"] = _digest(Path(step.source))
    return digests


def change_between(earlier: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """A message on what is no longer as it was, if anything."""
    changed = [name for name, digest in now.items() if earlier.get(name, digest) != digest]
    if not changed:
        return None
    return (
        f"Since this study began, {' and '.join(changed)} {'has' if len(changed) == 1 else 'have'} changed, and "
        "trials on two builds cannot be compared. Put back what the study was measured on and resume, or start a "
        "new study."
    )


def _digest(path: Path) -> str:
    total = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        name = file.relative_to(path)
        if _LITTER.isdisjoint(name.parts) and file.is_file():
            with suppress(OSError), file.open("rb") as opened:  # the copying names a file that cannot be read
                total.update(bytes(name) + b"\0" + hashlib.file_digest(opened, "sha256").digest())
    return total.hexdigest()[:16]
