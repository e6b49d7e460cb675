"""A command line in the pieces that a person edits, and which of them a study changed."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from autotune.recipes import Launch


def by_flag(words: Sequence[str]) -> list[tuple[str, ...]]:
    """Each flag with its values."""
    groups: list[tuple[str, ...]] = []
    for word in words:
        if not groups or re.match(r"--?[A-Za-z]", word):
            groups.append(())
        groups[-1] += (word,)
    return groups


def changes_to_paste(before: Launch, after: Launch) -> list[str]:
    """What to change in the owner's own launch script, as lines for the head of an export."""
    lines = differences(before, after)
    return ["To keep your own launch script, change only this in it:", *lines] if lines else []


def differences(before: Launch, after: Launch, verbs: tuple[str, str] = ("remove", "add")) -> list[str]:
    """Return an indented line for each flag, variable or image that only one of the launches has."""
    old, new = _pieces(before), _pieces(after)
    lines = [f"  {verbs[0]:8}{piece}" for piece in old if piece not in new]
    return lines + [f"  {verbs[1]:8}{piece}" for piece in new if piece not in old]


def _pieces(launch: Launch) -> list[str]:
    variables = [f"{name}={shlex.quote(value)}" for name, value in launch.env.items()]
    return [f"the image {launch.image}", *variables, *map(shlex.join, by_flag(launch.argv))]
