"""Prepares trials for a regression on the knobs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autotune.models import priors
from autotune.models.encoding import Encoding
from autotune.models.figures import grouped
from autotune.models.quality import Paired
from autotune.models.regression import Observations
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Trial
from autotune.space import Settings


def host_variance(trial: Trial) -> float:
    """Return what a throttled or busy host adds to the variance of a trial's log timings."""
    return priors.SLOW_HOST**2 * bool(trial.readings.throttled or trial.readings.disturbance)


def log_gain(objective: Objective, value: float) -> float:
    """Return the log of a figure, negated if less is better."""
    return -math.log(value) if OBJECTIVES[objective].minimised else math.log(value)


def quality_observations(encoding: Encoding, rows: Sequence[tuple[Settings, Paired]], standard: int) -> Observations:
    """Return the points that each settings gained over those of row `standard`, with which all are paired."""
    # That row's own error is common to every comparison, so it belongs to that row and not to theirs.
    errors = [pair.error**2 for _, pair in rows]
    common = min((error for at, error in enumerate(errors) if at != standard), default=0.0) / 2
    return Observations(
        encoding.encode(settings for settings, _ in rows),
        np.array([-pair.loss.estimate for _, pair in rows]),
        np.array([common if at == standard else error - common for at, error in enumerate(errors)]),
        np.zeros(len(rows), dtype=np.intp),
    )


def observations(
    encoding: Encoding, trials: Sequence[Trial], values: Sequence[float], variances: Sequence[float]
) -> Observations:
    hosts = list(grouped(trials, lambda trial: trial.host))
    return Observations(
        encoding.encode(trial.settings for trial in trials),
        np.array(values),
        np.array(variances),
        np.array([hosts.index(trial.host) for trial in trials]),
    )
