"""Read a recipe from a path, an https URL or sparkrun's registries, with everything that it includes."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.errors import InputError
from autotune.files import LIMIT_BYTES, decode, load_yaml, read_text
from autotune.recipes.formats import FORMS
from autotune.recipes.read.companions import Companions
from autotune.recipes.read.document import LIMIT_INCLUDES, parse
from autotune.recipes.read.kinds import kind_of
from autotune.recipes.read.registries import SUFFIXES, find_recipe
from autotune.recipes.read.secret_references import SecretRemover
from autotune.recipes.read.tidy import tidy, with_line_ends
from autotune.records import Source
from autotune.secrets import TOKEN_SHAPE, hide_password

# Pages that show a file, and the address of the file itself.
_RAW = (
    (
        r"https://(?:www\.)?github\.com/([^/]+/[^/]+)/(?:blob|raw)/([^?#]+).*",
        r"https://raw.githubusercontent.com/\1/\2",
    ),
    (r"https://gist\.github\.com/([^/]+/\w+)/?(?:#.*)?", r"https://gist.githubusercontent.com/\1/raw"),
    (r"(https://huggingface\.co/.+?)/blob/(.+)", r"\1/raw/\2"),
    (r"(https://[^/]+/.+?)/-/blob/(.+)", r"\1/-/raw/\2"),
    (r"@spark-arena/([\w-]+)", r"https://spark-arena.com/api/recipes/\1/raw"),
)
_FETCH_SECONDS = 30


@dataclass(frozen=True)
class _File:
    origin: str
    text: str
    folder: Path | None


def read_source(
    reference: str, *, relative_to: Path | None = None, service: str | None = None
) -> tuple[Source, dict[str, str]]:
    """The file with `${NAME}` in place of each literal secret, and those secrets by name."""
    top = _open(reference, relative_to or Path.cwd())
    text = tidy(top.text)
    kind = kind_of(text, top.origin)
    source = Source(top.origin, text, str(top.folder) if top.folder else None, form=kind, service=service)
    remover = SecretRemover(everywhere=kind in ("recipe", "script"))
    if kind == "recipe":
        source = _with_includes(source, top, remover)
    else:
        is_yaml = FORMS[kind].is_yaml
        if is_yaml:
            load_yaml(text, top.origin)
        source = replace(source, text=remover.remove(text, is_yaml=is_yaml))
        companions = Companions({}, top.folder, remover)
        form = FORMS[kind](source, {}, companions)
        source = replace(source, includes=companions.kept, service=form.service)
    return replace(source, text=with_line_ends(source.text, top.text)), remover.values


def _with_includes(source: Source, top: _File, remover: SecretRemover) -> Source:
    files = {"": top}
    last = top
    while include := parse(tidy(last.text), last.origin).get("include"):
        if include in files or len(files) > LIMIT_INCLUDES:
            raise InputError(
                f"{top.origin}: `include: {include}` leads in a circle, or through more than {LIMIT_INCLUDES} recipes. "
                "Remove one `include`."
            )
        files[include] = last = _included(include, last)
    texts = {name: tidy(file.text) for name, file in files.items()}
    for _ in files:  # one file may name a secret that another holds
        texts = {name: remover.remove(text, is_yaml=True) for name, text in texts.items()}
    return replace(source, text=texts.pop(""), includes=texts, service=None)


def raw_url(reference: str) -> str:
    """The address of the file that a link to its page shows."""
    return next((m.expand(raw) for page, raw in _RAW if (m := re.fullmatch(page, reference))), reference)


def _open(reference: str, relative_to: Path) -> _File:
    if re.match(r"\w+://", url := raw_url(reference)):
        shown = hide_password(TOKEN_SHAPE.sub("***", reference))
        return _File(shown, _fetch(url, shown), None)
    path = Path(os.path.normpath(relative_to.absolute() / os.path.expanduser(reference)))  # noqa: PTH111
    if not os.path.exists(path):  # noqa: PTH110  (Path's forms raise for an unknown user or a long name)
        if found := find_recipe(reference):
            return _File(found[0], read_text(found[1], keep_line_ends=True), found[1].parent.resolve())
        if reference.startswith("@") or path.suffix not in (*SUFFIXES, ".txt", ".sh", ".md", ".ini", ".service"):
            raise InputError(
                f"{reference} does not exist as a file, or as a recipe in sparkrun's registries on this machine. "
                "Check the path, or run `sparkrun registry update` and `sparkrun list`."
            )
    return _File(str(path), read_text(path, keep_line_ends=True), path.parent)


def _included(reference: str, outer: _File) -> _File:
    if reference.startswith("@"):
        return _open(reference, Path.cwd())
    if outer.folder is None or not re.fullmatch(r"\w[\w.+-]{0,200}", reference):
        raise InputError(
            f"{outer.origin}: `include: {reference}` must name a file in the recipe's own folder, or @registry/name. "
            "Save both recipes in one folder."
        )
    if path := sibling(reference, outer.folder):
        return _File(str(path), read_text(path), outer.folder)
    raise InputError(f"{outer.origin}: `include: {reference}` is not in {outer.folder}. Put that recipe there.")


def sibling(reference: str, folder: Path) -> Path | None:
    names = [reference] if reference.endswith(SUFFIXES) else [reference + suffix for suffix in SUFFIXES]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _fetch(url: str, shown: str) -> str:
    import httpx

    def require_https(request: httpx.Request) -> None:
        if request.url.scheme != "https":
            raise InputError(f"{shown} is not served over https, and a recipe runs shell. Use https, or save the file.")

    fix = "Check the address, or save the file and give its path."
    data = b""
    deadline = time.monotonic() + _FETCH_SECONDS
    try:
        hooks = {"request": [require_https]}
        with (
            httpx.Client(follow_redirects=True, timeout=_FETCH_SECONDS, event_hooks=hooks) as client,
            client.stream("GET", url) as response,
        ):
            if not response.is_success:
                raise InputError(f"{shown} answered HTTP {response.status_code}. {fix}")
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > LIMIT_BYTES:
                    break
                if time.monotonic() > deadline:
                    raise InputError(f"{shown} did not arrive within {_FETCH_SECONDS} s. {fix}")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InputError(f"{shown} cannot be fetched: {hide_password(str(error)) or 'timed out'}. {fix}") from None
    text = decode(data, shown)
    if re.match(r"\s*<(!doctype|html)", text, re.IGNORECASE):
        raise InputError(f"{shown} is a web page, not a recipe. Give the address of the raw file.")
    return text
