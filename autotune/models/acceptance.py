"""Tokens per step: how many of its drafted tokens a speculative method gets accepted on the owner's text.

A curve of acceptance by position gives the yield of every token count of a method. A mixed model over the
conversations then corrects the curve, and says how uncertain it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.models import priors
from autotune.models.drafting import USUAL_COUNT, Drafting
from autotune.models.encoding import DRAFTER_PREFIX, Encoding
from autotune.models.memo import Floats, Ints
from autotune.models.mixed import Group, fit_terms, ratio_deviations
from autotune.models.regression import Shape
from autotune.space import TOKENS, Settings, looks_up

# The model is of the log of the accepted tokens per step. This is added first, so that none at all has a logarithm.
FLOOR = 0.1
_ROUNDS = 3
_RATES = np.linspace(0.0, 1.0, 101)
_TERMS = 3  # for each method: its level, its slope over the counts, and the positions that no boot has shown


@dataclass(frozen=True)
class Drafts:
    """The drafting of one settings: each conversation's number, tokens and steps, and the acceptance by position."""

    settings: Settings
    conversations: Ints
    tokens: Floats
    steps: Floats
    positions: tuple[float, ...]

    @property
    def accepted_per_step(self) -> float:
        return max(0.0, float(self.tokens.sum() / self.steps.sum()) - 1)

    def as_group(self, expected: float = 1.0) -> Group:
        """Return the log of the accepted tokens per step over `expected`, conversation by conversation."""
        accepted = self.accepted_per_step + FLOOR
        deviations = ratio_deviations(self.tokens, self.steps) * (1 + self.accepted_per_step) / accepted
        weight = float(self.tokens.mean()) / priors.USUAL_REPLY_TOKENS
        return Group(self.conversations, np.log(accepted / expected) + deviations, weight)


class Acceptance:
    """Predicts the log of tokens per step for any settings."""

    def __init__(self, encoding: Encoding, observed: Sequence[Drafts]) -> None:
        self._encoding, self.drafting = encoding, Drafting(encoding)
        codes = encoding.encode(drafts.settings for drafts in observed)
        speculates = self.drafting.counts(codes) > 0
        observed, self._codes = [one for one, on in zip(observed, speculates, strict=True) if on], codes[speculates]
        methods, counts = self.drafting.methods(self._codes), self.drafting.counts(self._codes)

        size = len(self.drafting.names)
        self._yields, self._slopes, self._unseen = np.zeros((3, size, self.drafting.longest + 1))
        spreads = []
        for method in range(size):
            own = np.flatnonzero(methods == method)
            spreads += self._set_curve(method, [observed[at] for at in own.tolist()], counts[own])
        of_values = [_spread_of(knob.name, self.drafting) for knob in encoding.knobs for _ in knob.values]
        self._spreads = np.array([*spreads, *of_values * size, *[priors.OTHER_KNOB_ON_DRAFTS] * len(observed)])

        # Most knobs are expected to leave the drafts alone. The trials may show otherwise, so that spread is learned.
        is_learned = self._spreads == priors.OTHER_KNOB_ON_DRAFTS
        for _ in range(_ROUNDS):
            design, yields = self._design(self._codes)
            groups = [drafts.as_group(expected) for drafts, expected in zip(observed, yields, strict=True)]
            self._terms = fit_terms(design, groups, priors.ACCEPTANCE_ON_TEXT)
            if _ == _ROUNDS - 1 or not is_learned.any():
                break
            variance = self._spreads[is_learned][0] ** 2
            squares = variance * (self._terms.mean[is_learned] ** 2).sum()
            freedom = (1 - np.diag(self._terms.covariance)[is_learned]).sum()
            weight = priors.VARIANCE_WEIGHT
            self._spreads[is_learned] = np.sqrt(
                (squares + weight * priors.OTHER_KNOB_ON_DRAFTS**2) / (freedom + weight)
            )

    def _set_curve(self, method: int, observed: Sequence[Drafts], counts: Ints) -> list[float]:
        """Set the method's expected yield at each count, and return the prior spreads of its terms."""
        every = np.arange(1, self.drafting.longest + 1)
        if not observed:
            is_lookup = looks_up(self.drafting.names[method])
            first = priors.LOOKUP_FIRST_ACCEPTANCE if is_lookup else priors.FIRST_ACCEPTANCE
            self._yields[method, 1:] = (first * priors.ACCEPTANCE_DECAY ** (every - 1)).cumsum()
            self._slopes[method, 1:] = np.log(every / USUAL_COUNT)
            return [priors.UNTRIED_LOOKUP if is_lookup else priors.UNTRIED_METHOD, priors.UNSEEN_CURVE_SLOPE, 0.0]
        accepted = np.array([drafts.accepted_per_step for drafts in observed])
        seen = min(max(len(drafts.positions) for drafts in observed), self.drafting.longest)
        curve = _by_position(observed, seen, len(every)) if seen else _at_one_rate(accepted, counts, every)
        yields = np.append(0.0, curve.cumsum())
        # An n-gram drafter's positions are of the steps in which it drafted at all, so they are scaled to all steps.
        self._yields[method] = yields * accepted.sum() / max(yields[counts].sum(), 1e-9)
        self._slopes[method, 1:] = np.log(every) - np.log(counts).mean()
        self._unseen[method, 1:] = (1 - yields[seen or counts.max()] / np.maximum(yields[1:], 1e-9)).clip(0, 1)
        slope = priors.CURVE_SLOPE if seen else priors.UNSEEN_CURVE_SLOPE
        return [priors.UNTRIED_LOOKUP, slope, priors.UNSEEN_POSITIONS]

    def _curve_design(self, methods: Ints, counts: Ints) -> Floats:
        """Return the columns of the design that belong to the methods' curves."""
        design = np.zeros((len(methods), len(self._spreads)))
        rows, first = np.arange(len(methods)), _TERMS * methods
        design[rows, first] = 1.0
        design[rows, first + 1] = self._slopes[methods, counts]
        design[rows, first + 2] = self._unseen[methods, counts]
        return design

    def _design(self, codes: Ints) -> tuple[Floats, Floats]:
        """Return each row's terms in units of their prior spreads, and the yield that its method's curve expects."""
        methods, counts = self.drafting.methods(codes), self.drafting.counts(codes)
        design = self._curve_design(methods, counts)
        # Each value of each knob has a term for every method, and each booted settings has one of its own.
        size, offsets = len(self.drafting.names), np.append(0, self._encoding.absent.cumsum())
        rows, columns = np.nonzero(codes < self._encoding.absent)
        design[rows, _TERMS * size + methods[rows] * offsets[-1] + offsets[columns] + codes[rows, columns]] = 1.0
        design[:, (_TERMS + offsets[-1]) * size :] = (codes[:, None] == self._codes).all(axis=-1)
        return design * self._spreads * (counts > 0)[:, None], self._yields[methods, counts] + FLOOR

    def _log_tokens(self, design: Floats, yields: Floats, counts: Ints) -> tuple[Floats, Floats]:
        """Return the log of tokens per step, and its gradient in the terms."""
        corrected = yields * np.exp(design @ self._terms.mean)
        tokens = np.clip(1 + corrected - FLOOR, 1, 1 + counts if self.drafting.count_columns else np.inf)
        return np.log(tokens), design * (corrected / tokens)[:, None]

    def _predict(self, codes: Ints) -> tuple[Floats, Floats]:
        return self._log_tokens(*self._design(codes), self.drafting.counts(codes))

    def mean(self, codes: Ints) -> Floats:
        return self._predict(codes)[0]

    def against(self, codes: Ints, anchor: Ints) -> tuple[Floats, Floats]:
        """Return the mean and standard deviation of each row's figure less that of the one row `anchor`."""
        logs, gradients = self._predict(np.vstack([anchor, codes]))
        apart = gradients[1:] - gradients[0]
        variances = ((apart @ self._terms.covariance) * apart).sum(axis=1)
        return logs[1:] - logs[0], np.sqrt(np.maximum(variances, 0.0))

    def shapes(self) -> list[Shape]:
        """Return the log of tokens per step along each token count knob, for a regression of a whole figure."""
        curves = slice(_TERMS * len(self.drafting.names))
        root = np.linalg.cholesky(self._terms.covariance[curves, curves])
        shapes = []
        for column, by_code in self.drafting.count_columns.items():
            counts = by_code.clip(0)
            methods = np.full(len(counts), self.drafting.method_of(column))
            design = self._curve_design(methods, counts) * self._spreads * (counts > 0)[:, None]
            logs, gradients = self._log_tokens(design, self._yields[methods, counts] + FLOOR, counts)
            shapes.append(Shape(column, logs, gradients[:, curves] @ root))
        return shapes


def _spread_of(knob: str, drafting: Drafting) -> float:
    """Return the prior spread of the effect of one value of `knob` on the log of the accepted tokens."""
    if knob == TOKENS:
        return 0.0
    if knob in drafting.raw_knobs:
        return priors.UNTRIED_LOOKUP
    return priors.DRAFTER_KNOB if knob.startswith(DRAFTER_PREFIX) or knob == "model" else priors.OTHER_KNOB_ON_DRAFTS


def _by_position(observed: Sequence[Drafts], seen: int, length: int) -> Floats:
    """Pool the share of drafts that goes on from each position, and extend the curve beyond the `seen` ones."""
    passed, reached = np.zeros((2, seen))
    for drafts in observed:
        steps = np.array([1.0, *drafts.positions[:seen]]) * drafts.steps.sum()
        passed[: len(steps) - 1] += steps[1:]
        reached[: len(steps) - 1] += steps[:-1]
    later = passed[1:].sum() / reached[1:].sum() if reached[1:].sum() else priors.ACCEPTANCE_DECAY
    rates = np.append(passed / np.maximum(reached, 1e-9), np.full(length - seen, later))
    curve: Floats = np.clip(rates, 1e-3, 1).cumprod()
    return curve


def _at_one_rate(accepted: Floats, counts: Ints, positions: Ints) -> Floats:
    """Return the geometric curve that yields `accepted` at `counts`, for an engine that reports no positions."""
    yields = (_RATES[:, None] ** positions).cumsum(axis=1)[:, counts - 1].sum(axis=1)
    rate = max(float(np.interp(accepted.sum(), yields, _RATES)), priors.ACCEPTANCE_DECAY)
    curve: Floats = np.full(len(positions), rate).cumprod()
    return curve
