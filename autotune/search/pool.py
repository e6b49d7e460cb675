"""Draws candidate settings from a space that may be far too large to list."""

from __future__ import annotations

import numpy as np

from autotune.models.encoding import Encoding
from autotune.models.memo import Bools, Ints
from autotune.space import Space, Value, holds

_MOST_VALUES = 24  # of one knob, among one settings' neighbours


class Pool:
    """Makes rows of codes that the space allows. A knob that is absent from a row is given a value when it applies."""

    def __init__(self, space: Space, encoding: Encoding, rng: np.random.Generator) -> None:
        self._space, self._encoding, self._rng = space, encoding, rng
        alone = [exclusion.values for exclusion in space.exclusions if len(exclusion.values) == 1]
        self.choices = []
        for column, knob in enumerate(space.knobs):
            values = [value for value in knob.values if not any(holds({knob.name: value}, part) for part in alone)]
            self.choices.append(np.array([encoding.level(column, value) for value in values] or [0]))

    def random(self, count: int) -> Ints:
        return self._completed(np.tile(self._encoding.absent, (count, 1)))

    def neighbours(self, rows: Ints) -> Ints:
        """Return each row with one knob changed, in every way."""
        found = [rows]
        for column, choices in enumerate(self.choices):
            values = self._rng.permutation(choices)[:_MOST_VALUES]
            changed = np.repeat(rows, len(values), axis=0)
            changed[:, column] = np.tile(values, len(rows))
            found.append(changed)
        return self._completed(np.concatenate(found))

    def mutants(self, rows: Ints, count: int) -> Ints:
        """Return rows with a few knobs drawn afresh."""
        parents = rows[self._rng.integers(len(rows), size=count)]
        redrawn = self._rng.random(parents.shape) < min(0.5, 3 / max(1, len(self.choices)))
        return self._completed(np.where(redrawn, self._encoding.absent, parents))

    def _completed(self, rows: Ints) -> Ints:
        rows[:, len(self.choices) :] = self._encoding.absent[len(self.choices) :]
        for column, (knob, choices) in enumerate(zip(self._space.knobs, self.choices, strict=True)):
            usable = np.zeros(self._encoding.absent[column] + 1, dtype=bool)
            usable[choices] = True
            drawn = choices[self._rng.integers(len(choices), size=len(rows))]
            codes = np.where(usable[rows[:, column]], rows[:, column], drawn)
            applies = self._has(rows, *knob.when) if knob.when else True
            rows[:, column] = np.where(applies, codes, self._encoding.absent[column])
        allowed = np.ones(len(rows), dtype=bool)
        for exclusion in self._space.exclusions:
            allowed &= ~np.all([self._has(rows, name, value) for name, value in exclusion.values.items()], axis=0)
        return rows[allowed]

    def _has(self, rows: Ints, name: str, value: Value) -> Bools:
        has = np.zeros(len(rows), dtype=bool)
        for column, knob in enumerate(self._space.knobs):
            if knob.name == name and (code := self._encoding.level(column, value)) < self._encoding.absent[column]:
                has |= rows[:, column] == code
        return has


def distinct(rows: Ints, known: Ints) -> Ints:
    """Return the rows that are not among `known`, each once, in their order."""
    seen = {row.tobytes() for row in known}
    firsts = {row.tobytes(): at for at, row in enumerate(rows)}
    return rows[[at for name, at in firsts.items() if name not in seen]]
