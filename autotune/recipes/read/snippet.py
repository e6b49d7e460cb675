"""Render a saved `docker run` or `docker create` command, whatever surrounds it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from autotune.errors import InputError
from autotune.recipes import nodes
from autotune.recipes.launch import Launch
from autotune.recipes.programs import engine_of, engine_of_flags, engine_of_image, programs
from autotune.recipes.read.docker_flags import Option, read_options
from autotune.recipes.read.recipe import missing_values
from autotune.recipes.read.server import (
    ServerCommand,
    check_continuations,
    find_server,
    is_flag,
    model_of,
    script_of,
)
from autotune.recipes.read.variables import Variables
from autotune.recipes.text.shell import ShellError, Word, commands, quote
from autotune.recipes.text.spans import Filled
from autotune.records import Source
from autotune.secrets import REFERENCE, is_secret_name
from autotune.space import Value

# Whatever leads up to it on its line must be shell, not a comment or a sentence.
DOCKER_RUN = re.compile(
    r"^[ \t]*+(?:[^#\n]{0,300}?(?:&&|\|\||;|\$\(|\bthen)[ \t]*+)?"
    r"(?:(?:sudo|exec|time|timeout|nice|nohup|env|if|else|do|!|-u \w+|-\w+|\d+[smh.)]?|\w+=\S*)[ \t]+){0,12}"
    r"(?:ExecStart=)?"
    r"(?P<command>(?:/\S*/)?(?:docker|podman)[ \t]+(?:container[ \t]+)?(?:\\\n\s*)?(?:run|create))(?=\s|\\)",
    re.MULTILINE,
)
_MOST_COMMANDS = 50


@dataclass(frozen=True)
class DockerCommand:
    """One docker command. Every position is in `filled.text`, the snippet with its variables filled in."""

    filled: Filled
    options: tuple[Option, ...]
    words: tuple[Word, ...]  # from `docker` on
    image: Word
    arguments: tuple[Word, ...]  # what follows the image
    lead: tuple[str, ...]  # the words of the container's command that come before those
    is_lead_implied: bool  # by the image, where --entrypoint does not state it
    script: Word | None  # under `bash -c`
    server: ServerCommand

    @property
    def env(self) -> dict[str, str]:
        pairs = ((option.value or "").partition("=") for option in self.options if option.name == "--env")
        return {name: value if equals else f"${{{name}}}" for name, equals, value in pairs} | self.server.env


class Snippet:
    def __init__(self, source: Source, supplied: Mapping[str, Value]) -> None:
        self.source, self._supplied = source, supplied
        starts = [match.start("command") for match in DOCKER_RUN.finditer(source.text)][:_MOST_COMMANDS]
        runs, errors = [], []
        for start in starts:
            variables = Variables(source.text[:start], supplied)
            try:
                runs.append((self._read(start, variables), variables))
            except InputError as error:
                errors.append(error)
        servers = [pair for pair in runs if pair[0].server.engine]
        if errors and not servers:
            raise errors[0]
        self.run, self.variables = servers[0] if servers else max(runs, key=lambda pair: len(pair[0].arguments))
        self._server_count = len(servers)

    @contextmanager
    def _located(self, text: str, position: int | None = None) -> Iterator[None]:
        try:
            yield
        except ShellError as error:
            line = text.count("\n", 0, error.position if position is None else position) + 1
            raise InputError(f"{self.source.origin}, line {line}: {error}") from None

    def _read(self, start: int, variables: Variables) -> DockerCommand:
        with self._located(self.source.text):
            filled = variables.fill(self.source.text, next(commands(self.source.text, start)).words)
        text = filled.text
        with self._located(text):
            command = next(commands(text, start))
            _check_end(text, command.words, command.end)
            words = command.words[3 if command.words[1].text == "container" else 2 :]
            options, at = read_options(words)
            if at >= len(words):
                raise ShellError("the docker command names no image. Add it after docker's own options.", start)
        image, arguments = words[at], words[at + 1 :]
        stated = [option.value for option in options if option.name == "--entrypoint"]
        lead = (
            tuple(filter(None, stated[-1:])) if stated else implied_words(image.text, [word.text for word in arguments])
        )
        script = script_of([*(Word(word, 0, 0) for word in lead), *arguments])
        spelled = [quote(word) for word in (*lead, *(word.text for word in arguments))]
        with self._located(text, (script or image).start):
            if not spelled or re.match(
                r"sleep |tail -f|(/bin/)?(ba)?sh$", script.text if script else " ".join(spelled)
            ):
                raise ShellError("the container starts no server. Put the server's command after the image.", 0)
            server = find_server(script.text if script else " ".join(spelled))
        return DockerCommand(filled, (*options,), command.words, image, arguments, lead, not stated, script, server)

    def placeholders(self) -> dict[str, Value]:
        return {**dict.fromkeys(self._missing()), **self.variables.used}

    def _missing(self) -> list[str]:
        """Variables left to the user's environment. Docker's options may have them; the server's words may not."""
        run = self.run
        words = [word for word in (run.image, *run.arguments) if word.expansions]
        spelled = [run.filled.text[part.start : part.end] for word in words for part in word.expansions]
        names = [match[1] for text in spelled if (match := re.match(r"\$\{?(\w+)", text))]
        return [name for name in names if not is_secret_name(name) and name != "HOME"]

    def launch(self, *, cluster: bool) -> Launch:
        if missing := self._missing():
            raise missing_values(self.source.origin, missing)
        run, server = self.run, self.run.server
        # What `$(...)` gives on the host is not known here, so the container's shell is left to work it out.
        computed = {
            word.text: run.filled.text[word.start : word.end]
            for word in run.arguments
            if word.expansions and word.text in server.argv and "$" in REFERENCE.sub("", word.text)
        }
        launch = Launch(
            engine=server.engine or server.argv[0].rpartition("/")[2],
            style="docker",
            image=run.image.text,
            argv=server.argv,
            env=run.env,
            model=model_of(server.argv),
            shell_before=server.before,
            shell_after=server.after,
            shell_words=server.shell_words | computed,
            implied_words=len(run.lead) if run.is_lead_implied and not run.script else 0,
            docker_flags=tuple((option.name, option.value) for option in run.options if option.name != "--env"),
            notes=tuple(self._notes()),
            shell_variables=server.variables,
        )
        return nodes.settle(launch, cluster=cluster)

    def _notes(self) -> Iterator[str]:
        if self._server_count > 1:
            yield f"The file starts {self._server_count} servers, and the first is taken."
        for name in self.variables.used:
            if name in self.variables.reassigned and name not in self._supplied:
                yield f"The file sets {name} more than once, and the last is taken. Choose with --set {name}=VALUE."


def _check_end(text: str, words: Sequence[Word], end: int) -> None:
    """Refuse a command that was cut short: its remaining flags would be dropped without a word."""
    check_continuations(text, words)
    following = re.compile(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*(\S+)").match(text, end)
    if following and is_flag(following[1]):
        raise ShellError(
            f"{following[1].partition('=')[0]} is cut off from the docker command. "
            "End the line before it with a backslash, and remove any blank line or comment between them.",
            following.start(1),
        )


def implied_words(image: str, arguments: Sequence[str]) -> tuple[str, ...]:
    """The words that the image's entrypoint must be supplying, given what follows the image."""
    first = arguments[0] if arguments else "-"
    if first in ("-c", "-lc"):
        return ("bash",)
    is_model = re.fullmatch(r"[\w.-]+/[\w.:-]+|/\S*", first) and not re.search(r"bin/|\.(sh|py)$", first)
    by_name = engine_of_image(image)
    # vLLM alone takes its model as the first word.
    is_vllm = by_name == "vllm" or (not first.startswith("/") and engine_of_flags(arguments) == "vllm")
    if engine_of(arguments) or not (first.startswith("-") or first == "serve" or (is_model and is_vllm)):
        return ()
    engine = by_name or engine_of_flags(arguments, or_likely=True)
    named_after = re.split("[:@]", image.rpartition("/")[2])[0]
    words = (programs()[engine].entrypoint if engine else ()) or (named_after,)
    return words[:1] if first == "serve" else words
