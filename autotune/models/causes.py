"""Lists the possible causes of a fault. A cause is one condition on a knob, or two conditions together."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from autotune.models import priors
from autotune.models.encoding import Encoding
from autotune.models.memo import Bools, Floats, Ints
from autotune.space import PREFIX_CACHING

_MOST_CUTS = 4  # places at which a numeric knob may begin to fail


class Causes:
    """Every cause that the sound settings do not have, with a prior weight: about 1 for each value of a knob.

    A condition is one value, any value but the sound one, or a scale at or beyond some value.
    """

    def __init__(self, encoding: Encoding, sound: tuple[int, ...]) -> None:
        self._names = [knob.name for knob in encoding.knobs]
        conditions = [
            (column, meets, weight * _suspicion(encoding, column, meets, is_sound=meets[code]))
            for column, code in enumerate(sound)
            for meets, weight in _conditions(encoding, column, code)
        ]
        # Every knob's codes end to end, by the conditions that each meets. The last condition always holds, which
        # makes a pair of each single one.
        self._starts = np.append(0, (encoding.absent + 1).cumsum())
        self._table = np.zeros((self._starts[-1], len(conditions) + 1), dtype=bool)
        for index, (column, meets, _) in enumerate(conditions):
            self._table[self._starts[column] : self._starts[column + 1], index] = meets
        self.columns = np.array([column for column, _, _ in conditions] + [-1])
        weights = np.array([weight for _, _, weight in conditions] + [1.0])
        first, second = np.triu_indices(len(weights), 1)
        met = self._met(np.array([sound], dtype=np.intp))[0]
        kept = (self.columns[first] != self.columns[second]) & ~(met[first] & met[second])
        self.first, self.second = first[kept], second[kept]
        self.weights: Floats = weights[self.first] * weights[self.second]
        self.is_pair = pairs = self.columns[self.second] >= 0
        most = max(priors.MOST_PAIR_SHARE * self.weights[~pairs].sum(), 1e-9)
        self.weights[pairs] /= max(1.0, self.weights[pairs].sum() / most)

    def held(self, codes: Ints, which: Ints | slice = slice(None)) -> Bools:
        """Return which of the causes each row has."""
        met = self._met(codes)
        return met[:, self.first[which]] & met[:, self.second[which]]

    def scaled(self, factors: Mapping[str, float], default: float = 1.0) -> Floats:
        """Return for each cause the product of its knobs' factors."""
        by_column = np.array([*(factors.get(name, default) for name in self._names), 1.0])
        product: Floats = by_column[self.columns[self.first]] * by_column[self.columns[self.second]]
        return product

    def knobs_of(self, cause: int) -> set[int]:
        return {int(self.columns[self.first[cause]]), int(self.columns[self.second[cause]])} - {-1}

    def _met(self, codes: Ints) -> Bools:
        met: Bools = self._table[codes + self._starts[:-1]].any(axis=1)
        met[:, -1] = True
        return met


@functools.lru_cache(maxsize=8)
def causes_of(encoding: Encoding, sound: tuple[int, ...]) -> Causes:
    return Causes(encoding, sound)


def _suspicion(encoding: Encoding, column: int, meets: Bools, *, is_sound: bool) -> float:
    """Return a factor on a condition's weight. Prefix caching stays suspect, as half of many known faults."""
    if encoding.knobs[column].name == PREFIX_CACHING and meets[encoding.level(column, True)]:
        return 1.0
    return priors.SOUND_SHARE if is_sound else 1.0


def _conditions(encoding: Encoding, column: int, sound: int) -> Iterator[tuple[Bools, float]]:
    knob, ranks = encoding.knobs[column], encoding.ranks[column]
    size = len(knob.values)
    codes = np.arange(size + 1)
    at_one, from_one, below_one = priors.SCALE_WEIGHTS
    if size > 1:
        for code in range(size):
            yield codes == code, min(1.0, 2 / size) if ranks is None else at_one / size
    if ranks is not None:
        places = np.append(ranks, np.nan)
        cuts = np.unique(np.quantile(np.unique(ranks[ranks > 0]), np.linspace(0, 1, _MOST_CUTS), method="nearest"))
        for cut in cuts:
            yield places >= cut, from_one / len(cuts)
            yield places < cut, below_one / len(cuts)
    elif size != 2 and not knob.when and sound < size:
        yield codes != sound, priors.OTHER_VALUES_WEIGHT
