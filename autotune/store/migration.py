"""Records of format 1, which version 0.1 stored, as those of format 2. No other module knows a study's age.

Format 1 has two variants. The earlier one has no `goal.lead`, and its probes sent other prompts than the later one's.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune.errors import InputError
from autotune.records import Source, Study, Trial
from autotune.space import METHOD, NO_SPECULATION, RECIPE, TOKENS, Knob, Settings, Value
from autotune.store import codec
from autotune.store.header import Prompts, decode_header

if TYPE_CHECKING:
    from autotune.engines import Engine
    from autotune.launch import Launch

Json = dict[str, Any]

_CONVERSATION = re.compile(r"-(\d+)(\.\w+)?$")  # in a prompt's id, such as agent-3.1
_OUT_OF_TIME = ("the time cap came before one whole round", "the time cap came before one whole batch")


def probe_revision(header: Json) -> int:
    """Tell which prompts were sent in the study of this format 1 header."""
    return 2 if header["goal"].get("lead") else 1


def is_old_trial(document: Any) -> bool:
    return "probe_revision" not in document


def upgraded_header(header: Json, prompts: Prompts, trials: Iterable[Trial]) -> Study:
    """Convert the fields of a header. `trials` are the study's readable trials, as `decode_trial` gives them."""
    goal = header["goal"]
    is_for_throughput = "throughput" in goal["objectives"] and "speed" not in goal["objectives"]
    fields = {
        **header,
        "goal": {**goal, "lead": goal.get("lead") or ("throughput" if is_for_throughput else "speed")},
        "sources": {label: _without_nulls(source) for label, source in header["sources"].items()},
    }
    study = decode_header(fields, prompts)
    sources = {**study.sources, **_upgraded_scripts(study, header["sources"], list(trials))}
    study = _with_probes_stated(replace(study, sources=sources))
    with suppress(InputError):  # a recipe that can no longer be rendered must not hide the study's samples
        return _with_unvaried_knobs(study)
    return study


def _without_nulls(document: Json) -> Json:
    return {key: value for key, value in document.items() if value is not None}


def _upgraded_scripts(study: Study, stored: Json, trials: Sequence[Trial]) -> dict[str, Source]:
    """Convert the sources that are scripts, and those that have no form and so may be."""
    sources = {}
    for label in (label for label, source in stored.items() if source.get("form") in (None, "script")):
        from autotune.store.old_scripts import upgraded_script

        first = next((trial for trial in trials if trial.argv and trial.settings.get(RECIPE, label) == label), None)
        sources[label] = upgraded_script(study.sources[label], study, first)
    return sources


def _with_probes_stated(study: Study) -> Study:
    """Name the file of the owner's prompts, and state that sampling was greedy unless a recording said otherwise."""
    workloads = tuple(
        replace(workload, file=f"{workload.name}.jsonl") if workload.prompts and not workload.file else workload
        for workload in study.probes.workloads
    )
    is_recorded = any(conversation.turns for workload in workloads for conversation in workload.prompts)
    temperature = 0.0 if study.probes.temperature is None and not is_recorded else study.probes.temperature
    return replace(study, probes=replace(study.probes, workloads=workloads, temperature=temperature))


def _with_unvaried_knobs(study: Study) -> Study:
    """Add each knob that only plain settings name, with the recipe's own value as its single value."""
    if study.plain is None:
        return study
    engine, launch = _launch(study, study.baseline)
    varied = {name for knob in study.space.knobs for name in (knob.name, engine.named_knob_of(knob.name))}
    knobs = list(study.space.knobs)
    for name in study.plain:
        if name in varied:
            continue
        own = _value(study, engine, launch, name)
        knobs.append(Knob(name, (own,)))
        if name == METHOD and own != NO_SPECULATION and (count := _value(study, engine, launch, TOKENS)) is not None:
            knobs.append(Knob(TOKENS, (count,), (METHOD, own)))
    study = replace(study, space=replace(study.space, knobs=tuple(knobs)))
    return replace(
        study,
        space=replace(study.space, exempt=study.space.exempt and _stated(study, study.space.exempt)),
        baseline=_stated(study, study.baseline),
        tries=tuple(_stated(study, settings) for settings in study.tries),
    )


def _stated(study: Study, settings: Settings) -> Settings:
    """Add to `settings` what they really run for each single-valued knob that they lack."""
    stated = dict(settings)
    for knob in study.space.knobs:
        if len(knob.values) == 1 and knob.name not in stated and knob.active(stated):
            stated[knob.name] = _value(study, *_launch(study, settings), knob.name)
    return stated


def _launch(study: Study, settings: Settings) -> tuple[Engine, Launch]:
    from autotune.spaces.apply import LaunchMaker, engine_in

    is_cluster = study.launch.launcher == "sparkrun" and len(study.launch.hosts) > 1
    maker = LaunchMaker(study.source_of(settings), study.facts, is_cluster, study.usages)
    launch = maker.launch({**study.fixed, **settings})
    return engine_in(launch.image, launch.engine, study.usages), launch


def _value(study: Study, engine: Engine, launch: Launch, knob: str) -> Value:
    return engine.tidy(launch, knob, engine.value_of(launch, knob, study.facts))


def decode_trial(document: Json, revision: int) -> Trial:
    """Convert all of a trial that does not depend on the header."""
    fields = {
        **document,
        "probe_revision": revision,
        "speeds": [_speed(speed) for speed in document["speeds"]],
        "soak": document.get("soak") and _speed(document["soak"]),
        "items": [_item(item) for item in document["items"]],
        "failure": document["failure"] and {**document["failure"], "kind": _failure_kind(document)},
    }
    return codec.decode(Trial, fields)


def upgraded_trial(document: Json, revision: int, study: Study) -> Trial:
    """Convert a trial of `study`, whose header is already converted."""
    trial = decode_trial(document, revision)
    with suppress(InputError):
        return replace(trial, settings=_stated(study, trial.settings))
    return trial


def _speed(speed: Json) -> Json:
    return {
        **speed,
        "samples": [_sample(sample, place) for place, sample in enumerate(speed["samples"])],
        "errors": [{"kind": "other", "text": text} for text in speed["errors"] if text not in _OUT_OF_TIME],
        "cut": any(text in _OUT_OF_TIME for text in speed["errors"]),
    }


def _sample(sample: Json, place: int) -> Json:
    if sample.get("conversation") is not None:
        return sample
    found = _CONVERSATION.search(sample["prompt"])
    return {**sample, "conversation": int(found[1]) if found else place}


def _item(item: Json) -> Json:
    """Pack a fidelity item's token probabilities, so that it is scored by today's rule."""
    if not item.get("logprobs"):
        return item
    from autotune.quality.suites.divergence import Reading, pack

    return {**item, "packed": pack(Reading.of({(item["category"], item["name"]): item["logprobs"]}))}


def _failure_kind(trial: Json) -> str:
    cause = trial["failure"]["cause"]
    if cause.startswith("autotune failed"):
        return "own"
    return "overlap" if trial["outcome"] == "damaged" and cause.endswith(" under load") else "other"
