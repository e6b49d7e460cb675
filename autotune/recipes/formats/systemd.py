"""A systemd unit, whose ExecStart is the server's command or a `docker run`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.files import read_text
from autotune.launch import Launch
from autotune.recipes.formats.commands import CommandForm, PlainCommand, reworded, spell_word, split_words
from autotune.recipes.formats.script import may_be_unknown
from autotune.recipes.read.companions import Companions
from autotune.recipes.text.shell import Word
from autotune.recipes.text.spans import Edit, Filled, Piece, apply
from autotune.records import Source
from autotune.secrets import is_secret_name
from autotune.space import Value, spell

# A comment may stand between continued lines.
_SETTING = re.compile(r"(?m)^[ \t]*(?:\[(\w+)\]|(\w+)[ \t]*=[ \t]*((?:.*\\\n(?:[ \t]*[#;].*\n)*)*.*))")
_SPECIAL = re.compile(r"(?m)^[ \t]*[#;].*\n|%.|\$\$|\$\{\w+\}|(?<!\S)\$\w+(?!\S)|\\[^\n]")
_READ = {"ExecStart", "Environment", "EnvironmentFile", "WorkingDirectory"}
_ESCAPES = {"n": "\n", "t": "\t", "s": " ", '"': '"', "'": "'", "\\": "\\"}
# What systemd fills in is never split or unquoted, so such characters are held back until the words are found.
_HELD_BACK = {ord(char): 0xF0000 + ord(char) for char in " \t\n'\"\\"}
_UNKNOWN = "\U000f1000"  # takes the place of the % of a specifier that only systemd can fill in
_RELEASED = {held: char for char, held in _HELD_BACK.items()}


@dataclass(frozen=True)
class _Setting:
    name: str
    value: str
    start: int  # of its line
    end: int


class Unit(CommandForm):
    """Reads [Service]: ExecStart, Environment, EnvironmentFile and WorkingDirectory."""

    secret_advice = "Set {names} in an EnvironmentFile, and take any `Environment=` line for it out."

    def __init__(self, source: Source, supplied: Mapping[str, Value], companions: Companions) -> None:
        super().__init__(source, supplied, companions)
        if companions.is_looking:
            self._refuse_drop_ins()
        self._settings = list(_service_settings(source.text))
        self._used: dict[str, Value] = {}
        self._missing: list[str] = []
        self._own = self._environment()
        given = {name: spell(value) for name, value in supplied.items() if value is not None and name in self._own}
        self._env = self._own | given
        starts = self._all("ExecStart")
        if len(starts) != 1:
            raise self.refusal(f"[Service] has {len(starts)} ExecStart lines. Keep the one that starts the server.")
        self._start = starts[0]
        if stray := re.compile(r"(?:\s|[#;].*+)*+(--?[A-Za-z][\w-]*)").match(source.text, self._start.end):
            raise self.refusal(f"{stray[1]} is cut off from ExecStart. End the line before it with a backslash.")
        self._filled = self._fill(self._start.value, variables=True)

    def _refuse_drop_ins(self) -> None:
        """Refuse a unit whose command systemd takes in part from other files, as after `systemctl edit`."""
        unit = Path(self.source.origin)
        folders = [unit.parent, *([Path("/etc/systemd/system")] if "lib/systemd/system" in str(unit) else [])]
        for file in (file for folder in folders for file in sorted((folder / f"{unit.name}.d").glob("*.conf"))):
            if changed := {setting.name for setting in _service_settings(read_text(file))} & _READ:
                raise self.refusal(
                    f"the drop-in {file} sets {', '.join(sorted(changed))}. Save what `systemctl cat {unit.name}` "
                    "prints as one file, and give that."
                )

    def _all(self, name: str) -> list[_Setting]:
        """An empty value undoes those before it."""
        found: list[_Setting] = []
        for setting in self._settings:
            if setting.name == name:
                found = [*found, setting] if setting.value else []
        return found

    def _split(self, filled: Filled) -> list[Word]:
        try:
            return [replace(word, text=word.text.translate(_RELEASED)) for word in split_words(filled.text)]
        except ValueError as error:
            raise self.refusal(f"in [Service], {error}. Close it.") from None

    def _plain(self, value: str) -> str:
        return self._fill(value).text.translate(_RELEASED)

    def _environment(self) -> dict[str, str]:
        env: dict[str, str] = {}
        for setting in self._all("Environment"):
            pairs = (word.text.partition("=") for word in self._split(self._fill(setting.value)))
            env |= {name: value for name, equals, value in pairs if equals}
        for setting in self._all("EnvironmentFile"):
            path = self._plain(setting.value.removeprefix("-"))
            self._check_known(path)
            text = self.companions.file(path)
            if text is None and not setting.value.startswith("-"):
                raise self.refusal(f"its EnvironmentFile {path} is missing. Put it there.")
            env |= _variables_of(text or "")
        return env

    def _fill(self, value: str, *, variables: bool = False) -> Filled:
        pieces, done = [], 0
        for match in _SPECIAL.finditer(value):
            plain = value[done : match.start()]
            pieces += [Piece(plain, plain), Piece(match[0], self._meaning(match[0], variables))]
            done = match.end()
        return Filled((*pieces, Piece(value[done:], value[done:])))

    def _meaning(self, spelled: str, variables: bool) -> str:
        if spelled.startswith("%"):
            return self._specifier(spelled).translate(_HELD_BACK)
        if spelled.startswith("\\"):
            return _ESCAPES.get(spelled[1], spelled).translate(_HELD_BACK)
        if not spelled.startswith("$"):
            return ""  # a comment
        name = spelled.strip("${}")
        if not variables or not name:
            return spelled if not variables else "$"
        if is_secret_name(name):
            return self._env.get(name) or f"${{{name}}}"
        own = self._own.get(name, str(Path.home()) if name == "HOME" else None)
        self._used.setdefault(name, own)
        value = spell(self.supplied[name]) if self.supplied.get(name) is not None else own
        if value is None and spelled.startswith("${"):
            self._missing.append(name)
        return (value or "").translate(_HELD_BACK) if spelled.startswith("${") else value or ""

    def _specifier(self, spelled: str) -> str:
        unit = Path(self.source.origin)
        known = {"%%": "%", "%h": str(Path.home()), "%n": unit.name, "%N": unit.stem, "%p": unit.stem.partition("@")[0]}
        if instance := unit.stem.partition("@")[2]:
            known |= {"%i": instance}
        return known.get(spelled, _UNKNOWN + spelled[1] if spelled[1].isalpha() else spelled)

    def _command(self) -> PlainCommand:
        if self._missing:
            names = ", ".join(dict.fromkeys(self._missing))
            files = " or ".join(setting.value.removeprefix("-") for setting in self._all("EnvironmentFile"))
            raise self.refusal(f"ExecStart uses {names}. Set it in {files or 'Environment='}, or with --set.")
        words = [word.text for word in self._split(self._filled)]
        if not words or words[0].lstrip("-+!").startswith(("@", ":")) or ";" in words:
            raise self.refusal("ExecStart is not one plain command. Write it as one.")
        folders = [self._plain(setting.value).removeprefix("-") for setting in self._all("WorkingDirectory")]
        folder = re.sub("^~$", lambda _: str(Path.home()), folders[-1]) if folders else None
        return PlainCommand((words[0].lstrip("-+!"), *words[1:]), self._env, folder)

    def placeholders(self) -> dict[str, Value]:
        return self._used

    def launch(self) -> Launch:
        launch = self.script(self._command()).launch()
        flags = [value or "" for name, value in launch.docker_flags if not may_be_unknown(name)]
        self._check_known(launch.script(), launch.image or "", *launch.env.values(), *flags)
        kept = tuple((name, value) for name, value in launch.docker_flags if _UNKNOWN not in (value or ""))
        return replace(launch, docker_flags=kept)

    def _check_known(self, *texts: str) -> None:
        if found := re.search(f"{_UNKNOWN}(.)", " ".join(texts)):
            raise self.refusal(f"only systemd knows what %{found[1]} stands for. Write its value there.")

    def edited(self, launch: Launch) -> Source:
        old = self._command()
        new = self.edited_command(old, launch)
        words = self._split(self._filled)
        wanted = (words[0].text.removesuffix(old.words[0]) + new.words[0], *new.words[1:])
        # A variable that the user supplied is written out.
        pieces = [
            Piece(_escape(piece.text), piece.text) if piece.source.strip("${}") in self.supplied else piece
            for piece in self._filled.pieces
        ]
        value = reworded(Filled(tuple(pieces)), words, wanted, _escape, held=_hold)
        edits = [Edit(self._start.end - len(self._start.value), self._start.end, value)]
        return self.with_text(apply(self.source.text, [*edits, *self._env_edits(new.env)]))

    def _env_edits(self, env: Mapping[str, str]) -> Iterator[Edit]:
        changed = [name for name in {**self._own, **env} if self._own.get(name) != env.get(name)]
        for setting in self._all("Environment"):
            words = self._split(self._fill(setting.value))
            kept = [word for word in words if word.text.partition("=")[0] not in changed]
            if len(kept) < len(words):
                rest = " ".join(_assignment(word.text) for word in kept)
                yield Edit(setting.start, setting.end + 1, f"Environment={rest}\n" if kept else "")
        lines = [f"Environment={_assignment(f'{name}={env[name]}')}\n" for name in changed if name in env]
        yield Edit(self._start.start, self._start.start, "".join(lines))


def _service_settings(text: str) -> Iterator[_Setting]:
    section = ""
    for match in _SETTING.finditer(text):
        section = match[1] or section
        if match[2] and section == "Service":
            value = match[3].rstrip()
            yield _Setting(match[2], value, match.start(), match.start(3) + len(value))


def _variables_of(text: str) -> dict[str, str]:
    """An EnvironmentFile: NAME=value lines, with no expansion and no comment after a value."""
    found = re.findall(r"""(?m)^[ \t]*(\w+)[ \t]*=[ \t]*("(?:\\.|[^"\\])*"|'[^']*'|.*)""", text.replace("\\\n", ""))
    return {name: split_words(value)[0].text if value[:1] in ("'", '"') else value.strip() for name, value in found}


def _escape(text: str) -> str:
    """Text for ExecStart. A reference to a secret stays one."""
    doubled = text.replace("%", "%%").replace(_UNKNOWN, "%").replace("$", "$$")
    doubled = re.sub(r"\$(\$\{(\w+)\})", lambda found: found[1] if is_secret_name(found[2]) else found[0], doubled)
    escapes = {ord(char.translate(_HELD_BACK)): f"\\{letter}" for letter, char in _ESCAPES.items()}
    return doubled.translate(escapes)


def _hold(word: str) -> str:
    """systemd reads a backslash as an escape even between single quotes, and a line feed ends the setting."""
    return re.sub(r"[\\\n]", lambda found: found[0].translate(_HELD_BACK), word)


def _assignment(text: str) -> str:
    return _escape(spell_word(_hold(text), '"' if " " in text else "")).replace("$$", "$")
