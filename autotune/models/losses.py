"""What is believed of any settings' loss of quality, from the few that ran the suite.

Most values cost nothing and a few cost a lot, so the loss is a sum of a few causes of unknown size. Teacher-forced
divergence adds to it in proportion, at a rate that the suite corrects. Short Gibbs chains give the draws.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autotune.models import priors
from autotune.models.causes import Causes
from autotune.models.divergences import Divergences
from autotune.models.memo import Floats, Ints

DRAWS = 128
_SLOTS = 3  # causes at once
_TEMPERING = (0.15, 0.5, 1.0, 1.0)  # the weight of the evidence in each sweep, so that the chains start wide
_SIZES, _SIZE_SHARES = np.array(priors.HARM_SIZES), np.array(priors.HARM_SHARES)
_DEVIATIONS = np.linspace(-2.5, 3.5, 13)  # of the harmful divergence; further up, where a suite can show it idle
_MOST_EXPECTED = 30  # values' worth of prior weight, so that a large space is not believed to be all harmful


@dataclass(frozen=True)
class Scored:
    """Settings that ran the suite. The first is the one that the others are paired with."""

    codes: Ints
    losses: Floats
    variances: Floats  # each one's own; the first's is the error that all the others share


class Losses:
    """Draws of every settings' loss against plain settings. `unit` is the loss that the suite tolerates by default."""

    def __init__(self, causes: Causes, scored: Scored, divergences: Divergences | None, unit: float) -> None:
        self._causes, self._scored, self._divergences, self._unit = causes, scored, divergences, unit
        unseen = dict.fromkeys(priors.HIDDEN_FROM_DIVERGENCE, 1.0)
        self._weights = causes.weights * causes.scaled(unseen, priors.SEEN_BY_DIVERGENCE if divergences else 1.0)
        self._rng = np.random.default_rng(0)
        # What the sum of causes may miss of one settings' loss.
        self._misfit = (priors.LOSS_MISFIT * unit) ** 2 + (priors.LOSS_MISFIT_SHARE * scored.losses) ** 2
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
        loss = np.outer(self._rates, self._nats(codes))
        if len(self._causes.weights):
            blamed, places = np.unique(self._blamed, return_inverse=True)
            sizes = np.zeros((DRAWS, len(blamed)))
            np.add.at(sizes, (np.arange(DRAWS), places.reshape(self._blamed.shape)), self._sizes)
            loss += sizes @ self._causes.held(codes, blamed).T
        return loss

    def _nats(self, codes: Ints) -> Floats:
        return self._divergences.expected(codes) if self._divergences else np.zeros(len(codes))

    def _rate_term(self) -> _Term:
        harmful = priors.HARMFUL_DIVERGENCE.median * np.exp(priors.HARMFUL_DIVERGENCE.spread * _DEVIATIONS)
        shares = np.exp(-(_DEVIATIONS**2) / 2)
        odds = shares / shares.sum() * (1 / priors.MEANINGLESS_DIVERGENCE - 1)
        return _Term(self._nats(self._scored.codes)[:, None], self._unit / harmful, odds[None], self._precisions)

    def _sample(self) -> None:
        codes, weights = self._scored.codes, self._weights
        # Causes that the scored settings cannot tell apart are sampled as one kind, then drawn from within it.
        held = self._causes.held(codes)
        _, firsts, kinds = np.unique(np.packbits(held, axis=0).T.copy().view(f"V{(len(codes) + 7) // 8}"), True, True)
        kinds = kinds.ravel()
        kind_weights = np.bincount(kinds, weights).astype(float)
        odds = priors.HARM_ODDS / _SLOTS * min(1.0, _MOST_EXPECTED / max(weights.sum(), 1e-9))
        cause = _Term(
            held[:, firsts], self._unit * _SIZES, odds * np.outer(kind_weights, _SIZE_SHARES), self._precisions
        )
        terms = [self._rate_term()] + [cause] * _SLOTS
        which, sizes = np.zeros((len(terms), DRAWS), dtype=np.intp), np.zeros((len(terms), DRAWS))
        left = np.tile(self._scored.losses, (DRAWS, 1))
        for heat in _TEMPERING:
            for slot, term in enumerate(terms):
                left += term.effect(which[slot], sizes[slot])
                which[slot], sizes[slot] = term.draw(left, heat, self._rng)
                left -= term.effect(which[slot], sizes[slot])
        self._rates, self._sizes = sizes[0], sizes[1:]
        self._blamed = self._members(kinds, kind_weights, which[1:])
        left -= (left @ self._precisions / self._precisions.sum())[:, None]
        share = self._misfit * self._precisions
        self._remainders = share * left + np.sqrt(self._misfit * (1 - share)) * self._rng.standard_normal(left.shape)

    def _members(self, kinds: Ints, kind_weights: Floats, which: Ints) -> Ints:
        if not len(kinds):
            return which
        which = which.clip(max=len(kind_weights) - 1)  # a draw of nothing has size 0, whatever it blames
        order = np.argsort(kinds, kind="stable")
        places = kind_weights.cumsum()[which] - kind_weights[which] * self._rng.random(which.shape)
        members: Ints = order[np.searchsorted(self._weights[order].cumsum(), places).clip(max=len(order) - 1)]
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
