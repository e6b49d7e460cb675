"""Ends a server before the host starves, and keeps the trial's extremes. It needs no link to autotune."""

from __future__ import annotations

import os
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypedDict

from autotune.hosts.agent import load, machine

_MEMORY_EVERY_S = 0.1
_RESIDENT_EVERY_S = 1.0
_GPU_EVERY_S = 3.0
_CPU_EVERY_S = 1.0
# A load counts once it has lasted about 6 s, which is long enough to bend a timing; a cron job's blip is not.
_CPU_SAMPLES = 7
_GPU_SAMPLES = 3
_ROOM_GIB = 1.0
_BUSY_PERCENT = 10  # under it, the GPU lowers its clock on purpose
# Hardware slowdown, both thermal slowdowns and the power brake. Idling and the software power cap are normal.
_THROTTLED = 0x08 | 0x20 | 0x40 | 0x80


class Floor(TypedDict):
    """The least memory that the host may have available."""

    gib: float
    sized_gib: float  # lower for a server that sizes itself to leave less: while it boots, and afterwards if it did


class Extremes(TypedDict, total=False):
    """The worst that the host showed during one trial."""

    starved_at_gib: float
    resident_gib: float
    taken_gib: float  # the fall in MemAvailable, which is the only sign of GPU memory that the host shares
    temperature_c: float
    clock_mhz: float
    throttled: bool
    busy_percent: float  # of the GPU
    lasting_clock_mhz: float  # the lowest at which the busy GPU stayed
    cpu: load.CpuLoad  # the stretch in which other programs took most
    gpu: load.GpuLoad  # likewise
    gpu_newcomer: str  # a program that took up the GPU after the boot began


def gpu_now() -> Extremes:
    """Return the readings of this moment, over all the host's GPUs."""
    found: Extremes = {}
    fields = "temperature.gpu,clocks.sm,utilization.gpu,clocks_throttle_reasons.active"
    for *cells, reasons in machine.nvidia_smi("gpu", fields):
        temperature, clock, busy = map(machine.number, cells)
        one: Extremes = {}
        if temperature is not None:
            one["temperature_c"] = temperature
        if busy is not None:
            one["busy_percent"] = busy
        if clock is not None and (busy is None or busy >= _BUSY_PERCENT):
            one["clock_mhz"] = clock
        if reasons.startswith("0x") and int(reasons, 16) & _THROTTLED:
            one["throttled"] = True
        merge_gpu(found, one)
    return found


def merge_gpu(extremes: Extremes, now: Extremes) -> None:
    if "temperature_c" in now:
        extremes["temperature_c"] = max(now["temperature_c"], extremes.get("temperature_c", 0.0))
    if "busy_percent" in now:
        extremes["busy_percent"] = max(now["busy_percent"], extremes.get("busy_percent", 0.0))
    if "clock_mhz" in now:
        extremes["clock_mhz"] = min(now["clock_mhz"], extremes.get("clock_mhz", now["clock_mhz"]))
    if "throttled" in now:
        extremes["throttled"] = True


def note_resident(extremes: Extremes, leaders: list[int]) -> None:
    if resident := sum(one.resident_gib for one in machine.family(*leaders)):
        extremes["resident_gib"] = max(round(resident, 3), extremes.get("resident_gib", 0.0))


class Watchdog:
    """Samples the host while a server runs, and kills the server if memory falls under the floor."""

    def __init__(self, leaders: Callable[[], list[int]], kill: Callable[[], None], client: list[int]) -> None:
        """`leaders` gives the server's first processes, and `client` is autotune's own, if it runs on this host."""
        self.extremes: Extremes = {}
        self._leaders, self._kill = leaders, kill
        self._autotune = [os.getpid(), *client]
        self._before = machine.memory()

    def start(self, floor: Floor, is_ready: Callable[[], bool]) -> None:
        """Start each watch on its own thread: nvidia-smi and Docker are slowest just when memory runs out."""
        threading.Thread(target=self._watch_memory, args=(floor, is_ready), daemon=True).start()
        threading.Thread(target=self._watch_resident, daemon=True).start()
        threading.Thread(target=self._watch_cpu, args=(is_ready,), daemon=True).start()
        if machine.which("nvidia-smi"):
            threading.Thread(target=self._watch_gpu, args=(is_ready,), daemon=True).start()

    def _watch_memory(self, floor: Floor, is_ready: Callable[[], bool]) -> None:
        floor_gib, is_booting = floor["sized_gib"], True
        while self._before and (now := machine.memory()):
            if is_booting and is_ready():
                is_booting = False
                if now["available_gib"] > floor["gib"] + _ROOM_GIB:  # so the server did not take all that it could
                    floor_gib = floor["gib"]
            taken = self._before["available_gib"] - now["available_gib"]
            self.extremes["taken_gib"] = max(round(taken, 2), self.extremes.get("taken_gib", 0.0))
            if now["available_gib"] < floor_gib:
                self.extremes.setdefault("starved_at_gib", now["available_gib"])
                self._kill()
            time.sleep(_MEMORY_EVERY_S)

    def _watch_resident(self) -> None:
        pause = _MEMORY_EVERY_S
        while True:
            time.sleep(pause)
            pause = min(2 * pause, _RESIDENT_EVERY_S)
            note_resident(self.extremes, self._leaders())

    def _watch_cpu(self, is_ready: Callable[[], bool]) -> None:
        _wait_until(is_ready)
        samples: deque[load.CpuSample] = deque(maxlen=_CPU_SAMPLES)
        while sample := load.sample_cpu(self._leaders(), self._autotune):
            samples.append(sample)
            # Where Docker has pids of its own the server is not found, and would pass for another program.
            if len(samples) == _CPU_SAMPLES and sample.server:
                stretch = load.cpu_between(samples[0], sample)
                if stretch["others"] >= self.extremes.get("cpu", stretch)["others"]:
                    self.extremes["cpu"] = stretch
            time.sleep(_CPU_EVERY_S)

    def _watch_gpu(self, is_ready: Callable[[], bool]) -> None:
        there_before = load.gpu_now([])["programs"]
        _wait_until(is_ready)
        clocks: deque[float] = deque(maxlen=_GPU_SAMPLES)
        loads: deque[load.GpuLoad] = deque(maxlen=_GPU_SAMPLES)
        while True:
            now = gpu_now()
            merge_gpu(self.extremes, now)
            if "clock_mhz" in now and "busy_percent" in now:
                clocks.append(now["clock_mhz"])
            loads.append(load.gpu_now(self._leaders()))
            self._note_lasting(clocks, loads, there_before)
            time.sleep(_GPU_EVERY_S)

    def _note_lasting(self, clocks: deque[float], loads: deque[load.GpuLoad], there_before: dict[str, str]) -> None:
        """Record the median of the last samples, so that one odd sample counts for nothing."""
        extremes = self.extremes
        if len(clocks) == _GPU_SAMPLES:
            clock = statistics.median(clocks)
            extremes["lasting_clock_mhz"] = min(clock, extremes.get("lasting_clock_mhz", clock))
        if len(loads) < _GPU_SAMPLES:
            return
        middle = sorted(loads, key=_percent)[_GPU_SAMPLES // 2]
        if any(one["percent"] is not None for one in loads):
            middle = {**middle, "percent": _percent(middle)}
        if "gpu" not in extremes or (middle["percent"] is not None and _percent(middle) >= _percent(extremes["gpu"])):
            extremes["gpu"] = middle
        for pid, name in loads[-1]["programs"].items():
            if pid not in there_before and pid in loads[-2]["programs"]:
                extremes.setdefault("gpu_newcomer", name)


def _percent(found: load.GpuLoad) -> float:
    return found["percent"] or 0.0


def _wait_until(is_ready: Callable[[], bool]) -> None:
    while not is_ready():
        time.sleep(_MEMORY_EVERY_S)
