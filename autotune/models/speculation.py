"""Whole decode speed against token count, for engines that do not count their steps.

A step that drafts k tokens yields 1 + (acceptance summed over k positions) and costs 1 + fixed + k x per_token plain
steps. What the engine has not reported is drawn from a wide prior, and the regression learns the rest from speeds.
"""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from autotune.models import priors
from autotune.models.encoding import Encoding
from autotune.models.memo import Floats
from autotune.models.regression import Shape
from autotune.records import Trial
from autotune.space import TOKENS, Knob, Value

_DRAWS = 300
_FACTORS = 12
_LONGEST_DRAFT = 256


def acceptance(trials: Sequence[Trial], knob: Knob) -> tuple[float, ...]:
    """Mean acceptance at each position over the trials in which the token count `knob` applied."""
    curves = [trial.speeds[0].acceptance for trial in trials if trial.speeds and knob.active(trial.settings)]
    return tuple(statistics.fmean(s for s in shares if s is not None) for shares in itertools.zip_longest(*curves))


def token_shapes(encoding: Encoding, trials: Sequence[Trial]) -> list[Shape]:
    """The log speed-up of every token count of every method."""
    columns = [column for column, knob in enumerate(encoding.knobs) if knob.name == TOKENS]
    if not columns:
        return []
    curves = [_log_speedups(encoding.knobs[column], column, trials) for column in columns]
    stacked = np.concatenate(curves)
    centred = stacked - stacked.mean(axis=1, keepdims=True)
    _, _, directions = np.linalg.svd(centred, full_matrices=False)
    basis = directions[:_FACTORS].T / np.sqrt(_DRAWS)
    return [
        Shape(column, curve.mean(axis=1), (curve - curve.mean(axis=1, keepdims=True)) @ basis)
        for column, curve in zip(columns, curves, strict=True)
    ]


@functools.cache
def _normals(stream: int) -> Floats:
    return np.random.default_rng(stream).standard_normal((7, _DRAWS))


def _log_speedups(knob: Knob, column: int, trials: Sequence[Trial]) -> Floats:
    """Draws of the curve, one row for each code."""
    counts = [token_count(value) for value in knob.values]
    known = [count for count in counts if count is not None] or [4]
    tokens = np.array([statistics.median_low(known) if count is None else count for count in counts] + [0])
    normals = _normals(column + 1)
    accepted = _acceptance_draws(knob, trials, int(tokens.max()), normals)
    yields = 1 + np.vstack([np.zeros(_DRAWS), accepted.cumsum(axis=0)])[tokens]
    per_token = _drawn(priors.WHOLE_TOKEN_COST, normals[3]) * np.exp(priors.SHARED_TOKEN_SPREAD * _normals(0)[0])
    fixed = _drawn(priors.WHOLE_DRAFT_COST, normals[4])
    costs = 1 + (tokens > 0)[:, None] * fixed + tokens[:, None] * per_token
    curve: Floats = np.log(yields / costs) * (1 + priors.WHOLE_CURVE * normals[5])
    return curve


def _drawn(prior: priors.LogNormal, normals: Floats) -> Floats:
    draws: Floats = prior.median * np.exp(prior.spread * normals)
    return draws


def token_count(value: Value) -> int | None:
    return min(int(str(value)), _LONGEST_DRAFT) if str(value).isdecimal() else None


def _acceptance_draws(knob: Knob, trials: Sequence[Trial], length: int, normals: Floats) -> Floats:
    positions = np.arange(length)[:, None]
    decay = 1 / (1 + 1 / _drawn(priors.WHOLE_DECAY_ODDS, normals[1]))
    if seen := np.array(acceptance(trials, knob)[:length]).clip(1e-4, 1).tolist():
        if len(seen) > 1:
            decay = ((seen[-1] / seen[0]) ** (1 / (len(seen) - 1)) + priors.SEEN_DECAY / len(seen) * normals[1]).clip(
                0, 1
            )
        last = np.minimum(positions, len(seen) - 1)
        continued: Floats = np.array(seen)[last] * decay ** (positions - last) * (1 + priors.SEEN_LEVEL * normals[0])
        return continued
    accepted: Floats = decay**positions / (1 + 1 / _drawn(priors.WHOLE_FIRST_ODDS, normals[0]))
    for trial in reversed(trials):
        speed, count = trial.speeds[0], token_count(trial.settings.get(TOKENS))
        if knob.active(trial.settings) and count and speed.drafted_tokens and speed.accepted_tokens is not None:
            share = speed.accepted_tokens / speed.drafted_tokens * np.exp(priors.SEEN_RATE * normals[2])
            accepted = np.minimum(1.0, accepted * share / accepted[:count].mean(axis=0))
            break
    return accepted
