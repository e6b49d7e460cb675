"""What is known of a script's variables at one place in it.

A value is kept as it would be written between double quotes. So a literal `$` is escaped, and a bare one marks what
is not filled in: `${NAME}` for a secret, a variable of the host or one with no value, and `${NAME@3}` for the
uncertainty with the number 3.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from autotune.recipes.text.shell import ShellError

UNCERTAIN = re.compile(r"\$\{(\w*)@(\d+)\}")
OF_THE_HOST = ("HOME", "PWD", "USER", "UID", "PATH", "HOSTNAME")  # always set, and left for the trial's host to fill in
ARGUMENTS = "@"  # the variable that holds a function's arguments, or those after `set --`
STEPS = "<steps>"  # the one that holds the commands which a server on the host depends on, such as `cd`

Held = str | tuple[str, ...] | None  # text, an array, or nothing after `unset`


class Uncertainties:
    """Each place at which a value could not be known. It matters only if that value reaches the server."""

    def __init__(self) -> None:
        self._found: list[tuple[str, int]] = []

    def mark(self, name: str, problem: str, position: int) -> str:
        """The text that stands for the unknown value."""
        if (problem, position) not in self._found:
            self._found.append((problem, position))
        label = name if name.isidentifier() else ""
        return f"${{{label}@{self._found.index((problem, position))}}}"

    def error(self, text: str) -> ShellError | None:
        """Why `text` is not certain, if it is not."""
        mark = UNCERTAIN.search(text)
        if mark is None or int(mark[2]) >= len(self._found):
            return None
        problem, position = self._found[int(mark[2])]
        subject = mark[1] or "the server's command"
        supply = f" Supply it with --set {mark[1]}=VALUE." if mark[1] else ""
        return ShellError(f"{subject} depends on {problem}.{supply}", position)


@dataclass
class Scope:
    """The variables on one path through the script."""

    held: dict[str, Held] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    exports_all: bool = False  # after `set -a`
    unknown: str | None = None  # the mark of uncertainty for every variable that is not held, as after an `eval`

    def copy(self) -> Scope:
        return replace(self, held=dict(self.held), exported=set(self.exported))

    def assign(self, name: str, value: Held) -> None:
        self.held[name] = value
        if self.exports_all or name == "PATH":
            self.exported.add(name)

    def forget_all(self, uncertain: str) -> None:
        self.held = {name: value for name, value in self.held.items() if name in (ARGUMENTS, STEPS, "PWD")}
        self.unknown = uncertain


def joined(scopes: Sequence[Scope], uncertain: Callable[[str], str]) -> Scope:
    """What holds whichever of these paths was taken."""
    result = scopes[0].copy()
    result.exported = {name for scope in scopes for name in scope.exported}
    result.unknown = next((scope.unknown for scope in scopes if scope.unknown), None)
    for name in dict.fromkeys(name for scope in scopes for name in (*scope.held, *sorted(scope.exported))):
        values = {(name in scope.held, scope.held.get(name), name in scope.exported) for scope in scopes}
        if len(values) > 1:
            result.held[name] = uncertain(name)
    return result


def unescaped(value: str) -> str:
    return re.sub(r'\\(["\\$`])', r"\1", value)


def literal(value: str) -> str | None:
    """The value's text, if all of it is filled in."""
    return None if "$" in re.sub(r"\\.", "", value) else unescaped(value)
