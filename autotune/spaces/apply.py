"""From a recipe and settings to the launch that a trial runs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from autotune.engines import Engine, engine_for
from autotune.engines.base import ENV
from autotune.engines.named import DTYPE, KV_DTYPE
from autotune.engines.values import typed
from autotune.errors import InputError
from autotune.launch import Launch
from autotune.recipes import placeholders, render
from autotune.recipes.nodes import gpus
from autotune.records import ModelFacts, Source, Usage
from autotune.space import METHOD, RECIPE, TOKENS, Settings, Value, key_of
from autotune.spaces.knobs import DEFAULTS, check_name, checked, is_knob
from autotune.spaces.secret_values import with_live_references
from autotune.spelling import did_you_mean


def placeholder_values(settings: Settings) -> dict[str, Value]:
    return {name.removeprefix(DEFAULTS): value for name, value in settings.items() if name.startswith(DEFAULTS)}


def engine_in(image: Value, name: str, usages: Mapping[str, Usage]) -> Engine:
    """Return the engine in the version that this image holds, if it was asked for its flags."""
    usage = usages.get(str(image or ""))
    return engine_for(name).knowing(usage) if usage else engine_for(name)


@dataclass
class LaunchMaker:
    """Gives one recipe many settings, and renders it only once for each set of placeholders."""

    source: Source
    facts: ModelFacts
    cluster: bool = False
    usages: Mapping[str, Usage] = field(default_factory=dict)
    _renderings: dict[tuple[str, bool], Launch] = field(default_factory=dict, init=False)

    def launch(self, settings: Settings) -> Launch:
        """Apply `settings`, which need not lie in any space. A value that the recipe has leaves its words alone."""
        recipe, edited = self._before_and_after(settings, self.cluster)
        if gpus(edited.argv) > gpus(recipe.argv):  # a knob asks for more Sparks, so nothing is changed for one
            recipe, edited = self._before_and_after(settings, True)
            if gpus(edited.argv) > gpus(recipe.argv):
                edited = replace(edited, nodes=max(edited.nodes, gpus(edited.argv)))
        for name in recipe.env.keys() | edited.env.keys():
            changed = recipe.env.get(name) != edited.env.get(name)
            if changed and re.search(rf"(?<![\w-]){re.escape(name)}=", recipe.shell_before):
                raise InputError(
                    f"{self.source.origin}: the command itself sets {name}, so the knob {ENV}{name} would have no "
                    "effect. Move the variable to the recipe's `env`."
                )
        return with_live_references(recipe, edited)

    def _before_and_after(self, settings: Settings, cluster: bool) -> tuple[Launch, Launch]:
        filled = placeholder_values(settings)
        key = (key_of(filled), cluster)
        if key not in self._renderings:
            self._renderings[key] = render(self.source, filled, cluster=cluster)
        recipe = self._renderings[key]
        knobs = {name: value for name, value in settings.items() if name != RECIPE and not name.startswith(DEFAULTS)}
        engine = engine_in(knobs.get("image", recipe.image), recipe.engine, self.usages)
        return recipe, engine.apply(recipe, knobs, self.facts)


def launch_for(source: Source, settings: Settings, facts: ModelFacts, *, cluster: bool = False) -> Launch:
    return LaunchMaker(source, facts, cluster).launch(settings)


def check_placeholder(name: str, known: Mapping[str, Value], where: str) -> None:
    if name not in known:
        hint = did_you_mean(DEFAULTS + name, (DEFAULTS + other for other in known), cutoff=0.85)
        raise InputError(
            f"{where}: the recipe does not use a placeholder {{{name}}}, so {DEFAULTS}{name} would have no effect."
            f"{hint} It uses {', '.join(known) or 'none'}; any flag of the server can be a knob instead."
        )


def apply_sets(source: Source, sets: Mapping[str, str]) -> tuple[Source, Settings]:
    """Sort `--set NAME=TEXT` into the recipe's placeholders and the values of knobs. One name can be both."""
    known = placeholders(source) if sets else {}
    filled, knobs = dict(source.placeholders), {}
    for name, text in sets.items():
        value = _typed(name, text)
        if is_knob(name) or name not in known:
            check_name(name, "--set", others=known)
            value = knobs[name] = checked(name, value, "--set")
        if name.startswith(DEFAULTS):
            check_placeholder(name.removeprefix(DEFAULTS), known, "--set")
            filled[name.removeprefix(DEFAULTS)] = value
        elif name in known and (name not in knobs or name in (DTYPE, KV_DTYPE, TOKENS) or known[name] is None):
            # A method, model or image is left to its knob, which also drops what belonged to the old one.
            filled[name] = checked(DEFAULTS + name, value, "--set")
    source = replace(source, placeholders=filled)
    if formats := [name for name in (DTYPE, KV_DTYPE) if name in filled and name in knobs]:
        launch = render(source)
        spelled = {name: engine_for(launch.engine).tidy(launch, name, filled[name]) for name in formats}
        source = replace(source, placeholders={**filled, **spelled})
    return source, knobs


def knob_values(source: Source, sets: Mapping[str, str]) -> Settings:
    """Read `--set NAME=TEXT` as knobs for a recipe that is already stored. A placeholder becomes `defaults.NAME`."""
    _, knobs = apply_sets(source, sets)
    others = {DEFAULTS + name: _typed(DEFAULTS + name, text) for name, text in sets.items() if name not in knobs}
    return {**knobs, **others}


def _typed(name: str, text: str) -> Value:
    word = text.strip().lower()
    if word in ("unset", "null") or (name == METHOD and not word):
        return None
    if word in ("true", "false") and is_knob(name) and not name.startswith((ENV, DEFAULTS)):
        return word == "true"
    return typed(text.strip())
