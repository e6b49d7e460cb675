"""Broken replies: which of them the reference does not show."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from autotune.analysis import criteria
from autotune.models.figures import grouped
from autotune.records import Failure, Flaw, Speed, Trial

UNDER_LOAD = " under load"


def _judged(trials: Sequence[Trial]) -> Iterator[Speed]:
    for trial in trials:
        yield from trial.speeds
        if trial.soak:
            yield trial.soak


def overlapping_replies(trials: Sequence[Trial]) -> int:
    """How many replies were judged while others were being written."""
    return sum(speed.replies for speed in _judged(trials) if speed.concurrency > 1)


def _tally(trials: Sequence[Trial], *, overlapping: bool) -> tuple[dict[str, list[Flaw]], int]:
    speeds = [speed for speed in _judged(trials) if speed.concurrency > 1 or not overlapping]
    flaws = grouped((flaw for speed in speeds for flaw in speed.flaws), lambda flaw: flaw.kind)
    return flaws, sum(speed.replies for speed in speeds)


def corruption(trials: Sequence[Trial], reference: Sequence[Trial]) -> Failure | None:
    """The failure of one settings' trials, if their replies are broken as the reference's are not."""
    theirs, their_replies = _tally(reference, overlapping=False)
    for overlapping in (False, True):  # sound replies that came alone must not drown those that overlapped
        ours, replies = _tally(trials, overlapping=overlapping)
        for kind, flaws in ours.items():
            shown = len(theirs.get(kind, ()))
            if shown or flaws[0].natural:
                clear = _fisher(len(flaws), replies, shown, their_replies) < criteria.FLAW_SIGNIFICANCE
            else:
                clear = len(flaws) > criteria.STRAY_FLAWS
            if clear:
                alone = len(flaws) > len(_tally(trials, overlapping=True)[0].get(kind, ()))
                under_load = not alone and overlapping_replies(trials) > 0
                cause = f"replies {kind}{UNDER_LOAD * under_load}"
                samples = [flaw.reply for flaw in flaws if flaw.reply]
                lines = (f"{len(flaws)} of {replies} replies {kind}", *samples[:1])
                return Failure(cause, "probe", lines=lines, kind="overlap" if under_load else "other")
    return None


def is_suspect(trials: Sequence[Trial], reference: Sequence[Trial]) -> bool:
    """Whether some reply was broken in a way that the reference never shows, so that more should be read."""
    theirs, ours = (_tally(side, overlapping=False)[0] for side in (reference, trials))
    return any(kind not in theirs and not flaws[0].natural for kind, flaws in ours.items())


def _fisher(flawed: int, replies: int, other_flawed: int, other_replies: int) -> float:
    """Fisher's exact test: the chance of so many flawed replies on the first side, if both sides are alike."""
    both = flawed + other_flawed
    ways = sum(math.comb(replies, own) * math.comb(other_replies, both - own) for own in range(flawed, both + 1))
    return ways / max(1, math.comb(replies + other_replies, both))
