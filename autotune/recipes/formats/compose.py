"""A Compose file: the service that runs the server.

The file is read here, because an export edits it in place and a study outlives it. Where Compose is installed, it is
asked once as well, and its answer is kept for whatever it adds or reads otherwise, such as `extends`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import InputError
from autotune.launch import ContainerCommand, Launch
from autotune.recipes.container_command import command_for, container_launch
from autotune.recipes.formats.base import Form
from autotune.recipes.formats.commands import reworded, split_words
from autotune.recipes.formats.compose_keys import keys_left_out
from autotune.recipes.formats.compose_options import docker_options
from autotune.recipes.formats.compose_program import override_of, resolved
from autotune.recipes.formats.compose_variables import DOT_ENV, Variables, escape, keep_only_those_of
from autotune.recipes.programs import engine_of_flags, engine_of_image
from autotune.recipes.read.companions import ANSWER, Companions, files_in, variables_in
from autotune.recipes.read.document import listed
from autotune.recipes.read.generated import is_true
from autotune.recipes.read.server import is_flag
from autotune.recipes.read.start_command import check_implied, implied_words
from autotune.recipes.script.starts import mentions_server
from autotune.recipes.text.shell import ShellError, secrets_in
from autotune.recipes.text.yaml_edit import ABSENT, load_as_text, put
from autotune.recipes.write.word_edits import paired
from autotune.records import Source
from autotune.secrets import is_secret_name
from autotune.space import Value

Service = dict[str, Any]  # image, entrypoint and command as words, environment, docker's options, and the keys left out


class Compose(Form):
    """Its variables are its placeholders."""

    is_yaml = True
    secret_advice = "Export {names} in the shell that runs Compose, or set it in `.env`."

    def __init__(self, source: Source, supplied: Mapping[str, Value], companions: Companions) -> None:
        super().__init__(source, supplied, companions)
        self._data = load_as_text(source.text, source.origin)
        self._variables = Variables(supplied, companions)
        self._absent: list[str] = []  # files that the service needs
        try:
            self._name = self._choose()
            self._variables.forget()
            self._own = self._service(self._name, self._data, with_files=True)
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{source.origin} is not a valid Compose file. `docker compose config` says why."
            ) from None
        self._answer: Service = json.loads(companions.kept.get(ANSWER, "{}"))
        if companions.is_looking:
            env_files = [companions.kept[name] for name in files_in(companions.kept) if name != DOT_ENV]
            own = [self._written.get(self._name), self._data.get("name"), self._data.get("volumes"), *env_files]
            keep_only_those_of(" ".join(map(str, own)).replace("\\n", " "), companions)

    @property
    def _written(self) -> dict[str, Any]:
        return self._data.get("services") or {}

    def _choose(self) -> str:
        project = self._ask_compose() if self.companions.is_looking else None
        if project is None and self.service and (self.service in self._written or ANSWER in self.companions.kept):
            name = self.service
        else:
            data = project or self._data
            services = {name: self._service(name, data) for name in data.get("services") or {}}
            name = self.choose([name for name in services if _is_server(services[name])], services, "service")
        if project:
            self._keep_answer(self._service(name, project), self._service(name, self._data, with_files=True))
        elif self.companions.is_looking:
            self._refuse_other_files(name)
        return name

    def _ask_compose(self) -> dict[str, Any] | None:
        profiles = {str(name) for service in self._written.values() for name in listed((service or {}).get("profiles"))}
        names = [
            name for name in secrets_in(self.source.text) if not re.search(rf"\{{{name}:?[-+][^}}]", self.source.text)
        ]
        answer = resolved(Path(self.source.origin), self.source.text, sorted(profiles), names)
        if answer is None:
            return None
        project: dict[str, Any] = load_as_text(
            self.companions.without_secrets(answer, is_yaml=True), "Compose's answer"
        )
        return project

    def _keep_answer(self, answer: Service, own: Service) -> None:
        differing = {key: value for key, value in answer.items() if value != own[key]}
        if "environment" in differing:
            env = answer["environment"].items()
            differing["environment"] = {name: value for name, value in env if own["environment"].get(name) != value}
        if not self._needs_compose(self.service or ""):
            for key in ("options", "left_out"):
                differing.pop(key, None)  # the same in other spellings, and without the variables that --set can fill
        self.companions.kept[ANSWER] = json.dumps(differing)

    def _needs_compose(self, name: str) -> str | None:
        """What brings other files into this service."""
        override = override_of(Path(self.source.origin))
        if override and re.search(rf"(?m)^\s+[\"']?{re.escape(name)}[\"']?:", override.read_text(errors="replace")):
            return override.name
        if name not in self._written:
            return "`include`"
        return "`extends`" if (self._written[name] or {}).get("extends") else None

    def _refuse_other_files(self, name: str) -> None:
        if cause := self._needs_compose(name):
            extends = (self._written.get(name) or {}).get("extends")
            file = f" of {extends['file']}" if isinstance(extends, dict) and "file" in extends else ""
            fix = "Install Compose, and check that `docker compose config` accepts the file."
            raise self.refusal(f"only Compose can resolve {cause}{file} for {name}. {fix}")

    def _service(self, name: str, data: Mapping[str, Any], *, with_files: bool = False) -> Service:
        written = (data.get("services") or {}).get(name) or {}
        unused = ("healthcheck", "labels", "logging", "build", "depends_on", "networks")
        service = self._variables.filled({key: value for key, value in written.items() if key not in unused})
        env: dict[str, str] = {}
        for entry in listed(service.get("env_file")) if with_files else ():
            path, is_needed = (
                (entry["path"], is_true(entry.get("required", True))) if isinstance(entry, dict) else (entry, True)
            )
            text = self.companions.file(f"./{path}" if path == DOT_ENV else path)
            self._absent += [path] if text is None and is_needed else []
            self._variables.read_file(text or "", env)
        for variable, value in _pairs(service.get("environment")).items():
            passed_on = self._variables.own(variable) or (f"${{{variable}}}" if is_secret_name(variable) else None)
            if (value := passed_on if value is None else value) is not None:
                env[variable] = value
        project = self._project(data)
        volumes = {}
        for key, volume in (data.get("volumes") or {}).items():
            if key in json.dumps(service.get("volumes")):  # another service's may use variables that this one does not
                filled = self._variables.filled(volume or {})
                volumes[key] = filled | {"name": _volume_name(key, filled, project)}
        return {
            "image": service.get("image") or (f"{project}-{name}" if "build" in written else ""),
            "entrypoint": self._words(service.get("entrypoint")),
            "command": self._words(service.get("command")) or [],
            "environment": env,
            "options": [*map(list, docker_options(service, volumes, self.source.folder or "."))],
            "left_out": sorted({*keys_left_out(written | service)}),
        }

    def _project(self, data: Mapping[str, Any]) -> str:
        name = self._variables.own("COMPOSE_PROJECT_NAME") or data.get("name") or Path(self.source.folder or "").name
        return re.sub(r"[^a-z0-9_-]", "", self._variables.fill(name).text.lower()).lstrip("_-")

    def _words(self, command: object) -> list[str] | None:
        if not isinstance(command, str):
            return None if command is None else [str(word) for word in listed(command)]
        try:
            return [word.text for word in split_words(command)]
        except ValueError as error:
            raise self.refusal(f"in a service's command, {error}. Close it.") from None

    def _resolved(self) -> Service:
        env = self._own["environment"] | self._answer.get("environment", {})
        return self._own | self._answer | {"environment": env}

    def _check_values(self) -> None:
        variables = self._variables
        if self._absent:
            raise self.refusal(f"the env_file {self._absent[0]} of {self._name} is missing. Put it there.")
        written = self._written.get(self._name) or {}
        vital = json.dumps([written.get(key) for key in ("image", "entrypoint", "command", "volumes")])
        blank = [name for name in variables.unset if re.search(rf"\$\{{?{name}\b", vital) and not variables.has_dot_env]
        if names := [*dict.fromkeys((*variables.required, *blank))]:
            lack = f"{DOT_ENV} does not set it" if variables.has_dot_env else f"{DOT_ENV} is missing"
            options = f"--set {names[0]}=VALUE" + (" and so on" if names[1:] else "")
            raise self.refusal(f"{self._name} uses {', '.join(names)}, and {lack}. Set it there, or give {options}.")

    def _command(self) -> ContainerCommand:
        self._check_values()
        service = self._resolved()
        if not service["image"]:
            raise self.refusal(f"the service {self._name} has no image. Name one.")
        is_implied = service["entrypoint"] is None
        entrypoint = implied_words(service["image"], service["command"]) if is_implied else service["entrypoint"]
        return ContainerCommand(
            tuple(filter(None, entrypoint)), tuple(service["command"]), service["environment"], is_implied
        )

    def placeholders(self) -> dict[str, Value]:
        return self._variables.used

    def others(self) -> object:
        variables = Variables({}, self.companions)
        return {name: variables.filled(service) for name, service in self._written.items() if name != self._name}

    def launch(self) -> Launch:
        service, command = self._resolved(), self._command()
        try:
            check_implied(service["image"], command.entrypoint if command.is_implied else ())
            launch = container_launch(service["image"], command, ((flag, value) for flag, value in service["options"]))
        except ShellError as error:
            raise self.refusal(str(error)) from None
        is_set_by_variables = any(name.startswith("LLAMA_ARG_") for name in launch.env)
        if not any(map(is_flag, launch.argv)) and not launch.model and not is_set_by_variables:
            raise self.refusal(
                f"the server's command for {self._name} is not in this file, but in its image or a script."
            )
        return replace(launch, notes=(*launch.notes, *self._notes()), left_out=tuple(service["left_out"]))

    def _notes(self) -> Iterator[str]:
        if keys := ", ".join(self._resolved()["left_out"]):
            yield f"These keys of {self._name} are not applied to trials, and only a Compose export keeps them: {keys}."
        if unset := [*dict.fromkeys(self._variables.unset)]:
            yield f"Not set, and so empty as under Compose: {', '.join(unset)}."
        if ambient := [name for name in variables_in(self.companions.kept) if name in self._variables.used]:
            yield f"Taken from your environment, as Compose would: {', '.join(ambient)}."

    def edited(self, launch: Launch) -> Source:
        old = self._resolved()
        command, image = command_for(launch, self._command()), launch.image or old["image"]
        entrypoint, words = list(command.entrypoint) or old["entrypoint"], command.arguments
        if command.is_implied and implied_words(image, words) == command.entrypoint:
            entrypoint = None
        elif command.is_implied:  # nothing says that the new image has the old one's entrypoint
            entrypoint, words = list(command.words[:1]), command.words[1:]
        return self._with(old, {"image": image, "entrypoint": entrypoint, "command": list(words)}, command.env)

    def _with(self, old: Service, new: Service, env: Mapping[str, str]) -> Source:
        text, answer, path = self.source.text, dict(self._answer), ("services", self._name)
        typed = (yaml.safe_load(text).get("services") or {}).get(self._name) or {}
        for key, value in new.items():
            written = None if key in answer else (self._written.get(self._name) or {}).get(key)
            if value != old[key] or any(name in str(written) for name in self.supplied):
                answer.pop(key, None)
                spelled = escape(value) if key == "image" else self._spelled(written, typed.get(key), value)
                text = put(text, (*path, key), spelled)
        supplied = [
            name
            for name, value in _pairs(typed.get("environment")).items()
            if any(s in str(value) for s in self.supplied)
        ]
        changed = [name for name in {**old["environment"], **env} if old["environment"].get(name) != env.get(name)]
        for name in dict.fromkeys((*changed, *supplied)):
            text = _with_variable(text, path, name, env.get(name))
            answer["environment"] = {key: value for key, value in answer.get("environment", {}).items() if key != name}
        return replace(self.source, text=text, includes={**self.source.includes, ANSWER: json.dumps(answer)})

    def _spelled(self, written: object, typed: Any, words: Sequence[str]) -> object:
        """A command as a list or as text, whichever it was, with its variables where its words are the same."""
        if isinstance(written, str):
            filled = self._variables.fill(written)
            return reworded(filled, split_words(filled.text), words, escape)
        items = [self._variables.fill(str(item)) for item in listed(written)]
        spelled = []
        for word, was in zip(words, paired([item.text for item in items], words), strict=True):
            template = escape(word) if was is None else items[was].rewritten(word, escape)
            spelled.append(typed[was] if was is not None and template == listed(written)[was] else template)
        return spelled


def _pairs(environment: object) -> dict[str, Any]:
    """`environment` as a mapping. None passes the user's own variable on."""
    if isinstance(environment, dict):
        return environment
    parts = (str(entry).partition("=") for entry in listed(environment))
    return {name: value if equals else None for name, equals, value in parts}


def _with_variable(text: str, path: tuple[str, str], name: str, value: str | None) -> str:
    entries = ((yaml.safe_load(text).get("services") or {}).get(path[1]) or {}).get("environment")
    if not isinstance(entries, list):
        return put(text, (*path, "environment", name), ABSENT if value is None else escape(value))
    new = [] if value is None else [f"{name}={escape(value)}"]
    at = next((at for at, entry in enumerate(entries) if str(entry).partition("=")[0] == name), len(entries))
    return put(text, (*path, "environment"), [*entries[:at], *new, *entries[at + 1 :]])


def _volume_name(key: str, volume: Mapping[str, Any], project: str) -> str:
    external = volume.get("external")
    stated = volume.get("name") or (external.get("name") if isinstance(external, dict) else None)
    return str(stated or (key if is_true(external) else f"{project}_{key}"))


def _is_server(service: Service) -> bool:
    words = " ".join([*(service["entrypoint"] or ()), *service["command"]]).replace('"', " ").replace("'", " ").split()
    has_settings = any(map(is_flag, words)) or any(name.startswith("LLAMA_ARG_") for name in service["environment"])
    is_image = engine_of_image(service["image"]) and (has_settings or any("/" in word for word in words[:2]))
    return bool(mentions_server(words) or is_image or (has_settings and engine_of_flags(words)))
