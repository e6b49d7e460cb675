"""The sparkrun launcher, for recipes that need a cluster. All of the study's hosts form one; the first is its head."""

from __future__ import annotations

import hashlib
import json
import shutil
import tarfile
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from docker.errors import NotFound

from autotune.engines import engine_for
from autotune.errors import HostUnavailable
from autotune.hosts.context import HostContext
from autotune.hosts.host import open_host
from autotune.hosts.job import Job, remove_orphaned_jobs, running
from autotune.launch import Copy, Launch
from autotune.launchers import caches, shell
from autotune.launchers.backend import Attempt, Deployment, Ending, HookFailed, Needs, Sink
from autotune.launchers.checkpoints import WeightsLocation
from autotune.launchers.docker.backend import DockerBackend
from autotune.launchers.docker.container import RUN_LABEL, ending_of
from autotune.launchers.docker.steps import ContainerShell
from autotune.recipes.read.docker_flags import to_executor_config
from autotune.records import LOCAL

_PINNED = "localhost/autotune-pinned"
_SERVER_LOG = "/tmp/sparkrun_serve.log"
_READ_BYTES = 1 << 20
_LONGEST_LOG_BYTES = 64 << 20
_NAME_FLAGS = {"vllm": "--served-model-name", "sglang": "--served-model-name", "llama_cpp": "--alias"}
_PARALLEL = {
    "tensor_parallel": ("--tensor-parallel-size", "--tp-size", "--tp", "-tp"),
    "pipeline_parallel": ("--pipeline-parallel-size", "--pp-size", "-pp"),
}


def trial_recipe(launch: Launch, *, name: str, port: int, env: Mapping[str, str]) -> dict[str, Any]:
    """sparkrun replaces a running server of the same model, port and served name, so a trial has its own of both."""
    engine = engine_for(launch.engine)
    arguments = engine.arguments(launch)
    if flag := _NAME_FLAGS.get(launch.engine):
        arguments.set(flag, name)
    defaults: dict[str, Any] = {"host": "127.0.0.1", "port": port, "served_model_name": name}
    for key, flags in _PARALLEL.items():
        defaults[key] = next((int(size) for one in flags if (size := arguments.text(one) or "").isdigit()), 1)
    if drafter := next((one.name for one in engine.weights(launch) if one.is_drafter), None):
        defaults["speculative_config"] = json.dumps({"model": drafter})  # where sparkrun looks for what to fetch
    config, _ = to_executor_config(f for f in launch.docker_flags if f[0] not in ("--restart", "--rm", "--network"))
    steps = [{"copy": step.source, "dest": step.dest} if isinstance(step, Copy) else step for step in launch.pre_exec]
    mods: list[object] = []
    for mod in launch.mods:
        folder = f"/workspace/mods/{Path(mod.name).name}"
        mods += [
            {"copy": mod.path, "dest": folder},
            f"chmod +x {json.dumps(folder)}/run.sh; {shell.mod_script(folder)}",
        ]
    recipe = {
        "recipe_version": "2",
        "model": launch.model,
        "model_revision": launch.revision,
        "runtime": launch.engine.replace("_", "-"),
        "container": launch.image,
        "min_nodes": launch.nodes,
        "defaults": defaults,
        "env": dict(env),
        "executor_config": {"entrypoint": "", **config},
        "pre_exec": [*mods, *steps],
        "command": arguments.launch().script(),
    }
    return {key: value for key, value in recipe.items() if value}


class SparkrunBackend(DockerBackend):
    """sparkrun runs on this machine. Each node is also reached directly, for its lock, watchdog and leftovers."""

    def __init__(self, context: HostContext) -> None:
        super().__init__(context)
        self._links = ExitStack()
        others = (name for name in context.options.hosts if name != context.host.name)
        self.nodes: list[DockerBackend] = [self]
        self.nodes += [
            DockerBackend(replace(context, host=self._links.enter_context(open_host(name)))) for name in others
        ]
        self.here = replace(context, host=self._links.enter_context(open_host(LOCAL)))
        self.tags: dict[str, str] = {}

    def contexts(self) -> Sequence[HostContext]:
        return [node.context for node in self.nodes]

    def needs(self, launch: Launch) -> Needs:
        needs = super().needs(launch)
        if not shutil.which("sparkrun"):
            needs.faults.append("sparkrun is not on this machine's PATH. Install it: `uv tool install sparkrun`.")
        if launch.nodes > len(self.nodes):
            needs.faults.append(
                f"The recipe needs {launch.nodes} nodes, not {len(self.nodes)}. Give a --host for each."
            )
        if len({name.rpartition("@")[0] for name in self.context.options.hosts}) > 1 or "://" in self.host_list():
            needs.faults.append("sparkrun takes plain host names. Give each --host a name in your ssh config.")
        return needs

    def host_list(self) -> str:
        return ",".join("localhost" if context.host.is_local else context.host.name for context in self.contexts())

    def locations(self, launch: Launch) -> list[WeightsLocation]:
        return super().locations(replace(launch, style="sparkrun"))

    def address(self, launch: Launch) -> str:
        return "127.0.0.1"

    def fetch(self, launch: Launch, location: WeightsLocation, revision: str | None, sink: Sink) -> bool:
        return super().fetch(replace(launch, style="sparkrun"), location, revision, sink)

    def pin_image(self, reference: str, pinned: Mapping[str, str]) -> str | None:
        """sparkrun swaps its own build for a name that it knows, and cannot be given an id; so the id gets a tag."""
        if image_id := super().pin_image(reference, pinned):
            self.tags[image_id] = f"{_PINNED}:{image_id[7:19]}"
            with self.dockerd.client() as client:
                client.api.tag(image_id, _PINNED, image_id[7:19])
        return image_id

    def deployment(self, attempt: Attempt) -> Deployment:
        return SparkrunDeployment(self, attempt)

    def stop(self, cluster_id: str) -> None:
        """By id only: by recipe, or with --all, sparkrun would stop the owner's servers too."""
        with running(self.here, {"argv": ["sparkrun", "stop", cluster_id, "--hosts", self.host_list()]}) as job:
            job.wait(lambda output: None)

    def clean_up(self) -> None:
        remove_orphaned_jobs(self.here)  # first, or a sparkrun that is still launching would start more
        found = self.dockerd.labelled(f"autotune.study={self.context.study_uid}")
        for run in {one["Labels"].get(RUN_LABEL, "") for one in found if self.context.is_orphan(one["Labels"])}:
            self.stop(cluster_id(run))
        for node in self.nodes:
            DockerBackend.clean_up(node)

    def close(self) -> None:
        for node in self.nodes:
            node.dockerd.close()
        self._links.close()


def cluster_id(run: str) -> str:
    """Chosen by us, so that it is known before sparkrun has started anything."""
    digest = hashlib.sha256(run.encode()).hexdigest()
    return f"sparkrun_{digest[:16]}_{digest[16:28]}"


class SparkrunDeployment(Deployment):
    """The containers that one `sparkrun run` starts, with a watchdog on each node."""

    def __init__(self, backend: SparkrunBackend, attempt: Attempt) -> None:
        super().__init__(backend.context, attempt)
        self._backend, self._label = backend, f"{RUN_LABEL}={attempt.name}"
        self._sparkrun = Job(backend.here, f"{attempt.name}-sparkrun")
        self._head: str | None = None
        self._failed = False
        self._offset = 0
        self._reading = threading.Lock()

    def jobs(self) -> list[Job]:
        return [Job(context, self.attempt.name) for context in self._backend.contexts()]

    def start(self) -> None:
        attempt, backend = self.attempt, self._backend
        for job in self.jobs():
            job.start({"label": self._label, "floor": self.memory_floor()})
        launch = replace(attempt.launch, image=backend.tags.get(attempt.launch.image or "", attempt.launch.image))
        env = shell.environment(self.context, launch)
        env |= caches.compiler_limit(env)
        # Before the server's words and not around them, since sparkrun edits those.
        launch = replace(launch, shell_before=caches.script_for(attempt.cache_folder) + launch.shell_before)
        labels = {**self.context.owner, RUN_LABEL: attempt.name}
        # The file holds the secrets. It is private, and lies in the job's folder so that it goes with the job.
        script = 'f="/tmp/autotune-$UID/$AUTOTUNE_JOB/trial.yaml"; printf %s "$RECIPE" > "$f"; unset RECIPE; '
        argv = ["bash", "-c", script + 'exec sparkrun run "$f" "$@"', "sparkrun", "--hosts", backend.host_list()]
        argv += [
            "--container-name",
            cluster_id(attempt.name),
            "--no-ready-wait",
            "--no-rm",
            "--no-sync-tuning",
            "--trust",
        ]
        argv += [f"--label={key}={value}" for key, value in labels.items()]
        argv += [] if launch.style == "sparkrun" else ["--rootful"]
        recipe = yaml.safe_dump(trial_recipe(launch, name=attempt.name, port=attempt.port, env=env), sort_keys=False)
        self._sparkrun.start(
            {"argv": argv, "env": {"RECIPE": recipe}, "hidden": shell.hidden_values(backend.here, env)}
        )
        status = self._sparkrun.wait(attempt.log.feed, attempt.check)
        self._sparkrun.remove()
        found = sorted(backend.dockerd.labelled(self._label), key=lambda one: one["Names"])
        self._head = found[0]["Id"] if found else None
        if status is None:
            raise HostUnavailable("sparkrun was killed while it launched the trial.")
        if not status and not self._head:
            raise HookFailed(f"sparkrun started nothing on {self.context.host}")
        self._failed = bool(status)  # it also fails when the server dies in its first seconds

    def copy_log(self, *, to_the_end: bool = False) -> None:
        """The server writes to a file in its container, and not to Docker's log."""
        with self._reading, self._backend.dockerd.client() as client, suppress(NotFound):
            if not self._head:
                return
            if to_the_end or self.ending():
                data = self._rest(client.api.get_archive(self._head, _SERVER_LOG)[0])
            else:
                read = f"tail -c +{self._offset + 1} {_SERVER_LOG} | head -c {_READ_BYTES}"
                step = client.api.exec_create(self._head, ["sh", "-c", read], stderr=False)
                data = client.api.exec_start(str(step["Id"]))
            self._offset += len(data)
            self.attempt.log.feed(data)

    def _rest(self, chunks: Any) -> bytes:
        with tempfile.TemporaryFile() as packed, suppress(tarfile.TarError):
            for chunk in chunks:
                if packed.tell() > _LONGEST_LOG_BYTES:
                    return b""
                packed.write(chunk)
            packed.seek(0)
            with tarfile.open(fileobj=packed) as archive:
                file = archive.extractfile(archive.getmembers()[0])
                return file.read()[self._offset :] if file else b""
        return b""

    def ending(self) -> Ending | None:
        ending = ending_of(self._backend.dockerd, self._head) if self._head and not self._failed else Ending()
        # sparkrun's watcher ends the container when the server dies, so its status is not the server's.
        return ending and replace(ending, status=None)

    def run_beside(self, script: str) -> int | None:
        head = ContainerShell(self._backend.dockerd, self._head or "")
        return head.run_as_root(script, self.attempt.log.feed, self.attempt.check)

    def remove(self, grace_s: float) -> None:
        self._sparkrun.remove()
        if grace_s:
            self._backend.stop(cluster_id(self.attempt.name))
        for node, job in zip(self._backend.nodes, self.jobs(), strict=True):
            for found in node.dockerd.labelled(self._label):
                node.dockerd.remove(found["Id"])
            job.remove()
