"""Makes sure that a boot has the memory that the last one had."""

from __future__ import annotations

import re
import time
from collections.abc import Callable

from autotune.errors import HostUnavailable
from autotune.hosts.agent import containers, machine
from autotune.hosts.agent.watchdog import Extremes
from autotune.hosts.context import HostContext
from autotune.hosts.host import Host
from autotune.hosts.job import pauses

RECOVERY_LIMIT_S = 180.0
STEADY_S = 20.0  # memory that has not come back for this long is some other program's
_SLACK_GIB = 2.0
_SERVER = re.compile(r"vllm|sglang|llama|trtllm|tritonserver|text-generation|lmstudio", re.I)


def peak_gib(extremes: Extremes, host: Host) -> float | None:
    """Return the most memory that the trial took.

    Without a GPU the server's resident memory is all of it, and other programs' use does not blur the figure.
    """
    return max(extremes.get("resident_gib", 0.0), extremes.get("taken_gib", 0.0) if host.gpu else 0.0) or None


def rival(host: Host, share: float | None) -> str | None:
    """Return a sentence on the other servers that hold the host's memory, if any do."""
    if not (now := host.call(machine.memory)):
        return None
    own_gib = host.gpu["memory_gib"] if host.gpu else None
    total_gib = own_gib or now["total_gib"]
    holders = host.call(containers.memory_holders, now["total_gib"] / 4)
    free_gib = own_gib - sum(holder["gib"] or 0 for holder in holders) if own_gib else now["available_gib"]
    too_little = share is not None and host.gpu is not None and share * total_gib > free_gib

    def is_rival(holder: containers.Holder) -> bool:
        is_server = bool(_SERVER.search(f"{holder['name']} {holder['container']}"))
        if holder["gib"] is None:
            return is_server
        return (is_server and holder["gib"] > total_gib / 10) or (too_little and holder["gib"] > _SLACK_GIB)

    if not (rivals := list(filter(is_rival, holders))):
        return None
    if container := rivals[0]["container"]:
        way_out = f"Stop it first with `docker stop {container}`, or lend it to the study with --pause {container}."
    else:
        way_out = f"Stop it first, such as with `kill {rivals[0]['pid']}`."
    return (
        f"Another server holds the memory of {host}: {'; '.join(map(_describe, rivals[:3]))}. A second one beside it "
        f"could freeze the machine, and autotune stops only what it started. {way_out}"
    )


def _describe(holder: containers.Holder) -> str:
    where = f" in container {holder['container']}" if holder["container"] else ""
    size = f", {holder['gib']:.0f} GiB" if holder["gib"] else ""
    return f"{holder['name']}{where} (pid {holder['pid']}{size})"


class MemoryRecovery:
    """Waits for no more than the last trial took, and only while it is still coming back."""

    def __init__(self, context: HostContext) -> None:
        self.last_peak_gib = 0.0
        self._context = context
        self._level_gib = 0.0

    def wait(self, share: float | None, check: Callable[[], None]) -> None:
        host, floor_gib = self._context.host, self._context.options.memory_floor_gib
        if (available_gib := self._settled(check)) is None:
            return
        if holder := rival(host, share):
            raise HostUnavailable(self._context.secrets.scrub(holder))
        if available_gib < floor_gib:
            raise HostUnavailable(
                f"Only {available_gib:.1f} GiB of memory is available on {host}, which is under the floor of "
                f"{floor_gib:g} GiB before any server has started. Free some, or lower the memory floor."
            )
        self._level_gib, self.last_peak_gib = available_gib, 0.0

    def _settled(self, check: Callable[[], None]) -> float | None:
        began = last_gain = time.monotonic()
        best_gib = 0.0
        for pause in pauses():
            if not (now := self._context.host.call(machine.memory)):
                return None
            if now["available_gib"] > best_gib + 0.25:
                best_gib, last_gain = now["available_gib"], time.monotonic()
            owed_gib = min(self._level_gib - now["available_gib"], self.last_peak_gib)
            if owed_gib <= _SLACK_GIB:
                break
            if time.monotonic() - last_gain > STEADY_S or time.monotonic() - began > RECOVERY_LIMIT_S:
                self._context.say(
                    f"{self._context.host} has {owed_gib:.0f} GiB less memory free than at the last boot."
                )
                break
            self._context.say(f"Waiting for the last trial's memory to come back on {self._context.host}.")
            check()
            time.sleep(pause)
        return now["available_gib"] if now else None
