"""From a file to a study, and back to that file."""

import re
from dataclasses import replace

import pytest

from autotune.analysis.conclusions import conclude
from autotune.models.interval import Interval
from autotune.study import export
from tests.recipes.test_forms import CONFIG
from tests.report import studies
from tests.support.images import scripted_image
from tests.support.owner import BRIEF

UNIT = """\
[Service]
WorkingDirectory={folder}
Environment=LEVEL=2
ExecStart=bin/vllm serve acme/tiny --max-model-len 4096 --kv-cache-dtype auto
"""
COMPOSE = """\
services:
  llm:
    image: {image}
    volumes: ["./weights:/weights"]
    command: vllm serve /weights --max-model-len ${{CONTEXT}} --kv-cache-dtype auto
  chat:
    image: example/web-ui
"""


@pytest.mark.parametrize("name", ["heron.service", "compose.yaml"])
def test_a_file_starts_a_study_with_no_more_options_and_comes_back_once_it_is_gone(owner, name):
    text = UNIT.format(folder=owner.folder) if name == "heron.service" else COMPOSE.format(image=scripted_image())
    files = [owner.write(name, text), owner.write(".env", "CONTEXT=4096\n")]
    owner.write("weights/config.json", "{}")
    owner.write("space.yaml", "kv_cache_dtype: [auto, fp8_e4m3]\n")
    owner.run("study", "start", name, *BRIEF, "--trials", "2", "--sampler", "grid", "--yes")
    for file in files:
        file.unlink()
    assert [trial.outcome for trial in owner.study().trials[:2]] == ["measured", "measured"]
    owner.read("study", "export", "--trial", "1", "-o", "tuned")
    lines = (owner.folder / "tuned").read_text().splitlines(keepends=True)
    tuned = re.sub(r" auto\b", " fp8_e4m3", text)
    assert "".join(line for line in lines if not line.startswith("# autotune:")) == tuned


def test_a_file_with_no_image_is_planned_for_the_host(owner):
    owner.write("heron.yaml", CONFIG)
    assert "process launcher" in " ".join(owner.read("study", "plan", "heron.yaml").stdout.split())


@pytest.mark.parametrize(("speedup", "exported"), [(0.93, 0), (1.07, 4)])
def test_a_leader_is_exported_only_while_it_is_not_slower_than_the_baseline(monkeypatch, speedup, exported):
    study = studies.finished()
    leading = replace(studies.BETTER, kind="unconfirmed", speedup=Interval(speedup))
    monkeypatch.setattr(export, "conclude", lambda study: replace(conclude(study), verdict=leading))
    monkeypatch.setattr(export, "write_back", lambda *_, **__: export.Exported("", 0, "", ()))
    result = export.export_study(study)
    assert result.trial == exported
    assert any("measured slower than" in warning for warning in result.warnings) == (exported == 0)
    assert any(f"`autotune study resume {study.name} --budget " in warning for warning in result.warnings)
