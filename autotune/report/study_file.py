"""A stored study written back as the study file, or the command, that asks for it again."""

from __future__ import annotations

import math
import shlex
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

import yaml

from autotune.errors import InputError
from autotune.records import LaunchOptions, ProbeOptions, Source, Study, Target, Workload
from autotune.report import commands
from autotune.space import Knob, Settings, Space, changes, spell

STUDY_FILE = "study.yaml"
_SUFFIXES = (".sh", ".bash", ".txt", ".md", ".ini", ".service", ".yml")


def tuned_name(study: Study, settings: Settings) -> str:
    """Name the exported file, with the suffix of the file that those settings came from."""
    came_from = study.source_of(settings).origin if study.sources else ""
    suffix = ".sh" if came_from.startswith("container:") else PurePath(came_from).suffix
    return f"tuned{suffix if suffix in _SUFFIXES else '.yaml'}"


def origin(source: Source) -> str:
    """Name a recipe. A local one goes by its file name, since its folders may hold the owner's name."""
    path = PurePath(source.origin)
    return path.name if path.is_absolute() else source.origin


def text(study: Study) -> str:
    return _as_yaml(_document(study), default_flow_style=None)


def public_commands(study: Study, width: int) -> list[str]:
    """Return the shell commands that ask for the study without naming a host.

    What no flag can say, such as a space of the study's own, goes into a study file of one line.
    """
    options = _options(study) | {"hosts": None}
    document = {} if study.is_comparison else _document(study)
    in_file = {key: document[key] for key in document.keys() - options.keys() - {"recipe", "from"}}
    if isinstance(in_file.get("space"), str):
        del in_file["space"]
    workloads = study.probes.workloads
    if document and any(_needs_a_file(workload, workloads[0]) for workload in workloads):
        in_file["workloads"] = options["workloads"]
    if not in_file:
        return [commands.folded(command_words(study, without={"hosts"}), width)]
    line = _as_yaml({"recipe": document["recipe"], **dict(sorted(in_file.items()))}, default_flow_style=True)
    words = command_words(study, without={"hosts", *in_file}, file=STUDY_FILE)
    return [f"printf '%s\\n' {shlex.quote(line)} > {STUDY_FILE}", commands.folded(words, width)]


def _needs_a_file(workload: Workload, first: Workload) -> bool:
    sizes = (workload.depth, workload.prompt_tokens, workload.max_tokens, workload.time_cap_s)
    return any(sizes) or workload.concurrency != first.concurrency


def _as_yaml(document: dict[str, Any], *, default_flow_style: bool | None) -> str:
    width = math.inf if default_flow_style else None
    return yaml.safe_dump(
        document, default_flow_style=default_flow_style, width=width, sort_keys=False, allow_unicode=True
    ).rstrip()


def _document(study: Study) -> dict[str, Any]:
    source = study.source_of(study.baseline)
    document = {
        "recipe": origin(source),
        **_options(study),
        "sampler": None if study.goal.sampler == "default" else study.goal.sampler,
        "racing": None if study.goal.racing else False,
        "from": study.lessons.study if study.lessons else None,
        "service": source.service,
        **study.asked,
        "space": study.asked.get("space") or space_mapping(study.space),
    }
    return {key: value for key, value in document.items() if value is not None}


def command_words(study: Study, *, without: Collection[str] = (), file: str | None = None) -> list[str]:
    """Return the command that asks for the study, as far as flags can. `file` holds the keys that it is `without`."""
    options = _options(study)
    workloads = study.probes.workloads
    options["workloads"] = [_prompts_file(workload) if workload.prompts else workload.name for workload in workloads]
    options["concurrency"] = ",".join(map(str, workloads[0].concurrency)) or None
    options["set"] = [f"{name}={value}" for name, value in (options["set"] or {}).items()]
    options["space"] = space if isinstance(space := study.asked.get("space"), str) else None
    options |= dict.fromkeys([*without, *["concurrency"] * ("workloads" in without)])
    command = ["compare"] if study.is_comparison else ["study", "start"]
    words = ["autotune", *command, *([file] if file else map(origin, study.sources.values()))]
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        if isinstance(value, list):
            words += [word for entry in value for word in (flag.removesuffix("s"), str(entry))]
        elif value is not None:
            words += [flag] if value is True else [flag, str(value)]
    return words


def _options(study: Study) -> dict[str, Any]:
    """Return the options by study-file key, with None for a default. Those of one run, like --pause, are left out."""
    goal, probes, launch = study.goal, study.probes, study.launch

    def unless_usual(record: ProbeOptions | LaunchOptions, name: str) -> Any:
        value = getattr(record, name)
        return None if value == getattr(type(record)(), name) else value

    # A study that ran until some hour gets the time that this gave it.
    budget_s = goal.budget_s or (max(goal.until - study.created_at, 60) if goal.until else None)
    return {
        "set": {name: spell(value) for name, value in _sets(study).items()} or None,
        "budget": _duration(budget_s),
        "trials": goal.trials,
        "workloads": [_workload(workload) for workload in probes.workloads],
        "temperature": probes.temperature,
        "quality": unless_usual(probes, "quality"),
        "max_loss": goal.max_loss,
        "objectives": list(dict.fromkeys((goal.lead, *goal.objectives))),
        "targets": [_target(target) for target in goal.targets] or None,
        "seed": goal.seed,
        "quick": unless_usual(probes, "quick"),
        "launcher": unless_usual(launch, "launcher"),
        "hosts": list(unless_usual(launch, "hosts") or ()) or None,
        "untrusted": unless_usual(launch, "untrusted"),
        "boot_timeout": _duration(launch.boot_timeout_s),
        "stall_timeout": _duration(unless_usual(probes, "stall_timeout_s")),
        "memory_floor": unless_usual(launch, "memory_floor_gib"),
    }


def _sets(study: Study) -> Settings:
    placeholders = {name: value for source in study.sources.values() for name, value in source.placeholders.items()}
    return {**placeholders, **study.fixed, **({} if study.is_comparison else _moved_baseline(study))}


def _moved_baseline(study: Study) -> Settings:
    """Recover each `--set` of a knob of the space, which is stored only as a change to the baseline."""
    from autotune.spaces.fit import fit_space  # it loads the engines and the recipe readers

    source, space = study.source_of(study.baseline), space_mapping(study.space)
    is_cluster = study.launch.launcher == "sparkrun" and len(study.launch.hosts) > 1
    try:
        own = fit_space(source, space, study.fixed, study.facts, origin=source.origin, cluster=is_cluster).baseline
    except InputError:  # the space only fits the recipe once it is changed
        own = {}
    return changes(own, study.baseline)


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    for unit, size in (("h", 3600), ("m", 60)):
        if seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.3f}".rstrip("0").removesuffix(".") + "s"


def _target(target: Target) -> str:
    if target.figure == "decode":
        return f"decode>{target.limit:g}"
    return f"{target.figure}_p{target.percent or 50}<{_duration(target.limit / 1000)}"


def _prompts_file(workload: Workload) -> str:
    return workload.file or f"{workload.name}.jsonl"


def _workload(workload: Workload) -> str | dict[str, object]:
    details = {
        "prompts": _prompts_file(workload) if workload.prompts else None,
        "concurrency": list(workload.concurrency),
        "depth": list(workload.depth),
        "prompt_tokens": workload.prompt_tokens,
        "max_tokens": workload.max_tokens,
        "time_cap": _duration(workload.time_cap_s),
    }
    given = {key: value for key, value in details.items() if value}
    return {"name": workload.name, **given} if given else workload.name


def space_mapping(space: Space) -> dict[str, Any]:
    """Write `space` as a study file's `space` key takes it. A knob with a condition goes under that value."""
    written: dict[str, Any] = {}
    for knob in space.knobs:
        if knob.when is None:
            written[knob.name] = _values(space, knob)
            continue
        parent, value = knob.when
        if not isinstance(written[parent], dict):
            choices = written[parent] if isinstance(written[parent], list) else [written[parent]]
            written[parent] = {choice: {} for choice in choices}
        written[parent].setdefault(value, {})[knob.name.removeprefix("speculative.")] = _values(space, knob)
    return written


def _values(space: Space, knob: Knob) -> object:
    """List a knob's values without one that only the baseline may have. A sole other value was a pin."""
    condition = dict([knob.when] if knob.when else ())
    excluded = [exclusion.values for exclusion in space.exclusions]
    values = [value for value in knob.values if {**condition, knob.name: value} not in excluded]
    return values[0] if len(values) == 1 < len(knob.values) else values
