"""Render an eugr or sparkrun recipe."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from autotune.errors import InputError
from autotune.launch import Copy, Launch, Style
from autotune.recipes import nodes
from autotune.recipes.programs import engine_of_runtime
from autotune.recipes.read import overrides
from autotune.recipes.read.docker_flags import from_executor_config
from autotune.recipes.read.document import Document, listed, merged
from autotune.recipes.read.generated import RUNTIMES, Runtime, default_names, generate, is_true
from autotune.recipes.read.mods import find_mod
from autotune.recipes.read.server import ServerCommand, find_server, model_of
from autotune.recipes.read.template import as_text, fill, names_in
from autotune.recipes.text.shell import ShellError, with_live_secrets
from autotune.recipes.text.spans import Filled
from autotune.records import Source
from autotune.secrets import REFERENCE, is_secret_name
from autotune.space import Value

HOOKS = ("pre_exec", "post_exec", "post_commands")
_MEANT = {"command": ("cmd",), "container": ("image",), "env": ("environment",), "defaults": (), "mods": ()}
_OF_THE_CONTAINER = re.compile(r"\$\{?(HOME|PWD|\w*PATH|LD_PRELOAD)\b")
ENV_FIELD = re.compile(r"(?<![${])\{(config|launch)\.(\w+)\}")


def missing_values(origin: str, names: list[str]) -> InputError:
    unique = list(dict.fromkeys(names))
    options = " ".join(f"--set {name}=VALUE" for name in unique)
    return InputError(f"{origin} uses {', '.join(unique)} but gives no value for it. Supply one with {options}.")


class Recipe:
    """A recipe with the values that the user supplied, taken one step at a time from YAML to a server's words."""

    def __init__(self, source: Source, supplied: Mapping[str, Value], *, cluster: bool) -> None:
        self.source = source
        self.data = merged(source)
        self.style: Style = "eugr" if str(self.data.get("recipe_version")) in ("1", "1.0") else "sparkrun"
        self._given = supplied
        own = self.data.get("defaults") or {}
        asked = any(nodes.count(supplied.get(name)) > 1 for name in nodes.PARALLEL)
        self.cluster = cluster or asked or self.fewest_nodes > 1
        self.stated_gpus = math.prod(nodes.count(supplied.get(name, own.get(name))) for name in nodes.PARALLEL)
        self.one_node = {name: 1 for name in nodes.PARALLEL if not self.cluster and nodes.count(own.get(name)) > 1}

    @property
    def fewest_nodes(self) -> int:
        cluster_only = is_true(self.data.get("cluster_only")) or self.data.get("mode") == "cluster"
        return max(nodes.count(self.data.get("min_nodes")), 2 if cluster_only else 1)

    @property
    def family(self) -> str:
        return engine_of_runtime(str(self.data.get("runtime") or "vllm").lower())

    @property
    def _declared(self) -> dict[str, object]:
        model = self.data.get("model")
        implied = {"model": model, "resolved_model_path": model, "model_revision": self.data.get("model_revision")}
        own = {str(name): value for name, value in (self.data.get("defaults") or {}).items()}
        return implied | own | self.one_node

    @cached_property
    def layers(self) -> dict[int, Document]:
        """The entries of `overrides` that apply, by index."""
        runtime = str(self.data.get("runtime") or "vllm")
        if runtime == "vllm":
            uses_ray = re.search(r"executor.backend\W+ray\b", f"{self.data.get('command')} {self._declared}")
            runtime = "vllm-ray" if uses_ray else "vllm-distributed"
        values = self._declared | dict(self._given)
        entries = enumerate(self.data.get("overrides") or ())
        return {index: layer for index, layer in entries if overrides.applies(layer["when"], values, runtime)}

    @cached_property
    def stated(self) -> dict[str, object]:
        """The value of each placeholder, as far as the recipe gives it."""
        values = self._declared
        for layer in self.layers.values():
            values |= {str(name): value for name, value in (layer.get("defaults") or {}).items()}
        return values

    @cached_property
    def defaults(self) -> dict[str, object]:
        runtime = RUNTIMES.get(self.family) if self.style == "sparkrun" else None
        return {**(runtime.platform if runtime else {}), **self.stated}

    @cached_property
    def supplied(self) -> dict[str, object]:
        """The user's values that differ from the recipe's."""
        return {name: value for name, value in self._given.items() if as_text(value) != as_text(self.stated.get(name))}

    @property
    def command_key(self) -> str | None:
        """Where the command is written. A runtime that sparkrun cannot generate one for may keep it elsewhere."""
        if str(self.data.get("command") or "").strip():
            return "command"
        if self._runtime.program:
            return None
        others = (key for key in self.data if re.fullmatch(r"launch|run|cmd|command_\w+", str(key)))
        key = next((key for key in others if isinstance(self.data[key], str)), None)
        if key is None:
            raise InputError(
                f"{self.source.origin} has no `command`, and autotune cannot build one for runtime {self.family}. "
                "Add the server's command under `command: |`; `sparkrun run --dry-run` prints it."
            )
        return str(key)

    @property
    def _runtime(self) -> Runtime:
        return RUNTIMES.get(self.family, Runtime(""))

    @cached_property
    def template(self) -> str:
        key = self.command_key
        return str(self.data[key]) if key else generate(self._runtime, self.stated | self.supplied)

    @cached_property
    def filled(self) -> Filled:
        with self._located():
            return fill(self.template, self.defaults, self.supplied)

    @cached_property
    def server(self) -> ServerCommand:
        text = self.filled.text
        with self._located(text):
            return find_server(text)

    @contextmanager
    def _located(self, text: str = "") -> Iterator[None]:
        try:
            yield
        except ShellError as error:
            line = text.count("\n", 0, error.position) + 1
            raise InputError(f"{self.source.origin}, line {line} of `command`: {error}") from None

    def placeholders(self) -> dict[str, Value]:
        hooks = [step for key in HOOKS for step in listed(self.data.get(key)) if isinstance(step, str)]
        names = [piece.name for piece in self.filled.pieces if piece.name and not piece.is_missing]
        names += self._missing() + [name for hook in hooks for name in names_in(hook) if name in self.defaults]
        names += [name for text in self._raw_env.values() for kind, name in ENV_FIELD.findall(text) if kind == "config"]
        for name in names:  # grows as it goes, to reach placeholders inside defaults
            inner = names_in(as_text(self.defaults.get(name)))
            names += [other for other in inner if other in self.defaults and other not in names]
        values = {name: self.defaults.get(name) for name in names}
        return {name: value if isinstance(value, Value) else as_text(value) for name, value in values.items()}

    def _missing(self) -> list[str]:
        """Braces in the shell around the server, as in `awk '{print}'`, are left alone, as sparkrun leaves them."""
        words = " ".join(word.text for word in (*self.server.assignments, *self.server.words))
        return [str(piece.name) for piece in self.filled.pieces if piece.is_missing and piece.text in words]

    @property
    def _raw_env(self) -> dict[str, str]:
        sections = [section.get("env") or {} for section in (self.data, *self.layers.values())]
        return {str(name): str(value) for section in sections for name, value in section.items()}

    def _env(self) -> dict[str, str]:
        values = self.defaults | self.supplied

        def field(match: re.Match[str]) -> str:
            known = {"num_nodes": self.stated_gpus if self.cluster else 1, "node_rank": 0, "node_host": "localhost"}
            known |= {"runtime_cache_dir": "/cache/runtime", "model_revision": values.get("model_revision") or ""}
            value = (values if match[1] == "config" else known).get(match[2])
            if value is None and match[1] == "config":
                raise missing_values(self.source.origin, [match[2]])
            return match[0] if value is None else as_text(value)

        def reference(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            return f"${{{name}}}" if is_secret_name(name) else match[0]

        texts = {name: re.sub(r"\$(\w+)|\$\{(\w+):?-\}", reference, text) for name, text in self._raw_env.items()}
        plain = {name: ENV_FIELD.sub(field, text) for name, text in texts.items() if name not in self._shell_env}
        return plain | self.server.env

    @property
    def _shell_env(self) -> dict[str, str]:
        """Values such as `/opt/bin:$PATH`, which eugr leaves to the container's shell."""
        own = self._raw_env.items() if self.style == "eugr" else ()
        return {name: text for name, text in own if _OF_THE_CONTAINER.search(text)}

    def _steps(self, key: str) -> list[str | Copy]:
        steps: list[str | Copy] = []
        for step in listed(self.data.get(key)):
            if isinstance(step, str):
                with self._located():
                    steps.append(with_live_secrets(fill(step, self.defaults, self.supplied, escapes=False).text))
            elif key == "pre_exec" and isinstance(step, dict) and "copy" in step:
                path = Path(self.source.folder or "") / re.sub(
                    "^~(?=/|$)", lambda _: str(Path.home()), str(step["copy"])
                )
                steps.append(Copy(str(path), str(step.get("dest") or f"/workspace/mods/{path.name}")))
            else:
                raise InputError(
                    f"{self.source.origin}: a step of `{key}` is not a shell command. Quote a command that holds ': '."
                )
        return steps

    def _image(self) -> str | None:
        images = [section["container"] for section in (self.data, *self.layers.values()) if section.get("container")]
        engine = self.family if self.data.get("runtime") else self.server.engine
        default = RUNTIMES[engine].image if engine in RUNTIMES and self.style == "sparkrun" else None
        return images[-1].strip() if images else default

    def _notes(self, unknown_options: list[str]) -> Iterator[str]:
        if self.server.stray:
            yield f"The server never gets {self.server.stray.text} or what follows: the line before lacks a backslash."
        yield from self._misspelled_keys()
        if self.data.get("volumes"):
            yield "The top-level `volumes` is not mounted, by sparkrun either. Move it under `executor_config`."
        if unknown_options:
            yield f"`executor_config` keys that are not applied: {', '.join(unknown_options)}."
        if self.command_key is None:
            dropped = sorted({*(self.data.get("defaults") or ())} - default_names(self._runtime), key=str)
            if dropped and not self._runtime.passes_other_keys:
                yield f"With no `command`, these defaults reach no flag: {', '.join(map(str, dropped))}."
        elif self.command_key != "command":
            yield f"The recipe has no `command`, so `{self.command_key}` is taken for it."
        for name in REFERENCE.findall(self.template):
            if self.defaults.get(name) is not None and not is_secret_name(name):
                yield f"${{{name}}} keeps its $ when the placeholder is filled, under both launchers. Write {{{name}}}."

    def _misspelled_keys(self) -> Iterator[str]:
        """A recipe may have any key, so a typo would quietly give a generated command or another image."""
        for wanted, other_names in _MEANT.items():
            for key in map(str, self.data if wanted not in self.data else ()):
                is_close = key in other_names or get_close_matches(key.lower(), [wanted], cutoff=0.85)
                if is_close and key != self.command_key:
                    yield f"`{key}` is not a key of a recipe, so it is ignored. Did you mean `{wanted}`?"

    def launch(self) -> Launch:
        if missing := self._missing():
            raise missing_values(self.source.origin, missing)
        server = self.server
        flags, unknown_options = from_executor_config(self.data.get("executor_config") or {})
        model = self.supplied.get("model") or self.data.get("model") or model_of(server.argv)
        revision = self.supplied.get(
            "model_revision", None if "model" in self.supplied else self.stated["model_revision"]
        )
        launch = Launch(
            engine=server.engine or (self.family if self.data.get("runtime") else Path(server.argv[0]).name),
            style=self.style,
            image=self._image(),
            argv=server.argv,
            env=self._env(),
            model=str(model) if model else None,
            revision=str(revision) if revision else None,
            shell_before="".join(f'export {name}="{text}"; ' for name, text in self._shell_env.items()) + server.before,
            shell_after=server.after,
            shell_words=server.shell_words,
            shell_variables=server.variables,
            docker_flags=flags,
            mods=tuple(find_mod(str(mod), self.source.folder, self.style) for mod in listed(self.data.get("mods"))),
            pre_exec=tuple(self._steps("pre_exec")),
            post_exec=tuple(map(str, self._steps("post_exec"))),
            post_commands=tuple(map(str, self._steps("post_commands"))),
            nodes=self.fewest_nodes,
            notes=tuple(self._notes(unknown_options)),
        )
        return nodes.settle(launch, cluster=self.cluster, stated_gpus=self.stated_gpus)
