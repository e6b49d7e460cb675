"""Write a launch as a recipe: the user's own with a few lines changed, or a new one for a docker command."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from autotune.launch import Launch
from autotune.recipes import nodes
from autotune.recipes.read.docker_flags import to_executor_config
from autotune.recipes.read.document import listed, parse
from autotune.recipes.read.recipe import ENV_FIELD, HOOKS, Recipe
from autotune.recipes.read.server import flag_value
from autotune.recipes.read.sources import sibling
from autotune.recipes.read.template import as_text, names_in
from autotune.recipes.text.shell import with_live_secrets
from autotune.recipes.text.yaml_edit import ABSENT, KeyPath, document, put
from autotune.recipes.write.command import FETCHED, CommandWriter, formats_under_eugr, typed
from autotune.records import Source
from autotune.secrets import REFERENCE
from autotune.space import Value

_PLAIN = re.compile(r"[\w@%+=:,./ -]*", re.ASCII)
_HUB_CACHE = "/root/.cache/huggingface"
_USUAL_MOUNT = re.compile(rf"(~|\$\{{HOME\}})/\.cache/huggingface/?:{_HUB_CACHE}/?")
# sparkrun starts, names and removes its containers itself.
_LAUNCHERS_OWN = ("--name", "--detach", "--interactive", "--tty", "--rm", "--entrypoint", "--gpus", "--runtime")


class RecipeEditor:
    """Turns a recipe's text into one that renders to a launch, by one small edit after another."""

    def __init__(self, source: Source, launch: Launch, supplied: Mapping[str, Value]) -> None:
        self._source, self._launch, self._supplied = source, launch, dict(supplied)

    def _recipe(self) -> Recipe:
        """The text so far, with no change made for one node: such changes are among those to be written."""
        return Recipe(self._source, self._supplied, cluster=True)

    def _put(self, path: KeyPath, value: object) -> None:
        if value is ABSENT and self._inherits(path):
            value = None  # which is how a recipe removes what it includes
        self._source = replace(self._source, text=put(self._source.text, path, value))

    def _inherits(self, path: KeyPath) -> bool:
        if not parse(self._source.text, self._source.origin).get("include"):
            return False
        bases = [parse(text, name) for name, text in self._source.includes.items()]
        return any(path[-1] in ((base.get(path[0]) or {}) if len(path) > 1 else base) for base in bases)

    def edit(self, folder: Path | None, *, anew: bool = False) -> str:
        original = self._recipe()
        for_eugr = formats_under_eugr(original)
        self._take_in_includes(original, folder)
        self._write_values()
        self._write_model_and_image()
        if self._recipe().command_key is None:
            self._write_generated_command()
        prefix, unset = self._write_env()
        recipe = self._recipe()
        writer = CommandWriter(recipe, self._launch, for_eugr=for_eugr)
        template = writer.template(prefix, unset, anew=anew)
        self._put((str(recipe.command_key),), template)
        for name, value in (writer.defaults | writer.fetched()).items():
            self._put_default(name, value)
        self._drop_stale_defaults(recipe, template, keep={*writer.fetched()})
        self._write_hooks()
        return self._source.text

    def _take_in_includes(self, recipe: Recipe, folder: Path | None) -> None:
        """Write out what is inherited if it would be left behind, or could not be changed from here."""
        own = parse(self._source.text, self._source.origin)
        if not (include := own.get("include")):
            return
        is_left_behind = folder is not None and not include.startswith("@") and sibling(include, folder) is None
        if is_left_behind or (recipe.layers and recipe.data["overrides"] != own.get("overrides")):
            self._put(("include",), ABSENT)
            for key, value in recipe.data.items():
                if isinstance(value, dict) and isinstance(own.get(key), dict):
                    for name in own[key] | value:
                        self._put((key, name), value.get(name, ABSENT))
                else:
                    self._put((key,), value)

    def _write_generated_command(self) -> None:
        """A switch is spelled out there, so the default of one that is turned over would say the opposite."""
        recipe = self._recipe()
        self._put(("command",), recipe.template)
        gone = {*recipe.server.argv} - {*self._launch.argv}
        for name, value in (recipe.data.get("defaults") or {}).items():
            flag = str(name).replace("_", "-")
            if isinstance(value, bool) and gone & {f"--{flag}", f"--no-{flag}"}:
                self._put(("defaults", name), ABSENT)

    def _put_default(self, name: str, value: object) -> None:
        layers = [index for index, layer in self._recipe().layers.items() if name in (layer.get("defaults") or {})]
        self._put(("overrides", layers[-1], "defaults", name) if layers else ("defaults", name), value)

    def _write_values(self) -> None:
        """A value that would not be the same as shell text is left for the command to spell out."""
        for name, value in self._recipe().supplied.items():
            if name not in ("model", "model_revision") and value is not None and _PLAIN.fullmatch(as_text(value)):
                self._put_default(name, value)
        for name, flags in nodes.PARALLEL.items():
            if self._launch.nodes == 1 and nodes.count(self._recipe().stated.get(name)) > 1:
                self._put_default(name, nodes.count(flag_value(self._launch.argv, flags)))
                self._supplied.pop(name, None)

    def _write_model_and_image(self) -> None:
        recipe, launch = self._recipe(), self._launch
        was = Recipe(self._source, {k: v for k, v in self._supplied.items() if k != "model"}, cluster=True).launch()
        if launch.model and launch.model != was.model:
            self._put(("model",), launch.model)
            if "model" in (recipe.data.get("defaults") or {}):
                self._put(("defaults", "model"), launch.model)
            fetching = recipe.data.get("distribution_config")
            models = fetching.get("models") if isinstance(fetching, dict) else None
            for index, entry in enumerate(listed(models.get("entries")) if isinstance(models, dict) else ()):
                if isinstance(entry, dict) and entry.get("name") == was.model and not self._source.includes:
                    self._put(("distribution_config", "models", "entries", index, "name"), launch.model)
                    self._put(("distribution_config", "models", "entries", index, "revision"), ABSENT)
            # `{model}` is shell text in a recipe; given as the user's value, it stays one word whatever it holds.
            self._supplied["model"] = launch.model
        if launch.revision != (recipe.stated["model_revision"] and str(recipe.stated["model_revision"])):
            self._put(("model_revision",), launch.revision or ABSENT)
        if launch.image and launch.image != was.image:
            layers = [index for index, layer in recipe.layers.items() if layer.get("container")]
            self._put(("overrides", layers[-1], "container") if layers else ("container",), launch.image)

    def _write_env(self) -> tuple[dict[str, str], set[str]]:
        """Returns the variables that the command must set, and those that it must no longer set."""
        recipe, wanted = self._recipe(), self._launch.env
        now = recipe.launch().env
        changed = [name for name in {**now, **wanted} if now.get(name) != wanted.get(name)]
        prefix = {}
        for name in changed:
            value = wanted.get(name)
            # eugr writes export NAME="value" as it is, and sparkrun fills in {config.NAME}.
            unsafe = r'["$`\\\n]' if recipe.style == "eugr" else r"\$\w|\\\s*(\n|$)"
            if value is not None and (re.search(unsafe, REFERENCE.sub("", value)) or ENV_FIELD.search(value)):
                prefix[name], value = value, None
            for index, layer in recipe.layers.items():
                if name in (layer.get("env") or {}):
                    self._put(("overrides", index, "env", name), ABSENT)
            was_number = type((recipe.data.get("env") or {}).get(name)) in (int, float)
            self._put(("env", name), ABSENT if value is None else typed(value) if was_number else value)
        return prefix, set(changed)

    def _drop_stale_defaults(self, before: Recipe, template: str, keep: set[str]) -> None:
        """Remove the defaults that the edit left unused, and those by which sparkrun would undo it."""
        stale = [name for name in names_in(before.template) if name not in (*nodes.PARALLEL, "port", "host", "model")]
        if self._launch.argv != before.server.argv:
            stale += FETCHED
        if not flag_value(self._launch.argv, ("--distributed-executor-backend",)) and self._launch.nodes == 1:
            stale.append("distributed_executor_backend")
        data = self._recipe().data
        users = " ".join(str(data.get(key)) for key in data if key != before.command_key) + template
        for name in dict.fromkeys(stale):
            in_use = name in keep or re.search(rf"[{{.]{re.escape(name)}[}}!:]", users)
            if name in (data.get("defaults") or {}) and not in_use and not self._still_fetches(name, data["defaults"]):
                self._put(("defaults", name), ABSENT)

    def _still_fetches(self, name: str, defaults: Mapping[str, object]) -> bool:
        drafters = re.findall(r"[\w.-]+/[\w.-]+", as_text(defaults[name])) if name in FETCHED else []
        return any(drafter in word for drafter in drafters for word in self._launch.argv)

    def _write_hooks(self) -> None:
        own = parse(self._source.text, self._source.origin)
        for key in HOOKS:
            for index, step in enumerate(listed(own.get(key))):
                if isinstance(step, str):
                    self._put((key, index) if isinstance(own[key], list) else (key,), with_live_secrets(step))


def new_recipe(launch: Launch, origin: str) -> tuple[str, list[str]]:
    """A sparkrun recipe for a docker command's launch, and what it could not carry over."""
    flags = [(name, value) for name, value in launch.docker_flags if name not in _LAUNCHERS_OWN]
    if _HUB_CACHE not in f"{launch.script()} {launch.env}":  # sparkrun mounts it too, at a place of its own
        flags = [flag for flag in flags if not _USUAL_MOUNT.fullmatch(str(flag[1]))]
    config, left = to_executor_config(flags)
    # A docker command's paths and caches are those of the image's own user, and its entrypoint is now in `command`.
    was_sparkruns = launch.container_command and launch.style == "sparkrun"  # which ran it as the owner
    config = {"entrypoint": "", **({} if was_sparkruns else {"user": "root"}), **config}
    warnings = []
    if (volumes := config.get("volumes")) and volumes != (absolute := [_absolute(volume) for volume in volumes]):
        config["volumes"] = absolute
        warnings.append("sparkrun takes only absolute paths in `volumes`, so they are this machine's. Check them.")
    data: dict[str, object] = {"recipe_version": "2", "name": Path(origin).stem or "tuned"}
    data |= {"model": launch.model or "unknown", "runtime": launch.engine.replace("_", "-")}
    data |= {"container": launch.image, "min_nodes" if launch.nodes > 1 else "max_nodes": launch.nodes}
    if launch.nodes > 1:  # sparkrun counts the ranks by these, and not by the command
        data["defaults"] = nodes.sizes(launch.argv)
    data |= {"executor_config": config, "command": "serve"}
    if launch.image is None:  # with no runtime that sparkrun has an image for, it stays a command for the host
        data = {key: data[key] for key in ("name", "model", "command")} | {"recipe_version": "1"}
    text = RecipeEditor(Source(origin, document(data)), launch, {}).edit(None, anew=True)
    for name in ("port", "host"):  # sparkrun waits for the server on the port in `defaults`
        command = parse(text, origin)["command"]
        if match := re.search(rf"(?m)^ +--{name} ([\w.]+)(?=\s)", command):
            text = put(text, ("defaults", name), typed(match[1]))
            text = put(text, ("command",), f"{command[: match.start(1)]}{{{name}}}{command[match.end(1) :]}")
    if left:
        spelled = ", ".join(name if value is None else f"{name} {value}" for name, value in left)
        reach = " sparkrun uses the host's network, so --host decides who can connect." * ("--publish" in dict(left))
        warnings.append(f"A recipe has no place for these docker options: {spelled}.{reach}")
    if not re.fullmatch(r"\w[\w.-]*/[\w.:-]+", launch.model or ""):
        warnings.append("sparkrun looks for `model` on the hub or on the host. Set it to the model's id or host path.")
    return text, warnings


def _absolute(volume: str) -> str:
    at_home = re.sub(r"^(~|\$\{HOME\})(?=[/:])", lambda _: str(Path.home()), volume)
    return re.sub(r"^(\.|\$\{PWD\}|\$\(pwd\))(?=[/:])", lambda _: str(Path.cwd()), at_home)
