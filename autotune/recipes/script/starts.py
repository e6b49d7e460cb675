"""Tell a command that starts a server, in a container or on the host, from one that only mentions it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.recipes.programs import LONGEST_PROGRAM, engine_of
from autotune.recipes.read.server import only_asks, only_names
from autotune.recipes.text.spans import Filled

# Whatever leads up to it on its line must be shell, not a comment or a sentence.
DOCKER_RUN = re.compile(
    r"^[ \t]*+(?:[^#\n]{0,300}?(?:&&|\|\||;|\$\(|\bthen)[ \t]*+)?"
    r"(?:(?:sudo|exec|time|timeout|nice|nohup|env|if|else|do|!|-u \w+|-\w+|\d+[smh.)]?|\w+=\S*)[ \t]+){0,12}"
    r"(?:ExecStart=)?"
    r"(?P<command>(?:/\S*/)?(?:docker|podman)[ \t]+(?:container[ \t]+)?(?:\\\n\s*)?(?:run|create))(?=\s|\\)",
    re.MULTILINE,
)
# Programs that run the command after them. A trial has no use for the first kind, and keeps the second.
DETACHING = re.compile(
    r"(?:(?:\S*/)?(?:exec|nohup|setsid|time|command|env|\d+\.|sudo(?: -u \S+| -\w+)*|timeout \w+|stdbuf(?: -\w+)*) )"
)
_PLACING = (
    r"(?:(?:\S*/)?(?:nice(?: -n)?(?: -?\d+)?|taskset(?: -c)? \S+|numactl(?: --?[\w=,-]+| [\d,-]+| all)*"
    r"|uvx|(?:uv|poetry|pixi|conda|mamba|micromamba) run)(?: -[\w-]+(?:[= ][^\s-]\S*)?)* )"
)
_WRAPPERS = re.compile(rf"(?:{DETACHING.pattern}|{_PLACING}|\w+=\S* )*")
_LAUNCHERS = re.compile(r"run-recipe\.(sh|py)|launch-cluster\.sh|sparkrun")


@dataclass(frozen=True)
class Start:
    """A command that may start a server, as one path through the script reaches it."""

    filled: Filled  # the script, with this command's variables filled in
    position: int
    is_conditional: bool = False
    env: tuple[tuple[str, str], ...] = ()  # what the script has exported
    steps: tuple[str, ...] = ()  # the commands that a server on the host depends on, such as `cd`
    folder: str | None = None  # where the script has changed to
    unknown: str | None = None  # the mark of uncertainty for what else it may have exported


def program_at(words: Sequence[str]) -> int | None:
    """Where `docker run`, a server or a shell that runs one begins, if only wrappers such as `sudo` come first."""
    for at, word in enumerate(words):
        name = word.rpartition("/")[2]
        is_shell = name in ("bash", "sh") and any(mentions_server(each.split()) for each in words[at + 1 :])
        if is_docker_run(words[at:]) or engine_of(words[at : at + LONGEST_PROGRAM]) or is_shell:
            before = "".join("_".join(each.split()) + " " for each in words[:at])
            if "=" not in word and _WRAPPERS.fullmatch(before):
                return at
    return None


def is_docker_run(words: Sequence[str]) -> bool:
    head = " ".join([words[0].rpartition("/")[2], *words[1:3], ""])
    return bool(re.match(r"(docker|podman) (container )?(run|create) ", head))


def mentions_server(words: Sequence[str]) -> bool:
    return any(engine_of(words[at : at + LONGEST_PROGRAM]) for at in range(len(words)))


def may_start(words: Sequence[str]) -> bool:
    """Whether a command has to be read as the server's, or else be refused."""
    if not words or only_names(words[0]) or only_asks(words):
        return False
    if program_at(words) is not None or any(_LAUNCHERS.fullmatch(word.rpartition("/")[2]) for word in words[:2]):
        return True
    # Something else runs it, such as `docker exec`, `tmux` or `eval`. A name alone is no command.
    parts = " ".join(words).replace('"', " ").split()
    is_mentioned = mentions_server(parts) or any(is_docker_run(parts[at:]) for at in range(len(parts)))
    is_compose = bool(re.search(r"docker[ -]compose\b.* (run|up)\b", " ".join(parts)))
    return is_compose or (is_mentioned and any(part.startswith("--") for part in parts[1:]))


def why_unread(words: Sequence[str]) -> str:
    """What to do about a command that starts a server by way of another program."""
    line = " ".join(words)
    wrappers = _WRAPPERS.match("".join("_".join(word.split()) + " " for word in words[:-1]))
    program = words[len(wrappers[0].split()) if wrappers else 0]
    name = (words[0] if program.startswith("-") else program).rpartition("/")[2]
    if re.search(r"run-recipe\.|sparkrun", " ".join(words[:2])):
        return f"{name} runs a recipe. Give that recipe instead, with a --set NAME=VALUE for each option on this line."
    if re.search(r"docker[ -]compose\b", line):
        return "this starts a service of a Compose file. Give that file instead, with this line's flags in it."
    if "docker exec" in line:
        return "the server is started inside a running container, by `docker exec`."
    return f"the server is started by way of `{name}`, which autotune does not follow."
