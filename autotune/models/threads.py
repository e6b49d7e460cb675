"""The models' matrices are tiny. Threads only slow them, a hundredfold on a busy host, and disturb its timings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy  # noqa: F401 - its BLAS must be loaded before the controller looks for it
from threadpoolctl import ThreadpoolController

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_controller = functools.cache(ThreadpoolController)


def on_one_thread(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(work)
    def limited(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _controller().limit(limits=1, user_api="blas"):
            return work(*args, **kwargs)

    return limited
