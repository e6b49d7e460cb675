"""The space of one study: what a space file asks for, joined with the recipe and fitted to its model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.engines.base import SPECULATIVE
from autotune.engines.checkpoint import Checkpoint, dtype_name
from autotune.engines.named import KV_DTYPE, NEEDS_DRAFTER, method_name
from autotune.errors import InputError
from autotune.records import ModelFacts, Source, Usage
from autotune.space import DRAFTER, METHOD, NO_SPECULATION, TOKENS, Settings, Space, Value, looks_up
from autotune.spaces.builder import SpaceBuilder
from autotune.spaces.file import Choices, SpaceFile, read_space
from autotune.spaces.rules import avoid, drop_refused, new_refusals
from autotune.spaces.widen import Prospects, widened, with_additions


@dataclass(frozen=True)
class FittedSpace:
    """A space as it applies to one recipe. A trial runs `launch_for(source, {**fixed, **settings}, facts)`."""

    space: Space
    baseline: Settings  # a point of the space
    fixed: Settings  # `--set` values of knobs outside the space
    plain: Settings | None  # the reference, where the baseline quantises its KV cache or speculates
    ruled_out: tuple[tuple[str, str], ...]  # what, and why
    notes: tuple[str, ...]
    shipped: str | None  # the name of the shipped space that it was fitted from


def fit_space(
    source: Source,
    space: str | Path | Mapping[Any, Any] | None,
    sets: Settings,
    facts: ModelFacts,
    *,
    origin: str,
    cluster: bool = False,
    prospects: Prospects = Prospects(),  # noqa: B008 - frozen
    usages: Mapping[str, Usage] | None = None,
) -> FittedSpace:
    """Fit a space to a recipe. It is a shipped name, a file, a mapping from `origin`, or None for the default.

    A shipped space gains what is likely to win here, and loses what is known not to work. The user's own gains only
    what the user added, and loses only what the program itself refuses, by its answer in `usages`.
    """
    builder = SpaceBuilder(source, sets, facts, cluster=cluster, usages=usages or {})
    engine, launch = builder.engine, builder.launch
    if engine.is_pooling(launch) or Checkpoint(facts).is_pooling:
        raise InputError(
            f"{source.origin} serves embeddings or scores, and autotune can only tune a model that generates text."
        )
    asked = read_space(space, engine.name, origin)
    if asked.shipped and not engine.has_named_knobs:
        raise InputError(
            f"{source.origin} runs {engine.name!r}, for which autotune has no space of its own. Write a space of that "
            "server's flags, such as `--max-batch-size: [4, 16]`, and pass it with --space."
        )
    asked = widened(asked, builder, prospects) if asked.shipped else _renamed(asked, builder)
    _add_knobs(builder, with_additions(asked, builder, prospects.added))
    for conflict in engine.conflicts(launch, facts):
        avoid(builder, conflict, strictly=bool(asked.shipped))
    drop_refused(builder)
    has_drafter = any(knob.name == DRAFTER for knob in builder.knobs)
    if asked.shipped and METHOD in asked.knobs and not has_drafter and builder.own(METHOD) not in NEEDS_DRAFTER:
        reason = "they need a drafter, and none that fits is on the host's disk; --drafter NAME adds one"
        builder.ruled_out[f"{METHOD}=dflash, eagle3 or draft_model"] = reason
    _add_unvaried_knobs(builder, _plain(builder) or {})
    finished = builder.space()
    for drafter in prospects.drafters if asked.shipped else ():
        if any(drafter.name in knob.values for knob in finished.knobs):
            builder.notes.append(f"The drafter {drafter.name} is on the host's disk, so it is tried too.")
    if finished.size == 1:
        builder.notes.append("Nothing is left to vary, so the study can only measure the recipe. Try another --space.")
    notes = (*dict.fromkeys(builder.notes), *engine.cautions(launch))
    ruled_out = tuple(builder.ruled_out.items())
    return FittedSpace(finished, builder.baseline, builder.fixed, _plain(builder), ruled_out, notes, asked.shipped)


def _renamed(asked: SpaceFile, builder: SpaceBuilder) -> SpaceFile:
    """Rename each method to what it comes to. Without a drafter, SGLang's EAGLE is MTP."""
    if METHOD not in asked.knobs or DRAFTER in asked.knobs:
        return asked
    methods, under_method = [], dict(asked.under_method)
    for method in asked.knobs[METHOD].values:
        name, result = method_name(method), builder.own(METHOD, method)
        keeps_name = result == name or DRAFTER in under_method.get(name, {})
        methods.append(method if keeps_name else result)
        if not keeps_name and name in under_method:
            under_method.setdefault(str(result), under_method.pop(name))
    knobs = {**asked.knobs, METHOD: replace(asked.knobs[METHOD], values=tuple(methods))}
    return replace(asked, knobs=knobs, under_method=under_method)


def _is_detail(knob: str) -> bool:
    return knob == TOKENS or knob.startswith(SPECULATIVE)


def _add_knobs(builder: SpaceBuilder, asked: SpaceFile) -> None:
    knobs = dict(asked.knobs)
    if METHOD not in knobs and (detail := next(filter(_is_detail, knobs), None)):
        if (method := builder.own(METHOD)) == NO_SPECULATION:
            raise InputError(
                f"{asked.origin}: {detail} needs a speculative method, and the recipe has none. Add a line such as "
                f"`{METHOD}: [none, mtp]`."
            )
        knobs[METHOD] = Choices((method,))
    for name, choices in knobs.items():
        if not _is_detail(name):
            builder.add(name, choices, asked.origin)
    if METHOD in knobs:
        methods = [method for method in builder.values(METHOD) if method != NO_SPECULATION]
        for method in methods:
            for name, choices in dict(_details(builder, asked, method, methods)).items():
                builder.add(name, choices, asked.origin, method=method)


def _details(
    builder: SpaceBuilder, asked: SpaceFile, method: Value, methods: list[Value]
) -> Iterator[tuple[str, Choices]]:
    """Yield the knobs under one method. Later ones replace earlier ones."""
    name = method_name(method)
    for knob in (TOKENS, DRAFTER):
        if (own := builder.own(knob, method)) is not None:
            yield knob, Choices((own,))
    has_count = method == builder.baseline[METHOD] or builder.own(TOKENS, method) is not None
    for knob, value in builder.sets.items():
        if (knob == TOKENS and has_count) or (_is_detail(knob) and method == builder.baseline[METHOD]):
            yield knob, Choices((value,))
    with_weights = [other for other in map(method_name, methods) if not looks_up(other)]
    takes_drafter = name in with_weights and (name != "mtp" or len(with_weights) == 1)
    for knob, choices in asked.knobs.items():
        if _is_detail(knob) and {DRAFTER: takes_drafter, TOKENS: has_count}.get(knob, True):
            yield knob, choices
    yield from asked.under_method.get(name, {}).items()


def _add_unvaried_knobs(builder: SpaceBuilder, plain: Settings) -> None:
    """Add each knob that only plain settings name, at the recipe's value, so that every trial states what it runs."""
    varied = {name for knob in builder.knobs for name in (knob.name, builder.engine.named_knob_of(knob.name))}
    for name in plain:
        if name in varied:
            continue
        own = builder.own(name)
        builder.add(name, Choices((own,)), builder.origin)
        if name == METHOD and own != NO_SPECULATION and (count := builder.own(TOKENS)) is not None:
            builder.add(TOKENS, Choices((count,)), builder.origin, method=own)


def _is_unquantised(kv_dtype: str) -> bool:
    return dtype_name(kv_dtype) in ("float16", "bfloat16", "float32")


def _plain(builder: SpaceBuilder) -> Settings | None:
    engine, launch = builder.engine, builder.launch
    if not (plain := dict(engine.plain(launch, builder.facts))):
        return None
    for name, value in plain.items():
        if new_refusals(builder, {**builder.sets, name: value}):
            plain[name] = builder.own(name)
    own_kv = builder.meaning(KV_DTYPE, builder.own(KV_DTYPE))
    if own_kv == builder.meaning(KV_DTYPE, plain[KV_DTYPE]) or all(map(_is_unquantised, own_kv.split("/"))):
        if not engine.speculation(launch):
            return None
        plain[KV_DTYPE] = builder.own(KV_DTYPE)
    conditional = {knob.name for knob in builder.knobs if knob.when}
    others = {name: value for name, value in builder.baseline.items() if name not in conditional}
    return {**others, **{name: builder.as_listed(name, value) for name, value in plain.items()}}
