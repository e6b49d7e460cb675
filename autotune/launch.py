"""The one record of how a server is started. Every source gives it, and every launcher takes it."""

from __future__ import annotations

import csv
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from autotune.secrets import REFERENCE

# Whose conventions start the container: eugr's run-recipe.py, sparkrun, or a pasted docker command.
Style = Literal["eugr", "sparkrun", "docker"]
# An option of `docker run` by its long name, with its value unless it is a switch: ("--volume", "~/m:/m:ro").
# recipes/docker_options.py has a row for each. The value may refer to the host's variables, which a launcher fills in.
Flag = tuple[str, str | None]


@dataclass(frozen=True)
class Mount:
    """A folder, file or volume that a container is given."""

    source: str  # a path on the host, or the name of a volume; empty for a tmpfs or a volume with no name
    target: str
    mode: str = "rw"

    @classmethod
    def of(cls, flag: str, value: str) -> Mount:
        """Read the value of --volume or --mount."""
        if flag == "--volume":
            parts = re.split(r":(?![^{]*\})", value)
            return cls(*parts[:3]) if parts[1:] else cls("", value)
        fields = dict(field.partition("=")[::2] for field in next(csv.reader([value])))
        is_read_only = fields.get("readonly", fields.get("ro", "false")).lower() not in ("false", "0")
        target = fields.get("target") or fields.get("dst") or fields.get("destination", "")
        return cls(fields.get("source") or fields.get("src", ""), target, "ro" if is_read_only else "rw")


@dataclass(frozen=True)
class ContainerCommand:
    """What a container runs, as Docker or Compose has it. The server's words are a part of it."""

    entrypoint: tuple[str, ...]
    arguments: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    is_implied: bool = False  # the entrypoint is the image's own

    @property
    def words(self) -> tuple[str, ...]:
        return (*self.entrypoint, *self.arguments)


@dataclass(frozen=True)
class OwnFiles:
    """The files that a launch needs from the container that it was read from, whose image lacks them."""

    container: str
    image: str  # that the container was made from
    snapshot: str | None = None  # the name of a local image with those files, which a study makes when it starts
    key_files: tuple[str, ...] = ()  # those that no image may hold, so each new container is given a copy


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
    docker_flags: tuple[Flag, ...] = ()
    mods: tuple[Mod, ...] = ()
    pre_exec: tuple[str | Copy, ...] = ()
    post_exec: tuple[str, ...] = ()
    post_commands: tuple[str, ...] = ()  # these run on the host
    nodes: int = 1  # the fewest that it runs on
    secrets: tuple[str, ...] = ()  # names of the secrets that argv, env and hooks refer to
    notes: tuple[str, ...] = ()  # what rendering changed or ignored, for the user
    shell_variables: Mapping[str, str] = field(default_factory=dict)  # what `shell_before` sets and does not export
    container_command: ContainerCommand | None = None  # of a container or a Compose service, before any knob is set
    own_files: OwnFiles | None = None
    left_out: tuple[str, ...] = ()  # the keys of a Compose service that no other field stands for

    @property
    def mounts(self) -> tuple[Mount, ...]:
        return tuple(
            Mount.of(flag, value or "") for flag, value in self.docker_flags if flag in ("--volume", "--mount")
        )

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
