import shlex
import sys

import pytest

from autotune import engines
from autotune.recipes import read_source, render, write_back
from autotune.records import ModelFacts
from autotune.spaces.apply import launch_for
from autotune.spaces.fit import fit_space

HERON = """
from autotune.engines.arguments import Syntax
from autotune.engines.named import KnownEngine, speculating
from autotune.recipes.programs import Program

FLAGS = {"dtype": "--weights", "kv_cache_dtype": "--cache", "prefix_caching": "--reuse"}


class Heron(KnownEngine):
    program = Program("heron run ")
    syntax = Syntax(program="run", single=frozenset({"--weights", "--cache"}), switches={"--reuse": False})

    def _get(self, launch, knob, facts):
        arguments = self.arguments(launch)
        return arguments.switch("--reuse") if knob == "prefix_caching" else arguments.text(FLAGS[knob]) or "auto"

    def _set(self, launch, knob, value, facts):
        arguments = self.arguments(launch)
        arguments.set(FLAGS[knob], value)
        return arguments.launch()

    def _format(self, launch, knob, name, facts):
        return name

    def speculation(self, launch):
        arguments = self.arguments(launch)
        return speculating(arguments.text("--draft"), arguments.get("--draft-tokens"), arguments.text("--draft-model"))

    def _speculative_flag(self, arguments, knob):
        return knob.replace("speculative.", "--draft-")

    def _set_method(self, arguments, method):
        arguments.remove_where(lambda flag: flag.startswith("--draft"))
        arguments.set("--draft", method)

    def _set_tokens(self, arguments, method, tokens):
        arguments.set("--draft-tokens", tokens)

    def _read_boot(self, launch, boot, log, pages):
        return boot


ENGINE = Heron("heron")
"""
COMMAND = "heron run --model acme/tiny --cache auto"


@pytest.fixture
def heron(tmp_path, monkeypatch):
    (tmp_path / "heron.py").write_text(HERON)
    monkeypatch.setattr(engines, "__path__", [*engines.__path__, str(tmp_path)])
    engines.known_engines.cache_clear()
    yield
    sys.modules.pop("autotune.engines.heron", None)
    engines.known_engines.cache_clear()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.yaml", f"model: acme/tiny\ncontainer: acme/server:1\ncommand: |\n  echo starting\n  {COMMAND}\n"),
        ("r.sh", f"docker run --gpus all acme/server:1 {COMMAND}\n"),
    ],
)
def test_one_file_makes_an_engine_whose_recipes_are_read_tuned_and_exported(heron, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    source = read_source(str(tmp_path / name))[0]
    assert (render(source).engine, shlex.join(render(source).argv)) == ("heron", COMMAND)

    settings = {"dtype": "auto", "kv_cache_dtype": "fp8_e4m3", "prefix_caching": True}
    settings |= {"speculative_method": "ngram", "num_speculative_tokens": 6}
    assert settings in fit_space(source, None, {}, ModelFacts(), origin="").space.all_settings()

    tuned = launch_for(source, settings, ModelFacts())
    (tmp_path / name).write_text(write_back(source, tuned, format=None, comment="", folder=tmp_path).text)
    exported = shlex.join(render(read_source(str(tmp_path / name))[0]).argv)
    assert exported == "heron run --model acme/tiny --cache fp8_e4m3 --draft ngram --reuse --draft-tokens 6"
