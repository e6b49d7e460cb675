"""The real sparkrun's dry run, as the judge of what a recipe means to it."""

import os
import shutil
from dataclasses import replace

import pytest

from autotune.recipes import write_back
from benchmarks.recipe_survey import agrees, dry_run, served
from tests.recipes import samples
from tests.recipes.samples import rendered
from tests.support.needs import need


@pytest.fixture
def sparkrun():
    path = os.environ.get("AUTOTUNE_TEST_SPARKRUN") or shutil.which("sparkrun")
    need(path, "sparkrun")
    return path


@pytest.mark.parametrize(
    "text",
    [
        samples.COMMANDLESS,
        "model: a/b\nruntime: sglang\ndefaults: {port: 1234, max_model_len: 9, disable_radix_cache: true}\n",
        "model: a/b:Q8_0\nruntime: llama-cpp\ndefaults: {max_model_len: 9, flash_attn: true, jinja: true}\n",
    ],
    ids=["vllm", "sglang", "llama.cpp"],
)
def test_a_recipe_without_a_command_renders_as_under_sparkrun(sparkrun, tmp_path, text):
    launch = rendered(text)
    output = dry_run(sparkrun, text, launch, tmp_path)
    assert agrees(served(output), launch), output
    assert launch.image in output


@pytest.mark.parametrize("text", [samples.EUGR, samples.COMMANDLESS, samples.SNIPPET], ids=["v1", "v2", "docker"])
def test_sparkrun_renders_an_export_to_the_same_words_and_fetches_its_drafter(sparkrun, tmp_path, text):
    launch = rendered(text.replace("speculative", "other"))
    drafter = '{"method":"dflash","model":"acme/draft","extra":{"n":1}}'
    launch = replace(launch, argv=(*launch.argv, "--speculative-config", drafter, "--note", "{port} it's {{x}} $(id)"))
    export = write_back(samples.source_of(text.replace("speculative", "other")), launch, format="recipe")
    output = dry_run(sparkrun, export.text, launch, tmp_path)
    assert agrees(served(output), launch), output
    assert "acme/draft" in output.replace(drafter, "")
