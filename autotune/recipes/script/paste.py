"""Find the server's command in text that is not a script, as among the sentences of a post.

Nothing is followed here. Each assignment before the command counts, wherever it stands.
"""

from __future__ import annotations

import re
from contextlib import suppress

from autotune.recipes.script import assignments
from autotune.recipes.script.expansion import Expander
from autotune.recipes.script.starts import DOCKER_RUN, Start, program_at
from autotune.recipes.script.structure import Branch, Group, Not, Simple, parse
from autotune.recipes.script.variables import Scope
from autotune.recipes.text.shell import ShellError, commands

_ASSIGNING = re.compile(
    r"(?:^|;|&&)[ \t]*+(?P<keyword>(?:export|readonly|local|declare(?: -\w+)?)[ \t]+)?(?=\w+\+?=)", re.MULTILINE
)
_ONLY_IN_SCRIPTS = re.compile(r"\A#!|(?:^|;)[ \t]*(?:fi|done|esac|exit|source|eval|unset|\.)(?=[\s;]|$)|\(\)", re.M)
_SENT_TO_A_SHELL = re.compile(r"(?m)^[ \t]*(sudo )?(ssh|bash|sh) [^\n>]*<<-?\s*['\"]?\w+['\"]?\n[^$`]*\Z")
_MOST_COMMANDS = 50


def is_paste(text: str) -> bool:
    """Whether the text has nothing to follow: it holds no script, or only a here-document without variables."""
    lines = re.sub(r"(?m)^[ \t]*#(?!!).*", "", text)
    if sent := _SENT_TO_A_SHELL.search(lines):
        return not _ONLY_IN_SCRIPTS.search(sent[0])
    return not _ONLY_IN_SCRIPTS.search(lines) and "<<" not in lines


def pasted_starts(text: str, expander: Expander) -> list[Start]:
    """Return each command that may start a server. A variable that is set twice before one is uncertain."""
    positions = [match.start("command") for match in DOCKER_RUN.finditer(text)]
    if not positions:
        lines = re.finditer(r"(?m)^(?:.*\\\n)*.*", text)
        positions = [line.start() for line in lines if program_at(line[0].replace("\\\n", " ").split()) is not None]
    starts = []
    for position in positions[:_MOST_COMMANDS]:
        expander.scope = Scope()
        for match in _ASSIGNING.finditer(text, 0, position):
            if "#" not in text[text.rfind("\n", 0, match.end()) + 1 : match.end()]:
                with suppress(ShellError):  # a line of prose that only looks like an assignment
                    _assign(text[:position], match, expander)
        expander.position = position
        try:
            filled = expander.fill(text, next(commands(text, position)).words)
        except ShellError:
            filled = expander.fill(text, ())  # whoever reads this command reports it
        env = tuple((name, expander.value(f"${name}")) for name in sorted(expander.scope.exported))
        starts.append(Start(filled, position, env=env))
    return starts


def _assign(text: str, found: re.Match[str], expander: Expander) -> None:
    node = next(parse(text, found.end()))
    while isinstance(node, Branch | Group | Not):
        node = node.condition if isinstance(node, Branch) else node.body[0] if isinstance(node, Group) else node.body
    if not isinstance(node, Simple):
        return
    expander.position = found.end()
    for word in node.words:
        target = assignments.ASSIGNS.match(text, word.start)
        if target is None:
            break
        name, before = target[1], expander.scope.held.get(target[1])
        assignments.assign(text, node, word, expander)
        if found[0].startswith("&&") or before not in (None, expander.scope.held[name]):
            expander.scope.held[name] = expander.uncertain(name, "which of the lines above are run")
        if "export" in (found["keyword"] or ""):
            expander.scope.exported.add(name)
