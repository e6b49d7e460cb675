"""Regressions of whole figures: an objective where a turn's factors do not give it, and quality."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autotune.models import priors
from autotune.models.encoding import Encoding
from autotune.models.figures import Figure, grouped, sampling_variance
from autotune.models.priors import Prior
from autotune.models.quality import Paired
from autotune.models.regression import Fit, Observations
from autotune.models.speculation import token_shapes
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Trial
from autotune.space import PREFIX_CACHING, Settings

DRAFTED = ("speed", "throughput", "latency", "capacity")  # objectives that drafting moves
_WAITING = ("latency", "ttft", "capacity")  # and that cache hits move


def host_variance(trial: Trial) -> float:
    """What a slow host adds to the variance of a log timing."""
    return priors.SLOW_HOST**2 * bool(trial.readings.throttled or trial.readings.disturbance)


def log_gain(objective: Objective, value: float) -> float:
    """The log of a figure, negated if less is better."""
    return -math.log(value) if OBJECTIVES[objective].minimised else math.log(value)


def objective_model(encoding: Encoding, trials: Sequence[Trial], objective: Objective, figure: Figure) -> Fit | None:
    """The `log_gain` of an objective; None if no trial measured it."""
    logs = {trial.number: log_gain(objective, value) for trial in trials if (value := figure(trial))}
    trials = [trial for trial in trials if trial.number in logs]
    if not trials:
        return None
    decoding = objective in DRAFTED
    variances = [sampling_variance(t.speeds[0]) + host_variance(t) if decoding else 0.0 for t in trials]
    seen = observations(encoding, trials, list(logs.values()), variances)
    prior = priors.DECODING if decoding else priors.OTHER_OBJECTIVE
    if objective in _WAITING:
        prior = Prior(prior.effect, prior.noise, {**prior.knobs, PREFIX_CACHING: priors.UNCOUNTED_CACHE})
    return Fit(encoding, seen, prior, token_shapes(encoding, trials) if decoding else ())


def quality_observations(encoding: Encoding, rows: Sequence[tuple[Settings, Paired]], standard: int) -> Observations:
    """Points gained over the settings of row `standard`, with which all are paired."""
    # That row's own error is common to every comparison, so it belongs to that row and not to theirs.
    errors = [pair.error**2 for _, pair in rows]
    common = min((error for at, error in enumerate(errors) if at != standard), default=0.0) / 2
    return Observations(
        encoding.encode(settings for settings, _ in rows),
        np.array([-pair.loss.estimate for _, pair in rows]),
        np.array([common if at == standard else error - common for at, error in enumerate(errors)]),
        np.zeros(len(rows), dtype=np.intp),
        np.zeros(len(rows)),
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
        np.array([float(trial.number) for trial in trials]),
    )
