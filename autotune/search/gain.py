"""Expected improvement: the boot that is expected to better the best usable settings most.

An improvement counts only in those draws of the beliefs about failures and quality in which the settings are usable.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from autotune.analysis.assessment import Assessment
from autotune.analysis.timing import Beliefs
from autotune.cells import named_cells
from autotune.models.figures import CellKey
from autotune.models.memo import Floats, Ints
from autotune.records import Objective
from autotune.search import policy
from autotune.search.earlier import Earlier
from autotune.search.pool import Pool, distinct
from autotune.search.reach import searched_space
from autotune.space import Settings

_CLIMBERS = 3  # of the best rows so far, whose neighbours are weighed next


@dataclass(frozen=True)
class Choice:
    """Settings to boot, and their expected improvement as a log."""

    settings: Settings
    gain: float


def best_choice(assessment: Assessment, rng: np.random.Generator) -> Choice | None:
    """The most gainful untried settings; None if all are tried or ruled out."""
    turn, others = len(assessment.study.trials), _other_aims(assessment)
    if others and turn % policy.TRADE_OFF_TURN == 0:
        beliefs = assessment.timing.beliefs_about(*others[turn // policy.TRADE_OFF_TURN % len(others)])
        choice = _Outlook(assessment, beliefs, rng).choose() if beliefs else None
        if choice and choice.gain > assessment.change_price:
            return choice
    return _Outlook(assessment, assessment.timing.beliefs, rng, Earlier.of(assessment)).choose()


def _other_aims(assessment: Assessment) -> list[tuple[Objective, CellKey | None]]:
    """The other objectives, and each workload at its last named concurrency."""
    timing = assessment.timing
    lasts = {cell.workload.name: cell.key for cell in named_cells(assessment.study.probes)}.values()
    cells = [(timing.cell_lead, cell) for cell in lasts if cell != timing.cell and timing.lead == timing.cell_lead]
    return [
        *((name, None) for name in assessment.study.goal.objectives if name not in ("quality", timing.lead)),
        *cells,
    ]


def survival(assessment: Assessment, rows: Ints) -> Floats:
    """The chance that each row would be measured and could be scored."""
    return assessment.evidence.survival(rows) * (1 - assessment.scoring.unscorable.chance(rows))


class _Outlook:
    """Weighs untried settings against the best that has been booted, which differs between the draws."""

    def __init__(
        self, assessment: Assessment, beliefs: Beliefs, rng: np.random.Generator, earlier: Earlier | None = None
    ) -> None:
        self._assessment, self._beliefs, self._earlier = assessment, beliefs, earlier
        evidence, trials = assessment.evidence, assessment.study.trials
        self._pool = Pool(searched_space(assessment), evidence.encoding, rng)
        self._known = evidence.encoding.encode(trial.settings for trial in trials if trial.outcome != "interrupted")
        self._flying = evidence.encoding.encode(trial.settings for trial in trials if trial.outcome is None)
        running = [c for c in evidence.sound if assessment.is_running(c) or c is evidence.reference]
        tried = evidence.rows(running)
        values = beliefs.against(tried, evidence.baseline_row)[0] - assessment.price(tried)
        frail = np.array([assessment.frailty(candidate) for candidate in running])
        harms = assessment.scoring.harms(tried)
        usable = ~harms & (frail < (np.arange(len(harms))[:, None] + 0.5) / len(harms))
        usable[:, [candidate is evidence.reference for candidate in running]] = True
        holders = np.where(usable, values, -np.inf).argmax(axis=1)
        anchor = int(np.bincount(holders).argmax())
        self._anchor, self._best = tried[anchor], tried[np.argsort(-values)[: 2 * _CLIMBERS]]
        # What each draw's best is worth, on the scale on which the anchor gains nothing.
        self._bars, self._draws = np.unique(values[holders] - values[anchor], return_inverse=True)
        self._bars -= assessment.price(self._anchor[None])

    def choose(self) -> Choice | None:
        """Climb from the best settings so far, and from random ones."""
        pool = self._pool
        rows, gains = self._known[:0], np.zeros(0)
        starts = [pool.neighbours(self._anchor[None]), pool.mutants(self._best, policy.MUTANTS)]
        fresh = np.concatenate([*starts, pool.random(policy.STRANGERS)])
        for _ in range(policy.SHORTLIST_CLIMBS + 1):
            fresh = distinct(fresh, np.concatenate([self._known, rows]))
            if not len(fresh):
                break
            rows, gains = np.concatenate([rows, fresh]), np.append(gains, self._weigh(fresh))
            fresh = pool.neighbours(rows[np.argsort(-gains)[:_CLIMBERS]])
        if gains.max(initial=-1.0) < 0:
            return None
        best = int(gains.argmax())
        return Choice(self._assessment.evidence.encoding.decode(rows[best]), float(gains[best]))

    def _weigh(self, rows: Ints) -> Floats:
        """Each row's expected improvement; negative if it is ruled out."""
        assessment = self._assessment
        leads, doubts = self._beliefs.against(rows, self._anchor)
        survives = survival(assessment, rows)
        ruled_out = survives < policy.RULED_OUT
        if self._earlier:
            leads, doubts = self._earlier.blend(rows, self._anchor, leads, doubts)
            survives = survives * self._earlier.survival(rows)
        excess = doubts * _expected_excess((leads - assessment.price(rows) - self._bars[:, None]) / doubts)
        usable = ~assessment.scoring.harms(rows)
        gains = survives * (excess[self._draws] * (usable + 1e-4)).mean(axis=0)
        gains *= np.prod(1 - policy.NEAR_COPY ** (rows[:, None] != self._flying).sum(axis=-1), axis=1)
        return np.where(ruled_out, -1.0, gains)


def _expected_excess(leads: Floats) -> Floats:
    """E max(0, lead + Z) for a standard normal Z."""
    excess: Floats = leads * ndtr(leads) + np.exp(-(leads**2) / 2) / math.sqrt(math.tau)
    return np.maximum(excess, 0.0)
