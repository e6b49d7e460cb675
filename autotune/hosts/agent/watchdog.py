"""Ends a server before the host starves, and keeps the trial's extremes. It needs no link to autotune."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypedDict

from autotune.hosts.agent import machine

_MEMORY_EVERY_S = 0.1
_RESIDENT_EVERY_S = 1.0
_GPU_EVERY_S = 3.0
# Hardware slowdown, both thermal slowdowns and the power brake. Idling and the software power cap are normal.
_THROTTLED = 0x08 | 0x20 | 0x40 | 0x80


class Extremes(TypedDict, total=False):
    starved_at_gib: float
    resident_gib: float
    taken_gib: float  # the fall in MemAvailable, which is the only sign of GPU memory that the host shares
    temperature_c: float
    clock_mhz: float
    throttled: bool


def note_gpu(extremes: Extremes) -> None:
    fields = "temperature.gpu,clocks.sm,utilization.gpu,clocks_throttle_reasons.active"
    for *cells, reasons in machine.nvidia_smi("gpu", fields):
        temperature, clock, busy = map(machine.number, cells)
        if temperature is not None:
            extremes["temperature_c"] = max(temperature, extremes.get("temperature_c", temperature))
        if clock is not None and (busy is None or busy >= 10):  # an idle GPU lowers its clock on purpose
            extremes["clock_mhz"] = min(clock, extremes.get("clock_mhz", clock))
        if reasons.startswith("0x") and int(reasons, 16) & _THROTTLED:
            extremes["throttled"] = True


def note_resident(extremes: Extremes, leaders: list[int]) -> None:
    if resident := sum(one.resident_gib for leader in leaders for one in machine.family(leader)):
        extremes["resident_gib"] = max(round(resident, 3), extremes.get("resident_gib", 0.0))


def gpu_now() -> Extremes:
    found: Extremes = {}
    note_gpu(found)
    return found


class Watchdog:
    """Samples the host while a server runs, and kills the server if memory falls under the floor."""

    def __init__(self, floor_gib: float, leaders: Callable[[], list[int]], kill: Callable[[], None]) -> None:
        self.extremes: Extremes = {}
        self._floor_gib, self._leaders, self._kill = floor_gib, leaders, kill
        self._before = machine.memory()

    def start(self, is_ready: Callable[[], bool]) -> None:
        """Each on its own thread: nvidia-smi and Docker are slowest just when memory runs out."""
        threading.Thread(target=self._watch_memory, daemon=True).start()
        threading.Thread(target=self._watch_resident, daemon=True).start()
        if machine.which("nvidia-smi"):
            threading.Thread(target=self._watch_gpu, args=(is_ready,), daemon=True).start()

    def _watch_memory(self) -> None:
        while self._before and (now := machine.memory()):
            taken = self._before["available_gib"] - now["available_gib"]
            self.extremes["taken_gib"] = max(round(taken, 2), self.extremes.get("taken_gib", 0.0))
            if now["available_gib"] < self._floor_gib:
                self.extremes.setdefault("starved_at_gib", now["available_gib"])
                self._kill()
            time.sleep(_MEMORY_EVERY_S)

    def _watch_resident(self) -> None:
        pause = _MEMORY_EVERY_S
        while True:
            time.sleep(pause)
            pause = min(2 * pause, _RESIDENT_EVERY_S)
            note_resident(self.extremes, self._leaders())

    def _watch_gpu(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            time.sleep(_MEMORY_EVERY_S)
        while True:
            note_gpu(self.extremes)
            time.sleep(_GPU_EVERY_S)
