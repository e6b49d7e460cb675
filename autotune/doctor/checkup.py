"""One examination of a server that answers: its pages, its load, the probes, and its host meanwhile."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from autotune.client.http import Client
from autotune.diagnosis import Evidence
from autotune.diagnosis.evidence import Machine
from autotune.doctor.pages import read_load, read_pages
from autotune.doctor.probes import Prober
from autotune.engines import engine_for
from autotune.hosts.agent import machine, watchdog
from autotune.hosts.disturbance import STUCK_CLOCK_MHZ
from autotune.hosts.host import Host
from autotune.launch import Launch
from autotune.records import ModelFacts

OnStep = Callable[[str, int, int], None]  # told what is probed next, and how many of how many steps are done

_CLOCK_PAUSE_S = 1.0
_FEWEST_CLOCK_READINGS = 3  # a GPU that wakes takes a moment to raise its clock
_PAGES_PER_MIB = 256


@dataclass(frozen=True)
class Checkup:
    """The evidence on one server, and the probes that could not add to it."""

    model: str
    evidence: Evidence
    unprobed: tuple[str, ...]


async def evidence_of(client: Client, launch: Launch, facts: ModelFacts, log: str) -> Evidence:
    """Return what is known, before any probe, of a server whose launch is known."""
    engine, pages = engine_for(launch.engine), await read_pages(client)
    return Evidence(engine, launch, facts, log, pages, engine.read_boot(launch, seconds=0.0, log=log, pages=pages))


async def examine(
    client: Client, known: Evidence, host: Host | None, *, may_overlap: bool = True, on_step: OnStep = lambda *_: None
) -> Checkup:
    """Add the load, the probes and the host's readings to what is `known` of a server."""
    evidence = replace(known, load=await read_load(client))
    prober = Prober(client, evidence, may_overlap=may_overlap)
    probing = asyncio.create_task(prober.run(on_step))
    try:
        seen = await _watch(host, probing) if host else None
        evidence = replace(evidence, probed=await probing, machine=seen)
    finally:
        probing.cancel()
    return Checkup(str(client.model), evidence, tuple(prober.unseen))


async def _watch(host: Host, probing: asyncio.Task[object]) -> Machine:
    """Read the host until the probes end, in threads, so that no reply's timing waits for it."""
    gpu, before = await asyncio.to_thread(lambda: (host.gpu, _swapped_pages(host)))
    clocks = []
    while not probing.done():
        if gpu and (clock := (await asyncio.to_thread(host.call, watchdog.gpu_now)).get("clock_mhz")):
            clocks.append(clock)  # it is given only while the GPU is busy
        await asyncio.wait([probing], timeout=_CLOCK_PAUSE_S)
    is_slow = len(clocks) >= _FEWEST_CLOCK_READINGS and max(clocks) < STUCK_CLOCK_MHZ
    swapped_mib = (_swapped_pages(host) - before) / _PAGES_PER_MIB
    return Machine(gpu["name"] if gpu else None, max(clocks) if is_slow else None, swapped_mib)


def _swapped_pages(host: Host) -> int:
    return sum(map(int, re.findall(r"(?m)^pswp(?:in|out) (\d+)", host.call(machine.read, "/proc/vmstat") or "")))
