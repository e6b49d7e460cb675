"""The YAML file of `vllm serve --config` or SGLang's `--config`, whose keys are the server's flags."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from autotune.files import load_yaml
from autotune.launch import Launch
from autotune.recipes.formats.base import RELATIVE_PATH, Form
from autotune.recipes.programs import Flags, engine_of_flags, flags_of, programs
from autotune.recipes.read.companions import Companions
from autotune.recipes.read.server import flag_name, is_flag, model_of
from autotune.recipes.read.template import as_text
from autotune.recipes.text.shell import quote, secrets_in
from autotune.recipes.text.yaml_edit import ABSENT, put
from autotune.recipes.write.command import typed
from autotune.recipes.write.word_edits import groups
from autotune.records import Source
from autotune.space import Value


def launch_on_the_host(engine: str, argv: Sequence[str], folder: str | None, notes: Sequence[str] = ()) -> Launch:
    """Relative paths start at `folder`."""
    is_relative = folder and any(map(RELATIVE_PATH.fullmatch, argv))
    return Launch(
        engine,
        "sparkrun",
        None,
        tuple(argv),
        model=model_of(argv),
        shell_before=f"cd {quote(str(folder))} && exec " if is_relative else "",
        shell_words={word: quote(word) for word in argv if secrets_in(word)},
        notes=tuple(notes),
    )


def words_of(flags: Flags, key: object, value: object) -> list[str]:
    """Return the words that one entry of the file stands for."""
    flag = f"--{key}"
    name, _, is_negative = flags.resolve(flag)
    if value is None or value == []:
        return []
    if value is False:
        # vLLM 0.35 writes the negative, and 0.23 nothing. Where off is the default, the two agree.
        is_on_by_default = flags.switches.get(name, False) is not False
        return [f"--no-{key}"] if is_on_by_default and not is_negative and flags.has_negative(name) else []
    if isinstance(value, list):
        return [flag, *map(as_text, value)]
    return [flag] if value is True else [flag, as_text(value)]


class Config(Form):
    """A file with no image, so its server runs on the host."""

    is_yaml = True
    holds_env = False
    secret_advice = "The server does not fill in {names}: put the value back, or give it on the command line."

    def __init__(self, source: Source, supplied: Mapping[str, Value], companions: Companions) -> None:
        super().__init__(source, supplied, companions)
        data = load_yaml(source.text, source.origin)
        self._data: dict[Any, Any] = data if isinstance(data, dict) else {}
        self._engine = engine_of_flags([f"--{key}" for key in self._data]) or "vllm"
        self._flags = flags_of(self._engine)
        self._program = programs()[self._engine].entrypoint
        self._model = self.supplied.get("model") or self._data.get("model")

    def placeholders(self) -> dict[str, Value]:
        return {} if self._data.keys() & {"model", "model-path", "model_path"} else {"model": None}

    def _check_shape(self) -> None:
        """Programs that wrap a server have files much like these, with sections of their own."""
        for key, value in self._data.items():
            is_section = isinstance(value, dict | list) and key in ("model", "model-path", "model_path")
            holds_flags = isinstance(value, list) and any(str(item).startswith("--") for item in value)
            if is_section or holds_flags:
                raise self.refusal(
                    f"`{key}` is not a value that the server's --config takes, so another program reads this file. "
                    "Give the command that it runs."
                )

    def launch(self) -> Launch:
        if self.placeholders() and not self._model:
            raise self.refusal("it names no model. Add a `model` key, or supply one with --set model=NAME.")
        self._check_shape()
        argv = list(self._program)
        if self._model:
            argv += [str(self._model)] if argv[-1] == "serve" else ["--model", str(self._model)]
        notes = []
        for key, value in self._data.items():
            words = words_of(self._flags, key, value) if key != "model" else []
            argv += words
            if value is False and words:
                notes.append(f"`{key}: false` is taken as {words[0]}. vLLM 0.23 ignores it: write `no-{key}: true`.")
        return launch_on_the_host(self._engine, argv, self.source.folder, notes)

    def edited(self, launch: Launch) -> Source:
        argv, text = launch.argv[len(self._program) :], self.source.text
        wanted: dict[str, list[str]] = {}
        for group in groups(argv):
            first, *values = (argv[at] for at in group)
            if not is_flag(first):
                first, values = "--model", [first, *values]
            flag, equals, value = first.partition("=")
            wanted[flag] = [value] if equals else values
        keys = {flag_name(f"--{key}"): key for key in self._data}
        for flag, values in wanted.items():
            key = keys.get(flag_name(flag), flag.lstrip("-") if flag[1] == "-" else self._flags.resolve(flag)[0][2:])
            positive = keys.get(flag_name(flag).replace("--no-", "--", 1))
            own = positive if self._data.get(positive) is False else key
            if words_of(self._flags, own, self._data.get(own)) != [flag, *values]:
                text = put(text, (key,), _as_yaml(values, self._data.get(key)))
        for key, value in self._data.items():
            words = words_of(self._flags, key, value)
            is_replaced = flag_name(f"--{key}") in map(flag_name, wanted)
            if words and words[0] not in wanted and not is_replaced:
                text = put(text, (key,), ABSENT)
        return self.with_text(text)


def _as_yaml(values: Sequence[str], old: object) -> object:
    """A flag's values, as a mapping if the old one was."""
    if len(values) != 1 or isinstance(old, list):
        return [typed(value) for value in values] or True
    with suppress(ValueError):
        if isinstance(old, dict) and values[0].startswith("{") and as_text(json.loads(values[0])) == values[0]:
            return json.loads(values[0])
    return typed(values[0])
