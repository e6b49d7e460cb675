"""The smallest explanation of failures: one failure casts doubt on its family, and a later success clears it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.models.causes import Causes
from autotune.models.encoding import Encoding
from autotune.models.memo import Bools, Floats, Ints
from autotune.records import Trial
from autotune.space import Settings

_UNEXPLAINED = 0.002  # the chance of a failure that no value or pair explains
_MOST_ACCOUNTS = 24
_NEGLIGIBLE = 1e-5
_SUSPECT = 0.3  # of the likeliest cause's chance


class Faults:
    """One way to fail, as a noisy OR of causes, averaged over the likeliest accounts of the failures so far.

    `odds` are those that one untried value fails in this way, and `escape` is the chance that settings with a true
    cause pass all the same. `pairs` is a factor on the odds of causes that need two values.
    """

    def __init__(
        self,
        encoding: Encoding,
        causes: Causes,
        failed: Sequence[Trial],
        passed: Sequence[Trial],
        *,
        odds: float,
        escape: float,
        pairs: float = 1.0,
    ) -> None:
        self._encoding, self._causes, self._failed = encoding, causes, failed
        self._codes = encoding.encode(trial.settings for trial in failed)
        self._held = causes.held(self._codes)
        self._passed = encoding.encode(trial.settings for trial in passed)
        passes = causes.held(self._passed).sum(axis=0)
        self._cleared = passes > 0
        prior = odds * causes.weights * np.where(causes.is_pair, pairs, 1.0) * escape**passes
        self._unseen = prior / (1 + prior)
        suspects = np.flatnonzero(self._held.any(axis=0) & (prior > 1e-9))
        self._weights, accounts = _accounts(self._held[:, suspects], prior[suspects])
        # Every account's groups end to end, each as the chance that a suspect is its cause.
        groups = np.concatenate(accounts)
        self._owners = np.repeat(np.eye(len(accounts)), list(map(len, accounts)), axis=0)
        blame = self._owners @ self._weights @ groups
        self._suspects, self._groups = suspects[blame > _NEGLIGIBLE], groups[:, blame > _NEGLIGIBLE]
        self._chances = self._unseen.copy()
        self._chances[suspects] += blame

    def chance(self, codes: Ints) -> Floats:
        """That each row fails in this way."""
        live = np.flatnonzero(self._unseen > 2e-4)
        escapes_unseen = np.exp(self._causes.held(codes, live) @ np.log1p(-self._unseen[live]))
        escapes = np.maximum(1 - self._causes.held(codes, self._suspects) @ self._groups.T, _NEGLIGIBLE)
        chance: Floats = 1 - escapes_unseen * (np.exp(np.log(escapes) @ self._owners) @ self._weights)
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
            columns = sorted(set().union(*smallest) or range(len(self._encoding.knobs)))
            knobs = [self._encoding.knobs[column] for column in columns]
            names = {knob.name for knob in knobs} | {k.when[0] for k in knobs if k.when and k.active(trial.settings)}
            alike = (self._codes[:, columns] == self._codes[row, columns]).all(axis=1)
            values = {name: value for name, value in trial.settings.items() if name in names}
            found.append((values, [self._failed[at] for at in np.flatnonzero(alike).tolist()]))
            open_rows &= ~alike
        return found


def _accounts(held: Bools, odds: Floats) -> tuple[Floats, list[Floats]]:
    """The likeliest ways to sort the failures into groups that share a cause, with the chance of each way.

    An account has a row for each group: the chance of each cause. Rival causes of the same failures thus keep their
    shares however often those failures recur, where a chance for each cause alone would go wholly to the likeliest.
    """
    count = held.shape[1]
    # Each failure may also have a cause that is all its own.
    held, odds = np.hstack([held, np.eye(len(held), dtype=bool)]), np.append(odds, np.full(len(held), _UNEXPLAINED))
    weights, accounts = np.ones(1), [np.zeros((0, len(odds)))]
    for has in held:
        # A failure joins the first group whose cause it has, or else opens a new one.
        opening = odds @ has
        options = []
        for weight, account in zip(weights, accounts, strict=True):
            inside = np.minimum(account @ has, 1.0)
            chances = weight * np.append(inside, opening) * np.append(1.0, np.cumprod(1 - inside))
            options += [(chance, place, account) for place, chance in enumerate(chances.tolist())]
        options = sorted(options, key=lambda option: -option[0])[:_MOST_ACCOUNTS]
        options = [option for option in options if option[0] > _NEGLIGIBLE * options[0][0]]
        weights = np.array([chance for chance, _, _ in options])
        weights /= weights.sum()
        accounts = [_joined(account, place, has, odds) for _, place, account in options]
    return weights, [account[:, :count] for account in accounts]


def _joined(account: Floats, place: int, has: Bools, odds: Floats) -> Floats:
    groups = account.copy() if place < len(account) else np.vstack([account, odds])
    groups[:place] *= ~has
    groups[place] *= has
    groups /= groups.sum(axis=1, keepdims=True)
    return groups
