"""From a recipe's text to what would run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from autotune.recipes import nodes
from autotune.recipes.formats import FORMS, Form
from autotune.recipes.launch import Launch
from autotune.recipes.read.companions import Companions
from autotune.recipes.read.kinds import is_docker_command
from autotune.recipes.read.recipe import Recipe
from autotune.recipes.read.tidy import tidy
from autotune.recipes.text.shell import secrets_in
from autotune.records import Source
from autotune.space import Value

NO_VALUES: Mapping[str, Value] = MappingProxyType({})


def tidied(source: Source) -> Source:
    if form_name(source) != "recipe":
        return replace(source, text=tidy(source.text))
    includes = {reference: tidy(text) for reference, text in source.includes.items()}
    return replace(source, text=tidy(source.text), includes=includes)


def form_name(source: Source) -> str:
    """The first release stored no form, and knew two."""
    return source.form or ("script" if is_docker_command(tidy(source.text)) else "recipe")


def form_of(source: Source, supplied: Mapping[str, Value]) -> Form:
    """The reading of a tidied source that is not a recipe."""
    return FORMS[form_name(source)](source, supplied, Companions(source.includes))


def placeholders(source: Source) -> dict[str, Value]:
    """Every placeholder that the recipe uses, with its default, or None if it has none."""
    source = tidied(source)
    if form_name(source) == "recipe":
        return Recipe(source, {}, cluster=False).placeholders()
    return form_of(source, {}).placeholders()


def render(source: Source, defaults: Mapping[str, Value] = NO_VALUES, *, cluster: bool = False) -> Launch:
    """What the recipe would run, with `source.placeholders` and then `defaults` filled in.

    Unless `cluster`, a recipe that only defaults to several nodes is made to run on one.
    """
    source = tidied(source)
    supplied = {**source.placeholders, **defaults}
    if form_name(source) == "recipe":
        launch = Recipe(source, supplied, cluster=cluster).launch()
    else:
        launch = nodes.settle(form_of(source, supplied).launch(), cluster=cluster)
    hooks = [step for step in (*launch.pre_exec, *launch.post_exec, *launch.post_commands) if isinstance(step, str)]
    flags = [value or "" for _, value in launch.docker_flags]
    texts = [launch.script(), *launch.env.values(), *hooks, *flags]
    return replace(launch, secrets=tuple(dict.fromkeys(name for text in texts for name in secrets_in(text))))
