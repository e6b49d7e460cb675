"""The folder that holds the default database and every study's files."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from autotune.records import Study


def home() -> Path:
    chosen = os.environ.get("AUTOTUNE_HOME")
    return (Path(chosen).expanduser() if chosen else platformdirs.user_data_path("autotune")).absolute()


def study_folder(study: Study) -> Path:
    """Named with part of the uid too, since two databases may each hold a study of one name."""
    return home() / "studies" / f"{study.name}-{study.uid[:8]}"


def make_folder_private(study: Study) -> None:
    with suppress(OSError):  # a file system without modes
        study_folder(study).mkdir(parents=True, exist_ok=True)
        study_folder(study).chmod(0o700)


def log_file(folder: Path, trial: int) -> Path:
    return folder / "logs" / f"trial-{trial:03d}.log"


def state_folder(study: Study) -> Path:
    """Return the folder where the launchers keep what they need to clean up after a kill."""
    return study_folder(study) / "state"
