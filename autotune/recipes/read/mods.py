"""Find a recipe's mods where its launcher looks for them."""

from __future__ import annotations

from os.path import isfile
from pathlib import Path

from autotune.launch import Mod, Style
from autotune.recipes.read.registries import registries, registry


def find_mod(reference: str, folder: str | Path | None, style: Style) -> Mod:
    """eugr looks in its checkout. sparkrun, which runs both formats, looks beside the recipe and in registries."""
    places = list(dict.fromkeys(_places(reference, Path(folder) if folder else None, style)))
    # os.path.isfile answers False for a name that is too long or a folder that may not be read.
    found = next((p for p in places if isfile(p / "run.sh") or (p.suffix == ".zip" and isfile(p))), None)  # noqa: PTH113
    name = Path(reference).name.removesuffix(".zip")
    return Mod(name, str(found.resolve()) if found else None, tuple(map(str, places)))


def _places(reference: str, folder: Path | None, style: Style) -> list[Path]:
    if reference.startswith("@"):
        scope, _, name = reference[1:].partition("/")
        return [registry(scope).mods / name.removeprefix("mods/")]
    if reference.startswith(("/", "~/")):
        return [Path(reference).expanduser()]
    name = reference.removeprefix("./").removeprefix("mods/")
    places = []
    if folder and style == "eugr":
        places += [root / reference for root in (folder, *folder.parents) if _is_checkout(root, folder)]
    if folder:
        places += [folder / name, folder / "mods" / name]
        places += [known.mods / name for known in registries() if folder.is_relative_to(known.root.resolve())]
    return [*places, registry("eugr").mods / name]


def _is_checkout(root: Path, folder: Path) -> bool:
    return folder.is_relative_to(root / "recipes") or isfile(root / "run-recipe.py")  # noqa: PTH113
