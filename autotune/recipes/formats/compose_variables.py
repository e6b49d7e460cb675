"""Compose's `${NAME}`: filled from `--set`, the user's environment and `.env`, in that order."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from autotune.recipes.read.companions import Companions
from autotune.recipes.text.spans import Filled, Piece
from autotune.secrets import is_secret_name
from autotune.space import Value, spell

DOT_ENV = ".env"
# A default may hold braces and other variables, three levels deep.
_NESTED = r"(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*"
_USE = re.compile(rf"\$(?:\$|([A-Za-z_]\w*)|\{{([A-Za-z_]\w*)(?:(:?)([-+?])({_NESTED}))?\}})")


class Variables:
    """`used` gathers the variables that were met, `unset` those with no value, and `required` those that need one."""

    def __init__(self, supplied: Mapping[str, Value], companions: Companions) -> None:
        self._supplied = {name: spell(value) for name, value in supplied.items() if value is not None}
        self._companions = companions
        self._dot_env: dict[str, str] = {}
        self.used: dict[str, Value] = {}
        self.unset: list[str] = []
        self.required: list[str] = []
        dot_env = companions.file(DOT_ENV)
        self.has_dot_env = dot_env is not None
        self.read_file(dot_env or "", self._dot_env)
        self.forget()

    def forget(self) -> None:
        self.used, self.unset, self.required = {}, [], []

    def read_file(self, text: str, into: dict[str, str]) -> None:
        """The NAME=value lines of `.env` or an `env_file`. Single quotes keep a `$` as it is."""
        for line in parse_stream(io.StringIO(text)):
            if line.key and line.value is not None:
                is_literal = re.match(r"[^=]*=\s*'", line.original.string)
                into[line.key] = line.value if is_literal else self.fill(line.value, into).text

    def own(self, name: str, local: Mapping[str, str] | None = None) -> str | None:
        if name == "HOME":
            return str(Path.home())
        ambient = self._companions.variable(name)
        if is_secret_name(name):
            return self._dot_env.get(name) or ambient
        return ambient if ambient is not None else (local or {}).get(name, self._dot_env.get(name))

    def fill(self, text: str, local: Mapping[str, str] | None = None) -> Filled:
        pieces, done = [], 0
        for use in _USE.finditer(text):
            plain, value = text[done : use.start()], self._value(use, local)
            is_supplied = any(name in self._supplied for name in re.findall(r"\$\{?(\w+)", use[0]))
            pieces += [Piece(plain, plain), Piece(escape(value) if is_supplied else use[0], value)]
            done = use.end()
        return Filled((*pieces, Piece(text[done:], text[done:])))

    def _value(self, use: re.Match[str], local: Mapping[str, str] | None) -> str:
        name, colon, operator, operand = use[1] or use[2], use[3], use[4], use[5]
        if not name:
            return "$"
        own = self.own(name, local)
        value = self._supplied.get(name, own)
        is_set = bool(value) if colon else value is not None
        if operator == "+":
            return self.fill(operand, local).text if is_set else ""
        if is_secret_name(name):  # it may be set by the time that a trial runs
            return value or (self.fill(operand, local).text if operator == "-" else "") or f"${{{name}}}"
        if not is_set and operator == "-":
            own = value = self.fill(operand, local).text
        elif not is_set and operator == "?":
            self.required.append(name)
        elif value is None:
            self.unset.append(name)
        if name != "HOME":
            self.used.setdefault(name, own)
        return value or ""

    def filled(self, data: Any) -> Any:
        """`data` with the variables of every text in it filled in."""
        if isinstance(data, dict):
            return {key: self.filled(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self.filled(item) for item in data]
        return self.fill(data).text if isinstance(data, str) else data


def escape(text: str) -> str:
    """Text that Compose must leave as it is. A reference to a secret stays one."""
    return re.sub(r"\$(?:\{(\w+)\})?", lambda use: use[0] if is_secret_name(use[1] or "") else "$" + use[0], text)


def keep_only_those_of(text: str, companions: Companions) -> None:
    """Forget the variables that `text` cannot depend on. Other services' passwords are not for a study to store."""
    wanted = {"COMPOSE_PROJECT_NAME", *re.findall(r"\w+", text)}
    kept: list[str] = []
    for line in reversed([*parse_stream(io.StringIO(companions.kept.get(DOT_ENV, "")))]):
        if line.key in wanted:
            wanted.update(re.findall(r"\$\{?(\w+)", line.value or ""))
            kept.insert(0, line.original.string.strip() + "\n")
    if DOT_ENV in companions.kept:
        companions.kept[DOT_ENV] = "".join(kept)
    companions.forget_variables(but=wanted)
