"""The shell variables of a saved docker command, which serve as its placeholders."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from autotune.recipes.text.shell import ASSIGNMENT, ShellError, Word, bracket_end, commands, for_double_quotes
from autotune.recipes.text.spans import Filled, Piece
from autotune.secrets import is_secret_name
from autotune.space import Value, spell

_ASSIGNING = re.compile(
    r"(?:^|;|&&)[ \t]*+(?:(?:export|readonly|local|declare(?: -\w+)?)[ \t]+)?(?=\w+\+?=)", re.MULTILINE
)
_ARRAY = re.compile(r"(\w+)(\+?)=\(")
_USE = re.compile(r"\$(\w+)|\$\{(\w+)(\[@\])?(?::?([-=?])(.*))?\}", re.DOTALL)
_SCRIPT_ARGUMENT = re.compile(r"\$\{\d(:?\?.*)?\}")
_LONGEST = 100_000


class Variables:
    """Values are kept as they would be written between double quotes, so what is not known stays a `${NAME}`."""

    def __init__(self, earlier: str, supplied: Mapping[str, Value]) -> None:
        self._supplied = {
            name: for_double_quotes(spell(value)) for name, value in supplied.items() if value is not None
        }
        self._values: dict[str, str] = {}
        self._arrays: dict[str, list[str]] = {}
        self.used: dict[str, Value] = {}
        self.reassigned: set[str] = set()  # such a name may depend on a branch, which is not followed
        for match in _ASSIGNING.finditer(earlier):
            if "#" not in earlier[earlier.rfind("\n", 0, match.end()) + 1 : match.end()]:
                with suppress(ShellError):  # a line of prose that only looks like an assignment
                    self._assign(earlier, match.end())

    def _assign(self, text: str, start: int) -> None:
        if array := _ARRAY.match(text, start):
            items = self._arrays.get(array[1], []) if array[2] else []
            inside = text[: bracket_end(text, array.end() - 1) - 1]
            items += [self._value(text, word) for command in commands(inside, array.end()) for word in command.words]
            self._arrays[array[1]] = items
            return
        for word in next(commands(text, start)).words:
            if not (assignment := ASSIGNMENT.match(self._value(text, word))):
                break
            name, value = assignment[1], re.sub("^~(?=/|$)", "${HOME}", assignment[2])
            if _SCRIPT_ARGUMENT.fullmatch(value):  # MODEL=$1 is asked for as MODEL
                continue
            if self._values.get(name, value) != value and not re.search(rf"\$\{{?{name}\b", word.text):
                self.reassigned.add(name)
            self._values[name] = value

    def _value(self, text: str, word: Word) -> str:
        value, rest = "", word.text
        for part in word.expansions:
            spelled = text[part.start : part.end]
            before, _, rest = rest.partition(re.sub(r"^\$([A-Za-z_]\w*)$", r"${\1}", spelled))
            known = self._expand(spelled)
            value += for_double_quotes(before) + (re.sub(r"^\$(\w+)$", r"${\1}", spelled) if known is None else known)
        if len(value) > _LONGEST:
            raise ShellError("a variable is too long.", word.start)
        return value + for_double_quotes(rest)

    def _expand(self, spelled: str) -> str | None:
        use = _USE.fullmatch(spelled)
        if use is None:
            return None
        name = use[1] or use[2]
        own = self._values.get(name)
        if not own and use[4] in ("-", "=") and not is_secret_name(name):
            fallback = use[5].strip("\"'")
            own = re.sub(r"\$\w+|\$\{\w+\}", lambda inner: self._expand(inner[0]) or inner[0], fallback)
            own = re.sub("^~(?=/|$)", "${HOME}", own)
        if is_secret_name(name):
            return own or (f"${{{name}}}" if use[4] else None)
        if own is not None or name in self._supplied:
            self.used.setdefault(name, None if own is None else re.sub(r"\\(.)", r"\1", own))
        return self._supplied.get(name, own)

    def fill(self, text: str, words: Sequence[Word]) -> Filled:
        """`text` with the variables of these words filled in."""
        pieces, done = [], 0
        for word in words:
            array = re.fullmatch(r'"?\$\{(\w+)\[@\]\}"?', text[word.start : word.end])
            if word.expansions and word.text in ("$@", "$*", "${@}"):  # the script is taken as run with no arguments
                found = [(word.start, word.end, "")]
            elif array and array[1] in self._arrays:
                found = [(word.start, word.end, " ".join(f'"{item}"' for item in self._arrays[array[1]]))]
            else:
                values = ((part, self._expand(text[part.start : part.end])) for part in word.expansions)
                found = [
                    (part.start, part.end, value if part.quoted else _split(value))
                    for part, value in values
                    if value is not None
                ]
            for start, end, value in found:
                pieces += [Piece(text[done:start], text[done:start]), Piece(text[start:end], value, text[start:end])]
                done = end
        return Filled((*pieces, Piece(text[done:], text[done:])))


def _split(value: str) -> str:
    """An unquoted variable's words."""
    return " ".join(f'"{part}"' for part in re.findall(r"(?:\$\([^()]*\)|\S)+", value))
