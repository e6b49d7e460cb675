"""Keep out of a space what cannot boot: an engine's known conflicts, and what its program says it would refuse."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from autotune.engines import Conflict
from autotune.space import METHOD, Knob, Settings, Value, describe
from autotune.spaces.apply import engine_in
from autotune.spaces.builder import SpaceBuilder, described
from autotune.spaces.file import Choices

# The values that take part in a conflict, for each knob that also has others.
Match = dict[Knob, tuple[Value, ...]]


def avoid(builder: SpaceBuilder, conflict: Conflict, *, strictly: bool) -> None:
    """Keep a conflict out of the space, or unless `strictly` only warn of it. Lossy values never stay."""
    if conflict.if_stated and not _is_stated(builder, conflict.if_stated):
        return
    own = {name: builder.own(name) for name in conflict.tests}
    if conflict.holds(own):
        _note_in_the_baseline(builder, conflict, own)
        if not conflict.lossy:
            return  # the user runs it, so the rule is wrong for this image
    for method in builder.values(METHOD) or (None,):
        if strictly and conflict.way_out and any(_matches(builder, conflict, method)):
            _open_a_way_out(builder, *conflict.way_out, conflict.reason)
        matches = list(_matches(builder, conflict, method))
        if strictly or conflict.lossy:
            for match in matches:
                _exclude(builder, match, conflict.reason)
        elif matches:
            values = {knob.name: values for knob, values in matches[0].items()}
            builder.notes.append(f"{described(values)} is known to fail on some images, as {conflict.reason}.")


def _is_stated(builder: SpaceBuilder, name: str) -> bool:
    return builder.is_set(name) or builder.find(name) is not None


def _note_in_the_baseline(builder: SpaceBuilder, conflict: Conflict, own: Settings) -> None:
    stated = describe({name: value for name, value in own.items() if value is not None})
    if not conflict.lossy:
        if any(map(builder.is_set, own)):
            builder.notes.append(f"With --set, your recipe has {stated}, and may not boot, as {conflict.reason}.")
    elif conflict.reason not in builder.warned_of:
        builder.warned_of.add(conflict.reason)
        builder.notes.append(f"Your recipe has {stated}: {conflict.reason}, so its speed is not real.")


def _open_a_way_out(builder: SpaceBuilder, name: str, value: Value, reason: str) -> None:
    if not _is_stated(builder, name):
        builder.add(name, Choices((value,)), builder.origin)
        builder.notes.append(f"{name} is a knob too, because {reason}.")


def _matches(builder: SpaceBuilder, conflict: Conflict, method: Value) -> Iterator[Match]:
    """Yield where a conflict arises under one method. In each match, every combination of the values has it."""
    knobs = {name: builder.find(name, method) for name in conflict.tests}
    passing: dict[str, tuple[Value, ...]] = {}
    for name, knob in knobs.items():
        if knob is None:
            candidates: tuple[Value, ...] = (builder.own(name, method),)
        else:
            candidates = (method,) if name == METHOD else knob.values
        passing[name] = tuple(filter(conflict.tests[name], candidates))
        if not passing[name]:
            return
    for case in _cases(conflict, passing):
        match = {}
        for name, knob in knobs.items():
            if knob and (len(case[name]) < len(knob.values) or (conflict.lossy and len(knobs) == 1)):
                match[knob] = case[name]
        if match:
            yield match


def _cases(conflict: Conflict, passing: dict[str, tuple[Value, ...]]) -> Iterator[dict[str, tuple[Value, ...]]]:
    if conflict.jointly is None:
        yield passing
        return
    widest = max(passing, key=lambda name: len(passing[name]))
    others = [name for name in passing if name != widest]
    for combination in itertools.product(*(passing[name] for name in others)):
        held = dict(zip(others, combination, strict=True))
        if values := tuple(value for value in passing[widest] if conflict.jointly({**held, widest: value})):
            yield {name: (held[name],) if name in held else values for name in passing}


def _exclude(builder: SpaceBuilder, match: Match, reason: str) -> None:
    # A knob under a method already says which method it belongs to.
    implied = any(knob.when for knob in match)
    narrowed = [knob for knob in match if not (implied and knob.name == METHOD)]
    if len(narrowed) == 1 and narrowed[0] in builder.knobs:
        builder.drop(narrowed[0], match[narrowed[0]], reason)
        return
    for values in itertools.product(*match.values()):
        builder.exclude({knob.name: value for knob, value in zip(match, values, strict=True)}, reason)


def drop_refused(builder: SpaceBuilder) -> None:
    """Leave out each value whose command the image's own program would refuse."""
    if not any(usage.flags for usage in builder.usages.values()):
        return
    for refusal in _refusals(builder, builder.sets):
        builder.notes.append(f"{builder.engine.name} may refuse your recipe itself: by its --help, {refusal}.")
    if respelled := builder.respelled():
        builder.notes.append(f"This {builder.engine.name} no longer takes {respelled}, so its own word is written.")
    images = [{"image": image} for image in builder.values("image")] or [{}]
    for name, when in [(knob.name, knob.when) for knob in builder.knobs if knob.name != "image"]:
        knob = builder.find(name, when[1] if when else None)
        if knob is None:  # it went with its method
            continue
        refused: dict[Value, str] = {}
        for value in knob.values:
            found = [new_refusals(builder, {**builder.changed(knob, value), **image}) for image in images]
            if all(found):
                refused[value] = found[0][0]
                continue
            for image, refusals in zip(images, found, strict=True):
                if refusals:
                    values = {**image, **dict([when] if when else ()), name: value}
                    builder.exclude(values, f"that image's {builder.engine.name} refuses it: {refusals[0]}")
        if refused:
            why = "; ".join(dict.fromkeys(refused.values()))
            builder.drop(knob, refused, f"this {builder.engine.name} refuses it: {why}")
            what = described({name: [value for value in refused if value not in knob.beyond]})
            builder.notes.append(f"{what} is left out, as this {builder.engine.name} refuses it: {why}.")


def new_refusals(builder: SpaceBuilder, settings: Settings) -> list[str]:
    """Return what would be refused in these settings' command, and not in the baseline's, which its owner runs."""
    own = _refusals(builder, {**builder.sets, **{name: settings[name] for name in ("image",) if name in settings}})
    return [refusal for refusal in _refusals(builder, settings) if refusal not in own]


def _refusals(builder: SpaceBuilder, settings: Settings) -> list[str]:
    launch = builder.launch_of(settings)
    return list(engine_in(launch.image, launch.engine, builder.usages).refusals(launch))
