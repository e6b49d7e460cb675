"""Fill in a word's variables as bash would. Whatever is not known for certain is marked as uncertain."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from autotune.recipes.read.companions import Companions
from autotune.recipes.script.trimming import TRIMS, trimmed
from autotune.recipes.script.variables import (
    ARGUMENTS,
    OF_THE_HOST,
    UNCERTAIN,
    Held,
    Scope,
    Uncertainties,
    literal,
    unescaped,
)
from autotune.recipes.text.shell import ASSIGNMENT, ShellError, Word, commands, for_double_quotes, part_at
from autotune.recipes.text.spans import Filled, Piece
from autotune.secrets import is_secret_name
from autotune.space import Value, spell

SOMETHING = "\0"  # in a condition, text that is not known and not empty
Fields = list[str | None]  # the words that an expansion gives; None at an end stands for a blank there

_USE = re.compile(r"\$(\w+|[@*#])|\$\{(#?)(\w+|[@*#])(?:\[([@*0])\])?(?:(:?)([-=?+])(.*))?\}", re.DOTALL)
_PART = re.compile(r"\\.|\$\{\w*(?:@\d+)?\}|\$\([^)]*\)", re.DOTALL)
_PRODUCTS = re.compile(r"[1-9]\d{0,11}(?:[*+][1-9]\d{0,11}){0,8}")
_OF_THE_USER = ("$(id -u)", "$(id -g)")  # the launcher fills these in
_LONGEST = 100_000  # characters of a value; more means variables that double each other


class Expander:
    """Expands words in `scope`. `used` gathers the variables that it met, which serve as the file's placeholders."""

    def __init__(self, path: str, supplied: Mapping[str, Value], companions: Companions) -> None:
        self.scope, self.uncertainties = Scope(), Uncertainties()
        self.used: dict[str, Value] = {}
        self.position = 0  # the place in the script to which an uncertainty is put down
        self.attributed: set[str] = set()  # what is read-only, or what `declare` has told to change its values
        self.may_ignore_case = False  # once `shopt` has named nocasematch
        self._fetched_secrets: set[str] = set()  # those that the script gets somehow, as from a file
        self._path, self._companions = for_double_quotes(path), companions
        self._supplied = {
            name: for_double_quotes(spell(value)) for name, value in supplied.items() if value is not None
        }

    def uncertain(self, name: str, problem: str) -> str:
        return self.uncertainties.mark(name, problem, self.position)

    def value(self, spelled: str) -> str:
        """The value of a word that is not split, such as an assignment's."""
        return " ".join(field or "" for field in self._fields(spelled, splits=False))

    def words(self, spelled: str) -> list[str]:
        return [field for field in self._fields(spelled) if field is not None]

    def tested(self, value: str) -> str | None:
        """The text that a condition would see, or None if it is uncertain."""

        def seen(part: re.Match[str]) -> str:
            if part[0].startswith("\\"):
                return part[0][1]
            name = part[0][2:-1]
            is_set = name in (*OF_THE_HOST, *self._fetched_secrets) or part[0] in _OF_THE_USER
            is_set |= is_secret_name(name) and bool(self._companions.variable(name))
            return SOMETHING if is_set else ""

        return None if UNCERTAIN.search(value) else _PART.sub(seen, value)

    def fill(self, text: str, words: Sequence[Word]) -> Filled:
        """`text` with the variables of these words filled in, and still quoted as the shell needs."""
        pieces, done = [], 0
        assignments = [*takewhile(lambda word: ASSIGNMENT.match(text, word.start), words)]
        for word in words:
            for start, end, value in self._fillings(text, word, is_assignment=word in assignments):
                pieces += [Piece(text[done:start], text[done:start]), Piece(text[start:end], value, text[start:end])]
                done = end
        return Filled((*pieces, Piece(text[done:], text[done:])))

    def _fillings(self, text: str, word: Word, *, is_assignment: bool) -> list[tuple[int, int, str]]:
        if word.expansions and not self.words(text[word.start : word.end]):
            return [(word.start, word.end, "")]
        found = []
        for part in word.expansions:
            fields = self._expansion(text[part.start : part.end], quoted=part.quoted)
            if part.quoted:
                filled = '" "'.join(field or "" for field in fields)
            elif is_assignment:
                filled = f'"{self.value(text[part.start : part.end])}"'
            else:
                filled = " ".join("" if field is None else f'"{field}"' for field in fields)
            found.append((part.start, part.end, filled))
        return found

    def _fields(self, spelled: str, *, splits: bool = True, within_quotes: bool = False) -> Fields:
        fields: Fields = [None]
        quoted, at = within_quotes, 0
        if re.match("~(/|$)", spelled) and not quoted:
            fields, at = ["${HOME}"], 1
        while at < len(spelled):
            char, end = spelled[at], at + 1
            new: Fields = [for_double_quotes(char)]
            if char == '"':
                quoted = within_quotes or not quoted
                is_array = re.compile(r'"\$(@|\{(@|\w+\[@\])\})"').match(spelled, at)
                if is_array and quoted:  # an empty array leaves no word behind
                    new, end, quoted = self._expansion(is_array[0][1:-1], quoted=True), is_array.end(), within_quotes
                else:
                    new = [""]
            elif char == "\\":
                new, end = _escaped(spelled[at + 1 : at + 2], quoted), at + 2
            elif char == "'" and not quoted and "'" in spelled[end:]:
                end = spelled.index("'", end) + 1
                new = [for_double_quotes(spelled[at + 1 : end - 1])]
            elif char in "$`" and not (quoted and spelled.startswith("$'", at)):
                text, end = part_at(spelled, at)
                if text is None:
                    new = self._expansion(spelled[at:end], quoted=quoted or not splits)
                else:
                    new = [for_double_quotes(text)]
            elif char in " \t\n" and splits and not quoted:
                new = [None, None]
            _extend(fields, new)
            at = end
        if sum(len(field or "") + 1 for field in fields) > _LONGEST:
            raise ShellError("a variable is too long.", self.position)
        return fields

    def _expansion(self, spelled: str, *, quoted: bool) -> Fields:
        use = _USE.fullmatch(spelled)
        if use is None:
            return self._split(self._computed(spelled), quoted)
        name, index = use[1] or use[3], use[4]
        if name in ("@", "*", "#"):
            name, index = ARGUMENTS, name
        held = self._lookup(name)
        items = held if isinstance(held, tuple) else () if held is None else (held,)
        if use[2] or index == "#":
            is_known = index in ("@", "*", "#") and all(literal(item) is not None for item in items)
            return [str(len(items)) if is_known else self._not_followed(spelled)]
        if index == "*" and self.scope.held.get("IFS") is not None:
            return [self.uncertain("", "a changed IFS")]
        if index == "*":
            items = (" ".join(items),) if items else ()
        elif index != "@":
            items = items[:1]
        chosen = self._by_operator(use, name, items, quoted) if use[6] else None
        if chosen is not None:
            self._note(name, held if use[6] == "+" else " ".join(field or "" for field in chosen))
            return chosen
        self._note(name, held)
        if held is None and index not in ("@", "*"):
            return [f"${{{name}}}"]
        return [field for item in items for field in self._split(item, quoted)]

    def _by_operator(self, use: re.Match[str], name: str, items: Sequence[str], quoted: bool) -> Fields | None:
        """What `${NAME:-word}` and its kin give, or None where that is the variable's own value."""
        colon, operator, operand = use[5], use[6], use[7]
        seen = self.tested(" ".join(items))
        if seen is None or operator == "?":
            return None  # an uncertainty stays one
        is_unfilled = not items or (seen == "" and is_secret_name(name))
        is_set = seen != "" if colon else not is_unfilled
        if is_set and re.search(r"(?<![$\\])\{", operand):  # bash ends the expansion at the first `}`
            return [self._not_followed(use[0])]
        if is_set != (operator == "+"):
            return None if is_set else [None]
        if is_secret_name(name) and operator != "+" and not operand.strip("\"'"):
            return [f"${{{name}}}"]  # it may be set by the time that a trial runs
        operand = re.sub("^~(?=/|$)", "${HOME}", operand)
        if operator == "=":
            self.scope.assign(name, self.value(operand))
        return self._fields(operand, within_quotes=quoted)

    def _lookup(self, name: str) -> Held:
        scope = self.scope
        if name in ("0", "BASH_SOURCE"):
            return self._path
        if name.isdecimal() and ARGUMENTS in scope.held:
            arguments = scope.held[ARGUMENTS] or ()
            return arguments if isinstance(arguments, str) else (*arguments[int(name) - 1 :], None)[0]
        if name in self._supplied and not is_secret_name(name):
            return self._supplied[name]
        return self.own(name)

    def own(self, name: str) -> Held:
        """A variable's value by the script itself, or else by the environment in which it was first read."""
        scope = self.scope
        held = scope.held.get(name)
        if is_secret_name(name):
            if isinstance(held, str) and held and not UNCERTAIN.search(held):
                return held
            self._fetched_secrets |= {name} if held else set()
            return f"${{{name}}}"
        if name in scope.held or name == ARGUMENTS or name.isdecimal():
            return held
        if name in OF_THE_HOST:
            return f"${{{name}}}"
        if scope.unknown:
            return scope.unknown.replace("{@", f"{{{name}@")
        if name in ("RANDOM", "SECONDS", "EUID", "OSTYPE", "OLDPWD", "PPID", "REPLY", "BASH_REMATCH", "PIPESTATUS"):
            return self._not_followed(f"${name}")
        ambient = self._companions.variable(name)
        return None if ambient is None else ambient if "${" in ambient else for_double_quotes(ambient)

    def _note(self, name: str, value: Held) -> None:
        is_own = name in (ARGUMENTS, "0", "BASH_SOURCE", *OF_THE_HOST) or is_secret_name(name)
        if not is_own and not isinstance(value, tuple) and not (name.isdecimal() and ARGUMENTS in self.scope.held):
            self.used.setdefault(name, None if value is None or UNCERTAIN.search(value) else unescaped(value))

    def _split(self, value: str, quoted: bool) -> Fields:
        if quoted or re.fullmatch(r"\$\(.*\)", value):
            return [value]
        separators = self.scope.held.get("IFS")
        if separators is not None and re.search(rf"[\s{re.escape(str(separators))}]", value):
            return [self.uncertain("", "a changed IFS")]
        if any(map(is_pattern_of_files, value.split())):
            return [self.uncertain("", "the files that match a pattern")]
        return [part or None for part in re.split(r"\s+(?!-[ug]\))", value)]

    def _not_followed(self, spelled: str) -> str:
        shown = " ".join(spelled.split())
        shown = shown if len(shown) < 50 else f"{shown[:45]}..."
        return self.uncertain("", f"`{shown}`, which autotune does not work out")

    def _computed(self, spelled: str) -> str:
        """Only products of numbers, the parts of paths and names, and a plain printf are worked out."""
        value = None
        if spelled in _OF_THE_USER:
            return spelled
        if spelled.startswith("$(("):
            value = self._number(spelled[3:-2])
        elif spelled.startswith(("$(", "`")):
            script = spelled[2 if spelled[0] == "$" else 1 : -1]
            value = self._printed(script) if script.startswith("printf ") else self._path_from(script)
        elif trim := TRIMS.fullmatch(spelled):
            value = self._trimmed(trim[1], trim[2])
        if value is None:
            for name in re.findall(r"\b[A-Za-z_]\w*", spelled) if changes_a_number(spelled) else ():
                self.scope.assign(name, self.uncertain(name, "arithmetic"))
            return self._not_followed(spelled)
        return value

    def _trimmed(self, name: str, operation: str) -> str | None:
        text = literal(self.value(f"${name}"))
        result = None if text is None or is_secret_name(name) else trimmed(text, operation)
        return None if result is None else for_double_quotes(result)

    def _number(self, sum_: str) -> str | None:
        named = re.sub(r"(?<![\w${])([A-Za-z_]\w*)", r"${\1}", sum_)
        digits = re.sub(r" *([*+]) *", r"\1", self.value(named).strip())
        if not _PRODUCTS.fullmatch(digits):
            return None
        total = sum(math.prod(map(int, term.split("*"))) for term in digits.split("+"))
        return str(total) if total < 1 << 63 else None

    def _printed(self, script: str) -> str | None:
        first, *others = commands(script)
        if others or script[first.words[-1].end :].strip() or len(first.words) < 2:
            return None
        fields = [field for word in first.words[1:] for field in self.words(script[word.start : word.end])]
        return _filled_layout(fields[0], fields[1:]) if fields else None

    def _path_from(self, script: str) -> str | None:
        steps = [[self.value(script[w.start : w.end]) for w in command.words] for command in commands(script)]
        match [[word for word in step if word not in ("--", "-P")] for step in steps]:
            case [["pwd"]]:
                return self.value("$PWD")
            case [["whoami"]]:
                return "${USER}"
            case [["dirname", path]] if path.startswith("/") and literal(path):
                return posixpath.dirname(path.rstrip("/")) or "/"
            case [["basename", path]] if literal(path.rstrip("/").rpartition("/")[2]):
                return path.rstrip("/").rpartition("/")[2]
            case [["cd", path], ["pwd"]] if path.startswith("/") and literal(path):
                return posixpath.normpath(path)
            case [["realpath", path]] | [["readlink", "-f", path]] if self._path.startswith(path) and path[:1] == "/":
                return path
        return None


def _filled_layout(layout: str, values: Sequence[str]) -> str | None:
    """What printf gives where it only fills in %s and %d, as for the JSON of a speculative config."""
    parts = re.split("(%[sd])", layout)
    kinds, between = parts[1::2], [literal(part) for part in parts[0::2]]
    if len(kinds) != len(values) or any(text is None or re.search(r"[%\\]|^-", text) for text in between):
        return None
    if not all(kind == "%s" or re.fullmatch(r"0|[1-9]\d*", value) for kind, value in zip(kinds, values, strict=True)):
        return None
    parts[1::2] = values
    return "".join(parts)


def changes_a_number(spelled: str) -> bool:
    """Whether arithmetic assigns to a variable."""
    return "((" in spelled[:3] and bool(re.search(r"\+\+|--|(?<![=!<>])=(?!=)|<<=|>>=", spelled))


def is_pattern_of_files(word: str) -> bool:
    """Whether an unquoted word is likely to match files. A regular expression among the flags matches none."""
    return word == "*" or bool(re.fullmatch(r"[\w${}~./-]*(/[\w.-]*[*?]|\*\.)[\w.*?/-]*", word))


def _escaped(char: str, quoted: bool) -> Fields:
    if char in ("\n", ""):
        return []
    return [for_double_quotes("\\" + char if quoted and char not in '"\\$`}' else char)]


def _extend(fields: Fields, new: Fields) -> None:
    """The first new field runs on from the last one so far."""
    if new:
        last, first = fields.pop(), new[0]
        fields += [None if last is None and first is None else (last or "") + (first or ""), *new[1:]]
