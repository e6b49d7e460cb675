"""Asks the owner before a study runs a recipe's shell on the host, mounts their files, or stops their server again."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from autotune.containers.containers import find_container, open_docker
from autotune.errors import InputError
from autotune.files import write_text
from autotune.hosts.host import open_host
from autotune.launch import Launch
from autotune.launchers.host_access import host_access
from autotune.launchers.launcher import enter_first_folder
from autotune.records import LaunchOptions, Study
from autotune.sources.notes import CONTAINER
from autotune.space import RECIPE
from autotune.store import home
from autotune.store.home import state_folder
from autotune.study.setup import distinct_launches, launch_of


@dataclass(frozen=True)
class Consent:
    """How the owner agrees. It is no option of the study's, so that a study file cannot agree for them."""

    is_given: bool = False  # by --yes
    ask: Callable[[str], bool] | None = None  # None without a terminal
    typed_on_end: bool = False  # whether --on-end came from the command line, which needs no question

    def to_host_access(self, study: Study, on_end: str | None = None) -> None:
        """Raise InputError unless the owner agrees to the steps, now or earlier. `on_end` is the unmasked command."""
        wanted = dict(_host_access(study))
        if on_end and not self.typed_on_end:
            wanted[_digest(on_end)] = [f"runs on this machine, when the study ends: {study.launch.on_end}"]
        folder = home() / "agreed"
        new = {digest: steps for digest, steps in wanted.items() if not (folder / digest).exists()}
        if new and not self.is_given:
            lines = dict.fromkeys(step.strip().replace("\n", "\n      ") for steps in new.values() for step in steps)
            listing = "".join(f"\n  - {line}" for line in lines)
            request = f"This study reaches outside its container, with your rights. It{listing}\n"
            if not self.ask:
                raise InputError(f"{request}Nothing has run. If you trust these steps, add --yes.")
            if not self.ask(f"{request}Go on?"):
                raise InputError("Nothing has run. Take those steps out of the file, or add --untrusted.")
        for digest in new:
            folder.mkdir(parents=True, exist_ok=True)
            write_text(folder / digest, "")

    def to_pausing_again(self, options: LaunchOptions) -> None:
        """On a terminal, raise InputError unless the owner agrees that their running containers are stopped."""
        if self.is_given or not self.ask or not options.pause:
            return
        running = []
        for host in options.hosts:
            with open_docker(host) as dockerd:
                found = filter(None, (find_container(dockerd, name) for name in options.pause))
                running += [str(container) for container in found if container.is_running]
        if running and not self.ask(f"This stops {', '.join(running)} again, until the study ends. Go on?"):
            raise InputError("Nothing was stopped.")


def _host_access(study: Study) -> Iterator[tuple[str, list[str]]]:
    """Yield the steps of each launch with their digest. It covers the image, which is who gets the mounts."""
    launches = _from_files(study)
    for name in study.launch.hosts if launches else ():
        with open_host(name) as host:
            enter_first_folder(host, state_folder(study))
            for launch in launches:
                if steps := host_access(host, launch, study.launch):
                    yield _digest([steps, launch.image]), steps


def _from_files(study: Study) -> list[Launch]:
    """Return the launches other than those of the owner's own containers, which run already."""
    labels = [label for label, source in study.sources.items() if not source.origin.startswith(CONTAINER)]
    if study.is_comparison:
        return [launch_of(study, {RECIPE: label}) for label in labels]
    return distinct_launches(study) if labels else []


def _digest(steps: object) -> str:
    return hashlib.sha256(json.dumps(steps).encode()).hexdigest()
