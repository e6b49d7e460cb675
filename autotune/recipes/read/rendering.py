"""From a recipe's text to what would run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from autotune.recipes.launch import Launch
from autotune.recipes.read.recipe import Recipe
from autotune.recipes.read.snippet import Snippet
from autotune.recipes.read.tidy import is_snippet, tidy
from autotune.recipes.text.shell import secrets_in
from autotune.records import Source
from autotune.space import Value

NO_VALUES: Mapping[str, Value] = MappingProxyType({})


def tidied(source: Source) -> Source:
    includes = {reference: tidy(text) for reference, text in source.includes.items()}
    return replace(source, text=tidy(source.text), includes=includes)


def placeholders(source: Source) -> dict[str, Value]:
    """Every placeholder that the recipe uses, with its default, or None if it has none."""
    source = tidied(source)
    reading = Snippet(source, {}) if is_snippet(source.text) else Recipe(source, {}, cluster=False)
    return reading.placeholders()


def render(source: Source, defaults: Mapping[str, Value] = NO_VALUES, *, cluster: bool = False) -> Launch:
    """What the recipe would run, with `source.placeholders` and then `defaults` filled in.

    Unless `cluster`, a recipe that only defaults to several nodes is made to run on one.
    """
    source = tidied(source)
    supplied = {**source.placeholders, **defaults}
    if is_snippet(source.text):
        launch = Snippet(source, supplied).launch(cluster=cluster)
    else:
        launch = Recipe(source, supplied, cluster=cluster).launch()
    hooks = [step for step in (*launch.pre_exec, *launch.post_exec, *launch.post_commands) if isinstance(step, str)]
    flags = [value or "" for _, value in launch.docker_flags]
    texts = [launch.script(), *launch.env.values(), *hooks, *flags]
    return replace(launch, secrets=tuple(dict.fromkeys(name for text in texts for name in secrets_in(text))))
