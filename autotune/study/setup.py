"""Turn a request into a study that is ready to store, without booting anything."""

from __future__ import annotations

import os
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from uuid import uuid4

from autotune.diagnosis import Evidence
from autotune.engines import engine_for
from autotune.errors import HostUnavailable, InputError
from autotune.hosts.host import open_host
from autotune.launch import Launch
from autotune.launchers import ask, cached_models, hub_facts, model_facts
from autotune.mlflow import anchored
from autotune.recipes import with_its_launch
from autotune.records import LaunchOptions, ModelFacts, Source, Study, Usage
from autotune.secrets import Secrets, hide_password
from autotune.sources import notes_of, open_source
from autotune.space import DRAFTER, METHOD, RECIPE, Knob, Settings, Space, Value
from autotune.spaces.apply import LaunchMaker, apply_sets, knob_values, launch_for
from autotune.spaces.changes import with_changes
from autotune.spaces.differences import differences
from autotune.spaces.file import read_space
from autotune.spaces.fit import fit_space
from autotune.spaces.knobs import DEFAULTS
from autotune.spaces.relatives import Relative, find_relatives, named_relatives
from autotune.spaces.secret_values import lift_secrets as lift_secrets
from autotune.spaces.widen import Prospects, prospects_of
from autotune.study.boot_costs import compile_knobs, has_fast_loader
from autotune.study.cluster import on_sparkruns_cluster
from autotune.study.confounders import confounders
from autotune.study.fixes import is_diagnosed, with_fixes
from autotune.study.machine import this_machine
from autotune.study.options import COMMAND_LINE, Options
from autotune.study.study_file import StudyRequest


@dataclass(frozen=True)
class _Tuning:
    """What a space is fitted from. It is fitted for the plan, and again once the engine has been asked."""

    request: StudyRequest
    sets: Settings
    prospects: Prospects
    relatives: tuple[Relative, ...]


@dataclass(frozen=True)
class NewStudy:
    """A study that is not stored yet, with what its start and its plan need besides."""

    study: Study
    options: Options
    lifted: Mapping[str, str]  # the secrets that the recipes and --set gave literally
    ruled_out: tuple[tuple[str, str], ...] = ()
    offers: tuple[Relative, ...] = ()  # drafters and checkpoints that the user could add
    tuning: _Tuning | None = None  # None for a comparison

    @property
    def secrets(self) -> Secrets:
        return Secrets(self.lifted)


def is_cluster(options: LaunchOptions) -> bool:
    """Tell whether the hosts serve each trial together, as sparkrun's do. Others run trials side by side."""
    return options.launcher == "sparkrun" and len(options.hosts) > 1


def launch_of(study: Study, settings: Settings) -> Launch:
    return _maker(study, settings).launch({**study.fixed, **settings})


def _maker(study: Study, settings: Settings) -> LaunchMaker:
    return LaunchMaker(study.source_of(settings), study.facts, is_cluster(study.launch), study.usages)


def diagnosed(study: Study, evidence: Evidence) -> Study:
    """Return the study with what `evidence` shows of its baseline: findings, their knobs, and fixes to boot first."""
    return with_fixes(study, evidence, _maker(study, study.baseline))


def settings_for_try(study: Study, sets: Mapping[str, str]) -> Settings:
    """Apply `--set` values, in the space or not, to the baseline. Raises InputError if they cannot be written."""
    if study.is_comparison:
        raise InputError(f"{study.name} compares whole recipes. Save your idea as a recipe, and compare that too.")
    source = study.source_of({})
    changes = knob_values(source, sets)  # which refuses a secret: a running study could not be handed one
    baseline = launch_of(study, study.baseline)
    settings = with_changes(study.space, study.baseline, changes, engine_for(study.engine), baseline, study.facts)
    launch_of(study, settings)
    return settings


def distinct_launches(study: Study) -> list[Launch]:
    """Return the baseline's launch, then one for each other recipe, image, node count and weights in the study."""
    launches: dict[object, Launch] = {}
    makers: dict[Value, LaunchMaker] = {}
    for settings in _each_value_once(study):
        maker = makers.setdefault(settings.get(RECIPE), _maker(study, settings))
        launch = maker.launch({**study.fixed, **settings})
        weights = engine_for(launch.engine).weights(launch)
        launches.setdefault((settings.get(RECIPE), launch.image, launch.nodes, weights), launch)
    return list(launches.values())


def _each_value_once(study: Study) -> Iterator[Settings]:
    yield study.baseline
    if study.plain:
        yield study.plain
    yield from study.tries
    for knob in study.space.knobs:
        is_numeric = all(isinstance(value, int | float) for value in knob.values)
        for value in knob.values[-1:] if is_numeric else knob.values:
            wanted = {**study.baseline, **dict([knob.when] if knob.when else []), knob.name: value}
            yield study.space.complete(wanted, random.Random(0))


def set_up_study(request: StudyRequest) -> NewStudy:
    options = on_sparkruns_cluster(request.options, request.recipes)
    sets, lifted = lift_secrets(options.set)
    sources: dict[str, Source] = {}
    knobs: Settings = {}
    host = options.launch_options().hosts[0]
    for label, reference in _labelled(request.recipes).items():
        source, found = open_source(reference, host=host, relative_to=request.folder, service=options.service)
        source, knobs = apply_sets(source, sets)
        sources[label] = with_its_launch(source)
        lifted = {**found, **lifted}
    if options.launcher is None and not options.untrusted:
        launches = (_with_its_model(source, knobs, LaunchOptions()) for source in sources.values())
        if any(launch.nodes > 1 for launch in launches):  # which no other launcher can start
            return set_up_study(replace(request, options=replace(options, launcher="sparkrun")))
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
    return _tuning(NewStudy(study, options, lifted), knobs, request)


def ask_engines(new: NewStudy, say: Callable[[str], None]) -> NewStudy:
    """Leave out of the study what its engine would refuse. Each image is asked for its flags, and loads no weights."""
    if new.tuning is None:
        return new
    options = new.study.launch
    by_image: dict[str, Launch] = {}
    for launch in distinct_launches(new.study):
        by_image.setdefault(launch.image or "", launch)
    usages: dict[str, Usage] = {}
    with open_host(options.hosts[0]) as host:
        for image, launch in by_image.items():
            engine = engine_for(launch.engine)
            if not (question := engine.question(launch)):
                continue
            say(f"Asking {engine.name} which flags it takes.")
            usage = engine.read_answer(ask(host, launch, question, options, new.secrets, say))
            if usage.flags:
                usages[image] = usage
        study = replace(new.study, usages=usages)
        study = replace(study, has_fast_loader=has_fast_loader(study, host, by_image.values(), new.secrets))
    new = _fitted(replace(new, study=study), new.tuning) if usages else replace(new, study=study)
    return replace(new, study=_with_boot_costs(new.study))


def _with_boot_costs(study: Study) -> Study:
    maker = _maker(study, study.baseline)
    return replace(
        study,
        compile_knobs=compile_knobs(study, lambda settings: maker.launch({**study.fixed, **settings})),
        cache_salt_is_exact=engine_for(study.engine).cache_salt_is_exact(study.facts),
    )


def _tuning(new: NewStudy, sets: Settings, request: StudyRequest) -> NewStudy:
    study, options = new.study, new.options
    launch = _with_its_model(study.source_of({}), sets, study.launch)
    read_space(options.space, launch.engine, request.origin)  # so that a bad one is refused before the host is asked
    facts, cache = _on_the_host(launch, study.launch)
    relatives = tuple(
        with_its_size(found) if found.method else found
        for found in find_relatives(study.source_of({}), launch, facts, cache)
    )
    prospects = replace(
        prospects_of(study.probes, study.goal),
        drafters=tuple(found for found in relatives if found.method and found.on_disk and found.is_certain),
        added=named_relatives(options.drafters or (), options.checkpoints or (), cache),
    )
    return _fitted(replace(new, study=replace(study, facts=facts)), _Tuning(request, sets, prospects, relatives))


def _fitted(new: NewStudy, tuning: _Tuning) -> NewStudy:
    study, options = new.study, new.options
    fitted = fit_space(
        next(iter(study.sources.values())),
        options.space,
        tuning.sets,
        study.facts,
        origin=tuning.request.origin,
        cluster=is_cluster(study.launch),
        prospects=tuning.prospects,
        usages=study.usages,
    )
    asked = {
        "space": fitted.shipped,
        "drafters": list(options.drafters or ()),
        "checkpoints": list(options.checkpoints or ()),
        "service": options.service,
    }
    study = replace(
        study,
        space=fitted.space,
        baseline=fitted.baseline,
        fixed=fitted.fixed,
        plain=fitted.plain,
        notes=fitted.notes,
        asked={key: value for key, value in asked.items() if value},
    )
    tried = {*tuning.sets.values(), *(value for knob in fitted.space.knobs for value in knob.values)}
    offers = tuple(found for found in tuning.relatives if found.name not in tried)
    study = _described(replace(study, untried_drafters=_untried_drafters(study, offers)), options)
    if is_diagnosed(study):
        launch = launch_of(study, study.baseline)
        engine = engine_for(launch.engine)
        boot = engine.read_boot(launch, seconds=0.0, log="", pages={})  # which has the seats that its flags give
        study = diagnosed(study, Evidence(engine, launch, study.facts, boot=boot))
    return replace(new, study=study, ruled_out=fitted.ruled_out, offers=offers, tuning=tuning)


def _untried_drafters(study: Study, offers: tuple[Relative, ...]) -> dict[str, int | None]:
    """Return the drafters that a shipped space would have tried had they been on disk, unless it tries another."""
    names = {knob.name for knob in study.space.knobs if len(knob.values) > 1 or knob.name == DRAFTER}
    if "space" not in study.asked or METHOD not in names or DRAFTER in names:
        return {}
    return {offer.flag: offer.size_bytes for offer in offers if offer.method and not offer.on_disk}


def offer_a_drafter(new: NewStudy, agrees: Callable[[Relative], bool]) -> NewStudy:
    """Ask once whether to download a known drafter, and return the study with it if the user agrees."""
    offer = next((offer for offer in new.offers if offer.flag in new.study.untried_drafters), None)
    if new.tuning is None or offer is None or not agrees(offer):
        return new
    options = replace(new.options, drafters=(offer.flag.removeprefix("--drafter "),))
    prospects = replace(new.tuning.prospects, added=(*new.tuning.prospects.added, offer))
    return _fitted(replace(new, options=options), replace(new.tuning, prospects=prospects))


def with_its_size(offer: Relative) -> Relative:
    """Ask the hub for the size of a download, if that is not known yet."""
    if offer.on_disk or offer.size_bytes:
        return offer
    repository, _, quant = offer.name.partition(":")
    return replace(offer, size_bytes=hub_facts(repository, quant=quant or None).size_bytes)


def _with_its_model(source: Source, sets: Settings, options: LaunchOptions) -> Launch:
    choosing = {name: value for name, value in sets.items() if name == "model" or name.startswith(DEFAULTS)}
    return launch_for(source, choosing, ModelFacts(), cluster=is_cluster(options))


def _on_the_host(launch: Launch, options: LaunchOptions) -> tuple[ModelFacts, Mapping[str, ModelFacts]]:
    """Ask the first host what it knows of the model, and of the others in its cache.

    If it is out of reach, the plan says so and a start stops at it.
    """
    with suppress(HostUnavailable), open_host(options.hosts[0]) as host:
        return model_facts(host, launch), cached_models(host, launch)
    return ModelFacts(), {}


def facts_for(source: Source, sets: Settings, options: LaunchOptions) -> ModelFacts:
    with suppress(HostUnavailable), open_host(options.hosts[0]) as host:
        return model_facts(host, _with_its_model(source, sets, options))
    return ModelFacts()


def _comparison(study: Study, sets: Settings) -> Study:
    labels = tuple(study.sources)
    study = replace(study, space=Space((Knob(RECIPE, labels),)), baseline={RECIPE: labels[0]}, fixed=sets)
    launches = {label: launch_of(study, {RECIPE: label}) for label in labels}
    for label, launch in launches.items():
        if engine_for(launch.engine).is_pooling(launch):
            raise InputError(f"{study.sources[label].origin} serves embeddings, so it has no replies to compare.")
    return replace(study, notes=tuple(confounders(launches)), recipe_knobs=differences(launches))


def _described(study: Study, options: Options) -> Study:
    launch = launch_of(study, study.baseline)
    notes = [*(note for source in study.sources.values() for note in notes_of(source)), *launch.notes, *study.notes]
    if options.launcher is None and launch.image is None and not study.launch.untrusted:
        notes.append("The recipe names no container, so its command runs on the host (the process launcher).")
        study = replace(study, launch=replace(study.launch, launcher="process"))
    model = launch.model and launch.expanded(launch.model)
    return replace(study, engine=launch.engine, model=model, notes=tuple(dict.fromkeys(notes)))


def _slug(reference: str) -> str:
    file = re.split("[?#]", Path(reference.removeprefix("container:")).name)[0]
    name = re.sub(r"\.(ya?ml|txt|sh|md|ini|service)$", "", file, flags=re.IGNORECASE)
    return re.sub(r"[^\w.+-]+", "-", name).strip(".+-")[:70] or "study"


def _labelled(references: tuple[str, ...]) -> dict[str, str]:
    """Label each reference with its file's name, numbered where two share one."""
    labelled: dict[str, str] = {}
    for reference in references:
        labelled[first_free(_slug(reference), labelled)] = reference
    return labelled


def first_free(name: str, taken: Mapping[str, object]) -> str:
    return next(free for n in range(1, len(taken) + 2) if (free := f"{name}-{n}" if n > 1 else name) not in taken)
