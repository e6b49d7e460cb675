"""Find the server's own words in a script, and tell them from the shell around them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from autotune.recipes.programs import LONGEST_PROGRAM, engine_of, engine_of_flags
from autotune.recipes.text.shell import ASSIGNMENT, Command, ShellError, Word, commands, hides_secret, quote
from autotune.recipes.text.shell import with_live_secrets as live
from autotune.recipes.text.spans import Edit, apply
from autotune.secrets import REFERENCE, is_secret_name

_NAMES_A_PROGRAM = re.compile(r"echo|printf|p?kill(all)?|p?grep|which|type|test|\[+|cp|mv|ln|ls|chmod|c?make|cat|ldd")
_COMPOUND = {"if", "for", "while", "until", "case", "function", "{"}
_MODEL_FLAGS = ("--model", "--model-path", "--model-id", "-hf", "-hfr", "--hf-repo", "-m")
_DEEPEST_WRAPPER = 3


@dataclass(frozen=True)
class ServerCommand:
    """The command that starts the server, as it stands in a piece of shell."""

    engine: str | None  # None: a program that is not known
    text: str  # the script that `words` lie in, which is the inner one under `bash -c`
    words: tuple[Word, ...]
    assignments: tuple[Word, ...]  # the NAME=literal words that set its environment
    before: str  # the shell around it, less those assignments
    after: str
    is_wrapped: bool = False
    stray: Word | None = None  # a flag that starts the next command, so a backslash is missing
    variables: Mapping[str, str] = field(default_factory=dict)  # set once to a literal, and not exported

    @property
    def argv(self) -> tuple[str, ...]:
        return tuple(word.text for word in self.words)

    @property
    def env(self) -> dict[str, str]:
        return dict(word.text.split("=", 1) for word in self.assignments)

    @property
    def shell_words(self) -> dict[str, str]:
        return {
            word.text: quote(word.text) if _expands_only_secrets(word) else self.text[word.start : word.end]
            for word in self.words
            if word.is_live or hides_secret(word)
        }


def _expands_only_secrets(word: Word) -> bool:
    rest = REFERENCE.sub(lambda match: "" if is_secret_name(match[1]) else "$", word.text)
    return hides_secret(word) or not re.search(r"[$`*~(]", rest)


def script_of(words: Sequence[Word]) -> Word | None:
    """The script of `bash -c SCRIPT`, however that is spelled."""
    in_shell = False
    for word, following in pairwise(words):
        if in_shell and re.fullmatch(r"-[a-z]*c[a-z]*", word.text):
            return following
        in_shell |= word.text.rpartition("/")[2] in ("bash", "sh", "dash", "zsh")
    return None


def find_server(text: str, depth: int = 0) -> ServerCommand:
    """The one known server that `text` starts, or else its longest command."""
    found = list(commands(text))
    if not found:
        raise ShellError("there is no command in it. Write the server's command there.", 0)
    known = [(index, first) for index, command in enumerate(found) if (first := _program_at(command)) is not None]
    if len(known) > 1:
        second = found[known[1][0]].words[0]
        raise ShellError(f"it starts a server in {len(known)} places. Keep the one to tune.", second.start)
    if known:
        return _server(text, found, *known[0])
    for command in found:
        script = script_of(command.words) if depth < _DEEPEST_WRAPPER else None
        if script and (inner := find_server(script.text, depth + 1)).engine:
            shell = next(word for word in command.words if word.text.endswith("sh"))
            outer = _server(text, found, found.index(command), command.words.index(shell))
            before = outer.before.removesuffix("exec ") + inner.before
            assignments = (*outer.assignments, *inner.assignments)
            return replace(
                inner, before=before, after=inner.after + outer.after, assignments=assignments, is_wrapped=True
            )
    index = max(range(len(found)), key=lambda at: (sum(w.text.startswith("--") for w in found[at].words), at))
    leading = [word.text in ("exec", "env") or bool(ASSIGNMENT.match(word.text)) for word in found[index].words]
    return _server(text, found, index, leading.index(False) if False in leading else 0)


def _program_at(command: Command) -> int | None:
    texts = [word.text for word in command.words]
    if only_names(texts[0]) or only_asks(texts):
        return None
    for at, text in enumerate(texts):
        if not ASSIGNMENT.match(text) and engine_of(texts[at : at + LONGEST_PROGRAM]):
            return at
    return None


def engine_behind(argv: Sequence[str]) -> str | None:
    """Return the engine that a command starts, either itself or by a wrapper script that takes the engine's flags."""
    is_wrapper = any(word.endswith((".py", ".sh")) for word in argv[:2])
    return engine_of(argv) or (engine_of_flags(argv[2:]) if is_wrapper else None)


def only_names(program: str) -> bool:
    """Whether a program takes its arguments as text or as files, and runs none of them."""
    return bool(_NAMES_A_PROGRAM.fullmatch(program))


def only_asks(words: Sequence[str]) -> bool:
    """Whether a command only looks a program up, or has it print something and exit."""
    looks_up = words[0] == "command" and list(words[1:2]) in (["-v"], ["-V"])
    return looks_up or any(re.fullmatch(r"--(help(=.*)?|version|list-devices)", word) for word in words)


def _server(text: str, found: list[Command], index: int, first: int) -> ServerCommand:
    words = found[index].words[first:]
    check_continuations(text, words)
    if re.search(r"\w\+?=\(\s*\Z", text[: words[0].start]):
        problem = "the server's command is kept in an array. Write it as a plain command, or give container:NAME."
        raise ShellError(problem, words[0].start)
    if any(word.text in ("docker", "podman") for word in found[index].words[:first]):
        problem = "this runs inside a container, so it cannot call docker. Save the docker command as a file by itself."
        raise ShellError(problem, found[index].words[0].start)
    prefix = [word for word in found[index].words[:first] if _is_literal_assignment(word)]
    cuts = [Edit(word.start, following.start, "") for word, following in pairwise(found[index].words) if word in prefix]
    exported: list[Word] = []
    variables: dict[str, str] = {}
    for command in _unconditional(found[:index]):
        # A name that the script mentions again may change, or be read in between, so it stays shell.
        own = [word for word in command.words if _is_literal_assignment(word) and _is_set_once(word, text)]
        start = command.words[0]
        if start.text == "export":
            exported += own
            whole = len(own) == len(command.words) - 1
            cuts += [Edit(start.start, command.end, "")] if whole else [Edit(w.start, w.end, "") for w in own]
        elif len(own) == len(command.words):
            variables |= dict(word.text.split("=", 1) for word in own)
    following = found[index + 1].words[0] if index + 1 < len(found) else None
    return ServerCommand(
        engine=engine_of([word.text for word in words]),
        text=text,
        words=words,
        assignments=(*exported, *prefix),
        before=live(apply(text[: words[0].start], cuts).lstrip()),
        after=live(re.sub(r"\s*\\$", "", text[words[-1].end :].rstrip())),
        stray=following if following and is_flag(following.text) else None,
        variables=variables,
    )


def check_continuations(text: str, words: Sequence[Word]) -> None:
    for word in words:
        if text.startswith(("\\ ", "\\\t"), word.start):
            raise ShellError(
                "a backslash is followed by more text, so it does not continue the line. "
                "Make it the line's last character, and write a command of several lines under `command: |`.",
                word.start,
            )


def _is_literal_assignment(word: Word) -> bool:
    match = ASSIGNMENT.fullmatch(word.text)
    if match and (reference := REFERENCE.fullmatch(match[2])):
        return is_secret_name(reference[1])
    return match is not None and not word.expansions and not match[2].startswith("~")


def _is_set_once(word: Word, text: str) -> bool:
    name = word.text.partition("=")[0]
    return not re.search(rf"\b{name}\+?=|unset .*\b{name}\b", text[: word.start] + text[word.end :])


def _unconditional(earlier: Sequence[Command]) -> list[Command]:
    certain = []
    operator = ""
    for command in earlier:
        if command.words[0].text in _COMPOUND or command.operator in ("(", ")"):
            break
        is_certain = command.operator == "&&" or (operator != "&&" and command.operator in ";\n")
        if operator != "||" and is_certain:
            certain.append(command)
        operator = command.operator
    return certain


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def flag_name(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def flag_value(argv: Sequence[str], names: Sequence[str]) -> str | None:
    """The last value given to any of these flags."""
    values = [
        word.partition("=")[2] if "=" in word else following
        for word, following in pairwise([*argv, ""])
        if flag_name(word) in names
    ]
    return values[-1] if values else None


def model_of(argv: Sequence[str]) -> str | None:
    """The model that a server's command names."""
    words = list(argv[argv.index("-m") + 1 :] if "python" in argv[0] and "-m" in argv else argv)
    positional = next((after for word, after in pairwise(words) if word.endswith("serve")), "-")
    return flag_value(words, _MODEL_FLAGS) if positional.startswith("-") else positional
