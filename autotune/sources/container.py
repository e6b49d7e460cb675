"""`container:NAME`: what a container is running, as the `docker run` script that would run it again."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from autotune.containers.containers import (
    OwnersContainer,
    ServerProcess,
    find_container,
    no_such_container,
    open_docker,
    variables_of,
)
from autotune.containers.processes import from_program
from autotune.containers.replacement import replacement_name
from autotune.containers.snapshot import changed_files, image_name, snapshot, that_matter
from autotune.errors import InputError
from autotune.hosts.dockerd import Dockerd
from autotune.recipes import render
from autotune.recipes.read.secret_references import SecretRemover, without_secrets
from autotune.records import Source
from autotune.report.wording import count
from autotune.secrets import REFERENCE, is_secret_name
from autotune.sources.changes import by_flag
from autotune.sources.notes import CONTAINER, NOTE
from autotune.sources.run_options import INLINE_PROFILE, Option, run_options

# Set by Docker or by a shell for each process, and no choice of the owner's.
_INCIDENTAL = {"HOSTNAME", "PWD", "OLDPWD", "SHLVL", "_", "TERM", "LS_COLORS", "LESSOPEN", "LESSCLOSE"}
_NAMED_FILES = 3


def read_container(name: str, host: str) -> tuple[Source, dict[str, str]]:
    """The script, with a reference in place of each secret, and those secrets by name."""
    with open_docker(host) as dockerd:
        container, server = _serving(dockerd, name)
        image, notes = _image(container, server)
        command, secrets = _docker_run(container, server, image)
    if any(option.startswith(INLINE_PROFILE) for option in container.host_config.get("SecurityOpt") or ()):
        notes.append("Its own seccomp profile is left out, since Docker does not know its file; Docker's applies.")
    head = ["#!/bin/sh", f"# What the container {container.name} runs. Remove that one before you run this."]
    text = "\n".join([*head, *(NOTE + note for note in notes), command, ""])
    source = Source(f"{CONTAINER}{container.name}", text, form="script")
    _check_reading(source, secrets, server)
    return source, secrets


def _check_reading(source: Source, secrets: Mapping[str, str], server: ServerProcess) -> None:
    """Scripts are read with repairs for pasted text, which must not change what a real process was given."""
    read = render(source, cluster=True).argv
    revealed = [REFERENCE.sub(lambda match: secrets.get(match[1], match[0]), word) for word in read]
    for number, (word, given) in enumerate(zip_longest(revealed, from_program(server.argv))):
        if word != given:
            raise InputError(
                f"{source.origin}: argument {number} of its server would not be the same in a script; it may hold an "
                "invisible character. Correct it, or give the file that starts the server."
            )


def container_secrets(name: str, host: str) -> dict[str, str]:
    """Also of a container that is paused."""
    with open_docker(host) as dockerd:
        container, server = _serving(dockerd, name)
        return _docker_run(container, server, image_name(container))[1]


def _serving(dockerd: Dockerd, name: str) -> tuple[OwnersContainer, ServerProcess]:
    container = find_container(dockerd, name) or find_container(dockerd, replacement_name(name))
    if container is None:
        raise InputError(f"{CONTAINER}{name}: {no_such_container(dockerd, name)}")
    server = container.server()
    if server is None:
        state = "no vLLM, SGLang or llama.cpp server is running in it" if container.is_running else "it has stopped"
        raise InputError(f"{CONTAINER}{name}: {state}. Start the server as you usually do, and try again.")
    return container, server


def _docker_run(container: OwnersContainer, server: ServerProcess, image: str) -> tuple[str, dict[str, str]]:
    env = _own_variables(container, server)
    secrets = {name: value for name, value in env.items() if _is_secret(name, value)}
    lines = ["docker run -d", *map(shlex.join, run_options(container))]
    for name, value in env.items():
        lines.append(f'-e {name}="${{{name}}}"' if name in secrets else f"-e {shlex.quote(f'{name}={value}')}")
    lines += map(shlex.join, _start_options(container, server))
    lines += [shlex.quote(image), *map(shlex.join, by_flag(server.argv[1:]))]
    remover = SecretRemover(secrets, everywhere=False)
    return remover.remove(" \\\n  ".join(lines), is_yaml=False), remover.values


def _is_secret(name: str, value: str) -> bool:
    """As in a recipe, where HF_HUB_DISABLE_IMPLICIT_TOKEN=1 is none. The value may hold what shell would quote."""
    unquotable = re.sub(r"\W", "x", value)
    return is_secret_name(name) and name.isidentifier() and bool(without_secrets(f"{name}={unquotable}")[1])


def _image(container: OwnersContainer, server: ServerProcess) -> tuple[str, list[str]]:
    changed = that_matter(changed_files(container), server)
    if not changed:
        return image_name(container), []
    # A server reads its files as it starts, so one snapshot serves until it is started again.
    image = snapshot(
        container, (container.attrs["State"]["StartedAt"], [s.started for s in container.servers], changed)
    )
    named = ", ".join(ascii(path)[1:-1] for path in changed[:_NAMED_FILES]) + (
        ", ..." if changed[_NAMED_FILES:] else ""
    )
    return image, [
        f"{container.name} differs from its image, {container.config['Image']}, in {count(len(changed), 'file')} "
        f"({named}). The local image {image} keeps those changes. Do not push it: it may hold secrets."
    ]


def _own_variables(container: OwnersContainer, server: ServerProcess) -> dict[str, str]:
    """Those that a new container of its image would not have anyway."""
    given = variables_of(container.config)
    anyway = {"HOME": "/root", **variables_of(container.image_config)}
    return {
        name: value
        for name, value in server.env.items()
        if anyway.get(name) != value
        and (name in given or name not in _INCIDENTAL)
        and not name.startswith("BASH_FUNC_")
    }


def _start_options(container: OwnersContainer, server: ServerProcess) -> Iterator[Option]:
    of_image = container.image_config
    if server.user != (of_image.get("User") or "") or server.user != container.config["User"]:
        yield "--user", server.user or "0"
    folders = {folder or "/" for folder in (server.folder, of_image.get("WorkingDir"), container.config["WorkingDir"])}
    if len(folders) > 1:
        yield "--workdir", server.folder or "/"
    yield "--entrypoint", server.argv[0]
