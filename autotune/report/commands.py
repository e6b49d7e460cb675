"""Commands that a reader can paste into a shell."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence

from autotune.records import Trial
from autotune.secrets import REFERENCE

WIDTH = 78  # and a backslash makes 80


def quoted(word: str) -> str:
    """Quote a word for the shell, but leave a secret's reference for the reader's shell to fill in."""
    pieces = REFERENCE.split(word)  # text and names in turn
    text = "".join(f'"${{{piece}}}"' if at % 2 else piece and shlex.quote(piece) for at, piece in enumerate(pieces))
    return text or "''"


def folded(words: Iterable[str], width: int = WIDTH, variables: Sequence[str] = ()) -> str:
    """Join a command into lines of up to `width`, keeping each flag with its values."""
    phrases = list(variables)
    for index, word in enumerate(words):
        if index == 0 or word.startswith("-"):
            phrases.append(quoted(word))
        else:
            phrases[-1] += f" {quoted(word)}"
    lines = phrases[:1]
    for phrase in phrases[1:]:
        if len(lines[-1]) + 1 + len(phrase) <= width:
            lines[-1] += f" {phrase}"
        else:
            lines.append(f"  {phrase}")
    return " \\\n".join(lines)


def server(trial: Trial, width: int = WIDTH) -> str:
    return folded(trial.argv, width, [f"{shlex.quote(name)}={quoted(value)}" for name, value in trial.env.items()])
