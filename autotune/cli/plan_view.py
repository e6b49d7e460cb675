"""A plan, in words and as JSON."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from autotune.records import Study, host_name
from autotune.space import Knob, describe, holds, spell
from autotune.study.plan import Plan
from autotune.study.rendering import command_lines

_MOST_VALUES = 12


def plan_document(plan: Plan) -> dict[str, object]:
    study, launch = plan.study, plan.launch
    return {
        "engine": launch.engine,
        "image": launch.image,
        "argv": launch.argv,
        "env": dict(launch.env),
        "baseline": dict(study.baseline),
        "space": [
            {"knob": knob.name, "values": knob.values, "when": dict([knob.when]) if knob.when else None}
            for knob in study.space.knobs
        ],
        "size": plan.size,
        "ruled_out": [{"what": what, "why": why} for what, why in plan.ruled_out],
        "shell": plan.shell,
        "estimate_s": plan.estimate_s,
        "missing": plan.missing,
        "notes": study.notes,
    }


def plan_lines(plan: Plan) -> Iterator[str]:
    study, launch = plan.study, plan.launch
    where = f"in {launch.image}, " if launch.image and study.launch.launcher != "process" else ""
    hosts = ", ".join(map(host_name, study.launch.hosts))
    hosts += ", untrusted" * study.launch.untrusted
    yield f"Baseline ({launch.engine}, {where}by the {study.launch.launcher} launcher on {hosts}):"
    yield from (f"  {name}={value}" for name, value in launch.env.items())
    yield textwrap.indent(command_lines(launch), "  ")
    yield from _section(f"Space: {plan.size:,} settings (* marks the baseline)", _space(study))
    yield from _section("Ruled out", (f"{what}: {why}" for what, why in plan.ruled_out))
    yield from _section("Measured", _measured(study))
    yield from _section("Shell that the recipe runs", plan.shell or ["none but the server's command"])
    yield from _section("Notes", study.notes)
    yield from _section("Time", [plan.estimate])
    yield from _section("Missing", plan.missing or ["nothing"])


def _section(title: str, entries: Iterable[str]) -> Iterator[str]:
    if lines := [textwrap.indent(entry, "  ") for entry in entries]:
        yield from (f"\n{title}:", *lines)


def _space(study: Study) -> Iterator[str]:
    for knob in study.space.knobs:
        condition = f" (with {describe(dict([knob.when]))})" if knob.when else ""
        yield f"{knob.name}{condition}: {_values(study, knob)}"
    if study.fixed:
        yield f"pinned: {describe(study.fixed)}"


def _values(study: Study, knob: Knob) -> str:
    own = knob.active(study.baseline)
    words = [spell(value) + "*" * (own and holds(study.baseline, {knob.name: value})) for value in knob.values]
    if len(words) > _MOST_VALUES:
        words = [*words[:3], "...", *(word for word in words[3:-1] if word.endswith("*")), words[-1]]
    return ", ".join(words)


def _measured(study: Study) -> Iterator[str]:
    suite = study.probes.quality
    yield f"objectives: {', '.join(study.goal.objectives)}"
    for workload in study.probes.workloads:
        sizes = {"concurrency": workload.concurrency, "depth": workload.depth}
        asked = "".join(f"; {name} {', '.join(map(str, levels))}" for name, levels in sizes.items() if levels)
        yield f"workload: {workload.name}{asked}"
    yield f"quality: {'tools if the baseline makes tool calls, or else fidelity' if suite == 'auto' else suite}"
    if study.plain:
        yield f"reference for checks and quality, in case the baseline is damaged: {describe(study.plain)}"
