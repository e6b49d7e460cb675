"""Which of a workload's conversations a trial gets, and how many."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.cells import FEWEST_TO_SPLIT, Cell, named_cells
from autotune.models.encoding import encoding_of
from autotune.models.figures import settings_key, speed_in
from autotune.models.turns import has_factors, hides_drafting
from autotune.objectives import lead_of
from autotune.records import Study, Trial
from autotune.search import policy
from autotune.search.budget import Budget
from autotune.space import METHOD, NO_SPECULATION, key_of


@dataclass(frozen=True)
class BatchPlan:
    """Conversations to send, a batch at a time. After the first `least`, none begins that would end after `aim_s`."""

    numbers: Sequence[Sequence[int]]
    aim_s: float
    least: int = 1


def for_trial(study: Study, trial: Trial, cell: Cell, *, decides: bool, gain: float) -> BatchPlan:
    """`study` holds the other trials. `gain` is what is expected of these settings, as a log."""
    is_swept = not study.goal.targets and cell.key not in [named.key for named in named_cells(study.probes)]
    if trial.purpose != "confirmation" or is_swept:
        return _searching(study, trial, cell, decides=decides)
    if partner := _partner(study, trial, cell):
        return BatchPlan(_in_batches(partner, cell.concurrency), math.inf)
    return _fresh(study, trial, cell, decides=decides, gain=gain)


def _aim_s(study: Study, *, decides: bool) -> float:
    aim_s = policy.QUICK_PROBE_S if study.probes.quick else min(policy.PROBE_S, Budget(study).batch_s)
    return aim_s if decides else policy.OTHER_CELL_SHARE * aim_s


def _searching(study: Study, trial: Trial, cell: Cell, *, decides: bool) -> BatchPlan:
    """Every trial has the same conversations, so that their figures compare.

    Where drafts are pooled by method, a boot keeps only the first batch, for its clock, and then takes up where its
    method's last boot left off. Each method thus meets more of the text, and the same text as the others.
    """
    streams, method = cell.concurrency, trial.settings.get(METHOD)
    counted = [other for other in study.trials if other.outcome == "measured" and other.purpose != "confirmation"]
    by_factors = decides and lead_of(study.goal) == "latency" and not hides_drafting(encoding_of(study))
    pooled = by_factors and all(has_factors(other, cell.key) for other in counted)
    if not pooled and cell.workload.prompts and counted and (firsts := _had(counted[0], cell)):
        return BatchPlan(_in_batches(firsts, streams), math.inf)  # the owner's differ in size, so none may be left out
    kin = [other for other in counted if pooled and other.settings.get(METHOD) == method]
    had = len({number for other in kin for number in _had(other, cell)})
    batches, least = policy.MOST_BATCHES, 1
    if pooled and counted:
        batches, least = (policy.UNDRAFTED_BATCHES, 1) if method == NO_SPECULATION else (batches, 2)
    start = max(had, streams) if method != NO_SPECULATION else streams
    places = [*range(streams), *range(start, start + (batches - 1) * streams)]
    numbers = _numbers(cell, places, fresh=False)
    return BatchPlan(_in_batches(numbers, streams), _aim_s(study, decides=decides), least)


def _fresh(study: Study, trial: Trial, cell: Cell, *, decides: bool, gain: float) -> BatchPlan:
    """Conversations that no trial has had: enough to show the expected gain, as far as the time allows."""
    confirming = [other for other in study.trials if other.purpose == "confirmation"]
    start = max((place + 1 for other in confirming for place in _fresh_places(other, cell)), default=0)
    wanted = (policy.WANTED_DEVIATIONS * policy.TEXT_SPREAD / max(abs(gain), 1e-3)) ** 2
    count = min(max(wanted, policy.FEWEST_FRESH), policy.MOST_FRESH) if decides else policy.FEWEST_FRESH
    count = policy.QUICK_FRESH if study.probes.quick else count
    batches = math.ceil(count / cell.concurrency)
    numbers = _numbers(cell, range(start, start + batches * cell.concurrency), fresh=True)
    if not decides:
        return BatchPlan(_in_batches(numbers, cell.concurrency), _aim_s(study, decides=False))
    # The slower side of the pair has to get through as many.
    aim_s = Budget(study).fresh_s * math.exp(-max(gain, 0.0))
    return BatchPlan(
        _in_batches(numbers, cell.concurrency), aim_s, math.ceil(policy.FEWEST_FRESH / 2 / cell.concurrency)
    )


def _partner(study: Study, trial: Trial, cell: Cell) -> list[int]:
    """The conversations of the boot that this one is paired with, if that came first."""
    baseline = key_of(study.baseline)
    here = [t for t in study.trials if t.purpose == "confirmation" and t.outcome == "measured" and t.host == trial.host]
    # A round of a comparison begins with the baseline; a finalist's pair ends with it.
    if (settings_key(trial) == baseline) == study.is_comparison:
        return []
    firsts = [other for other in here if (settings_key(other) == baseline) == study.is_comparison]
    if not firsts:
        return []
    if speed_in(firsts[-1], cell.key) and not _had(firsts[-1], cell):  # the first release began at the beginning
        return list(range(policy.UNDRAFTED_BATCHES * cell.concurrency))
    return _had(firsts[-1], cell)


def _had(trial: Trial, cell: Cell) -> list[int]:
    speed = speed_in(trial, cell.key)
    numbers = (sample.conversation for sample in speed.samples) if speed else ()
    return [number for number in dict.fromkeys(numbers) if number is not None]


def _halves(cell: Cell) -> tuple[range, range] | None:
    """The owner's conversations for the search, and those kept back; None where they are endless."""
    if not (count := len(cell.workload.prompts)):
        return None
    if count < FEWEST_TO_SPLIT:
        return range(count), range(count)
    return range(count // 2), range(count // 2, count)


def _fresh_places(trial: Trial, cell: Cell) -> list[int]:
    halves = _halves(cell)
    return [number - (halves[1].start if halves else policy.FRESH_FROM) for number in _had(trial, cell)]


def _numbers(cell: Cell, places: Sequence[int], *, fresh: bool) -> list[int]:
    if not (halves := _halves(cell)):
        return [place + policy.FRESH_FROM * fresh for place in places]
    half = halves[fresh]
    numbers = list(dict.fromkeys(half[place % len(half)] for place in places))
    # A batch needs a conversation for every stream, and a number beyond the end stands for one of them again.
    missing = range(-len(numbers) % cell.concurrency)
    laps = len(cell.workload.prompts)
    return numbers + [numbers[at % len(numbers)] + laps * (1 + at // len(numbers)) for at in missing]


def _in_batches(numbers: Sequence[int], streams: int) -> list[Sequence[int]]:
    return [numbers[start : start + streams] for start in range(0, len(numbers), streams)]
