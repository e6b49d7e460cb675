"""A study does not measure on another driver than before, or on the CPU by accident. nvidia-smi is scripted."""

import os

import pytest

from autotune.errors import InputError
from autotune.hosts.context import HostContext
from autotune.hosts.host import open_host
from autotune.launchers import missing
from autotune.launchers.preparation import Preparation, open_backend
from autotune.records import LOCAL, LaunchOptions, Pins
from autotune.secrets import Secrets
from tests.support.commands import LLAMA, launch
from tests.support.images import docker_client, scripted_image


@pytest.fixture
def host(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\necho "NVIDIA GB10, 580.95.05, [N/A]"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with open_host(LOCAL) as opened:
        yield opened


def test_a_resume_on_another_driver_is_refused(host):
    with open_backend(HostContext(host, LaunchOptions("process"), Secrets())) as backend:
        assert Preparation(backend).pin([], Pins(machine={"driver": "580.95.05"})).machine["gpu"] == "NVIDIA GB10"
        with pytest.raises(InputError, match=r"driver 570\.1, but this machine now has 580\.95\.05"):
            Preparation(backend).pin([], Pins(machine={"driver": "570.1"}))


def test_llama_cpp_is_refused_where_docker_cannot_give_it_the_hosts_gpu(host):
    needs = missing(host, [launch(LLAMA, image=scripted_image())], LaunchOptions(), Secrets())
    has_toolkit = "nvidia" in docker_client().info()["Runtimes"]
    assert any("has none to give" in need for need in needs.faults) != has_toolkit
