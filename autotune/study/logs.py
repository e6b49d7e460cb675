"""A trial's server log, as it stands or as it grows."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from autotune.errors import InputError
from autotune.records import Study, host_name
from autotune.store import StoredStudy

_LOOK_S = 0.5  # prompt enough to read along, and light on a host that is being timed


def log_lines(
    stored: StoredStudy, trial: int | None, *, follow: bool, announce: Callable[[str], None]
) -> Iterator[str]:
    """Of that trial, or of the latest. Following ends with that trial, or else goes from each on to the next."""
    study = stored.load()
    if trial is not None and not 0 <= trial < len(study.trials):
        known = f"Its trials are 0 to {len(study.trials) - 1}." if study.trials else "It has none yet."
        raise InputError(f"--trial: {study.name} has no trial {trial}. {known}")
    number = trial if trial is not None else max(0, len(study.trials) - 1)
    if not follow or study.state != "running":
        announce(f"Trial {number}: {stored.log_file(number)}")
        _refuse_a_missing_log(stored, study, number)
        yield from _lines(stored.log_file(number), lambda: False)
        return

    def may_grow() -> bool:
        now = stored.load()
        return now.state == "running" and (number >= len(now.trials) or now.trials[number].outcome is None)

    while True:
        announce(f"Trial {number}: {stored.log_file(number)}")
        yield from _lines(stored.log_file(number), may_grow)
        number += 1
        if trial is not None or not _begins(stored, number):
            return


def _refuse_a_missing_log(stored: StoredStudy, study: Study, number: int) -> None:
    if number >= len(study.trials):
        raise InputError(f"{study.name} has booted nothing yet, so it has no log.")
    trial = study.trials[number]
    if trial.outcome and not stored.log_file(number).is_file():
        raise InputError(
            f"The log of trial {number}, which ran on {host_name(trial.host)}, is not here. A log stays in the "
            "home folder of the autotune that ran its trial; run this command there."
        )


def _begins(stored: StoredStudy, number: int) -> bool:
    """Wait until there is such a trial, or the study has ended without it."""
    while True:
        study = stored.load()
        if number < len(study.trials) or study.state != "running":
            return number < len(study.trials)
        time.sleep(_LOOK_S)


def _lines(path: Path, may_grow: Callable[[], bool]) -> Iterator[str]:
    """Whole lines only, while it grows, so that no character is cut in two."""
    offset = 0
    while True:
        is_growing = may_grow()  # asked before reading, so that the last reading misses nothing
        if path.is_file():
            with path.open("rb") as file:
                file.seek(offset)
                for line in file:
                    if is_growing and not line.endswith(b"\n"):
                        break
                    offset += len(line)
                    yield line.decode(errors="replace").rstrip("\r\n")
        if not is_growing:
            return
        time.sleep(_LOOK_S)
