"""The packages that only the demo's first run needs."""

from __future__ import annotations

import importlib.util

from autotune.errors import InputError

PACKAGES = {"rattler": "py-rattler", "gguf": "gguf"}


def require_extra() -> None:
    if missing := [package for module, package in PACKAGES.items() if importlib.util.find_spec(module) is None]:
        raise InputError(
            f"The demo needs the `demo` extra, and this installation lacks {' and '.join(missing)}. "
            f"Run: pip install {' '.join(missing)} (or install autotune again as 'spark-autotune[demo]')."
        )
