"""The migration of a `docker run` script that was stored when scripts were read more loosely."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace

from autotune.errors import InputError
from autotune.launch import ContainerCommand, Launch
from autotune.recipes.container_command import container_launch
from autotune.recipes.read.companions import Companions
from autotune.recipes.read.kinds import RECIPE_KEY
from autotune.recipes.read.start_command import StartCommand, read_start
from autotune.recipes.read.tidy import tidy
from autotune.recipes.script.expansion import Expander
from autotune.recipes.script.paste import pasted_starts
from autotune.recipes.script.starts import DOCKER_RUN
from autotune.recipes.script.variables import UNCERTAIN
from autotune.recipes.text.shell import ShellError, secrets_in
from autotune.records import Source, Study, Trial
from autotune.spaces.apply import launch_for


def upgraded_script(source: Source, study: Study, trial: Trial | None) -> Source:
    """Name a script's form. If it is now refused, or read otherwise than `trial` ran it, it becomes that launch."""
    text, had_form = tidy(source.text), source.form == "script"
    if not DOCKER_RUN.search(text) or (RECIPE_KEY.search(text) and not had_form):
        return source
    source = replace(source, form="script")
    if trial is None:
        return source
    with suppress(InputError):
        read = launch_for(source, {**study.fixed, **trial.settings}, study.facts)
        if had_form or (read.argv, read.env, read.image) == (trial.argv, trial.env, trial.image):
            return source
    runs = []
    for start in pasted_starts(text, Expander("", source.placeholders, Companions({}))):
        with suppress(ShellError):
            runs.append(read_start(start))
    if not runs:
        return source
    run = max(runs, key=lambda run: (run.server.engine is not None, len(run.arguments)))
    return replace(source, form="container", placeholders={}, launch=_as_it_ran(run, trial))


def _as_it_ran(run: StartCommand, trial: Trial) -> Launch:
    """Return the trial's image, words and variables with the script's Docker options."""
    flags = [
        (option.name, option.value and UNCERTAIN.sub(r"${\1}", option.value))
        for option in run.options
        if option.name not in ("--env", "--entrypoint")
    ]
    # A word such as `$(nproc)` was left to the container's shell.
    live = {word: f'"{word}"' for word in trial.argv if re.search(r"\$[({]|`", word) and not secrets_in(word)}
    if live or run.script:
        server = run.server
        launch = Launch("", "docker", None, trial.argv, shell_before=server.before, shell_after=server.after)
        script = replace(launch, shell_words=server.shell_words | live).script()
        command = ContainerCommand(("bash",), ("-c", script), trial.env)
    else:
        split = len(run.lead)
        command = ContainerCommand(trial.argv[:split], trial.argv[split:], trial.env, run.is_lead_implied)
    return container_launch(str(trial.image), command, flags)
