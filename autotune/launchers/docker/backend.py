"""The docker launcher. A container for each trial, made as the recipe's own launcher would make it."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from docker.errors import APIError

from autotune.errors import HostUnavailable, InputError, ServerDied
from autotune.hosts.agent import machine
from autotune.hosts.context import HostContext
from autotune.hosts.dockerd import Dockerd, blaming_the_recipe, is_local_tag, reason_of
from autotune.hosts.job import new_name
from autotune.launch import Copy, Launch, OwnFiles
from autotune.launchers import shell
from autotune.launchers.backend import (
    Attempt,
    Backend,
    Deployment,
    Needs,
    Sink,
    fetch_arguments,
    hub_variables,
)
from autotune.launchers.checkpoints import FETCH_SCRIPT, WeightsLocation, is_offline, locations, trusted_layout
from autotune.launchers.contents import copied_files
from autotune.launchers.docker.container import RUN_LABEL, DockerDeployment
from autotune.launchers.docker.flags import apply_flags
from autotune.launchers.docker.layout import Layout
from autotune.launchers.docker.untrusted import confined_layout
from autotune.recipes.docker_options import create_request

# A rootless or nested engine refuses these options, each with this complaint.
_PRIVILEGES = {"--privileged": "unable to apply caps", "--cap-add": "unable to apply caps", "--ulimit": "rlimit"}
_HOME = re.compile(r"/(?:home|Users)/[^/]+|/root(?=/|$)")
_OWN_OPTIONS = ("--log-driver=json-file", "--log-opt=max-size=16m", "--log-opt=max-file=2", "--no-healthcheck")


def absent_files(launch: Launch) -> Iterator[str]:
    for mod in launch.mods:
        if mod.path is None or not Path(mod.path).exists():
            where = ", ".join(mod.searched or [mod.path or "the recipe's folder"])
            yield f"The mod {mod.name} was not found (looked in {where}). Put its folder, with its run.sh, there."
    for step in launch.pre_exec:
        if isinstance(step, Copy) and not Path(step.source).exists():
            yield f"pre_exec copies {step.source}, which does not exist. Put it there, or take the step out."


def _snapshot_files(launch: Launch) -> OwnFiles | None:
    """Return the files from which the launch's image is made, if that is a snapshot, which a plan does not take."""
    return launch.own_files if launch.own_files and launch.own_files.snapshot == launch.image else None


@contextmanager
def _seen_through() -> Iterator[None]:
    """Docker finishes a request that Ctrl-C cut short. Give it time to, or the container would appear too late."""
    try:
        yield
    except KeyboardInterrupt:
        time.sleep(1)
        raise


class DockerBackend(Backend):
    """Runs each server in a container of its own."""

    def __init__(self, context: HostContext) -> None:
        super().__init__(context)
        self.dockerd = Dockerd(context.host)
        self.withheld: set[str] = set()  # options that this engine has refused

    def needs(self, launch: Launch) -> Needs:
        needs, host = Needs(list(absent_files(launch))), self.context.host
        if not launch.image:
            needs.faults.append("The recipe names no image. Add `container:` to it, or use --launcher process.")
            return needs
        host.boot_id()  # a host that cannot be reached is not bad input
        needs.fetches += self._absent_mounts(launch)
        try:
            present = self.dockerd.image(launch.image) is not None
        except HostUnavailable as error:
            needs.faults.append(str(error))
            return needs
        # The other engines fail without a GPU, but llama.cpp would go on, and be tuned for the CPU.
        if launch.engine == "llama_cpp" and host.gpu and self.dockerd.gpu_driver is None and self.layout(launch).gpus:
            needs.faults.append(
                f"The recipe asks for the GPU, and Docker on {host} has none to give. Install the NVIDIA Container "
                "Toolkit and restart Docker, or use --launcher process."
            )
        if not present and (files := _snapshot_files(launch)):
            needs.fetches.append(f"`study start` makes the image {launch.image} from the files of {files.container}.")
        elif not present and is_local_tag(launch.image):
            needs.faults.append(
                f"The image {launch.image} is not on {host}. A name like this is built locally, so it is not pulled: "
                "build it there (eugr's come from build-and-copy.sh), or choose another with --set image=NAME."
            )
        elif not present:
            needs.fetches.append(f"The image {launch.image} is not on {host}; `study start` pulls it.")
        return needs

    def _absent_mounts(self, launch: Launch) -> Iterator[str]:
        """Those in another user's home, as in a recipe from someone else. Docker would make them, empty."""
        host = self.context.host
        stated = Layout()
        apply_flags(stated, [flag for flag in launch.docker_flags if flag[0] in ("--volume", "--mount")], host)
        for mount in stated.mounts.values():
            home = _HOME.match(mount.source)
            if home and home[0] != host.account["home"] and not host.call(machine.existing, [mount.source]):
                yield (
                    f"The recipe mounts {mount.source}, which is in another user's home and is not on {host}. "
                    f"Change it to your own folder, or the server finds {mount.target} empty."
                )

    def layout(self, launch: Launch) -> Layout:
        if self.context.options.untrusted:
            return confined_layout(self.context, launch)
        return trusted_layout(self.context.host, launch, self.image_config(launch).get("User") or "")

    def image_config(self, launch: Launch) -> dict[str, Any]:
        with suppress(HostUnavailable):  # a plan is made without Docker too
            image = self.dockerd.image(launch.image or "-")
            if not image and (files := _snapshot_files(launch)):
                image = self.dockerd.image(files.image)
            return dict((image or {}).get("Config") or {})
        return {}

    def locations(self, launch: Launch) -> list[WeightsLocation]:
        user = "" if self.context.options.untrusted else self.image_config(launch).get("User") or ""
        return locations(self.context.host, launch, trusted_layout(self.context.host, launch, user))

    def contents(self, launch: Launch) -> dict[str, str]:
        return copied_files(launch)

    def keeps_offline(self, launch: Launch) -> bool:
        return is_offline({**self.image_variables(launch), **self.layout(launch).env, **launch.env})

    def image_variables(self, launch: Launch) -> dict[str, str]:
        entries = (entry.partition("=") for entry in self.image_config(launch).get("Env") or ())
        return {name: value for name, _, value in entries}

    def address(self, launch: Launch) -> str:
        """In a network of its own a server must listen to all of it; the port is published on loopback alone."""
        return "127.0.0.1" if self.context.options.untrusted or self.layout(launch).shares_network else "0.0.0.0"

    def pin_image(self, reference: str, pinned: Mapping[str, str]) -> str | None:
        if not self.dockerd.pin(reference, pinned):
            if is_local_tag(reference):
                raise InputError(f"The image {reference} is not on {self.context.host}. Build it there.")
            self.context.say(f"Pulling {reference} on {self.context.host}.")
            self.dockerd.pull(reference)
        return self.dockerd.pin(reference, pinned)

    def fetch(self, launch: Launch, location: WeightsLocation, revision: str | None, sink: Sink) -> bool:
        """In the recipe's image and as its user, who owns the cache. An untrusted image gets no token or network."""
        if self.context.options.untrusted:
            is_own_cache = str(PurePosixPath(location.host_path or "").parent) == self.context.host.account["hub"]
            return is_own_cache and super().fetch(launch, location, revision, sink)
        layout, name = self.layout(launch), new_name("fetch")
        layout.gpus = None
        layout.options = {flag: value for flag, value in layout.options.items() if flag not in _PRIVILEGES}
        command = ["python3", "-c", FETCH_SCRIPT, *fetch_arguments(location, revision, location.server_path)]
        env = layout.env | shell.environment(self.context, launch) | hub_variables(self.context)
        try:
            self.create(name, name, launch.image, layout, command, env)
            with self.dockerd.client() as client:
                client.api.start(name)
                status = client.api.wait(name)["StatusCode"]
                sink(client.api.logs(name, tail=60))
        except (HostUnavailable, ServerDied) as error:  # an image with no Python, most likely
            sink(f"{error}\n".encode())
            status = 1
        finally:
            self.dockerd.remove(name)
        return status == 0 or super().fetch(launch, location, revision, sink)

    def create(
        self, name: str, run: str, image: str | None, layout: Layout, command: Sequence[str], env: Mapping[str, str]
    ) -> None:
        """Create a container of the study's, without starting it. `command` replaces the image's entrypoint."""
        host = self.context.host
        host.call(machine.make_folders, layout.folders)
        host.call(machine.make_folders, layout.open_folders, True)
        for note in layout.notes:
            self.context.say(note)
        requests = self.dockerd.gpu_requests(layout.gpus) if layout.gpus else []
        if layout.gpus and not requests:
            self.context.say(f"Docker on {host} has no GPU to give, so trials run without one; see `autotune doctor`.")
        layout.add(*_OWN_OPTIONS, *(f"--volume={m.source}:{m.target}:{m.mode}" for m in layout.mounts.values()))
        options = {flag: value for flag, value in layout.options.items() if flag not in self.withheld}
        request = create_request(options | {"--gpus": requests, "--label": {**self.context.owner, RUN_LABEL: run}})
        request |= {"Image": image, "Entrypoint": list(command), "Env": [f"{key}={text}" for key, text in env.items()]}
        with self.dockerd.client() as client, blaming_the_recipe(self.context.secrets.scrub), _seen_through():
            for volume, (driver, settings) in layout.volumes.items():
                client.api.create_volume(volume, driver, settings)  # which leaves one that exists as it is
            client.api.create_container_from_config(request, name)  # type: ignore[no-untyped-call]

    def start(self, name: str, layout: Layout) -> bool:
        """False if the container was removed, to be made again without a privilege that the engine cannot grant."""
        with self.dockerd.client() as client, blaming_the_recipe(self.context.secrets.scrub):
            try:
                client.api.start(name)
            except APIError as error:
                for flag, complaint in _PRIVILEGES.items():
                    if complaint in reason_of(error) and layout.options.get(flag) and flag not in self.withheld:
                        self.context.say(
                            f"Docker on {self.context.host} cannot grant {flag}, so trials run without it."
                        )
                        self.withheld.add(flag)
                        self.dockerd.remove(name)
                        return False
                raise
        return True

    def deployment(self, attempt: Attempt) -> Deployment:
        return DockerDeployment(self, attempt)

    def clean_up(self) -> None:
        for found in self.dockerd.labelled(f"autotune.study={self.context.study_uid}"):
            if self.context.is_orphan(found["Labels"]):
                self.dockerd.remove(found["Id"])
        super().clean_up()

    def close(self) -> None:
        self.dockerd.close()
