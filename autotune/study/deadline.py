"""The hard stop behind `--until`. The search plans to end in time; this ends whatever overruns all the same."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import datetime

from autotune.errors import AutotuneError
from autotune.records import Goal

# Removing a server and mirroring take some seconds, and up to a minute while a large one gives its memory back.
_CLEAN_UP_S = (10.0, 60.0)
_CLEAN_UP_SHARE = 0.1  # of the time that is left, so that a study of a few minutes still gets most of them
_LOOK_S = 0.5  # it looks at the wall clock, since a timer would not count the time that a laptop sleeps


class TimeIsUp(AutotuneError):
    """The work was cut off, so that the host is free by the promised time."""

    def __init__(self, until: float) -> None:
        super().__init__(f"Stopped so that the host is free by {clock_time(until)}.")


def clock_time(moment: float) -> str:
    """Return a local time of day, with its date unless it lies within the next day."""
    return f"{datetime.fromtimestamp(moment):{'%H:%M' if 0 < moment - time.time() < 86400 else '%Y-%m-%d %H:%M'}}"


def with_time_to_clean_up(goal: Goal) -> Goal:
    if goal.until is None:
        return goal
    least_s, most_s = _CLEAN_UP_S
    clean_up_s = min(most_s, max(least_s, _CLEAN_UP_SHARE * (goal.until - time.time())))
    return replace(goal, handback_s=clean_up_s)


def has_passed(goal: Goal) -> bool:
    """Say whether all the time before `until` is gone, but for what freeing the host needs."""
    return goal.until is not None and time.time() >= goal.until - goal.handback_s


def hard_stop(goal: Callable[[], Goal]) -> AbstractContextManager[None]:
    """Raise TimeIsUp from the block once the goal's time has passed."""

    def time_is_up() -> TimeIsUp | None:
        now = goal()
        return TimeIsUp(now.until) if now.until and has_passed(now) else None

    return interrupted_by(time_is_up)


@contextmanager
def interrupted_by(look: Callable[[], AutotuneError | None]) -> Iterator[None]:
    """Call `look` again and again, and raise the first error that it returns from the block. For the main thread.

    It interrupts the block as Ctrl-C does, which every download, boot and probe already winds down from.
    """
    done, looking = threading.Event(), threading.Lock()
    errors: list[AutotuneError] = []

    def watch() -> None:
        while not done.wait(_LOOK_S):
            with looking:
                if not done.is_set() and (error := look()):
                    errors.append(error)
                    signal.pthread_kill(main_thread, signal.SIGINT)
                    return

    main_thread = threading.get_ident()
    try:
        try:
            threading.Thread(target=watch, daemon=True).start()
            yield
        finally:
            done.set()
            with looking:  # so that a look which is under way interrupts nothing after the block
                pass
    except KeyboardInterrupt:
        if not errors:
            raise
        raise errors[0] from None
