"""Turn a request into a study that is ready to store, without booting anything."""

from __future__ import annotations

import os
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from uuid import uuid4

from autotune.engines import engine_for
from autotune.errors import HostUnavailable, InputError
from autotune.hosts.host import open_host
from autotune.launchers import model_facts
from autotune.mlflow import anchored
from autotune.recipes import read_source
from autotune.recipes.launch import Launch
from autotune.records import LaunchOptions, ModelFacts, Source, Study
from autotune.secrets import TOKEN_SHAPE, Secrets, hide_password, is_secret_name
from autotune.space import RECIPE, Knob, Settings, Space
from autotune.spaces.apply import apply_sets, knob_values, launch_for
from autotune.spaces.changes import with_changes
from autotune.spaces.fit import fit_space
from autotune.study.confounders import confounders
from autotune.study.machine import this_machine
from autotune.study.options import COMMAND_LINE, Options
from autotune.study.study_file import Request


@dataclass(frozen=True)
class NewStudy:
    """A study that is not stored yet, with what its start and its plan need besides."""

    study: Study
    options: Options
    lifted: Mapping[str, str]  # the secrets that the recipes and --set gave literally
    ruled_out: tuple[tuple[str, str], ...] = ()

    @property
    def secrets(self) -> Secrets:
        return Secrets(self.lifted)


def is_cluster(options: LaunchOptions) -> bool:
    """sparkrun's hosts serve each trial together; any other launcher's run trials side by side."""
    return options.launcher == "sparkrun" and len(options.hosts) > 1


def launch_of(study: Study, settings: Settings) -> Launch:
    knobs = {name: value for name, value in {**study.fixed, **settings}.items() if name != RECIPE}
    return launch_for(study.source_of(settings), knobs, study.facts, cluster=is_cluster(study.launch))


def settings_for_try(study: Study, sets: Mapping[str, str]) -> Settings:
    """The baseline with `--set` values, which may lie outside the space. Raises InputError if it cannot be written."""
    if study.is_comparison:
        raise InputError(f"{study.name} compares whole recipes. Save your idea as a recipe, and compare that too.")
    source = study.source_of({})
    changes = knob_values(source, sets)
    baseline = launch_of(study, study.baseline)
    settings = with_changes(study.space, study.baseline, changes, engine_for(study.engine), baseline, study.facts)
    launch_of(study, settings)
    return settings


def distinct_launches(study: Study) -> list[Launch]:
    """The baseline, then a launch for each other recipe, image, node count and weights that the study may need."""
    launches: dict[object, Launch] = {}
    for settings in _each_value_once(study):
        launch = launch_of(study, settings)
        weights = engine_for(launch.engine).weights(launch)
        launches.setdefault((settings.get(RECIPE), launch.image, launch.nodes, weights), launch)
    return list(launches.values())


def _each_value_once(study: Study) -> Iterator[Settings]:
    yield study.baseline
    if study.plain:
        yield study.plain
    for knob in study.space.knobs:
        is_numeric = all(isinstance(value, int | float) for value in knob.values)
        for value in knob.values[-1:] if is_numeric else knob.values:
            wanted = {**study.baseline, **dict([knob.when] if knob.when else []), knob.name: value}
            yield study.space.complete(wanted, random.Random(0))


def lift_secrets(sets: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """`--set` values with each secret replaced by a reference, and those secrets by name."""
    safe, lifted = dict(sets), {}
    for name, text in sets.items():
        variable = re.sub(r"\W", "_", name.rpartition(".")[2].lstrip("-")).upper()
        if (is_secret_name(variable) or TOKEN_SHAPE.fullmatch(text)) and text and not text.startswith("$"):
            safe[name], lifted[variable] = f"${{{variable}}}", text
    return safe, lifted


def set_up_study(request: Request) -> NewStudy:
    options = request.options
    sets, lifted = lift_secrets(options.set)
    sources: dict[str, Source] = {}
    knobs: Settings = {}
    for label, reference in _labelled(request.recipes).items():
        source, found = read_source(reference, relative_to=request.folder)
        sources[label], knobs = apply_sets(source, sets)
        lifted = {**found, **lifted}
    tracking_uri = options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    named_after = request.recipes[0] if request.origin == COMMAND_LINE else request.origin
    study = Study(
        name=options.name or ("compare" if len(sources) > 1 else _slug(named_after)),
        space=Space(()),
        baseline={},
        goal=options.goal(),
        probes=options.probe_options(),
        launch=options.launch_options(),
        sources=sources,
        tracking_uri=hide_password(anchored(tracking_uri)) if tracking_uri else None,
        uid=uuid4().hex,
        machine=this_machine(),
        version=version("spark-autotune"),
    )
    if len(sources) > 1:
        return NewStudy(_described(_comparison(study, knobs), options), options, lifted)
    study, ruled_out = _tuning(study, knobs, request)
    return NewStudy(_described(study, options), options, lifted, ruled_out)


def _tuning(study: Study, sets: Settings, request: Request) -> tuple[Study, tuple[tuple[str, str], ...]]:
    source, cluster = study.source_of({}), is_cluster(study.launch)
    facts = facts_for(source, sets, study.launch)
    fitted = fit_space(source, request.options.space, sets, facts, origin=request.origin, cluster=cluster)
    tuning = replace(study, space=fitted.space, baseline=fitted.baseline, fixed=fitted.fixed, plain=fitted.plain)
    return replace(tuning, facts=facts, notes=fitted.notes), fitted.ruled_out


def facts_for(source: Source, sets: Settings, options: LaunchOptions) -> ModelFacts:
    """What the first host knows of the model. If it is out of reach, the plan says so and a start stops at it."""
    choosing_the_model = {
        name: value for name, value in sets.items() if name == "model" or name.startswith("defaults.")
    }
    launch = launch_for(source, choosing_the_model, ModelFacts(), cluster=is_cluster(options))
    with suppress(HostUnavailable), open_host(options.hosts[0]) as host:
        return model_facts(host, launch)
    return ModelFacts()


def _comparison(study: Study, sets: Settings) -> Study:
    labels = tuple(study.sources)
    study = replace(study, space=Space((Knob(RECIPE, labels),)), baseline={RECIPE: labels[0]}, fixed=sets)
    launches = {label: launch_of(study, {RECIPE: label}) for label in labels}
    for label, launch in launches.items():
        if engine_for(launch.engine).is_pooling(launch):
            raise InputError(f"{study.sources[label].origin} serves embeddings, so it has no replies to compare.")
    return replace(study, notes=tuple(confounders(launches)))


def _described(study: Study, options: Options) -> Study:
    launch = launch_of(study, study.baseline)
    notes = [*launch.notes, *study.notes]
    if options.launcher is None and launch.image is None and not study.launch.untrusted:
        notes.append("The recipe names no container, so its command runs on the host (the process launcher).")
        study = replace(study, launch=replace(study.launch, launcher="process"))
    model = launch.model and launch.expanded(launch.model)
    return replace(study, engine=launch.engine, model=model, notes=tuple(dict.fromkeys(notes)))


def _slug(reference: str) -> str:
    name = re.sub(r"\.(ya?ml|txt|sh|md)$", "", re.split("[?#]", Path(reference).name)[0], flags=re.IGNORECASE)
    return re.sub(r"[^\w.+-]+", "-", name).strip(".+-")[:70] or "study"


def _labelled(references: tuple[str, ...]) -> dict[str, str]:
    """Each reference under its file's name, numbered where two share one."""
    labelled: dict[str, str] = {}
    for reference in references:
        labelled[first_free(_slug(reference), labelled)] = reference
    return labelled


def first_free(name: str, taken: Mapping[str, object]) -> str:
    return next(free for n in range(1, len(taken) + 2) if (free := f"{name}-{n}" if n > 1 else name) not in taken)


Draft, draft_study = NewStudy, set_up_study
