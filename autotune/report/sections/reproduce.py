"""How to get the same result: what the study ran on, a study file, and the servers' commands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autotune.records import Study
from autotune.report import commands, study_file, wording
from autotune.report.blocks import Block, Code, Facts, Text
from autotune.report.privacy import has_own_text
from autotune.report.review import Review
from autotune.space import RECIPE, changes, describe, spell


def reproduce(review: Review) -> Iterator[Block]:
    study = review.study
    yield Facts(
        {
            "Recipe": _distinct(map(study_file.origin, study.sources.values())),
            "Model": _distinct(
                f"{name} @ {commit}" for pin in study.pins.values() for name, commit in pin.revisions.items()
            )
            or (study.model or ""),
            "Image": images(study),
            "Engine": engine(study),
            "Host": _distinct(_host(study, host) for host in dict.fromkeys((*study.launch.hosts, *study.pins))),
            "Started from": "" if study.is_comparison else describe({**study.fixed, **study.baseline}),
            "Traffic": "\n".join(f"{w.name}: {' '.join(w.about)}" for w in study.probes.workloads if w.about),
            "Quality tests": f"{study.suite.name}, {wording.count(len(study.suite.items), 'item')}"
            if study.suite
            else "",
            "autotune": study.version,
        }
    )
    if study.sources:  # a simulated study has no recipe
        yield Text("The study", "heading")
        yield from _study(review)
    for candidate in {c.trial: c for c in (*review.principals, *review.recommended)}.values():
        if (trial := review.served(candidate)).argv:
            yield Text(f"The server: {review.name(candidate)}", "heading")
            yield Code(commands.server(trial), "sh")


def _study(review: Review) -> Iterator[Block]:
    study = review.study
    own = " Your own prompts are not in this report: put their files there too." if has_own_text(study) else ""
    if study.is_comparison:
        yield Text(f"Run this in the folder of the recipes.{own}")
        yield Code(commands.folded(study_file.command_words(study)), "sh")
        return
    earlier = f" Leave `from` out where the study {study.lessons.study} is not at hand." if study.lessons else ""
    yield Text(f"Save this as {study_file.STUDY_FILE} beside the recipe.{own}{earlier}")
    yield Code(study_file.text(study), "yaml")
    lines = [commands.folded(["autotune", "study", "start", study_file.STUDY_FILE])]
    for settings in review.tries:
        sets = (f"{name}={spell(value)}" for name, value in changes(study.baseline, settings).items())
        lines.append(commands.folded(["autotune", "study", "try", *(word for one in sets for word in ("--set", one))]))
    yield Code("\n".join(lines), "sh")


def images(study: Study) -> str:
    pinned = _distinct(f"{name} = {image_id}" for pin in study.pins.values() for name, image_id in pin.images.items())
    unused = " (not used: the server ran on the host)" if study.launch.launcher == "process" else ""
    return pinned or _distinct(trial.image and trial.image + unused for trial in study.trials)


def engine(study: Study) -> str:
    booted = [(trial.settings, trial.boot.version) for trial in study.trials if trial.boot and trial.boot.version]
    versions = _distinct(version for _, version in booted)
    if study.is_comparison and "\n" in versions:  # they need not even be one engine's
        return _distinct(f"{spell(settings[RECIPE])} ran version {version}" for settings, version in booted)
    return f"{study.engine} {versions}".strip()


def _distinct(values: Iterable[str | None]) -> str:
    return "\n".join(dict.fromkeys(value for value in values if value))


def _host(study: Study, host: str) -> str:
    machine = study.pins[host].machine if host in study.pins else {}
    details = ", ".join(f"{name} {value}" for name, value in machine.items())
    return f"{host}: {details}" if details else host
