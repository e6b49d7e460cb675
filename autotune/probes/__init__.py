"""Speed, checks and suites of a running server, over its OpenAI-compatible API. Names load on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotune.probes.http_probes import HttpProbes
    from autotune.probes.inputs import read_quality, read_workload
    from autotune.probes.standalone import ProbeResult, probe_server

__all__ = ["HttpProbes", "ProbeResult", "probe_server", "read_quality", "read_workload"]

_MODULES = {
    "HttpProbes": "http_probes",
    "ProbeResult": "standalone",
    "probe_server": "standalone",
    "read_quality": "inputs",
    "read_workload": "inputs",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
