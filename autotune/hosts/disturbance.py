"""Whether the host, and not the settings, may have made a trial slow."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from autotune.hosts.agent.load import CpuLoad
from autotune.hosts.agent.watchdog import Extremes

IGNORE_CPU_VARIABLE = "AUTOTUNE_IGNORE_CPU_LOAD"
# On a Spark's 20 cores, a desktop and a browser take one or two, and a build takes all that the server leaves.
_CPU_SHARE = 0.25
_FEWEST_CORES = 0.6  # the engine's own helpers, such as Docker's proxy and sshd, take up to half a core
# A server that mostly sleeps gets a core whenever it wakes, until the host is all but full.
_WORKING_CORES = 0.2
_CPU_SHARE_BESIDE_A_SLEEPER = 0.8
GPU_PERCENT = 15.0  # the GPU's time is shared out, so this costs the server about as much
STUCK_CLOCK_MHZ = 1000.0  # a busy GB10 runs near 2400 MHz, and sticks near 800
_CLOCK_SHARE = 0.75  # of the best so far; the power limit alone moves a busy GPU's clock by up to a fifth


@dataclass(frozen=True)
class UsualLoad:
    """The calmest that a host has been in a study's trials; before the first, an idle host.

    A trial is disturbed only by what goes beyond it, so a host that is always busy raises one alarm and no more.
    """

    other_cores: float | None = None
    gpu_percent: float | None = None
    clock_mhz: float | None = None

    def after(self, extremes: Extremes) -> UsualLoad:
        cpu, gpu = extremes.get("cpu"), extremes.get("gpu")
        return UsualLoad(
            other_cores=min(_known(self.other_cores, cpu["others"] if cpu else None), default=None),
            gpu_percent=min(_known(self.gpu_percent, (gpu["percent"] or 0.0) if gpu else None), default=None),
            clock_mhz=max(_known(self.clock_mhz, extremes.get("lasting_clock_mhz")), default=None),
        )

    def disturbance(self, extremes: Extremes) -> str | None:
        """Return a sentence on what disturbed the trial, if anything did."""
        text = "; ".join(self._clauses(extremes))
        return f"{text[0].upper()}{text[1:]}." if text else None

    def _clauses(self, extremes: Extremes) -> Iterator[str]:
        cpu = extremes.get("cpu")
        if cpu and is_crowded(cpu, self.other_cores or 0.0, server_works=cpu["server"] >= _WORKING_CORES):
            yield describe_cpu(cpu)
        gpu = extremes.get("gpu")
        percent = gpu["percent"] if gpu else None
        if gpu and percent and percent - (self.gpu_percent or 0.0) >= GPU_PERCENT:
            yield f"other programs took {percent:.0f}% of the GPU, chiefly {next(iter(gpu['programs'].values()))}"
        elif percent is None and "gpu_newcomer" in extremes:
            yield f"another program, {extremes['gpu_newcomer']}, began to use the GPU"
        clock = extremes.get("lasting_clock_mhz")
        lowest = _CLOCK_SHARE * self.clock_mhz if self.clock_mhz else STUCK_CLOCK_MHZ
        if clock and clock < lowest:
            before = f", against {self.clock_mhz:.0f} MHz before" if self.clock_mhz else ""
            yield f"the busy GPU ran at only {clock:.0f} MHz{before}"


def is_crowded(cpu: CpuLoad, usual_cores: float = 0.0, *, server_works: bool = True) -> bool:
    if os.environ.get(IGNORE_CPU_VARIABLE, "0") not in ("", "0"):
        return False
    share = _CPU_SHARE if server_works else _CPU_SHARE_BESIDE_A_SLEEPER
    return cpu["others"] - usual_cores >= max(_FEWEST_CORES, share * cpu["cores"])


def describe_cpu(cpu: CpuLoad) -> str:
    chiefly = f", chiefly {cpu['busiest']}" if cpu["busiest"] else ""
    return f"other programs took {cpu['others']:.1f} of {cpu['cores']} CPU cores{chiefly}"


def _known(*values: float | None) -> list[float]:
    return [value for value in values if value is not None]
