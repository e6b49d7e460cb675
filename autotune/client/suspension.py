"""Running a probe so that a pause of autotune itself (Ctrl-Z, a sleeping laptop) is never taken for the server's."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from autotune.client.http import run

T = TypeVar("T")

_BEAT_S = 0.25
_PAUSE_S = 2.0  # a busy machine holds a process up for less


def run_unpaused(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `work`, and again if this process stood still meanwhile. What that run gave or raised is dropped."""
    return run(_until_unpaused(work))


async def _until_unpaused(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    pause_s = _PAUSE_S
    while True:
        task = asyncio.create_task(work())
        try:
            paused = await _sees_a_pause(task, pause_s)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if not paused:
            return task.result()
        pause_s *= 1.5  # so that a machine which always lags still gets to the end


async def _sees_a_pause(task: asyncio.Task[Any], pause_s: float) -> bool:
    """Both clocks are read: the steady one stops while a machine sleeps, and the other may be set back."""
    while not task.done():
        steady, wall = time.monotonic(), time.time()
        await asyncio.wait([task], timeout=_BEAT_S)
        if max(time.monotonic() - steady, abs(time.time() - wall)) > _BEAT_S + pause_s:
            return True
    return False
