"""From a recipe's text to what would run."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType

from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes import nodes
from autotune.recipes.config_flags import with_config_flags
from autotune.recipes.formats import FORMS, Form
from autotune.recipes.read.companions import Companions
from autotune.recipes.read.recipe import Recipe
from autotune.recipes.read.tidy import tidy
from autotune.recipes.text.shell import secrets_in
from autotune.records import Source
from autotune.space import Value

NO_VALUES: Mapping[str, Value] = MappingProxyType({})


def tidied(source: Source) -> Source:
    if source.form != "recipe":
        return replace(source, text=tidy(source.text))
    includes = {reference: tidy(text) for reference, text in source.includes.items()}
    return replace(source, text=tidy(source.text), includes=includes)


def form_of(source: Source, supplied: Mapping[str, Value]) -> Form:
    """The reading of a tidied source that is not a recipe."""
    return FORMS[source.form](source, supplied, Companions(source.includes))


def placeholders(source: Source) -> dict[str, Value]:
    """Every placeholder that the recipe uses, with its default, or None if it has none."""
    source = tidied(source)
    if source.form == "recipe":
        return Recipe(source, {}, cluster=False).placeholders()
    return form_of(source, {}).placeholders()


def with_its_launch(source: Source) -> Source:
    """Return the source with the launch that it is read as now, so that a study keeps that reading for good.

    A recipe is a template that is filled in anew for each trial, and so is a file that still lacks a value.
    """
    if source.form != "recipe":
        with suppress(InputError):
            return replace(source, launch=form_of(tidied(source), source.placeholders).launch())
    return source


def render(source: Source, defaults: Mapping[str, Value] = NO_VALUES, *, cluster: bool = False) -> Launch:
    """What the recipe would run, with `source.placeholders` and then `defaults` filled in.

    Unless `cluster`, a recipe that only defaults to several nodes is made to run on one.
    """
    source = tidied(source)
    supplied = {**source.placeholders, **defaults}
    if source.form == "recipe":
        launch = with_config_flags(Recipe(source, supplied, cluster=cluster).launch(), source.config_flags)
        launch = nodes.settle(launch, cluster=cluster) if source.config_flags else launch
    else:
        stored = None if defaults else source.launch
        launch = with_config_flags(stored or form_of(source, supplied).launch(), source.config_flags)
        launch = nodes.settle(launch, cluster=cluster)
    hooks = [step for step in (*launch.pre_exec, *launch.post_exec, *launch.post_commands) if isinstance(step, str)]
    flags = [value or "" for _, value in launch.docker_flags]
    texts = [launch.script(), *launch.env.values(), *hooks, *flags]
    return replace(launch, secrets=tuple(dict.fromkeys(name for text in texts for name in secrets_in(text))))
