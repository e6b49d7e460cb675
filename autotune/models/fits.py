"""The regressions of a study: of speed or another objective, of quality, and of the checks' readings."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np

from autotune.models.encoding import Encoding, encoding_of
from autotune.models.figures import figures, grouped, sampling_variance, settings_key
from autotune.models.quality import Scores, paired
from autotune.models.regression import Fit, Observations, Prior
from autotune.models.speculation import token_shapes
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Study, Trial

_DECODING = Prior(effect=0.05, noise=0.015)
_OTHER_OBJECTIVE = Prior(effect=0.1, noise=0.03)
_READING = Prior(effect=0.5, noise=0.25)
_THROTTLED_VARIANCE = 0.1**2
# The search fits no more trials than this, so that its cost stays flat: the best of them and the latest.
MOST_TRIALS = 100


def objective_model(
    encoding: Encoding, trials: Sequence[Trial], objective: Objective, most: int | None = None
) -> Fit | None:
    """The log of an objective, negated if less is better."""
    sign = -1 if OBJECTIVES[objective].minimised else 1
    logs = {t.number: sign * math.log(figures(t)[objective]) for t in trials if objective in figures(t)}
    if not (trials := [trial for trial in trials if trial.number in logs]):
        return None
    if most and len(trials) > most:
        firsts = [here[0] for here in grouped(trials, lambda trial: trial.host).values()]
        best = sorted(trials, key=lambda trial: -logs[trial.number])[: most // 2]
        trials = list({trial.number: trial for trial in (*firsts, *best, *trials[-most // 2 :])}.values())
    decoding = objective in ("speed", "throughput")
    variances = [
        sampling_variance(trial.speeds[0]) + _THROTTLED_VARIANCE * trial.readings.throttled if decoding else 0.0
        for trial in trials
    ]
    seen = _observations(encoding, trials, [logs[trial.number] for trial in trials], variances)
    return (
        Fit(encoding, seen, _DECODING, token_shapes(encoding, trials))
        if decoding
        else Fit(encoding, seen, _OTHER_OBJECTIVE)
    )


def quality_model(study: Study) -> Fit | None:
    """Points of quality over every settings that ran items of the suite; None if none did."""
    if not (suite := study.suite) or not (first := study.reference):
        return None
    groups = grouped((t for t in study.trials if t.items and t.outcome in ("measured", "damaged")), settings_key)
    reference = Scores.of_trials(suite, groups.get(settings_key(first), ()))
    pairs = [(group[0], paired(Scores.of_trials(suite, group), reference)) for group in groups.values()]
    if not (rows := [(trial, pair) for trial, pair in pairs if pair]):
        return None
    # The reference's own error is common to every row, so it belongs to the reference's row and not to theirs.
    others = [pair.error**2 for trial, pair in rows if settings_key(trial) != settings_key(first)]
    common = min(others, default=0.0) / 2
    variances = [common if settings_key(t) == settings_key(first) else p.error**2 - common for t, p in rows]
    unit, encoding = max(study.max_loss, suite.max_loss), encoding_of(study)
    seen = Observations(
        encoding.encode(trial.settings for trial, _ in rows),
        np.array([-pair.loss.estimate for _, pair in rows]),
        np.array(variances),
        np.zeros(len(rows), dtype=np.intp),
        np.zeros(len(rows)),
    )
    return Fit(encoding, seen, Prior(effect=unit, noise=unit / 10))


def reading_models(encoding: Encoding, trials: Sequence[Trial]) -> list[Fit]:
    """The log of each check's reading, for the checks whose readings differ."""
    readings = grouped(
        ((t, c.name, max(c.reading, 0.0)) for t in trials[-MOST_TRIALS:] for c in t.checks if c.reading is not None),
        lambda row: row[1],
    )
    fits = []
    for rows in readings.values():
        values = [value for _, _, value in rows]
        if min(values) < max(values) < math.inf:
            floor = statistics.median(value for value in values if value) / 10
            logs = [math.log(max(value, floor)) for value in values]
            fits.append(
                Fit(encoding, _observations(encoding, [row[0] for row in rows], logs, [0.0] * len(rows)), _READING)
            )
    return fits


def _observations(
    encoding: Encoding, trials: Sequence[Trial], values: Sequence[float], variances: Sequence[float]
) -> Observations:
    hosts = sorted({trial.host for trial in trials})
    return Observations(
        encoding.encode(trial.settings for trial in trials),
        np.array(values),
        np.array(variances),
        np.array([hosts.index(trial.host) for trial in trials]),
        np.array([float(trial.number) for trial in trials]),
    )
