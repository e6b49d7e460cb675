"""What other programs take of the host's processors and GPU."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, TypedDict

from autotune.hosts.agent import machine


class CpuLoad(TypedDict):
    """The mean over a stretch of time, in cores."""

    cores: int
    others: float
    server: float
    busiest: str | None  # of the other programs


class GpuLoad(TypedDict):
    """Other programs on the GPU at one moment."""

    percent: float | None  # of its time; None where the driver does not tell by process
    programs: dict[str, str]  # name by pid, the busiest first


class CpuSample(NamedTuple):
    """Processor time so far: the host's, the server's and autotune's own."""

    at: float
    cores: int
    busy_s: float  # of all cores since the host booted
    server: dict[int, float]  # processor seconds by pid
    autotune: dict[int, float]
    others: dict[int, machine.Process]


def sample_cpu(server_leaders: Collection[int], autotune_leaders: Collection[int]) -> CpuSample | None:
    """Sample the processor time of the host and the server. Return None on a host without /proc."""
    stat = machine.read("/proc/stat")
    if not stat:
        return None
    # Interrupts are left out, since they serve whoever works. Steal is what a virtual machine's neighbours took.
    user, nice, system, _idle, _waiting, _hard, _soft, steal = map(int, stat.split()[1:9])
    everyone = list(machine.processes(unreaped=True))
    server = {one.pid: one.cpu_s for one in machine.family_among(everyone, server_leaders)}
    autotune = {one.pid: one.cpu_s for one in machine.family_among(everyone, autotune_leaders) if one.pid not in server}
    return CpuSample(
        at=time.monotonic(),
        cores=len(re.findall(r"^cpu\d", stat, re.MULTILINE)),
        busy_s=(user + nice + system + steal) / os.sysconf("SC_CLK_TCK"),
        server=server,
        autotune=autotune,
        others={one.pid: one for one in everyone if one.pid not in server and one.pid not in autotune},
    )


def cpu_between(first: CpuSample, last: CpuSample) -> CpuLoad:
    """Work out the load from the host's total, so that short-lived programs such as compilers count too."""
    seconds = last.at - first.at
    server_s, autotune_s = _spent_s(first.server, last.server), _spent_s(first.autotune, last.autotune)
    spent_by_name: Counter[str] = Counter()
    for pid, one in last.others.items():
        before_s = first.others[pid].cpu_s if pid in first.others else 0.0
        spent_by_name[one.name] += round(1000 * (one.cpu_s - before_s))
    busiest = [name for name, spent_ms in spent_by_name.most_common(1) if spent_ms > 0]
    return {
        "cores": last.cores,
        "others": round(max(0.0, last.busy_s - first.busy_s - server_s - autotune_s) / seconds, 2),
        "server": round(server_s / seconds, 2),
        "busiest": busiest[0] if busiest else None,
    }


def _spent_s(first: dict[int, float], last: dict[int, float]) -> float:
    """Return the processor time that a family of processes used.

    A process that is reaped passes its seconds to its parent, so only the family's sum is continuous.
    """
    return max(0.0, sum(last.values()) - sum(first.values()))


def cpu_now(autotune_leaders: list[int], seconds: float) -> CpuLoad | None:
    leaders = [os.getpid(), *autotune_leaders]
    first = sample_cpu((), leaders)
    time.sleep(seconds)
    last = sample_cpu((), leaders)
    return cpu_between(first, last) if first and last else None


def gpu_now(server_leaders: list[int]) -> GpuLoad:
    programs = {}
    own = {one.pid for one in machine.family(*server_leaders)}
    listed = [(int(pid), name) for pid, name in _compute_programs() if pid.isdigit()]
    # Inside a container the driver gives the host's pids, and then the server cannot be told from the others.
    can_tell = not own or any(pid in own for pid, _ in listed)
    for pid, name in listed:
        if pid not in own and (can_tell or machine.process(pid)):
            programs[str(pid)] = Path(name).name
    percents = _percent_by_pid() if programs else {}
    ranked = sorted(programs, key=lambda pid: -percents.get(pid, 0.0))
    # A figure for any process, such as the server, shows that this driver tells, so those without one are idle.
    percent = sum(percents.get(pid, 0.0) for pid in programs) if percents else None
    return {"percent": percent, "programs": {pid: programs[pid] for pid in ranked}}


def _compute_programs() -> list[tuple[str, str]]:
    return [(pid, name) for pid, name, _ in machine.nvidia_smi("compute-apps", "pid,process_name,used_memory")]


def _percent_by_pid() -> dict[str, float]:
    """Read rows that begin with the GPU, the pid, its type and its share, which is `-` if idle or not known."""
    output = machine.nvidia_smi_output("pmon", "--count", "1", "--select", "u")
    return {pid: float(percent) for pid, percent in re.findall(r"^ *\d+ +(\d+) +\S+ +(\d+)", output, re.MULTILINE)}
