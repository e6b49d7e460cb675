"""Bayesian regression of one figure on the knobs: main effects, shrunken interactions, hosts and noise.

It is written as a Gaussian process, so its cost depends on the number of trials and not on the size of the space.
The variance of each term is learned from the trials, under a heavy-tailed prior that lets a few terms be large.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.models import priors
from autotune.models.encoding import Encoding
from autotune.models.figures import Noise
from autotune.models.interval import Z95, Interval
from autotune.models.memo import Floats, Ints
from autotune.models.priors import Prior
from autotune.space import Knob, Settings

_ROUNDS = 6  # of learning the variances
_CHUNK = 400  # rows at a time, which bounds the memory
_FREE_LEVEL = 25  # a host's own level has this many times the variance of everything else


@dataclass(frozen=True)
class Observations:
    """The data of a regression, with one row for each trial."""

    codes: Ints
    values: Floats
    variances: Floats  # of sampling within the boot
    hosts: Ints


@dataclass(frozen=True)
class Shape:
    """A prior on one knob's effect. Each code has a mean, and loadings on standard normal factors."""

    column: int
    mean: Floats
    factors: Floats


class Fit:
    """The posterior of a regression. Each host has its own level, so only differences have a meaning."""

    def __init__(self, encoding: Encoding, seen: Observations, prior: Prior, shapes: Sequence[Shape] = ()) -> None:
        self.encoding, self.seen, self._shapes = encoding, seen, shapes
        self._prior_mains = np.array([_prior_effect(knob, prior) ** 2 for knob in encoding.knobs])
        # The variances of what belongs to one settings alone, and of the noise between boots.
        self._prior_rest = np.array([(prior.effect * priors.REMAINDER_SHARE) ** 2, prior.noise**2])
        self._mains, self._rest = self._prior_mains, self._prior_rest
        self._pairs = self._prior_pairs()
        self._learn()

    @cached_property
    def boot_noise(self) -> Noise:
        """The variance between boots that the knobs do not explain, and how many boots' worth of evidence it has."""
        variance = float(self._rest[1])
        freedom = variance * float(np.trace(self.precision))
        return Noise(variance**2 * float(self.weights @ self.weights) / freedom, freedom)

    def contrast(self, terms: Sequence[tuple[float, Settings]]) -> Interval:
        """Return the sum of weight x figure over `terms`, whose weights add up to 0, with its 95% interval."""
        weights = np.array([weight for weight, _ in terms])
        codes = self.encoding.encode(settings for _, settings in terms)
        estimate = float(weights @ self.mean(codes))
        margin = Z95 * math.sqrt(max(0.0, weights @ self.covariance(codes) @ weights))
        return Interval(estimate, estimate - margin, estimate + margin)

    def mean(self, codes: Ints) -> Floats:
        mean: Floats = self._shape_mean(codes) + self._to_seen(codes) @ self.weights
        return mean

    def level(self, row: Ints) -> float:
        """Return the figure of one row itself, on the average host."""
        return float(self.mean(row[None])[0] + self._offset)

    @cached_property
    def _offset(self) -> float:
        return float((self.seen.values - self.mean(self.seen.codes)).mean())

    def covariance(self, codes: Ints) -> Floats:
        cross = self._to_seen(codes)
        return self._kernel(codes[:, None], codes[None]) - cross @ self.precision @ cross.T

    def against(self, codes: Ints, anchor: Ints) -> tuple[Floats, Floats]:
        """Return the mean and standard deviation of each row's figure less the figure of the one row `anchor`."""
        one, rows = anchor[None], np.vstack([anchor, codes])
        to_seen, own = self._to_seen(rows), self._kernel(rows, rows)
        cross = to_seen[1:] - to_seen[0]
        prior = own[1:] - 2 * self._kernel(codes, one) + own[0]
        variance = prior - ((cross @ self.precision) * cross).sum(axis=1)
        mean = self._shape_mean(codes) - self._shape_mean(one) + cross @ self.weights
        return mean, np.sqrt(np.maximum(variance, 1e-12))

    def _learn(self) -> None:
        """Learn the variances by MacKay's fixed point: each becomes its term's squared size over its freedom."""
        seen, count = self.seen, len(self.seen.values)
        left, right = seen.codes[:, None], seen.codes[None]
        alike = self._alike(left, right).reshape(len(self._mains), count * count)
        same_host = seen.hosts[:, None] == seen.hosts
        rest = np.stack([(left == right).all(axis=-1), np.eye(count)]).reshape(2, -1)
        targets = seen.values - self._shape_mean(seen.codes)
        targets = targets - targets.mean()
        fixed = same_host * _FREE_LEVEL * (targets.var() + self._prior_mains.sum()) + self._shape_kernel(left, right)
        fixed += np.diag(seen.variances)
        for round_ in range(_ROUNDS + 1):
            learned = self._combine(alike) + self._rest @ rest
            self.precision = np.linalg.inv(fixed + learned.reshape(count, count))
            self.weights = self.precision @ targets
            if round_ == _ROUNDS:
                return
            size, freedom = np.outer(self.weights, self.weights).ravel(), self.precision.ravel()
            self._mains = _revised(self._mains, self._prior_mains, alike @ size, alike @ freedom)
            self._rest = _revised(self._rest, self._prior_rest, rest @ size, rest @ freedom)
            pair_size, pair_freedom = (alike * size) @ alike.T, (alike * freedom) @ alike.T
            self._pairs = _revised(self._pairs, self._prior_pairs(), pair_size, pair_freedom)

    def _prior_pairs(self) -> Floats:
        """Return the prior variance of each interaction. Knobs with large effects are the likelier to interact."""
        spread = np.sqrt(np.sqrt(self._mains * self._prior_mains))
        variances: Floats = priors.PAIR_SHARE * np.outer(spread, spread) * (1 - np.eye(len(spread)))
        return variances

    def _to_seen(self, codes: Ints) -> Floats:
        chunks = [codes[start : start + _CHUNK] for start in range(0, max(1, len(codes)), _CHUNK)]
        return np.concatenate([self._kernel(chunk[:, None], self.seen.codes[None]) for chunk in chunks])

    def _kernel(self, left: Ints, right: Ints) -> Floats:
        """Return the prior covariance of rows that broadcast against each other."""
        alike, same = self._alike(left, right), (left == right).all(axis=-1)
        knobs = self._combine(alike.reshape(len(alike), same.size)).reshape(same.shape)
        kernel: Floats = knobs + self._rest[0] * same + self._shape_kernel(left, right)
        return kernel

    def _alike(self, left: Ints, right: Ints) -> Floats:
        alike = np.empty((len(self._mains), *np.broadcast_shapes(left.shape, right.shape)[:-1]))
        for column, table in enumerate(self.encoding.likeness):
            alike[column] = table.take(left[..., column] * len(table) + right[..., column])
        return alike

    def _combine(self, alike: Floats) -> Floats:
        combined: Floats = self._mains @ alike + np.einsum("kn,kn->n", self._pairs @ alike, alike) / 2
        return combined

    def _shape_mean(self, codes: Ints) -> Floats:
        return sum((shape.mean[codes[:, shape.column]] for shape in self._shapes), np.zeros(len(codes)))

    def _shape_kernel(self, left: Ints, right: Ints) -> Floats | float:
        if not self._shapes:
            return 0.0
        one, other = (sum(s.factors[side[..., s.column]] for s in self._shapes) for side in (left, right))
        kernel: Floats = np.einsum("...f,...f->...", one, other)
        return kernel


def _prior_effect(knob: Knob, prior: Prior) -> float:
    is_same_width = priors.SAME_WIDTH.issuperset(knob.values)
    return prior.effect * (priors.SAME_WIDTH_EFFECT if is_same_width else prior.knobs.get(knob.name, 1.0))


def _revised(variance: Floats, prior: Floats, size: Floats, freedom: Floats) -> Floats:
    return (variance**2 * size + priors.VARIANCE_WEIGHT * prior) / (variance * freedom + priors.VARIANCE_WEIGHT)
