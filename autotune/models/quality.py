"""Quality on paired items: each item's mean over its passes, against the same item of the reference."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from autotune.models import priors
from autotune.models.figures import Noise, t95
from autotune.models.interval import Interval
from autotune.models.memo import Floats, per_record
from autotune.records import Item, Suite, Trial

_PASS, _FAIL = 75.0, 25.0  # either side of a partial mark


@dataclass(frozen=True)
class Scores:
    """Runs of a suite's items, summed by item on the scale on which the suite averages."""

    suite: Suite
    runs: Floats
    sums: Floats
    squares: Floats
    failures: Floats
    attempts: Floats  # runs, and those that gave nothing to score

    @classmethod
    def of_items(cls, suite: Suite, items: Iterable[Item]) -> Scores:
        places = _places(suite)
        known = [item for item in items if item.name in places]
        where = np.array([places[item.name] for item in known], dtype=np.intp)
        points = np.array([item.score for item in known], dtype=float)
        scored = ~np.isnan(points)
        values = np.where(scored, _scaled(suite, points), 0.0)
        columns = (scored, values, values**2, points < _FAIL, np.ones(len(known)))
        return cls(suite, *(np.bincount(where, column, len(suite.items)).astype(float) for column in columns))

    @classmethod
    def of_trials(cls, suite: Suite, trials: Iterable[Trial]) -> Scores:
        total = cls(suite, *np.zeros((5, len(suite.items))))
        for trial in trials:
            if trial.items:
                kept = _kept(trial)
                if suite.items not in kept:
                    kept[suite.items] = cls.of_items(suite, trial.items)
                total += kept[suite.items]
        return total

    def __add__(self, other: Scores) -> Scores:
        return Scores(
            self.suite,
            self.runs + other.runs,
            self.sums + other.sums,
            self.squares + other.squares,
            self.failures + other.failures,
            self.attempts + other.attempts,
        )

    @property
    def means(self) -> Floats:
        return self.sums / np.maximum(self.runs, 1)

    @property
    def passes(self) -> float:
        return float(self.attempts.mean()) if len(self.attempts) else 0.0

    @property
    def quality(self) -> float | None:
        """The score from 0 to 100, over the items that were scored."""
        return _points(self.suite, float(self.means[self.runs > 0].mean())) if self.runs.any() else None

    @property
    def repeat_noise(self) -> Noise:
        """The variance between runs of one item."""
        freedom = int(np.maximum(self.runs - 1, 0).sum())
        return Noise(max(0.0, float((self.squares - self.sums * self.means).sum())) / max(freedom, 1), freedom)


@dataclass(frozen=True)
class Paired:
    """The loss of one settings against the reference, in points."""

    loss: Interval
    error: float  # the standard error of the loss
    items: int
    coverage: float  # the share of the reference's items that were compared


def paired(scores: Scores, reference: Scores) -> Paired | None:
    """Compare two settings item by item. Returns None if they have no scored item in common."""
    shared = (scores.runs > 0) & (reference.runs > 0)
    if not (count := int(shared.sum())):
        return None
    suite, level = scores.suite, float(reference.means[shared].mean())
    deficits = (reference.means - scores.means)[shared]
    deficit = float(deficits.mean())
    squares = float(((deficits - deficit) ** 2).sum()) + (0.0 if suite.geometric else priors.UNSEEN_FLIP**2)
    variance = squares / max(count - 1, 1)
    error = math.sqrt(variance / count)

    def lost(amount: float) -> float:
        return _points(suite, level) - min(100.0, max(0.0, _points(suite, level - amount)))

    margin = t95(count - 1) * error
    loss = Interval(lost(deficit), lost(deficit - margin), lost(deficit + margin)) if count > 1 else None
    coverage = count / int((reference.runs > 0).sum())
    return Paired(loss or Interval(lost(deficit)), error, count, coverage)


def safety_failures(scores: Scores, reference: Scores) -> dict[str, tuple[int, int]]:
    """Count the failures and runs of each safety-critical item that `scores` mostly fails, and the reference never."""
    places, found = _places(scores.suite), {}
    for name in scores.suite.safety_critical:
        at = places.get(name)
        if at is None or not reference.runs[at] or reference.failures[at]:
            continue
        failures, runs = int(scores.failures[at]), int(scores.runs[at])
        if _points(scores.suite, reference.means[at]) >= _PASS and failures and 2 * failures >= runs:
            found[name] = failures, runs
    return found


@per_record
def _places(suite: Suite) -> dict[str, int]:
    return {name: place for place, name in enumerate(suite.items)}


@per_record
def _kept(_trial: Trial) -> dict[tuple[str, ...], Scores]:
    return {}


def _scaled(suite: Suite, points: Floats) -> Floats:
    """Put scores on the scale on which the suite averages. For a geometric suite that is 100 times the logarithm."""
    return 100 * np.log(np.maximum(points, 1e-9) / 100) if suite.geometric else points


def _points(suite: Suite, value: float) -> float:
    return 100 * math.exp(min(value / 100, 1.0)) if suite.geometric else value
