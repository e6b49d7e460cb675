"""Answers those comparisons between settings that the trials bear on.

A regression answers every question, from its prior if need be. Only those that the trials bear on are passed on.
The search shrinks effects toward nothing, which suits choosing a boot but makes intervals miss large effects, so the
same regression is fitted again here with each value's own effect left free.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.models.encoding import Encoding
from autotune.models.figures import t95
from autotune.models.interval import Z95, Interval
from autotune.models.memo import Floats, Ints
from autotune.models.priors import Prior
from autotune.models.regression import Fit, Observations, Shape
from autotune.records import Study, Trial
from autotune.space import Settings, holds, key_of

_TOLERANCE = 1e-6
_MOST_CONTEXTS = 12
_PRIOR_FREEDOM = 3  # boots that the prior on the noise is worth
_KNOWN_NOISE_FREEDOM = 10  # not infinite, since the fit may rescale even the noise that it is given


@dataclass(frozen=True)
class Change:
    """`values` in place of `instead_of`. Both name the branch, if it is a branch that the baseline is not on."""

    values: Settings
    instead_of: Settings

    @classmethod
    def joint(cls, changes: Sequence[Change]) -> Change:
        return cls(
            {name: value for change in changes for name, value in change.values.items()},
            {name: value for change in changes for name, value in change.instead_of.items()},
        )

    def undone(self, settings: Settings, study: Study) -> Settings:
        """Return `settings` without this change. The baseline's method comes back with its token count."""
        moved = {name for name, value in self.instead_of.items() if not holds(settings, {name: value})}
        branch = {knob.name for knob in study.space.knobs if knob.when and knob.when[0] in moved}
        return {
            **{name: value for name, value in settings.items() if name not in branch},
            **{name: value for name, value in study.baseline.items() if name in branch},
            **self.instead_of,
        }


class Contrasts:
    """One figure's regression, with the trials that it was fitted to."""

    def __init__(
        self, study: Study, fit: Fit, trials: Iterable[Trial], boots: Callable[[Settings], bool], *, noise_known: bool
    ) -> None:
        self._study, self._fit, self._boots = study, fit, boots
        self._ran = {key_of(trial.settings): trial.settings for trial in trials}
        self._offsets = np.concatenate([[0], np.cumsum(fit.encoding.absent + 1)])
        hosts = np.eye(int(fit.seen.hosts.max()) + 1)[fit.seen.hosts]
        design = np.hstack([self._indicators(fit.seen.codes), hosts])
        columns, sizes, rows = np.linalg.svd(design, full_matrices=False)
        self._column_space, self._row_space = columns[:, sizes > _TOLERANCE], rows[sizes > _TOLERANCE]
        freedom = len(design) - len(self._row_space) + _PRIOR_FREEDOM
        self._widening = t95(_KNOWN_NOISE_FREEDOM if noise_known else freedom) / Z95

    def contrast(self, terms: Sequence[tuple[float, Settings]]) -> Interval:
        """Return the regression's contrast, widened for how few boots its noise was learned from."""
        found = self._fit.contrast(terms)
        margin = self._widening * ((found.high or 0.0) - found.estimate)
        return Interval(found.estimate, found.estimate - margin, found.estimate + margin)

    def contexts(self, change: Change) -> list[Settings]:
        """Return the settings that ran with `change`."""
        return [settings for settings in self._ran.values() if holds(settings, change.values)]

    def effect(self, change: Change, contexts: Sequence[Settings]) -> Interval | None:
        """Return what `change` does, averaged over `contexts`, or over those that also ran without it if any did."""
        pairs = [(settings, change.undone(settings, self._study)) for settings in contexts]
        pairs = [pair for pair in pairs if self._boots(pair[1]) and self.can_tell_apart(*pair)]
        matched = [pair for pair in pairs if key_of(pair[1]) in self._ran]
        if not (pairs := (matched or pairs)[:_MOST_CONTEXTS]):
            return None
        share = 1 / len(pairs)
        return self.contrast([term for one, other in pairs for term in ((share, one), (-share, other))])

    def interaction(self, one: Change, other: Change) -> Interval | None:
        """Return what two changes do together beyond their own effects, where most of the four corners ran."""
        both = Change.joint([one, other])
        squares = [
            (settings, *(change.undone(settings, self._study) for change in (one, other, both)))
            for settings in self.contexts(both)
        ]
        squares = [square for square in squares if all(map(self._boots, square))]
        if not squares or not self._varied_apart(both):
            return None
        best = max(squares, key=lambda square: sum(key_of(corner) in self._ran for corner in square))
        return self.contrast(list(zip((1, -1, -1, 1), best, strict=True)))

    def can_tell_apart(self, one: Settings, other: Settings) -> bool:
        """Tell whether least squares on each value and each host would determine the difference."""
        first, second = self._indicators(self._fit.encoding.encode([one, other]))
        difference = np.zeros(self._row_space.shape[1])
        difference[: len(first)] = first - second
        return _lies_in(difference, self._row_space)

    def _varied_apart(self, both: Change) -> bool:
        """Tell whether having both changes says something about a trial that its single values and host do not."""
        together = [holds(self._fit.encoding.decode(row), both.values) for row in self._fit.seen.codes]
        return not _lies_in(np.array(together, dtype=float), self._column_space.T)

    def _indicators(self, codes: Ints) -> Floats:
        table = np.zeros((len(codes), self._offsets[-1]))
        np.put_along_axis(table, codes + self._offsets[:-1], 1.0, axis=1)
        return table


def unshrunk(encoding: Encoding, seen: Observations, prior: Prior, shapes: Sequence[Shape] = ()) -> Fit:
    """Fit a regression in which any value may explain the whole range of the figure, unless its knob has a shape."""
    room = float(np.ptp(seen.values)) + prior.effect
    shaped = {shape.column for shape in shapes}
    sizes = {column: len(knob.values) + 1 for column, knob in enumerate(encoding.knobs) if column not in shaped}
    start = max((shape.factors.shape[1] for shape in shapes), default=0)
    width = start + sum(sizes.values())
    widened = [replace(s, factors=np.pad(s.factors, ((0, 0), (0, width - s.factors.shape[1])))) for s in shapes]
    for column, size in sizes.items():
        widened.append(Shape(column, np.zeros(size), room * np.eye(size, width, start)))
        start += size
    return Fit(encoding, seen, prior, widened)


def _lies_in(vector: Floats, orthonormal_rows: Floats) -> bool:
    return bool(np.abs(vector - vector @ orthonormal_rows.T @ orthonormal_rows).max() < _TOLERANCE)


def independent_pairs(changes: Sequence[Change]) -> Iterable[tuple[Change, Change]]:
    """Return the pairs of changes that touch no knob in common."""
    return (pair for pair in itertools.combinations(changes, 2) if not pair[0].values.keys() & pair[1].values.keys())
