"""One trial under sparkrun, on all of its nodes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import yaml

from autotune.errors import HostUnavailable
from autotune.hosts.context import HostContext
from autotune.hosts.job import Job
from autotune.launchers import caches, shell
from autotune.launchers.backend import Attempt, Deployment, Ending, HookFailed, Sink
from autotune.launchers.docker.backend import DockerBackend
from autotune.launchers.docker.container import RUN_LABEL
from autotune.launchers.docker.steps import ContainerShell
from autotune.launchers.sparkrun.node import Node
from autotune.launchers.sparkrun.recipe import docker_arguments, trial_recipe

# The file holds the secrets. It is private, and lies in the job's folder so that it goes with the job.
_RUN = 'f="/tmp/autotune-$UID/$AUTOTUNE_JOB/trial.yaml"; printf %s "$RECIPE" > "$f"; unset RECIPE; '
_RUN += 'exec sparkrun run "$f" "$@"'
_OPTIONS = (
    *("--no-ready-wait", "--no-rm", "--no-sync-tuning", "--trust"),
    "--scheduler=greedy",  # which makes the first host the head, whatever its load
    "--no-dashboard",  # Ray's takes jobs from anyone on the network
)


def cluster_id(run: str) -> str:
    """Chosen by us, so that it is known before sparkrun has started anything."""
    digest = hashlib.sha256(run.encode()).hexdigest()
    return f"sparkrun_{digest[:16]}_{digest[16:28]}"


class _ServerEnded(Exception):
    """The head's server has ended, and sparkrun would go on waiting for it for two minutes."""


class SparkrunDeployment(Deployment):
    """The containers that one `sparkrun run` starts, with a watchdog on each node."""

    def __init__(
        self,
        attempt: Attempt,
        hosts: Sequence[DockerBackend],
        here: HostContext,
        options: Sequence[str],
        stop: Callable[[], None],
    ) -> None:
        """sparkrun runs `here`, with these further options. `stop` has it stop the trial and forget it."""
        super().__init__(hosts[0].context, attempt)
        self._hosts, self._here, self._options, self._stop = hosts, here, options, stop
        self._label = f"{RUN_LABEL}={attempt.name}"
        self._sparkrun = Job(here, f"{attempt.name}-sparkrun")
        sinks: list[Sink] = [attempt.log.feed]
        sinks += [partial(attempt.log.feed_from_worker, rank) for rank in range(1, len(hosts))]
        self._nodes = [Node(host.dockerd, self._label, sink) for host, sink in zip(hosts, sinks, strict=True)]
        self._failed = False

    def jobs(self) -> list[Job]:
        return [Job(host.context, self.attempt.name) for host in self._hosts]

    def start(self) -> None:
        for rank, job in enumerate(self.jobs()):
            job.start({"label": self._label, "floor": self.memory_floor()})
            if rank:
                self.attempt.log.note(f"Worker {rank} is {job.host}.")
        self._start_sparkrun()
        status: int | None = 1
        with suppress(_ServerEnded):
            status = self._sparkrun.wait(self.attempt.log.feed, self._check)
        self._sparkrun.remove()
        for node in self._nodes:
            node.find()
        if status is None:
            raise HostUnavailable("sparkrun was killed while it launched the trial.")
        if not status and not self._nodes[0].container:
            raise HookFailed(f"sparkrun started nothing on {self.context.host}")
        self._failed = bool(status)  # it also fails when a server dies in its first seconds

    def _start_sparkrun(self) -> None:
        attempt, launch = self.attempt, self.attempt.launch
        env = shell.environment(self.context, launch)
        env |= caches.compiler_limit(env)
        # Before the server's words and not around them, since sparkrun edits those.
        launch = replace(launch, shell_before=caches.script_for(attempt.cache_folder) + launch.shell_before)
        recipe = yaml.safe_dump(trial_recipe(launch, name=attempt.name, port=attempt.port, env=env), sort_keys=False)
        argv = ["bash", "-c", _RUN, "sparkrun", *self._options, *_OPTIONS, "--container-name", cluster_id(attempt.name)]
        argv += [f"--label={key}={value}" for key, value in self.context.owner.items()] + [f"--label={self._label}"]
        argv += docker_arguments(launch)
        argv += [] if launch.style == "sparkrun" else ["--rootful"]
        self._sparkrun.start({"argv": argv, "env": {"RECIPE": recipe}, "hidden": shell.hidden_values(self._here, env)})

    def _check(self) -> None:
        self.attempt.check()
        for node in self._nodes:
            node.find()
        if self._nodes[0].server_ending():
            raise _ServerEnded

    def copy_log(self, *, to_the_end: bool = False) -> None:
        for node in self._nodes:
            node.copy_log(to_the_end=to_the_end)

    def endings(self) -> list[Ending | None]:
        endings = [node.ending() for node in self._nodes]
        return [Ending(), *endings[1:]] if self._failed and not any(endings) else endings

    def ending(self) -> Ending | None:
        return next(filter(None, self.endings()), None)

    def run_beside(self, script: str) -> int | None:
        head = ContainerShell(self._hosts[0].dockerd, self._nodes[0].container or "")
        return head.run_as_root(script, self.attempt.log.feed, self.attempt.check)

    def remove(self, grace_s: float) -> None:
        self._sparkrun.remove()
        with ExitStack() as steps:  # so that a node that is lost keeps no other from being cleared
            for node, job in reversed(list(zip(self._nodes, self.jobs(), strict=True))):
                job.host.leased_jobs.discard(job.name)  # then its watchdog clears a node that cannot be reached
                steps.callback(_clear, node, job)
            if grace_s:
                self._stop()


def _clear(node: Node, job: Job) -> None:
    node.remove()
    job.remove()
