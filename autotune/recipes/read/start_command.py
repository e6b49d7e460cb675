"""One command that starts a server: a `docker run`, or the server's own on the host."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from autotune.recipes.programs import engine_of, engine_of_flags, engine_of_image, programs
from autotune.recipes.read.docker_flags import GivenOption, read_options
from autotune.recipes.read.server import ServerCommand, check_continuations, find_server, is_flag, script_of
from autotune.recipes.script.starts import Start, is_docker_run, program_at, why_unread
from autotune.recipes.text.shell import ASSIGNMENT, ShellError, Word, commands, quote
from autotune.recipes.text.spans import Edit, Filled, apply

_SHELLS_ARGUMENTS = re.compile(r"\$\{?[@*\d]")
_IDLE = re.compile(r"sleep |tail -f|(/bin/)?(ba)?sh$")
# The images of servers whose flags can be taken for vLLM's.
_LOOKALIKE = re.compile(r"atlas|tensorrt|trtllm")


@dataclass(frozen=True)
class StartCommand:
    """Every position is in `filled.text`, the script with this command's variables filled in."""

    start: Start
    wrappers: tuple[Word, ...]  # what comes before `docker` or the server, such as `sudo` or `NAME=value`
    words: tuple[Word, ...]  # from there on
    arguments: tuple[Word, ...]  # what follows the image; on the host, all the words
    script: Word | None  # under `bash -c`
    server: ServerCommand
    image: Word | None = None  # None on the host
    options: tuple[GivenOption, ...] = ()
    lead: tuple[str, ...] = ()  # the words of the container's command that come before `arguments`
    is_lead_implied: bool = False  # by the image, where --entrypoint does not state it
    passed: tuple[Word, ...] = ()  # the arguments that `script` hands to the server, as "$@"

    @property
    def filled(self) -> Filled:
        return self.start.filled

    @property
    def assignments(self) -> list[Word]:
        return [word for word in self.wrappers if ASSIGNMENT.match(word.text)]

    def option(self, name: str) -> str | None:
        return next((option.value for option in reversed(self.options) if option.name == name), None)


def read_start(start: Start) -> StartCommand:
    text = start.filled.text
    command = next(commands(text, start.position))
    texts = [word.text for word in command.words]
    first = program_at(texts)
    if first is None:
        raise ShellError(why_unread(texts), start.position)
    wrappers, words = command.words[:first], command.words[first:]
    _check_end(text, words, command.end)
    if is_docker_run(texts[first:]):
        return _in_container(start, wrappers, words)
    script = None if engine_of(texts[first:]) else script_of(words)
    server = _server(script.text if script else text[words[0].start : words[-1].end], script or words[0])
    return StartCommand(start, wrappers, words, words, script, server)


def _in_container(start: Start, wrappers: tuple[Word, ...], words: tuple[Word, ...]) -> StartCommand:
    rest = words[3 if words[1].text == "container" else 2 :]
    found, at = read_options(rest)
    options = tuple(found)
    if at >= len(rest):
        raise ShellError("the docker command names no image. Add it after docker's own options.", start.position)
    image = rest[at]
    arguments = tuple(_at_home(word, start.filled.text) for word in rest[at + 1 :])
    texts = [word.text for word in arguments]
    stated = [option.value for option in options if option.name == "--entrypoint"]
    lead = tuple(filter(None, stated[-1:])) if stated else implied_words(image.text, texts)
    script = script_of([*(Word(word, 0, 0) for word in lead), *arguments])
    inner = script.text if script else " ".join(map(quote, (*lead, *texts)))
    check_serves(inner, image.start)
    server = _server(inner, script or image)
    passed = arguments[arguments.index(script) + 2 :] if script and hands_all_on(server) else ()
    if passed:
        last = server.words[-1]
        spelled = " ".join(quote(word.text) for word in passed)
        server = _server(apply(inner, [Edit(last.start, last.end, spelled)]), image)
    return StartCommand(start, wrappers, words, arguments, script, server, image, options, lead, not stated, passed)


def check_serves(command: str, position: int = 0) -> None:
    if not command or _IDLE.match(command):
        raise ShellError("the container starts no server. Put the server's command after the image.", position)


def check_implied(image: str, implied: Sequence[str], position: int = 0) -> None:
    """Refuse to take an image for vLLM's by its flags alone, if its name is that of another server."""
    if "vllm" in implied[:1] and "vllm" not in image and _LOOKALIKE.search(image):
        problem = "the flags look like vLLM's, but the image is another server's. Name it with --entrypoint."
        raise ShellError(problem, position)


def check_inner_script(
    server: ServerCommand, env: Mapping[str, str], *, has_arguments: bool, position: int = 0
) -> None:
    """Refuse a variable in the script of `bash -c` that stands for several words, and so hides flags from the knobs."""
    known = {**env, **server.env, **server.variables}
    for word in server.words:
        spelled = server.text[word.start : word.end]
        bare = re.fullmatch(r"\$\{?(\w+)\}?", spelled)
        gets_flags = bare and re.search(rf"""\b{bare[1]}\+?=["']?(\$\{{?\w+\}}?)? *--?[a-z]""", server.text)
        is_several = gets_flags or (bare and re.search(r" |^--", known.get(bare[1], "")))
        is_argument = has_arguments and word.expansions and _SHELLS_ARGUMENTS.search(spelled)
        if "[@]" in spelled or re.match(r"\$\{\w+:?\+", spelled) or is_several or is_argument:
            problem = f"{spelled} may stand for several of the server's words inside `bash -c`. Write them out."
            raise ShellError(problem, position)


def hands_all_on(server: ServerCommand) -> bool:
    """Whether the server gets all its settings from the script's own arguments, and nothing else touches those."""
    *program, last = server.words
    is_last = not server.is_wrapped and server.text[last.start : last.end] in ('"$@"', '"${@}"')
    rest = server.before + server.after
    is_touched = _SHELLS_ARGUMENTS.search(rest) or re.search(r"\b(shift\b|set( -\w+)* --\s)", rest)
    return is_last and not is_touched and not any(word.text.startswith("--") for word in program)


def _at_home(word: Word, text: str) -> Word:
    """The host's shell expands a `~`, so it must not be left to the container's."""
    return replace(word, text="${HOME}" + word.text[1:]) if text.startswith("~/", word.start) else word


def _server(text: str, place: Word) -> ServerCommand:
    try:
        return find_server(text)
    except ShellError as error:
        raise ShellError(str(error), place.start) from None


def _check_end(text: str, words: Sequence[Word], end: int) -> None:
    """Refuse a command that was cut short: its remaining flags would be dropped without a word."""
    check_continuations(text, words)
    following = re.compile(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*(\S+)").match(text, end)
    if following and is_flag(following[1]):
        raise ShellError(
            f"{following[1].partition('=')[0]} is cut off from the command. "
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
