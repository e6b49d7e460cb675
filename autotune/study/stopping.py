"""Stop a study from another terminal, and delete one."""

from __future__ import annotations

import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from autotune.errors import AutotuneError, InputError
from autotune.hosts.host import open_host
from autotune.launchers import clean_up
from autotune.records import Study
from autotune.store import StoredStudy
from autotune.store.home import state_folder
from autotune.study import unattended
from autotune.study.leftovers import remove_leftovers
from autotune.study.loop import settle_lost_trials
from autotune.study.machine import host_of

_WIND_DOWN_S = 60.0  # for a worker to remove its server and record its trial, before it is killed
_KILLED_S = 5.0
_LOOK_S = 0.1


def stop(stored: StoredStudy, say: Callable[[str], None]) -> bool:
    """End every worker and remove what any of them left. Returns whether one was running."""
    workers = stored.live_workers()
    for worker in workers:
        stored.ask_to_stop(worker)
    _signal_local_workers(stored, signal.SIGTERM)
    if not _all_gone(stored, _WIND_DOWN_S):
        _signal_local_workers(stored, signal.SIGKILL)
        if not _all_gone(stored, _KILLED_S):
            hosts = ", ".join(worker.host for worker in stored.live_workers())
            raise AutotuneError(f"The worker for {hosts} has not stopped yet. End it on the machine where it runs.")
    tidy_up(stored, say, has_stopped_a_run=bool(workers))
    return bool(workers)


def delete(stored: StoredStudy, say: Callable[[str], None], *, regardless: bool) -> None:
    """Delete a study that is not running; with `regardless`, even if a paused container does not come back."""
    if stored.live_workers():
        raise InputError(f"Study {stored.name} is running. End it first with `autotune study stop {stored.name}`.")
    stored.check_writable()
    try:
        _settle_trials(stored, say)
    except AutotuneError as error:
        say(f"The server of an interrupted trial may still be there: {error}")
    try:
        unattended.settle(stored, say)
    except AutotuneError as error:
        if not regardless:
            raise AutotuneError(
                f"{error} Only this study knows how to start it; --yes deletes it all the same."
            ) from None
    remove_leftovers(stored.header, say)
    stored.delete()
    shutil.rmtree(stored.folder, ignore_errors=True)


def _signal_local_workers(stored: StoredStudy, number: int) -> None:
    """Signal the workers on this machine.

    A local worker is alive by its lock, so its process id has not been reused.
    """
    for pid in {worker.pid for worker in stored.live_workers() if worker.is_local(stored.folder)}:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _all_gone(stored: StoredStudy, within_s: float) -> bool:
    deadline = time.monotonic() + within_s
    while stored.live_workers():
        if time.monotonic() > deadline:
            return False
        time.sleep(_LOOK_S)
    return True


def tidy_up(stored: StoredStudy, say: Callable[[str], None], *, has_stopped_a_run: bool = False) -> None:
    """Do what a killed worker could not: remove its server, record its trial, and hand the host back."""
    try:
        _settle_trials(stored, say)
    finally:
        unattended.settle(stored, say, repeats_report=has_stopped_a_run)


def _settle_trials(stored: StoredStudy, say: Callable[[str], None]) -> None:
    study = stored.load()
    for label in dict.fromkeys(trial.host for trial in stored.lost(study)):
        if (host := host_of(study, label)) is None:
            say(f"A trial was lost on {label}, another machine. Run `autotune study stop` there to remove its server.")
            continue
        for suspect in settle_lost_trials(stored, label, partial(_recover, study, host)):
            say(f"Trial {suspect.number}: {suspect.cause}.")


def _recover(study: Study, name: str) -> str | None:
    with open_host(name) as host:
        clean_up(host, study.launch, study_uid=study.uid, state_dir=state_folder(study))
        return host.boot_id()
