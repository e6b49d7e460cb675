"""Predicts failures. A failure raises the odds of every cause that its settings have, and a success lowers them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.models import priors
from autotune.models.causes import Causes
from autotune.models.encoding import Encoding
from autotune.models.memo import Floats, Ints
from autotune.models.priors import FaultPrior
from autotune.records import Trial
from autotune.space import Settings

_NEGLIGIBLE = 1e-4  # a chance that is not worth the time to count
_SUSPECT = 0.3  # of the likeliest cause's chance, for a rival to be named beside it


@dataclass
class _Family:
    """Failures with one cause: what their logs said, and the odds of each cause that they all have."""

    words: str | None
    odds: Floats
    unexplained: float
    weight: float = 1.0  # the chance that these failures do have one cause

    @property
    def shares(self) -> Floats:
        """The chance that each cause is theirs."""
        shares: Floats = self.weight * self.odds / (self.odds.sum() + self.unexplained)
        return shares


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
        shares = [family.shares for family in self._families(odds, prior)]
        self._shares = np.array(shares).reshape(len(shares), len(odds))

    def _families(self, odds: Floats, prior: FaultPrior) -> list[_Family]:
        """Group the failures. Each joins a family whose log said the same, as far as that explains it better."""
        families: list[_Family] = []
        for trial, has in zip(self._failed, self._held, strict=True):
            blames = trial.settings.keys() & (trial.failure.blames if trial.failure else ())
            fits = has * (self._causes.scaled(dict.fromkeys(blames, 1.0), priors.UNBLAMED) if blames else 1.0)
            own = _Family(
                trial.cause, odds * fits, priors.UNEXPLAINED * prior.odds * (priors.UNBLAMED if blames else 1.0)
            )
            alike = [family for family in families if family.words == trial.cause]
            best = max(alike, key=lambda family: family.shares @ has, default=own)
            if best is not own and (together := float(best.shares @ has)):
                apart = (1 - together) * min(1.0, prior.same_words * (own.odds.sum() + own.unexplained))
                own.weight = apart / (together + apart)
                families.append(replace(best, odds=best.odds * has, unexplained=0.0, weight=1 - own.weight))
                best.weight *= own.weight
            families.append(own)
        return families

    def chance(self, codes: Ints) -> Floats:
        """Return the chance that each row fails in this way."""
        live = np.flatnonzero((self._unseen > _NEGLIGIBLE) | (self._shares > _NEGLIGIBLE).any(axis=0))
        held = self._causes.held(codes, live).astype(float)
        escapes_unseen = np.exp(held @ np.log1p(-self._unseen[live]))
        escapes_families = (1 - held @ self._shares[:, live].T).clip(0, 1).prod(axis=1)
        chance: Floats = 1 - escapes_unseen * escapes_families
        return chance

    def explanations(self) -> list[tuple[Settings, list[Trial]]]:
        """Return values to avoid, with the failures that show it. Inseparable values are named together."""
        found: list[tuple[Settings, list[Trial]]] = []
        open_rows = np.ones(len(self._failed), dtype=bool)
        uncleared = (self._unseen + self._shares.sum(axis=0)) * (self._escaped == 1)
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
