"""Give a recipe back with a launch's changes. Nothing is returned that does not render to that launch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autotune.errors import AutotuneError, InputError
from autotune.recipes.launch import Copy, Launch
from autotune.recipes.read.rendering import NO_VALUES, render, tidied
from autotune.recipes.read.secret_references import SecretRemover
from autotune.recipes.read.tidy import is_snippet, with_line_ends
from autotune.recipes.write.docker import edit_snippet, new_command
from autotune.recipes.write.recipe import RecipeEditor, new_recipe
from autotune.records import Source
from autotune.space import Value

Format = Literal["recipe", "docker"]
_MARK = "# autotune:"


@dataclass(frozen=True)
class Export:
    text: str
    warnings: tuple[str, ...] = ()


def write_back(
    source: Source,
    launch: Launch,
    *,
    format: Format | None = None,
    comment: str = "",
    folder: Path | None = None,
    defaults: Mapping[str, Value] = NO_VALUES,
) -> Export:
    """A file that renders to `launch`'s argv, env, image and model.

    `format` defaults to the source's own. `folder` is where the file will lie, if that is known. `defaults` are the
    placeholder values that `launch` was rendered with.
    """
    clean = tidied(source)
    supplied = {**source.placeholders, **defaults}
    own: Format = "docker" if is_snippet(clean.text) else "recipe"
    format = format or own
    warnings: list[str] = []
    if format != own:
        text, warnings = (new_command if format == "docker" else new_recipe)(launch, source.origin)
    elif format == "docker":
        text = edit_snippet(clean, launch, supplied)
    else:
        text = RecipeEditor(clean, launch, supplied).edit(folder)
    written = replace(clean, text=text, folder=str(folder.absolute()) if folder else source.folder, placeholders={})
    again = _verified(written, launch, format, compare_model=format == own == "recipe")
    # read_source removed the recipe's own secrets, but one can also arrive as the value of a knob.
    cleaned = replace(written, text=SecretRemover().remove(text, is_yaml=format == "recipe"))
    if cleaned.text != text and (without := render(cleaned, cluster=True)).secrets != again.secrets:
        safe = write_back(cleaned, without, comment=comment, folder=folder)
        return replace(safe, warnings=tuple(dict.fromkeys((*warnings, *safe.warnings))))
    warnings += _lost_files(launch, again) if format == "recipe" else ()
    warnings += _secret_advice(again, format)
    text = _commented(text, comment)
    return Export(with_line_ends(text, source.text) if format == own else text, tuple(warnings))


def _verified(written: Source, launch: Launch, format: Format, *, compare_model: bool) -> Launch:
    other = "docker" if format == "recipe" else "recipe"
    failure = f"{written.origin} cannot be exported in the {format} format"
    try:
        again = render(written, cluster=True)
    except InputError as error:
        raise AutotuneError(f"{failure}: the result does not read back ({error}) Try --format {other}.") from None
    # A docker command has to hand on the secrets that its script refers to.
    handed_on = {name: f"${{{name}}}" for name in launch.secrets if name in again.env}
    differences = {
        "arguments": again.argv != launch.argv,
        "environment": again.env != {**handed_on, **launch.env},
        "image": launch.image is not None and again.image != launch.image,
        "model": compare_model and launch.model is not None and again.model != launch.model,
    }
    if wrong := [name for name, differs in differences.items() if differs]:
        raise AutotuneError(f"{failure}: its {' and '.join(wrong)} would not be the same. Try --format {other}.")
    return again


def _lost_files(launch: Launch, again: Launch) -> Iterator[str]:
    for was, now in zip(launch.mods, again.mods, strict=False):
        if now.path is None:
            fix = f"Copy {was.path} to a mods folder beside it" if was.path else "Put it in a mods folder beside it"
            yield f"The mod {now.name} will not be found from the new file's folder. {fix}, or save the file elsewhere."
    for before, after in zip(launch.pre_exec, again.pre_exec, strict=False):
        if isinstance(before, Copy) and isinstance(after, Copy) and before != after and not Path(after.source).exists():
            yield f"`pre_exec` will not find {after.source}. Copy {before.source} there."


def _secret_advice(launch: Launch, format: Format) -> list[str]:
    if not launch.secrets:
        return []
    names = ", ".join(launch.secrets)
    if format == "docker":
        return [f"Secrets were left out of the file. Export {names} in the shell that runs it."]
    options = " ".join(f'-e {name}="${name}"' for name in launch.secrets)
    return [f"Secrets were left out of the file. Give the launcher {options}."]


def _commented(text: str, comment: str) -> str:
    """`text` with `comment` at its head, in place of any that an earlier export wrote."""
    first_line: str = re.findall(r"\A#!.*\n|\A", text)[0]
    rest = re.sub(rf"(?m)^{_MARK}.*\n", "", text.removeprefix(first_line))
    lines = [
        "".join(char if char.isprintable() else " " for char in line).rstrip("\\ ") for line in comment.splitlines()
    ]
    stripped = (re.sub(r"^[# ]*(autotune: ?)?", "", line) for line in lines)
    return first_line + "".join(f"{_MARK} {line}\n" for line in stripped if line) + rest
