"""--pause and --on-end, against real containers."""

import subprocess
import sys
from dataclasses import replace

import pytest

from autotune.errors import InputError
from autotune.recipes import render
from autotune.records import LOCAL, LaunchOptions
from autotune.sources import open_source, secrets_again
from autotune.store import Store
from autotune.study import unattended
from tests.report import studies
from tests.unattended.conftest import docker

KILLED_WHILE_PAUSED = """
import os
from autotune.store import find_study
from autotune.study import unattended
with unattended.borrowed(find_study(), ["local"], print):
    os.kill(os.getpid(), 9)
"""


def study_that_pauses(*names, on_end=None):
    study = replace(studies.study_of(), launch=LaunchOptions(pause=names))
    stored = Store.open().create(study)
    unattended.remember_on_end(stored, on_end)
    return stored


def test_the_server_answers_again_before_on_end_runs_and_no_other_is_touched(served, tmp_path, monkeypatch):
    owners, bystander, said = served().run().ready(), served().run(command=["sleep", "infinity"]), []
    bystanders_start = docker("inspect", "-f", "{{.State.StartedAt}}", bystander.id)
    monkeypatch.chdir(tmp_path)
    stored = study_that_pauses(owners.name, on_end='echo "$AUTOTUNE_STUDY $AUTOTUNE_VERDICT" >> ended; exit 3')
    monkeypatch.chdir("/")

    with pytest.raises(KeyboardInterrupt), unattended.borrowed(stored, [LOCAL], said.append):
        assert not owners.answers()
        raise KeyboardInterrupt

    assert owners.answers()
    assert f"{owners.name} answers again at 127.0.0.1:{owners.port}" in said[-3]
    assert "exit status 3" in said[-1]
    unattended.settle(stored, said.append)
    assert (tmp_path / "ended").read_text() == f"{stored.name} none\n"
    assert docker("inspect", "-f", "{{.State.StartedAt}}", bystander.id) == bystanders_start


def test_after_kill_9_an_rm_container_comes_back_with_its_exec_server_files_and_secrets(served, home, tmp_path):
    owners = served().run_as_eugr_does("--alias", "two words", exports="export HF_TOKEN=hf-s3cret;")
    source, secrets = open_source(f"container:{owners.name}")
    stored, said = study_that_pauses(owners.name, on_end=f"echo >> {tmp_path}/ended"), []

    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_PAUSED]).returncode == -9

    assert not owners.answers()
    assert not [path for path in home.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert secrets_again(source, LOCAL) == secrets == {"HF_TOKEN": "hf-s3cret"}
    assert owners.name in unattended.still_paused(stored)
    unattended.settle(stored, said.append)
    assert owners.answers()
    assert unattended.still_paused(stored) is None
    assert "answers again" in "".join(said)
    assert (tmp_path / "ended").read_text() == "\n"
    assert owners.containers() == [owners.name]
    assert owners.shell("cat /mods/fix/file /scratch/file; ls -a / | grep autotune; true") == "patched\nkept"
    again, secrets_now = open_source(f"container:{owners.name}")
    assert secrets_now == secrets
    assert render(again).argv[-2:] == ("--alias", "two words")
    assert {("--workdir", "/mods/fix"), ("--rm", None)} <= set(render(again).docker_flags)


def test_what_would_not_come_back_is_refused_before_anything_stops(served):
    fine, crowded = served().run().ready(), served().run(command=["sleep", "infinity"])
    crowded.shell('cp "$(type -p bash)" /tmp/ray')
    docker("exec", "-d", crowded.name, "/tmp/ray", "-c", "sleep 600; true")
    options, said = LaunchOptions(pause=(fine.name, crowded.name)), []

    with pytest.raises(InputError, match=r"ray \(process \d+\) was started in it later"):
        unattended.check(options, said.append)
    with pytest.raises(InputError, match="Nothing was stopped"):
        unattended.borrowed(study_that_pauses(*options.pause), [LOCAL], said.append).__enter__()
    with pytest.raises(InputError, match=f"Did you mean '{fine.name}'"):
        unattended.check(LaunchOptions(pause=(f"{fine.name}x",)), said.append)

    assert fine.answers()
    assert f"--pause {fine.name} " in "".join(unattended.unpaused_servers(LaunchOptions()))
    assert fine.name not in "".join(unattended.unpaused_servers(LaunchOptions(pause=(fine.id,))))


def test_a_server_that_does_not_come_back_is_an_error_and_is_tried_again(served, tmp_path):
    owners, said = served(), []
    script = f"[ ! -e /state/broken ] && exec {' '.join(owners.argv)}"
    owners.run("-v", f"{tmp_path}:/state", command=["bash", "-c", script]).ready()
    stored = study_that_pauses(owners.name)

    with pytest.raises(unattended.StillPaused, match=owners.name), unattended.borrowed(stored, [LOCAL], said.append):
        (tmp_path / "broken").touch()

    assert "did NOT come back" in said[-1]
    (tmp_path / "broken").unlink()
    unattended.settle(stored, said.append)
    assert owners.answers()


def test_a_container_that_was_not_running_is_not_started(served):
    owners, said = served().run(command=["true"]), []
    docker("wait", owners.id)
    ended_at = docker("inspect", "-f", "{{.State.FinishedAt}}", owners.id)

    with unattended.borrowed(study_that_pauses(owners.name), [LOCAL], said.append):
        pass

    assert "is not running" in said[0]
    assert docker("inspect", "-f", "{{.State.FinishedAt}}", owners.id) == ended_at
