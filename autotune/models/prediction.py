"""A predicted gain, as a mixture of normal distributions."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from autotune.models import priors
from autotune.models.memo import Floats


@dataclass(frozen=True)
class Prediction:
    """Each array has a row for each component of the mixture, and a column for each settings."""

    weights: Floats
    means: Floats
    errors: Floats
    resolvable: Floats  # the part of each error that one more boot would resolve

    @classmethod
    def normal(cls, means: Floats, errors: Floats) -> Prediction:
        return cls(np.ones((1, len(means))), means[None], errors[None], errors[None])

    @property
    def mean(self) -> Floats:
        mean: Floats = (self.weights * self.means).sum(axis=0)
        return mean

    @property
    def error(self) -> Floats:
        """The standard deviation of the whole mixture."""
        error: Floats = np.sqrt((self.weights * (self.errors**2 + (self.means - self.mean) ** 2)).sum(axis=0))
        return error

    def expected_improvement(self, bars: Floats, surprise_share: float = 0.0) -> Floats:
        """Return by how much each estimate is expected to exceed its bar after a boot. Falling short counts as 0.

        `surprise_share` is the chance that the models have the wrong shape, and are much further off than they say.
        """
        errors = self.resolvable * np.array([1, priors.SURPRISE])[:, None, None]
        leads = (self.means - bars) / errors
        excess = errors * (leads * ndtr(leads) + np.exp(-(leads**2) / 2) / math.sqrt(math.tau))
        usual, surprising = (self.weights * np.maximum(excess, 0.0)).sum(axis=1)
        expected: Floats = usual + surprise_share * (surprising - usual)
        return expected
