"""A llama-swap config: one model's `cmd`, with its macros."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import yaml

from autotune.launch import Launch
from autotune.recipes.formats.commands import CommandForm, PlainCommand, reworded, split_words
from autotune.recipes.read.companions import Companions
from autotune.recipes.text.shell import Word
from autotune.recipes.text.spans import Filled, Piece
from autotune.recipes.text.yaml_edit import ABSENT, load_as_text, put
from autotune.records import Source
from autotune.secrets import REFERENCE, is_secret_name
from autotune.space import Value, spell

_MACRO_OR_COMMENT = re.compile(r"(?m)^[ \t]*#.*|\$\{((?:env\.)?[\w-]+)\}")
_FIRST_PORT = "5800"  # llama-swap's own default for `startPort`
_LONGEST = 100_000  # characters of a command; more means macros that double each other


class LlamaSwap(CommandForm):
    """Its macros are its placeholders."""

    is_yaml = True
    secret_advice = "Export {names} for llama-swap, which reads a variable as ${{env.NAME}}."

    def __init__(self, source: Source, supplied: Mapping[str, Value], companions: Companions) -> None:
        super().__init__(source, supplied, companions)
        self._data = load_as_text(source.text, source.origin)
        models = self._data["models"].items()
        self._models = {str(name): model for name, model in models if isinstance(model, dict) and model.get("cmd")}
        self._used: dict[str, Value] = {}
        self._missing: list[str] = []
        self._name = self.choose(self._models, self._models, "model")
        self._filled = self._fill(self._name, "cmd")
        self._env = self._variables(self._name)

    def _macros(self, name: str) -> dict[str, Any]:
        sections = [section.get("macros") or {} for section in (self._data, self._models[name])]
        if not all(isinstance(section, dict) for section in sections):
            raise self.refusal("`macros` must be a mapping of NAME: value lines. Rewrite it that way.")
        # llama-swap hands out ports in the order of the models' names.
        signs = ["PORT", *(macro for macro, value in sections[0].items() if "${PORT}" in str(value))]
        commands = [str(model["cmd"]) for other, model in self._models.items() if other < name]
        earlier = [command for command in commands if any(f"${{{sign}}}" in command for sign in signs)]
        first = str(self._data.get("startPort") or _FIRST_PORT)
        port = int(first if first.isdecimal() else _FIRST_PORT) + len(earlier)
        return {**sections[0], **sections[1], "PORT": port, "MODEL_ID": name}

    def _fill(self, name: str, key: str) -> Filled:
        return self._filled_in(str(self._models[name][key]), self._macros(name))

    def _filled_in(self, text: str, macros: Mapping[str, Any], opened: Collection[str] = ()) -> Filled:
        """The macros that are `opened` are written out, but not those inside them."""
        pieces, done = [], 0
        for match in _MACRO_OR_COMMENT.finditer(text):
            plain, name = text[done : match.start()], match[1]
            pieces.append(Piece(plain, plain))
            if name in opened and name in macros:
                pieces += self._filled_in(str(macros[name] or ""), _without(macros, name), opened).pieces
            else:
                value = self._macro(name, macros) if name else ""
                pieces.append(Piece(value if name in self.supplied else match[0], value))
            done = match.end()
            if sum(len(piece.text) for piece in pieces) > _LONGEST:
                raise self.refusal("its macros expand to megabytes. Check macros that refer to each other.")
        return Filled((*pieces, Piece(text[done:], text[done:])))

    def _macro(self, name: str, macros: Mapping[str, Any]) -> str:
        variable = name.removeprefix("env.")
        if name in macros:
            own: str | None = self._filled_in(str(macros[name] or ""), _without(macros, name)).text
        elif is_secret_name(variable):
            return f"${{{variable}}}"
        else:
            own = self.companions.variable(variable) if variable != name else None
        if name not in ("PORT", "MODEL_ID"):
            self._used.setdefault(name, own)
        if self.supplied.get(name) is not None:
            return spell(self.supplied[name])
        self._missing += [name] if own is None else []
        return own or ""

    def _variables(self, name: str) -> dict[str, str]:
        entries = self._models[name].get("env") or []
        if not isinstance(entries, list):
            raise self.refusal(f"`env` of {name} must be a list of NAME=value. Rewrite it that way.")
        pairs = (self._filled_in(str(entry), self._macros(name)).text.partition("=") for entry in entries)
        return {variable: value for variable, equals, value in pairs if equals}

    def _words(self) -> list[Word]:
        try:
            return split_words(self._filled.text)
        except ValueError as error:
            raise self.refusal(f"in the `cmd` of {self._name}, {error}. Close it.") from None

    def _command(self) -> PlainCommand:
        if self._missing:
            name = self._missing[0]
            raise self.refusal(f"${{{name}}} has no value. Define it, or supply one with --set {name}=VALUE.")
        return PlainCommand(tuple(word.text for word in self._words()), self._env)

    def placeholders(self) -> dict[str, Value]:
        return self._used

    def others(self) -> object:
        plain = LlamaSwap(self.source, {}, self.companions)
        return {
            name: (plain._fill(name, "cmd").text, plain._variables(name)) for name in self._models.keys() - {self._name}
        }

    def launch(self) -> Launch:
        return self.script(self._command()).launch()

    def _reworded(self, words: Sequence[str]) -> str:
        """A macro that an edit cuts into is written out. Those inside it stay, above all ${PORT}."""
        macros = self._macros(self._name)
        opened: set[str] = set()
        while True:
            filled = self._filled_in(str(self._models[self._name]["cmd"]), macros, opened)
            text = reworded(filled, self._words(), words, str)
            written = "".join(piece.source for piece in filled.pieces)
            lost = {name for name in macros if text.count(f"${{{name}}}") < written.count(f"${{{name}}}")}
            if lost <= opened:
                return text
            opened |= lost

    def edited(self, launch: Launch) -> Source:
        new = self.edited_command(self._command(), launch)
        models = yaml.safe_load(self.source.text)["models"]
        key = next(key for key in models if str(key) == self._name)
        text = put(self.source.text, ("models", key, "cmd"), self._reworded(new.words))
        if new.env != self._env:
            written = {str(entry).partition("=")[0]: entry for entry in models[key].get("env") or ()}
            entries = [
                written.get(name, f"{name}={value}") if self._env.get(name) == value else f"{name}={value}"
                for name, value in new.env.items()
            ]
            text = put(text, ("models", key, "env"), entries or ABSENT)
        macros = self._macros(self._name)

        def from_environment(match: re.Match[str]) -> str:
            is_secret = is_secret_name(match[1]) and match[1] not in macros
            return f"${{env.{match[1]}}}" if is_secret else match[0]

        return self.with_text(REFERENCE.sub(from_environment, text))


def _without(macros: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {other: value for other, value in macros.items() if other != name}
