"""Find the server in a container's entrypoint and arguments, and put another in its place.

The words are taken as they are. Only the script of `bash -c` is read as shell.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from autotune.launch import ContainerCommand, Flag, Launch
from autotune.recipes.programs import LONGEST_PROGRAM, engine_of
from autotune.recipes.read.server import ServerCommand, engine_behind, find_server, model_of, script_of
from autotune.recipes.read.start_command import check_inner_script, check_serves, hands_all_on
from autotune.recipes.text.shell import ASSIGNMENT, Word, quote, secrets_in
from autotune.recipes.text.spans import apply
from autotune.recipes.write.start_command import server_edits


def container_launch(image: str, command: ContainerCommand, flags: Iterable[Flag]) -> Launch:
    """Return the launch of a container with this command. Raises ShellError if it plainly starts no server."""
    words = command.words
    stated = [] if command.is_implied else [("--entrypoint", "".join(command.entrypoint[:1]))]
    launch = Launch("", "docker", image, (), docker_flags=(*flags, *stated), container_command=command)
    if found := _script_in(words):
        at, server = found
        passed = _passed_on(words, at, server)
        if not passed:
            check_inner_script(server, command.env, has_arguments=bool(words[at + 1 :]))
        launch = replace(
            launch,
            argv=(*server.argv[:-1], *passed) if passed else server.argv,
            env={**command.env, **server.env},
            shell_before=server.before,
            shell_after=server.after,
            shell_words=_with_secrets(passed) if passed else server.shell_words,
            shell_variables=server.variables,
        )
    else:
        check_serves(" ".join(words))
        first, implied = _server_at(words), len(command.entrypoint) if command.is_implied else 0
        launch = replace(
            launch,
            argv=words[first:],
            env={**command.env, **dict(word.split("=", 1) for word in words[:first] if ASSIGNMENT.match(word))},
            shell_before="".join(f"{quote(word)} " for word in words[implied:first] if not ASSIGNMENT.match(word)),
            shell_words=_with_secrets(words[first:]),
            implied_words=max(implied - first, 0),
        )
    engine = engine_behind(launch.argv) or launch.argv[0].rpartition("/")[2]
    return replace(launch, engine=engine, model=model_of(launch.argv))


def command_for(launch: Launch, command: ContainerCommand) -> ContainerCommand:
    """Return `command` with the fewest changes that make it start the arguments and environment of `launch`."""
    own_env = container_launch("", command, ()).env
    changed = {name for name in {**own_env, **launch.env} if own_env.get(name) != launch.env.get(name)}
    env = {name: value for name, value in command.env.items() if name not in changed or name in launch.env}
    env |= {name: value for name, value in launch.env.items() if name in changed}
    words = command.words
    if found := _script_in(words):
        at, server = found
        if _passed_on(words, at, server):
            words = (*words[: at + 2], *launch.argv[len(server.argv) - 1 :])
        else:
            script = apply(server.text, server_edits(server, launch, changed))
            words = (*words[:at], script, *words[at + 1 :])
            # The container's shell expands these.
            env |= {name: f"${{{name}}}" for name in launch.secrets if name not in env and f"${name}" in script}
    else:
        before = [word for word in words[: _server_at(words)] if word.partition("=")[0] not in changed]
        words = (*before, *launch.argv)
    count = len(command.entrypoint)
    if command.is_implied and words[:count] != command.entrypoint:
        return ContainerCommand(words[:1], words[1:], env)
    if not command.is_implied and not command.arguments:
        count = len(words)
    return ContainerCommand(words[:count], words[count:], env, command.is_implied)


def _script_in(words: Sequence[str]) -> tuple[int, ServerCommand] | None:
    """Return the index of the script that a shell is given, and the server in that script."""
    script = script_of([Word(word, at, at) for at, word in enumerate(words)])
    if script is None:
        return None
    check_serves(script.text)
    return script.start, find_server(script.text)


def _passed_on(words: Sequence[str], script_at: int, server: ServerCommand) -> Sequence[str]:
    """Return the arguments that the script hands to the server as "$@". The one after the script is its $0."""
    return words[script_at + 2 :] if hands_all_on(server) else ()


def _server_at(words: Sequence[str]) -> int:
    """Return the index of the server's program, after wrappers such as `env NAME=value` or `uv run`."""
    programs = [at for at, word in enumerate(words) if not ASSIGNMENT.match(word) and word != "env"]
    return next((at for at in programs if engine_of(words[at : at + LONGEST_PROGRAM])), min(programs, default=0))


def _with_secrets(words: Sequence[str]) -> dict[str, str]:
    return {word: quote(word) for word in words if any(f"${{{name}}}" in word for name in secrets_in(word))}
