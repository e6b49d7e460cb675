"""The commands that change a script's variables."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence

from autotune.recipes.script.expansion import Expander, is_pattern_of_files
from autotune.recipes.script.structure import Simple
from autotune.recipes.script.variables import ARGUMENTS, STEPS, UNCERTAIN, Held
from autotune.recipes.text.shell import Word

ASSIGNS = re.compile(r"([A-Za-z_]\w*)(\[[^]]*\])?(\+?)=")
DECLARES = ("export", "readonly", "local", "declare", "typeset")
_READS = ("read", "mapfile", "readarray", "getopts", "let")


def assign(text: str, node: Simple, word: Word, expander: Expander) -> None:
    """Carry out `NAME=word`, `NAME+=word` or `NAME=(words)`."""
    target = ASSIGNS.match(text, word.start, word.end)
    if target is None:
        return
    name, index, appends = target.groups()
    value: Held
    if word in node.arrays:
        value = tuple(item for each in node.arrays[word] for item in _items(text[each.start : each.end], expander))
    else:
        value = expander.value(text[target.end() : word.end]).replace("${@", f"${{{name}@")
    held = expander.scope.held.get(name)
    if name in expander.attributed:
        value = expander.uncertain(name, "what `readonly` or `declare` has made of it")
    elif index or (isinstance(held, tuple) and isinstance(value, str)):
        value = expander.uncertain(name, "an assignment to one item of an array")
    elif appends:
        before = expander.own(name) or ()
        items = before if isinstance(before, tuple) else (before,)
        value = (*items, *value) if isinstance(value, tuple) else "".join(items) + value
    elif isinstance(value, str) and re.fullmatch(r"\$\{\d\}", value):
        value = None  # MODEL=$1 is asked for as MODEL
    expander.scope.assign(name, value)


def _items(spelled: str, expander: Expander) -> list[str]:
    if re.match(r"\[\w+\]=", spelled) or multiplies(spelled):
        return [expander.uncertain("", f"`{spelled}`, which autotune does not work out")]
    return expander.words(spelled)


def multiplies(spelled: str) -> bool:
    """Whether bash would turn a word into others by its braces, or by the files that it matches."""
    unquoted = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\{[^{}]*\}""", "x", spelled, flags=re.DOTALL)
    return bool(re.search(r"(?<!\$)\{[^{}]*(,|\.\.).*\}", unquoted)) or is_pattern_of_files(unquoted)


def declare(text: str, node: Simple, words: Sequence[Word], expander: Expander) -> list[str]:
    """Carry out `export`, `local` or one of their kin. Returns the names that it declares."""
    builtin, *arguments = words
    options = "".join(word.text for word in arguments if word.text.startswith(("-", "+")))
    names = []
    assigned: dict[str, Held] = {}  # bash expands every word before it assigns any
    for word in arguments:
        name = re.split(r"\+?=|\[", word.text)[0]
        if word.text.startswith(("-", "+")):
            continue
        if not name.isidentifier() or ("n" in options and builtin.text != "export"):
            expander.scope.forget_all(expander.uncertain("", f"what `{builtin.text}` sets here"))
            continue
        names.append(name)
        outer = dict(expander.scope.held)
        if builtin.text == "local" and "=" not in word.text:
            expander.scope.assign(name, None)
        assign(text, node, word, expander)
        if set(options) - set("-xragf"):
            expander.scope.assign(name, expander.uncertain(name, f"`{builtin.text} {options}`"))
        if builtin.text == "export" or "x" in options:
            expander.scope.exported.add(name)
        if name in expander.scope.held:
            assigned[name] = expander.scope.held.pop(name)
            expander.scope.held |= {name: outer[name]} if name in outer else {}
    expander.scope.held |= assigned
    expander.attributed.update(names if builtin.text == "readonly" or set(options) & set("ilun") else ())
    return names


def change_variables(words: Sequence[str], expander: Expander) -> None:
    """Carry out any other builtin that sets variables, given its expanded words."""
    scope = expander.scope
    program, *arguments = words
    if program in _READS or (program == "printf" and arguments[:1] == ["-v"]):
        named = arguments[1:2] if program == "printf" else [word for word in arguments if " " not in word]
        for name in re.findall(r"\b[A-Za-z_]\w*", " ".join(arguments if program == "let" else named)):
            scope.assign(name, expander.uncertain(name, f"what `{program}` gives"))
    elif program == "unset" and "-f" not in arguments:
        for word in arguments:
            _unset(word, expander)
    elif program == "shift":
        held, count = scope.held.get(ARGUMENTS), "".join(arguments) or "1"
        if isinstance(held, tuple) and count.isdecimal() and not UNCERTAIN.search("".join(held)):
            scope.held[ARGUMENTS] = held[int(count) :] if int(count) <= len(held) else held
        elif held:
            scope.held[ARGUMENTS] = expander.uncertain("", "`shift`")
    elif program == "shopt":
        expander.may_ignore_case |= "nocasematch" in arguments
    elif program == "set":
        _set(arguments, expander)
    elif program in ("cd", "pushd", "popd"):
        _change_folder(words, expander)


def _unset(word: str, expander: Expander) -> None:
    name = word.partition("[")[0]
    if name.isidentifier():
        is_gone = name == word and name not in expander.attributed
        expander.scope.held[name] = None if is_gone else expander.uncertain(name, "what `unset` leaves of it")
        expander.scope.exported.discard(word)
    elif not word.startswith("-"):
        expander.scope.forget_all(expander.uncertain("", "what is `unset` here"))


def _set(arguments: list[str], expander: Expander) -> None:
    while arguments and arguments[0] != "--" and arguments[0].startswith(("-", "+")):
        option = arguments.pop(0)
        long_name = arguments.pop(0) if option.endswith("o") and arguments else ""
        if "a" in option or long_name == "allexport":
            expander.scope.exports_all = option.startswith("-")
    if arguments:
        expander.scope.held[ARGUMENTS] = tuple(arguments[1:] if arguments[0] == "--" else arguments)


def _change_folder(words: Sequence[str], expander: Expander) -> None:
    target = next((word for word in words[1:] if word not in ("--", "-P")), "${HOME}")
    if words[0] == "popd" or target == "-":
        target = expander.uncertain("", f"the folder that `{words[0]}` returns to")
    is_absolute = target.startswith(("/", "${"))
    expander.scope.held["PWD"] = target if is_absolute else posixpath.join(expander.value("$PWD"), target)
    add_step(f'cd "{target}"', expander)


def add_step(command: str, expander: Expander) -> None:
    """Note a command that a server on the host depends on."""
    steps = expander.scope.held.get(STEPS) or ()
    expander.scope.held[STEPS] = (*steps, command) if isinstance(steps, tuple) else steps
