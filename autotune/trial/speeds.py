"""Times a trial's conversations in each cell, and sends many together to see whether replies break under load."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from autotune.cells import SOAK, Cell, all_cells, joined, named_cells, speed_in
from autotune.models.figures import grouped
from autotune.objectives import ladder, strain, streams_held
from autotune.records import Speed
from autotune.search import conversations, policy
from autotune.space import PREFIX_CACHING
from autotune.trial.running_trial import RunningTrial


def batch_limit_s(running: RunningTrial, cell: Cell) -> float:
    """Return the seconds after which a batch is cut off."""
    most_s = policy.LONGEST_OWN_BATCH_S if cell.workload.prompts else running.budget.batch_s
    return max(policy.SHORTEST_BATCH_S, min(most_s, running.left_s - running.budget.costs.checks_s))


class Speeds:
    """Measures cells on one server, and adds them to its trial."""

    def __init__(self, running: RunningTrial) -> None:
        self._running, self._study = running, running.study
        self.named = named_cells(self._study.probes)
        self._first = self.named[0]

    def first_cells(self) -> None:
        """Measure what the objectives need, the cell that decides first."""
        self._measure(self._first)
        goal = self._study.goal
        if "throughput" in goal.objectives:
            alike = [
                c
                for c in all_cells(self._study.probes)
                if (c.workload, c.depth) == (self._first.workload, self._first.depth)
            ]
            self.cells([max(alike, key=lambda cell: cell.concurrency)])
        is_search = self._running.trial.purpose == "search"
        if goal.targets and self._running.trial.speed and (goal.lead == "capacity" or not is_search):
            self._climb(exactly=not is_search)

    @property
    def ends(self) -> list[Cell]:
        """Each workload's first and last named cell. Settings that are poor in both are seldom good between them."""
        by_workload = grouped(self.named, lambda cell: cell.workload.name).values()
        return [cell for cells in by_workload for cell in (cells[0], cells[-1])]

    def missing(self, cells: Sequence[Cell]) -> list[Cell]:
        unique = {cell.key: cell for cell in cells}
        return [cell for key, cell in unique.items() if not speed_in(self._running.trial, key)]

    def cells(self, cells: Sequence[Cell]) -> None:
        waiting = self.missing(cells)
        for done, cell in enumerate(waiting):
            if self._running.left_s > self._running.budget.costs.checks_s + policy.SHORTEST_BATCH_S:
                self._running.progress(done, len(waiting))
                self._measure(cell)

    def _climb(self, *, exactly: bool) -> None:
        """Add streams until a target is missed. Unless the user named the numbers, then bisect for the exact one."""
        targets, named = self._study.goal.targets, self._first.workload.concurrency
        doubled = [2**power for power in range(policy.MOST_STREAMS.bit_length())]
        missed = None
        for streams in sorted(named) if len(named) > 1 else doubled:
            if not self._holds(streams):
                missed = streams
                break
        while exactly and len(named) <= 1 and missed:
            held = streams_held(self._running.trial.speeds, targets)
            before = len(ladder(self._running.trial.speeds))
            if missed - held > 1 and not self._holds((held + missed) // 2):
                missed = (held + missed) // 2
            if len(ladder(self._running.trial.speeds)) == before:
                return

    def _holds(self, streams: int) -> bool:
        cell = replace(self._first, concurrency=streams)
        self.cells([cell])
        speed = speed_in(self._running.trial, cell.key)
        return speed is not None and strain(speed, self._study.goal.targets) <= 1

    def _measure(self, cell: Cell) -> None:
        """Time the conversations that earlier trials had in this cell, or as the first, as many as its time allows."""
        running = self._running
        numbers, aim_s = conversations.common(self._study, cell), math.inf
        if numbers is None:
            numbers = conversations.first_choice(self._study, cell)
            aim_s = policy.QUICK_PROBE_S if self._study.probes.quick else min(policy.PROBE_S, running.budget.batch_s)
        batches: list[Speed] = []
        started, longest_s = running.now(), 0.0
        for batch in conversations.in_batches(numbers, cell.concurrency):
            began = running.now()
            has_enough = any(speed.samples for speed in batches) and began - started + longest_s > aim_s
            is_late = 2 * longest_s > running.left_s - running.budget.costs.checks_s
            is_capped = began - started + longest_s > (cell.workload.time_cap_s or math.inf)
            if batches and (has_enough or is_late or is_capped or _is_futile(cell, batches[-1])):
                break
            batches.append(running.probes.converse(cell, batch, within_s=batch_limit_s(running, cell)))
            longest_s = max(longest_s, running.now() - began)
        speed = joined(batches)
        # A depth that nobody asked for is passed over in silence where it does not fit.
        if speed.samples or speed.replies or not cell.depth or cell.workload.depth:
            running.note(speeds=(*running.trial.speeds, replace(speed, reply_lengths=self._reply_lengths(speed))))

    def uncached(self) -> None:
        """Time the first batch again without cache hits, which prices prefix caching without a boot."""
        running, study, speed = self._running, self._study, self._running.trial.speeds[0]
        is_varied = any(knob.name == PREFIX_CACHING and False in knob.values for knob in study.space.knobs)
        if not (study.cache_salt_is_exact and is_varied and any(sample.cached_tokens for sample in speed.samples)):
            return
        numbers = list(dict.fromkeys(sample.conversation or 0 for sample in speed.samples))[: self._first.concurrency]
        if running.left_s > running.budget.batch_s:
            with running.phase("speed", "uncached"):
                within_s = batch_limit_s(running, self._first)
                running.note(uncached=running.probes.converse(self._first, numbers, within_s=within_s, uncached=True))

    def _reply_lengths(self, speed: Speed) -> dict[str, float]:
        """Return by part the mean reply of the first trial to measure this workload, which is the baseline."""
        earlier = (s for trial in (*self._study.trials, self._running.trial) for s in trial.speeds if s.samples)
        first = next((other for other in earlier if other.workload == speed.workload), speed)
        parts = grouped((sample for sample in first.samples if sample.decode_tps), lambda sample: sample.part)
        return {part: statistics.fmean(s.completion_tokens or 1 for s in samples) for part, samples in parts.items()}

    def load(self, replies: int, aim_s: float) -> None:
        """Send long, overlapping requests that share prefixes, until so many more replies have been judged."""
        running = self._running
        streams = max(policy.SOAK_STREAMS, *(cell.concurrency for cell in self.named))
        batches = [running.trial.soak] if running.trial.soak else []
        had = batches[0].replies if batches else 0
        started, longest_s, judged = running.now(), 0.0, 0
        while judged < replies and (not judged or running.now() - started + longest_s < min(aim_s, running.left_s)):
            began = running.now()
            within_s = max(policy.SHORTEST_BATCH_S, min(running.budget.batch_s, running.left_s))
            batch = running.probes.converse(
                Cell(SOAK, streams), range(had + judged, had + judged + streams), within_s=within_s
            )
            batches.append(replace(batch, samples=()))  # their timings are of no use
            running.note(soak=joined(batches))
            longest_s, judged = max(longest_s, running.now() - began), judged + batch.replies
            running.progress(min(judged, replies), replies)
            if not batch.replies or len(joined(batches).flaws) >= replies / 2:
                return


def _is_futile(cell: Cell, batch: Speed) -> bool:
    """Tell whether more batches would fail too. One of the owner's conversations may be refused, and not the next."""
    return not batch.samples and (not cell.workload.prompts or batch.cut)
