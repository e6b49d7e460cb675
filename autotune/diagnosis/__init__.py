"""One rule for each known cause of a slow or wrong server. No I/O."""

from __future__ import annotations

from collections.abc import Callable

from autotune.diagnosis import caching, drafting, graphs, machine, replies, scheduling
from autotune.diagnosis.evidence import Evidence
from autotune.records import Finding

__all__ = ["Evidence", "diagnose"]

# Worst first: wrong answers, then what slows every token, then what slows some workloads.
_RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    replies.broken_replies,
    replies.failing_requests,
    replies.no_tool_parser,
    replies.no_reasoning_parser,
    machine.stuck_clock,
    machine.swapping,
    graphs.eager,
    machine.emulated_kernels,
    machine.nccl_on_tcp,
    caching.prefix_caching_off,
    caching.no_cache_hits,
    drafting.dead_drafter,
    drafting.unused_mtp,
    scheduling.preemptions,
    scheduling.kv_pool_full,
    scheduling.queueing,
    graphs.graph_sizes,
)


def diagnose(evidence: Evidence) -> tuple[Finding, ...]:
    """Apply every rule, and return the findings, worst first. A rule that lacks its evidence finds nothing."""
    return tuple(finding for rule in _RULES if (finding := rule(evidence)))
