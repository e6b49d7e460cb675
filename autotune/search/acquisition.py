"""The acquisition function: the untried settings with the highest expected improvement for each second of a trial."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.costs import Costs
from autotune.analysis.timing import Predictor
from autotune.cells import CellKey, named_cells
from autotune.models.memo import Floats, Ints
from autotune.models.prediction import Prediction
from autotune.records import Objective
from autotune.search import policy
from autotune.search.earlier import Earlier
from autotune.search.pool import Pool, distinct
from autotune.search.reach import searched_space
from autotune.space import Settings

_CLIMBERS = 3  # of the best rows so far, whose neighbours are weighed next
_PRICED = 20  # of the rows with the highest expected improvement, whose cost is weighed too


@dataclass(frozen=True)
class Choice:
    """Settings to boot, and their expected improvement as a log."""

    settings: Settings
    gain: float


def best_choice(assessment: Assessment, rng: np.random.Generator) -> Choice | None:
    """Choose the next settings. Returns None if all are tried or ruled out."""
    turn, others = len(assessment.study.trials), _other_aims(assessment)
    if others and turn % policy.TRADE_OFF_TURN == 0:
        predict = assessment.timing.predictor(*others[turn // policy.TRADE_OFF_TURN % len(others)])
        choice = _Acquisition(assessment, predict, rng).choose() if predict else None
        if choice and choice.gain > criteria.CHANGE_PRICE:
            return choice
    return _Acquisition(assessment, assessment.timing.predict, rng, Earlier.of(assessment)).choose()


def _other_aims(assessment: Assessment) -> list[tuple[Objective, CellKey | None]]:
    """List the other objectives, and each workload at its last named concurrency."""
    timing, objectives = assessment.timing, assessment.study.goal.objectives
    lasts = {cell.workload.name: cell.key for cell in named_cells(assessment.study.probes)}.values()
    cells = [(timing.cell_lead, cell) for cell in lasts if cell != timing.cell and timing.lead == timing.cell_lead]
    return [*((name, None) for name in objectives if name not in ("quality", timing.lead)), *cells]


def survival(assessment: Assessment, rows: Ints) -> Floats:
    """Return the chance that each row would be measured and could be scored."""
    return assessment.evidence.survival(rows) * (1 - assessment.scoring.unscorable.chance(rows))


def _best_rows(assessment: Assessment, predict: Predictor) -> Ints:
    """Return the booted settings that are likely to be harmless, the best first. That one is the incumbent."""
    evidence = assessment.evidence
    rows = evidence.rows([c for c in assessment.contenders if assessment.risk(c) < 1 / 2] or [evidence.reference])
    best: Ints = rows[np.argsort(assessment.price(rows) - predict(rows, evidence.baseline_row).mean)]
    return best


class _Acquisition:
    """Weighs untried settings against the incumbent."""

    def __init__(
        self, assessment: Assessment, predict: Predictor, rng: np.random.Generator, earlier: Earlier | None = None
    ) -> None:
        self._assessment, self._predict, self._earlier = assessment, predict, earlier
        evidence, trials = assessment.evidence, assessment.study.trials
        self._pool = Pool(searched_space(assessment), evidence.encoding, rng)
        self._known = evidence.encoding.encode(trial.settings for trial in trials if trial.outcome != "interrupted")
        self._flying = evidence.encoding.encode(trial.settings for trial in trials if trial.outcome is None)
        self._best = _best_rows(assessment, predict)[: 2 * _CLIMBERS]

    def choose(self) -> Choice | None:
        """Climb from the best settings so far, and from random ones."""
        pool, encoding = self._pool, self._assessment.evidence.encoding
        rows, gains = self._known[:0], np.zeros(0)
        starts = [pool.neighbours(self._best[:1]), pool.mutants(self._best, policy.MUTANTS)]
        fresh = np.concatenate([*starts, pool.random(policy.RANDOM_STARTS)])
        for _ in range(policy.SHORTLIST_CLIMBS + 1):
            fresh = distinct(fresh, np.concatenate([self._known, rows]))
            if not len(fresh):
                break
            rows, gains = np.concatenate([rows, fresh]), np.append(gains, self._weigh(fresh))
            fresh = pool.neighbours(rows[np.argsort(-gains)[:_CLIMBERS]])
        shortlist = [at for at in np.argsort(-gains)[:_PRICED] if gains[at] >= 0]
        choices = [Choice(encoding.decode(rows[at]), float(gains[at])) for at in shortlist]
        seconds = Costs(self._assessment.source).trials_s([choice.settings for choice in choices])
        rates = [choice.gain / (cost_s or 1.0) for choice, cost_s in zip(choices, seconds, strict=True)]
        return choices[int(np.argmax(rates))] if choices else None

    def _weigh(self, rows: Ints) -> Floats:
        """Return each row's expected improvement, or -1 if it is ruled out."""
        assessment, incumbent = self._assessment, self._best[0]
        predicted, survives = self._predict(rows, incumbent), survival(assessment, rows)
        is_ruled_out = survives < policy.RULED_OUT
        if self._earlier:
            predicted = Prediction.normal(*self._earlier.blend(rows, incumbent, predicted.mean, predicted.error))
            survives = survives * self._earlier.survival(rows)
        doubt = min(policy.DOUBT * len(self._known), policy.MOST_DOUBT)
        gains = predicted.expected_improvement(assessment.price(rows) - assessment.price(incumbent[None]), doubt)
        gains *= survives * (1 - assessment.scoring.risks(rows))
        gains *= np.prod(1 - policy.NEAR_COPY ** (rows[:, None] != self._flying).sum(axis=-1), axis=1)
        return np.where(is_ruled_out, -1.0, gains)
