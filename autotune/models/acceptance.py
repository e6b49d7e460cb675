"""Tokens per step: how much of its drafts a method gets accepted on the owner's text.

Its noise is the text's and not the boot's, so every boot of a method is pooled. A curve by position gives each token
count's yield, and a linear mixed model corrects it for the conversations that each method happened to get.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.models import priors
from autotune.models.encoding import DRAFTER_PREFIX, Encoding
from autotune.models.memo import Floats, Ints
from autotune.models.speculation import token_count
from autotune.space import METHOD, NO_SPECULATION, TOKENS, Settings

_FLOOR = 0.1  # added to the tokens that a step gains, so that none at all has a logarithm
_USUAL_COUNT = 4  # stands in where the space does not say how many tokens are drafted
_RATES = np.linspace(0.0, 1.0, 101)
_TERMS = 3  # for each method: its level, its tilt over the counts, and its positions that no boot has shown


@dataclass(frozen=True)
class Drafts:
    """One boot's drafting: for each conversation its number, tokens and steps, and the acceptance by position."""

    settings: Settings
    conversations: Ints
    tokens: Floats
    steps: Floats
    positions: tuple[float, ...]


class Drafting:
    """Which method each row has, and how many tokens it drafts."""

    def __init__(self, encoding: Encoding) -> None:
        names = [knob.name for knob in encoding.knobs]
        self._column = names.index(METHOD) if METHOD in names else None
        # A space without the knob has one method, whatever the recipe runs.
        values = ("",) if self._column is None else (*encoding.knobs[self._column].values, NO_SPECULATION)
        self.names = [str(value) for value in values]
        self._drafts = np.array([name != NO_SPECULATION for name in self.names])
        self.count_columns = {
            column: np.array([*(_count(value) for value in knob.values), -1])
            for column, knob in enumerate(encoding.knobs)
            if knob.name == TOKENS
        }
        self.longest = max([_USUAL_COUNT, *(int(counts.max()) for counts in self.count_columns.values())])

    def methods(self, codes: Ints) -> Ints:
        return np.zeros(len(codes), dtype=np.intp) if self._column is None else codes[:, self._column]

    def counts(self, codes: Ints) -> Ints:
        """0 for a row that does not speculate."""
        counts = np.full(len(codes), _USUAL_COUNT)
        for column, by_code in self.count_columns.items():
            stated = by_code[codes[:, column]]
            counts = np.where(stated >= 0, stated, counts)
        drafted: Ints = counts * self._drafts[self.methods(codes)]
        return drafted


def _count(value: object) -> int:
    count = token_count(str(value))
    return _USUAL_COUNT if count is None else count


class Acceptance:
    """The log of tokens per step, for any settings."""

    def __init__(self, encoding: Encoding, boots: Sequence[Drafts]) -> None:
        self._encoding, self.drafting = encoding, Drafting(encoding)
        codes = encoding.encode(boot.settings for boot in boots)
        methods, counts = self.drafting.methods(codes), self.drafting.counts(codes)
        size = len(self.drafting.names)
        self._yields, self._tilts, self._unseen = np.zeros((3, size, self.drafting.longest + 1))
        spreads = []
        for method in range(size):
            own = np.flatnonzero((methods == method) & (counts > 0))
            spreads += self._draw_curve(method, [boots[at] for at in own.tolist()], counts[own])
        for knob in encoding.knobs:
            of_drafter = knob.name.startswith(DRAFTER_PREFIX) or knob.name == "model"
            spread = priors.DRAFTER_KNOB if of_drafter else priors.OTHER_KNOB_ON_ACCEPTANCE
            spreads += [0.0 if knob.name == TOKENS else spread] * len(knob.values)
        self._spreads = np.array(spreads)
        self._fit([boot for boot, count in zip(boots, counts, strict=True) if count], codes[counts > 0])

    def _draw_curve(self, method: int, boots: Sequence[Drafts], counts: Ints) -> list[float]:
        """Set the method's expected yield at each count, and return the spreads of its terms."""
        every, lookup = np.arange(self.drafting.longest + 1), "ngram" in self.drafting.names[method]
        if not boots:
            first = priors.LOOKUP_FIRST_ACCEPTANCE if lookup else priors.FIRST_ACCEPTANCE
            self._yields[method, 1:] = (first * priors.ACCEPTANCE_DECAY ** every[:-1]).cumsum()
            self._tilts[method, 1:] = np.log(every[1:] / _USUAL_COUNT)
            return [priors.UNTRIED_LOOKUP if lookup else priors.UNTRIED_METHOD, priors.UNSEEN_CURVE_TILT, 0.0]
        gained = np.array([max(0.0, boot.tokens.sum() / boot.steps.sum() - 1) for boot in boots])
        seen = min(max(len(boot.positions) for boot in boots), self.drafting.longest)
        curve = _by_position(boots, seen, every[1:]) if seen else _at_one_rate(gained, counts, every[1:])
        yields = np.append(0.0, curve.cumsum())
        # An n-gram drafter's positions are of the steps in which it drafted at all.
        self._yields[method] = yields * gained.sum() / max(yields[counts].sum(), 1e-9)
        self._tilts[method, 1:] = np.log(every[1:]) - np.log(counts).mean()
        self._unseen[method, 1:] = (1 - yields[seen or counts.max()] / np.maximum(yields[1:], 1e-9)).clip(0, 1)
        tilt = priors.CURVE_TILT if seen else priors.UNSEEN_CURVE_TILT
        return [priors.UNTRIED_LOOKUP, tilt, priors.UNSEEN_POSITIONS]

    def _design(self, codes: Ints) -> tuple[Floats, Floats]:
        """Each row's terms in units of their prior spreads, and its yield before them."""
        methods, counts = self.drafting.methods(codes), self.drafting.counts(codes)
        rows, design = np.arange(len(codes)), np.zeros((len(codes), len(self._spreads)))
        for term, values in enumerate(
            (np.ones(len(codes)), self._tilts[methods, counts], self._unseen[methods, counts])
        ):
            design[rows, _TERMS * methods + term] = values
        starts = _TERMS * len(self.drafting.names) + np.append(0, self._encoding.absent.cumsum())
        rows, columns = np.nonzero(codes < self._encoding.absent)
        design[rows, starts[columns] + codes[rows, columns]] = 1.0
        return design * self._spreads * (counts > 0)[:, None], self._yields[methods, counts] + _FLOOR

    def _fit(self, boots: Sequence[Drafts], codes: Ints) -> None:
        """Generalised least squares, with each conversation's ease as a random effect."""
        self._terms, self._covariance = np.zeros(len(self._spreads)), np.eye(len(self._spreads))
        if not boots:
            return
        owners = np.repeat(np.arange(len(boots)), [len(boot.tokens) for boot in boots])
        design, yields = (part[owners] for part in self._design(codes))
        tokens, steps = (np.concatenate([getattr(boot, name) for boot in boots]) for name in ("tokens", "steps"))
        misses = np.log((np.maximum(tokens / steps - 1, 0.0) + _FLOOR) / yields)
        _, texts = np.unique(np.concatenate([boot.conversations for boot in boots]), return_inverse=True)
        members = (texts == np.arange(texts.max() + 1)[:, None]).astype(float)
        luck = priors.TEXT_LUCK**2
        for _ in range(2):
            weights = tokens / priors.TEXT_LUCK_TOKENS / luck
            shrinkage = 1 / (members @ weights + priors.CONVERSATION_EASE**-2)
            sums = members @ (design * weights[:, None])
            pulls = design.T * weights - (sums.T * shrinkage) @ (members * weights)
            self._covariance = np.linalg.inv(pulls @ design + np.eye(len(self._spreads)))
            self._terms = self._covariance @ pulls @ misses
            left = misses - design @ self._terms
            ease = shrinkage * (members @ (weights * left))
            squares = luck * weights @ (left - ease[texts]) ** 2
            freedom = len(left) - shrinkage @ (members @ weights)
            luck = (squares + priors.TEXT_LUCK_WEIGHT * priors.TEXT_LUCK**2) / (freedom + priors.TEXT_LUCK_WEIGHT)

    def _predict(self, codes: Ints) -> tuple[Floats, Floats]:
        """The log of tokens per step, and its gradient in the terms."""
        design, yields = self._design(codes)
        raised = yields * np.exp(design @ self._terms)
        most = 1 + self.drafting.counts(codes) if self.drafting.count_columns else np.inf
        tokens = np.clip(1 + raised - _FLOOR, 1, most)
        return np.log(tokens), design * (raised / tokens)[:, None]

    def mean(self, codes: Ints) -> Floats:
        return self._predict(codes)[0]

    def against(self, codes: Ints, anchor: Ints) -> tuple[Floats, Floats]:
        """Mean and standard deviation of each row's figure less that of the one row `anchor`."""
        logs, gradients = self._predict(np.vstack([anchor, codes]))
        apart = gradients[1:] - gradients[0]
        return logs[1:] - logs[0], np.sqrt(np.maximum(((apart @ self._covariance) * apart).sum(axis=1), 0.0))


def _by_position(boots: Sequence[Drafts], seen: int, positions: Ints) -> Floats:
    """Pooled as the share that goes on from each position, since boots with longer drafts had other conversations."""
    passed, reached = np.zeros((2, seen))
    for boot in boots:
        shares = np.array([1.0, *boot.positions[:seen]]) * boot.steps.sum()
        passed[: len(shares) - 1] += shares[1:]
        reached[: len(shares) - 1] += shares[:-1]
    later = passed[1:].sum() / reached[1:].sum() if reached[1:].sum() else priors.ACCEPTANCE_DECAY
    rates = np.append(passed / np.maximum(reached, 1e-9), np.full(len(positions) - seen, later))
    curve: Floats = np.clip(rates, 1e-3, 1).cumprod()
    return curve


def _at_one_rate(gained: Floats, counts: Ints, positions: Ints) -> Floats:
    """Without positions: the curve on which each token is as likely to follow the last, and that yields as much."""
    yields = (_RATES[:, None] ** positions).cumsum(axis=1)[:, counts - 1].sum(axis=1)
    rate = max(float(np.interp(gained.sum(), yields, _RATES)), priors.ACCEPTANCE_DECAY)
    curve: Floats = np.full(len(positions), rate).cumprod()
    return curve
