"""A plan, in words and as JSON."""

from __future__ import annotations

import re
import textwrap
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from autotune.launch import Launch
from autotune.records import Study, Target, Workload, host_name
from autotune.report.wording import file_size, sentence, transitions
from autotune.space import Knob, changes, describe, holds, spell
from autotune.spaces.relatives import Relative
from autotune.study.plan import Plan
from autotune.study.rendering import command_lines

_WIDTH = 80
_MOST_VALUES = 12
_SUITES = {
    "auto": "tool-calling scenarios if your recipe makes tool calls, or else how closely token probabilities are kept",
    "none": "not scored",
}


def plan_document(plan: Plan) -> dict[str, object]:
    study = plan.study
    document = {
        **_command(plan.launch),
        "baseline": dict(study.baseline),
        "space": [
            {
                "knob": knob.name,
                "values": knob.values,
                "when": dict([knob.when]) if knob.when else None,
                "beyond": knob.beyond,
                "once": knob.once,
            }
            for knob in study.space.knobs
        ],
        "size": plan.size,
        "ruled_out": [{"what": what, "why": why} for what, why in plan.ruled_out],
        "findings": [asdict(finding) for finding in study.findings],
        "offers": [
            {
                "name": offer.name,
                "method": offer.method,
                "on_disk": offer.on_disk,
                "size_bytes": offer.size_bytes,
                "source": offer.source,
                "flag": offer.flag,
            }
            for offer in plan.offers
        ],
        "workloads": [{"name": workload.name, "about": workload.about} for workload in study.probes.workloads],
        "shell": plan.shell,
        "estimate_s": plan.estimate_s,
        "ready": not plan.blocking,
        "blocking": plan.blocking,
        "missing": (*plan.blocking, *plan.to_fetch),
        "notes": _notes(plan),
    }
    if plan.compared:
        document["recipes"] = [
            {"label": label, **_command(launch), "knobs": dict(study.recipe_knobs[label])}
            for label, launch in plan.compared
        ]
    return document


def _command(launch: Launch) -> dict[str, object]:
    return {"engine": launch.engine, "image": launch.image, "argv": launch.argv, "env": dict(launch.env)}


def _notes(plan: Plan) -> tuple[str, ...]:
    return (*plan.study.notes, *plan.advice)


def plan_lines(plan: Plan) -> Iterator[str]:
    study = plan.study
    yield "Not ready to start:" if plan.blocking else "Ready to start."
    for problem in plan.blocking:
        yield from _wrapped(problem)
    yield from _section("Missing, but no obstacle to starting", plan.to_fetch)
    yield from _section("Time", [plan.estimate, *_unattended(study)])
    for label, launch in plan.compared or [("Your recipe", plan.launch)]:
        yield ""
        yield from _launch(study, label, launch)
    if plan.compared:
        yield from _section(f"How they differ from {plan.compared[0][0]}", _differences(study))
    else:
        yield from _section(f"To try: {plan.size:,} settings (* marks your recipe's value)", _space(study))
    yield from _section("Found in your recipe", (f"{sentence(f.evidence)} {sentence(f.fix)}" for f in study.findings))
    yield from _section("Ruled out", (f"{what}: {why}" for what, why in plan.ruled_out))
    yield from _section("You could add", (line for offer in plan.offers for line in _offer(offer)))
    yield from _section("Measured", _measured(study))
    yield from _section("Shell that the recipe runs", plan.shell or ["none but the server's command"])
    yield from _section("Notes", _notes(plan))


def _wrapped(text: str, indent: str = "  ") -> Iterator[str]:
    """Fold text without breaking a name or a path, so that it can be copied."""
    for line in text.splitlines():
        yield from textwrap.wrap(
            line,
            _WIDTH,
            initial_indent=indent,
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )


def _section(title: str, entries: Iterable[str]) -> Iterator[str]:
    if lines := [line for entry in entries for line in _wrapped(entry)]:
        yield from ("", *_wrapped(f"{title}:", ""), *lines)


def _launch(study: Study, label: str, launch: Launch) -> Iterator[str]:
    options = study.launch
    image = f" in {launch.image}" if launch.image and options.launcher != "process" else ""
    hosts = ", ".join(map(host_name, options.hosts)) + ", untrusted" * options.untrusted
    yield from _wrapped(f"{label} runs {launch.engine}{image}, by the {options.launcher} launcher on {hosts}:", "")
    yield from (f"  {name}={value}" for name, value in launch.env.items())
    for line in command_lines(launch).splitlines():
        yield from _folded(f"  {line}")


def _folded(line: str) -> list[str]:
    """Break a line of a command only where the shell and the server still read the same."""
    if len(line) <= _WIDTH:
        return [line]
    indent = " " * 6
    flag, _, value = line.strip().partition(" ")
    lead = line[: len(line) - len(line.lstrip())]
    if re.fullmatch(r"'\{[^']*\}'( \\)?", value):  # JSON takes a new line before any key
        pieces, joint, end = re.split(r"""(?<=[,{]) ?(?="\w+":)""", value), "", ""
    elif not re.search(r"['\"`(]", value):
        pieces, joint, end = value.removesuffix(" \\").split(" "), " ", " \\"
        pieces[-1] += end * value.endswith(end)
    else:
        pieces, joint, end = [value], "", ""
    rows = [pieces[0]]
    for piece in pieces[1:]:
        if len(indent + rows[-1] + joint + piece + end) <= _WIDTH:
            rows[-1] += joint + piece
        else:
            rows[-1:] = [rows[-1] + end, piece]
    return [f"{lead}{flag} \\", *(indent + row for row in rows)] if value.strip(" \\") else [line]


def _space(study: Study) -> Iterator[str]:
    for knob in study.space.knobs:
        condition = f" (with {spell(knob.when[1])})" if knob.when else ""
        yield f"{knob.name}{condition}: {_values(study, knob)}{_further(knob)}"
    if study.lessons:
        yield f"The best settings of {study.lessons.study} are booted first."
    if study.fixed:
        yield f"always: {describe(study.fixed)}"


def _values(study: Study, knob: Knob) -> str:
    words = []
    for value in knob.values:
        is_own = knob.active(study.baseline) and holds(study.baseline, {knob.name: value})
        words.append(spell(value) + "*" * is_own + " (one boot)" * (value in knob.once))
    if len(words) > _MOST_VALUES:
        words = [*words[:3], "...", *(word for word in words[3:-1] if word.endswith("*")), words[-1]]
    return ", ".join(words)


def _further(knob: Knob) -> str:
    return (
        f"; up to {max(knob.beyond, key=lambda value: float(value or 0))} while more is better" if knob.beyond else ""
    )


def _differences(study: Study) -> Iterator[str]:
    (_, first), *others = study.recipe_knobs.items()
    for label, knobs in others:
        yield f"{label}: {'; '.join(transitions(first, knobs)) or 'in no knob'}"


def _offer(offer: Relative) -> Iterator[str]:
    size = file_size(offer.size_bytes) if offer.size_bytes else "size unknown"
    kind = f"a drafter for {offer.method}" if offer.method else "another checkpoint"
    where = "on the host's disk" if offer.on_disk else f"to download, named by {offer.source}"
    caveat = "" if offer.is_certain else "; its shapes fit, but it is named after another model"
    yield offer.flag
    yield f"  {kind}, {size}, {where}{caveat}"


def _measured(study: Study) -> Iterator[str]:
    goal, suite = study.goal, study.probes.quality
    yield f"objectives: {', '.join(goal.objectives)}"
    if goal.targets:
        yield f"targets: {', '.join(map(_target, goal.targets))}"
    for workload in study.probes.workloads:
        yield f"workload: {workload.name}{_load(workload)}"
        yield from (f"  {line}" for line in workload.about)
    if study.probes.temperature is not None:
        yield f"temperature: {study.probes.temperature:g}"
    yield f"quality: {_SUITES.get(suite, suite)}"
    if study.plain:
        yield (
            "Replies are held against plain settings, in case your recipe already damages them: "
            f"{describe(changes(study.baseline, study.plain))}"
        )


def _target(target: Target) -> str:
    if target.figure == "decode":
        return f"decode above {target.limit:g} tok/s"
    return f"p{target.percent} {target.figure} under {target.limit / 1000:g} s"


def _load(workload: Workload) -> str:
    streams = workload.concurrency or ((workload.usual_concurrency,) if workload.usual_concurrency else ())
    sizes = {"concurrency": streams, "depth": workload.depth}
    return "".join(f"; {name} {', '.join(map(str, levels))}" for name, levels in sizes.items() if levels)


def _unattended(study: Study) -> Iterator[str]:
    if study.goal.until:
        yield f"It ends by {time.strftime('%H:%M on %A', time.localtime(study.goal.until))}."
    if study.launch.pause:
        yield f"Stopped for the study, and started again at its end: {', '.join(study.launch.pause)}."
    if study.launch.on_end:
        yield f"At its end, this machine runs: {study.launch.on_end}"
