"""A llama.cpp preset: an INI file with a section of llama-server's flags for each model, and `[*]` for all."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes.formats.base import Form
from autotune.recipes.formats.config import launch_on_the_host
from autotune.recipes.programs import flags_of, programs
from autotune.recipes.read.companions import Companions
from autotune.recipes.text.spans import Edit, apply
from autotune.recipes.write.word_edits import groups
from autotune.records import Source
from autotune.space import Value

_ENGINE = "llama_cpp"
_EVERY_MODEL = "*"
# As in llama.cpp, a `#` or `;` starts a comment wherever it stands, and quotes are part of a value.
_LINE = re.compile(
    r"[ \t]*(?:\[\s*(?P<section>[^\]]+?)\s*\]|(?P<key>[\w.-]+)[ \t]*=[ \t]*(?P<value>[^#;]*?))?\s*([#;].*)?"
)
_QUOTED = re.compile(r"""(["'])([\d.]+|.*\.gguf)\1""")
_ROUTERS_OWN = ("version", "load-on-startup", "stop-timeout", "dedup-cache-models", "models-autoload")
_ON_OR_OFF = ("on", "enabled", "true", "off", "disabled", "false")
_OFF = ("off", "disabled", "false", "0")
_LONG_IN_FEW_LETTERS = ("api", "dry", "fit", "rpc", "ui")  # any other key of up to three letters is a short flag


@dataclass(frozen=True)
class _Entry:
    key: str
    value: str
    line: tuple[int, int]
    value_at: int


class Preset(Form):
    """A file with no image, so its server runs on the host, without the router in front of it."""

    holds_env = False
    secret_advice = "llama-server does not fill in {names}: put the value back, or give it on the command line."

    def __init__(self, source: Source, supplied: Mapping[str, Value], companions: Companions) -> None:
        super().__init__(source, supplied, companions)
        self._flags = flags_of(_ENGINE)
        self._sections: dict[str, dict[str, _Entry]] = {"": {}}  # each by its flags' full names
        self._ends: dict[str, int] = {}  # where a new line of each section goes
        self._parse()
        models = [name for name in self._sections if name not in ("", _EVERY_MODEL)]
        self._name = self.choose(models, models, "model's section")

    def _parse(self) -> None:
        section = ""
        for number, line in enumerate(re.finditer(r"(?m)^.*", self.source.text), start=1):
            found = _LINE.fullmatch(line[0])
            if found is None:
                raise InputError(
                    f"{self.source.origin}, line {number} is neither `key = value` nor a [section]. Mend it."
                )
            if _QUOTED.fullmatch(found["value"] or ""):
                raise InputError(f"{self.source.origin}, line {number}: llama.cpp keeps these quotes. Remove them.")
            if found["section"]:
                section = found["section"]
                self._sections[section] = {}
            elif found["key"] and found["key"] not in _ROUTERS_OWN:
                entry = _Entry(found["key"], found["value"], line.span(), line.start() + found.start("value"))
                self._sections[section][self._flags.resolve(self._flag(entry.key))[0]] = entry
            if found["section"] or found["key"]:
                self._ends[section] = line.end()

    def _flag(self, key: str) -> str:
        if key.startswith("LLAMA_"):
            by_variable = {variable: flag for flag, variable in self._flags.variables.items()}
            return by_variable.get(key) or "--" + re.sub("^LLAMA_(ARG_)?", "", key).lower().replace("_", "-")
        is_short = self._flags.resolve(f"-{key}")[0] != f"-{key}" or (len(key) <= 3 and key not in _LONG_IN_FEW_LETTERS)
        return f"-{key}" if is_short else f"--{key}"

    def _words(self, entry: _Entry) -> list[str]:
        flag, value = self._flag(entry.key), entry.value
        name, _, is_negative = self._flags.resolve(flag)
        takes_a_value = name in self._flags.single or name in self._flags.on_off
        is_switch = is_negative or name in self._flags.switches or (not takes_a_value and value in _ON_OR_OFF)
        if not is_switch:
            return [flag, value]
        if value not in _OFF:
            return [flag]
        if is_negative or entry.key.startswith("no-"):
            return [name] if name in self._flags.switches and not self._flags.switches[name] else []
        if name not in self._flags.switches:
            fix = f"Write `no-{entry.key} = true` if it is, and else remove the line."
            raise self.refusal(f"autotune does not know whether `{entry.key}` is on by default. {fix}")
        return [] if self._flags.switches[name] is False else [f"--no-{name[2:]}"]

    def _entries(self) -> dict[str, _Entry]:
        return self._sections.get(_EVERY_MODEL, {}) | self._sections[self._name]

    def _implied(self) -> list[str]:
        """A section that names no model is named after one in llama.cpp's cache."""
        if self._entries().keys() & {"--model", "--hf-repo", "--model-url"}:
            return []
        if "/" not in self._name:
            raise self.refusal(f"[{self._name}] names no model. Add `model = PATH` to it.")
        return ["-hf", self._name]

    def launch(self) -> Launch:
        words = [word for entry in self._entries().values() for word in self._words(entry)]
        argv = [*programs()[_ENGINE].entrypoint, *self._implied(), *words]
        return launch_on_the_host(_ENGINE, argv, self.source.folder)

    def edited(self, launch: Launch) -> Source:
        grouped = [[launch.argv[at] for at in group] for group in groups(launch.argv)[1:]]
        wanted = {self._flags.resolve(words[0])[0]: words for words in grouped if words != self._implied()}
        entries, own, end = self._entries(), self._sections[self._name], self._ends[self._name]
        edits = []
        for name, words in wanted.items():
            if name in entries and self._words(entries[name]) == words:
                continue
            key, value = words[0].lstrip("-"), " ".join(words[1:]) or "true"
            if name not in own:
                edits.append(Edit(end, end, f"\n{key} = {value}"))
            elif self._flag(own[name].key) == words[0]:
                edits.append(Edit(own[name].value_at, own[name].value_at + len(own[name].value), value))
            else:
                edits.append(Edit(*own[name].line, f"{key} = {value}"))
        gone = [name for name, entry in entries.items() if name not in wanted and self._words(entry)]
        return self.with_text(apply(self.source.text, [*edits, *self._removals(gone)]))

    def _removals(self, names: Sequence[str]) -> list[Edit]:
        """A section cannot undo a key of `[*]`, so such a key moves to the other models' sections."""
        shared, own = self._sections.get(_EVERY_MODEL, {}), self._sections[self._name]
        entries = [section[name] for name in names for section in (shared, own) if name in section]
        edits = [Edit(entry.line[0] - 1, entry.line[1], "") for entry in entries]
        for other in self._sections.keys() - {"", _EVERY_MODEL, self._name}:
            moved = [shared[name] for name in names if name in shared and name not in self._sections[other]]
            edits += [Edit(self._ends[other], self._ends[other], f"\n{each.key} = {each.value}") for each in moved]
        return edits
