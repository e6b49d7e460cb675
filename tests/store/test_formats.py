"""A study of each stored format opens whole. Never regenerate a fixture. Its figures are a scripted server's."""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from autotune.store import codec, find_study

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture(params=range(1, codec.FORMAT + 1))
def database(request, tmp_path):
    return str(shutil.copy(FIXTURES / f"format-{request.param}.db", tmp_path))


def assert_holds(read, stored):
    """Records may have gained fields since, but have lost and changed nothing."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(read[key], value)
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


def test_every_stored_value_is_read_back(database):
    with closing(sqlite3.connect(database)) as raw:
        (header,) = raw.execute("select value_json from study_user_attributes where key = 'autotune'").fetchone()
        trials = [json.loads(row[0]) for row in raw.execute("select value_json from trial_user_attributes")]
    study = codec.encode(find_study("scripted", database).load(), str)
    assert_holds(study, {**json.loads(header)["study"], "trials": sorted(trials, key=lambda trial: trial["number"])})


def test_it_is_shown_exported_reported_and_extended(database, owner):
    where = ("scripted", "--storage", database)
    shown = owner.json("study", "show", *where)
    assert (shown["state"], shown["verdict"]["kind"]) == ("finished", "better")
    assert Counter(trial["outcome"] for trial in shown["trials"]) == {
        "measured": 8,
        "damaged": 2,
        "crashed": 2,
        "interrupted": 1,
    }
    owner.run("study", "export", *where, "-o", "tuned.yaml")
    assert owner.json("recipe", "render", "tuned.yaml")["argv"] == shown["trials"][shown["verdict"]["trial"]]["argv"]
    assert Path(owner.run("study", "report", *where).stdout.strip()).exists()

    extended = owner.json("study", "resume", *where, "--trials", 14)

    assert len(extended["trials"]) > len(shown["trials"])
    assert extended["trials"][: len(shown["trials"])] == shown["trials"]
