"""Real parts that a test may need. A missing one skips the test, except in CI, where it fails it."""

import os

import pytest


def need(present, what):
    if present:
        return
    if os.environ.get("AUTOTUNE_TEST_EVERYTHING"):
        pytest.fail(f"{what} is missing, and this run may not skip")
    pytest.skip(f"needs {what}")
