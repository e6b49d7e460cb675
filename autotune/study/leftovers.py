"""Remove what a study made on its hosts, when the study is deleted, and say what is kept."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

from autotune.containers.replacement import base_images
from autotune.errors import AutotuneError
from autotune.hosts.agent import machine
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.host import Host, open_host
from autotune.launchers.docker.untrusted import private_cache
from autotune.records import Study, host_name
from autotune.sources.snapshots import remove_snapshots
from autotune.study.machine import host_of, this_machine


def remove_leftovers(study: Study, say: Callable[[str], None]) -> None:
    remove_snapshots(study.sources.values(), study.launch.hosts[0], say, is_its_machine=study.machine == this_machine())
    if not study.launch.untrusted and not study.launch.pause:
        return
    for name in filter(None, (host_of(study, label) for label in study.pins)):
        try:
            with open_host(name) as host:
                _clear(study, host, say)
        except AutotuneError as error:
            say(f"What the study made on {host_name(name)} may still be there: {error}")


def _clear(study: Study, host: Host, say: Callable[[str], None]) -> None:
    folder = private_cache(host, study.uid)
    if study.launch.untrusted and not host.call(machine.remove_folder, folder):
        say(f"Kept the compiled kernels in {folder} on {host}, which this user cannot remove.")
    with closing(Dockerd(host)) as dockerd:
        for container in study.launch.pause:
            for image in base_images(dockerd, container):
                say(f"Kept the image {image} on {host}, which {container} was brought back on after a pause.")
