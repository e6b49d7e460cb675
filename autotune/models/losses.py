"""The chance that any settings lose more quality than the limit, from the few that ran the suite.

Settings are harmful if they have a harmful cause (a value, or a pair of values), or if their teacher-forced divergence
is above an unknown threshold. That is a noisy-OR model, and its posterior is computed exactly, by inclusion and
exclusion over the scored settings (Heckerman's Quickscore). Nothing is drawn at random.
"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

from autotune.models import priors
from autotune.models.causes import Causes
from autotune.models.divergences import Divergences
from autotune.models.memo import Floats, Ints

_SIZES, _SHARES = np.array(priors.HARM_SIZES), np.array(priors.HARM_SHARES)
_MOST_EXACT = 7  # scored settings in the exact sum, whose cost doubles with each
_MOST_EVIDENCE = 1e-4  # the likelihood of one explanation of a score is never taken to be less than this share
_MOST_EXPECTED = 30  # values' worth of prior weight, so that a large space is not believed to be all harmful


def evidence_of_harm(losses: Floats, errors: Floats, limit: float) -> Floats:
    """Return the chance that each measured loss is truly beyond `limit`, if that was as likely as not beforehand."""
    harmful, harmless = limit * np.append(_SIZES[_SIZES > 1], 100 / limit), limit * np.append(0.0, _SIZES[_SIZES <= 1])
    small = _SHARES[_SIZES <= 1] * priors.SMALL_LOSS_ODDS
    sides = ((harmful, np.append(_SHARES[_SIZES > 1], _SHARES[-1])), (harmless, np.append(1.0, small)))
    likelihoods = []
    for sizes, shares in sides:
        # A size stands for the losses around it.
        spreads = np.sqrt(errors[:, None] ** 2 + (priors.SIZE_SPREAD * sizes) ** 2 + (0.05 * limit) ** 2)
        densities = np.exp(-(((losses[:, None] - sizes) / spreads) ** 2) / 2) / spreads
        likelihoods.append(densities @ shares / shares.sum() + 1e-300)
    shares_of_harm: Floats = likelihoods[0] / (likelihoods[0] + likelihoods[1])
    return shares_of_harm.clip(_MOST_EVIDENCE, 1 - _MOST_EVIDENCE)


class Losses:
    """The posterior over harmful causes. `evidence` is what `evidence_of_harm` gives for the scored rows `codes`."""

    def __init__(self, causes: Causes, codes: Ints, evidence: Floats, divergences: Divergences | None) -> None:
        self._causes, self._divergences = causes, divergences
        hidden = dict.fromkeys(priors.HIDDEN_FROM_DIVERGENCE, 1.0)
        weights = causes.weights * causes.scaled(hidden, priors.SEEN_BY_DIVERGENCE if divergences else 1.0)
        odds = priors.HARM_ODDS * weights * min(1.0, _MOST_EXPECTED / max(weights.sum(), 1e-9))

        # The most suspect settings go into the exact sum. Each of the others only lowers the odds of its own causes.
        order = np.argsort(-evidence, kind="stable")
        exact, others = order[:_MOST_EXACT], order[_MOST_EXACT:]
        ratios = np.minimum(evidence[others] / (1 - evidence[others]), 1.0)
        self._log_harmless = -np.log1p(odds * np.exp(np.log(ratios) @ causes.held(codes[others])))
        self._codes, harm = codes[exact], evidence[exact]

        # The likelihood of one score is harm + (1 - 2 harm) x [harmless]. Their product has a term for each subset.
        self._subsets = (np.arange(2 ** len(exact))[:, None] >> np.arange(len(exact))) & 1
        coefficients = np.where(self._subsets, 1 - 2 * harm, harm).prod(axis=1)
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
