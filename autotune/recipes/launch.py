"""A rendered recipe: what would run, before any change that only a trial needs."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from autotune.secrets import REFERENCE

# Whose conventions start the container: eugr's run-recipe.py, sparkrun, or a pasted docker command.
Style = Literal["eugr", "sparkrun", "docker"]


@dataclass(frozen=True)
class Mod:
    """A patch folder or zip with a run.sh. `path` is on this machine, and None if it was not found."""

    name: str
    path: str | None
    searched: tuple[str, ...] = ()


@dataclass(frozen=True)
class Copy:
    """A `pre_exec` step that copies `source`, on this machine, into the container."""

    source: str
    dest: str


@dataclass(frozen=True)
class Launch:
    """A server's command, with the image, variables and preparation that it runs with."""

    engine: str  # vllm, sglang, llama_cpp, or the name of another runtime
    style: Style
    image: str | None
    argv: tuple[str, ...]  # the server's command, program first
    env: Mapping[str, str] = field(default_factory=dict)  # `${NAME}` stands for a value of the user's environment
    model: str | None = None  # as the recipe names it: a hub id, repo:quant or a path
    revision: str | None = None
    shell_before: str = ""  # the command's text around the server's words, such as `export X=1; exec `
    shell_after: str = ""
    shell_words: Mapping[str, str] = field(default_factory=dict)  # word -> its spelling, where the shell expands it
    implied_words: int = 0  # docker style: leading words of argv that the image's own entrypoint supplies
    docker_flags: tuple[tuple[str, str | None], ...] = ()  # as stated, by long name: ("--volume", "~/m:/m:ro")
    mods: tuple[Mod, ...] = ()
    pre_exec: tuple[str | Copy, ...] = ()
    post_exec: tuple[str, ...] = ()
    post_commands: tuple[str, ...] = ()  # these run on the host
    nodes: int = 1  # the fewest that it runs on
    secrets: tuple[str, ...] = ()  # names of the secrets that argv, env and hooks refer to
    notes: tuple[str, ...] = ()  # what rendering changed or ignored, for the user
    shell_variables: Mapping[str, str] = field(default_factory=dict)  # what `shell_before` sets and does not export

    def expanded(self, word: str) -> str:
        """A word of `argv` as the server gets it, as far as the recipe's own variables tell."""
        if word not in self.shell_words:
            return word
        known = {**self.env, **self.shell_variables}
        return REFERENCE.sub(lambda match: known.get(match[1], match[0]), word)

    def script(self) -> str:
        """The command for bash. Only words that the recipe itself left to the shell are not quoted."""
        words = " ".join(self.shell_words.get(word) or shlex.quote(word) for word in self.argv)
        return f"{self.shell_before}{words}{self.shell_after}"
