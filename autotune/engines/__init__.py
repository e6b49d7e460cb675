"""Knobs to arguments and back, and readers for each engine's log and metrics. No I/O.

A module here that defines `ENGINE` is the engine of that name.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil

from autotune.engines.base import Batching, Conflict, Engine, Speculation, Weights
from autotune.engines.metrics import Counters, read_counters

__all__ = [
    "Batching",
    "Conflict",
    "Counters",
    "Engine",
    "Speculation",
    "Weights",
    "engine_for",
    "known_engines",
    "read_counters",
]


@functools.cache
def known_engines() -> dict[str, Engine]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {module.ENGINE.name: module.ENGINE for module in modules if hasattr(module, "ENGINE")}


def engine_for(name: str) -> Engine:
    """The engine of that name, or one that knows only flags."""
    return known_engines().get(name) or Engine(name)
