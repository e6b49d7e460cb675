import pytest

from autotune.mlflow import tracking


@pytest.fixture(scope="session")
def blank_mlflow(tmp_path_factory):
    """A database to copy, since building one takes many seconds."""
    database = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    tracking.connect(f"sqlite:///{database}")
    return database
