"""What changed in the recipe, what to bear in mind, and how to get the same result."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

import yaml

from autotune.records import LOCAL, Source, Study, Workload
from autotune.report import wording
from autotune.report.blocks import Block, Bullets, Code, Facts, Text
from autotune.report.review import Review
from autotune.secrets import REFERENCE
from autotune.space import Space, describe, spell

_SPACE_FILE = "space.yaml"


def subtitle(study: Study) -> list[str]:
    """What was studied, on what, and how far it got."""
    began = datetime.fromtimestamp(study.created_at, UTC).strftime("%Y-%m-%d") if study.created_at else ""
    model = study.model and (study.model.rpartition("/")[2] if study.model.startswith("/") else study.model)
    return [part for part in (model, study.engine, began, wording.spent(study), study.state) if part]


def diff(review: Review) -> Iterator[Block]:
    if review.tuned is None or review.original is None or review.chosen is review.baseline:
        return
    before, after = review.original.splitlines(), review.tuned.splitlines()
    if lines := list(difflib.unified_diff(before, after, "original", "tuned", n=2, lineterm="")):
        yield Code("\n".join(lines), "diff")


def notes(review: Review) -> Iterator[Block]:
    study, findings = review.study, review.findings
    said = [*findings.warnings, *study.notes]
    if findings.drift and not any("drift" in warning for warning in findings.warnings):
        said.append(f"Drift of the baseline's speed over the study: {wording.speed_change(findings.drift)}.")
    if study.state == "interrupted":
        said.insert(0, f"The study was interrupted. Continue it with: autotune study resume {shlex.quote(study.name)}")
    if study.state == "running":
        said.insert(0, "The study is still running, so these results may change.")
    if said:
        yield Bullets(list(dict.fromkeys(said)))


def reproduce(review: Review) -> Iterator[Block]:
    study = review.study
    boots = [trial.boot for trial in study.trials if trial.boot]
    pins = study.pins.values()
    yield Facts(
        {
            "Recipe": _distinct(map(_origin, study.sources.values())),
            "Model": _distinct(f"{name} @ {commit}" for pin in pins for name, commit in pin.revisions.items())
            or (study.model or ""),
            "Image": _distinct(f"{name} = {image_id}" for pin in pins for name, image_id in pin.images.items())
            or _distinct(trial.image for trial in study.trials),
            "Engine": f"{study.engine} {_distinct(boot.version for boot in boots)}".strip(),
            "Host": _distinct(_host(study, host) for host in dict.fromkeys((*study.launch.hosts, *study.pins))),
            "Baseline": describe({**study.fixed, **study.baseline}),
            "Workloads": _distinct(map(_workload, study.probes.workloads)),
            "Suite": f"{study.suite.name}, {wording.count(len(study.suite.items), 'item')}" if study.suite else "",
            "Seed": str(study.goal.seed),
            "autotune": study.version,
        }
    )
    yield Text("The study", "heading")
    yield Code(_command(_study_words(study)), "sh")
    if not study.is_comparison:
        yield Code(f"# {_SPACE_FILE}\n{space_yaml(study.space)}", "yaml")
    for candidate in review.principals:
        trial = review.trial(candidate.trial)
        if trial.argv:
            yield Text(f"The server: {review.short_name(candidate)}", "heading")
            variables = "".join(f"{name}={_quoted(value)} \\\n" for name, value in trial.env.items())
            yield Code(variables + _command(trial.argv), "sh")


def _distinct(values: Iterable[str | None]) -> str:
    return "\n".join(dict.fromkeys(value for value in values if value))


def _origin(source: Source) -> str:
    """A local recipe goes by its file name: the folders would tell a forum nothing but the owner's name."""
    path = PurePath(source.origin)
    return path.name if path.is_absolute() else source.origin


def _host(study: Study, host: str) -> str:
    machine = study.pins[host].machine if host in study.pins else {}
    details = ", ".join(f"{name} {value}" for name, value in machine.items())
    return f"{host}: {details}" if details else host


def space_yaml(space: Space) -> str:
    """`space` as `--space` reads it. A knob with a condition goes under that value."""
    written: dict[str, Any] = {}
    baseline_only = [exclusion.values for exclusion in space.exclusions]
    for knob in space.knobs:
        # A value that only the baseline may have joins again by itself.
        values = [value for value in knob.values if {knob.name: value} not in baseline_only]
        if knob.when is None:
            written[knob.name] = values
            continue
        parent, value = knob.when
        if isinstance(written[parent], list):
            written[parent] = {choice: {} for choice in written[parent]}
        written[parent].setdefault(value, {})[knob.name.removeprefix("speculative.")] = values
    return yaml.safe_dump(written, default_flow_style=None, sort_keys=False, allow_unicode=True).rstrip()


def _workload(workload: Workload) -> str:
    details = (
        f"{wording.count(len(workload.prompts), 'prompt')} of the owner's" if workload.prompts else "",
        f"concurrency {', '.join(map(str, workload.concurrency))}" if workload.concurrency else "",
        f"depth {', '.join(map(str, workload.depth))}" if workload.depth else "",
    )
    return "; ".join(filter(None, (workload.name, *details)))


def _study_words(study: Study) -> list[str]:
    goal, probes, launch = study.goal, study.probes, study.launch
    placeholders = {name: value for source in study.sources.values() for name, value in source.placeholders.items()}
    options: dict[str, Iterable[object]] = {
        "--space": [] if study.is_comparison else [_SPACE_FILE],
        "--budget": [f"{goal.budget_s / 3600:g}h" if goal.budget_s % 1800 == 0 else f"{goal.budget_s:g}s"]
        if goal.budget_s
        else [],
        "--trials": [goal.trials] if goal.trials else [],
        "--set": [f"{name}={spell(value)}" for name, value in {**placeholders, **study.fixed}.items()],
        "--workload": [workload.name for workload in probes.workloads if not workload.prompts],
        "--quality": [probes.quality] if probes.quality != "auto" else [],
        "--max-loss": [f"{goal.max_loss:g}"] if goal.max_loss is not None else [],
        "--objective": goal.objectives if goal.objectives != type(goal).objectives else [],
        "--sampler": [goal.sampler] if goal.sampler != "default" else [],
        "--launcher": [launch.launcher] if launch.launcher != "docker" else [],
        "--host": launch.hosts if launch.hosts != (LOCAL,) else [],
        "--seed": [goal.seed],
    }
    switches = [flag for flag, on in (("--quick", probes.quick), ("--untrusted", launch.untrusted)) if on]
    return [
        *(("autotune", "compare") if study.is_comparison else ("autotune", "study", "start")),
        *map(_origin, study.sources.values()),
        *(word for flag, values in options.items() for value in values for word in (flag, str(value))),
        *switches,
    ]


def _quoted(word: str) -> str:
    """A secret's reference is left for the reader's own shell to fill in."""
    return f'"{word}"' if REFERENCE.fullmatch(word) else shlex.quote(word)


def _command(words: Iterable[str]) -> str:
    """One flag to a line, ready to paste into a shell."""
    return "".join((" \\\n  " if word.startswith("--") else " ") + _quoted(word) for word in words).lstrip()
