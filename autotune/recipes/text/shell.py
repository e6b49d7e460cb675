"""Split shell text into commands and words that remember their place. Nothing is ever run.

`shlex` gives neither positions nor expansions, and both are needed to edit one word and keep the rest.
"""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from autotune.secrets import REFERENCE, is_secret_name

_GAP = re.compile(r"(?:[ \t]|\\\n|\\\Z|`#[^`]*`)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r"&&|\|\||\|&|;;|[;|()\n]|&(?!>)")
_REDIRECT = re.compile(r"(?:\d*(?:<<<|<<-?|>>|>&|<&|>\||[<>](?!\())|&>>?)[ \t]*")
_TEST_SIGN = re.compile(r"&&|\|\||[()<>|\n]")
_ARITHMETIC = re.compile(r"\(\((?:[^()\n]|\([^()\n]*\))*\)\)")
_BLANK_TO_FILL = re.compile(r"<[A-Za-z][\w /.-]*(?<! )>")
_PLAIN = re.compile(r"""[^\s;&|()<>'"\\$`]+|[^\S \t\n]""")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|[\d@*#?$!])")
_ANSI_C = re.compile(r"\$'((?:\\.|[^'\\])*)'", re.DOTALL)
# What an editor, or the repair of pasted text, could change if it were written out.
_FRAGILE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\xa0\xad\u2000-\u206f\u2212\u3000\ufeff]|\\\s*\n|\n(\W|.*(:|docker))")
_INSIDE_BRACKETS = re.compile(r"""\\.|(?<=\s)#[^\n]*|'[^']*'|"(?:\\.|[^"\\])*"|[(){}]""", re.DOTALL)
_BACKTICKS = re.compile(r"`(?:\\.|[^`\\])*`", re.DOTALL)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class ShellError(Exception):
    """Text that is not the shell it was meant to be. The caller knows the file and adds its name."""

    def __init__(self, problem: str, position: int) -> None:
        super().__init__(problem)
        self.position = position


@dataclass(frozen=True)
class Expansion:
    """Where a word holds a variable or a command's output."""

    start: int
    end: int
    quoted: bool


@dataclass(frozen=True)
class Word:
    """One word, and its place in the text."""

    text: str  # without its quotes; a variable is left in as `${NAME}`
    start: int
    end: int
    is_live: bool = False  # the shell would expand something in it
    expansions: tuple[Expansion, ...] = ()


@dataclass(frozen=True)
class Command:
    """A program with its arguments."""

    words: tuple[Word, ...]  # redirections left out
    operator: str  # what ends it, such as `;`, `&&` or a line feed
    end: int  # just past the operator


@dataclass(frozen=True)
class Operator:
    """A separator, bracket or redirection, and where it stands."""

    text: str
    start: int
    end: int


def tokens(text: str, position: int = 0) -> Iterator[Word | Operator]:
    """The words and operators from `position` on, without redirections and the bodies of here-documents."""
    heredocs: list[str] = []
    in_test = False  # between [[ and ]], operators are words
    while (position := _skip_gap(text, position)) < len(text):
        if blank := _BLANK_TO_FILL.match(text, position):
            raise ShellError(f"{blank[0]} is still to be filled in. Write the real value there.", position)
        if in_test and (sign := _TEST_SIGN.match(text, position)):
            position = sign.end()
            if sign[0] != "\n":
                yield Word(sign[0], sign.start(), position)
        elif sum_ := _ARITHMETIC.match(text, position):
            position = sum_.end()
            yield Word(sum_[0], sum_.start(), position)
        elif redirect := _REDIRECT.match(text, position):
            target = _WordReader(text, redirect.end()).read()
            if redirect[0].strip().lstrip("0123456789") in ("<<", "<<-"):
                heredocs.append(target.text)
            position = target.end
        elif operator := _OPERATOR.match(text, position):
            yield Operator(operator[0], position, operator.end())
            position = operator.end()
            while heredocs and operator[0] == "\n":
                last_line = re.compile(rf"^\t*{re.escape(heredocs.pop(0))}$", re.MULTILINE).search(text, position)
                position = last_line.end() if last_line else len(text)
        else:
            word = _WordReader(text, position).read()
            in_test = {"[[": True, "]]": False}.get(text[word.start : word.end], in_test)
            position = max(word.end, position + 1)
            yield word


def commands(text: str, position: int = 0) -> Iterator[Command]:
    """The simple commands from `position` on. Lazy, so prose after the last one wanted does no harm."""
    words: list[Word] = []
    for token in tokens(text, position):
        if isinstance(token, Word):
            words.append(token)
        elif words:
            yield Command(tuple(words), token.text, token.end)
            words = []
    if words:
        yield Command(tuple(words), "", len(text))


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


@dataclass
class _WordReader:
    text: str
    at: int
    parts: list[str] = field(default_factory=list)
    expansions: list[Expansion] = field(default_factory=list)
    is_live: bool = False

    def read(self) -> Word:
        start = end = self.at
        while self.at < len(self.text):
            if self.text.startswith("\\\n", self.at) or self.text[self.at : self.at + 2] == "\\":
                self.at += 2
                continue
            if not self._read_part(start):
                break
            end = self.at
        return Word("".join(self.parts), start, end, self.is_live or bool(self.expansions), tuple(self.expansions))

    def _take(self, value: str, end: int) -> None:
        self.parts.append(value)
        self.at = end

    def _read_part(self, start: int) -> bool:
        text, at = self.text, self.at
        if plain := _PLAIN.match(text, at):
            if re.search("[\u2018\u2019\u201c\u201d]", plain[0]):
                raise ShellError("a curly quote stands where the shell needs a straight one. Retype it.", at)
            self.is_live |= "*" in plain[0] or (at == start and plain[0].startswith("~"))
            self._take(plain[0], plain.end())
        elif text[at] == "\\":
            self._take(text[at + 1], at + 2)
        elif text[at] == "'":
            close = text.find("'", at + 1)
            if close < 0:
                raise ShellError("a single quote is never closed. Close it, and retype any curly quote.", at)
            self._take(text[at + 1 : close], close + 1)
        elif text[at] == '"':
            self._read_double_quoted()
        elif ansi := _ANSI_C.match(text, at):
            self._take(_unescaped(ansi[1]), ansi.end())
        elif text[at] in "$`" or text.startswith(("<(", ">("), at):
            self.read_expansion(quoted=False)
        else:
            return False
        return True

    def _read_double_quoted(self) -> None:
        text, opened = self.text, self.at
        self.at += 1
        while not text.startswith('"', self.at):
            pair = text[self.at : self.at + 2]
            if not pair:
                raise ShellError("a double quote is never closed. Close it, and retype any curly quote.", opened)
            if pair in ('\\"', "\\\\", "\\$", "\\`", "\\\n"):
                self._take(pair[1].strip("\n"), self.at + 2)
            elif pair[0] in "$`":
                self.read_expansion(quoted=True)
            else:
                self._take(pair[0], self.at + 1)
        self.at += 1

    def read_expansion(self, *, quoted: bool) -> None:
        text, start = self.text, self.at
        if match := _VARIABLE.match(text, start):
            self._take(f"${{{match[1]}}}" if match[1] else match[0], match.end())
        elif match := _BACKTICKS.match(text, start):
            self._take(match[0], match.end())
        elif text[start] == "`":
            raise ShellError("a backtick is never closed. Delete it, or close it.", start)
        elif text[start + 1 : start + 2] in ("(", "{"):
            end = bracket_end(text, start + 1)
            self._take(text[start:end], end)
        else:
            self._take("$", start + 1)
            return
        self.expansions.append(Expansion(start, self.at, quoted))


def bracket_end(text: str, start: int) -> int:
    opener = text[start]
    closer = ")" if opener == "(" else "}"
    depth = 0
    for token in _INSIDE_BRACKETS.finditer(text, start):
        depth += (token[0] == opener) - (token[0] == closer)
        if not depth:
            return token.end()
    raise ShellError(f"a '{opener}' is never closed. Add its '{closer}'.", start)


def part_at(text: str, start: int) -> tuple[str | None, int]:
    """For the `$` or backtick at `start`: its text if it is only a quote, or None if it expands, and where it ends."""
    if ansi := _ANSI_C.match(text, start):
        return _unescaped(ansi[1]), ansi.end()
    reader = _WordReader(text, start)
    reader.read_expansion(quoted=False)
    return None if reader.expansions else "$", reader.at


def secrets_in(text: str) -> list[str]:
    """The names of the secrets that `text` refers to."""
    return [name for name in re.findall(r"\$\{?(\w+)", text) if is_secret_name(name)]


def quote(word: str, *, every_reference: bool = False) -> str:
    """`word` as the shell must be given it. Only references to secrets, or every `${NAME}`, are left to expand."""
    spelled, done = "", 0
    for match in REFERENCE.finditer(word):
        if every_reference or is_secret_name(match[1]):
            before = word[done : match.start()]
            spelled += f'{_quoted(before) if before else ""}"${match[1]}"'
            done = match.end()
    return spelled + (_quoted(word[done:]) if word[done:] or not spelled else "")


def _quoted(text: str) -> str:
    if not _FRAGILE.search(text):
        return shlex.quote(text)
    spelled = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in "'\\{}" else f"\\x{byte:02x}" for byte in text.encode()
    )
    return f"$'{''.join(spelled)}'"


def _unescaped(text: str) -> str:
    """What bash makes of the text between $' and '."""
    with warnings.catch_warnings(action="ignore"):  # both keep an unknown escape, but Python warns
        as_bytes = text.encode().decode("unicode_escape", errors="replace")
    return "".join(
        part.encode("latin-1").decode(errors="replace") if max(part) <= "\xff" else part
        for part in re.findall("[\0-\xff]+|[^\0-\xff]+", as_bytes)
    )


def for_double_quotes(text: str) -> str:
    return re.sub(r'(["\\$`])', r"\\\1", text)


def hides_secret(word: Word) -> bool:
    """Whether quotes keep a reference to a secret from being expanded, as where a quoted literal was removed."""
    return not word.expansions and any(is_secret_name(name) for name in REFERENCE.findall(word.text))


def with_live_secrets(script: str) -> str:
    """`script` with each reference to a secret quoted so that the shell expands it."""
    try:
        hidden = [word for command in commands(script) for word in command.words if hides_secret(word)]
    except ShellError:  # bash has the last word on a hook
        return script
    for word in reversed(hidden):
        name, equals, _ = word.text.partition("=")
        head = name + equals if ASSIGNMENT.match(script, word.start) else ""
        script = script[: word.start] + head + quote(word.text[len(head) :]) + script[word.end :]
    return script
