"""The noise between boots of the same settings, and the margins that follow from it."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from scipy.special import ndtr

from autotune.models import priors
from autotune.models.figures import Noise
from autotune.models.memo import Floats

_DEVIATIONS = np.linspace(-3.0, 4.5, 31)  # of the log of the noise, in prior spreads
_UNEXPLAINED_WEIGHT = 0.7  # beside repeated boots, since a regression takes some of the noise for effects
_MARGINS = 60  # between which a margin is interpolated


class BootNoise:
    """The posterior of the standard deviation of a log figure between boots, on a grid.

    A study repeats few boots, so the noise itself is uncertain, and margins are wider than a normal one would be.
    `repeats` holds, for each settings on each host, its boots' log figures and their sampling variances.
    `unexplained` is the scatter that a regression of all boots on the knobs leaves.
    """

    def __init__(self, repeats: Iterable[tuple[Floats, Floats]], unexplained: Noise) -> None:
        spreads = np.maximum(
            priors.BOOT_NOISE.median * np.exp(priors.BOOT_NOISE.spread * _DEVIATIONS), priors.LEAST_NOISE
        )
        self._variances = spreads**2
        log_weights = -2 * np.log1p(_DEVIATIONS**2 / 3)  # Student's t, since a shared host can be far noisier
        log_weights -= (
            _UNEXPLAINED_WEIGHT
            * unexplained.freedom
            * (np.log(self._variances) + unexplained.variance / self._variances)
            / 2
        )
        for logs, sampling in repeats:
            precisions = 1 / (self._variances[:, None] + sampling)
            means = precisions @ logs / precisions.sum(axis=1)
            squares = (precisions * (logs - means[:, None]) ** 2).sum(axis=1)
            log_weights += (np.log(precisions).sum(axis=1) - np.log(precisions.sum(axis=1)) - squares) / 2
        weights = np.exp(log_weights - log_weights.max())
        self._weights = weights / weights.sum()

    @property
    def variance(self) -> float:
        """The geometric mean of the posterior."""
        return math.exp(self._weights @ np.log(self._variances))

    def margin(self, boots: float, sampling_variance: float, tail: float) -> float:
        """Return what an error exceeds with chance `tail`, if its variance is `boots` boots' plus that of sampling."""
        errors = np.sqrt(boots * self._variances + sampling_variance)
        margins = np.geomspace(errors[0], 6 * errors[-1], _MARGINS)
        tails = ndtr(-margins[:, None] / errors) @ self._weights
        return float(np.interp(-math.log(tail), -np.log(tails), margins))
