"""The recipe that sparkrun is given for one trial."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.engines import engine_for
from autotune.launch import Copy, Launch
from autotune.launchers import shell
from autotune.recipes.docker_options import use_of
from autotune.recipes.nodes import for_any_node, sizes
from autotune.recipes.read.docker_flags import to_executor_config

_NAME_FLAGS = {"vllm": "--served-model-name", "sglang": "--served-model-name", "llama_cpp": "--alias"}


def docker_arguments(launch: Launch) -> list[str]:
    """Return the options that hand on the docker flags for which a recipe has no key."""
    _, left = to_executor_config(launch.docker_flags)
    # sparkrun asks for the GPU, joins the host's network and sets the seccomp profile itself.
    own = ("--runtime", "--network", "--security-opt")
    passed = [flag for flag in left if use_of(flag[0]) in ("trial", "untrusted") and flag[0] not in own]
    return [f"--executor-args={shlex.join(filter(None, flag))}" for flag in passed]


def trial_recipe(launch: Launch, *, name: str, port: int, env: Mapping[str, str]) -> dict[str, Any]:
    """sparkrun replaces a running server of the same model, port and served name, so a trial has its own of both."""
    launch = replace(launch, env=env)
    if launch.nodes > 1:  # sparkrun adds each node's flags to the very end of the command
        launch = replace(for_any_node(launch), shell_after="")
    engine = engine_for(launch.engine)
    arguments = engine.arguments(launch)
    if flag := _NAME_FLAGS.get(launch.engine):
        arguments.set(flag, name)
    defaults: dict[str, Any] = {"host": "127.0.0.1", "port": port, "served_model_name": name}
    defaults |= sizes(launch.argv)
    if drafter := next((one.name for one in engine.weights(launch) if one.is_drafter), None):
        defaults["speculative_config"] = json.dumps({"model": drafter})  # where sparkrun looks for what to fetch
    config, _ = to_executor_config(f for f in launch.docker_flags if f[0] not in ("--restart", "--rm", "--network"))
    if launch.style == "docker" or launch.container_command:  # whose command has the entrypoint's words in it
        config.pop("entrypoint", None)
    steps = [{"copy": step.source, "dest": step.dest} if isinstance(step, Copy) else step for step in launch.pre_exec]
    mods: list[object] = []
    for mod in launch.mods:
        folder = f"/workspace/mods/{Path(mod.name).name}"
        mods += [
            {"copy": mod.path, "dest": folder},
            f"chmod +x {json.dumps(folder)}/run.sh; {shell.mod_script(folder)}",
        ]
    recipe = {
        "recipe_version": "2",
        "model": launch.model,
        "model_revision": launch.revision,
        "runtime": launch.engine.replace("_", "-"),
        "container": launch.image,
        "min_nodes": launch.nodes,
        "defaults": defaults,
        "env": dict(launch.env),
        "executor_config": {"entrypoint": "", **config},
        "pre_exec": [*mods, *steps],
        "command": arguments.launch().script(),
    }
    return {key: value for key, value in recipe.items() if value}
