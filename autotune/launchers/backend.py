"""What differs between the docker, process and sparkrun launchers."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from autotune.hosts.agent import machine
from autotune.hosts.job import Job, Site, remove_orphaned_jobs, running
from autotune.launchers.checkpoints import FETCH_SCRIPT, Place
from autotune.launchers.log import Log
from autotune.recipes.launch import Launch

GRACE_S = 10  # between asking a server to stop and killing it
Sink = Callable[[bytes], None]


@dataclass(frozen=True)
class Attempt:
    """One boot."""

    name: str
    launch: Launch  # with the trial's own address, and its image and revisions pinned
    port: int
    cache_key: str
    log: Log
    check: Callable[[], None]  # raises when it is time to give up


@dataclass(frozen=True)
class Ending:
    status: int | None = None
    out_of_memory: bool = False
    lost: str | None = None  # how it ended, if something other than the server or autotune ended it


@dataclass
class Needs:
    faults: list[str] = field(default_factory=list)  # these stop a study
    fetches: list[str] = field(default_factory=list)  # a study gets these for itself


class HookFailed(Exception):
    """A mod or another step around the server failed. Its output is in the log."""


class Run(ABC):
    """One server. `remove` works at any moment, from any thread, and more than once."""

    def __init__(self, site: Site, attempt: Attempt) -> None:
        self.site, self.attempt = site, attempt
        self.job = Job(site, attempt.name)  # its watchdog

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

    def jobs(self) -> list[Job]:
        return [self.job]


class Backend(ABC):
    def __init__(self, site: Site) -> None:
        self.site = site

    @abstractmethod
    def needs(self, launch: Launch) -> Needs:
        """Other than weights. Boots and fetches nothing."""

    @abstractmethod
    def places(self, launch: Launch) -> list[Place]: ...

    @abstractmethod
    def run(self, attempt: Attempt) -> Run: ...

    def sites(self) -> Sequence[Site]:
        """Every host that a trial uses."""
        return (self.site,)

    def address(self, launch: Launch) -> str:
        """What the server is told to listen on."""
        return "127.0.0.1"

    def pin_image(self, reference: str, pinned: Mapping[str, str]) -> str | None:
        return None

    def clean_up(self) -> None:
        remove_orphaned_jobs(self.site)

    def close(self) -> None:  # noqa: B027 - only some hold anything
        pass

    def fetch(self, launch: Launch, place: Place, revision: str | None, sink: Sink) -> bool:
        """With whichever Python of the host has huggingface_hub."""
        for python in self.site.host.call(machine.pythons, launch.argv[0]):
            argv = [python, "-c", FETCH_SCRIPT, *fetch_arguments(place, revision, place.outside or "")]
            with running(self.site, {"argv": argv, "env": hub_variables(self.site)}) as job:
                if job.wait(sink) == 0:
                    return True
        return False


def fetch_arguments(place: Place, revision: str | None, folder: str) -> list[str]:
    return [place.repository or "", revision or "", place.quant or "", folder.rpartition("/")[0]]


def hub_variables(site: Site) -> dict[str, str]:
    names = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_DISABLE_XET")
    found = {name: site.secrets.get(name) or os.environ.get(name) for name in names}
    return {"HF_HUB_OFFLINE": "0"} | {name: value for name, value in found.items() if value}
