"""Weighs a lost server's log, its ending and its watchdogs, and says what happened."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from autotune.errors import HostUnavailable, ServerDied
from autotune.hosts.agent import jobs
from autotune.hosts.context import HostContext
from autotune.hosts.host import Host
from autotune.launch import Launch
from autotune.launchers.backend import Ending, HookFailed
from autotune.launchers.catalogue import Blame, KnownFailure, catalogue
from autotune.launchers.failures import Diagnosis, alike, diagnose_nodes
from autotune.records import Failure

_LESS_MEMORY = "Lower the memory share, the batch size or the context length"
_STOPPED_FROM_OUTSIDE = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_RUNNING_REQUESTS = re.compile(r"(?:Running:|#running-req:) (\d+)")  # in vLLM's and SGLang's periodic lines


class Died(ServerDied):
    """With the catalogue's view of the blame, which the launcher weighs against what it knows of the host."""

    def __init__(self, failure: Failure, blame: Blame = "settings") -> None:
        super().__init__(failure)
        self.blame = blame


class GaveUp(Exception):
    """The server or one of its hooks is still there, and the time is up."""


@dataclass(frozen=True)
class NodeState:
    """What is known of one of a failed server's hosts, apart from the log."""

    host: Host
    ending: Ending | None  # None if it still runs
    watchdog: jobs.State
    link_dropped: bool


@dataclass(frozen=True)
class PostMortem:
    """What is known of a server that failed."""

    context: HostContext
    launch: Launch
    fault: Exception  # how the failure was noticed
    phase: Literal["boot", "probe"]
    log: str  # of that phase
    is_healthy: bool  # whether it still runs and says that it is well
    nodes: Sequence[NodeState]  # the head first
    streams: int  # the most that the probes ran at once; 0 if they did not say

    def error(self) -> Died | HostUnavailable:
        found = diagnose_nodes(self.log, len(self.nodes))
        rank = min(range(len(found)), key=lambda rank: _innocence(self.nodes[rank], found[rank]))
        error = self._error_of(self.nodes[rank], found[rank])
        if rank and isinstance(error, Died):
            return Died(replace(error.failure, cause=f"{error.failure.cause} (on worker {rank})"), error.blame)
        return error

    def _error_of(self, node: NodeState, found: Diagnosis) -> Died | HostUnavailable:
        if _has_starved(node):
            floor_gib = self.context.options.memory_floor_gib
            cause = f"out of memory: the watchdog killed it with under {floor_gib:g} GiB left"
            return Died(Failure(cause, self.phase, f"{_LESS_MEMORY}; or lower the memory floor.", found.lines))
        if reason := self._machines_fault(node, found):
            return HostUnavailable(reason)
        if node.ending and node.ending.out_of_memory:
            cause = "out of memory: the kernel killed the server"
            return Died(Failure(cause, self.phase, f"{_LESS_MEMORY}.", found.lines), self._blame_for_memory())
        cause = self._cause(node.ending, found)
        if found.known:
            return self._known_death(cause, found, found.known)
        advice = "If it is only slow, raise --boot-timeout." if isinstance(self.fault, GaveUp) else None
        return Died(Failure(cause, self.phase, advice, found.lines))

    def _machines_fault(self, node: NodeState, found: Diagnosis) -> str | None:
        for one in self.nodes:
            if one.watchdog["lost"]:
                return f"The trial's watchdog on {one.host} is gone: it was killed, or the host restarted."
            if one.ending and one.ending.lost:
                return f"The server on {one.host} is gone: {one.ending.lost}."
        if node.ending and found.cause is None and _signal_of(node.ending) in _STOPPED_FROM_OUTSIDE:
            return f"The server on {node.host} is gone: something else stopped it."
        in_a_cluster = len(self.nodes) > 1
        if not node.ending or (in_a_cluster and _says(found, catalogue().waited_for_peer)):
            for one in self.nodes:
                if one.link_dropped:
                    return f"The link to {one.host} dropped during the probes."
        if in_a_cluster and _says(found, catalogue().lost_peer):
            return f"The nodes lost each other, and none failed by itself. {node.host} says: {found.cause}"
        return None

    def _cause(self, ending: Ending | None, found: Diagnosis) -> str:
        said = alike(self.context.secrets.scrub(str(self.fault)))
        if isinstance(self.fault, HookFailed):
            return f"{said}: {found.cause}" if found.cause else said
        if ending:
            return found.cause or _describe(ending)
        # It still runs, so an error in its log explains nothing, unless it is a known one or the server is failing.
        is_failing = self.phase == "probe" and not self.is_healthy
        return found.cause if found.cause and (found.known or is_failing) else said

    def _known_death(self, cause: str, found: Diagnosis, known: KnownFailure) -> Died:
        blame = known.blame
        if known.fatal:
            blame = self._blame_for_memory()
            logged = [int(count) for count in _RUNNING_REQUESTS.findall(self.log)]
            streams = self.streams or max(logged, default=0)
            if streams > 1 and known is not catalogue().killed:
                cause = f"{cause.rstrip('.')} (at {streams} streams)"
        knobs = known.knobs_for(self.launch, cause)
        return Died(Failure(cause, self.phase, known.advice_for(self.launch), found.lines, knobs), blame)

    def _blame_for_memory(self) -> Blame:
        return "cold" if self.phase == "boot" and catalogue().compiling.search(self.log) else "settings"


def _innocence(node: NodeState, found: Diagnosis) -> int:
    """Rank a node by how likely it is that the failure began there; the lowest is the likeliest."""
    if _has_starved(node) or (node.ending and node.ending.out_of_memory):
        return 0
    if _says(found, catalogue().lost_peer):
        return 5
    if _says(found, catalogue().waited_for_peer):
        return 4
    if node.ending:
        return 1 if found.is_certain else 3
    return 2 if found.is_certain else 6


def _has_starved(node: NodeState) -> bool:
    return "starved_at_gib" in node.watchdog["extremes"]


def _says(found: Diagnosis, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(found.cause or ""))


def _signal_of(ending: Ending) -> signal.Signals | None:
    """A shell and Docker both report a signal as 128 more than its number."""
    status = ending.status or 0
    return next((one for one in signal.Signals if status in (-one, 128 + one)), None)


def _describe(ending: Ending) -> str:
    if number := _signal_of(ending):
        return f"the server was killed by {number.name}"
    return "the server exited" + ("" if ending.status is None else f" with status {ending.status}")
