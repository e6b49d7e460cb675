"""Tell a study file from a recipe, and read it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import InputError
from autotune.files import load_yaml, read_text
from autotune.spaces.file import load_as_typed
from autotune.study.options import COMMAND_LINE, Options, key_of_option, read_options

_RECIPE_KEY = re.compile(r"""^\s*["']?recipe["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_ONLY_IN_STUDY_FILES = {"space", "budget", "trials", "workloads", "quality", "objectives"}
_ONLY_IN_RECIPES = {"model", "command", "container", "include"}


@dataclass(frozen=True)
class StudyRequest:
    """What to study, and how."""

    recipes: tuple[str, ...]  # several make a comparison
    options: Options = field(default_factory=Options)
    folder: Path = Path()  # what the recipes' paths are relative to
    origin: str = COMMAND_LINE


def read_request(reference: str, overrides: Options) -> StudyRequest:
    """Read the recipe or study file that `reference` names. The command line's options override the file's."""
    path = Path(reference).expanduser()
    document = _study_document(path) if _is_file(path) else None
    if document is None:
        return StudyRequest((reference,), overrides)
    recipe = document.pop("recipe")
    if not isinstance(recipe, str) or not recipe.strip():
        raise InputError(f"{path}: recipe: found {recipe!r}. Give one recipe's path, https URL or @registry/name.")
    folder = path.absolute().parent
    options = read_options(document, origin=str(path), folder=folder)
    return StudyRequest((recipe.strip(),), options.under(overrides), folder, str(path))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False  # the recipe's reader says what is wrong with it


def _study_document(path: Path) -> dict[str, object] | None:
    text = read_text(path)
    try:
        document = load_yaml(text, str(path))
    except InputError:
        if _RECIPE_KEY.search(text):
            raise
        return None  # a pasted docker command is no YAML
    keys = set(map(key_of_option, document)) if isinstance(document, Mapping) else set()
    if "recipe" in keys and isinstance(typed := load_as_typed(path), Mapping):
        return {"recipe" if key_of_option(key) == "recipe" else str(key): value for key, value in typed.items()}
    if keys & _ONLY_IN_STUDY_FILES and not keys & _ONLY_IN_RECIPES:
        raise InputError(f"{path} looks like a study file, but has no `recipe` key. Add `recipe: YOUR-RECIPE.yaml`.")
    return None
