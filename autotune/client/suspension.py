"""Runs a probe so that a suspension of autotune itself is never taken for the server's slowness."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from autotune.client.http import run
from autotune.clock import SHORTEST_SUSPENSION_S, TICK_S, process_clock

T = TypeVar("T")


def run_unpaused(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `work`, and again if this process was suspended meanwhile. What that run gave or raised is dropped."""
    return run(_until_unsuspended(work))


async def _until_unsuspended(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    clock, limit_s = process_clock(), SHORTEST_SUSPENSION_S
    while True:
        known, was_suspended = len(clock.suspensions()), False
        task = asyncio.create_task(work())
        try:
            while not task.done() and not was_suspended:
                await asyncio.wait([task], timeout=TICK_S)
                was_suspended = any(suspension.seconds >= limit_s for suspension in clock.suspensions()[known:])
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if not was_suspended:
            return task.result()
        limit_s *= 1.5  # so that a machine which always lags still gets to the end
