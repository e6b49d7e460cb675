"""Rules for the host, the image's kernels and the link between nodes."""

from __future__ import annotations

import re

from autotune.diagnosis.evidence import Evidence
from autotune.records import Finding

_SWAPPED_MIB = 64  # pages that merely lie in swap cost nothing, so only traffic during the probes counts
_EMULATION = re.compile(r"Using (Emulation\w+) for NVFP4 GEMM|Using '(EMULATION)' NvFp4 MoE backend")
# NCCL also logs "Using network Socket" on one node, where no data takes that way. A channel's line shows where it goes.
_NCCL_CHANNEL = re.compile(r"NCCL INFO Channel .* via NET/(\w+)")
_NCCL_NETWORK = re.compile(r"NCCL INFO Using network (\w+)")
_NCCL_NODES = re.compile(r"NCCL INFO .*\bnNodes (\d+)")


def stuck_clock(evidence: Evidence) -> Finding | None:
    """Source: owners' reports of a GB10 that stays near 800 MHz until its power is cut. A busy one runs near 2400."""
    if not evidence.machine or not evidence.machine.slow_clock_mhz:
        return None
    text = f"The GPU ran at no more than {evidence.machine.slow_clock_mhz:.0f} MHz while it was busy."
    return Finding("stuck_clock", text, "Its clock is stuck or capped. Shut the host down, and unplug it for a minute.")


def swapping(evidence: Evidence) -> Finding | None:
    """Source: pswpin and pswpout in the host's /proc/vmstat."""
    if not evidence.machine or (evidence.machine.swapped_mib or 0) < _SWAPPED_MIB:
        return None
    text = f"The host moved {evidence.machine.swapped_mib:,.0f} MiB to or from swap during the probes."
    return Finding("swapping", text, "Close other programs, or give the server a smaller share of the memory.")


def emulated_kernels(evidence: Evidence) -> Finding | None:
    """Source: the kernel that vLLM logs for NVFP4 layers. Marlin is no finding, since many owners choose it."""
    if not (match := _EMULATION.search(evidence.log)):
        return None
    text = f"The log says that NVFP4 layers run on {match[1] or match[2]}, which unpacks the weights in software."
    return Finding("emulated_kernels", text, "Use an image that was built for this GPU; a GB10 is sm_121.")


def nccl_transports(evidence: Evidence) -> set[str]:
    """Return the networks that NCCL says it uses between nodes. It logs them only with NCCL_DEBUG=INFO."""
    if channels := _NCCL_CHANNEL.findall(evidence.log):
        return set(channels)
    nodes = max(map(int, _NCCL_NODES.findall(evidence.log)), default=evidence.launch.nodes if evidence.launch else 1)
    return set(_NCCL_NETWORK.findall(evidence.log)) if nodes > 1 else set()


def nccl_on_tcp(evidence: Evidence) -> Finding | None:
    """Source: NCCL's own log of the transport that it chose."""
    if "Socket" not in nccl_transports(evidence):
        return None
    text = "The log says that NCCL sends between the nodes by TCP (NET/Socket), and not by RDMA."
    if evidence.flag("env.NCCL_IB_DISABLE") == 1:
        return Finding("nccl_on_tcp", text, "Remove NCCL_IB_DISABLE=1 on every node.", {"env.NCCL_IB_DISABLE": 0})
    fix = (
        "Give each node's container --device /dev/infiniband and --ulimit memlock=-1, and set NCCL_IB_HCA to the "
        "devices that `ibdev2netdev` shows as up."
    )
    return Finding("nccl_on_tcp", text, fix)
