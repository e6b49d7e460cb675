"""Figures of objectives in real units. Labels, units and directions come from `autotune.objectives` alone."""

from __future__ import annotations

from autotune.objectives import OBJECTIVES
from autotune.records import Objective


def heading(objective: Objective) -> str:
    """Of a column or an axis: `Decode, tok/s`."""
    measure = OBJECTIVES[objective]
    return f"{measure.label}, {measure.unit}"
