"""The chance that any settings lose more quality than the limit, from the few that ran the suite.

Settings are harmful if they have a harmful cause (a value, or a pair of values), or if their teacher-forced divergence
is above an unknown threshold. That is a noisy-OR model, and its posterior is computed exactly, by inclusion and
exclusion over the scored settings (Heckerman's Quickscore). Nothing is drawn at random.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr

from autotune.models import priors
from autotune.models.causes import Causes
from autotune.models.divergences import Divergences
from autotune.models.memo import Floats, Ints

_SIZES, _SHARES = np.array(priors.HARM_SIZES), np.array(priors.HARM_SHARES)
_MOST_EXACT = 7  # scored settings in the exact sum, whose cost doubles with each
_LEAST_LIKELIHOOD = 1e-4  # of one explanation of a score beside the other, which keeps the alternating sum accurate
_SHARED_ERRORS = np.linspace(-3, 3, 9)  # in standard errors
_RESOLUTION = 0.05  # of the limit: no score is taken to be more exact
_MOST_EXPECTED = 30  # values' worth of prior weight, so that a large space is not believed to be all harmful


def likelihoods(losses: Floats, errors: Floats, limit: float) -> Floats:
    """Return the likelihood of each measured loss if its settings are harmless, and if they are harmful.

    All losses are measured against the same runs of the standard, whose error they share. So the result has a row for
    each value of that error on a grid, and the first column of each side carries that value's prior weight.
    """
    shared = float(errors.min()) / math.sqrt(2) if len(errors) else 0.0
    own_losses, own_variances = losses - shared * _SHARED_ERRORS[:, None], errors**2 - shared**2
    is_beyond = _SIZES > 1
    harmless = np.append(0.0, _SIZES[~is_beyond]), np.append(1.0, _SHARES[~is_beyond] * priors.SMALL_LOSS_ODDS)
    harmful = np.append(_SIZES[is_beyond], 100 / limit), np.append(_SHARES[is_beyond], _SHARES[-1])
    sides = []
    for sizes, shares in (harmless, harmful):
        # A size stands for the losses around it.
        spreads = np.sqrt(own_variances[:, None] + limit**2 * ((priors.SIZE_SPREAD * sizes) ** 2 + _RESOLUTION**2))
        densities = np.exp(-(((own_losses[..., None] - limit * sizes) / spreads) ** 2) / 2) / spreads
        sides.append(densities @ shares / shares.sum() + 1e-300)
    scaled = np.array(sides) / np.max(sides, axis=(0, 1), initial=1e-300)
    both: Floats = np.maximum(scaled, _LEAST_LIKELIHOOD * scaled.max(axis=0))
    both[:, :, :1] *= np.exp(-(_SHARED_ERRORS**2) / 2)[:, None]
    return both


class Losses:
    """The posterior over harmful causes. `evidence` is what `likelihoods` gives for the scored rows `codes`."""

    def __init__(self, causes: Causes, codes: Ints, evidence: Floats, divergences: Divergences | None) -> None:
        self._causes, self._divergences = causes, divergences
        hidden = dict.fromkeys(priors.HIDDEN_FROM_DIVERGENCE, 1.0)
        weights = causes.weights * causes.scaled(hidden, priors.SEEN_BY_DIVERGENCE if divergences else 1.0)
        odds = priors.HARM_ODDS * weights * min(1.0, _MOST_EXPECTED / max(weights.sum(), 1e-9))

        # The most suspect settings go into the exact sum. Each of the others only lowers the odds of its own causes.
        harmless, harmful = evidence
        ratios = harmful.sum(axis=0) / harmless.sum(axis=0)
        exact, others = np.split(np.argsort(-ratios, kind="stable"), [_MOST_EXACT])
        cleared = np.log(np.minimum(ratios[others], 1.0)) @ causes.held(codes[others])
        self._log_harmless, self._codes = -np.log1p(odds * np.exp(cleared)), codes[exact]
        of_others = np.log(harmless + priors.HARM_ODDS * harmful)[:, others].sum(axis=1)

        # A likelihood is harmful + (harmless - harmful) x [is harmless]. Their product has a term for each subset.
        self._subsets = (np.arange(2 ** len(exact))[:, None] >> np.arange(len(exact))) & 1
        factors = np.where(self._subsets[:, None], (harmless - harmful)[:, exact], harmful[:, exact])
        coefficients = factors.prod(axis=2) @ np.exp(of_others - of_others.max())
        self._untouched = (self._subsets @ causes.held(self._codes) == 0).astype(float)
        self._highest_nats = (self._subsets * self._nats(self._codes)).max(axis=1, initial=0.0)
        log_all_harmless = (1 - self._untouched) @ self._log_harmless
        log_all_harmless += self._subsets.sum(axis=1) * np.log1p(-priors.UNEXPLAINED_HARM)
        self._terms = coefficients * np.exp(log_all_harmless)

    def _nats(self, codes: Ints) -> Floats:
        return self._divergences.expected(codes) if self._divergences else np.zeros(len(codes))

    def risks(self, codes: Ints) -> Floats:
        """Return the chance that each row is harmful."""
        further_causes = self._untouched @ (self._causes.held(codes) * self._log_harmless).T
        is_counted = self._subsets @ (self._codes[:, None] == codes).all(axis=-1)
        harmless = np.exp(further_causes) * np.where(is_counted, 1.0, 1 - priors.UNEXPLAINED_HARM)
        harmless *= _is_under_threshold(np.maximum(self._highest_nats[:, None], self._nats(codes)))
        total = self._terms @ _is_under_threshold(self._highest_nats)
        risks: Floats = 1 - self._terms @ harmless / total
        return risks.clip(0.0, 1.0)


def _is_under_threshold(nats: Floats) -> Floats:
    """Return the chance that a divergence of `nats` does no harm."""
    threshold = priors.HARMFUL_DIVERGENCE
    below = ndtr(-np.log(np.maximum(nats, 1e-9) / threshold.median) / threshold.spread)
    chances: Floats = priors.MEANINGLESS_DIVERGENCE + (1 - priors.MEANINGLESS_DIVERGENCE) * below
    return chances
