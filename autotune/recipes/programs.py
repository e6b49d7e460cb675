"""How a server is recognised in a recipe. Each engine's file says so in its `program`."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

PYTHON_MODULE = r"python[\d.]* (?:-\w )*-m "  # for a `command` such as `python3 -u -m sglang.launch_server`
LONGEST_PROGRAM = 6  # words: `python3 -u -B -m vllm.entrypoints.cli.main serve`
_PLUGINS = "autotune.engines"


@dataclass(frozen=True)
class Program:
    """The signs of one engine's server. All but `entrypoint` are regular expressions; an empty one matches nothing."""

    command: str  # its first words, without the program's folder, each followed by a space
    entrypoint: tuple[str, ...] = ()  # those words, for an image or a file that gives only the flags
    runtime: str = ""  # a recipe's `runtime`, besides the engine's own name
    image: str = ""  # part of the name of an image whose entrypoint it is
    own_flags: str = ""  # the start of words that no other server takes
    likely_flags: str = ""  # the start of words that others take too, but that mostly mean this server


class Flags(Protocol):
    """What an engine knows of its flags, as far as a file of settings needs it."""

    @property
    def aliases(self) -> Mapping[str, str]: ...
    @property
    def single(self) -> frozenset[str]: ...
    @property
    def on_off(self) -> frozenset[str]: ...
    @property
    def switches(self) -> Mapping[str, bool | None]: ...
    @property
    def variables(self) -> Mapping[str, str]: ...
    def resolve(self, spelling: str) -> tuple[str, str, bool]:
        """A flag's full name, its dotted key, and whether this spelling turns it off."""

    def has_negative(self, name: str) -> bool: ...


def _engines() -> Mapping[str, Any]:
    """Engines are built on recipes, so they are found as plug-ins are: by name, when first needed."""
    engines: Mapping[str, Any] = importlib.import_module(_PLUGINS).known_engines()
    return engines


def flags_of(engine: str) -> Flags:
    syntax: Flags = _engines()[engine].syntax
    return syntax


def programs() -> dict[str, Program]:
    return {name: engine.program for name, engine in _engines().items() if engine.program}


def engine_of(words: Sequence[str]) -> str | None:
    """The engine that these words start, if they start with a server that is known."""
    if not words:
        return None
    head = " ".join([words[0].rpartition("/")[2], *words[1:LONGEST_PROGRAM], ""])
    return next((name for name, program in programs().items() if _starts(program.command, head)), None)


def engine_of_runtime(runtime: str) -> str:
    """The engine that a recipe's `runtime` names, or else that name itself."""
    named = (name for name, program in programs().items() if re.fullmatch(program.runtime, runtime))
    return next(named, runtime)


def engine_of_image(image: str) -> str | None:
    """The engine that an image is named after. The last such name counts, so a tag outweighs an owner."""
    found = [
        (match.start(), name)
        for name, program in programs().items()
        if program.image and (match := re.search(program.image, image))
    ]
    return max(found)[1] if found else None


def engine_of_flags(words: Sequence[str], *, or_likely: bool = False) -> str | None:
    """The engine that most of these words belong to."""
    counts = {}
    for name, program in programs().items():
        own = sum(_starts(program.own_flags, word) for word in words)
        likely = or_likely and any(_starts(program.likely_flags, word) for word in words)
        if own or likely:
            counts[name] = (own, likely)
    return max(counts, key=counts.__getitem__, default=None)


def _starts(pattern: str, text: str) -> bool:
    return bool(pattern and re.match(pattern, text))
