"""What is believed of any settings' loss of quality, from the few that ran the suite.

Most values cost nothing and a few cost a lot, so the loss is a sum of a few causes of unknown size. A check's reading
may add to it in proportion, at a rate that starts out unknown, zero included. Short Gibbs chains give the draws.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.models.causes import Causes
from autotune.models.memo import Floats, Ints
from autotune.models.regression import Fit

DRAWS = 128
_SLOTS = 4  # causes at once
_TEMPERING = (0.15, 0.5, 1.0, 1.0)
_ODDS = 0.07  # that one value does harm
# Sizes of harm, in units of the loss that the suite tolerates by default, and how common each is.
_SIZES = np.array([0.3, 0.7, 1.15, 1.6, 2.2, 3.2, 6.0, 12.0, 25.0])
_SIZE_SHARES = np.array([0.17, 0.12, 0.13, 0.17, 0.17, 0.10, 0.06, 0.04, 0.04])
# The rise of a reading, in multiples of the reference's reading, that goes with one unit of harm.
_RISES = np.geomspace(3.0, 60.0, len(_SIZES))
_MEANINGLESS_READING = 0.15


@dataclass(frozen=True)
class Scored:
    """Settings that ran the suite. The first is the reference."""

    codes: Ints
    losses: Floats
    variances: Floats  # each one's own; the reference's is the error that all the others share


class Losses:
    def __init__(self, causes: Causes, scored: Scored, readings: Sequence[Fit], unit: float) -> None:
        self._causes, self._scored, self._readings, self._unit = causes, scored, readings, unit
        self._rng = np.random.default_rng(0)
        # What the sum of causes may miss of one settings' loss.
        self._misfit = (0.12 * unit) ** 2 + (0.2 * scored.losses) ** 2
        self._misfit[0] = 0.0
        self._precisions = 1 / (scored.variances + self._misfit + (0.01 * unit) ** 2)
        self._sample()

    def draws(self, codes: Ints) -> Floats:
        """Points lost, with a row for each draw and a column for each settings."""
        loss = self._explained(codes)
        rows, columns = np.nonzero((self._scored.codes[:, None] == codes).all(axis=-1))
        loss[:, columns] += self._remainders[:, rows]
        return loss

    def _explained(self, codes: Ints) -> Floats:
        loss = self._rates.T @ self._rises(codes).T
        if len(self._causes.weights):
            blamed, places = np.unique(self._blamed, return_inverse=True)
            sizes = np.zeros((DRAWS, len(blamed)))
            np.add.at(sizes, (np.arange(DRAWS), places.reshape(self._blamed.shape)), self._sizes)
            loss += sizes @ self._causes.held(codes, blamed).T
        return loss

    def _rises(self, codes: Ints) -> Floats:
        rises = np.zeros((len(codes), len(self._readings)))
        for column, fit in enumerate(self._readings):
            logs = fit.mean(np.concatenate([self._scored.codes[:1], codes]))
            rises[:, column] = np.expm1((logs[1:] - logs[0]).clip(0, 12))
        return rises

    def _sample(self) -> None:
        codes, weights = self._scored.codes, self._causes.weights
        # Causes that the scored settings cannot tell apart are sampled as one kind, then drawn from within it.
        held = self._causes.held(codes)
        _, firsts, kinds = np.unique(np.packbits(held, axis=0).T.copy().view(f"V{(len(codes) + 7) // 8}"), True, True)
        kinds = kinds.ravel()
        kind_weights = np.bincount(kinds, weights).astype(float)
        odds = _ODDS / _SLOTS * min(1.0, 30 / max(weights.sum(), 1e-9))
        cause = _Term(
            held[:, firsts], self._unit * _SIZES, odds * np.outer(kind_weights, _SIZE_SHARES), self._precisions
        )
        meaningful = np.full((1, len(_RISES)), (1 / _MEANINGLESS_READING - 1) / len(_RISES))
        meaningful /= max(1, len(self._readings)) ** 2
        rates = [
            _Term(rise[:, None], self._unit / _RISES, meaningful, self._precisions) for rise in self._rises(codes).T
        ]
        terms = rates + [cause] * _SLOTS
        which, sizes = np.zeros((len(terms), DRAWS), dtype=np.intp), np.zeros((len(terms), DRAWS))
        left = np.tile(self._scored.losses, (DRAWS, 1))
        for heat in _TEMPERING:
            for slot, term in enumerate(terms):
                left += term.effect(which[slot], sizes[slot])
                which[slot], sizes[slot] = term.draw(left, heat, self._rng)
                left -= term.effect(which[slot], sizes[slot])
        self._rates, self._sizes = sizes[: len(rates)], sizes[len(rates) :]
        self._blamed = self._members(kinds, kind_weights, which[len(rates) :])
        left -= (left @ self._precisions / self._precisions.sum())[:, None]
        share = self._misfit * self._precisions
        self._remainders = share * left + np.sqrt(self._misfit * (1 - share)) * self._rng.standard_normal(left.shape)

    def _members(self, kinds: Ints, kind_weights: Floats, which: Ints) -> Ints:
        if not len(kinds):
            return which
        which = which.clip(max=len(kind_weights) - 1)  # a draw of nothing has size 0, whatever it blames
        order = np.argsort(kinds, kind="stable")
        places = kind_weights.cumsum()[which] - kind_weights[which] * self._rng.random(which.shape)
        members: Ints = order[np.searchsorted(self._causes.weights[order].cumsum(), places).clip(max=len(order) - 1)]
        return members


class _Term:
    """Nothing, or one of `columns` times one of `sizes`, at prior `odds` against nothing."""

    def __init__(self, columns: np.ndarray, sizes: Floats, odds: Floats, precisions: Floats) -> None:
        self._columns = np.hstack([columns, np.zeros((len(columns), 1))])
        # Centring takes out the level that all losses share through the reference's own error.
        centred = self._columns - precisions @ self._columns / precisions.sum()
        weighted = centred * precisions[:, None]
        self._which = np.append(np.repeat(np.arange(len(odds)), len(sizes)), len(odds))
        self._sizes = np.append(np.tile(sizes, len(odds)), 0.0)
        self._log_odds = np.append(np.log(odds).ravel(), 0.0)
        self._pulls = (weighted[:, self._which] * self._sizes).astype(np.float32)
        self._cost = (centred * weighted).sum(axis=0)[self._which] * self._sizes**2 / 2

    def effect(self, which: Ints, sizes: Floats) -> Floats:
        effect: Floats = self._columns.T[which] * sizes[:, None]
        return effect

    def draw(self, unexplained: Floats, heat: float, rng: np.random.Generator) -> tuple[Ints, Floats]:
        fit = (heat * unexplained).astype(np.float32) @ self._pulls
        fit += (self._log_odds - heat * self._cost).astype(np.float32)
        fit -= fit.max(axis=1, keepdims=True)
        ladder = np.exp(np.maximum(fit, -40, out=fit), out=fit).cumsum(axis=1)
        picked = (ladder < rng.random((len(fit), 1), dtype=np.float32) * ladder[:, -1:]).argmin(axis=1)
        return self._which[picked], self._sizes[picked]
