"""The host's Docker engine, through the SDK: reaching it, its images and its GPU."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.types import DeviceRequest
from urllib3.exceptions import HTTPError

from autotune.errors import HostUnavailable, InputError, ServerDied
from autotune.hosts.agent import containers, machine
from autotune.hosts.host import Host
from autotune.records import Failure

# Whatever the SDK lets through. The errors of requests, on which it is built, are OSErrors.
FAULTS = (DockerException, OSError, HTTPError)
# The engine works, and says that the container cannot be as the recipe asks.
_BAD_REQUEST = re.compile(
    r"(?i)unable to find (user|group)|gathering device information|network \S+ not found|unknown (runtime|capability)"
    r"|invalid (volume|mount|mode|ipc|argument|--security-opt|ulimit|CapAdd)|conflicting options|duplicate mount"
    r"|not a directory|minimum memory limit|range of CPUs|requested CPUs"
)
_CDI_FILES = ["/etc/cdi/nvidia.yaml", "/var/run/cdi/nvidia.yaml", "/etc/cdi/nvidia.json"]


def is_local_tag(reference: str) -> bool:
    """Say whether the image is one that is never pulled.

    A name with no owner, such as eugr's vllm-node, is built on the host; a registry's would be a stranger's.
    """
    return "/" not in reference or reference.startswith(("localhost/", "local/"))


def reason_of(error: BaseException) -> str:
    text = str(error.explanation) if isinstance(error, APIError) and error.explanation else str(error)
    return " ".join(text.split())


@contextmanager
def blaming_the_recipe(scrub: Callable[[str], str]) -> Iterator[None]:
    """Raise ServerDied for a bad request. Waiting would not mend a flag that Docker refuses."""
    try:
        yield
    except APIError as error:
        if not _BAD_REQUEST.search(reason_of(error)):
            raise
        advice = "Correct the recipe's docker flags or its executor_config."
        raise ServerDied(Failure(scrub(f"Docker refused the container: {reason_of(error)}"), advice=advice)) from None


class Dockerd:
    """A host's Docker engine. Connects on first use."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._client: docker.DockerClient | None = None

    @contextmanager
    def client(self) -> Iterator[docker.DockerClient]:
        """Yield the SDK's client. An error of Docker's that leaves the block is the machine's fault."""
        connections = None
        try:
            url = self.host.docker_url()  # which also brings back a dropped link
            connections = self.host.connections
            if not self._client:
                self._client = docker.DockerClient(url) if url else docker.from_env()
            yield self._client
        except APIError as error:
            raise HostUnavailable(f"Docker failed on {self.host}: {reason_of(error)}") from None
        except FAULTS as error:
            reason = reason_of(error) if self.host.is_local else self.host.call(containers.socket_fault) or "no answer"
            if not self.host.is_local and connections not in (None, self.host.connections):
                raise HostUnavailable(f"The link to {self.host} dropped during a call to Docker.") from None
            found = re.search(r"Permission denied|No such file or directory|Connection refused|timed out", reason)
            denied = "Permission denied" in reason
            fix = "Run `sudo usermod -aG docker $USER` and log in again" if denied else "Install or start Docker"
            raise HostUnavailable(
                f"Docker does not answer on {self.host} ({found[0].lower() if found else reason[:200]}). "
                f"{fix}, or use --launcher process."
            ) from None

    def close(self) -> None:
        if self._client:
            self._client.close()

    def image(self, reference: str) -> dict[str, Any] | None:
        with self.client() as client:
            try:
                return dict(client.images.get(reference).attrs)
            except APIError as error:
                if error.is_client_error() or "invalid reference" in reason_of(error):
                    return None
                raise

    def pull(self, reference: str) -> None:
        with self.client() as client:
            try:
                events = client.api.pull(reference, stream=True, decode=True)
                reason = next((str(event["error"]) for event in events if "error" in event), None)
            except APIError as error:
                reason = reason_of(error)
        if reason:
            raise InputError(
                f"The image {reference} is not on {self.host}, and pulling it failed: {reason[:200]}. "
                f"Check its name, or run `docker pull {reference}` there."
            )

    def pin(self, reference: str, pinned: Mapping[str, str]) -> str | None:
        """Return the id to run, or None if the image must be fetched."""
        found, earlier = self.image(reference), pinned.get(reference)
        if not earlier or (found and found["Id"] == earlier):
            return found["Id"] if found else None
        kept = self.image(earlier) is not None
        if not found:
            return earlier if kept else None
        back = f"Run `docker tag {earlier[7:19]} {reference}` there and resume" if kept else "Restore that image"
        raise InputError(
            f"This study was measured on image {earlier[:19]}, but on {self.host} {reference} has changed to "
            f"{found['Id'][:19]}, and trials on two builds cannot be compared. {back}, or start a new study."
        )

    @cached_property
    def gpu_driver(self) -> str | None:
        """Return how the engine is asked for a GPU: "" for --gpus, "cdi", or None if it has none."""
        with self.client() as client:
            info = client.info()
        if "nvidia" in (info.get("Runtimes") or ()) or self.host.call(machine.which, "nvidia-container-runtime-hook"):
            return "" if self.host.gpu else None
        return "cdi" if info.get("CDISpecDirs") and self.host.call(machine.existing, _CDI_FILES) else None

    def gpu_requests(self, wanted: str) -> list[DeviceRequest]:
        """Return what asks the engine for those GPUs. `wanted` is written as for --gpus, or is a CDI name."""
        if self.gpu_driver is None:
            return []
        named = re.search(r"(?:device|gpu)=([\w-]+(?:,(?:\d+|GPU-[\w-]+))*)", wanted)
        ids = named[1].split(",") if named else ["all"]
        if self.gpu_driver == "cdi" or wanted.startswith("nvidia.com/"):
            return [DeviceRequest(driver="cdi", device_ids=[f"nvidia.com/gpu={one}" for one in ids])]
        if ids != ["all"]:
            return [DeviceRequest(device_ids=ids, capabilities=[["gpu"]])]
        return [DeviceRequest(count=int(wanted) if wanted.isdigit() else -1, capabilities=[["gpu"]])]

    def labelled(self, label: str) -> list[dict[str, Any]]:
        with self.client() as client:
            return list(client.api.containers(all=True, filters={"label": label}))

    def remove(self, container: str, grace_s: float = 0) -> None:
        with self.client() as client, suppress(NotFound, ImageNotFound):
            if grace_s:
                client.api.stop(container, timeout=int(grace_s))
            try:
                client.api.remove_container(container, v=True, force=True)
            except APIError as error:
                if "already in progress" not in reason_of(error):
                    raise
                client.api.wait(container, timeout=60, condition="removed")
