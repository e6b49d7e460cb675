"""Records are frozen, so whatever is derived from one can be kept for as long as the record lives."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]

Record = TypeVar("Record")
Derived = TypeVar("Derived")


def per_record(derive: Callable[[Record], Derived]) -> Callable[[Record], Derived]:
    """Cache by identity, since records hold mappings and cannot be hashed. The result must not hold its record."""
    known: dict[int, tuple[weakref.ref[Record], Derived]] = {}

    @functools.wraps(derive)
    def cached(record: Record) -> Derived:
        key = id(record)
        if (entry := known.get(key)) is None:
            entry = known[key] = (weakref.ref(record, lambda _: known.pop(key, None)), derive(record))
        return entry[1]

    return cached
