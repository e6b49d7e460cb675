"""A study stored by a release keeps its winner, front, figures and export. Never regenerate a golden file.

Each holds what `study show --json` gave in the release that stored the study, less its wording. Later releases may add
keys. A figure may move by 1%, and the bound of an interval by 5%.
"""

import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent.parent / "fixtures"
STUDIES = ("format-1", "demo-1")
TOLERANCES = {"low": 0.05, "high": 0.05}


def assert_kept(found, golden, path="", tolerance=0.01):
    if isinstance(golden, dict):
        for key, value in golden.items():
            assert_kept(found[key], value, f"{path}.{key}", TOLERANCES.get(key, 0.01))
    elif isinstance(golden, list):
        assert len(found) == len(golden), path
        for index, pair in enumerate(zip(found, golden, strict=True)):
            assert_kept(*pair, f"{path}[{index}]")
    elif isinstance(golden, float):
        assert found == pytest.approx(golden, rel=tolerance, abs=1e-6), path
    else:
        assert found == golden, path


def without_comments(text):
    return [line for line in text.splitlines() if not line.startswith("#")]


@pytest.fixture(params=STUDIES)
def name(request, owner):
    shutil.copy(FIXTURES / f"{request.param}.db", owner.folder / "stored.db")
    return request.param


def test_a_stored_study_shows_what_its_release_showed(name, owner):
    golden = json.loads((FIXTURES / "golden" / f"{name}.json").read_text())
    assert_kept(owner.json("study", "show", "--storage", "stored.db"), golden)


def test_a_stored_study_exports_what_its_release_exported(name, owner):
    exported = owner.run("study", "export", "--storage", "stored.db").stdout
    assert without_comments(exported) == without_comments((FIXTURES / "golden" / f"{name}.yaml").read_text())
