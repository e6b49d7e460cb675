"""Which settings to use in each cell."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.findings import Candidate, CellChoice, Verdict, WorkloadWinner
from autotune.analysis.pairs import Comparison, matched
from autotune.cells import named_cells
from autotune.models.figures import CellKey
from autotune.models.interval import Interval
from autotune.space import key_of

_SAME = Interval(1.0)


def speedup_in(assessment: Assessment, cell: CellKey, candidate: Candidate, other: Candidate) -> Interval | None:
    """Over `other`, on the conversations that both had in that cell."""
    if candidate is other:
        return _SAME
    return _compared(assessment, cell, candidate, other).speedup(
        assessment.timing.cell_lead, assessment.timing.pair_noise
    )


def _compared(assessment: Assessment, cell: CellKey, candidate: Candidate, other: Candidate) -> Comparison:
    timed = assessment.timing.timed
    return Comparison.of(matched(timed(candidate.measured), timed(other.measured), cell), cell)


def unscored_leaders(assessment: Assessment) -> Iterator[tuple[CellKey, Candidate]]:
    """Each further named cell whose clearly fastest settings cannot be recommended until they have run the suite."""
    baseline, running = assessment.evidence.baseline, list(filter(assessment.is_running, assessment.evidence.sound))
    for cell in named_cells(assessment.study.probes)[1:]:
        gains = [(found.estimate, c) for c in running if (found := speedup_in(assessment, cell.key, c, baseline))]
        usable = max((gain for gain, c in gains if c is baseline or assessment.is_acceptable(c)), default=1.0)
        gain, leader = max(gains, key=lambda pair: pair[0], default=(1.0, baseline))
        if gain > criteria.CLEAR_LEAD * usable and not assessment.scoring.has_passed(leader):
            yield cell.key, leader


class CellChoices:
    """The verdict's settings serve in every cell in which no sound rival is clearly better."""

    def __init__(self, assessment: Assessment, verdict: Verdict) -> None:
        self._assessment, self._verdict = assessment, verdict
        self._chosen = assessment.evidence.candidates[key_of(verdict.settings)]
        self._rivals = [c for c in assessment.evidence.sound if assessment.is_running(c) and self._is_usable(c)]
        self._best: dict[CellKey, tuple[Candidate, Interval | None]] = {assessment.timing.cell: (self._chosen, None)}

    def _is_usable(self, candidate: Candidate) -> bool:
        return candidate is self._assessment.evidence.baseline or self._assessment.is_acceptable(candidate)

    def _best_in(self, cell: CellKey) -> tuple[Candidate, Interval | None]:
        """With its lead over the verdict's settings, if it is another."""
        if cell not in self._best:
            leads = [(rival, speedup_in(self._assessment, cell, rival, self._chosen)) for rival in self._rivals]
            clear = [(rival, lead) for rival, lead in leads if lead and self._is_clear(cell, rival, lead)]
            # Among those that cannot be told from the best, the recipe itself comes first, and then fewest changes.
            top = max((lead.estimate for _, lead in clear), default=1.0)
            near = [(rival, lead) for rival, lead in clear if lead.estimate * criteria.CLEAR_LEAD >= top]
            prices = self._assessment.price(self._assessment.evidence.rows([rival for rival, _ in near]))
            self._best[cell] = near[int(prices.argmin())] if near else (self._chosen, None)
        return self._best[cell]

    def _is_clear(self, cell: CellKey, rival: Candidate, lead: Interval) -> bool:
        """A wrong choice between near equals costs little, so half the interval's margin is enough."""
        if lead.estimate <= criteria.CLEAR_LEAD or math.sqrt(lead.estimate * (lead.low or 0.0)) <= 1:
            return False
        # One stalled batch can sway a mean, so most conversations must agree.
        gains = _compared(self._assessment, cell, rival, self._chosen).gains(self._assessment.timing.cell_lead)
        return statistics.median_low(gains) > 0

    def _speedup(self, cell: CellKey, candidate: Candidate) -> Interval | None:
        timing = self._assessment.timing
        if cell == timing.cell and timing.lead == timing.cell_lead and self._verdict.speedup:
            return self._verdict.speedup
        return speedup_in(self._assessment, cell, candidate, self._assessment.evidence.baseline)

    def named(self) -> tuple[CellChoice, ...]:
        cells = [self._assessment.timing.cell, *(cell.key for cell in named_cells(self._assessment.study.probes)[1:])]
        best = [self._best_in(cell)[0] for cell in cells]
        return tuple(
            CellChoice(*cell, choice.trial, self._speedup(cell, choice), self._speedup(cell, self._chosen))
            for cell, choice in zip(cells, best, strict=True)
        )

    def winners(self) -> tuple[WorkloadWinner, ...]:
        """For every cell that was measured, named or not; none if the verdict's settings win everywhere."""
        speeds = [speed for trial in self._chosen.measured for speed in trial.speeds]
        found = []
        for cell in dict.fromkeys((speed.workload, speed.concurrency, speed.depth) for speed in speeds):
            best, lead = self._best_in(cell)
            if speedup := self._speedup(cell, best):
                found.append(WorkloadWinner(*cell, best.trial, speedup, lead))
        return tuple(found) if any(winner.trial != self._verdict.trial for winner in found) else ()
