"""What the report prints under "How to reproduce it" asks for the same study again."""

import shlex
import subprocess
from dataclasses import replace

import pytest
import yaml

from autotune.report import commands, study_file
from autotune.report.blocks import Code
from autotune.report.review import Review
from autotune.report.sections.reproduce import reproduce
from autotune.study.options import Options, read_options
from autotune.study.plan import make_plan
from autotune.study.setup import set_up_study
from autotune.study.study_file import StudyRequest, read_request

RECIPE = """\
model: example/model
command: |
  vllm serve {model} --max-num-seqs {seqs} --kv-cache-dtype auto --no-enable-prefix-caching
"""
PROMPTS = '{"prompt": "Describe project Nightingale."}\n{"prompt": "And its budget?"}\n'
ASKED = {
    "a shipped space": {"space": "kv-cache", "set": {"seqs": 4}, "trials": 9},
    "every kind of option": {
        "set": {"seqs": 8, "kv_cache_dtype": "fp8", "--block-size": 32},
        "space": {
            "kv_cache_dtype": ["auto", "fp8"],
            "prefix_caching": True,
            "env.MODE": ["on", "010", None],
            "speculative_method": {"none": None, "dflash": {"model": "a/b", "num_speculative_tokens": [1, 3]}},
        },
        "workloads": [{"prompts": "day.jsonl", "max_tokens": 64}, {"name": "chat", "depth": [0, 99], "time_cap": 90}],
        "concurrency": [4, 1],
        "targets": ["ttft_p90<1500ms", "decode>20"],
        "objectives": ["throughput", "quality", "memory"],
        "budget": "1h30m",
        "temperature": 0.6,
        "max_loss": 0,
        "sampler": "tpe",
        "racing": False,
        "seed": 5,
        "quality": "fidelity",
        "quick": True,
        "boot_timeout": "20m",
        "stall_timeout": 45,
        "memory_floor": 0.5,
    },
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name, text in {"model.yaml": RECIPE, "other.yaml": RECIPE, "day.jsonl": PROMPTS}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def planned(path, text):
    path.write_text(text)
    return set_up_study(read_request(str(path), Options()))


def assert_same(again, first):
    assert replace(again, name=first.name, uid=first.uid, notes=first.notes) == first


@pytest.mark.parametrize("asked", ASKED.values(), ids=ASKED)
def test_the_study_file_plans_the_same_study(folder, asked):
    first = planned(folder / "first.yaml", yaml.safe_dump({"recipe": "model.yaml", **asked}, sort_keys=False)).study
    (text,) = [block.text for block in reproduce(Review(first)) if isinstance(block, Code) and block.language == "yaml"]

    again = planned(folder / "study.yaml", text)

    assert_same(again.study, first)
    assert make_plan(again)
    assert "Nightingale" not in text
    assert str(folder) not in text


@pytest.mark.parametrize("asked", ASKED.values(), ids=ASKED)
def test_the_commands_of_a_post_plan_the_same_study(folder, asked):
    first = planned(folder / "first.yaml", yaml.safe_dump({"recipe": "model.yaml", **asked}, sort_keys=False)).study
    script = "\n".join(['autotune() { printf "%s\\n" "$@"; }', *study_file.public_commands(first, commands.WIDTH)])

    _, _, file, *words = subprocess.check_output(["sh", "-c", script], text=True).splitlines()

    assert_same(set_up_study(read_request(file, options_of(words))).study, first)


def options_of(words):
    flags, rest = {}, iter(words)
    for flag in rest:
        flags.setdefault(flag.removeprefix("--"), []).append(flag == "--quick" or next(rest))
    return read_options({flag: values if len(values) > 1 else values[0] for flag, values in flags.items()})


def test_a_comparison_is_a_command_with_the_same_options():
    given = {"set": ["seqs=4"], "workloads": ["chat", "day.jsonl"], "concurrency": "2,8", "budget": "2h", "quick": True}
    first = set_up_study(StudyRequest(("model.yaml", "other.yaml"), read_options(given))).study

    _, _, one, other, *words = study_file.command_words(first)

    assert_same(set_up_study(StudyRequest((one, other), options_of(words))).study, first)


def test_a_shell_gets_the_words_of_a_command_and_fills_in_only_its_secrets():
    words = ["", "$(false)", "it's", "--config", '{"key": "${SECRET}"}', *(f"--flag-{number}" for number in range(20))]
    command = commands.folded(["printf", r"%s\n", *words])

    printed = subprocess.check_output(["/bin/sh", "-c", command], text=True, env={"SECRET": "a b"})

    assert printed.splitlines() == [word.replace("${SECRET}", "a b") for word in words]
    assert max(map(len, command.splitlines())) <= 80
    assert shlex.split(commands.folded(words[:3])) == words[:3]


@pytest.mark.parametrize(("size_bytes", "boot"), [(None, "5m"), (270e6, "1m 30s"), (100e9, "5m")])
def test_a_plan_expects_a_small_model_to_boot_sooner(folder, size_bytes, boot):
    new = planned(folder / "study.yaml", "recipe: model.yaml\nset: {seqs: 4}")
    study = replace(new.study, facts=replace(new.study.facts, size_bytes=size_bytes))

    assert f"assumes {boot} to boot" in make_plan(replace(new, study=study)).estimate
