"""The smallest explanation of failures: one failure casts doubt on its family, and a later success clears it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.analysis.causes import Causes
from autotune.analysis.coding import Coding
from autotune.analysis.memo import Floats, Ints
from autotune.records import Trial
from autotune.space import Settings

_UNEXPLAINED = 0.002  # the chance of a failure that no value or pair explains
_ROUNDS = 8
_SUSPECT = 0.3  # of the likeliest cause's chance


class Faults:
    """One way to fail, as a noisy OR of causes, with each cause's chance found by belief propagation.

    `odds` are those that one untried value fails in this way, and `escape` is the chance that settings with a true
    cause pass all the same.
    """

    def __init__(
        self,
        coding: Coding,
        causes: Causes,
        failed: Sequence[Trial],
        passed: Sequence[Trial],
        *,
        odds: float,
        escape: float,
    ) -> None:
        self._coding, self._causes, self._failed = coding, causes, failed
        self._codes = coding.encode(trial.settings for trial in failed)
        self._held = causes.held(self._codes)
        self._passed = coding.encode(trial.settings for trial in passed)
        passes = causes.held(self._passed).sum(axis=0)
        self._cleared = passes > 0
        self._chances = self._posterior(odds * causes.weights * escape**passes)

    def chance(self, codes: Ints) -> Floats:
        """That each row fails in this way."""
        live = np.flatnonzero(self._chances > 2e-4)
        chance: Floats = -np.expm1(self._causes.held(codes, live) @ np.log1p(-self._chances[live]))
        return chance

    def explanations(self) -> list[tuple[Settings, list[Trial]]]:
        """Values to avoid, and the failures that show it. Values that cannot be told apart yet are named together."""
        found: list[tuple[Settings, list[Trial]]] = []
        open_rows = np.ones(len(self._failed), dtype=bool)
        for row, trial in enumerate(self._failed):
            if not open_rows[row]:
                continue
            chances = self._chances * (self._held[row] & ~self._cleared)
            suspects = np.flatnonzero(chances > _SUSPECT * chances.max(initial=0.0)).tolist()
            blamed = list(map(self._causes.knobs_of, suspects))
            smallest = [knobs for knobs in blamed if len(knobs) == 1] or blamed
            columns = sorted(set().union(*smallest) or range(len(self._coding.knobs)))
            knobs = [self._coding.knobs[column] for column in columns]
            names = {knob.name for knob in knobs} | {k.when[0] for k in knobs if k.when and k.active(trial.settings)}
            alike = (self._codes[:, columns] == self._codes[row, columns]).all(axis=1)
            values = {name: value for name, value in trial.settings.items() if name in names}
            found.append((values, [self._failed[at] for at in np.flatnonzero(alike).tolist()]))
            open_rows &= ~alike
        return found

    def _posterior(self, odds: Floats) -> Floats:
        suspects = np.flatnonzero(self._held.any(axis=0) & (odds > 1e-9))
        held, prior = self._held[:, suspects], np.log(odds[suspects])
        support = np.zeros(held.shape)  # what each failure adds to each cause's log odds
        for _ in range(_ROUNDS if len(suspects) else 0):
            innocent = -np.logaddexp(0, prior + support.sum(axis=0) - support) * held
            others = innocent.sum(axis=1, keepdims=True) - innocent
            support = (support - np.log1p(-(1 - _UNEXPLAINED) * np.exp(others)) * held) / 2
        odds = odds.copy()
        odds[suspects] = np.exp(np.minimum(prior + support.sum(axis=0), 12.0))
        return odds / (1 + odds)
