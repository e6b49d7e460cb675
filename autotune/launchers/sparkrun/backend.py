"""The cluster's hosts, and what each must have before a trial."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from autotune.hosts.agent import machine
from autotune.hosts.context import HostContext
from autotune.hosts.host import Host, open_host
from autotune.hosts.job import remove_orphaned_jobs, running
from autotune.launch import Launch
from autotune.launchers.backend import Attempt, Backend, Deployment, Needs, Sink
from autotune.launchers.checkpoints import WeightsLocation
from autotune.launchers.docker.backend import DockerBackend
from autotune.launchers.docker.container import RUN_LABEL
from autotune.launchers.docker.flags import expanded
from autotune.launchers.sparkrun.clusters import Cluster, cluster_with
from autotune.launchers.sparkrun.deployment import SparkrunDeployment, cluster_id
from autotune.launchers.sparkrun.differences import is_same_image, other_image, other_weights
from autotune.recipes.docker_options import use_of
from autotune.records import LOCAL

_PINNED = "localhost/autotune-pinned"


def _as_on(host: Host, flag: str, value: str) -> str:
    """Return a docker flag's value as the host's shell would hand it on. sparkrun quotes it."""
    return expanded(re.sub(r"^~(?=[/:])", "${HOME}", value), host) if use_of(flag) == "trial" else value


class _NodeBackend(DockerBackend):
    """One node's Docker and weights. sparkrun mounts the model cache in its own way, whatever the recipe's style."""

    def locations(self, launch: Launch) -> list[WeightsLocation]:
        return super().locations(replace(launch, style="sparkrun"))

    def fetch(self, launch: Launch, location: WeightsLocation, revision: str | None, sink: Sink) -> bool:
        return super().fetch(replace(launch, style="sparkrun"), location, revision, sink)


class SparkrunBackend(_NodeBackend):
    """sparkrun runs on this machine. Each node is also reached directly, for its lock, watchdog and leftovers."""

    def __init__(self, context: HostContext) -> None:
        super().__init__(context)
        self._links = ExitStack()
        others = (name for name in context.options.hosts if name != context.host.name)
        hosts = [self._links.enter_context(open_host(name)) for name in others]
        self._nodes: list[DockerBackend] = [self, *(_NodeBackend(replace(context, host=host)) for host in hosts)]
        self._here = replace(context, host=self._links.enter_context(open_host(LOCAL)))
        self._tags: dict[str, str] = {}

    def nodes(self) -> Sequence[Backend]:
        return self._nodes

    @cached_property
    def _cluster(self) -> Cluster | None:
        """The saved cluster that has these hosts, whose user, interfaces and variables then apply to the trials."""
        return cluster_with([node.context.host.name for node in self._nodes])

    def _name_of(self, node: Backend) -> str:
        host = node.context.host
        return self._cluster.hosts[host.name] if self._cluster else "localhost" if host.is_local else host.name

    def _place(self, count: int | None = None) -> list[str]:
        """Return the options that name the first nodes to sparkrun."""
        hosts = ",".join(map(self._name_of, self._nodes[:count]))
        return ["--hosts", hosts, *(["--cluster", self._cluster.name] if self._cluster else [])]

    def needs(self, launch: Launch) -> Needs:
        needs = super().needs(launch)
        if not shutil.which("sparkrun"):
            needs.faults.append("sparkrun is not on this machine's PATH. Install it: `uv tool install sparkrun`.")
        if launch.nodes > len(self._nodes):
            needs.faults.append(
                f"The recipe needs {launch.nodes} nodes, not {len(self._nodes)}. Give a --host for each, or none "
                "to use sparkrun's default cluster, which `sparkrun cluster create lab --hosts A,B --default` makes."
            )
        names = list(map(self._name_of, self._nodes))
        if len({name.rpartition("@")[0] for name in names}) > 1 or any("://" in name for name in names):
            needs.faults.append("sparkrun takes plain host names. Give each --host a name in your ssh config.")
        cache, own = self._cluster and self._cluster.cache_dir, self.context.host.account["hf_home"]
        if cache and cache.rstrip("/") != own and launch.nodes > 1:
            needs.faults.append(
                f"sparkrun's cluster keeps its models in {cache}, but trials take them from {own}. "
                f"Set HF_HOME={cache} on each node, also for commands that come by ssh."
            )
        return needs

    def differences(self, launch: Launch) -> Iterator[str]:
        head = self._name_of(self)
        for worker in self._nodes[1 : launch.nodes]:
            if not worker.context.host.call(machine.resolves, head):
                yield (
                    f"sparkrun tells the workers to join {head!r}, which {worker.context.host} cannot look up. "
                    "Give the head's address as the first --host, and any user in your ssh config."
                )
            yield from other_image(self, worker, launch.image) if launch.image else ()
            yield from other_weights(self, worker, launch)

    def address(self, launch: Launch) -> str:
        return "127.0.0.1"

    def pin_image(self, reference: str, pinned: Mapping[str, str]) -> str | None:
        """sparkrun swaps its own build for a name that it knows, and cannot be given an id; so the id gets a tag."""
        if (image_id := super().pin_image(reference, pinned)) and (image := self.dockerd.image(image_id)):
            self._tags[image_id] = f"{_PINNED}:{image_id[7:19]}"
            for node in self._nodes:
                if (own := node.dockerd.image(image_id) or node.dockerd.image(reference)) and is_same_image(image, own):
                    with node.dockerd.client() as client:
                        client.api.tag(own["Id"], _PINNED, image_id[7:19])
        return image_id

    def deployment(self, attempt: Attempt) -> Deployment:
        launch, host = attempt.launch, self.context.host
        options = self._place(launch.nodes)
        if all(location.is_whole(location.find(host)) for location in self.locations(launch)):
            options.append("--offline")  # or it would fetch a newer commit than the study's, for this trial alone
        flags = tuple((flag, value and _as_on(host, flag, value)) for flag, value in launch.docker_flags)
        launch = replace(launch, image=self._tags.get(launch.image or "", launch.image), docker_flags=flags)
        attempt = replace(attempt, launch=launch)
        nodes = self._nodes[: launch.nodes]
        return SparkrunDeployment(attempt, nodes, self._here, options, lambda: self._stop(attempt.name, launch.nodes))

    def _stop(self, run: str, count: int | None = None) -> None:
        """By id only: by recipe, or with --all, sparkrun would stop the owner's servers too."""
        with running(self._here, {"argv": ["sparkrun", "stop", cluster_id(run), *self._place(count)]}) as job:
            job.wait(lambda output: None)

    def clean_up(self) -> None:
        remove_orphaned_jobs(self._here)  # first, or a sparkrun that is still launching would start more
        found = self.dockerd.labelled(f"autotune.study={self.context.study_uid}")
        for run in {one["Labels"].get(RUN_LABEL, "") for one in found if self.context.is_orphan(one["Labels"])}:
            self._stop(run)
        for node in self._nodes:
            DockerBackend.clean_up(node)

    def close(self) -> None:
        for node in self._nodes:
            node.dockerd.close()
        self._links.close()
