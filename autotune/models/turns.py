"""Predicts the mean turn of any settings, booted or not, from one model for each factor of its cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.models import priors
from autotune.models.acceptance import Acceptance
from autotune.models.causes import causes_of
from autotune.models.drafting import speed_shapes
from autotune.models.encoding import Encoding
from autotune.models.factors import HIT_SHARE, Factors
from autotune.models.faults import Faults
from autotune.models.figures import settings_key
from autotune.models.fits import host_variance, observations
from autotune.models.memo import Floats, Ints
from autotune.models.mixed import Posterior
from autotune.models.prediction import Prediction
from autotune.models.regression import Fit, Observations, Shape
from autotune.objectives import Measure
from autotune.space import PREFIX_CACHING

_NUDGE = 1e-3  # in a log time, for a numerical derivative


def turn_gains(measure: Measure, prefill_s: Floats, decode_s: Floats, reply_tokens: float) -> tuple[Floats, ...]:
    """Return the log of an objective, negated if less is better, and its derivatives in the logs of the two times."""

    def gain(prefill_factor: float, decode_factor: float) -> Floats:
        assert measure.of_turn
        logs: Floats = np.log(measure.of_turn(prefill_s * prefill_factor, decode_s * decode_factor, reply_tokens))
        return -logs if measure.minimised else logs

    gains, nudged = gain(1, 1), np.exp(_NUDGE)
    return gains, (gain(nudged, 1) - gains) / _NUDGE, (gain(1, nudged) - gains) / _NUDGE


def centred_variances(levels: Posterior) -> Floats:
    """Return the variance of each boot's level without the part that all boots share."""
    covariance = levels.covariance
    shared = covariance[~np.eye(len(covariance), dtype=bool)].min() if len(covariance) > 1 else 0.0
    variances: Floats = np.maximum(np.diag(covariance) - shared, 1e-9)
    return variances


class TurnModel:
    """Regressions of prefill time and step time, the acceptance model, and a model of which settings get cache hits.

    It is fitted to the boots at `places` in `factors`.
    """

    def __init__(self, encoding: Encoding, factors: Factors, places: Sequence[int]) -> None:
        self._encoding, self._traffic, self._places = encoding, factors.traffic, list(places)
        self._trials = [factors.trials[at] for at in places]
        self._codes = encoding.encode(trial.settings for trial in self._trials)
        self._counts_steps = factors.counts_steps
        keys = set(map(settings_key, self._trials))
        self.acceptance = Acceptance(encoding, [drafts for key, drafts in factors.drafts.items() if key in keys])

        steps = self._observed(factors.step)
        if factors.counts_steps:
            self._costs = self.acceptance.drafting.cost_shapes(self._codes, steps.values)
            step_prior, shapes = priors.STEP_TIME, self._costs
        else:
            # The time of a token holds both drafting's cost and its yield, of which only the priors are known.
            implied_steps = steps.values + self.acceptance.mean(self._codes)
            self._costs = self.acceptance.drafting.cost_shapes(self._codes, implied_steps)
            step_prior, shapes = priors.WHOLE_FIGURE, self.shapes(-1.0)
        prefill_prior = priors.PREFILL_TIME
        if not factors.counts_hits:
            prefill_prior = replace(
                prefill_prior, knobs={**prefill_prior.knobs, PREFIX_CACHING: priors.UNCOUNTED_CACHE}
            )

        self._step = Fit(encoding, steps, step_prior, shapes)
        self._prefill = Fit(encoding, self._observed(factors.prefill), prefill_prior)
        self.boot_noise = self._step.boot_noise  # the variance between boots that the knobs do not explain
        self._hit_shares = factors.hit_shares[self._places]
        self._lost_hits = self._fit_lost_hits()

    def shapes(self, scale: float = 1.0) -> list[Shape]:
        """Return `scale` times the log decode speed along each token count knob."""
        return speed_shapes(self.acceptance.shapes(), self._costs, scale)

    def _observed(self, levels: Posterior) -> Observations:
        variances = centred_variances(levels)[self._places] + [host_variance(trial) for trial in self._trials]
        return observations(self._encoding, self._trials, levels.mean[self._places].tolist(), variances.tolist())

    def _is_cache_off(self, codes: Ints) -> Floats:
        is_off = np.zeros(len(codes))
        for column, knob in enumerate(self._encoding.knobs):
            code = self._encoding.level(column, False)
            if knob.name == PREFIX_CACHING and code < len(knob.values):
                is_off[codes[:, column] == code] = 1.0
        return is_off

    def _fit_lost_hits(self) -> Faults:
        """Model which settings get no cache hits although prefix caching is on."""
        telling = np.flatnonzero(~np.isnan(self._hit_shares) & (self._is_cache_off(self._codes) == 0)).tolist()
        lost = [at for at in telling if self._hit_shares[at] < HIT_SHARE]
        hit = [at for at in telling if at not in lost]
        sound = self._codes[hit[0]] if hit and not lost else self._least_drafting_row()
        failed, passed = ([self._trials[at] for at in side] for side in (lost, hit))
        return Faults(
            self._encoding, causes_of(self._encoding, tuple(sound.tolist())), priors.LOST_HITS, failed, passed
        )

    def _least_drafting_row(self) -> Ints:
        """Return the booted row that drafts least, with the cache on. It is taken to get its cache hits."""
        row: Ints = self._codes[self.acceptance.drafting.counts(self._codes).argmin()].copy()
        for column, knob in enumerate(self._encoding.knobs):
            if knob.name == PREFIX_CACHING:
                row[column] = self._encoding.level(column, True)
        return row

    def _hit_outlook(self, codes: Ints) -> tuple[Floats, Floats]:
        """Return each row's chance of getting no cache hits, and its share of the cacheable tokens if it gets some."""
        miss = np.maximum(self._lost_hits.chance(codes), self._is_cache_off(codes))
        shares = np.ones(len(codes))
        rows, boots = np.nonzero((codes[:, None] == self._codes).all(axis=-1) & ~np.isnan(self._hit_shares))
        miss[rows], shares[rows] = 0.0, self._hit_shares[boots]
        return miss, shares

    def predict(self, measure: Measure, codes: Ints, anchor: Ints) -> Prediction:
        """Predict each row's log gain over the one row `anchor`, with its cache hits and without them."""
        rows, traffic = np.vstack([anchor, codes]), self._traffic
        prefill, prefill_error = self._prefill.against(rows, anchor)
        token, step_error = self._step.against(rows, anchor)
        drafts_error = np.zeros(len(rows))
        token = token + self._step.level(anchor)
        if self._counts_steps:
            token = token - self.acceptance.mean(rows)
            drafts_error = self.acceptance.against(rows, anchor)[1]
        prompt_token_s = np.exp(self._prefill.level(anchor) + prefill)
        decode_s = traffic.mean_reply_tokens * np.exp(token)

        miss, hit_shares = self._hit_outlook(rows)
        warm, cold = (
            np.array(turn_gains(measure, prompt_token_s * tokens, decode_s, traffic.mean_reply_tokens))
            for tokens in (traffic.uncached_tokens(hit_shares), traffic.uncached_tokens(0 * hit_shares))
        )
        at_anchor = miss[0] * cold[0, 0] + (1 - miss[0]) * warm[0, 0]
        gains, by_prefill, by_decode = np.stack([warm, cold], axis=1)[..., 1:]
        variances = np.array([prefill_error, step_error, drafts_error])[:, None, 1:] ** 2
        parts = np.array([by_prefill, by_decode, by_decode]) ** 2 * variances
        noises = [self._prefill.boot_noise.variance, self._step.boot_noise.variance, priors.DRAFTS_OF_A_BOOT**2]
        resolved = variances / (variances + np.array(noises)[:, None, None])
        errors, resolvable = (np.sqrt((parts * share).sum(axis=0)).clip(1e-6) for share in (1.0, resolved))
        return Prediction(np.array([1 - miss[1:], miss[1:]]), gains - at_anchor, errors, resolvable)
