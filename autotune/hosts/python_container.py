"""Runs the host's own Python in a container, so that autotune's helpers need no image from a registry."""

from __future__ import annotations

import io
import tarfile

from autotune.hosts.agent import machine
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.host import Host

_EMPTY_IMAGE = "autotune-relay:empty"
_SYSTEM_PATHS = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"]


def empty_image(dockerd: Dockerd) -> str:
    """Return the name of an image with no files, which is made if the host lacks it."""
    if not dockerd.image(_EMPTY_IMAGE):
        nothing = io.BytesIO()
        tarfile.open(fileobj=nothing, mode="w").close()
        with dockerd.client() as client:
            client.api.import_image_from_data(nothing.getvalue(), *_EMPTY_IMAGE.split(":"))
    return _EMPTY_IMAGE


def python_paths(host: Host) -> list[str]:
    """Return what must be mounted, each at its own path, for the host's Python to run."""
    return host.call(machine.existing, list(dict.fromkeys([*_SYSTEM_PATHS, host.account["python_prefix"]])))
