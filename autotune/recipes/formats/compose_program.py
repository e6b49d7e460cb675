"""Ask Compose itself for a file's services, where it is installed. `config` starts nothing."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

_PLUGIN_FOLDERS = (
    "~/.docker",
    "/usr/local/lib/docker",
    "/usr/local/libexec/docker",
    "/usr/lib/docker",
    "/usr/libexec/docker",
)
_USUAL_NAME = re.compile(r"(docker-)?compose\.ya?ml")
_SECONDS = 30  # it takes a second or two, and only reads files
# The first version knows neither a variable within a default nor `:+`, and gives such text back garbled.
_TOO_NEW_FOR_V1 = re.compile(r"\$\{\w+(:?\+|:?-[^}]*[{$])")


def override_of(path: Path) -> Path | None:
    """The file that Compose lays over this one without being told to."""
    names = (
        [f"{path.stem}.override{suffix}" for suffix in (".yaml", ".yml")] if _USUAL_NAME.fullmatch(path.name) else []
    )
    return next((path.with_name(name) for name in names if path.with_name(name).is_file()), None)


def _program(text: str) -> list[str] | None:
    plugins = (Path(folder).expanduser() / "cli-plugins/docker-compose" for folder in _PLUGIN_FOLDERS)
    if shutil.which("docker") and any(os.access(plugin, os.X_OK) for plugin in plugins):
        return ["docker", "compose"]
    program = shutil.which("docker-compose")
    if program and _TOO_NEW_FOR_V1.search(text):
        with Path(program).open("rb") as file:
            return None if file.read(2) == b"#!" else [program]  # the first version is a Python script
    return [program] if program else None


def resolved(path: Path, text: str, profiles: Sequence[str], secrets: Iterable[str]) -> str | None:
    """The whole project as YAML, with `${NAME}` for each of `secrets`. None if Compose is missing or refuses it."""
    program = _program(text)
    if program is None or re.search(r"(?m)^include:(\n[ #-].*)*(://|git@)", text):  # it would fetch that
        return None
    files = [word for file in (path, override_of(path)) if file for word in ("-f", str(file))]
    command = [*program, *files, *(word for name in profiles for word in ("--profile", name)), "config"]
    env = os.environ | {name: f"${{{name}}}" for name in secrets}
    try:
        done = subprocess.run(
            command,
            cwd=path.parent,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")
