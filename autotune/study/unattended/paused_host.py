"""Pauses the owner's containers on one host for a study, holds the pause, and starts them again."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from urllib.parse import quote, unquote

import filelock

from autotune.containers import pausing
from autotune.containers.containers import find_container, open_docker
from autotune.containers.guard import guarded_pause, remove_guard, start_guard
from autotune.errors import AutotuneError, HostUnavailable
from autotune.files import write_text
from autotune.hosts import host as hosts
from autotune.hosts.agent import guard, lease
from autotune.hosts.agent.guard import Pause
from autotune.hosts.dockerd import Dockerd
from autotune.launchers.interrupts import uninterrupted
from autotune.records import LOCAL
from autotune.report.wording import duration
from autotune.store import StoredStudy
from autotune.study.deadline import has_passed, interrupted_by
from autotune.study.unattended.on_end import unattended_folder

# A run whose last worker has just ended begins to restore the containers within this time.
_WIND_DOWN_S = 10.0


@dataclass
class _Entry:
    """A container that the study has paused, and has not seen answer since."""

    pause: Pause
    has_failed: bool = False  # whether an attempt to start it has failed, so that another is due


class PausedHost:
    """What one study has paused on one host. The list is saved before anything stops, so a kill loses none of it."""

    def __init__(self, stored: StoredStudy, host: str, say: Callable[[str], None]) -> None:
        self._stored, self._host, self._say = stored, host, say
        self._folder = unattended_folder(stored) / "hosts" / quote(host, safe="")
        self._list, self._report = self._folder / "paused.json", self._folder / "restored.txt"
        self._lock = filelock.FileLock(self._folder / "lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Tell other commands on this machine that a run is using the host."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._report.unlink(missing_ok=True)
            yield

    @contextmanager
    def taken_over(self, *, repeats_report: bool) -> Iterator[bool]:
        """Wait for a run that is restoring the containers, and yield False if one is still using the host."""
        while not self._acquire():
            if not self._report.exists():
                yield False
                return
        try:
            with suppress(FileNotFoundError):
                if repeats_report:
                    for line in self._report.read_text(encoding="utf-8").splitlines():
                        self._say(line)
                self._report.unlink()
            yield True
            self._report.unlink(missing_ok=True)
        finally:
            self._lock.release()

    def _acquire(self) -> bool:
        with suppress(filelock.Timeout):
            self._lock.acquire(timeout=_WIND_DOWN_S)
        return self._lock.is_locked

    def still_paused(self) -> list[str]:
        """Return the containers that are down although no run is using the host, as just after a kill."""
        if not (entries := self._read()):
            return []
        with (
            suppress(filelock.Timeout, HostUnavailable),
            self._lock.acquire(blocking=False),
            open_docker(self._host) as dockerd,
        ):
            return [self._called(name) for name, entry in entries.items() if self._is_due(dockerd, entry)]
        return []

    @contextmanager
    def guarded(self, names: Sequence[str]) -> Iterator[Callable[[], None]]:
        """Keep the containers' guards waiting, and yield what stops them. A pause that fails interrupts the block."""
        if not names:
            yield lambda: None
            return
        held: dict[str, Pause] = {}
        with (
            open_docker(self._host) as dockerd,
            ExitStack() as afterwards,
            interrupted_by(lambda: self._renew(dockerd, tuple(held.values()), afterwards)),
        ):
            self._guard_all(dockerd, names, held)

            def stop() -> None:
                for pause in tuple(held.values()):
                    pausing.stop(dockerd, pause)

            yield stop

    def _guard_all(self, dockerd: Dockerd, names: Sequence[str], held: dict[str, Pause]) -> None:
        """Make each container ready to come back, and start its guard. Its lease is renewed once it is in `held`."""
        prepared: list[Pause] = []
        try:
            for name in dict.fromkeys(_own_name(dockerd, given) for given in names):
                if pause := self._take_over(dockerd, name):
                    self._write(self._read() | {name: _Entry(pause)})
                elif pause := self._prepare(dockerd, name):
                    prepared.append(pause)
                else:
                    continue
                held[name] = pause
                start_guard(dockerd, pause)
            self._write(self._read() | {pause["name"]: _Entry(pause) for pause in prepared})
        except BaseException:
            for pause in prepared:
                held.pop(pause["name"], None)
                self._forget(dockerd, pause)
                dockerd.host.call(guard.discard_replacements, pause, pause["id"])
            raise

    def _prepare(self, dockerd: Dockerd, name: str) -> Pause | None:
        container = find_container(dockerd, name)
        if not container:
            return None
        if not container.is_running:
            self._say(f"{container} is not running, so it is neither stopped nor started afterwards.")
            return None
        self._say(f"Pausing {container}. It is started again when the study ends.")
        pause = pausing.prepare(container)
        self._take_lease(dockerd, pause)
        return pause

    def _take_over(self, dockerd: Dockerd, name: str) -> Pause | None:
        """Return the pause of that container that a killed run, of this study or another, has left in force."""
        entry = self._read().get(name)
        pause = guarded_pause(dockerd, name) or (entry.pause if entry else None)
        if not pause:
            return None
        if pause.get("swap"):
            raise AutotuneError(
                f"`autotune study apply` was interrupted while it replaced {self._called(name)}. Its guard brings the "
                "container back within a minute. Then run `autotune study resume`."
            )
        self._take_lease(dockerd, pause)
        container = find_container(dockerd, name)
        failed_to_start = entry and entry.has_failed and container and not container.is_running
        if failed_to_start or dockerd.host.call(guard.is_paused, pause):
            return pause
        self._forget(dockerd, pause)
        return None

    def _take_lease(self, dockerd: Dockerd, pause: Pause) -> None:
        dockerd.host.call(guard.take, pause["folder"], self._stored.header.uid, self._lease_s())

    def _lease_s(self) -> float:
        """Return how long the guard is to wait for the next renewal, which is never past --until."""
        until = self._stored.header.goal.until
        return min(hosts.LEASE_S, until - time.time()) if until else hosts.LEASE_S

    def _renew(self, dockerd: Dockerd, pauses: Sequence[Pause], afterwards: ExitStack) -> AutotuneError | None:
        """Renew the leases, and return the error that ends the study if one of the pauses no longer holds."""
        for pause in pauses:
            with suppress(HostUnavailable):  # the study waits for the link; the guard decides for how long
                dockerd.host.call(lease.renew, f"{pause['folder']}/lease", self._lease_s())
                status, called = dockerd.host.call(guard.status, pause), self._called(pause["name"])
                if status == "restarted":
                    # Only once the workers have stopped, or one might boot another trial meanwhile.
                    afterwards.callback(self._forget, dockerd, pause)
                    afterwards.callback(dockerd.host.call, guard.give_way, pause)
                    return pausing.restarted_error(dockerd, pause, called)
                if status == "expired" and not has_passed(self._stored.header.goal):
                    return AutotuneError(
                        f"{dockerd.host} restarted or heard nothing from this study for {hosts.LEASE_S:g} s, so the "
                        f"pause of {called} has ended. Finished trials are kept; go on with `autotune study resume`."
                    )
        return None

    @contextmanager
    def restoring(self, left_down: list[str]) -> Iterator[None]:
        """Start the containers, and after the block wait until they answer. Those that do not go to `left_down`."""
        if not (entries := self._read()):
            yield
            return
        with suppress(OSError):  # a full disk must not keep the owner's server down
            self._report.touch()
        began = time.monotonic()
        with open_docker(self._host) as dockerd:
            started: list[tuple[Pause, str | None]] = []
            for entry in entries.values():
                with self._reporting(entry.pause):
                    started += self._start(dockerd, entry)
            yield
            for pause, exec_id in started:
                with self._reporting(pause):
                    address = pausing.wait_for_answer(dockerd, pause, exec_id)
                    called, took = self._called(pause["name"]), duration(time.monotonic() - began)
                    if address:
                        self._announce(f"{called} answers again at {address}, after {took}.")
                    else:
                        self._announce(f"{called} is running again. It answered at no port before the pause.")
                    self._forget(dockerd, pause)
        left_down += self._read()

    def _is_due(self, dockerd: Dockerd, entry: _Entry) -> bool:
        """Say whether it is for this study to start it. One that has run since may have been stopped on purpose."""
        if holder := dockerd.host.call(guard.holder, entry.pause["folder"]):
            return holder == self._stored.header.uid
        return entry.has_failed or dockerd.host.call(guard.is_paused, entry.pause)

    def _start(self, dockerd: Dockerd, entry: _Entry) -> list[tuple[Pause, str | None]]:
        """Return what is to be waited for: the pause, with the id of its server's `docker exec`, or nothing."""
        pause, called = entry.pause, self._called(entry.pause["name"])
        if self._is_due(dockerd, entry):
            self._say(f"Starting {called} again.")
            return [(pause, dockerd.host.call(guard.restore, pause))]
        container = find_container(dockerd, pause["name"])
        if container and container.is_running:
            dockerd.host.call(guard.wait_until_restored, pause["folder"])
            return [(pause, None)]
        self._announce(f"{called} is left as it is: it has been stopped, paused or removed since this study ran.")
        self._drop(pause)
        return []

    def _forget(self, dockerd: Dockerd, pause: Pause) -> None:
        remove_guard(dockerd, pause)
        if (container := find_container(dockerd, pause["name"])) and container.is_running:
            container.remove_restart_note()
        self._drop(pause)

    def _drop(self, pause: Pause) -> None:
        with suppress(AutotuneError):
            self._write({name: entry for name, entry in self._read().items() if name != pause["name"]})

    @contextmanager
    def _reporting(self, pause: Pause) -> Iterator[None]:
        called = self._called(pause["name"])
        try:
            yield
        except HostUnavailable as error:
            self._announce(f"{called} has NOT come back yet: {str(error).rstrip('.')}. Its guard goes on trying.")
        except AutotuneError as error:
            self._announce(f"{called} did NOT come back: {str(error).rstrip('.')}.")
            with suppress(AutotuneError):
                self._write(self._read() | {pause["name"]: _Entry(pause, has_failed=True)})

    def _announce(self, line: str) -> None:
        self._say(line)
        with suppress(OSError), self._report.open("a", encoding="utf-8") as report:
            print(line, file=report)

    def _called(self, name: str) -> str:
        return name if self._host == LOCAL else f"{name} on {self._host}"

    def _read(self) -> dict[str, _Entry]:
        saved = json.loads(self._list.read_bytes()) if self._list.exists() else {}
        return {name: _Entry(**fields) for name, fields in saved.items()}

    def _write(self, entries: dict[str, _Entry]) -> None:
        if entries:
            write_text(self._list, json.dumps({name: asdict(entry) for name, entry in entries.items()}))
        else:
            self._list.unlink(missing_ok=True)


def restore(paused: Sequence[PausedHost]) -> list[str]:
    """Start the containers of all hosts before any is waited for, since a cluster's head answers only with its workers.

    Return the names of those that did not come back.
    """
    left_down: list[str] = []
    # Starting takes seconds, and is what whoever presses Ctrl-C wants too. The waiting can be interrupted.
    with ExitStack() as waits, uninterrupted():
        for host in paused:
            waits.enter_context(host.restoring(left_down))
    return left_down


def _own_name(dockerd: Dockerd, name_or_id: str) -> str:
    container = find_container(dockerd, name_or_id)
    return container.name if container else name_or_id


def paused_hosts(stored: StoredStudy, say: Callable[[str], None]) -> list[PausedHost]:
    """Return every host on which this machine has run the study."""
    folders = sorted(unattended_folder(stored).glob("hosts/*"))
    return [PausedHost(stored, unquote(folder.name), say) for folder in folders]
