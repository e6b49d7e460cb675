"""Give a recipe back with a launch's changes. Nothing is returned that does not render to that launch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autotune.errors import AutotuneError, InputError
from autotune.launch import Copy, Launch
from autotune.recipes.config_flags import with_config_file
from autotune.recipes.conventions import conventions_of
from autotune.recipes.formats import FORMS
from autotune.recipes.read.companions import files_in
from autotune.recipes.read.rendering import NO_VALUES, form_of, placeholders, render, tidied
from autotune.recipes.read.secret_references import SecretRemover
from autotune.recipes.read.server import flag_name, is_flag
from autotune.recipes.read.tidy import with_line_ends
from autotune.recipes.text.shell import quote
from autotune.recipes.write.docker import new_command
from autotune.recipes.write.recipe import RecipeEditor, new_recipe
from autotune.recipes.write.stale import stale_words
from autotune.recipes.write.variables import with_values_in_place
from autotune.recipes.write.word_edits import groups
from autotune.records import Source
from autotune.secrets import REFERENCE, is_secret_name
from autotune.space import Value

Format = Literal["recipe", "docker"]
_MARK = "# autotune:"


@dataclass(frozen=True)
class Export:
    """A file's new text, and what its user should know before running it."""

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
    if source.config_flags:
        plain = replace(source, config_flags={})
        named = with_config_file(launch, render(plain, defaults, cluster=True), source.config_flags)
        export = write_back(plain, named or launch, format=format, comment=comment, folder=folder, defaults=defaults)
        note = f"{', '.join(source.config_flags)} cannot give these settings, so the command holds them in its place."
        return export if named else replace(export, warnings=(*export.warnings, note))
    clean = tidied(source)
    supplied = {**source.placeholders, **defaults}
    own = clean.form
    form = _form_asked_for(clean, launch, format)
    warnings: list[str] = []
    if form != own or (form == "script" and _gains_an_image(clean, launch)):
        text, warnings = (new_recipe if form == "recipe" else new_command)(launch, source.origin)
        if launch.left_out:
            warnings.append(f"The export leaves out these keys of the Compose service: {', '.join(launch.left_out)}.")
        written, own = Source(source.origin, text, source.folder, form=form), ""
    elif form == "recipe":
        written = replace(clean, text=RecipeEditor(clean, launch, supplied).edit(folder))
    else:
        written = form_of(*with_values_in_place(clean, supplied, launch)).edited(launch)
    written = replace(written, placeholders={}, launch=None)
    if form == "recipe" and folder:
        written = replace(written, folder=str(folder.absolute()))
    again = _verified(written, launch, is_new=not own)
    # read_source removed the file's own secrets, but one can also arrive as the value of a knob.
    is_yaml = form == "recipe" or FORMS[form].is_yaml
    cleaned = replace(written, text=SecretRemover(everywhere=False).remove(written.text, is_yaml=is_yaml))
    if cleaned.text != written.text and (without := render(cleaned, cluster=True)).secrets != again.secrets:
        safe = write_back(cleaned, without, comment=comment, folder=folder)
        return replace(safe, warnings=tuple(dict.fromkeys((*warnings, *safe.warnings))))
    warnings += _lost_files(launch, again) if form == "recipe" else _left_behind(written, launch, again, folder)
    if own:
        warnings += (
            stale_words(written.text, render(clean, _own_or_given(clean, supplied)), launch) if form == "recipe" else ()
        )
    warnings += _secret_advice(written, again)
    if launch.own_files and launch.own_files.key_files:
        warnings.append(
            f"No image may hold {', '.join(launch.own_files.key_files)}. Before you remove "
            f"{launch.own_files.container}, copy that out with `docker cp`, and mount it in the new container."
        )
    text = _commented(written.text, comment)
    return Export(with_line_ends(text, source.text) if own else text, tuple(warnings))


def _own_or_given(source: Source, supplied: Mapping[str, Value]) -> dict[str, Value]:
    """The file's own values, and the user's only where it has none."""
    return {**supplied, **{name: value for name, value in placeholders(source).items() if value is not None}}


def _form_asked_for(source: Source, launch: Launch, format: Format | None) -> str:
    if format == "docker" and source.form == "container":
        return source.form
    if format is not None:
        return "recipe" if format == "recipe" else "script"
    if source.form == "container" and launch.nodes > 1:  # no one `docker run` starts a cluster
        return "recipe"
    return "script" if _gains_an_image(source, launch) else source.form


def _gains_an_image(source: Source, launch: Launch) -> bool:
    """Whether a knob gave an image to a file that has no place for one."""
    if launch.image is None or launch.style == "docker":
        return False
    return source.form != "recipe"


def _verified(written: Source, launch: Launch, *, is_new: bool) -> Launch:
    form = written.form
    format, other = ("recipe", "docker") if form == "recipe" else ("docker" if form == "script" else form, "recipe")
    failure = f"{written.origin} cannot be exported in the {format} format"
    try:
        again = render(written, cluster=True)
    except InputError as error:
        raise AutotuneError(f"{failure}: the result does not read back ({error}) Try --format {other}.") from None
    # A docker command has to hand on the secrets that its script refers to, and a new one the launcher's variables.
    given = {name: f"${{{name}}}" for name in launch.secrets if name in again.env}
    given |= conventions_of(launch).env if is_new and form == "script" else {}
    only_flags = form != "recipe" and not FORMS[form].holds_env
    # A script does not say what its image's entrypoint is, so the reader may guess other words for it than Docker gave.
    after_entrypoint = [each.argv[each.implied_words :] for each in (again, launch)]
    is_same = again.argv == launch.argv or (launch.implied_words > 0 and after_entrypoint[0] == after_entrypoint[1])
    differences = {
        "arguments": _by_flag(again.argv) != _by_flag(launch.argv) if only_flags else not is_same,
        "environment": not only_flags and again.env != {**given, **launch.env},
        "image": launch.image is not None and again.image != launch.image,
        "model": form == "recipe" and not is_new and launch.model is not None and again.model != launch.model,
    }
    if wrong := [name for name, differs in differences.items() if differs]:
        raise AutotuneError(f"{failure}: its {' and '.join(wrong)} would not be the same. Try --format {other}.")
    return again


def _by_flag(argv: Sequence[str]) -> list[list[str]]:
    """The command's settings, whatever their order and however a flag is joined to its value."""
    words = [part for word in argv for part in (word.split("=", 1) if is_flag(word) else [word])]
    return sorted([flag_name(words[group.start]), *words[group.start + 1 : group.stop]] for group in groups(words))


def _left_behind(written: Source, launch: Launch, again: Launch, folder: Path | None) -> Iterator[str]:
    if lost := [f"{name}={quote(value)}" for name, value in launch.env.items() if name not in again.env]:
        yield f"This kind of file has no place for variables. Start the server with {' '.join(lost)}."
    if folder is None or written.folder is None or folder.resolve() == Path(written.folder).resolve():
        return
    uses = [name for name in files_in(written.includes) if not name.startswith("~") and not Path(name).is_absolute()]
    if uses or re.search(rf"{re.escape(written.folder)}\b", f"{written.includes} {again}".replace(written.origin, "")):
        yield f"The file refers to others in {written.folder}. Keep it in that folder, or correct those paths."


def _lost_files(launch: Launch, again: Launch) -> Iterator[str]:
    for was, now in zip(launch.mods, again.mods, strict=False):
        if now.path is None:
            fix = f"Copy {was.path} to a mods folder beside it" if was.path else "Put it in a mods folder beside it"
            yield f"The mod {now.name} will not be found from the new file's folder. {fix}, or save the file elsewhere."
    for before, after in zip(launch.pre_exec, again.pre_exec, strict=False):
        if isinstance(before, Copy) and isinstance(after, Copy) and before != after and not Path(after.source).exists():
            yield f"`pre_exec` will not find {after.source}. Copy {before.source} there."


def _secret_advice(written: Source, launch: Launch) -> Iterator[str]:
    form = written.form
    if elsewhere := sorted({*filter(is_secret_name, REFERENCE.findall(written.text))} - {*launch.secrets}):
        references = ", ".join(f"${{{name}}}" for name in elsewhere)
        yield f"Outside the server's command, the file has {references} in place of any secret. Check those lines."
    if launch.secrets and form == "recipe":
        options = " ".join(f'-e {name}="${name}"' for name in launch.secrets)
        yield f"Secrets were left out of the file. Give the launcher {options}."
    elif launch.secrets:
        yield "Secrets were left out of the file. " + FORMS[form].secret_advice.format(names=", ".join(launch.secrets))


def _commented(text: str, comment: str) -> str:
    """`text` with `comment` at its head, in place of any that an earlier export wrote."""
    first_line: str = re.findall(r"\A#!.*\n|\A", text)[0]
    rest = re.sub(rf"(?m)^{_MARK}.*\n", "", text.removeprefix(first_line))
    lines = [
        "".join(char if char.isprintable() else " " for char in line).rstrip("\\ ") for line in comment.splitlines()
    ]
    stripped = (re.sub(r"^(#+ *)?(autotune: ?)?", "", line) for line in lines)
    return first_line + "".join(f"{_MARK} {line}\n" for line in stripped if line) + rest
