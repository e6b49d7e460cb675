"""An editor for a server's argument list, in which every spelling of a flag is one flag.

Words that an edit does not concern stay as they were, and an edited flag keeps its place and its spelling.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from autotune.engines.values import NUMBER, flat, json_object, nested, truth, typed, yes_or_no
from autotune.launch import Launch
from autotune.space import Value, spell

_PYTHON = re.compile(r"(.*/)?python[0-9.]*")
_DISABLE = "--disable-"


class Flag(NamedTuple):
    """What a spelling means."""

    name: str
    key: str = ""  # the path after the dot in `--config.some.key`
    negated: bool = False


@dataclass(frozen=True, eq=False)
class Syntax:
    """How one server reads its arguments. A flag that is not listed takes every value that follows it."""

    program: str = r"(?!)"  # the last word before the server's own arguments
    single: frozenset[str] = frozenset()  # flags with exactly one value
    several: frozenset[str] = frozenset()
    additive: frozenset[str] = frozenset()  # lists with commas, to which the variable and every repeat add
    on_off: frozenset[str] = frozenset()  # flags whose value is `on` or `off`
    switches: Mapping[str, bool | None] = field(default_factory=dict)  # with the default, where it never varies
    defaults: Mapping[str, Value] = field(default_factory=dict)  # of flags with values, where they never vary
    aliases: Mapping[str, str] = field(default_factory=dict)
    negatives: Mapping[str, str] = field(default_factory=dict)  # irregular negative -> the switch that it turns off
    variables: Mapping[str, str] = field(default_factory=dict)  # flag -> the variable read when it is absent
    attached: tuple[str, ...] = ()  # short flags that may run into their value, as `-O3` does
    prefixes: bool = False  # whether a unique prefix names a flag
    dotted: bool = False  # whether `--flag.key value` sets a key of a JSON flag
    negates_all: bool = False  # whether every switch has a `--no-` form, not only those that default to on
    never_negated: frozenset[str] = frozenset()  # the exceptions to that
    pairs_disable: bool = False  # whether `--disable-x` is the negative of `--enable-x`
    equals: bool = True  # whether `--flag=value` is understood
    underscores: bool = False  # whether a new flag keeps the underscores that it was given with

    def resolve(self, spelling: str) -> Flag:
        if spelling not in self._resolved:
            self._resolved[spelling] = self._resolve(spelling)
        return self._resolved[spelling]

    @cached_property
    def _resolved(self) -> dict[str, Flag]:
        return {}

    def _resolve(self, spelling: str) -> Flag:
        base, _, key = spelling.partition(".") if self.dotted else (spelling, "", "")
        name = self._in_full(base.replace("_", "-") if base.startswith("--") else base)
        if name in self.negatives:
            return Flag(self.negatives[name], negated=True)
        # llama.cpp's --no-host has nothing to do with --host.
        if name.startswith("--no-") and (positive := self._in_full(f"--{name[5:]}")) not in self.single:
            return self._switch(positive, negated=True)
        return Flag(name, key) if key else self._switch(name, negated=False)

    def _switch(self, name: str, *, negated: bool) -> Flag:
        if self.pairs_disable and name.startswith(_DISABLE) and name not in self.known:
            return Flag(name.replace(_DISABLE, "--enable-", 1), negated=not negated)
        return Flag(name, negated=negated)

    def opposite(self, spelling: str) -> str:
        """The spelling that undoes a switch."""
        flag = self.resolve(spelling)
        if self.pairs_disable and "disable-" in spelling and flag.name not in self.known:
            # This may be the flag's first name, which older versions only undo by `--no-`.
            return f"--{spelling[5:]}" if spelling.startswith("--no-") else f"--no-{spelling[2:]}"
        return flag.name if flag.negated else f"--no-{flag.name.lstrip('-')}"

    def has_negative(self, name: str) -> bool:
        return (self.negates_all and name not in self.never_negated) or bool(self.switches.get(name))

    @cached_property
    def known(self) -> frozenset[str]:
        """The spellings that are flags in their own right, and so never the start of a longer one."""
        return frozenset((*self.single, *self.several, *self.switches, *self.aliases))

    def _in_full(self, name: str) -> str:
        if self.prefixes and name.startswith("--") and name not in self.known:
            longer = {self.aliases.get(flag, flag) for flag in self.known if flag.startswith(name)}
            if len(longer) == 1:
                return longer.pop()
        return self.aliases.get(name, name)


@dataclass(frozen=True)
class _Entry:
    """A flag with its values, or a positional word, which has no flag."""

    flag: Flag | None
    spelling: str
    values: tuple[str, ...] = ()
    joint: str | None = None  # what joins the first value to the flag within one word

    @property
    def words(self) -> tuple[str, ...]:
        if self.joint is None:
            return (self.spelling, *self.values)
        return (f"{self.spelling}{self.joint}{self.values[0]}", *self.values[1:])


def _is_flag(word: str) -> bool:
    return len(word) > 1 and word[0] == "-" and not NUMBER.fullmatch(word) and " " not in word.partition("=")[0]


def _head_length(argv: Sequence[str], syntax: Syntax) -> int:
    """How many words start the server. The `-m` of `python -m server` is not one of the server's flags."""
    for index, word in enumerate(argv):
        if word.startswith("--"):
            break
        if re.fullmatch(syntax.program, word):
            return index + 1
    if argv and _PYTHON.fullmatch(argv[0]):
        return next((index + 1 for index, word in enumerate(argv) if index and not _is_flag(word)), 1)
    return 0 if not argv or _is_flag(argv[0]) else 1


def _entries(words: Sequence[str], syntax: Syntax) -> Iterator[_Entry]:
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word == "--" or not _is_flag(word):
            yield _Entry(None, word)
            continue
        spelling, equals, value = word.partition("=")
        if not equals and word[:2] in syntax.attached and word[2:].isdigit():
            yield _Entry(syntax.resolve(word[:2]), word[:2], (word[2:],), "")
            continue
        flag = syntax.resolve(spelling)
        values = [value] if equals else []
        most = 0 if flag.name in syntax.switches else 1 if equals or flag.key or flag.name in syntax.single else None
        while rest and not _is_flag(rest[0]) and (most is None or len(values) < most):
            values.append(rest.pop(0))
        yield _Entry(flag, spelling, tuple(values), equals or None)


@lru_cache(maxsize=256)  # one edit reads the same words many times
def _parsed(argv: tuple[str, ...], syntax: Syntax) -> tuple[int, tuple[_Entry, ...]]:
    start = _head_length(argv, syntax)
    return start, tuple(_entries(argv[start:], syntax))


def _put(document: dict[str, Any], key: str, value: object) -> None:
    *path, last = key.split(".")
    for step in path:
        if not isinstance(document.get(step), dict):
            document[step] = {}
        document = document[step]
    if value is None:
        document.pop(last, None)
    else:
        document[last] = value


def _dotted_value(key: str, text: str) -> object:
    if key.endswith("+"):
        return [nested(part) for part in text.split(",")]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


class Arguments:
    """The arguments and environment of one launch. Methods take a flag in any spelling."""

    def __init__(self, launch: Launch, syntax: Syntax) -> None:
        self._launch, self._syntax = launch, syntax
        start, entries = _parsed(launch.argv, syntax)
        self.program = launch.argv[:start]  # the words that start the server
        self._entries = list(entries)
        self.env = dict(launch.env)

    def launch(self) -> Launch:
        words = (word for entry in self._entries for word in entry.words)
        return replace(self._launch, argv=(*self.program, *words), env=dict(self.env))

    @property
    def positionals(self) -> tuple[str, ...]:
        return tuple(self._launch.expanded(entry.spelling) for entry in self._entries if not entry.flag)

    @property
    def flags(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each flag as it is spelled, with its values."""
        return [(entry.spelling, entry.values) for entry in self._entries if entry.flag]

    def respell(self, old: str, new: str, values: tuple[str, ...]) -> None:
        """Write a flag in other words, in the place that it has."""
        flag = self._syntax.resolve(new)
        for index, entry in enumerate(self._entries):
            if entry.flag and entry.spelling == old:
                self._entries[index] = _Entry(flag, new, values, entry.joint if len(values) == 1 else None)

    def replace_positional(self, old: str, new: str) -> None:
        places = [index for index, entry in enumerate(self._entries) if not entry.flag]
        self._entries[places[self.positionals.index(old)]] = _Entry(None, new)

    def has(self, spelling: str) -> bool:
        return self.get(spelling) is not None

    def spelling(self, spelling: str) -> str | None:
        """How the launch itself writes the flag."""
        found = self._find(self._syntax.resolve(spelling).name)
        return found[-1].spelling if found else None

    def text(self, spelling: str) -> str | None:
        value = self.get(spelling)
        return None if value is None or isinstance(value, bool) else str(value)

    def get(self, spelling: str) -> Value:
        """The value that the server would use: the last one given. Several values are joined by spaces."""
        flag = self._syntax.resolve(spelling)
        if flag.key:
            found: Any = self.document(flag.name)
            for step in flag.key.split("."):
                found = found.get(step) if isinstance(found, dict) else None
            return flat(found)
        entries = self._find(flag.name)
        if self._dotted(flag.name):
            return flat(self.document(flag.name))
        if entries and not entries[-1].values:
            return entries[-1].flag == flag
        inherited = self.env.get(self._syntax.variables.get(flag.name, ""))
        text = self._given(entries[-1]) if entries else inherited
        if entries and flag.name in self._syntax.additive:
            text = ",".join(dict.fromkeys(filter(None, (inherited, *map(self._given, entries)))))
        if text is not None and flag.name in self._syntax.switches:
            return truth(text) != flag.negated
        return None if text is None else typed(text)

    def switch(self, spelling: str) -> bool | None:
        """Whether a switch is on, by the server's default if it is absent. None where that default is not known."""
        if (value := self.get(spelling)) is not None:
            return truth(value)
        flag = self._syntax.resolve(spelling)
        default = self._syntax.switches.get(flag.name, None if self._syntax.negates_all else flag.negated)
        return None if default is None else default != flag.negated

    def document(self, spelling: str) -> dict[str, Any] | None:
        """A JSON flag's object. Dotted keys replace a whole value, wherever it stands."""
        name = self._syntax.resolve(spelling).name
        if not (dotted := self._dotted(name)):
            return json_object(self.get(name))
        document: dict[str, Any] = {}
        for key, entry in dotted:
            _put(document, key.rstrip("+"), _dotted_value(key, self._given(entry)))
        return document

    def set(self, spelling: str, value: Value) -> None:
        """Make `value` the flag's only value. True and False write a switch, and None leaves the flag out."""
        flag = self._syntax.resolve(spelling)
        if not self._syntax.underscores:
            base, dot, key = spelling.partition(".")
            spelling = base.replace("_", "-") + dot + key
        if flag.key:
            self._set_key(flag, spelling, value)
        elif value is None:
            self.remove(spelling)
        elif flag.negated or flag.name in self._syntax.switches or isinstance(value, bool):
            self._set_switch(flag, spelling, truth(value) != flag.negated)
        else:
            self._write(flag, spelling, self._words(flag.name, str(value)), self._find(flag.name))

    def remove(self, *spellings: str) -> None:
        names = {self._syntax.resolve(spelling).name for spelling in spellings}
        self.remove_where(names.__contains__)

    def remove_where(self, unwanted: Callable[[str], bool]) -> None:
        """Remove each flag whose full name is `unwanted`, and any variable that would stand in for it."""
        self._entries = [entry for entry in self._entries if not (entry.flag and unwanted(entry.flag.name))]
        for name, variable in self._syntax.variables.items():
            if unwanted(name):
                self.env.pop(variable, None)

    def _given(self, entry: _Entry) -> str:
        """The entry's values, with the recipe's shell variables filled in."""
        flag, *values = map(self._launch.expanded, entry.words)
        attached = [] if entry.joint is None else [flag.removeprefix(entry.spelling + entry.joint)]
        return " ".join((*attached, *values))

    def _find(self, name: str) -> list[_Entry]:
        return [entry for entry in self._entries if entry.flag and entry.flag.name == name]

    def _dotted(self, name: str) -> list[tuple[str, _Entry]]:
        return [(entry.flag.key, entry) for entry in self._find(name) if entry.flag and entry.flag.key]

    def _words(self, name: str, text: str) -> tuple[str, ...]:
        words = tuple(text.split())
        takes_several = name in self._syntax.several or any(len(entry.values) > 1 for entry in self._find(name))
        numbers = name not in self._syntax.single and all(map(NUMBER.fullmatch, words))
        return words if words and (takes_several or numbers) and not any(map(_is_flag, words)) else (text,)

    def _set_switch(self, flag: Flag, spelling: str, on: bool) -> None:
        found = self._find(flag.name)
        if found[-1].values if found else flag.name in self._syntax.on_off:
            word = yes_or_no(on, self.get(flag.name), ("on", "off") if not found else ("true", "false"))
            self._write(Flag(flag.name), spelling, (word,), found)
            return
        has_both = self._syntax.has_negative(flag.name)
        only_negative = flag.negated or any(entry.flag and entry.flag.negated for entry in found)
        if not has_both and on == only_negative:
            self.remove(flag.name)
            return
        if on == flag.negated:
            spelling = self._syntax.opposite(spelling)
        self._write(Flag(flag.name, negated=not on), spelling, (), found)

    def _set_key(self, flag: Flag, spelling: str, value: Value) -> None:
        dotted, document = self._dotted(flag.name), self.document(flag.name)
        if document is not None and not dotted:
            _put(document, flag.key, nested(value))
            self.set_document(flag.name, document)
            return
        old = [entry for key, entry in dotted if key.rstrip("+") == flag.key]
        if value is None:
            # A whole value that the dotted keys were hiding must not come back to life.
            self._entries = [e for e in self._entries if e not in old and (not e.flag or e.flag != Flag(flag.name))]
        else:
            self._write(flag, spelling, (spell(value),), old)

    def set_document(self, spelling: str, document: Mapping[str, Any]) -> None:
        spaced = '": ' in (self.text(spelling) or "")
        self.set(spelling, json.dumps(document, separators=None if spaced else (",", ":"), ensure_ascii=False))

    def _write(self, flag: Flag, spelling: str, values: tuple[str, ...], old: Sequence[_Entry]) -> None:
        """Put one entry in place of the last of `old`, or else at the end, and remove the others."""
        if flag.name in self._syntax.additive:
            self.env.pop(self._syntax.variables[flag.name], None)
        joint = None
        if old and old[-1].flag == flag:
            spelling, joint = old[-1].spelling, old[-1].joint
        if len(values) != 1 or (joint == "" and not values[0].isdigit()):
            joint = None
        elif _is_flag(values[0]) and self._syntax.equals:
            joint = "="
        places = [index for index, entry in enumerate(self._entries) if entry in old]
        end = next((index for index, entry in enumerate(self._entries) if entry.spelling == "--"), len(self._entries))
        self._entries.insert(places[-1] + 1 if places else end, _Entry(flag, spelling, values, joint))
        for index in reversed(places):
            del self._entries[index]
