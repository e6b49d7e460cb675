"""What a study would run, how long that takes, and what is missing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.errors import HostUnavailable
from autotune.hosts.host import open_host
from autotune.launchers import missing
from autotune.recipes.launch import Copy, Launch
from autotune.records import Study
from autotune.report.wording import count, duration
from autotune.study.setup import NewStudy, distinct_launches

# Assumptions for the estimate alone, from published runs on a Spark. A running study goes by its own timings.
_BOOT_S = {"llama_cpp": 30.0}
_USUAL_BOOT_S = 300.0
_SPEED_AND_CHECKS_S = 180.0
_SUITE_S = 600.0
_RACED_SHARE = 0.3
_QUICK_SHARE = 0.15
# Past this size, the settings that exclusions remove are not counted out.
_COUNTABLE = 20_000


@dataclass(frozen=True)
class Plan:
    """What `study plan` shows."""

    study: Study
    launch: Launch
    size: int
    ruled_out: tuple[tuple[str, str], ...]
    shell: tuple[str, ...]
    estimate_s: float
    estimate: str
    missing: tuple[str, ...]


def make_plan(new: NewStudy) -> Plan:
    study = new.study
    launches = distinct_launches(study)
    size = study.space.size
    if size <= _COUNTABLE:
        size = sum(1 for _ in study.space.all_settings())
    estimate_s, estimate = _estimate(study, size)
    shell = tuple(dict.fromkeys(itertools.chain.from_iterable(map(shell_of, launches))))
    return Plan(study, launches[0], size, new.ruled_out, shell, estimate_s, estimate, tuple(_missing(new, launches)))


def shell_of(launch: Launch) -> Iterator[str]:
    """Everything that the recipe runs besides its server."""
    for mod in launch.mods:
        yield f"in the container, as root: the run.sh of mod {mod.path or mod.name}"
    for step in launch.pre_exec:
        command = f"copy {step.source} to {step.dest}" if isinstance(step, Copy) else step
        yield f"in the container, before the server: {command}"
    for where, text in (("before", launch.shell_before), ("after", launch.shell_after)):
        if text.strip():
            yield f"in the command, {where} the server's words: {text.strip()}"
    yield from (
        f"in the server's arguments: {word}" for word in launch.shell_words.values() if "$(" in word or "`" in word
    )
    yield from (f"in the container, once the server is ready: {command}" for command in launch.post_exec)
    yield from (f"ON THE HOST, once the server is ready: {command}" for command in launch.post_commands)


def _missing(new: NewStudy, launches: list[Launch]) -> Iterator[str]:
    options = new.study.launch
    for name in options.hosts:
        try:
            with open_host(name) as host:
                yield from missing(host, launches, options, new.secrets)
        except HostUnavailable as error:
            yield str(error)


def _estimate(study: Study, size: int) -> tuple[float, str]:
    boot_s = _BOOT_S.get(study.engine, _USUAL_BOOT_S)
    suite_share = 0.0 if study.probes.quality == "none" else _RACED_SHARE if study.goal.racing else 1.0
    probes_s = (_SPEED_AND_CHECKS_S + suite_share * _SUITE_S) * (_QUICK_SHARE if study.probes.quick else 1.0)
    side_by_side = 1 if study.launch.launcher == "sparkrun" else len(study.launch.hosts)
    trial_s = (boot_s + probes_s) / side_by_side
    limits_s = (study.goal.budget_s, study.goal.trials and study.goal.trials * trial_s)
    total_s = min(limit for limit in limits_s if limit)
    return total_s, (
        f"Up to {duration(total_s)}, for about {count(max(1, round(total_s / trial_s)), 'trial')}; booting each of "
        f"the {size:,} settings once would take {duration(size * trial_s)}. This estimate assumes "
        f"{duration(boot_s)} to boot and {duration(probes_s)} to probe; nothing has been measured yet."
    )
