"""Read the `--config` file that a source's server is given, from wherever that server would find it."""

from __future__ import annotations

import posixpath
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.containers.changed_files import read_path
from autotune.containers.containers import open_docker
from autotune.containers.replacement import find_or_replacement
from autotune.errors import HostUnavailable, InputError
from autotune.files import LIMIT_BYTES, decode, load_yaml, read_text
from autotune.hosts.agent import machine
from autotune.hosts.host import open_host
from autotune.launch import Launch
from autotune.launchers.checkpoints import trusted_layout
from autotune.recipes.formats.config import words_of
from autotune.recipes.programs import flags_of
from autotune.recipes.read.secret_references import SecretRemover
from autotune.records import Source


def read_config_file(source: Source, launch: Launch, path: str, host: str, remover: SecretRemover) -> Source:
    """Return the source with the flags of the file at `path`, or as it is if that file cannot be reached."""
    text = None
    with suppress(HostUnavailable):  # a plan is made without the host too
        text = (
            _in_a_mod(launch, path) or _in_the_container(launch, path, host) or _on_the_host(source, launch, path, host)
        )
    if text is None:
        return source
    settings = load_yaml(text, path) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{source.origin}: its --config file, {path}, must hold a `flag: value` on each line.")
    words = [word for key, value in settings.items() for word in words_of(flags_of(launch.engine), key, value)]
    return replace(source, config_flags={path: remover.words(words)})


def _in_a_mod(launch: Launch, path: str) -> str | None:
    for mod in launch.mods:
        inside = re.fullmatch(rf"(?:/workspace/|\./)?mods/{re.escape(Path(mod.name).name)}/(.+)", path)
        if inside and mod.path and Path(mod.path, inside[1]).is_file():
            return read_text(Path(mod.path, inside[1]))
    return None


def _in_the_container(launch: Launch, path: str, host: str) -> str | None:
    if launch.own_files is None:
        return None
    with open_docker(host) as dockerd:
        container = find_or_replacement(dockerd, launch.own_files.container)
        if container is None:
            return None
        folder = dict(launch.docker_flags).get("--workdir") or container.config["WorkingDir"] or "/"
        for _, content in read_path(container, posixpath.normpath(posixpath.join(folder, path))):
            return decode(content.read(LIMIT_BYTES + 1), path) if content else None
    return None


def _on_the_host(source: Source, launch: Launch, path: str, name: str) -> str | None:
    """Return the file's text if the server runs on the host, or if one of its container's mounts holds the file."""
    with open_host(name) as host:
        if launch.image:
            with suppress(InputError):  # a Docker option is wrong, which the plan reports
                layout = trusted_layout(host, launch)
                found = layout.on_host(posixpath.join(layout.options.get("--workdir", ""), path))
                return host.call(machine.read, found) if found else None
            return None
        steps = re.findall(r"""(?:^|[;&\n] *)cd ["']?([^"';&\n]+?)["']? *(?=[;&\n])""", launch.shell_before)
        home = f"{host.account['home']}/"
        parts = [re.sub(r"^(~|\$HOME|\$\{HOME\})/", lambda _: home, part) for part in (*steps, path)]
        return host.call(machine.read, posixpath.join(source.folder or "", *parts))
