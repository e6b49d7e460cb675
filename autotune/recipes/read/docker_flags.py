"""`docker run` options: reading them off a command, and to and from sparkrun's `executor_config`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.recipes.read.document import listed
from autotune.recipes.read.generated import is_true
from autotune.recipes.text.shell import ShellError, Word

Flag = tuple[str, str | None]

_SHORT = {
    "a": "attach", "c": "cpu-shares", "d": "detach", "e": "env", "h": "hostname", "i": "interactive", "l": "label",
    "m": "memory", "p": "publish", "P": "publish-all", "q": "quiet", "t": "tty", "u": "user", "v": "volume",
    "w": "workdir",
}  # fmt: skip
_SYNONYMS = {"--net": "--network", "--net-alias": "--network-alias"}
_SWITCH = re.compile(
    "--(detach|disable-content-trust|init|interactive|no-healthcheck|oom-kill-disable|privileged|publish-all|quiet"
    "|read-only|replace|rm|sig-proxy|tty|use-api-socket)"
)
_SINGLE = {
    "entrypoint": "--entrypoint", "user": "--user", "shm_size": "--shm-size", "ipc": "--ipc", "network": "--network",
    "gpus": "--gpus", "restart_policy": "--restart", "memory_limit": "--memory",
}  # fmt: skip
_REPEATED = {
    "volumes": "--volume", "cap_add": "--cap-add", "ulimit": "--ulimit", "devices": "--device",
    "security_opt": "--security-opt", "labels": "--label",
}  # fmt: skip
_SWITCHED = {"privileged": "--privileged", "auto_remove": "--rm"}


@dataclass(frozen=True)
class DockerOption:
    """One option of `docker run`, with the words that spell it."""

    name: str
    value: str | None
    words: tuple[Word, ...]


def read_options(words: Sequence[Word]) -> tuple[list[DockerOption], int]:
    """The options that lead `words`, by long name, and the index of the image that follows them."""
    options = []
    at = 0
    while at < len(words) and words[at].text.startswith("-") and words[at].text != "--":
        first = at
        for name, value in _spelled_out(words[at]):
            if _SWITCH.fullmatch(name):
                if value is None or is_true(value):
                    options.append(DockerOption(name, None, (words[at],)))
                continue
            if value is None:
                at += 1
                if at == len(words):
                    raise ShellError(f"docker's {name} has no value. Add it, then the image.", words[first].start)
            options.append(DockerOption(name, words[at].text if value is None else value, tuple(words[first : at + 1])))
        at += 1
    return options, at + (at < len(words) and words[at].text == "--")


def _spelled_out(word: Word) -> list[Flag]:
    if word.text.startswith("--"):
        name, equals, value = word.text.partition("=")
        return [(_SYNONYMS.get(name, name), value if equals else None)]
    flags: list[Flag] = []
    for at, letter in enumerate(word.text[1:], start=2):
        if letter not in _SHORT:
            raise ShellError(f"docker run has no option -{letter}. A long option needs two dashes.", word.start)
        name, rest = f"--{_SHORT[letter]}", word.text[at:]
        if not _SWITCH.fullmatch(name) or rest.startswith("="):
            return [*flags, (name, rest.removeprefix("=") or None)]
        flags.append((name, None))
    return flags


def from_executor_config(config: Mapping[Any, Any]) -> tuple[tuple[Flag, ...], list[str]]:
    """The flags that it stands for, and the keys that stand for none."""
    flags: list[Flag] = []
    for key, value in config.items():
        if key in _SINGLE and value is not None and value != "$SHELL_USER":  # the last is sparkrun's own default
            flags.append((_SINGLE[key], str(value)))
        elif key in _SWITCHED and is_true(value):
            flags.append((_SWITCHED[key], None))
        elif key in _REPEATED:
            joiner = ":" if key == "volumes" else "="
            items = [f"{k}{joiner}{v}" for k, v in value.items()] if isinstance(value, dict) else listed(value)
            specs = [f"{item}:{item}" if key == "volumes" and ":" not in str(item) else str(item) for item in items]
            flags += [(_REPEATED[key], spec) for spec in specs]
    return tuple(flags), [str(key) for key in config if key not in _SINGLE | _REPEATED | _SWITCHED]


def to_executor_config(flags: Iterable[Flag]) -> tuple[dict[str, Any], list[Flag]]:
    """The `executor_config` that stands for these flags, and the flags that it cannot express."""
    keys = {flag: key for key, flag in (_SINGLE | _REPEATED | _SWITCHED).items()}
    config: dict[str, Any] = {}
    left = []
    for name, value in flags:
        key = keys.get(name)
        if key is None:
            left.append((name, value))
        elif key in _REPEATED:
            config.setdefault(key, []).append(value)
        else:
            config[key] = True if value is None else value
    return config, left
