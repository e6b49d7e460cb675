"""Chooses the settings to use in each cell."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.findings import Candidate, CellChoice, Verdict, WorkloadWinner
from autotune.cells import CellKey, named_cells, speed_in
from autotune.models.interval import Interval
from autotune.space import key_of


def speedup_in(assessment: Assessment, cell: CellKey, candidate: Candidate, other: Candidate) -> Interval | None:
    """Estimate the gain over `other` in one cell. Returns None unless both were timed there."""
    if not assessment.timing.factors(cell).trials:
        return None
    return assessment.speedup(candidate, other, assessment.timing.cell_lead, cell)


def unscored_leaders(assessment: Assessment) -> Iterator[tuple[CellKey, Candidate]]:
    """Yield each further named cell whose clearly fastest settings have yet to run the suite, with those settings."""
    baseline, eligible = assessment.evidence.baseline, list(filter(assessment.is_eligible, assessment.evidence.sound))
    for cell in named_cells(assessment.study.probes)[1:]:
        gains = [(found.estimate, c) for c in eligible if (found := speedup_in(assessment, cell.key, c, baseline))]
        usable = max((gain for gain, c in gains if c is baseline or assessment.is_acceptable(c)), default=1.0)
        gain, leader = max(gains, key=lambda pair: pair[0], default=(1.0, baseline))
        if gain > criteria.CLEAR_LEAD * usable and not assessment.scoring.has_passed(leader):
            yield cell.key, leader


class CellChoices:
    """The verdict's settings serve in every cell in which no sound rival is clearly better."""

    def __init__(self, assessment: Assessment, verdict: Verdict) -> None:
        self._assessment, self._baseline = assessment, assessment.evidence.baseline
        self._chosen = assessment.evidence.candidates[key_of(verdict.settings)]
        eligible = filter(assessment.is_eligible, assessment.evidence.sound)
        self._rivals = [rival for rival in eligible if rival is self._baseline or assessment.is_acceptable(rival)]
        self._named = [assessment.timing.cell, *(cell.key for cell in named_cells(assessment.study.probes)[1:])]
        speeds = [speed for trial in self._chosen.measured for speed in trial.speeds]
        self._measured = list(dict.fromkeys(speed.cell for speed in speeds))
        self._best = {cell: self._best_in(cell) for cell in (*self._named, *self._measured)}

    def _best_in(self, cell: CellKey) -> Candidate:
        assessment = self._assessment
        if cell == assessment.timing.cell:
            return self._chosen
        leads = [(rival, speedup_in(assessment, cell, rival, self._chosen)) for rival in self._rivals]
        clear = [(rival, lead.estimate) for rival, lead in leads if lead and self._is_clear(cell, rival, lead)]
        # Among those that cannot be told from the best, the recipe itself comes first, and then the fewest changes.
        top = max((lead for _, lead in clear), default=1.0)
        near = [rival for rival, lead in clear if lead * criteria.CLEAR_LEAD >= top]
        return near[int(assessment.price(assessment.evidence.rows(near)).argmin())] if near else self._chosen

    def _is_clear(self, cell: CellKey, rival: Candidate, lead: Interval) -> bool:
        """Tell whether a lead is clear. A wrong choice between near equals costs little, so half a margin will do."""
        if lead.estimate <= criteria.CLEAR_LEAD or math.sqrt(lead.estimate * (lead.low or 0.0)) <= 1:
            return False
        # One stalled batch can sway a mean, so the median turn must agree.
        ours, theirs = (self._median_turn_ms(cell, candidate) for candidate in (rival, self._chosen))
        return self._assessment.timing.cell_lead != "latency" or ours < theirs

    def _median_turn_ms(self, cell: CellKey, candidate: Candidate) -> float:
        speeds = filter(None, (speed_in(trial, cell) for trial in self._assessment.boots(candidate)))
        times = sorted(ms for speed in speeds for ms in speed.turns_ms)
        return times[(len(times) - 1) // 2] if times else math.inf

    def _speedup(self, cell: CellKey, candidate: Candidate) -> Interval | None:
        return speedup_in(self._assessment, cell, candidate, self._baseline)

    def choices(self) -> tuple[CellChoice, ...]:
        """Return the named cells, the deciding one first, and then the others if some cell has another winner."""
        unscored = {cell: leader.trial for cell, leader in unscored_leaders(self._assessment)}
        cells = dict.fromkeys((*self._named, *(self._measured if self.winners() else ())))
        return tuple(
            CellChoice(
                workload=cell[0],
                concurrency=cell[1],
                depth=cell[2],
                trial=self._best[cell].trial,
                speedup=self._speedup(cell, self._best[cell]),
                verdict_speedup=self._speedup(cell, self._chosen),
                unscored=unscored.get(cell),
            )
            for cell in cells
        )

    def winners(self) -> tuple[WorkloadWinner, ...]:
        """Return the winner of every cell that was measured, or none if the verdict's settings win everywhere."""
        found = []
        for cell in self._measured:
            best = self._best[cell]
            lead = None if best is self._chosen else speedup_in(self._assessment, cell, best, self._chosen)
            if speedup := self._speedup(cell, best):
                found.append(WorkloadWinner(*cell, best.trial, speedup, lead))
        return tuple(found) if any(winner.lead for winner in found) else ()
