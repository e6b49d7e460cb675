"""Lists what a launch runs on the host, or gives its container from the host, beyond the usual caches."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath

from autotune.hosts.agent import machine
from autotune.hosts.host import Host
from autotune.launch import Copy, Launch
from autotune.launchers.checkpoints import locations, trusted_layout
from autotune.recipes.programs import engine_of
from autotune.records import LaunchOptions

# In the home folder. Every launcher's own conventions mount some of these.
_CACHES = (
    *(f".cache/{name}" for name in ("huggingface", "vllm", "sglang", "llama.cpp", "flashinfer", "torch")),
    *(".cache/sparkrun", ".cache/autotune", ".triton", ".tilelang", ".nv"),
)
_PUBLIC_FILES = ("/etc/passwd", "/etc/group", "/etc/localtime", "/etc/timezone")
# A command before the server that only sets variables or an option, or enters a folder.
_HARMLESS_COMMAND = re.compile(r"(?:cd|export|set) .*|(?:\w+=\S*(?:\s+|$))*(?:exec)?")
_STARTS_A_COMMAND = re.compile(r"[&|<>(`]")


def host_access(host: Host, launch: Launch, options: LaunchOptions) -> list[str]:
    """Return a line for each such step or mount. It reads the host, and runs nothing."""
    if options.untrusted:
        return []  # which leaves such mounts out, and refuses such steps
    steps = [f"runs on the host, once the server is ready: {command}" for command in launch.post_commands]
    if options.launcher == "process":
        command = shlex.join(f"{name}={value}" for name, value in launch.env.items()) + f" {launch.script()}"
        return steps if _is_only_a_server(launch) else [f"runs on the host: {command.strip()}", *steps]
    steps += [f"copies {step.source} into the container" for step in launch.pre_exec if isinstance(step, Copy)]
    return [*steps, *_mounts(host, launch)]


def _is_only_a_server(launch: Launch) -> bool:
    commands = [command.strip() for command in re.split(r"&&|;|\n", launch.shell_before)]
    # bash evaluates BASH_ENV, and with --trust-remote-code the server runs the model's own Python.
    runs_other_code = "BASH_ENV" in launch.env or any(re.match("--trust[-_]rem", word) for word in launch.argv)
    if runs_other_code or launch.shell_after.strip() or not engine_of(launch.argv):
        return False
    hides_a_command = any(_STARTS_A_COMMAND.search(text) for text in (*commands, *launch.shell_words.values()))
    return not hides_a_command and all(map(_HARMLESS_COMMAND.fullmatch, commands))


def _mounts(host: Host, launch: Launch) -> Iterator[str]:
    account, layout = host.account, trusted_layout(host, launch)

    def resolved(path: str) -> PurePosixPath:
        return PurePosixPath(host.call(machine.real_path, path))

    caches = [account["hf_home"], account["hub"], *(f"{account['home']}/{name}" for name in _CACHES)]
    usual, home = list(map(resolved, caches)), resolved(account["home"])
    weights = [resolved(found.host_path) for found in locations(host, launch, layout) if found.host_path]
    for mount in layout.mounts.values():
        if not mount.source.startswith("/"):
            continue  # a volume of Docker's
        source, is_read_only = resolved(mount.source), "ro" in mount.mode.split(",")
        if any(source.is_relative_to(cache) for cache in usual) or (is_read_only and mount.source in _PUBLIC_FILES):
            continue
        holds_weights = any(path.is_relative_to(source) and _are_weights(host, path) for path in weights)
        if not (is_read_only and holds_weights) or home.is_relative_to(source):
            yield f"mounts {mount.source} at {mount.target}, {'read-only' if is_read_only else 'writable'}"
    for flag, container in launch.docker_flags:
        if flag == "--volumes-from":
            yield f"mounts the volumes of the container {container}"


def _are_weights(host: Host, path: PurePosixPath) -> bool:
    if path.suffix == ".gguf":
        return bool(host.call(machine.existing, [str(path)]))
    return host.call(machine.holds, str(path), "*.safetensors", False)
