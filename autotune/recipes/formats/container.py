"""A container that was read from Docker. It has no file, so its export is a new `docker run` script."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from autotune.launch import Launch
from autotune.recipes.container_command import command_for
from autotune.recipes.docker_values import INLINE_PROFILE
from autotune.recipes.formats.base import Form
from autotune.recipes.text.shell import quote
from autotune.recipes.write.word_edits import laid_out
from autotune.records import Source

_PROFILES = "$HOME/.config/autotune"
_FURTHER_NETWORK = "name="  # begins the long form of --network


class Container(Form):
    """The source holds the launch itself."""

    def launch(self) -> Launch:
        if self.supplied:
            raise self.refusal(f"it has no placeholders, so {', '.join(self.supplied)} cannot be filled in.")
        assert self.source.launch
        return self.source.launch

    def edited(self, launch: Launch) -> Source:
        own = self.launch()
        assert own.container_command
        command = command_for(launch, own.container_command)
        name = dict(own.docker_flags).get("--name") or "server"
        before, run, after = [], ["docker run -d"], []
        for flag, value in own.docker_flags:
            if value is None:
                run += [flag] if flag != "--detach" else []
            elif value.startswith(INLINE_PROFILE):
                file = f"{_PROFILES}/{name}-seccomp.json"
                before += [f'mkdir -p "{_PROFILES}"', f'printf %s {shlex.quote(value.partition("=")[2])} > "{file}"']
                run.append(f'{flag} "seccomp={file}"')
            elif flag == "--network" and value.startswith(_FURTHER_NETWORK):
                after.append(shlex.join(["docker", "network", "connect", *_connection(value), name]))
            elif flag != "--entrypoint":
                run.append(f"{flag} {quote(value)}")
        run += [f"-e {quote(variable)}={quote(value)}" for variable, value in command.env.items()]
        # Another image may have another entrypoint, and without `bash -c` nobody could tell that a word is a script.
        takes_a_script = bool(re.fullmatch(r"-[a-z]*c", "".join(command.entrypoint[-1:])))
        is_implied = command.is_implied and launch.image == own.image and not takes_a_script
        stated = command.words[:1] if command.is_implied else command.entrypoint[:1]
        arguments = command.arguments if is_implied else command.words[len(stated) :]
        run += [] if is_implied else [f"--entrypoint {quote(''.join(stated))}"]
        run.append(quote(str(launch.image)))
        run += [laid_out(arguments, lambda at: quote(arguments[at]))] if arguments else []
        comments = [f"What the container {name} runs. Remove that one before you run this.", *own.notes]
        head = ["#!/usr/bin/env bash", *("# " + re.sub(r"\s", " ", comment) for comment in comments)]
        text = "\n".join([*head, *before, " \\\n  ".join(run), *after, ""])
        return replace(self.source, text=text, form="script", launch=None)


def _connection(network: str) -> Iterator[str]:
    """Yield the words of `docker network connect` for `--network name=NAME,alias=ALIAS`, which old engines lack."""
    name, *fields = network.removeprefix(_FURTHER_NETWORK).split(",")
    yield from (f"--{field}" for field in fields)
    yield name
