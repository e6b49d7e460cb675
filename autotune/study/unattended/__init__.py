"""Borrow a host for a study and give it back: --pause and --on-end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from autotune.errors import AutotuneError
from autotune.store import StoredStudy
from autotune.study.unattended import on_end
from autotune.study.unattended.on_end import remember as remember_on_end
from autotune.study.unattended.pause import check, keep_time_for_hand_back, paused_names, unpaused_servers
from autotune.study.unattended.paused_host import PausedHost, paused_hosts, restore

__all__ = [
    "StillPaused",
    "borrowed",
    "check",
    "keep_time_for_hand_back",
    "remember_on_end",
    "settle",
    "still_paused",
    "unpaused_servers",
]


@contextmanager
def borrowed(stored: StoredStudy, hosts: Sequence[str], say: Callable[[str], None]) -> Iterator[None]:
    """Pause the owner's containers for the block. However it ends, start them again, and then run --on-end."""
    borrowed_hosts = [PausedHost(stored, host, say) for host in hosts]
    is_due = False
    try:
        with ExitStack() as locks:
            for host in borrowed_hosts:
                locks.enter_context(host.locked())
            on_end.promise(stored)
            try:
                with ExitStack() as pauses:
                    names = paused_names(replace(stored.header.launch, hosts=tuple(hosts)))
                    # All are guarded before any stops, since one node of a cluster takes the others with it.
                    for stop in [pauses.enter_context(host.guarded(names)) for host in borrowed_hosts]:
                        stop()
                    yield
            finally:
                is_due = on_end.claim(stored)
                left_down = restore(borrowed_hosts)
    finally:
        if is_due:
            on_end.run(stored, say)
    _raise(left_down)


def settle(stored: StoredStudy, say: Callable[[str], None], *, repeats_report: bool = False) -> None:
    """Finish what a killed run left undone, or wait for a run that is starting the owner's containers.

    With `repeats_report` it says what that run said of them, which a detached run said to a file.
    """
    hosts = paused_hosts(stored, say)
    with ExitStack() as locks:
        free = [host for host in hosts if locks.enter_context(host.taken_over(repeats_report=repeats_report))]
        left_down = restore(free)
    if free == hosts and on_end.claim(stored):
        on_end.run(stored, say)
    _raise(left_down)


def still_paused(stored: StoredStudy) -> str | None:
    """Return a warning if a run has ended and the owner's containers are not running again."""
    names = [name for host in paused_hosts(stored, print) for name in host.still_paused()]
    fix = f"`autotune study stop {stored.name}` starts it now."
    return f"Your server is still paused: {', '.join(names)}. {fix}" if names else None


class StillPaused(AutotuneError):
    """A container of the owner's did not come back. Its cause has been said."""


def _raise(left_down: Sequence[str]) -> None:
    if left_down:
        raise StillPaused(f"Not running again: {', '.join(left_down)}. `autotune study stop` tries once more.")
