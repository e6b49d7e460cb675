"""MLflow as a mirror of the store: `sync` writes it, and can rebuild it at any time; `ui` shows it."""

from autotune.mlflow.tracking import anchored, tracking_uri_for

__all__ = ["anchored", "tracking_uri_for"]
