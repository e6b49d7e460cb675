"""`docker run` options: reading them off a command, and to and from sparkrun's `executor_config`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.launch import Flag
from autotune.recipes.docker_options import LONG_NAMES, OPTIONS, is_switch
from autotune.recipes.docker_values import INLINE_PROFILE
from autotune.recipes.read.document import listed
from autotune.recipes.read.generated import is_true
from autotune.recipes.text.shell import ShellError, Word

_BY_SPARKRUN_KEY = {row.sparkrun: row for row in OPTIONS.values() if row.sparkrun}


@dataclass(frozen=True)
class GivenOption:
    """One option of `docker run`, with the words that spell it."""

    name: str
    value: str | None
    words: tuple[Word, ...]


def read_options(words: Sequence[Word]) -> tuple[list[GivenOption], int]:
    """The options that lead `words`, by long name, and the index of the image that follows them."""
    options = []
    at = 0
    while at < len(words) and words[at].text.startswith("-") and words[at].text != "--":
        first = at
        for name, value in _spelled_out(words[at]):
            if is_switch(name):
                if value is None or is_true(value):
                    options.append(GivenOption(name, None, (words[at],)))
                continue
            if value is None:
                at += 1
                if at == len(words):
                    raise ShellError(f"docker's {name} has no value. Add it, then the image.", words[first].start)
            options.append(GivenOption(name, words[at].text if value is None else value, tuple(words[first : at + 1])))
        at += 1
    return options, at + (at < len(words) and words[at].text == "--")


def _spelled_out(word: Word) -> list[Flag]:
    if word.text.startswith("--"):
        name, equals, value = word.text.partition("=")
        return [(LONG_NAMES.get(name, name), value if equals else None)]
    flags: list[Flag] = []
    for at, letter in enumerate(word.text[1:], start=2):
        if f"-{letter}" not in LONG_NAMES:
            raise ShellError(f"docker run has no option -{letter}. A long option needs two dashes.", word.start)
        name, rest = LONG_NAMES[f"-{letter}"], word.text[at:]
        if not is_switch(name) or rest.startswith("="):
            return [*flags, (name, rest.removeprefix("=") or None)]
        flags.append((name, None))
    return flags


def from_executor_config(config: Mapping[Any, Any]) -> tuple[tuple[Flag, ...], list[str]]:
    """The flags that it stands for, and the keys that stand for none."""
    flags: list[Flag] = []
    for key, value in config.items():
        row = _BY_SPARKRUN_KEY.get(key)
        if row is None or value in (None, "$SHELL_USER"):  # the last is sparkrun's own default
            continue
        if row.kind.repeats:
            joiner = ":" if key == "volumes" else "="
            items = [f"{k}{joiner}{v}" for k, v in value.items()] if isinstance(value, dict) else listed(value)
            specs = [f"{item}:{item}" if key == "volumes" and ":" not in str(item) else str(item) for item in items]
            flags += [(row.flag, spec) for spec in specs]
        elif row.kind.takes_value:
            flags.append((row.flag, str(value)))
        elif is_true(value):
            flags.append((row.flag, None))
    return tuple(flags), [str(key) for key in config if key not in _BY_SPARKRUN_KEY]


def to_executor_config(flags: Iterable[Flag]) -> tuple[dict[str, Any], list[Flag]]:
    """The `executor_config` that stands for these flags, and the flags that it cannot express."""
    config: dict[str, Any] = {}
    left: list[Flag] = []
    for name, value in flags:
        row = OPTIONS.get(name)
        if (value or "").startswith(INLINE_PROFILE):
            left.append((name, "seccomp=PROFILE"))
        elif row is None or not row.sparkrun or (name == "--network" and str(value).startswith("name=")):
            left.append((name, value))
        elif row.kind.repeats:
            config.setdefault(row.sparkrun, []).append(value)
        else:
            config[row.sparkrun] = True if value is None else value
    return config, left
