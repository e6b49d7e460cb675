"""The folder that holds the default database and every study's files."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    chosen = os.environ.get("AUTOTUNE_HOME")
    return (Path(chosen).expanduser() if chosen else platformdirs.user_data_path("autotune")).absolute()
