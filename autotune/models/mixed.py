"""A linear mixed model of a figure that differs from one conversation to the next.

    figure = design of its group x terms + effect of its conversation + residual

A group is a boot, or all the boots of one settings. Groups that had the same conversations are thereby compared in
pairs, and groups that had others are compared with a wider error.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.models import priors
from autotune.models.memo import Floats, Ints
from autotune.models.priors import TextPrior

_ROUNDS = 3  # of estimating the two variances
_FREE_LEVEL = 100.0  # a prior standard deviation that leaves a level to the data


@dataclass(frozen=True)
class Group:
    """One group's figure on each of its conversations."""

    conversations: Ints
    values: Floats
    weight: float = 1.0  # by which the residual variance of each is divided


def ratio_deviations(numerators: Floats, denominators: Floats) -> Floats:
    """Return each conversation's first-order effect on the log of the ratio of the two sums. Their mean is 0.

    A mean of logs would weigh a small conversation like a large one. Added to the log of the ratio, these do not.
    """
    deviations: Floats = numerators / numerators.mean() - denominators / denominators.mean()
    return deviations


@dataclass(frozen=True)
class Posterior:
    """The mean and the covariance of a model's terms."""

    mean: Floats
    covariance: Floats


def fit_terms(design: Floats, groups: Sequence[Group], prior: TextPrior) -> Posterior:
    """Fit terms that have standard normal priors, by generalised least squares. `design` has a row for each group."""
    mean, covariance = np.zeros(design.shape[1]), np.eye(design.shape[1])
    if len(used := np.flatnonzero(design.any(axis=0))):  # a term that no group has keeps its prior
        mean[used], covariance[np.ix_(used, used)] = _fitted(design[:, used], groups, prior)
    return Posterior(mean, covariance)


def _fitted(design: Floats, groups: Sequence[Group], prior: TextPrior) -> tuple[Floats, Floats]:
    size = design.shape[1]
    owners = np.repeat(np.arange(len(groups)), [len(group.values) for group in groups])
    _, texts = np.unique(np.concatenate([group.conversations for group in groups]), return_inverse=True)
    values = np.concatenate([group.values for group in groups])
    weights = np.array([group.weight for group in groups])[owners]
    table = np.zeros((len(groups), texts.max() + 1))  # the weight of each conversation in each group
    np.add.at(table, (owners, texts), weights)
    group_sums, text_sums = np.bincount(owners, weights * values), np.bincount(texts, weights * values)

    between, residual = prior.between**2, prior.residual**2
    for _ in range(_ROUNDS):
        # The conversations' effects are eliminated first, which leaves a system as large as the number of terms.
        shrinkage = 1 / (table.sum(axis=0) + residual / between)
        pulls = table * shrinkage
        information = design.T @ (np.diag(table.sum(axis=1)) - pulls @ table.T) @ design / residual
        covariance = np.linalg.inv(information + np.eye(size))
        mean = covariance @ design.T @ (group_sums - pulls @ text_sums) / residual
        levels = design @ mean
        effects = shrinkage * (text_sums - levels @ table)

        # Each variance becomes its sum of squares over its degrees of freedom, pooled with the prior.
        shared = design.T @ pulls
        effect_variances = residual * shrinkage + (shared * (covariance @ shared)).sum(axis=0)
        effect_freedom = len(effects) - effect_variances.sum() / between
        residual_freedom = len(values) - effect_freedom - (size - np.trace(covariance))
        residuals = values - levels[owners] - effects[texts]
        between = _pooled(effects @ effects, effect_freedom, prior.between)
        residual = _pooled(weights @ residuals**2, residual_freedom, prior.residual)
    return mean, covariance


def fit_levels(groups: Sequence[Group], prior: TextPrior) -> Posterior:
    """Fit a free level for each group: its figure on the average conversation."""
    return fit_free_terms(np.eye(len(groups)), groups, prior)


def fit_free_terms(design: Floats, groups: Sequence[Group], prior: TextPrior) -> Posterior:
    """Fit terms that are left to the data."""
    scaled = fit_terms(_FREE_LEVEL * design, groups, prior)
    # The variances are themselves estimates, which widens the errors much as Student's t does.
    freedom = len({number for group in groups for number in group.conversations.tolist()}) + priors.TEXT_PRIOR_WEIGHT
    return Posterior(_FREE_LEVEL * scaled.mean, _FREE_LEVEL**2 * scaled.covariance * (1 + 3 / freedom))


def _pooled(squares: float, freedom: float, prior_spread: float) -> float:
    weight = priors.TEXT_PRIOR_WEIGHT
    return float((squares + weight * prior_spread**2) / (max(freedom, 0.0) + weight))
