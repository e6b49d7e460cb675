"""Take every recipe in a folder through rendering, each named knob, export and re-reading.

    python benchmarks/recipe_survey.py FOLDER [--sparkrun PATH] [--set NAME=VALUE]...

Nothing is booted. With sparkrun, each file's export with all the knobs changed also goes through its dry run.
"""

from __future__ import annotations

import argparse
import difflib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from autotune.engines import engine_for
from autotune.errors import AutotuneError
from autotune.recipes import Launch, placeholders, read_source, render, write_back
from autotune.recipes.read.server import find_server
from autotune.records import ModelFacts, Source
from autotune.space import METHOD, NO_SPECULATION, TOKENS, Settings
from autotune.spaces.apply import launch_for

# Two values for each knob, so that one differs from the recipe's own.
_TORCH = {"dtype": ("float16", "bfloat16"), "kv_cache_dtype": ("fp8_e5m2", "auto")}
VALUES = {
    "vllm": {**_TORCH, METHOD: ("ngram", "mtp")},
    "sglang": {**_TORCH, METHOD: ("ngram", "mtp")},
    "llama_cpp": {"dtype": ("Q4_K_M", "Q8_0"), "kv_cache_dtype": ("q8_0", "f16"), METHOD: ("ngram", "mtp")},
}
UNTOUCHED = ("engine", "style", "pre_exec", "post_exec", "post_commands", "docker_flags", "nodes", "revision")
Check = tuple[str, bool]


def dry_run(sparkrun: str, text: str, launch: Launch, folder: Path) -> str:
    """What sparkrun prints for this recipe, with no network, no Docker and an empty home."""
    stubs = folder / "bin"
    stubs.mkdir(parents=True, exist_ok=True)
    for name in ("git", "docker", "ssh", "rsync", "sudo"):
        # Docker has every image, so that sparkrun does not set out to build one.
        (stubs / name).write_text('#!/bin/sh\n[ "$1 $2" = "image inspect" ]\n')
        (stubs / name).chmod(0o755)
    for mod in yaml.safe_load(text).get("mods") or ():
        empty = folder / "mods" / mod.removeprefix("mods/")
        empty.mkdir(parents=True, exist_ok=True)
        (empty / "run.sh").touch()
    (folder / "recipe.yaml").write_text(text)
    hosts = ",".join(f"127.0.0.{number}" for number in range(1, launch.nodes + 1))
    done = subprocess.run(
        [sparkrun, "-v", "run", "recipe.yaml", "-H", hosts, "--dry-run", "--no-auto-detect", "--no-sync-tuning"],
        cwd=folder,
        env={
            "HOME": str(folder),
            "PATH": f"{stubs}{os.pathsep}{os.defpath}",
            "SPARKRUN_NO_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
        },
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    return f"{done.stdout}\n\n{done.stderr}"


def served(output: str) -> tuple[str, ...]:
    """The server's words in a dry run's output."""
    lines = output.partition("Serve command:\n")[2].partition("\n\n")[0].splitlines()
    return find_server("\n".join(line.removeprefix("  ") for line in lines)).argv if lines else ()


def agrees(theirs: Sequence[str], launch: Launch) -> bool:
    """sparkrun appends a served name and its cluster's flags, and gives llama.cpp the file that it downloads."""
    ours, theirs = list(launch.argv), list(theirs)
    if "-hf" in ours and "-m" in theirs:
        at = ours.index("-hf")
        ours[at : at + 2] = theirs[at : at + 2]
    added = {word for word in theirs[len(ours) :] if word.startswith("-")}
    cluster = {"--nnodes", "--node-rank", "--master-addr", "--master-port", "--dist-init-addr"}
    allowed = {"--served-model-name", "--alias"} | (cluster if launch.nodes > 1 else set())
    return theirs[: len(ours)] == ours and added <= allowed


def as_eugr(text: str) -> list[str] | None:
    """The command's words under eugr's rule, or None where that fails."""
    recipe = yaml.safe_load(text)
    try:
        return shlex.split(recipe["command"].format(**recipe.get("defaults", {})).replace("\\\n", ""), comments=True)
    except (KeyError, IndexError, ValueError):
        return None


def changes(source: Source, base: Launch) -> Iterator[tuple[str, Settings]]:
    """For each named knob, settings that change the recipe's command."""
    values = {**VALUES[base.engine], "prefix_caching": (False, True), TOKENS: (2, 3)}
    speculates = engine_for(base.engine).speculation(base) is not None
    for knob, candidates in values.items():
        context = {METHOD: "ngram"} if knob == TOKENS and not speculates else {}
        options = ({**context, knob: value} for value in candidates)
        yield knob, next((each for each in options if launch_for(source, each, ModelFacts()) != base), {})
    if speculates:
        yield "speculation off", {METHOD: NO_SPECULATION}


def round_trips(source: Source, launch: Launch, folder: Path, sizes: list[int]) -> Iterator[Check]:
    own = "docker" if launch.style == "docker" else "recipe"
    for format in ("recipe", "docker"):
        text = write_back(source, launch, format=format, comment="survey", folder=folder).text
        (folder / "export").write_text(text, newline="")
        again = render(read_source(str(folder / "export"))[0])
        same = (again.argv, again.image) == (launch.argv, launch.image) and launch.env.items() <= again.env.items()
        if format == own:
            same &= again.env == launch.env and all(getattr(again, n) == getattr(launch, n) for n in UNTOUCHED)
            same &= all(line in text for line in source.text.splitlines() if line.startswith("#"))
            sizes.append(sum(line[0] == "+" for line in difflib.ndiff(source.text.splitlines(), text.splitlines())))
        elif launch.nodes > 1:
            same = render(read_source(str(folder / "export"))[0], cluster=True).argv == launch.argv
        yield f"{format} exports that re-read the same", same
        if format == own == "recipe":
            before, after = yaml.safe_load(source.text), yaml.safe_load(text)
            kept = [key for key in before if key not in ("command", "defaults", "env", "model")]
            in_order = [key for key in after if key in before] == [*before]
            yield "exports that keep other keys and order", in_order and all(before[k] == after[k] for k in kept)
            if as_eugr(source.text) or (launch.style == "eugr" and source.placeholders):
                words = as_eugr(text) or []
                yield "exports that render under eugr's rule", " ".join(launch.argv) in " ".join(words)


def survey(path: Path, options: argparse.Namespace, folder: Path, sizes: list[int]) -> Iterator[Check]:
    source, _ = read_source(str(path))
    sets = dict(item.split("=", 1) for item in options.set)
    lacking = {name: sets[name] for name, value in placeholders(source).items() if value is None and name in sets}
    source = replace(source, placeholders=lacking)
    base = render(source)
    yield "files that render", True
    if base.engine not in VALUES:
        return
    yield from round_trips(source, base, folder, sizes)
    together: dict[str, object] = {}
    for knob, settings in changes(source, base):
        yield f"files that take {knob}", bool(settings)
        yield from round_trips(source, launch_for(source, settings, ModelFacts()), folder, sizes)
        together |= settings if knob not in (METHOD, "speculation off") else {}
    if options.sparkrun:
        launch = launch_for(source, together, ModelFacts())
        text = write_back(source, launch, format="recipe").text
        output = dry_run(options.sparkrun, text, launch, folder)
        yield "exports that sparkrun's dry run renders the same", agrees(served(output), launch)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sparkrun", default=shutil.which("sparkrun"), help="its path; empty to go without")
    parser.add_argument("--set", action="append", default=[], help="a value for a placeholder that has no default")
    options = parser.parse_args()
    passed: Counter[str] = Counter()
    tried: Counter[str] = Counter()
    sizes: list[int] = []
    for path in sorted(path for path in options.folder.rglob("*") if path.suffix in (".yaml", ".yml", ".txt", ".sh")):
        with tempfile.TemporaryDirectory() as scratch:
            checks: list[Check] = []
            try:
                checks.extend(survey(path, options, Path(scratch), sizes))
            except AutotuneError as error:
                print(error)
                checks.append(("files with no error" if checks else "files that render", False))
        tried.update(name for name, _ in checks)
        passed.update(name for name, ok in checks if ok)
        for name in {name for name, ok in checks if not ok}:
            print(f"{path}: not among the {name}")
    for name, count in tried.items():
        print(f"{passed[name]:5} of {count:<5} {name}")
    if sizes:
        print(f"Lines added or changed by an export: median {sorted(sizes)[len(sizes) // 2]}, most {max(sizes)}")
    return int(passed != tried)


if __name__ == "__main__":
    sys.exit(main())
