"""The owner's container as it is now: whether it is still what the study measured, and the settings that tune it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autotune.containers.changed_files import changed_files, that_matter
from autotune.containers.containers import OwnersContainer, variables_of
from autotune.containers.key_files import is_key_file
from autotune.containers.replacement import base_images
from autotune.containers.snapshot import differing_files
from autotune.errors import InputError
from autotune.launch import ContainerCommand, Launch
from autotune.recipes.container_command import command_for
from autotune.records import Pins, Study
from autotune.secrets import Secrets
from autotune.sources import open_source
from autotune.sources.changes import differences
from autotune.sources.container import launch_with_secrets
from autotune.sources.notes import CONTAINER
from autotune.study.export import launch_as_tried

# Docker makes these up for each container: its short id, as a host name or an alias, and the names of its volumes.
_MADE_UP = re.compile(r"(,alias=|^)[0-9a-f]{12}(?=,|$)|^[0-9a-f]{64}:.*")
# The fields of a container's `Config` that it takes from its image, unless they were given.
_FROM_THE_IMAGE = ("User", "WorkingDir", "Labels", "Healthcheck", "ExposedPorts", "Volumes", "StopSignal")


class Current:
    """A running container, beside the launch that a study read from it."""

    def __init__(self, study: Study, container: OwnersContainer) -> None:
        self.container, self._study = container, study
        self._then = study.source_of(study.baseline)
        self._now, self._secret_values = open_source(f"{CONTAINER}{container.name}", host=container.dockerd.host.name)
        server = container.server()
        assert self._then.launch and self._now.launch and server
        self._studied, self.launch, self._server = self._then.launch, self._now.launch, server
        self._with_secrets = launch_with_secrets(container, server)
        self.secrets = Secrets(self._secret_values)
        self._pins = study.pins.get(study.launch.hosts[0], Pins())

    @property
    def is_own_command(self) -> bool:
        """Whether the container's command shows the server's settings, so that only these need to change."""
        return self._server.starts_with_container and _command(self._with_secrets).words == self.container.command

    def runs(self, launch: Launch) -> bool:
        """Return whether the container has the command, variables and image of one of the study's launches."""
        wanted, own = command_for(replace(launch, secrets=()), _command(self._studied)), _command(self.launch)
        return (wanted.words, wanted.env) == (own.words, own.env) and self._has_image(str(launch.image))

    def changes_image(self, launch: Launch) -> bool:
        return not self._has_image(str(launch.image))

    def _has_image(self, reference: str) -> bool:
        dockerd, own_id = self.container.dockerd, self.container.attrs["Image"]
        pinned = self._pins.images.get(reference, reference)
        image, own = dockerd.image(pinned), dockerd.image(own_id)
        if not image or not own or image["Id"] == own_id:
            return own_id in (pinned, image and image["Id"])
        is_snapshot = bool(self._studied.own_files and reference == self._studied.own_files.snapshot)
        layers = image["RootFS"]["Layers"][: -1 if is_snapshot else None]
        # A copy of a container from which files had been deleted runs on a further layer that deletes them.
        if self.container.config["Image"] in base_images(dockerd, self.container.name):
            return bool(own["RootFS"]["Layers"][: len(layers)] == layers)
        return is_snapshot and bool(own["RootFS"]["Layers"] == layers)

    def refuse_if_changed(self) -> None:
        """Raise InputError unless the container is as the study read it, or as one of the study's trials left it."""
        if found := list(self._changes()):
            raise InputError(
                f"{self.container} has changed since the study {self._study.name}:\n"
                + "".join(f"  {line}\n" for line in found)
                + f"Nothing was changed. Tune it as it is now with `autotune study start {self._now.origin}`, or take "
                f"the old study's flags from `autotune study export {self._study.name}`."
            )

    def _changes(self) -> Iterator[str]:
        tried = (launch_as_tried(self._study, trial) for trial in self._study.trials if trial.argv)
        running = next(filter(self.runs, (self._studied, *tried)), None)
        if not running:
            lines = differences(self._studied, replace(self.launch, image=self._studied.image), ("then", "now"))
            yield from map(str.strip, lines)
            if self.changes_image(self._studied):
                yield f"its image is now {self.container.attrs['Image'][:19]}"
            elif not lines:
                yield "its command is not the same"
        elif running.image == self._studied.image:
            yield from (f"its file {path!a} is not the same" for path in self._changed_files()[:3])
        then, now = _options(self._studied), _options(self.launch)
        yield from (f"then    {option}" for option in sorted(then - now))
        yield from (f"now     {option}" for option in sorted(now - then))
        if self._then.config_flags != self._now.config_flags:
            yield "its server's --config file is not the same"

    def _changed_files(self) -> list[str]:
        then, now = self._studied.own_files, self.launch.own_files
        assert then and now
        changed = that_matter(changed_files(self.container), self._server)
        paths = [path for path in changed if path not in now.key_files and not is_key_file(path)]
        if not then.snapshot:
            return paths
        if not paths and self.container.config["Image"] not in base_images(self.container.dockerd, then.container):
            raise InputError(
                f"{self.container} has changed since the study {self._study.name}: it has lost the files that were "
                "changed in it, as by a mod. Nothing was changed. Start it as you did then, or start a new study."
            )
        return differing_files(self.container, then.snapshot, paths, self._secret_values.values())

    def settings_for(self, tuned: Launch) -> dict[str, Any]:
        """Return the fields of Docker's `Config` that make the container run `tuned`. They hold its secrets."""
        container, real = self.container, self._with_secrets
        # What tuning has not touched is taken from the container as it stands, so no secret is quoted anew.
        words = dict(zip(self.launch.argv, real.argv, strict=True))
        argv = tuple(words.get(word) or self.secrets.reveal(word) for word in tuned.argv)
        env = {
            name: real.env[name] if self.launch.env.get(name) == value else self.secrets.reveal(value)
            for name, value in tuned.env.items()
        }
        before = _command(real)
        after = command_for(replace(real, argv=argv, env=env), before)
        variables = variables_of(container.config)
        settings: dict[str, Any] = {"Entrypoint": list(after.entrypoint), "Cmd": list(after.arguments) or None}
        if self.changes_image(tuned):
            variables = {}
            inherited = [key for key in _FROM_THE_IMAGE if container.config.get(key) == container.image_config.get(key)]
            settings |= dict.fromkeys(inherited) | {"Image": self._pinned_image(tuned)}
        if not self.is_own_command:
            settings |= {"User": self._server.user, "WorkingDir": self._server.folder}
        kept = {name: value for name, value in variables.items() if name in after.env or name not in before.env}
        return settings | {"Env": [f"{name}={value}" for name, value in {**kept, **after.env}.items()]}

    def _pinned_image(self, tuned: Launch) -> str:
        dockerd, reference = self.container.dockerd, str(tuned.image)
        pinned = self._pins.images.get(reference, reference)
        if not (image := dockerd.image(pinned)):
            raise InputError(f"The image {reference} that the study measured is no longer on {dockerd.host}.")
        return reference if (dockerd.image(reference) or {}).get("Id") == image["Id"] else pinned


def _command(launch: Launch) -> ContainerCommand:
    assert launch.container_command
    return launch.container_command


def _options(launch: Launch) -> set[str]:
    """Return the options of `docker run` that the owner chose, other than the command."""
    options = set()
    for flag, value in launch.docker_flags:
        chosen = _MADE_UP.sub("", value or "")
        if flag != "--entrypoint" and (chosen or not value):
            options.add(f"{flag} {chosen}".strip())
    return options
