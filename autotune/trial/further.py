"""Sends a trial further conversations of the deciding workload, mostly to count accepted drafts on more text.

Tokens per step do not depend on the clock, so they are counted in wide batches, where a conversation costs least.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from autotune.cells import joined, named_cells
from autotune.models.factors import totals_of
from autotune.models.figures import grouped
from autotune.objectives import OBJECTIVES
from autotune.records import Speed
from autotune.search import conversations, policy
from autotune.search.budget import relative_cost
from autotune.search.racing import Race
from autotune.space import METHOD, looks_up
from autotune.trial.running_trial import RunningTrial
from autotune.trial.speeds import batch_limit_s


def send_further(running: RunningTrial, race: Race) -> None:
    """Send as many as the trial's purpose and its time allow. The first batch of a fresh boot is timed."""
    cell, trial = named_cells(running.study.probes)[0], running.trial
    wanted, aim_s = _allowance(running, race)
    if not wanted:
        return
    common_s = trial.spent_s["speed"] * cell.concurrency / len(totals_of(trial.speeds[0]))
    width = _width(running, race, common_s, aim_s)
    widths = itertools.chain([cell.concurrency] * (trial.purpose == "confirmation"), itertools.repeat(width))
    numbers = conversations.further(running.study, trial, cell)
    kept_s = running.budget.costs.checks_s + (running.shortest_soak_s if race.is_finalist else 0.0)

    batches: list[Speed] = []
    started, sent = running.now(), 0
    with running.phase("speed", "further"):
        for streams in widths:
            batch_s = common_s * relative_cost(streams) / relative_cost(cell.concurrency)
            is_enough = sent >= wanted or (sent >= policy.FEWEST_FRESH and running.now() - started + batch_s > aim_s)
            chosen = [] if is_enough else list(itertools.islice(numbers, streams))
            # A batch of the deciding width is timed, so it must be full. A wide one need only differ from that.
            if len(chosen) < min(streams, cell.concurrency + 1) or 1.5 * batch_s + kept_s > running.left_s:
                break
            wide = replace(cell, concurrency=streams)
            batches.append(running.probes.converse(wide, chosen, within_s=batch_limit_s(running, cell)))
            sent += len(chosen)
            running.progress(sent, wanted)
            if batches[-1].cut:
                break
        running.note(further=tuple(map(joined, grouped(batches, lambda batch: batch.concurrency).values())))


def _varies_with_text(speed: Speed) -> bool:
    return any(one.steps is None or one.steps < one.tokens for one in totals_of(speed))


def _allowance(running: RunningTrial, race: Race) -> tuple[int, float]:
    """Return the most conversations that the trial should get, and the seconds that they should take."""
    trial, budget, timing = running.trial, running.budget, race.assessment.timing
    if not OBJECTIVES[timing.lead].of_turn:  # other objectives are read from the common conversations alone
        return 0, 0.0
    varies_with_text = _varies_with_text(trial.speeds[0])
    if trial.purpose == "confirmation":
        return policy.FRESH_DRAFTED if varies_with_text else policy.FRESH_UNDRAFTED, budget.fresh_s
    if varies_with_text and trial.purpose in ("baseline", "try"):
        return policy.FRESH_DRAFTED // 3, race.budget.fresh_s / 2
    if varies_with_text and trial.purpose == "search" and race.may_be_best:
        return policy.FRESH_DRAFTED // 6, policy.QUICK_PROBE_S if running.study.probes.quick else budget.fresh_s / 5
    return 0, 0.0


def _width(running: RunningTrial, race: Race, common_s: float, aim_s: float) -> int:
    """Return the streams of a further batch, which are the deciding ones wherever a wide batch would mislead."""
    speed, boot, factors = running.trial.speeds[0], running.trial.boot, race.assessment.timing.factors()
    if not boot or not boot.seats or boot.drafts_by_batch_size or not factors.counts_steps:
        return speed.concurrency
    if not _varies_with_text(speed):  # there are no drafts to count, and only a timed turn adds to its figures
        return speed.concurrency
    # A look-up drafts in some steps only, so its step time varies with the text too, and has to be timed on it.
    if looks_up(str(running.trial.settings.get(METHOD))) or not factors.wide_batches_agree:
        return speed.concurrency
    narrow, wide = policy.WIDTHS
    fits_in_time = common_s * relative_cost(wide) / relative_cost(speed.concurrency) < aim_s
    longest = max((sample.prompt_tokens or 0) + (sample.completion_tokens or 0) for sample in speed.samples)
    in_pool = boot.kv_capacity_tokens // (2 * longest) if boot.kv_capacity_tokens and longest else wide
    return max(speed.concurrency, min(wide if fits_in_time else narrow, boot.seats, in_pool))
