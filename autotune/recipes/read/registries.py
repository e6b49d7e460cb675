"""The registries that sparkrun has cloned on this machine. Nothing is fetched."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError
from autotune.files import load_yaml, read_text

SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Registry:
    """One of sparkrun's collections of recipes and mods, on disk."""

    name: str
    root: Path
    recipes: Path
    mods: Path
    is_visible: bool = True


def _clones() -> Path:
    return Path.home() / ".cache" / "sparkrun" / "registries"


def registry(name: str) -> Registry:
    """The registry of this name, or where it would be."""
    root = _clones() / name
    return next((known for known in registries() if known.name == name), Registry(name, root, root, root / "mods"))


def registries() -> list[Registry]:
    """Those that sparkrun's configuration lists, or without one, every clone."""
    listing = Path.home() / ".config" / "sparkrun" / "registries.yaml"
    data = load_yaml(read_text(listing), str(listing)) if listing.is_file() else None
    entries = data.get("registries") if isinstance(data, dict) else None
    if not isinstance(entries, list):
        entries = [{"name": clone.name} for clone in sorted(_clones().glob("[!_.]*"))]
    found = []
    for entry in entries:
        if isinstance(entry, dict) and entry.get("name") and entry.get("enabled", True):
            root = _clones() / str(entry["name"])
            recipes, mods = root / str(entry.get("subpath") or ""), root / str(entry.get("mods_subpath") or "mods")
            found.append(Registry(root.name, root, recipes, mods, bool(entry.get("visible", True))))
    return found


def find_recipe(reference: str) -> tuple[str, Path] | None:
    """The full name and the file of `@registry/name` or a bare `name`."""
    scope, _, name = reference[1:].partition("/") if reference.startswith("@") else ("", "", reference)
    endings = tuple(f"/{name}{suffix}" for suffix in ("", *SUFFIXES))
    matches = []
    for known in registries():
        if known.name == scope or (not scope and known.is_visible):
            files = [path for path in sorted(known.recipes.rglob("*.y*ml")) if path.as_posix().endswith(endings)]
            named = [(path.relative_to(known.recipes).with_suffix("").as_posix(), path) for path in files]
            exact = [pair for pair in named if pair[0] == name]
            matches += [(f"@{known.name}/{stem}", path) for stem, path in exact or named]
    if len(matches) > 1:
        names = ", ".join(full_name for full_name, _ in matches)
        raise InputError(f"{reference} matches several of sparkrun's recipes: {names}. Give one of those names.")
    return matches[0] if matches else None
