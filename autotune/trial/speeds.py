"""A trial's conversations: timed in each cell, and sent together to see whether replies break under load."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from autotune.analysis.assessment import assess
from autotune.cells import SOAK, Cell, all_cells, joined, named_cells
from autotune.models.figures import grouped, settings_key, speed_in
from autotune.objectives import ladder, lead_of, strain, streams_held
from autotune.records import Speed
from autotune.search import conversations, policy
from autotune.trial.running_trial import RunningTrial


class Speeds:
    """Measures cells on one server, and adds them to the running's trial."""

    def __init__(self, running: RunningTrial) -> None:
        self._running, self._study = running, running.study
        self.named = named_cells(self._study.probes)
        self._first = self.named[0]

    def first_cells(self) -> None:
        """What the objectives need, the cell that decides first."""
        self._measure(self._first, decides=True)
        goal = self._study.goal
        if "throughput" in goal.objectives:
            alike = [
                c
                for c in all_cells(self._study.probes)
                if (c.workload, c.depth) == (self._first.workload, self._first.depth)
            ]
            self.cells([max(alike, key=lambda cell: cell.concurrency)])
        is_search = self._running.trial.purpose == "search"
        if goal.targets and self._running.trial.speed and (lead_of(goal) == "capacity" or not is_search):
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
            if self._running.left_s > self._running.budget.checks_s + policy.SHORTEST_BATCH_S:
                self._running.progress(done, len(waiting))
                self._measure(cell, decides=False)

    def _climb(self, *, exactly: bool) -> None:
        """More and more streams, until a target is missed. Unless the user named them, the gap is then halved."""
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

    def _measure(self, cell: Cell, *, decides: bool) -> None:
        running = self._running
        plan = conversations.for_trial(self._study, running.trial, cell, decides=decides, gain=self._expected_gain())
        cap_s = cell.workload.time_cap_s or math.inf
        batches: list[Speed] = []
        started, longest_s = running.now(), 0.0
        for numbers in plan.numbers:
            began = running.now()
            aim_s = min(plan.aim_s if len(batches) >= plan.least else math.inf, cap_s)
            free_s = running.left_s - running.budget.checks_s
            if batches and (
                began - started + longest_s > aim_s or 2 * longest_s > free_s or _is_futile(cell, batches[-1])
            ):
                break
            most_s = policy.LONGEST_OWN_BATCH_S if cell.workload.prompts else running.budget.batch_s
            within_s = max(policy.SHORTEST_BATCH_S, min(most_s, free_s))
            batches.append(running.probes.converse(cell, numbers, within_s=within_s))
            longest_s = max(longest_s, running.now() - began)
        speed = joined(batches)
        # A depth that nobody asked for is passed over in silence where it does not fit.
        if speed.samples or speed.replies or not cell.depth or cell.workload.depth:
            running.note(speeds=(*running.trial.speeds, replace(speed, reply_lengths=self._reply_lengths(speed))))

    def _expected_gain(self) -> float:
        trial = self._running.trial
        if trial.purpose != "confirmation" or self._running.is_baseline:
            return 0.0
        assessment = assess(self._study)
        candidate = assessment.evidence.candidates.get(settings_key(trial))
        return assessment.gain(candidate) if candidate and candidate.outcome == "measured" else 0.0

    def _reply_lengths(self, speed: Speed) -> dict[str, float]:
        """By part, the mean reply of the first trial to measure this workload, which is the baseline."""
        earlier = (s for trial in (*self._study.trials, self._running.trial) for s in trial.speeds if s.samples)
        first = next((other for other in earlier if other.workload == speed.workload), speed)
        parts = grouped((sample for sample in first.samples if sample.decode_tps), lambda sample: sample.part)
        return {part: statistics.fmean(s.completion_tokens or 1 for s in samples) for part, samples in parts.items()}

    def load(self, replies: int, aim_s: float) -> None:
        """Long, overlapping requests that share prefixes, until so many more replies have been judged."""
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
    """Whether more batches would fare no better. One of the owner's conversations may be refused, and not the next."""
    return not batch.samples and (not cell.workload.prompts or batch.cut)
