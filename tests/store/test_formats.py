"""A study of each stored format opens whole. Never regenerate a fixture. Its figures are a scripted server's."""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.store import codec, find_study
from autotune.study.machine import this_machine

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
    shown = json.loads(owner.read("study", "show", *where, "--json").stdout)
    assert (shown["state"], shown["verdict"]["kind"]) == ("finished", "better")
    assert Counter(trial["outcome"] for trial in shown["trials"]) == {
        "measured": 8,
        "damaged": 2,
        "crashed": 2,
        "interrupted": 1,
    }
    owner.read("study", "export", *where, "-o", "tuned.yaml")
    assert owner.json("recipe", "render", "tuned.yaml")["argv"] == shown["trials"][shown["verdict"]["trial"]]["argv"]
    assert Path(owner.read("study", "report", *where).stdout.strip()).exists()

    extended = owner.json("study", "resume", *where, "--trials", 14)

    assert len(extended["trials"]) > len(shown["trials"])
    assert extended["trials"][: len(shown["trials"])] == shown["trials"]


def test_a_study_killed_under_the_first_release_resumes_and_finishes(tmp_path, owner):
    database = str(shutil.copy(Path(__file__).with_name("killed-in-0.1.db"), tmp_path))
    # As if this host had stayed up since. After a restart the trial in flight would count as a crash.
    old_id = find_study("killed", database).load().trials[2].host_boot_id
    boot_ids = old_id, Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE trial_user_attributes SET value_json = replace(value_json, ?, ?)", boot_ids)
    stored = find_study("killed", database)
    stored.change(lambda study: replace(study, machine=this_machine()))
    before = stored.load()
    assert (before.state, [t.outcome for t in before.trials]) == (
        "interrupted",
        ["measured", "measured", "interrupted"],
    )
    owner.script(decode_tps=300, rules=[{"when": {"speculative_method": "mtp"}, "speedup": 2}])

    owner.run("study", "resume", "killed", "--storage", database)

    after = owner.study("killed", database)
    assert (after.state, after.goal, after.trials[:3]) == ("finished", before.goal, before.trials)
    assert [trial.outcome for trial in after.trials[3:]] == ["measured"] * 2
    prompts = [{sample.prompt for sample in trial.speeds[0].samples} for trial in after.trials if trial.speeds]
    assert prompts[0] & prompts[2]
