"""Choose the boot that is expected to improve the final recommendation most, for each second that it takes.

A boot gains in two ways: its settings may be the best, and what it teaches may show that others are. Both are counted
only in those draws of the beliefs about crashes and quality in which the settings are usable.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.analysis.contest import Contest
from autotune.models.fits import MOST_TRIALS, objective_model
from autotune.models.losses import DRAWS
from autotune.models.memo import Bools, Floats, Ints
from autotune.models.regression import Fit
from autotune.records import Objective
from autotune.search.budget import Budget, spent_on
from autotune.search.pool import Pool, distinct
from autotune.search.retrial import retrial
from autotune.space import Settings

_SHORTLIST = 70
_CLIMBS = 2
_OWN_GAIN_WEIGHT = 0.3
_WORLDS = 32
_SURPRISES = np.array([statistics.NormalDist().inv_cdf(0.5 + (i + 0.5) / _WORLDS / 2) for i in range(_WORLDS)])
_TRADE_OFF_TURN = 3  # every third search trial serves the other objectives, if there are any


@dataclass(frozen=True)
class Choice:
    settings: Settings
    gain: float  # in log speed, or the log of whichever objective had its turn


def best_choice(contest: Contest, rng: np.random.Generator, *, last: bool = False) -> Choice | None:
    """The most gainful untried settings. For the `last` boot of a search only its own gain counts."""
    evidence = contest.evidence
    turn, others = len(evidence.study.trials), _other_objectives(contest)
    if not last and (settings := retrial(evidence)):
        return Choice(settings, math.inf)
    if others and not last and turn % _TRADE_OFF_TURN == 0:
        objective = others[turn // _TRADE_OFF_TURN % len(others)]
        if fit := objective_model(evidence.encoding, evidence.measured, objective, MOST_TRIALS):
            choice = _Outlook(contest, fit, rng).choose(last=False)
            if choice and choice.gain > contest.change_price:
                return choice
    return _Outlook(contest, evidence.speed, rng).choose(last=last)


def _other_objectives(contest: Contest) -> list[Objective]:
    return [o for o in contest.evidence.study.goal.objectives if o not in ("quality", contest.evidence.lead)]


class _Outlook:
    def __init__(self, contest: Contest, fit: Fit, rng: np.random.Generator) -> None:
        self._contest, self._evidence, self._fit, self._rng = contest, contest.evidence, fit, rng
        evidence = contest.evidence
        self._pool = Pool(evidence.study.space, evidence.encoding, rng)
        running = [c for c in contest.contenders.values() if contest.is_running(c)]
        tried = evidence.encoding.encode(contender.standing.settings for contender in running)
        values = self._values(tried)
        usable = evidence.loss_draws(tried) <= contest.tolerance
        usable[:, [c.standing in (evidence.baseline, evidence.reference) for c in running]] = True
        # In each draw, the best that has been booted so far.
        holders = np.where(usable, values, -np.inf).argmax(axis=1)
        self._bars = values[holders]
        self._anchor = tried[np.bincount(holders).argmax()]
        kept = np.union1d(holders[:_WORLDS], np.argsort(-values)[:6])
        self._tried, self._tried_usable = tried[kept], usable[:, kept]
        self._luck = (rng.permutation(DRAWS) + 0.5) / DRAWS

    def choose(self, *, last: bool) -> Choice | None:
        rows, gains = self._shortlist()
        if not len(rows):
            return None
        survival = self._survival(rows)
        if not last:
            gains = _OWN_GAIN_WEIGHT * gains + survival * self._lessons(rows, survival)
        best = int(np.argmax(gains / self._costs(rows, survival)))
        return Choice(self._evidence.encoding.decode(rows[best]), float(gains[best]))

    def _values(self, rows: Ints) -> Floats:
        return self._fit.mean(rows) - self._contest.price(rows)

    def _shortlist(self) -> tuple[Ints, Floats]:
        """Climb from the best settings so far, and from random ones, toward the highest expected improvement."""
        pool, known, flying = self._pool, self._evidence.known_rows, self._evidence.flying_rows
        rows, gains = known[:0], np.zeros(0)
        fresh = np.concatenate([pool.neighbours(self._anchor[None]), pool.mutants(self._tried, 120), pool.random(100)])
        for _ in range(_CLIMBS + 1):
            fresh = distinct(fresh, np.concatenate([known, rows]))
            if not len(fresh):
                break
            # Near-copies of a trial in flight would teach the same thing twice.
            novelty = np.prod(1 - 0.6 ** (fresh[:, None] != flying).sum(axis=-1), axis=1)
            rows, gains = np.concatenate([rows, fresh]), np.append(gains, novelty * self._improvements(fresh))
            fresh = pool.neighbours(rows[np.argsort(-gains)[:3]])
        best = np.argsort(-gains)[:_SHORTLIST]
        return rows[best], gains[best]

    def _survival(self, rows: Ints) -> Floats:
        """Long shots count for less while some value has never been booted."""
        survival = self._evidence.survival(rows)
        return survival * np.minimum(1.0, 2 * survival) if self._has_untried_values else survival

    @cached_property
    def _has_untried_values(self) -> bool:
        """A scale's values are known by their neighbours, so they only need the time that a boot of each would take."""
        evidence, encoding = self._evidence, self._evidence.encoding
        tried = encoding.encode(trial.settings for trial in evidence.finished)
        choices = {column: codes for column, codes in enumerate(self._pool.choices) if not encoding.knobs[column].when}
        if len(tried) <= sum(len(codes) - 1 for codes in choices.values()):
            return True
        return any(
            encoding.ranks[at] is None and np.setdiff1d(codes, tried[:, at]).size for at, codes in choices.items()
        )

    def _usable(self, rows: Ints) -> Bools:
        return self._evidence.loss_draws(rows) <= self._contest.tolerance

    def _improvements(self, rows: Ints) -> Floats:
        leads, doubts = self._fit.against(rows, self._anchor)
        leads += self._fit.mean(self._anchor[None]) - self._contest.price(rows)
        bars, which = np.unique(self._bars, return_inverse=True)
        chances = (which == np.arange(len(bars))[:, None]) @ self._usable(rows).astype(float) / DRAWS
        gains = (chances + 1e-4) * doubts * _expected_excess((leads - bars[:, None]) / doubts)
        improvements: Floats = self._survival(rows) * gains.sum(axis=0)
        return improvements

    def _lessons(self, rows: Ints, survival: Floats) -> Floats:
        """The knowledge gradient: how much the best usable settings is expected to improve by measuring each row."""
        both = np.concatenate([rows, self._tried])
        # A lesson comes only from a boot that survives, which in itself raises its relatives' chances.
        boots = np.sqrt(survival) > self._luck[:, None]
        usable = np.hstack([self._usable(rows) & boots, self._tried_usable])[:_WORLDS]
        values = np.where(usable, self._values(both), -np.inf)
        covariance = self._fit.covariance(both)
        # A new boot is read against the ones so far, so the level that all settings share is taken out.
        level = covariance[len(rows) :].mean(axis=0)
        covariance = covariance - level - level[:, None] + level[len(rows) :].mean()
        shifts = covariance[: len(rows)] / np.sqrt(covariance.diagonal()[: len(rows), None] + self._fit.noise_variance)
        moves = self._rng.permutation(_SURPRISES)[:, None] * shifts[:, None]
        after = ((values + moves).max(axis=-1) + (values - moves).max(axis=-1)) / 2
        lessons: Floats = (after - values.max(axis=-1)).mean(axis=1)
        return lessons

    def _costs(self, rows: Ints, survival: Floats) -> Floats:
        """Relative to a usual trial: a crash ends sooner, and a slow server takes longer to probe."""
        evidence = self._evidence
        if evidence.study.goal.budget_s is None or not (trial_s := Budget(evidence.study).trial_s):
            return np.ones(len(rows))
        crashes = [trial.ended_at - trial.started_at for trial in evidence.finished if trial.outcome == "crashed"]
        checks = min(0.5, spent_on(evidence.baseline.measured[:1], "checks") / trial_s)
        slowness = np.exp(-evidence.speed.against(rows, evidence.baseline_row)[0])
        crash = statistics.fmean([trial_s, *crashes]) / trial_s
        costs: Floats = survival * (1 - checks + checks * slowness) + (1 - survival) * crash
        return costs


def _expected_excess(leads: Floats) -> Floats:
    """E max(0, lead + Z) for a standard normal Z, by a table."""
    excess: Floats = np.exp(np.interp(leads, _LEADS, _LOG_EXCESS)) + np.maximum(leads - _LEADS[-1], 0)
    return excess


_LEADS = np.linspace(-7, 7, 141)
_LOG_EXCESS = np.log([z * math.erfc(-z / 2**0.5) / 2 + math.exp(-z * z / 2) / math.tau**0.5 for z in _LEADS])
