"""A damaged or read-only database: what can be read is shown, and the rest is named."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from typer.testing import CliRunner

from autotune.cli import app
from autotune.errors import DamagedStudy, InputError
from autotune.store import Store, find_study
from autotune.study.loop import run_trials
from tests.study.bench import STUDY, Bench
from tests.support.needs import need

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1.db"
DAMAGE = ['{"cut off', "null", "[]", '{"format": 1, "study": {"name": 5}, "number": "many"}']


@pytest.fixture
def database(home):
    home.mkdir()
    return Path(shutil.copy(FIXTURE, home / "studies.db"))


def overwrite(database, table, where, text):
    with closing(sqlite3.connect(database)) as raw, raw:
        assert raw.execute(f"update {table} set value_json = ? where key = 'autotune' and {where}", [text]).rowcount


def damage_trial(database, number, text):
    overwrite(
        database, "trial_user_attributes", f"trial_id = (select trial_id from trials where number = {number})", text
    )


def run(*words):
    return CliRunner().invoke(app, ["study", *words], catch_exceptions=False)


@pytest.mark.parametrize("text", DAMAGE)
def test_a_damaged_trial_is_left_out_and_the_study_goes_on(home, text):
    bench = Bench({})
    run_trials(Store.open().create(STUDY), bench, bench)
    damage_trial(home / "studies.db", 1, text)

    stored = find_study()
    assert stored.load().notes == ("Trial 1 cannot be read from the database, so it is left out.",)
    run_trials(stored, bench, bench)

    assert [trial.outcome for trial in stored.load().trials] == ["measured", "interrupted", "measured", "measured"]


def test_a_study_with_a_damaged_trial_and_one_added_by_optuna_is_shown(database):
    damage_trial(database, 3, DAMAGE[0])
    optuna.load_study(study_name="scripted", storage=f"sqlite:///{database}").enqueue_trial({})
    trials = json.loads(run("show", "--json").stdout)["trials"]
    assert [trial["number"] for trial in trials if "record in the database" in (trial["cause"] or "")] == [3, 13]


@pytest.mark.parametrize("text", DAMAGE)
@pytest.mark.parametrize("part", ["description", "baseline"])
def test_a_damaged_study_is_named_hides_no_other_and_can_be_deleted(database, part, text):
    Store.open().create(STUDY)
    if part == "baseline":
        damage_trial(database, 0, text)
    else:
        overwrite(database, "study_user_attributes", "study_id = 1", text)

    listed = run("list", "--json")
    assert [study["name"] for study in json.loads(listed.stdout)] == ["loop"]
    assert "is damaged" in listed.stderr
    for command in ("show", "resume"):
        with pytest.raises(DamagedStudy, match=f"its {part} cannot be read.*study delete scripted"):
            run(command, "scripted")
    run("delete", "scripted")
    assert list(Store.open().names()) == ["loop"]


@pytest.mark.parametrize("kept_bytes", [10, 30_000])
def test_a_database_that_was_cut_short_is_named(database, kept_bytes):
    database.write_bytes(database.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=r"studies\.db.*Restore the file"):
        run("list")


def test_a_damaged_pointer_hides_no_other_study(database, tmp_path):
    elsewhere = Store.open(str(tmp_path / "other.db")).create(STUDY)
    (elsewhere.folder / "storage.json").write_text('{"name": ')
    assert find_study().name == "scripted"


def test_a_read_only_home_is_shown_and_exported_but_not_resumed(database, home):
    home.chmod(0o555)
    database.chmod(0o444)
    need(os.getuid() != 0 or shutil.which("setpriv"), "setpriv")
    bound_by_permissions = ["setpriv", "--bounding-set", "-dac_override"] if os.getuid() == 0 else []
    commands = (
        "from autotune.cli import app, main; import sys\n"
        "for command in ('list', 'show', 'export'): app(['study', command], standalone_mode=False)\n"
        "sys.argv[1:] = ['study', 'resume', '--trials', '20']; main()"
    )
    done = subprocess.run([*bound_by_permissions, sys.executable, "-c", commands], capture_output=True, text=True)
    assert "vllm serve" in done.stdout
    assert (done.returncode, "cannot write to" in done.stderr) == (2, True), done.stderr
    assert [path.name for path in home.iterdir()] == ["studies.db"]
