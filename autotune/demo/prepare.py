"""Everything that `autotune demo` does before it starts an ordinary study."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

from autotune.demo.cache import Say, cached
from autotune.demo.image import ensure_image, why_no_docker
from autotune.demo.llama import llama_prefix
from autotune.demo.model import model_files
from autotune.demo.recipe import recipe_text
from autotune.errors import InputError

DemoLauncher = Literal["docker", "process"]
STUDY_FILE = "demo.yaml"
RECIPE_FILE = "smollm2.yaml"


@dataclass(frozen=True)
class Demo:
    """A study file that is ready to run, and the launcher that it needs."""

    study_file: Path
    launcher: DemoLauncher


def prepare_demo(*, launcher: str | None, say: Say) -> Demo:
    """Fetch what is not cached yet, and write the study file. With no `launcher`, Docker is used if it answers."""
    chosen = _choose_launcher(launcher, say)
    prefix = llama_prefix(say)
    model = model_files(prefix, say)["q8_0"]
    if chosen == "docker":
        program, image = "llama-server", ensure_image(prefix, say)
    else:
        program, image = str(prefix / "bin" / "llama-server"), None
    recipe = recipe_text(model, program=program, image=image)
    study = resources.files("autotune.demo").joinpath("study.yaml").read_text(encoding="utf-8")
    folder = _folder_of({RECIPE_FILE: recipe, STUDY_FILE: f"{study}launcher: {chosen}\n"}, say)
    return Demo(folder / STUDY_FILE, chosen)


def _choose_launcher(asked: str | None, say: Say) -> DemoLauncher:
    if asked not in (None, "docker", "process"):
        raise InputError(f"The demo cannot use the launcher {asked!r}. Give --launcher docker or --launcher process.")
    obstacle = "you asked for it" if asked == "process" else why_no_docker()
    if obstacle is None:
        say("Each trial runs in a container (the docker launcher).")
        return "docker"
    if asked == "docker":
        raise InputError(
            f"The demo cannot use the docker launcher: {obstacle}. `autotune doctor` says how to set Docker up; "
            "or run without a container: autotune demo --launcher process"
        )
    say(f"Each trial runs on this machine with no container (the process launcher): {obstacle}.")
    return "process"


def _folder_of(texts: Mapping[str, str], say: Say) -> Path:
    """A folder with these files. It is named after them, so a running study's files never change."""

    def write(folder: Path) -> None:
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")

    digest = hashlib.sha256(repr(texts).encode()).hexdigest()
    return cached(f"demo-{digest[:8]}", write, say)
