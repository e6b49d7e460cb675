"""What changed in the recipe, what to bear in mind, and how to get the same result."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import PurePath

from autotune.records import LOCAL, Source, Study
from autotune.report import wording
from autotune.report.blocks import Block, Bullets, Code, Facts, Text
from autotune.report.review import Review
from autotune.space import Knob, describe, spell


def subtitle(study: Study) -> list[str]:
    """What was studied, on what, and how far it got."""
    began = datetime.fromtimestamp(study.created_at, UTC).strftime("%Y-%m-%d") if study.created_at else ""
    return [part for part in (study.model, study.engine, began, wording.spent(study), study.state) if part]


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
            "Space": "\n".join(map(_knob, study.space.knobs)),
            "Workloads": ", ".join(workload.name for workload in study.probes.workloads),
            "Suite": f"{study.suite.name}, {wording.count(len(study.suite.items), 'item')}" if study.suite else "",
            "Seed": str(study.goal.seed),
            "autotune": study.version,
        }
    )
    yield Text("The study", "heading")
    yield Code(_command(_study_words(study)), "sh")
    yield Text("A space or workloads of your own go in a study file, as listed above.", "quiet")
    for candidate in review.principals:
        trial = review.trial(candidate.trial)
        if trial.argv:
            yield Text(f"The server of {review.short_name(candidate)}", "heading")
            variables = "".join(f"{name}={shlex.quote(value)} \\\n" for name, value in trial.env.items())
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


def _knob(knob: Knob) -> str:
    return f"{knob.param}: {wording.clip(', '.join(map(spell, knob.values)), 300)}"


def _study_words(study: Study) -> list[str]:
    goal, probes, launch = study.goal, study.probes, study.launch
    placeholders = {name: value for source in study.sources.values() for name, value in source.placeholders.items()}
    options: dict[str, Iterable[object]] = {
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


def _command(words: Iterable[str]) -> str:
    """One flag to a line, ready to paste into a shell."""
    return "".join((" \\\n  " if word.startswith("--") else " ") + shlex.quote(word) for word in words).lstrip()
