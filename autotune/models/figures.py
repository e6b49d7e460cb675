"""Small helpers for grouping trials and reading their figures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from scipy.special import stdtrit

from autotune.models.memo import per_record
from autotune.records import Trial
from autotune.space import key_of

Member = TypeVar("Member")
Key = TypeVar("Key", bound=Hashable)
Figure = Callable[[Trial], float | None]


@per_record
def settings_key(trial: Trial) -> str:
    return key_of(trial.settings)


def grouped(members: Iterable[Member], key: Callable[[Member], Key]) -> dict[Key, list[Member]]:
    groups: defaultdict[Key, list[Member]] = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return dict(groups)


def t95(freedom: float) -> float:
    """Return the 97.5% point of Student's t."""
    return float(stdtrit(max(freedom, 1.0), 0.975))


@dataclass(frozen=True)
class Noise:
    """A pooled variance and its degrees of freedom."""

    variance: float
    freedom: float
