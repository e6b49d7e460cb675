"""Work inside a container: copying files in, running steps, and following its log."""

from __future__ import annotations

import io
import tarfile
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path, PurePosixPath

from autotune.errors import HostUnavailable
from autotune.hosts.dockerd import Dockerd
from autotune.hosts.job import pauses
from autotune.launchers.backend import HookFailed, Sink

_LARGEST_ZIP_BYTES = 2 << 30
_FLOOD_LINES = 2000  # read in each tenth of a second, so that a flood cannot take the probes' processor
_LAST_LINES = 1000


class ContainerShell:
    """Copies files into a running container, and runs scripts there."""

    def __init__(self, dockerd: Dockerd, container: str) -> None:
        self._dockerd, self._container = dockerd, container

    def copy(self, source: Path, dest: str) -> None:
        """A folder's contents, or one file, into the folder `dest`. Links stay links."""

        def as_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
            entry.uid = entry.gid = 0
            entry.mode |= 0o755 if entry.isdir() or entry.mode & 0o100 or entry.name.endswith(".sh") else 0o644
            return entry

        with tempfile.TemporaryFile() as packed:
            try:
                with tarfile.open(fileobj=packed, mode="w") as archive:
                    for path in sorted(source.iterdir()) if source.is_dir() else [source]:
                        archive.add(path, str(PurePosixPath(dest.lstrip("/"), path.name)), filter=as_root)
            except OSError as error:
                raise HookFailed(f"{source} cannot be read: {error.strerror}") from None
            packed.seek(0)
            with self._dockerd.client() as client:
                client.api.put_archive(self._container, "/", packed)

    def make_folder(self, path: str) -> None:
        """One that every user may enter; its contents are kept if it is already there."""
        entry, packed = tarfile.TarInfo(path.lstrip("/")), io.BytesIO()
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.addfile(entry)
        with self._dockerd.client() as client:
            client.api.put_archive(self._container, "/", packed.getvalue())

    def run_as_root(self, script: str, sink: Sink, check: Callable[[], None]) -> int:
        """The step's exit status. `check` may raise to end the wait."""
        with self._dockerd.client() as client:
            step = client.api.exec_create(self._container, ["bash", "-c", script], user="0")["Id"]
            output = client.api.exec_start(step, stream=True)

            def copy_output() -> None:
                with suppress(HostUnavailable), self._dockerd.client():
                    for data in output:
                        sink(data)

            reader = threading.Thread(target=copy_output, daemon=True)
            reader.start()
            waits = pauses()
            while (state := client.api.exec_inspect(step))["Running"] or state["ExitCode"] is None:
                check()
                time.sleep(next(waits))
            reader.join(2)
            return int(state["ExitCode"])


class LogFollower:
    """Copies a container's log as it comes, and takes it up again after a lost link."""

    def __init__(self, dockerd: Dockerd, container: str, sink: Sink) -> None:
        self._dockerd, self._container, self._sink = dockerd, container, sink
        self._thread: threading.Thread | None = None
        self._last_stamp = b""
        self._finished = False
        self._turn = threading.Lock()

    def keep_following(self) -> None:
        with self._turn:
            if not self._finished and not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._copy, args=(True,), daemon=True)
                self._thread.start()

    def finish(self, *, ended: bool) -> None:
        """Have the last lines in the log, however far behind a flood has left us."""
        with self._turn:
            if self._finished:
                return
            if self._thread and ended:
                self._thread.join(2)
            self._finished = True
            self._copy(follow=False)

    def _copy(self, follow: bool) -> None:
        reached = self._last_stamp
        since = datetime.fromisoformat(f"{reached[:19].decode()}+00:00") if reached else None
        with suppress(HostUnavailable), self._dockerd.client() as client:
            frames = client.api.logs(
                self._container,
                stream=True,
                follow=follow,
                timestamps=True,
                since=since,
                tail="all" if follow else _LAST_LINES,
            )
            for count, frame in enumerate(frames, 1):
                if follow and self._finished:
                    return
                stamp, _, data = frame.partition(b" ")
                if stamp > reached and stamp[:4].isdigit():
                    self._sink(data)
                    self._last_stamp = max(stamp, self._last_stamp)
                if count % _FLOOD_LINES == 0:
                    time.sleep(0.1)


@contextmanager
def mod_folder(path: Path) -> Iterator[Path]:
    """The folder that holds the mod's run.sh; a zip is unpacked for the time."""
    if path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory() as unpacked:
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _LARGEST_ZIP_BYTES:
                    raise zipfile.BadZipFile("it holds more than 2 GiB")
                archive.extractall(unpacked)
        except (OSError, zipfile.BadZipFile) as error:
            raise HookFailed(f"mod {path.name} cannot be unpacked: {error}") from None
        scripts = sorted(Path(unpacked).rglob("run.sh"), key=lambda script: len(script.parts))
        yield scripts[0].parent if scripts else Path(unpacked)
