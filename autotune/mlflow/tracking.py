"""Where a study's runs are kept, and how MLflow is set up to reach them. MLflow itself loads only in `connect`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import filelock

from autotune.records import Study
from autotune.secrets import hide_password

STUDY_TAG = "autotune.study"
TRIAL_TAG = "autotune.trial"  # a trial's number, or PARENT
PARENT = "study"
# Saved views of the run table, by key: a name and a search.
VIEWS = {"front": ("The front and your recipe", "tags.first_page = 'true'"), "trials": ("Every trial", "")}
_SQLITE = "sqlite:///"

_ALWAYS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # By default one call to a server that is down retries for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
_UNLESS_SET = {
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "PGCONNECT_TIMEOUT": "5",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


def environment() -> dict[str, str]:
    """Return the environment for any process that loads MLflow."""
    return {**_UNLESS_SET, **os.environ, **_ALWAYS}


def tracking_uri_for(study: Study, home: Path, override: str | None = None) -> str:
    """Choose the study's URI. A stored one has no password, so MLFLOW_TRACKING_URI replaces it if they match."""
    ambient = os.environ.get("MLFLOW_TRACKING_URI")
    stored = ambient if ambient and hide_password(ambient) == study.tracking_uri else study.tracking_uri
    return anchored(override or stored or ambient or f"{_SQLITE}{home / 'mlflow.db'}")


def anchored(uri: str) -> str:
    """Make any path in `uri` absolute, so that it means the same from every directory."""
    if uri.startswith(_SQLITE):
        return f"{_SQLITE}{Path(uri.removeprefix(_SQLITE)).expanduser().absolute()}"
    return uri if ":" in uri or uri == "databricks" else Path(uri).expanduser().absolute().as_uri()


def is_server(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def artifact_root(uri: str, home: Path) -> Path | None:
    """Return a folder for the artifacts of a database, for which MLflow would take the working directory."""
    if is_server(uri) or uri.startswith(("file:", "databricks")):
        return None
    database = _database_file(uri)
    return (database.parent if database else home.absolute()) / "mlflow-artifacts"


def connect(uri: str) -> Any:
    """Return an `MlflowClient`, after building its SQLite database if there is none."""
    os.environ.update(environment())
    from mlflow import MlflowClient

    if (database := _database_file(uri)) and not database.exists():
        # MLflow builds its tables in dozens of steps and cannot open a file that a kill left between two of them.
        draft = database.with_name(f"{database.name}.new")
        database.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(database.with_name(f"{database.name}.lock")):
            if not database.exists():
                for leftover in (draft, draft.with_name(f"{draft.name}-journal")):
                    leftover.unlink(missing_ok=True)
                MlflowClient(f"{_SQLITE}{draft}").search_experiments(max_results=1)
                draft.rename(database)
    return MlflowClient(uri)


def find_experiment(client: Any, study: Study) -> Any:
    """Return the study's experiment, even if it was renamed or deleted, or else None."""
    from mlflow.entities import ViewType

    found = client.search_experiments(ViewType.ALL, filter_string=f"tags.`{STUDY_TAG}` = '{identity(study)}'")
    return min(found, key=lambda experiment: experiment.creation_time or 0, default=None)


def identity(study: Study) -> str:
    return study.uid or study.name


def root_cause(error: BaseException) -> str:
    """Return a short cause, such as `Connection refused`, without the text that HTTP libraries wrap around it."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, TimeoutError):
            return "it did not answer"
        if isinstance(cause, OSError) and cause.strerror:
            return f"{cause.strerror}: {cause.filename}" if cause.filename else cause.strerror
        cause = cause.__cause__ or cause.__context__
    return str(error) or type(error).__name__


def _database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None
