"""What a study would run, how long that takes, and what is missing."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from autotune.engines import engine_for
from autotune.errors import HostUnavailable, InputError
from autotune.hosts.host import open_host
from autotune.launch import Copy, Launch
from autotune.launchers import missing
from autotune.launchers.backend import Needs
from autotune.records import Study
from autotune.report.wording import count, duration
from autotune.search import policy
from autotune.space import RECIPE, Space
from autotune.spaces.relatives import Relative
from autotune.study import unattended
from autotune.study.setup import NewStudy, distinct_launches, launch_of, with_its_size

# Assumptions for the estimate alone, from published runs on a Spark. A running study goes by its own timings.
_BOOT_S = {"llama_cpp": 30.0}
_USUAL_BOOT_S = 300.0
_LEAST_BOOT_S = 90.0  # vLLM took 53 to 119 s with a 135M model on an H100
_SPEED_S = 2 * policy.PROBE_S  # only promising trials get further conversations
_CHECKS_S = 45.0
_SUITE_S = 300.0  # with its items side by side
_FINAL_PROBES_S = 420.0  # a finalist's new conversations, long contexts, other loads and soak
_RACED_SHARE = 0.3  # of the trials, which are good enough to be given the suite
_QUICK_SHARE = 0.15
# An owner loaded 18.5 GiB in 133 s with the usual loader, and in 15 s with a fast one.
_SAVED_S_PER_GIB = (133 - 15) / 18.5
_USUAL_GIB = 20.0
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
    blocking: tuple[str, ...]  # what is missing and stops a start
    to_fetch: tuple[str, ...]  # what is missing, but a start fetches or goes without
    offers: tuple[Relative, ...]
    advice: tuple[str, ...]  # what would make the study go better, and is no part of the study's own notes
    compared: tuple[tuple[str, Launch], ...]  # by label; empty unless this is a comparison


def make_plan(new: NewStudy) -> Plan:
    study = new.study
    launches = distinct_launches(study)
    size = _size(study.space)
    estimate_s, estimate = _estimate(study, size)
    labels = study.sources if study.is_comparison else ()
    needs = list(_needs(new, launches))
    with ThreadPoolExecutor(max_workers=8) as pool:
        offers = pool.map(with_its_size, new.offers)
        return Plan(
            study,
            launches[0],
            size,
            new.ruled_out,
            shell=tuple(dict.fromkeys(itertools.chain.from_iterable(map(shell_of, launches)))),
            estimate_s=estimate_s,
            estimate=estimate,
            blocking=tuple(dict.fromkeys(fault for one in needs for fault in one.faults)),
            to_fetch=tuple(dict.fromkeys(fetch for one in needs for fetch in one.fetches)),
            offers=tuple(offers),
            advice=(*unattended.unpaused_servers(study.launch), *_faster_boots(study, launches[0])),
            compared=tuple((label, launch_of(study, {RECIPE: label})) for label in labels),
        )


def _size(space: Space) -> int:
    """Count the settings in a space. A value that is booted only once counts once."""
    crossed = [replace(knob, values=tuple(v for v in knob.values if v not in knob.once)) for knob in space.knobs]
    singles = sum(len(knob.once) for knob in space.knobs)
    space = replace(space, knobs=tuple(crossed))
    return singles + (sum(1 for _ in space.all_settings()) if space.size <= _COUNTABLE else space.size)


def _faster_boots(study: Study, launch: Launch) -> Iterator[str]:
    loader = engine_for(launch.engine).fast_loader(launch, study.facts)
    if not loader or study.is_comparison:
        return
    size_gib = study.facts.size_bytes and study.facts.size_bytes / 2**30
    weights = f"these {size_gib:.1f} GiB of weights" if size_gib else f"{_USUAL_GIB:.0f} GiB of weights"
    yield (
        f"Your recipe has no fast loader. If its image has {loader}, the search boots with that, which by owners' "
        f"figures saves about {duration(max(1.0, (size_gib or _USUAL_GIB) * _SAVED_S_PER_GIB))} of each boot with "
        f"{weights}. The winner is confirmed and exported with your own loader."
    )


def shell_of(launch: Launch) -> Iterator[str]:
    """List everything that the recipe runs besides its server."""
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


def _needs(new: NewStudy, launches: list[Launch]) -> Iterator[Needs]:
    options = new.study.launch
    for name in options.heads:
        try:
            with open_host(name) as host:
                yield missing(host, launches, options, new.secrets)
        except HostUnavailable as error:
            yield Needs([str(error)])
    try:
        if options.pause:
            unattended.check(options, lambda _: None)
    except (HostUnavailable, InputError) as error:
        yield Needs([str(error)])


def _estimate(study: Study, size: int) -> tuple[float, str]:
    """Estimate the study's length in seconds, and say in words what fits into it."""
    goal = study.goal
    share = min(1.0, (study.facts.size_bytes or math.inf) / 2**30 / _USUAL_GIB)
    boot_s = _BOOT_S.get(study.engine, round(_LEAST_BOOT_S + share * (_USUAL_BOOT_S - _LEAST_BOOT_S), -1))
    shortening = _QUICK_SHARE if study.probes.quick else 1.0
    suite_s = 0.0 if study.probes.quality == "none" else _SUITE_S
    probes_s = shortening * (_SPEED_S + _CHECKS_S + suite_s * (_RACED_SHARE if goal.racing else 1.0))
    finals_s = shortening * (_FINAL_PROBES_S + suite_s)
    side_by_side = len(study.launch.heads)
    trial_s = (boot_s + probes_s) / side_by_side

    time_s = min(goal.budget_s or math.inf, max(1.0, goal.until - time.time()) if goal.until else math.inf)
    is_long_enough = time_s >= policy.TIMED_TRIALS_FOR_FRESH[0] * trial_s
    can_confirm = is_long_enough and (goal.trials or math.inf) >= policy.TRIALS_FOR_FRESH[0]
    reserved_s = min(finals_s, policy.MOST_RESERVED * time_s) if can_confirm else 0.0
    total_s = min(time_s, (goal.trials or math.inf) * trial_s + reserved_s)
    trials = max(1, round((total_s - reserved_s) / trial_s))

    each = count(size, "recipe") if study.is_comparison else f"{size:,} settings"
    confirmation = "The study is too short to keep time for confirming a winner, so it may end unconfirmed."
    if can_confirm:
        confirmation = "The winner then gets a fresh boot on new prompts, and more boots only if the result is close."
    if study.is_comparison:
        confirmation = f"Each recipe is booted up to {policy.COMPARISON_ROUNDS} times, in turn."
    return total_s, (
        f"Up to {duration(total_s)}, for about {count(trials, 'trial')}; booting each of the {each} once would take "
        f"{duration(size * trial_s)}. {confirmation} This estimate assumes {duration(boot_s)} to boot and "
        f"{duration(probes_s)} to measure, as a guess for a Spark. The study itself goes by the times that it measures."
    )
