"""The docker launcher. The server is its container's main process, so the two end together."""

from __future__ import annotations

import io
import tarfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from docker.errors import APIError, NotFound
from docker.types import LogConfig, Ulimit

from autotune.errors import HostUnavailable, InputError
from autotune.launchers import shell
from autotune.launchers.agent import jobs, machine
from autotune.launchers.backend import (
    Attempt,
    Backend,
    Ending,
    HookFailed,
    Needs,
    Run,
    Sink,
    fetch_arguments,
    hub_variables,
)
from autotune.launchers.channel import source_of
from autotune.launchers.checkpoints import FETCH_SCRIPT, Place, places, trusted_layout
from autotune.launchers.dockerd import Dockerd, is_local_tag, reason_of
from autotune.launchers.inside import Follower, Inside, mod_folder
from autotune.launchers.job import Site, new_name, pauses
from autotune.launchers.layout import Layout, compile_variables
from autotune.launchers.untrusted import confined_layout
from autotune.recipes.launch import Copy, Launch

RUN_LABEL = "autotune.run"
_GATE = "/.autotune-ready"
_EMPTY_IMAGE = "autotune-relay:empty"
_SYSTEM_PATHS = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"]
# A rootless or nested engine refuses these: the SDK's option -> the engine's complaint, and the flag.
_PRIVILEGES = {
    "privileged": ("unable to apply caps", "--privileged"),
    "cap_add": ("unable to apply caps", "--cap-add"),
    "ulimits": ("rlimit", "--ulimit"),
}
_LOG = LogConfig(type="json-file", config={"max-size": "16m", "max-file": "2"})


def absent_files(launch: Launch) -> Iterator[str]:
    for mod in launch.mods:
        if mod.path is None or not Path(mod.path).exists():
            where = ", ".join(mod.searched or [mod.path or "the recipe's folder"])
            yield f"The mod {mod.name} was not found (looked in {where}). Put its folder, with its run.sh, there."
    for step in launch.pre_exec:
        if isinstance(step, Copy) and not Path(step.source).exists():
            yield f"pre_exec copies {step.source}, which does not exist. Put it there, or take the step out."


@contextmanager
def _seen_through() -> Iterator[None]:
    """Docker finishes a request that Ctrl-C cut short. Give it time to, or the container would appear too late."""
    try:
        yield
    except KeyboardInterrupt:
        time.sleep(1)
        raise


class DockerBackend(Backend):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.dockerd = Dockerd(site.host)
        self.withheld: set[str] = set()  # options that this engine has refused

    def needs(self, launch: Launch) -> Needs:
        needs, host = Needs(list(absent_files(launch))), self.site.host
        if not launch.image:
            needs.faults.append("The recipe names no image. Add `container:` to it, or use --launcher process.")
            return needs
        host.boot_id()  # a host that cannot be reached is not bad input
        try:
            present = self.dockerd.image(launch.image) is not None
        except HostUnavailable as error:
            needs.faults.append(str(error))
            return needs
        if not present and is_local_tag(launch.image):
            needs.faults.append(
                f"The image {launch.image} is not on {host}. A name like this is built locally, so it is not pulled: "
                "build it there (eugr's come from build-and-copy.sh), or choose another with --set image=NAME."
            )
        elif not present:
            needs.fetches.append(f"The image {launch.image} is not on {host}; `study start` pulls it.")
        return needs

    def layout(self, launch: Launch) -> Layout:
        if self.site.options.untrusted:
            return confined_layout(self.site, launch)
        return trusted_layout(self.site.host, launch, self.image_config(launch).get("User") or "")

    def image_config(self, launch: Launch) -> dict[str, Any]:
        with suppress(HostUnavailable):  # a plan is made without Docker too
            return dict((self.dockerd.image(launch.image or "-") or {}).get("Config") or {})
        return {}

    def places(self, launch: Launch) -> list[Place]:
        user = "" if self.site.options.untrusted else self.image_config(launch).get("User") or ""
        return places(self.site.host, launch, trusted_layout(self.site.host, launch, user))

    def address(self, launch: Launch) -> str:
        """In a network of its own a server must listen to all of it; the port is published on loopback alone."""
        return "127.0.0.1" if self.site.options.untrusted or self.layout(launch).shares_network else "0.0.0.0"

    def pin_image(self, reference: str, pinned: Mapping[str, str]) -> str | None:
        if not self.dockerd.pin(reference, pinned):
            if is_local_tag(reference):
                raise InputError(f"The image {reference} is not on {self.site.host}. Build it there.")
            self.site.say(f"Pulling {reference} on {self.site.host}.")
            self.dockerd.pull(reference)
        return self.dockerd.pin(reference, pinned)

    def fetch(self, launch: Launch, place: Place, revision: str | None, sink: Sink) -> bool:
        """In the recipe's image and as its user, who owns the cache. An untrusted image gets no token or network."""
        if self.site.options.untrusted:
            is_own_cache = str(PurePosixPath(place.outside or "").parent) == self.site.host.account["hub"]
            return is_own_cache and super().fetch(launch, place, revision, sink)
        layout, name = self.layout(launch), new_name("fetch")
        layout.gpus, layout.ulimits = None, {}
        layout.options |= {"privileged": False, "cap_add": []}
        command = ["python3", "-c", FETCH_SCRIPT, *fetch_arguments(place, revision, place.inside)]
        env = layout.env | shell.environment(self.site, launch) | hub_variables(self.site)
        try:
            self.create(name, name, launch.image, layout, entrypoint=command, environment=env)
            with self.dockerd.client() as client:
                client.api.start(name)
                status = client.api.wait(name)["StatusCode"]
                sink(client.api.logs(name, tail=60))
        except HostUnavailable as error:  # an image with no Python, most likely
            sink(f"{error}\n".encode())
            status = 1
        finally:
            self.dockerd.remove(name)
        return status == 0 or super().fetch(launch, place, revision, sink)

    def create(self, name: str, run: str, image: str | None, layout: Layout, **options: Any) -> None:
        host = self.site.host
        host.call(machine.make_folders, layout.folders)
        host.call(machine.make_folders, layout.open_folders, True)
        for note in layout.notes:
            self.site.say(note)
        requests = self.dockerd.gpu_requests(layout.gpus) if layout.gpus else []
        if layout.gpus and not requests:
            self.site.say(f"Docker on {host} has no GPU to give, so trials run without one; see `autotune doctor`.")
        limits = [Ulimit(name=kind, soft=soft, hard=hard) for kind, (soft, hard) in layout.ulimits.items()]
        options = {"ulimits": limits} | layout.options | options
        with self.dockerd.client() as client, _seen_through():
            client.containers.create(
                image or "",
                name=name,
                labels={**self.site.owner, RUN_LABEL: run},
                volumes=[f"{mount.source}:{mount.target}:{mount.mode}" for mount in layout.mounts.values()],
                device_requests=requests,
                log_config=_LOG,
                healthcheck={"test": ["NONE"]},
                **{key: value for key, value in options.items() if key not in self.withheld},
            )

    def start(self, name: str, layout: Layout) -> bool:
        """False if the container was removed, to be made again without a privilege that the engine cannot grant."""
        asked = {"ulimits": layout.ulimits, **layout.options}
        with self.dockerd.client() as client:
            try:
                client.api.start(name)
            except APIError as error:
                for option, (complaint, flag) in _PRIVILEGES.items():
                    if complaint in reason_of(error) and asked.get(option) and option not in self.withheld:
                        self.site.say(f"Docker on {self.site.host} cannot grant {flag}, so trials run without it.")
                        self.withheld.add(option)
                        self.dockerd.remove(name)
                        return False
                raise
        return True

    def run(self, attempt: Attempt) -> Run:
        return DockerRun(self, attempt)

    def clean_up(self) -> None:
        for found in self.dockerd.labelled(f"autotune.study={self.site.study_uid}"):
            if self.site.is_orphan(found["Labels"]):
                self.dockerd.remove(found["Id"])
        super().clean_up()

    def close(self) -> None:
        self.dockerd.close()


def ending_of(dockerd: Dockerd, container: str) -> Ending | None:
    with dockerd.client() as client:
        try:
            state = client.api.inspect_container(container)["State"]
        except NotFound:
            return Ending(lost="its container was removed")
    if state["Status"] in ("removing", "dead"):
        return Ending(lost="its container was removed")
    if state["Running"]:
        return None
    return Ending(state["ExitCode"], state["OOMKilled"])


class DockerRun(Run):
    def __init__(self, backend: DockerBackend, attempt: Attempt) -> None:
        super().__init__(backend.site, attempt)
        self._backend, self._dockerd = backend, backend.dockerd
        self._inside = Inside(self._dockerd, attempt.name)
        self._follower = Follower(self._dockerd, attempt.name, attempt.log.feed)
        self._relay = f"{attempt.name}-relay"

    def start(self) -> None:
        launch = self.attempt.launch
        self.job.start({"label": f"{RUN_LABEL}={self.attempt.name}", "floor_gib": self.site.options.memory_floor_gib})
        if self.site.options.untrusted:
            self._start_relay()
        self._start_container()
        for mod in launch.mods:
            folder = f"/workspace/mods/{PurePosixPath(mod.name).name.removesuffix('.zip')}"
            with mod_folder(Path(mod.path or mod.name)) as source:
                self._inside.copy(source, folder)
            self._step(f"mod {mod.name}", shell.mod_script(folder))
        for number, step in enumerate(launch.pre_exec, 1):
            if isinstance(step, Copy):
                self._inside.copy(Path(step.source), step.dest)
            else:
                self._step(f"pre_exec step {number}", step)
        if launch.mods or launch.pre_exec:
            self._inside.make_folder(_GATE)

    def _step(self, what: str, script: str) -> None:
        self.attempt.log.note(f"Running {what}")
        if self.run_beside(script):
            raise HookFailed(f"{what} failed")

    def _start_container(self) -> None:
        name, launch, port = self.attempt.name, self.attempt.launch, self.attempt.port
        layout, config = self._backend.layout(launch), self._backend.image_config(launch)
        env = layout.env | shell.environment(self.site, launch)
        of_image = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
        env |= compile_variables(launch, of_image | env, "/root", self.attempt.cache_key)
        self.attempt.log.hide(shell.hidden_values(self.site, env))
        options = {"environment": env, "init": True, **self._command(config.get("Entrypoint"))}
        if self.site.options.untrusted:
            options["network_mode"] = f"container:{self._relay}"
        elif not layout.shares_network:
            options["ports"] = {f"{port}/tcp": ("127.0.0.1", port)}
        self._backend.create(name, name, launch.image, layout, **options)
        if self.site.options.untrusted:
            self._inside.make_folder("/root")  # eugr's recipes expect the weights under it
        if not self._backend.start(name, layout):
            self._start_container()

    def _command(self, entrypoint: list[str] | None) -> dict[str, Any]:
        launch = self.attempt.launch
        if launch.mods or launch.pre_exec:
            gate = f"until [ -e {_GATE} ]; do sleep 0.1; done\n"
            return {"entrypoint": ["bash", "-c", gate + shell.script(launch)]}
        if launch.style != "docker" or not shell.is_plain(launch):
            return {"entrypoint": ["bash", "-c", shell.script(launch)]}
        words = [shell.reveal(self.site, word) if word in launch.shell_words else word for word in launch.argv]
        if "--entrypoint" in dict(launch.docker_flags) or not entrypoint:
            return {"entrypoint": words[:1], "command": words[1:]}
        return {"command": words[launch.implied_words :]}

    def _start_relay(self) -> None:
        """The trial joins the relay's network, which has no route. The relay is the host's Python in an empty image."""
        host, account, name = self.site.host, self.site.host.account, self.attempt.name
        layout = Layout({"network_mode": "none", "hostname": "localhost", "cap_drop": ["ALL"]}, gpus=None)
        for path in host.call(machine.existing, [*_SYSTEM_PATHS, account["python_prefix"]]):
            layout.mount(path, path, "ro")
        layout.mount(host.call(jobs.folder_of, name), "/job")
        if not self._dockerd.image(_EMPTY_IMAGE):
            nothing = io.BytesIO()
            tarfile.open(fileobj=nothing, mode="w").close()
            with self._dockerd.client() as client:
                client.api.import_image_from_data(nothing.getvalue(), *_EMPTY_IMAGE.split(":"))
        command = [account["python"], "-I", "-S", "-c", source_of("relay"), "/job/relay", str(self.attempt.port)]
        self._backend.create(self._relay, name, _EMPTY_IMAGE, layout, entrypoint=command, user=str(account["uid"]))
        with self._dockerd.client() as client:
            client.api.start(self._relay)
            waits = pauses()
            while not host.call(jobs.hand_over_port, name, self.attempt.port):
                if ending_of(self._dockerd, self._relay):
                    reason = client.api.logs(self._relay, tail=1).decode(errors="replace").strip()
                    raise HostUnavailable(f"The relay that --untrusted needs did not start on {host}: {reason}")
                self.attempt.check()
                time.sleep(next(waits))

    def copy_log(self, *, to_the_end: bool = False) -> None:
        if to_the_end:
            self._follower.finish(ended=self.ending() is not None)
        else:
            self._follower.keep_following()

    def ending(self) -> Ending | None:
        return ending_of(self._dockerd, self.attempt.name)

    def run_beside(self, script: str) -> int | None:
        return self._inside.run_as_root(script, self.attempt.log.feed, self.attempt.check)

    def remove(self, grace_s: float) -> None:
        self._dockerd.remove(self.attempt.name, grace_s)
        if self.site.options.untrusted:
            self._dockerd.remove(self._relay)
        self.job.remove()
