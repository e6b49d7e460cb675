"""Scored items that give quality, 0-100. A suite is one module here, named as `--quality` names it.

`protocol.SuiteModule` says what such a module holds.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from autotune.quality.suites.protocol import SuiteModule

OWN = "own_suite"  # chosen by giving a file, and not by name
_HELPERS = ("divergence", "protocol", "relay", "scorecard")


def names() -> list[str]:
    """List the suites that `--quality` takes. None is imported for this, since some are slow to load."""
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name not in (OWN, *_HELPERS)]


def named(name: str) -> SuiteModule:
    return cast("SuiteModule", importlib.import_module(f"{__name__}.{name}"))
