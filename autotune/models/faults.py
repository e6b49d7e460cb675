"""Predicts failures. A failure raises the odds of every cause that its settings have, and a success lowers them."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autotune.models import priors
from autotune.models.causes import Causes
from autotune.models.encoding import Encoding
from autotune.models.memo import Bools, Floats, Ints
from autotune.models.priors import FaultPrior
from autotune.records import Trial
from autotune.space import Settings

_NEGLIGIBLE = 1e-4  # a chance that is not worth the time to count
_SUSPECT = 0.3  # of the likeliest cause's chance, for a rival to be named beside it
_MOST_GROUPINGS = 8  # of the failures into families, that are kept


@dataclass(frozen=True, eq=False)
class _Family:
    """Failures with one cause: what their logs said, and the odds of each cause that they all have."""

    words: str | None
    odds: Floats
    unexplained: float

    @cached_property
    def shares(self) -> Floats:
        """The chance that each cause is theirs."""
        shares: Floats = self.odds / (self.odds.sum() + self.unexplained or 1.0)
        return shares


_Grouping = tuple[float, list[_Family]]  # its chance, and its families


def _with_failure(grouping: _Grouping, own: _Family, has: Bools, same_words: float) -> Iterator[_Grouping]:
    """Yield the ways to explain one more failure: by a family whose log said the same, or else by its `own` cause."""
    chance, families = grouping[0], list(grouping[1])
    for at, family in enumerate(grouping[1]):
        if family.words == own.words and (explains := float(family.shares @ has)):
            narrowed = replace(family, odds=family.odds * has, unexplained=0.0)
            yield chance * explains, [*families[:at], narrowed, *families[at + 1 :]]
            chance, families[at] = chance * (1 - explains), replace(family, odds=family.odds * ~has)
    yield chance * min(1.0, same_words * (own.odds.sum() + own.unexplained)), [*families, own]


class Faults:
    """A noisy-OR model of one way to fail. `passes` says how many tests each trial that passed is worth."""

    def __init__(
        self,
        encoding: Encoding,
        causes: Causes,
        prior: FaultPrior,
        failed: Sequence[Trial],
        passed: Sequence[Trial],
        passes: Sequence[float] | None = None,
    ) -> None:
        self._encoding, self._causes, self._failed = encoding, causes, failed
        self._codes = encoding.encode(trial.settings for trial in failed)
        self._held = causes.held(self._codes)
        tests = np.ones(len(passed)) if passes is None else np.array(passes, dtype=float)
        survived = tests @ causes.held(encoding.encode(trial.settings for trial in passed))
        odds = prior.odds * causes.weights * causes.scaled(prior.knobs) * np.where(causes.is_pair, prior.pairs, 1.0)
        self._escaped: Floats = prior.escape**survived
        odds = odds * self._escaped
        self._unseen = odds / (1 + odds)
        groupings = self._groupings(odds, prior)
        families = list(dict.fromkeys(family for _, members in groupings for family in members))
        self._shares = np.array([family.shares for family in families]).reshape(len(families), len(odds))
        self._weights = np.array([chance for chance, _ in groupings])
        self._members = np.array([[family in members for family in families] for _, members in groupings], dtype=float)

    def _groupings(self, odds: Floats, prior: FaultPrior) -> list[_Grouping]:
        """Return the likeliest ways to group the failures by their cause."""
        groupings: list[_Grouping] = [(1.0, [])]
        for trial, has in zip(self._failed, self._held, strict=True):
            blames = trial.settings.keys() & (trial.failure.blames if trial.failure else ())
            fits = has * (self._causes.scaled(dict.fromkeys(blames, 1.0), priors.UNBLAMED) if blames else 1.0)
            unexplained = priors.UNEXPLAINED * prior.odds * (priors.UNBLAMED if blames else 1.0)
            own = _Family(trial.cause, odds * fits, unexplained)
            ways = (way for grouping in groupings for way in _with_failure(grouping, own, has, prior.same_words))
            kept = heapq.nlargest(_MOST_GROUPINGS, ways, key=lambda way: way[0])
            total = sum(chance for chance, _ in kept)
            groupings = [(chance / total, families) for chance, families in kept if chance > _NEGLIGIBLE * total]
        return groupings

    def chance(self, codes: Ints) -> Floats:
        """Return the chance that each row fails in this way."""
        live = np.flatnonzero((self._unseen > _NEGLIGIBLE) | (self._shares > _NEGLIGIBLE).any(axis=0))
        held = self._causes.held(codes, live).astype(float)
        escapes_unseen = np.exp(held @ np.log1p(-self._unseen[live]))
        log_escapes = np.log((1 - held @ self._shares[:, live].T).clip(_NEGLIGIBLE, 1))
        escapes_families = np.exp(log_escapes @ self._members.T) @ self._weights
        chance: Floats = 1 - escapes_unseen * escapes_families
        return chance

    def explanations(self) -> list[tuple[Settings, list[Trial]]]:
        """Return values to avoid, with the failures that show it. Inseparable values are named together."""
        found: list[tuple[Settings, list[Trial]]] = []
        open_rows = np.ones(len(self._failed), dtype=bool)
        uncleared = (self._unseen + self._weights @ self._members @ self._shares) * (self._escaped == 1)
        for row, trial in enumerate(self._failed):
            if not open_rows[row]:
                continue
            chances = uncleared * self._held[row]
            suspects = np.flatnonzero(chances > _SUSPECT * chances.max(initial=0.0)).tolist()
            blamed = list(map(self._causes.knobs_of, suspects))
            smallest = [knobs for knobs in blamed if len(knobs) == 1] or blamed
            columns = sorted(set().union(*smallest) or range(len(self._encoding.knobs)))
            knobs = [self._encoding.knobs[column] for column in columns]
            names = {knob.name for knob in knobs} | {k.when[0] for k in knobs if k.when and k.active(trial.settings)}
            alike = (self._codes[:, columns] == self._codes[row, columns]).all(axis=1)
            values = {name: value for name, value in trial.settings.items() if name in names}
            found.append((values, [self._failed[at] for at in np.flatnonzero(alike).tolist()]))
            open_rows &= ~alike
        return found
