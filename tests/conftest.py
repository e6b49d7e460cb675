import os
import signal
from contextlib import closing

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", SPARKRUN_NO_TELEMETRY="1")
# Tests run side by side, so other programs always load the machine.
os.environ.update(AUTOTUNE_IGNORE_CPU_LOAD="1")
# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has its own studies and its own host locks."""
    folder = tmp_path / "autotune-home"
    monkeypatch.setenv("AUTOTUNE_HOME", str(folder))
    monkeypatch.setenv("AUTOTUNE_LOCK_DIR", str(tmp_path))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return folder


@pytest.fixture
def owner(tmp_path):
    from tests.support.owner import Owner

    with closing(Owner(tmp_path)) as someone:
        yield someone
