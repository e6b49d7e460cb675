"""What makes a study's boots cheaper or more costly. It is found at set-up, so that the search needs no I/O."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection

from autotune.engines import engine_for
from autotune.hosts.host import Host
from autotune.launch import Launch
from autotune.launchers import ask
from autotune.records import Study, Usage
from autotune.secrets import Secrets
from autotune.space import Knob, Settings


def compile_knobs(study: Study, launch_of: Callable[[Settings], Launch]) -> tuple[str, ...]:
    """Return the names of the knobs whose values do not all share one compile cache key."""
    engine = engine_for(study.engine)

    def changes_the_key(knob: Knob) -> bool:
        around = {**study.baseline, **dict([knob.when] if knob.when else [])}
        variants = (study.space.complete({**around, knob.name: value}, random.Random(0)) for value in knob.values)
        return len({engine.compile_key(launch_of(settings), study.facts) for settings in variants}) > 1

    return tuple(dict.fromkeys(knob.name for knob in study.space.knobs if changes_the_key(knob)))


def has_fast_loader(study: Study, host: Host, launches: Collection[Launch], secrets: Secrets) -> bool:
    """Return whether each launch, one for each image, could load its weights with the engine's fast loader.

    An engine's help names the loader whether or not its package is installed, so the image's Python is asked.
    """
    engine = engine_for(study.engine)
    is_a_knob = any(engine.subject(knob.name) == "--load-format" for knob in study.space.knobs)
    if is_a_knob or not host.gpu:  # the loader writes straight into a GPU's memory
        return False
    for launch in launches:
        package = engine.knowing(study.usages.get(launch.image or "", Usage())).fast_loader(launch, study.facts)
        if not package:
            return False
        script = f"import importlib.util; print('installed:', bool(importlib.util.find_spec({package!r})))"
        if "installed: True" not in ask(host, launch, (_python_of(launch), "-c", script), study.launch, secrets):
            return False
    return True


def _python_of(launch: Launch) -> str:
    """Return the Python that runs the launch's server: its program, or else the one beside that."""
    folder, slash, program = launch.argv[0].rpartition("/")
    return launch.argv[0] if program.startswith("python") else f"{folder}{slash}python3"
