"""`container:NAME`, against real containers."""

import os
import subprocess
from dataclasses import replace

import pytest

from autotune.errors import InputError
from autotune.recipes import render
from autotune.records import LOCAL
from autotune.sources import export_lines, open_source
from autotune.sources.listing import listing
from autotune.study.rendering import render_recipe
from tests.support.llama import llama_image
from tests.support.sshd import running_sshd
from tests.unattended.conftest import docker

AWKWARD = 'it\'s $HOME `id` "quoted" \\ two\nlines \u201cand curly\u201d'


def test_a_plain_container_is_read_over_ssh_with_its_options_and_without_its_secrets(served, tmp_path, monkeypatch):
    owners = served()
    owners.argv += ["--api-key", "k3y-of-the-owner", "--alias", "a $name"]
    options = ("--shm-size", "1g", "--restart", "unless-stopped", "--tmpfs", "/fast", "-e", "HF_TOKEN=it's-s3cret")
    owners.run(*options, "-e", f"GREETING={AWKWARD}").ready()

    with running_sshd(tmp_path / "sshd") as sshd:
        monkeypatch.setenv("PATH", sshd.path)
        source, secrets = open_source(f"container:{owners.name}", host="spark-a")

    launch = render(source)
    assert secrets == {"HF_TOKEN": "it's-s3cret", "API_KEY": "k3y-of-the-owner"}
    assert not any(secret in repr(source) for secret in ("s3cret", "k3y"))
    assert launch.argv == tuple(word.replace("k3y-of-the-owner", "${API_KEY}") for word in owners.argv)
    assert launch.image == llama_image()
    assert launch.env == {"HF_TOKEN": "${HF_TOKEN}", "GREETING": AWKWARD, "OWNER": owners.name}
    assert {("--shm-size", "1g"), ("--restart", "unless-stopped"), ("--tmpfs", "/fast")} <= set(launch.docker_flags)
    assert launch.notes == ()
    assert f"container:{owners.name} --pause {owners.name}" in listing([LOCAL])
    assert "k3y" not in listing([LOCAL])
    tuned = replace(launch, argv=(*(word.replace("2048", "4096") for word in launch.argv), "--jinja"))
    assert [line.split() for line in export_lines(source, tuned)[1:]] == [
        ["remove", "-c", "2048"],
        ["add", "-c", "4096"],
        ["add", "--jinja"],
    ]


def test_a_server_under_exec_becomes_a_script_that_serves_with_its_mod_variables_and_folder(served, tmp_path):
    owners = served().run_as_eugr_does(exports="export MODE='a b' HF_TOKEN=hf-s3cret;")

    source, secrets = open_source(f"container:{owners.name}")

    assert render(source).argv == tuple(owners.argv)
    assert render(source).env == {"MODE": "a b", "HF_TOKEN": "${HF_TOKEN}", "OWNER": owners.name}
    assert "in 1 file (/mods/fix/file)" in render(source).notes[0]
    assert not docker("images", "-q", f"local/{owners.name}-snapshot")
    script = render_recipe(f"container:{owners.name}", {}).as_recipe(tmp_path).text
    docker("rm", "-f", owners.id)
    (tmp_path / "run.sh").write_text(script)
    subprocess.run(["bash", tmp_path / "run.sh"], env=os.environ | secrets, check=True)
    assert owners.ready().shell('echo "$PWD $MODE $HF_TOKEN $(cat file)"') == "/mods/fix a b hf-s3cret patched"


def test_a_wrong_name_and_an_idle_container_are_bad_input(served):
    idle = served().run(command=["sleep", "infinity"])

    with pytest.raises(InputError, match=f"Did you mean '{idle.name}'"):
        open_source(f"container:{idle.name}x")
    with pytest.raises(InputError, match="no container named"):
        open_source(f"container:{idle.id[:3]}")
    with pytest.raises(InputError, match=r"no vLLM, SGLang or .* is running in it"):
        open_source(f"container:{idle.name}")
    assert idle.name not in listing([LOCAL])
