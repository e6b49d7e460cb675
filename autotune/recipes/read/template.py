"""Fill a recipe's placeholders. One reading covers what eugr's `str.format` and sparkrun's passes each get right."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from autotune.recipes.text.shell import ShellError, for_double_quotes
from autotune.recipes.text.spans import Filled, Piece
from autotune.secrets import is_secret_name

_TOKEN = re.compile(r"\{(?P<name>[A-Za-z_][\w.-]*)(?P<format>![rs]|:\d*\.?\d*[dfgs])?\}|[^{}\s]+|\s+|[{}]")
_SEVERAL_WORDS = re.compile(r"-[\w-].*|[\d. ]*", re.DOTALL)
_DEEPEST = 10  # sparkrun's number of passes
_MOST_STEPS = 200_000


def as_text(value: object) -> str:
    """A default as a command gets it. A mapping or a list is JSON, which is what every server's flags take."""
    if isinstance(value, dict | list):
        return json.dumps(value, separators=(",", ":"), default=str, skipkeys=True)
    return str(value)


def fill(
    template: str, defaults: Mapping[str, object], supplied: Mapping[str, object], *, escapes: bool = True
) -> Filled:
    """`template` with its placeholders filled.

    The recipe's `defaults` are shell text, as under its launcher. A `supplied` value is quoted to stay text.
    """
    return Filled(tuple(_Filler(defaults, supplied).pieces(template, escapes and "{{" in template, ())))


def names_in(template: str) -> list[str]:
    """Whatever in `template` is written like a placeholder."""
    return [piece.name for piece in fill(template, {}, {}).pieces if piece.name]


@dataclass
class _Filler:
    defaults: Mapping[str, object]
    supplied: Mapping[str, object]
    quote: str = ""  # the shell's state so far: inside ', " or a # comment
    last: str = " "
    steps: int = field(default=0)

    def pieces(self, template: str, escapes: bool, parents: tuple[str, ...]) -> Iterator[Piece]:
        doubled: list[bool] = []  # for each open brace, whether it was written twice
        at = 0
        while token := _TOKEN.match(template, at):
            self._spend(1 + len(token[0]) // 10)
            if piece := self._placeholder(token, template[at - 1 : at] == "$", parents):
                yield piece
            else:
                piece = _literal(template, token, escapes, doubled)
                self._follow(piece.text)
                yield piece
            at += len(piece.source)

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > _MOST_STEPS:
            raise ShellError("its placeholders expand to megabytes. Check defaults that refer to each other.", 0)

    def _placeholder(self, token: re.Match[str], after_dollar: bool, parents: tuple[str, ...]) -> Piece | None:
        name = token["name"]
        if name is None:
            return None
        value = self.supplied.get(name, self.defaults.get(name))
        if after_dollar and (value is None or is_secret_name(name)):
            return Piece(token[0], token[0])
        if value is None or name in parents or len(parents) >= _DEEPEST:
            return Piece(token[0], token[0], name, is_missing=True)
        text = _formatted(value, token["format"])
        if name in self.supplied:
            text = self._quoted(text, as_text(self.defaults.get(name)))
            self._follow(text)
        elif isinstance(value, str):
            escapes = bool(re.match(r"""\s*'?\{\{\s*\\?["']""", text))  # JSON, where a Jinja template is not
            text = "".join(piece.text for piece in self.pieces(text, escapes, (*parents, name)))
        else:
            text = self._quoted(text, "") if isinstance(value, dict | list) else text
            self._spend(len(text) // 10)
        return Piece(token[0], text, name)

    def _quoted(self, text: str, default: str) -> str:
        if self.quote == "'":
            return text.replace("'", "'\"'\"'")
        if self.quote == '"':
            return for_double_quotes(text)
        if self.quote == "#":
            return " ".join(text.split())
        is_list = _SEVERAL_WORDS.fullmatch(text) or (" " in default and not {*default} & {*"'\"{"})
        return " ".join(map(shlex.quote, text.split())) if is_list else shlex.quote(text)

    def _follow(self, text: str) -> None:
        for char in text:
            if self.last == "\\" and self.quote in ("", '"'):
                char = "_"
            elif self.quote:
                self.quote = "" if char == ("\n" if self.quote == "#" else self.quote) else self.quote
            elif char in "'\"" or (char == "#" and self.last.isspace()):
                self.quote = char
            self.last = char


def _literal(template: str, token: re.Match[str], escapes: bool, doubled: list[bool]) -> Piece:
    text = token[0]
    twice = escapes and template.startswith(text * 2, token.start())
    if text == "{":
        doubled.append(twice)
    elif text == "}":
        twice &= doubled.pop() if doubled else True
    else:
        twice = False
    return Piece(text * 2 if twice else text, text)


def _formatted(value: object, conversion: str | None) -> str:
    try:
        return f"{{0{conversion}}}".format(value) if conversion and len(conversion) < 7 else as_text(value)
    except (ValueError, TypeError):
        return as_text(value)


def as_eugr(template: str, defaults: Mapping[str, object]) -> str | None:
    """What eugr's launcher makes of a template, or None where it fails."""
    if re.search(r"(?<!\{)\{\w+:[^{}]*(\d{4}|\{)", template):  # a width that would fill the memory
        return None
    try:
        return template.format(**defaults)
    except (KeyError, IndexError, ValueError, AttributeError, TypeError):
        return None


def as_sparkrun(template: str, defaults: Mapping[str, object], *, escapes: bool) -> str:
    """What sparkrun makes of a template, flaws included."""

    def protect(match: re.Match[str]) -> str:
        braces = match[0]
        if braces.strip("{}"):
            return braces
        return (braces[0] if escapes else braces).translate({ord("{"): "\0", ord("}"): "\1"})

    def value_of(match: re.Match[str]) -> str:
        value = defaults.get(match[1])
        if isinstance(value, str) and "{{" in value:
            return value.replace("{{", "{").replace("}}", "}")
        return match[0] if value is None else str(value)

    text = re.sub(r"\{\{|\}\}|\{[^{}]+\}|[{}]", protect, template)
    for _ in range(_DEEPEST):
        if len(text) < _MOST_STEPS:
            text = re.sub(r"\{(.*?)\}", value_of, text)
    return text.translate({0: "{", 1: "}"})


def free_name(wanted: str, taken: Collection[str]) -> str:
    return next(name for n in range(1, len(taken) + 2) if (name := f"{wanted}_{n}" if n > 1 else wanted) not in taken)
