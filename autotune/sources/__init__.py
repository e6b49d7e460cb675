"""Whatever FILE may be: a running container, a model's name, or a file that `autotune.recipes` reads."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.errors import AutotuneError, InputError
from autotune.recipes import Launch, read_source, render
from autotune.recipes.config_flags import config_path
from autotune.recipes.read.secret_references import SecretRemover
from autotune.records import LOCAL, Source
from autotune.sources.changes import changes_to_paste
from autotune.sources.model import MODEL_NAME, starting_recipe
from autotune.sources.notes import CONTAINER, notes_of

__all__ = ["export_lines", "notes_of", "open_source", "secrets_again"]

# A model's name may end in .5 or .1-8B, but not like this.
_FILE_ENDING = re.compile(r"\.(ya?ml|sh|bash|txt|md|ini|service|json|toml|conf|env|py|gguf)$", re.IGNORECASE)


def open_source(
    reference: str, *, host: str = LOCAL, relative_to: Path | None = None, service: str | None = None
) -> tuple[Source, dict[str, str]]:
    """The recipe with `${NAME}` in place of each secret, and those secrets by name. A path that exists wins."""
    source, secrets = _open(reference, host, relative_to, service)
    return _with_config_file(source, secrets, host)


def _with_config_file(source: Source, secrets: dict[str, str], host: str) -> tuple[Source, dict[str, str]]:
    try:
        launch = render(replace(source, config_flags={}), cluster=True)
    except InputError:  # it lacks a value that --set will give
        return source, secrets
    if path := config_path(launch):
        from autotune.sources.config_file import read_config_file  # Docker's SDK is slow to load

        remover = SecretRemover(dict(secrets), everywhere=False)
        return read_config_file(source, launch, path, host, remover), remover.values
    return source, secrets


def _open(reference: str, host: str, relative_to: Path | None, service: str | None) -> tuple[Source, dict[str, str]]:
    path = (relative_to or Path()) / reference
    if reference.startswith(CONTAINER) and not os.path.lexists(path):
        from autotune.sources.container import read_container  # Docker's SDK is slow to load

        return read_container(reference.removeprefix(CONTAINER).strip(), host)
    try:
        return read_source(reference, relative_to=relative_to, service=service)
    except InputError:
        if not MODEL_NAME.fullmatch(reference) or _FILE_ENDING.search(reference) or os.path.lexists(path):
            raise
        # Beside a folder of that name it is likelier a slip, unless the model turns out to exist.
        source = starting_recipe(reference, host, must_be_known=path.parent.is_dir())
        if source is None:
            raise
        return source, {}


def secrets_again(source: Source, host: str) -> dict[str, str]:
    """The store holds no secret, so a resume asks the file or the container that gave it, if that is still there."""
    secrets: dict[str, str] = {}
    with suppress(AutotuneError):
        if source.origin.startswith(CONTAINER):
            from autotune.sources.container import container_secrets

            secrets = container_secrets(source.origin.removeprefix(CONTAINER), host)
        elif Path(source.origin).is_absolute():
            secrets = read_source(source.origin, service=source.service)[1]
        if source.config_flags:
            secrets = _with_config_file(source, secrets, host)[1]
    return secrets


def export_lines(source: Source, tuned: Launch) -> list[str]:
    """For the head of an export: a container's owner has a launch script of their own, which autotune never saw."""
    return changes_to_paste(render(source, cluster=True), tuned) if source.origin.startswith(CONTAINER) else []
