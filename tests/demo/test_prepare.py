import os
import socket
import subprocess
import sys

import docker
import pytest

from autotune.demo import prepare_demo
from autotune.demo.llama import conda_subdir, packages_for
from autotune.errors import InputError
from autotune.recipes import read_source, render
from autotune.study.options import read_options
from autotune.study.setup import set_up_study
from autotune.study.study_file import read_request
from tests.support.llama import llama_image, llama_server, model_file


@pytest.fixture
def no_docker(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")


@pytest.fixture
def no_network():
    """An environment whose proxy is a port of this test that refuses every connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        yield kept | {"HTTPS_PROXY": proxy, "HF_HUB_OFFLINE": "1"}


def cache_with(folder, *entries):
    """A cache of its own, which links to some entries of the real one."""
    folder.mkdir()
    for entry in entries:
        (folder / entry.name).symlink_to(entry)
    return str(folder)


def prepare_in_a_process(environment, before=""):
    """The study file, or the message of a deliberate error."""
    script = f"""{before}
from autotune.demo import prepare_demo
from autotune.errors import AutotuneError
try:
    print(prepare_demo(launcher="process", say=lambda line: None).study_file)
except AutotuneError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    return done.stdout.strip()


def launch_of(demo):
    return render(read_source(str(demo.study_file.with_name("smollm2.yaml")))[0])


@pytest.mark.parametrize("name", ["cache", "Jo's café cache"])
def test_without_docker_it_says_so_and_the_recipe_runs_from_any_folder(no_docker, tmp_path, monkeypatch, name):
    monkeypatch.setenv("AUTOTUNE_CACHE", cache_with(tmp_path / name, llama_server().parents[1], model_file().parent))
    said = []

    demo = prepare_demo(launcher=None, say=said.append)

    argv = launch_of(demo).argv
    assert demo.launcher == "process"
    assert "process launcher" in said[0]
    assert model_file("q8_0").samefile(argv[argv.index("--model") + 1])
    assert subprocess.run([argv[0], "--version"], cwd="/", capture_output=True).returncode == 0


def test_the_demo_starts_from_llama_cpps_own_defaults(no_docker):
    demo = prepare_demo(launcher=None, say=print)

    study = set_up_study(read_request(str(demo.study_file), read_options({}, folder=demo.study_file.parent))).study

    assert study.baseline == {"speculative_method": "none", "kv_cache_dtype": "f16"}
    assert not [word for word in launch_of(demo).argv if word.endswith("cache-prompt") or word.startswith("--spec")]
    assert len(list(study.space.all_settings())) == 6


def test_with_docker_it_says_so_and_the_image_runs_the_server_and_a_shell():
    image, said = llama_image(), []

    demo = prepare_demo(launcher=None, say=said.append)

    assert (demo.launcher, launch_of(demo).image) == ("docker", image)
    assert "container" in said[0]
    script = "llama-server --help | grep -c -e --spec-type | sed 's/[1-9][0-9]*/found/'"
    assert (
        docker.from_env().containers.run(image, ["bash", "-c", script], remove=True, network_mode="none") == b"found\n"
    )


def test_asking_for_docker_where_none_answers_is_bad_input(no_docker):
    with pytest.raises(InputError, match="--launcher process"):
        prepare_demo(launcher="docker", say=print)


def test_sparkrun_is_refused():
    with pytest.raises(InputError, match="'sparkrun'"):
        prepare_demo(launcher="sparkrun", say=print)


def test_once_cached_it_needs_no_network(no_network, tmp_path):
    cache = cache_with(tmp_path / "cache", llama_server().parents[1], model_file().parent)

    assert prepare_in_a_process(no_network | {"AUTOTUNE_CACHE": cache}).endswith("demo.yaml")


def test_with_no_network_the_error_names_conda_forge(no_network, tmp_path):
    message = prepare_in_a_process(no_network | {"AUTOTUNE_CACHE": str(tmp_path / "cache")})

    assert "could not get llama.cpp from conda-forge" in message
    assert "\n" not in message
    assert not list((tmp_path / "cache").glob("llama*"))


def test_with_no_network_the_error_names_hugging_face(no_network, tmp_path):
    cache = cache_with(tmp_path / "cache", llama_server().parents[1])

    message = prepare_in_a_process(no_network | {"AUTOTUNE_CACHE": cache, "HF_HUB_CACHE": str(tmp_path / "hub")})

    assert "could not get HuggingFaceTB/SmolLM2-135M-Instruct from Hugging Face" in message


def test_without_the_extra_the_error_says_what_to_install(no_network, tmp_path):
    uninstall = "import sys; sys.modules['rattler'] = None"

    assert "pip install py-rattler" in prepare_in_a_process(no_network | {"AUTOTUNE_CACHE": str(tmp_path)}, uninstall)


def test_each_platform_asks_for_its_own_packages():
    assert "sysroot_linux-aarch64 2.28.*" in packages_for(conda_subdir("linux", "aarch64"))
    assert packages_for(conda_subdir("darwin", "arm64")) == ["llama.cpp ==9222 cpu*"]
    with pytest.raises(InputError, match="riscv64"):
        conda_subdir("linux", "riscv64")
