"""Predicts the teacher-forced divergence from plain settings, as a sum over the values that differ from them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autotune.models import priors
from autotune.models.encoding import Encoding
from autotune.models.interval import Z95, Interval
from autotune.models.memo import Floats, Ints
from autotune.records import Trial
from autotune.space import Settings

_ROUNDS = 4  # of widening the priors


class Divergences:
    """A Bayesian linear regression in which a few values may add far more than their prior expects."""

    def __init__(self, encoding: Encoding, plain: Ints, trials: Sequence[Trial]) -> None:
        self._encoding, self._plain = encoding, plain
        readings = [trial.divergence for trial in trials if trial.divergence]
        self._codes = encoding.encode(trial.settings for trial in trials)
        self._nats = np.array([reading.kl for reading in readings], dtype=float)
        errors = np.array([reading.error or 0.0 for reading in readings])
        noise = np.diag(errors**2 + (priors.DIVERGENCE_NOISE * self._nats) ** 2 + priors.LEAST_DIVERGENCE**2)
        spreads = [priors.DIVERGENCE_EFFECTS.get(k.name, priors.OTHER_DIVERGENCE_EFFECT) for k in encoding.knobs]
        # The last term is what plain settings differ from themselves by.
        prior = np.append(np.repeat(spreads, encoding.absent), priors.OTHER_DIVERGENCE_EFFECT) ** 2
        design, variances = self._design(self._codes), prior
        for _ in range(_ROUNDS):
            gain = (variances * design).T @ np.linalg.inv((design * variances) @ design.T + noise)
            self._effects = gain @ self._nats
            self._covariance = np.diag(variances) - gain @ (design * variances)
            variances = np.maximum(prior, self._effects**2)

    def _design(self, codes: Ints) -> Floats:
        starts = np.append(0, self._encoding.absent.cumsum())
        design = np.zeros((len(codes), starts[-1] + 1))
        rows, columns = np.nonzero((codes != self._plain) & (codes < self._encoding.absent))
        design[rows, starts[columns] + codes[rows, columns]] = 1.0
        design[:, -1] = 1.0
        return design

    def expected(self, codes: Ints) -> Floats:
        """Return each row's nats beyond plain settings' own noise. Settings that were read keep their reading."""
        nats: Floats = self._design(codes) @ self._effects
        rows, readings = np.nonzero((codes[:, None] == self._codes).all(axis=-1))
        nats[rows] = self._nats[readings]
        return np.maximum(nats - max(0.0, float(self._effects[-1])), 0.0)

    def effect(self, values: Settings, instead_of: Settings) -> Interval | None:
        """Return the nats that a change adds, or None unless both of its sides were read."""
        codes = self._encoding.encode([values, instead_of])
        named = codes < self._encoding.absent
        for row, known in zip(codes, named, strict=True):
            if not (self._codes[:, known] == row[known]).all(axis=1).any():
                return None
        first, second = self._design(codes)
        estimate = float((first - second) @ self._effects)
        margin = Z95 * math.sqrt(max(0.0, (first - second) @ self._covariance @ (first - second)))
        return Interval(estimate, estimate - margin, estimate + margin)
