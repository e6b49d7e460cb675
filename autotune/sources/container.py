"""`container:NAME`: what a container is running, as a Launch. Reading it changes nothing on its host."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.containers.changed_files import changed_files, that_matter
from autotune.containers.containers import (
    OwnersContainer,
    ServerProcess,
    no_such_container,
    open_docker,
    variables_of,
)
from autotune.containers.key_files import is_key_file, named_key_files
from autotune.containers.processes import from_program
from autotune.containers.replacement import find_or_replacement
from autotune.containers.snapshot import image_name, new_image_name, take_snapshot
from autotune.errors import InputError
from autotune.hosts.dockerd import Dockerd
from autotune.launch import ContainerCommand, Flag, Launch, OwnFiles
from autotune.recipes.container_command import container_launch
from autotune.recipes.conventions import as_sparkrun_recipe
from autotune.recipes.nodes import for_any_node, spanned
from autotune.recipes.read.secret_references import SecretRemover
from autotune.recipes.text.shell import ShellError
from autotune.records import Source
from autotune.report.wording import count
from autotune.sources.container_options import fields_left_out, options_of
from autotune.sources.notes import CONTAINER

# Set by Docker or by a shell for each process, and no choice of the owner's.
_INCIDENTAL = {"HOSTNAME", "PWD", "OLDPWD", "SHLVL", "_", "TERM", "LS_COLORS", "LESSOPEN", "LESSCLOSE"}
# NVIDIA's runtime sets these over the container's own values when it starts: the first becomes `void`.
_SET_BY_CDI = ("NVIDIA_VISIBLE_DEVICES", "NVIDIA_CTK_LIBCUDA_DIR")
_ENGINE_SETTING = re.compile(r"(VLLM|SGLANG|LLAMA)_")
_NAMED_FILES = 3
_EUGRS_SCRIPT = "/workspace/exec-script.sh"  # it only starts the server, whose own command is read instead


def read_container(name: str, host: str) -> tuple[Source, dict[str, str]]:
    """Return the container as a source, with a reference in place of each secret, and those secrets by name."""
    with open_docker(host) as dockerd:
        container = _find(dockerd, name)
        server = container.server()
        if server is None:
            state = "no vLLM, SGLang or llama.cpp server is running in it" if container.is_running else "it has stopped"
            raise InputError(f"{CONTAINER}{name}: {state}. Start the server as you usually do, and try again.")
        remover = _remover(container, server)
        launch = _launch(container, server, remover)
    return Source(f"{CONTAINER}{container.name}", "", form="container", launch=launch), remover.values


def container_secrets(name: str, host: str) -> dict[str, str]:
    """Return the secrets of a container by name, also while it is paused."""
    with open_docker(host) as dockerd:
        container = _find(dockerd, name)
        return _remover(container, container.server()).values


def launch_with_secrets(container: OwnersContainer, server: ServerProcess) -> Launch:
    """Return what the container runs, with its secrets in place. It must never be stored or shown."""
    return _launch(container, server, None)


def make_snapshot(files: OwnFiles, host: str) -> None:
    with open_docker(host) as dockerd:
        container = _find(dockerd, files.container)
        take_snapshot(container, files, _remover(container, container.server()).values.values())


def _find(dockerd: Dockerd, name: str) -> OwnersContainer:
    container = find_or_replacement(dockerd, name)
    if container is None:
        raise InputError(f"{CONTAINER}{name}: {no_such_container(dockerd, name)}")
    return container


def _launch(container: OwnersContainer, server: ServerProcess, remover: SecretRemover | None) -> Launch:
    changed = changed_files(container)
    named_keys = tuple(path for path in named_key_files(server) if path in changed)
    keys = [path for path in changed if path in named_keys or is_key_file(path)]
    needed = [path for path in that_matter(changed, server) if path not in keys]
    nodes = spanned(server.argv, has_ray=bool(container.ray))
    if nodes > 1 and needed == [_EUGRS_SCRIPT]:  # which is no reason to copy a whole image to each worker
        needed = []
    files = OwnFiles(
        container.name, image_name(container), new_image_name(container.name) if needed else None, named_keys
    )
    command, flags = _given_command(container), list(options_of(container))
    if not _starts_the_server(command, server, in_a_snapshot=bool(needed)):
        command = _process_command(container, server)
        flags = [flag for flag in flags if flag[0] not in ("--user", "--workdir")] + [*_place(container, server)]
    if remover:
        command = _without_secrets(command, remover)
        flags = [(flag, value and _option_without_secrets(flag, value, remover)) for flag, value in flags]
    launch = container_launch(files.snapshot or files.image, command, flags)
    if nodes > 1:
        launch = replace(for_any_node(launch, is_one_nodes=True), nodes=nodes)
        launch = as_sparkrun_recipe(launch) if "sparkrun.cluster_id" in (container.config["Labels"] or ()) else launch
    # A trial has a log of its own, so it must not write to the file to which the owner's shell sends the server's.
    return replace(launch, shell_after="", own_files=files, notes=tuple(_notes(container, files, needed, keys)))


def _notes(container: OwnersContainer, files: OwnFiles, needed: Sequence[str], keys: Sequence[str]) -> Iterator[str]:
    if needed:
        yield (
            f"{container.name} differs from its image, {files.image}, in {count(len(needed), 'file')} "
            f"({_some(needed)}). Trials and the export use the local image {files.snapshot}, which keeps those changes."
        )
    if left_out := [path for path in keys if path not in files.key_files]:
        yield f"Trials and the export do not get the credentials in {_some(left_out)}. Mount any that the server needs."
    if fields := fields_left_out(container):
        yield f"Trials and the export lack these settings of {container.name}: {', '.join(fields)}."


def _some(paths: Sequence[str]) -> str:
    return ", ".join(ascii(path)[1:-1] for path in paths[:_NAMED_FILES]) + (", ..." if paths[_NAMED_FILES:] else "")


def _given_command(container: OwnersContainer) -> ContainerCommand:
    """Return the command that the container was made with."""
    entrypoint, of_image = (tuple(c.get("Entrypoint") or ()) for c in (container.config, container.image_config))
    anyway = variables_of(container.image_config)
    env = {name: value for name, value in variables_of(container.config).items() if anyway.get(name) != value}
    return ContainerCommand(entrypoint, tuple(container.config.get("Cmd") or ()), env, entrypoint == of_image)


def _starts_the_server(command: ContainerCommand, server: ServerProcess, *, in_a_snapshot: bool) -> bool:
    """Return whether a new container with this command would run the server with the settings that it shows."""
    try:
        launch = container_launch("", command, ())
    except ShellError:
        return False
    has_steps = launch.shell_before.strip() not in ("", "exec")
    if not server.starts_with_container or (in_a_snapshot and has_steps):  # a patch must not be applied twice
        return False
    settings = {name: value for name, value in server.env.items() if _ENGINE_SETTING.match(name)}
    shows_settings = all(launch.env.get(name) == value for name, value in settings.items())
    return shows_settings and tuple(map(launch.expanded, launch.argv[1:])) == from_program(server.argv)[1:]


def _process_command(container: OwnersContainer, server: ServerProcess) -> ContainerCommand:
    """Return the server's own process as a command, with the variables that a new container would not have anyway."""
    given = variables_of(container.config)
    anyway = {"HOME": "/root", **variables_of(container.image_config)}
    env = {name: value for name, value in server.env.items() if name not in _SET_BY_CDI}
    env |= {name: given[name] for name in _SET_BY_CDI if name in given}
    own = {
        name: value
        for name, value in env.items()
        if anyway.get(name) != value
        and (name in given or name not in _INCIDENTAL)
        and not name.startswith("BASH_FUNC_")
    }
    return ContainerCommand(server.argv[:1], server.argv[1:], own)


def _place(container: OwnersContainer, server: ServerProcess) -> Iterator[Flag]:
    """Yield the server's user and folder, where they are not the image's."""
    if server.user != (container.image_config.get("User") or ""):
        yield "--user", server.user or "0"
    if (server.folder or "/") != (container.image_config.get("WorkingDir") or "/"):
        yield "--workdir", server.folder or "/"


def _remover(container: OwnersContainer, server: ServerProcess | None) -> SecretRemover:
    """Return a remover that knows all the container's secrets. They get the same names whenever it is asked."""
    remover = SecretRemover(everywhere=False)
    if server:
        _without_secrets(_process_command(container, server), remover)
    _without_secrets(_given_command(container), remover)
    for flag, value in options_of(container):
        _option_without_secrets(flag, value or "", remover)
    return remover


def _without_secrets(command: ContainerCommand, remover: SecretRemover) -> ContainerCommand:
    env = {name: remover.literal_value_of(name, value) for name, value in command.env.items()}
    words, split = remover.words(command.words), len(command.entrypoint)
    return replace(command, entrypoint=words[:split], arguments=words[split:], env=env)


def _option_without_secrets(flag: str, value: str, remover: SecretRemover) -> str:
    """Return the value of an option, such as a health check or a label, without its secrets. A path holds none."""
    is_path = flag in ("--volume", "--tmpfs", "--workdir", "--device", "--security-opt")
    return value if is_path else remover.remove(value, is_yaml=False)
