"""One node's part of a trial: the container that sparkrun starts there, and the server in it."""

from __future__ import annotations

import tarfile
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from docker.errors import APIError, NotFound

from autotune.hosts.dockerd import Dockerd
from autotune.launchers.backend import Ending, Sink
from autotune.launchers.docker.container import ending_of
from autotune.launchers.docker.steps import LogFollower

_SERVER_LOG = "/tmp/sparkrun_serve.log"
_READ_BYTES = 1 << 20
_LONGEST_LOG_BYTES = 64 << 20
_KILLED, _TERMINATED = 137, 143


class Node:
    """The container sleeps or runs Ray. It outlives its server, which runs under `docker exec` and writes to a file.

    With Ray, only the head has a server.
    """

    def __init__(self, dockerd: Dockerd, label: str, sink: Sink) -> None:
        self.container: str | None = None
        self._dockerd, self._label, self._sink = dockerd, label, sink
        self._server: str | None = None  # the id of its `docker exec`
        self._own_log: LogFollower | None = None  # the container's, which is Ray's
        self._offset = 0
        self._reading = threading.Lock()

    def find(self) -> None:
        """Note as much as sparkrun has started here so far."""
        for found in () if self.container else self._dockerd.labelled(self._label):
            self.container = found["Id"]
            self._own_log = LogFollower(self._dockerd, found["Id"], self._sink)
        if self.container and not self._server:
            with self._dockerd.client() as client, suppress(NotFound):
                for step in client.api.inspect_container(self.container)["ExecIDs"] or ():
                    if f"> {_SERVER_LOG}" in " ".join(client.api.exec_inspect(step)["ProcessConfig"]["arguments"]):
                        self._server = step

    def server_ending(self) -> Ending | None:
        """Return how the server ended, if it has been seen to run."""
        if not self._server:
            return None
        with self._dockerd.client() as client:
            try:
                status = client.api.exec_inspect(self._server)["ExitCode"]
            except NotFound:  # Docker forgets it some minutes after its end
                return Ending()
        return None if status is None else Ending(status)

    def ending(self) -> Ending | None:
        """Return None while the node does its part, and if sparkrun never came to it. Ask once sparkrun has ended."""
        if not self.container:
            return None
        server, container = self.server_ending(), ending_of(self._dockerd, self.container)
        if not self._server and self._offset:  # it wrote its log and ended between two looks
            server = Ending()
        if container is None:
            return server
        if container.lost or container.out_of_memory:
            return container
        if server and server.status not in (None, _KILLED):
            return server
        is_stopped = container.status in (_KILLED, _TERMINATED)
        return replace(container, lost="something else stopped its container") if is_stopped else container

    def copy_log(self, *, to_the_end: bool) -> None:
        if not self.container or not self._own_log:
            return
        if to_the_end:
            self._own_log.finish(ended=ending_of(self._dockerd, self.container) is not None)
        else:
            self._own_log.keep_following()
        with self._reading:
            data = self._unread(self.container, to_the_end)
            if not to_the_end and len(data) < _READ_BYTES:  # whole lines, since the nodes share one log
                data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            self._offset += len(data)
            self._sink(data)

    def _unread(self, container: str, to_the_end: bool) -> bytes:
        with self._dockerd.client() as client, suppress(NotFound):
            if not to_the_end:
                with suppress(APIError):  # the container has stopped
                    read = f"tail -c +{self._offset + 1} {_SERVER_LOG} | head -c {_READ_BYTES}"
                    step = client.api.exec_create(container, ["sh", "-c", read], stderr=False)
                    return bytes(client.api.exec_start(str(step["Id"])))
            return _only_file(client.api.get_archive(container, _SERVER_LOG)[0])[self._offset :]
        return b""

    def remove(self) -> None:
        for found in self._dockerd.labelled(self._label):
            self._dockerd.remove(found["Id"])


def _only_file(chunks: Iterable[bytes]) -> bytes:
    with tempfile.TemporaryFile() as packed, suppress(tarfile.TarError):
        for chunk in chunks:
            if packed.tell() > _LONGEST_LOG_BYTES:
                return b""
            packed.write(chunk)
        packed.seek(0)
        with tarfile.open(fileobj=packed) as archive:
            file = archive.extractfile(archive.getmembers()[0])
            return file.read() if file else b""
    return b""
