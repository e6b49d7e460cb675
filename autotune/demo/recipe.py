"""The recipe that the demo tunes. Its paths are absolute, so that an export of it runs from any folder."""

from __future__ import annotations

import json
import shlex
from pathlib import Path

from autotune.demo.model import NAME

_RECIPE = """\
recipe_version: "2"
description: {name} on one CPU core, with llama.cpp's own defaults for the settings that are tuned.
runtime: llama-cpp
model: {model}
{container}
defaults:
  host: 127.0.0.1
  port: 8000
  ctx_size: 4096
  threads: 1
  served_model_name: smollm2

env:
  MKL_NUM_THREADS: "1"

command: |
  {program} \\
    --model {model_word} \\
    --alias {{served_model_name}} \\
    --host {{host}} \\
    --port {{port}} \\
    --ctx-size {{ctx_size}} \\
    --threads {{threads}} \\
    --device none \\
    --cache-ram 256 \\
    --offline \\
    --no-ui
"""

_CONTAINER = """\
container: {image}
executor_config:
  volumes:
    - {volume}
"""


def recipe_text(model: Path, *, program: Path | str, image: str | None) -> str:
    volume = _scalar(f"{model.parent}:{model.parent}:ro")
    return _RECIPE.format(
        name=NAME,
        model=_scalar(str(model)),
        model_word="{model}" if shlex.quote(str(model)) == str(model) else shlex.quote(str(model)),
        container=_CONTAINER.format(image=image, volume=volume) if image else "",
        program=shlex.quote(str(program)),
    )


def _scalar(text: str) -> str:
    """A JSON string is also a YAML one."""
    return json.dumps(text, ensure_ascii=False)
