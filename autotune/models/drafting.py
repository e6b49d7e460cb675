"""Which speculative method and token count a row of codes has, and what drafting adds to the time of a step."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from autotune.models import priors
from autotune.models.encoding import Encoding
from autotune.models.memo import Floats, Ints
from autotune.models.regression import Shape
from autotune.space import METHOD, NO_SPECULATION, RECIPE, TOKENS, Value

USUAL_COUNT = 4  # stands in where the space does not say how many tokens are drafted
_LONGEST_DRAFT = 256
_DRAFTING_FLAG = re.compile(r"(-|env\.).*(spec|draft|ngram|mtp|eagle)", re.IGNORECASE)
_COST_GRID = np.linspace(-3, 3, 19)  # in prior spreads
_OTHER_KNOBS = 0.06  # their effect on step time counts as noise while the cost of drafting is first located


class Drafting:
    """Reads each row's method and token count. A space without the method knob has one method, the recipe's own."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        names = [knob.name for knob in encoding.knobs]
        # These may change the drafts in any way, even where the named method is `none`.
        self.raw_knobs = {name for name in names if name == RECIPE or _DRAFTING_FLAG.match(name)}
        self._column = names.index(METHOD) if METHOD in names else None
        values = ("",) if self._column is None else (*encoding.knobs[self._column].values, NO_SPECULATION)
        self.names = [str(value) for value in values]
        self._drafts = np.array([name != NO_SPECULATION or bool(self.raw_knobs) for name in self.names])
        # For each token count knob, the count that each of its codes stands for; -1 where the knob is absent.
        self.count_columns = {
            column: np.array([*map(_count, knob.values), -1])
            for column, knob in enumerate(encoding.knobs)
            if knob.name == TOKENS
        }
        self.longest = max([USUAL_COUNT, *(int(counts.max()) for counts in self.count_columns.values())])

    def methods(self, codes: Ints) -> Ints:
        return np.zeros(len(codes), dtype=np.intp) if self._column is None else codes[:, self._column]

    def method_of(self, count_column: int) -> int:
        """Return the method to which a token count knob belongs."""
        when = self._encoding.knobs[count_column].when
        return 0 if self._column is None or when is None else self._encoding.level(self._column, when[1])

    def counts(self, codes: Ints) -> Ints:
        """Return how many tokens each row drafts, which is 0 if it does not speculate."""
        counts = np.full(len(codes), USUAL_COUNT)
        for column, by_code in self.count_columns.items():
            stated = by_code[codes[:, column]]
            counts = np.where(stated >= 0, stated, counts)
        drafted: Ints = counts * self._drafts[self.methods(codes)]
        return drafted

    def cost_shapes(self, codes: Ints, log_steps: Floats) -> list[Shape]:
        """Return the log step time along each token count knob, given the step times of the rows `codes`.

        A step that drafts k tokens takes 1 + fixed + k x per_token plain ones. That is not linear in the two costs, so
        it is linearised at their posterior mean, and the regression moves them from there.
        """
        cost_priors = (priors.DRAFT_COST, priors.TOKEN_COST)
        medians, spreads = np.array([(prior.median, prior.spread) for prior in cost_priors]).T
        counts, shapes = self.counts(codes), []
        for place, (column, by_code) in enumerate(self.count_columns.items()):
            own = (by_code[codes[:, column]] > 0) & (counts > 0)
            deviations = _likeliest_costs(log_steps[own], counts[own], log_steps[counts == 0])
            fixed, per_token = medians * np.exp(spreads * deviations)
            parts = np.column_stack([fixed * (by_code > 0), per_token * by_code.clip(0)])
            slopes = parts * spreads / (1 + parts.sum(axis=1, keepdims=True))
            factors = np.zeros((len(by_code), 2 * len(self.count_columns)))
            factors[:, 2 * place : 2 * place + 2] = slopes
            shapes.append(Shape(column, np.log1p(parts.sum(axis=1)) - slopes @ deviations, factors))
        return shapes


def speed_shapes(yields: Sequence[Shape], costs: Sequence[Shape], scale: float = 1.0) -> list[Shape]:
    """Return `scale` times the log decode speed along each token count knob: tokens per step over step time."""
    return [
        Shape(gain.column, scale * (gain.mean - cost.mean), scale * np.hstack([gain.factors, -cost.factors]))
        for gain, cost in zip(yields, costs, strict=True)
    ]


def _count(value: Value) -> int:
    return min(int(str(value)), _LONGEST_DRAFT) if str(value).isdecimal() else USUAL_COUNT


def _likeliest_costs(log_steps: Floats, counts: Ints, plain_log_steps: Floats) -> Floats:
    """Return the posterior mean of the fixed and the per-token cost on a grid, each in spreads from its median."""
    fixed, per_token = (p.median * np.exp(p.spread * _COST_GRID) for p in (priors.DRAFT_COST, priors.TOKEN_COST))
    # With the right costs, every boot implies the same plain step.
    implied = log_steps - np.log1p(fixed[:, None, None] + per_token[:, None] * counts)
    plain = np.broadcast_to(plain_log_steps, (*implied.shape[:2], len(plain_log_steps)))
    implied = np.concatenate([implied, plain], axis=-1)
    misfit = implied.var(axis=-1) * implied.shape[-1] if implied.size else 0.0
    log_weights = -(_COST_GRID[:, None] ** 2 + _COST_GRID**2) / 2 - misfit / (2 * _OTHER_KNOBS**2)
    weights = np.exp(log_weights - log_weights.max())
    means: Floats = np.array([weights.sum(axis=1) @ _COST_GRID, weights.sum(axis=0) @ _COST_GRID]) / weights.sum()
    return means
