"""Connect a stored study to its mirror in MLflow."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from autotune.mlflow import Mirror, sync
from autotune.store import StoredStudy, home
from autotune.study.export import original_and_tuned


def mirror_of(stored: StoredStudy, tracking_uri: str | None, say: Callable[[str], None]) -> Mirror:
    lock = partial(stored.lock, "mirror")
    return Mirror(home(), stored.load, stored.folder, original_and_tuned, say, tracking_uri=tracking_uri, lock=lock)


def open_ui(stored: StoredStudy, tracking_uri: str | None, port: int | None, say: Callable[[str], None]) -> None:
    from autotune.mlflow.ui import serve_ui

    say(f"Bringing MLflow up to date with {stored.name}.")
    lock = partial(stored.lock, "mirror")
    uri = sync(home(), stored.load, stored.folder, original_and_tuned, tracking_uri=tracking_uri, lock=lock)
    serve_ui(uri, stored.load(), port=port, say=say)
