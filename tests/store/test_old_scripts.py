"""A script that was stored with no form keeps the reading that its trials were measured with."""

from dataclasses import replace

import pytest

from autotune.recipes import render, write_back
from autotune.records import Source, Study, Trial
from autotune.space import Space
from autotune.store.old_scripts import upgraded_script


def migrated(text, *argv):
    trial = Trial(0, {}, "baseline", argv=argv, image="i")
    return upgraded_script(Source("/old.sh", text), Study("old", Space(()), {}), trial)


def test_one_that_reads_as_it_ran_stays_a_script():
    assert migrated("M=a\ndocker run i vllm serve $M\n", "vllm", "serve", "a").form == "script"


@pytest.mark.parametrize("condition", ["[ -d /m ]", "false"], ids=["now refused", "now read otherwise"])
@pytest.mark.parametrize("more", [(), ("-t", "$(nproc)")])
def test_any_other_becomes_the_launch_of_its_trial_and_is_exported_as_a_command(condition, more):
    text = f"M=a\nif {condition}; then\n  M=b\nfi\ndocker run --ipc host i vllm serve $M {' '.join(more)}\n"
    source = migrated(text, "vllm", "serve", "b", *more)

    launch = render(source)
    export = write_back(source, replace(launch, argv=(*launch.argv, "--x")))

    assert launch.argv == ("vllm", "serve", "b", *more)
    assert launch.script().endswith('"$(nproc)"') == bool(more)
    again = render(Source("/new.sh", export.text, form="script"))
    assert again.argv == (*launch.argv, "--x") and ("--ipc", "host") in again.docker_flags
