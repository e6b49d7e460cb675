import subprocess
import sys
import threading

import pytest

from autotune.demo.cache import cache_folder, cached
from autotune.errors import InputError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_whole(folder):
    (folder / "whole").touch()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_an_entry_is_built_once():
    first = cached("entry", write_whole, print)

    assert cached("entry", lambda _: pytest.fail("built again"), print) == first
    assert names(first) == ["whole"]


def test_the_cache_does_not_follow_the_folder_of_studies(monkeypatch, home):
    monkeypatch.delenv("AUTOTUNE_CACHE")

    assert not cache_folder().is_relative_to(home)


def test_a_relative_cache_gives_absolute_paths(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTUNE_CACHE", "here")

    assert cached("entry", write_whole, print) == tmp_path / "here" / "entry"


def test_ctrl_c_leaves_nothing_half_built(cache):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("entry", interrupted, print)

    assert names(cache) == [".entry.lock"]


def test_a_killed_build_leaves_neither_its_files_nor_its_lock():
    killed = (
        "import os; from autotune.demo.cache import cached;"
        "cached('entry', lambda folder: ((folder / 'half').touch(), os.kill(os.getpid(), 9)), print)"
    )
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -9

    assert names(cached("entry", write_whole, print)) == ["whole"]


def test_a_second_builder_waits_for_the_first_and_uses_its_work():
    waiting, builds = threading.Event(), []
    second = threading.Thread(target=cached, args=("entry", builds.append, lambda _: waiting.set()))

    def build_while_the_second_waits(folder):
        second.start()
        assert waiting.wait(60)
        write_whole(folder)

    folder = cached("entry", build_while_the_second_waits, print)
    second.join()

    assert builds == []
    assert names(folder) == ["whole"]


def test_a_cache_that_cannot_be_written_names_the_variable_to_set(cache):
    cache.write_text("a file, not a folder")

    with pytest.raises(InputError, match="AUTOTUNE_CACHE"):
        cached("entry", write_whole, print)
