"""Borrow a host for a study and give it back: --pause and --on-end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from autotune.errors import AutotuneError
from autotune.store import StoredStudy
from autotune.study.unattended import on_end
from autotune.study.unattended.hand_back import Loan, loans_of
from autotune.study.unattended.on_end import remember as remember_on_end
from autotune.study.unattended.pause import check, keep_time_for_hand_back, unpaused_servers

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
    names = stored.header.launch.pause
    loans = [Loan(stored, host, say) for host in hosts]
    is_due = False
    try:
        with ExitStack() as stack:
            for loan in loans:
                stack.enter_context(loan.held())
            on_end.promise(stored)
            try:
                for loan in loans:
                    loan.pause(names)
                yield
            finally:
                is_due = on_end.claim(stored)
                left_down = [name for loan in loans for name in loan.hand_back()]
    finally:
        if is_due:
            on_end.run(stored, say)
    _raise(left_down)


def settle(stored: StoredStudy, say: Callable[[str], None]) -> None:
    """Do what a killed run still owes, once its trial's server is gone. Waits for a hand-back that is under way."""
    left_down: list[str] = []
    is_in_use = False
    for loan in loans_of(stored, say):
        with loan.taken_over() as is_free:
            is_in_use |= not is_free
            left_down += loan.hand_back() if is_free else ()
    if not is_in_use and on_end.claim(stored):
        on_end.run(stored, say)
    _raise(left_down)


def still_paused(stored: StoredStudy) -> str | None:
    """A warning, if a run has ended without starting the owner's containers again."""
    names = [name for loan in loans_of(stored, print) for name in loan.abandoned()]
    fix = f"`autotune study stop {stored.name}` starts it again."
    return f"Your server is still paused: {', '.join(names)}. {fix}" if names else None


class StillPaused(AutotuneError):
    """A container of the owner's did not come back. Its cause has been said."""


def _raise(left_down: Sequence[str]) -> None:
    if left_down:
        raise StillPaused(f"Not running again: {', '.join(left_down)}. `autotune study stop` tries once more.")
