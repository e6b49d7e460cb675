"""A recipe's shell on the host and its mounts are asked for, and so is a second pause."""

import os
import pty
import select
import subprocess
import sys
import time
from unittest import mock

import pytest

from autotune.errors import InputError
from autotune.hosts.host import open_host
from autotune.launchers.host_access import host_access
from autotune.recipes import read_source, render
from autotune.records import LOCAL, LaunchOptions
from autotune.study.consent import Consent
from tests.support.images import scripted_image
from tests.support.owner import AS_PROCESS, BRIEF, RECIPE

SERVE = "vllm serve acme/tiny"
ONE_TRIAL = (*BRIEF, *AS_PROCESS, "--trials", "1")


@pytest.fixture
def steps(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "models").mkdir()
    for weights in ("models/tiny.gguf", "tiny.gguf"):
        (tmp_path / weights).touch()
    (tmp_path / ".cache/vllm").mkdir(parents=True)
    (tmp_path / ".cache/vllm/link").symlink_to(tmp_path)

    def steps_of(text, name="run.sh", **options):
        (tmp_path / name).write_text(text)
        with open_host(LOCAL) as host:
            return host_access(host, render(read_source(str(tmp_path / name))[0]), LaunchOptions(**options))

    return steps_of


@pytest.mark.parametrize(
    ("flags", "command", "is_asked"),
    [
        ("-v ~/.cache/huggingface:/root/.cache/huggingface -v kernels:/root/.triton", SERVE, False),
        ("-v ~/models:/m:ro", "llama-server -m /m/tiny.gguf", False),
        ("-v ~/models:/m", "llama-server -m /m/tiny.gguf", True),
        ("-v ~/models:/m:ro", "llama-server -m /m/absent.gguf", True),
        ("-v $HOME:/m:ro", "llama-server -m /m/tiny.gguf", True),
        ("--mount type=bind,src=$HOME/.ssh,dst=/root/.cache/huggingface", SERVE, True),
        ("-v ~/.cache/huggingface/../../.ssh:/keys:ro", SERVE, True),
        ("-v ~/.cache/vllm/link:/cache", SERVE, True),
        ("--volumes-from other", SERVE, True),
    ],
)
def test_only_the_usual_caches_and_read_only_weights_are_mounted_unasked(steps, flags, command, is_asked):
    assert bool(steps(f"docker run {flags} acme/image {command}\n")) == is_asked
    assert steps(f"docker run {flags} acme/image {command}\n", untrusted=True) == []


@pytest.mark.parametrize(
    ("command", "is_asked"),
    [
        (f"export A=1; cd /tmp && exec {SERVE}", False),
        (f"touch file; {SERVE}", True),
        (f"export A=$(hostname); {SERVE}", True),
        (f"{SERVE} --served-model-name $(hostname)", True),
        (f"{SERVE} | tee log", True),
        (f"{SERVE} --trust-remote-code", True),
    ],
)
def test_shell_around_the_server_is_asked_for_only_where_it_runs_on_the_host(steps, command, is_asked):
    recipe = f"model: acme/tiny\nruntime: vllm\ncontainer: acme/image\ncommand: |\n  {command}\n"
    assert bool(steps(recipe, "recipe.yaml", launcher="process")) == is_asked
    assert steps(recipe, "recipe.yaml") == []


def test_without_a_terminal_nothing_runs_and_a_study_file_cannot_agree(owner):
    owner.write("recipe.yaml", f"{RECIPE}post_commands: [touch ran]\n")
    owner.write("other.yaml", RECIPE.replace("4096", "2048"))
    owner.write("notice.yaml", "recipe: other.yaml\non_end: touch ran\n")
    owner.write("agrees.yaml", "recipe: recipe.yaml\n'yes': true\n")

    for words in (
        ("study", "start", "recipe.yaml"),
        ("study", "start", "notice.yaml"),
        ("compare", "other.yaml", "recipe.yaml"),
    ):
        refusal = owner.read(*words, *AS_PROCESS, exits=2).stderr
        assert "touch ran" in refusal
        assert "--yes" in refusal
    assert "unknown key" in owner.read("study", "start", "agrees.yaml", exits=2).stderr
    assert (owner.study(), owner.boots(), (owner.folder / "ran").exists()) == (None, [], False)


def test_an_answer_on_a_terminal_is_remembered_until_the_steps_change(owner):
    owner.write("recipe.yaml", f"{RECIPE}post_commands: [touch ran]\n")
    near, far = pty.openpty()
    command = [sys.executable, "-m", "autotune", "study", "start", "recipe.yaml", *ONE_TRIAL]
    child, seen = subprocess.Popen(command, cwd=owner.folder, env=owner.env, stdin=far, stdout=far, stderr=far), b""
    deadline = time.monotonic() + 240
    while child.poll() is None:
        assert time.monotonic() < deadline or child.terminate(), seen.decode()
        was_asked = b"[y/N]" in seen
        seen += os.read(near, 4096) if select.select([near], [], [], 0.1)[0] else b""
        if b"[y/N]" in seen and not was_asked:
            assert not owner.boots()
            os.write(near, b"y\n")
    os.close(near)
    os.close(far)

    assert (child.returncode, (owner.folder / "ran").exists()) == (0, True), seen.decode()
    with mock.patch.dict(os.environ, owner.env):
        Consent().to_host_access(owner.study())
    owner.write("recipe.yaml", f"{RECIPE}post_commands: [touch other]\n")
    assert "--yes" in owner.read("study", "start", "recipe.yaml", *ONE_TRIAL, exits=2).stderr


def test_a_later_run_asks_on_a_terminal_before_it_stops_a_running_container(served):
    options = LaunchOptions(pause=(served().start("--init", scripted_image(), "sleep", "infinity").name, "absent"))
    questions = []

    with pytest.raises(InputError, match="Nothing was stopped"):
        Consent(ask=lambda question: bool(questions.append(question))).to_pausing_again(options)
    Consent(is_given=True, ask=questions.append).to_pausing_again(options)

    assert questions == [f"This stops {options.pause[0]} again, until the study ends. Go on?"]
