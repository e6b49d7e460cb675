"""The manual's commands run, its YAML loads and its links lead somewhere."""

import re
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import typer
import yaml

from autotune.cli import app
from autotune.recipes import read_source, render
from autotune.spaces.file import read_space
from autotune.study.options import OPTIONS, Options, read_options
from autotune.study.study_file import read_request
from tests.support.owner import AS_PROCESS, BRIEF, RECIPE, Owner

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "experiments/README.md", *sorted(ROOT.glob("docs/*.md"))]
PROMPTS = '{"prompt": "Name a colour."}\n'
# These would reach another machine, or run for minutes. Other tests run their like; here they are only parsed.
NOT_RUN = {"probe", "record", "ui", "demo", "compare", "doctor", "resume", "try", "apply"}
NOT_RUN |= {"--host", "--storage", "--pause", "--on-end", "--from", "two-sparks.yaml"}
ONLY_READ = {"status", "logs", "stop", "show", "report", "export", "list"}
PROMPT_FILES = ("my-traffic.jsonl", "day.jsonl")


def blocks(language):
    return [text for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def commands():
    lines = (line for text in blocks("sh") for line in text.splitlines() if line.startswith("autotune "))
    return sorted({tuple(shlex.split(line, comments=True)[1:]) for line in lines})


def runs_here(words):
    """Commands about the reader's own containers, or a model on the hub, are left out too."""
    needs_a_container = words == ("study", "plan") or any(word.startswith(("container:", "Qwen/")) for word in words)
    return NOT_RUN.isdisjoint(words) and not needs_a_container


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    with closing(Owner(tmp_path_factory.mktemp("manual"))) as owner:
        for name in ("qwen.yaml", "heron.yaml", "smol.yaml", "strangers-recipe.yaml"):
            owner.write(name, RECIPE)
        for name in PROMPT_FILES:
            owner.write(name, PROMPTS)
        shutil.copytree(ROOT / "experiments", owner.folder / "experiments")
        owner.run("study", "start", "qwen.yaml", *BRIEF, *AS_PROCESS, "--trials", 2)
        yield owner


@pytest.mark.parametrize("words", commands(), ids=" ".join)
def test_each_command_parses_with_valid_options(words, tmp_path):
    for name in PROMPT_FILES:
        (tmp_path / name).write_text(PROMPTS)
    command, rest = typer.main.get_command(app), list(words)
    while hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    given = command.make_context("autotune", rest).params
    shared = {OPTIONS[name].flag: value for name, value in given.items() if name in OPTIONS and value}
    assert (read_options(shared, folder=tmp_path) != Options()) == bool(shared)


@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("words", list(filter(runs_here, commands())), ids=" ".join)
def test_each_command_runs(reader, words):
    """`study plan` takes the place of `study start`, whose options it shares."""
    run = reader.run if ONLY_READ.isdisjoint(words) else reader.read
    result = run(*("plan" if word == "start" else word for word in words))
    assert result.stdout
    if "-o" in words:
        assert (reader.folder / words[words.index("-o") + 1]).stat().st_size


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.partition("\n")[0][:40])
def test_each_yaml_block_loads_as_what_it_is(text, tmp_path):
    (path := tmp_path / "shown.yaml").write_text(text)
    for name in PROMPT_FILES:
        (tmp_path / name).write_text(PROMPTS)
    keys = yaml.safe_load(text).keys()
    if "recipe" in keys:
        assert read_request(str(path), Options()).options != Options()
    elif "command" in keys:
        assert render(read_source(str(path))[0]).argv
    else:
        assert all(read_space(path, engine, "").knobs for engine in ("vllm", "sglang", "llama_cpp"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
