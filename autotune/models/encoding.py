"""Settings as rows of small integers, and how alike two values of a knob are expected to behave."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from autotune.models import priors
from autotune.models.memo import Floats, Ints
from autotune.records import Study
from autotune.space import METHOD, NO_SPECULATION, TOKENS, Knob, Settings, Value, same

DRAFTER_PREFIX = "speculative."


class Encoding:
    """One column for each knob. A code is the index of a value; the one past the last means that the knob is absent."""

    def __init__(self, knobs: tuple[Knob, ...]) -> None:
        self.knobs = knobs
        self.absent = np.array([len(knob.values) for knob in knobs], dtype=np.intp)
        self.ranks = tuple(_ranks(knob) for knob in knobs)
        self.likeness = tuple(_likeness(knob, ranks) for knob, ranks in zip(knobs, self.ranks, strict=True))
        self._rows: dict[str, list[int]] = {}
        self._levels = [{_identity(value): code for code, value in enumerate(knob.values)} for knob in knobs]

    def encode(self, many: Iterable[Settings]) -> Ints:
        rows = [self._known_row(repr(settings), settings) for settings in many]
        return np.array(rows, dtype=np.intp).reshape(len(rows), len(self.knobs))

    def decode(self, row: Ints) -> Settings:
        return {k.name: k.values[code] for k, code in zip(self.knobs, row, strict=True) if code < len(k.values)}

    def level(self, column: int, value: Value) -> int:
        return self._levels[column].get(_identity(value), len(self.knobs[column].values))

    def _known_row(self, spelling: str, settings: Settings) -> list[int]:
        if spelling not in self._rows:
            self._rows[spelling] = self._row(settings)
        return self._rows[spelling]

    def _row(self, settings: Settings) -> list[int]:
        return [
            self.level(column, settings[knob.name])
            if knob.name in settings and knob.active(settings)
            else len(knob.values)
            for column, knob in enumerate(self.knobs)
        ]


def encoding_of(study: Study) -> Encoding:
    """Encode the space's knobs, widened by the values that the search may add and that other trials have."""
    knobs = [replace(knob, values=knob.values + knob.beyond) for knob in study.space.knobs]
    for settings in (study.plain or {}, *study.tries):
        for name, value in settings.items():
            column = next((i for i, knob in enumerate(knobs) if knob.name == name and knob.active(settings)), None)
            if column is None:
                of_method = METHOD in settings and (name == TOKENS or name.startswith(DRAFTER_PREFIX))
                knobs.append(Knob(name, (value,), (METHOD, settings[METHOD]) if of_method else None))
            elif not any(same(value, known) for known in knobs[column].values):
                knobs[column] = replace(knobs[column], values=(*knobs[column].values, value))
    return _shared(tuple(knobs), repr(knobs))


@functools.lru_cache(maxsize=8)
def _shared(knobs: tuple[Knob, ...], _spelling: str) -> Encoding:
    """Cache encodings. The spelling is part of the key because `true` and 1 hash alike."""
    return Encoding(knobs)


def _identity(value: Value) -> tuple[Value, bool]:
    return value, isinstance(value, bool)


def _ranks(knob: Knob) -> Floats | None:
    """Return each value's rank from 0 to 1, with NaN for one that is no number; None unless the knob is numeric."""
    numbers = sorted(v for v in knob.values if isinstance(v, int | float) and not isinstance(v, bool))
    if len(numbers) < 3:
        return None
    place: dict[Value, float] = {value: index / (len(numbers) - 1) for index, value in enumerate(numbers)}
    return np.array([place.get(value, np.nan) for value in knob.values])


def _likeness(knob: Knob, ranks: Floats | None) -> Floats:
    """Return the prior covariance of the effects of a knob's codes, centred so that they carry no overall level."""
    size = len(knob.values)
    table = np.eye(size + 1)
    if ranks is not None:
        own = min(0.5, 1.5 / size)  # the fewer the values, the further apart they lie, and the more each is its own
        near = np.nan_to_num(np.exp(-0.5 * ((ranks[:, None] - ranks) / priors.SCALE_REACH) ** 2))
        table[:size, :size] = np.maximum((1 - own) * near, np.eye(size))
    elif knob.name == METHOD:
        drafts = np.array([value != NO_SPECULATION for value in knob.values])
        table[:size, :size] = np.maximum(priors.METHOD_LIKENESS * np.outer(drafts, drafts), np.eye(size))
    centring = np.eye(size + 1)
    centring[:, :size] -= 1 / size
    if knob.when:
        centring[size] = 0
    return centring @ table @ centring.T
