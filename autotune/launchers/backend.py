"""What differs between the docker, process and sparkrun launchers."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from autotune.engines import engine_for
from autotune.hosts.agent import machine
from autotune.hosts.agent.watchdog import Floor
from autotune.hosts.context import HostContext
from autotune.hosts.job import Job, remove_orphaned_jobs, running
from autotune.launch import Launch
from autotune.launchers.checkpoints import FETCH_SCRIPT, WeightsLocation
from autotune.launchers.log import Log
from autotune.records import LaunchOptions

GRACE_S = 10  # between asking a server to stop and killing it
Sink = Callable[[bytes], None]


@dataclass(frozen=True)
class Attempt:
    """One boot."""

    name: str
    launch: Launch  # with the trial's own address, and its image and revisions pinned
    port: int
    cache_folder: str | None  # a compile cache apart from the owner's
    log: Log
    check: Callable[[], None]  # raises when it is time to give up


@dataclass(frozen=True)
class Ending:
    """How a server ended."""

    status: int | None = None
    out_of_memory: bool = False
    lost: str | None = None  # how it ended, if something other than the server or autotune ended it


@dataclass
class Needs:
    """What a launch lacks on a host, each as a sentence with its fix."""

    faults: list[str] = field(default_factory=list)  # these stop a study
    fetches: list[str] = field(default_factory=list)  # a study gets these for itself, or goes without


class HookFailed(Exception):
    """A mod or another step around the server failed. Its output is in the log."""


class Deployment(ABC):
    """The processes and containers of one boot. `remove` works at any moment, from any thread, and more than once."""

    def __init__(self, context: HostContext, attempt: Attempt) -> None:
        self.context, self.attempt = context, attempt
        self.job = Job(context, attempt.name)  # its watchdog

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def copy_log(self, *, to_the_end: bool = False) -> None: ...

    @abstractmethod
    def ending(self) -> Ending | None:
        """None while it runs."""

    @abstractmethod
    def run_beside(self, script: str) -> int | None:
        """Run a `post_exec` step where the server runs, and give its exit status."""

    @abstractmethod
    def remove(self, grace_s: float) -> None: ...

    def memory_floor(self) -> Floor:
        """Return the watchdog's floor. One that the user chose holds for every server."""
        launch, floor_gib = self.attempt.launch, self.context.options.memory_floor_gib
        is_default = floor_gib == LaunchOptions.memory_floor_gib
        margin_gib = engine_for(launch.engine).memory_margin_gib(launch) if is_default else None
        return Floor(gib=floor_gib, sized_gib=min(floor_gib, margin_gib / 2) if margin_gib else floor_gib)

    def jobs(self) -> list[Job]:
        """Return each node's watchdog, the head's first."""
        return [self.job]

    def endings(self) -> list[Ending | None]:
        """Return the ending on each node, in the same order."""
        return [self.ending()]


class Backend(ABC):
    """One way of starting servers: in Docker, as a process, or through sparkrun."""

    def __init__(self, context: HostContext) -> None:
        self.context = context

    @abstractmethod
    def needs(self, launch: Launch) -> Needs:
        """Other than weights. Boots and fetches nothing."""

    @abstractmethod
    def locations(self, launch: Launch) -> list[WeightsLocation]: ...

    @abstractmethod
    def deployment(self, attempt: Attempt) -> Deployment: ...

    @abstractmethod
    def contents(self, launch: Launch) -> dict[str, str]:
        """A digest of each thing outside an image that makes the server what it is, by a name for a message."""

    @abstractmethod
    def keeps_offline(self, launch: Launch) -> bool:
        """Whether the server takes its models from the cache, and never asks the hub."""

    def nodes(self) -> Sequence[Backend]:
        """Every host that a trial may use, the head first. A launch takes as many as it needs."""
        return (self,)

    def differences(self, launch: Launch) -> Iterable[str]:
        """Say, with the fix, in what another node is unfit to serve this together with the head."""
        return ()

    def address(self, launch: Launch) -> str:
        """What the server is told to listen on."""
        return "127.0.0.1"

    def pin_image(self, reference: str, pinned: Mapping[str, str]) -> str | None:
        return None

    def clean_up(self) -> None:
        remove_orphaned_jobs(self.context)

    def close(self) -> None:  # noqa: B027 - only some hold anything
        pass

    def fetch(self, launch: Launch, location: WeightsLocation, revision: str | None, sink: Sink) -> bool:
        """With whichever Python of the host has huggingface_hub."""
        for python in self.context.host.call(machine.pythons, launch.argv[0]):
            argv = [python, "-c", FETCH_SCRIPT, *fetch_arguments(location, revision, location.host_path or "")]
            with running(self.context, {"argv": argv, "env": hub_variables(self.context)}) as job:
                if job.wait(sink) == 0:
                    return True
        return False


def fetch_arguments(location: WeightsLocation, revision: str | None, folder: str) -> list[str]:
    return [location.repository or "", revision or "", location.quant or "", folder.rpartition("/")[0]]


def hub_variables(context: HostContext) -> dict[str, str]:
    names = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_DISABLE_XET")
    found = {name: context.secrets.get(name) or os.environ.get(name) for name in names}
    return {"HF_HUB_OFFLINE": "0"} | {name: value for name, value in found.items() if value}
