"""Tune the serving recipe of a language model, and know that the winner is real.

The public API is what `__all__` names. It loads on first use, so that the command line starts quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotune.api import Results, open_study
    from autotune.errors import AutotuneError, InputError

__all__ = ["AutotuneError", "InputError", "Results", "open_study"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("autotune.errors" if name.endswith("Error") else "autotune.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
