"""Finds the errors and broken replies of one settings that the reference and the baseline do not have."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autotune.analysis import criteria, endings
from autotune.analysis.endings import speeds_of
from autotune.models.figures import grouped
from autotune.records import Failure, Flaw, Trial
from autotune.space import RECIPE

UNDER_LOAD = " under load"


def corruption(trials: Sequence[Trial], reference: Sequence[Trial], baseline: Sequence[Trial] = ()) -> Failure | None:
    """Return the failure of one settings' trials, if they serve less or their replies are more often broken."""
    return _broken_replies(trials, reference) or regression(trials, reference, baseline)


def regression(trials: Sequence[Trial], reference: Sequence[Trial], baseline: Sequence[Trial] = ()) -> Failure | None:
    """Compare errors, endings and lengths on the same requests.

    Whatever the baseline serves must be served, even if plain settings do not serve it. A longer context than the
    baseline's is asked of nobody. The baseline's replies are a standard only if they are sound themselves.
    """
    sound = reference if not baseline or corruption(baseline, reference) else [*reference, *baseline]
    is_comparison = any(RECIPE in trial.settings for trial in trials)  # other models write at other lengths
    return (
        endings.regression(trials, baseline, (endings.TOO_LONG, *endings.ERRORS), "your recipe")
        or endings.regression(trials, reference, endings.ERRORS, "the reference")
        or endings.regression(
            trials, sound, endings.REPLIES + (() if is_comparison else endings.LENGTHS), "the reference"
        )
    )


def overlapping_replies(trials: Sequence[Trial]) -> int:
    """Count the replies that were judged while others were being written."""
    return sum(speed.replies for speed in speeds_of(trials) if speed.concurrency > 1)


def is_suspect(trials: Sequence[Trial], reference: Sequence[Trial]) -> bool:
    """Tell whether some reply was broken in a way that the reference never shows, so that more should be read."""
    theirs, ours = (_tally(side, overlapping=False)[0] for side in (reference, trials))
    return any(_unnatural(flaws) and not _unnatural(theirs.get(kind, [])) for kind, flaws in ours.items())


def _unnatural(flaws: Sequence[Flaw]) -> int:
    return sum(not flaw.natural for flaw in flaws)


def _tally(trials: Sequence[Trial], *, overlapping: bool) -> tuple[dict[str, list[Flaw]], int]:
    speeds = [speed for speed in speeds_of(trials) if speed.concurrency > 1 or not overlapping]
    flaws = grouped((flaw for speed in speeds for flaw in speed.flaws), lambda flaw: flaw.kind)
    return flaws, sum(speed.replies for speed in speeds)


def _broken_replies(trials: Sequence[Trial], reference: Sequence[Trial]) -> Failure | None:
    theirs, their_replies = _tally(reference, overlapping=False)
    for overlapping in (False, True):  # sound replies that came alone must not drown those that overlapped
        ours, replies = _tally(trials, overlapping=overlapping)
        for kind, flaws in ours.items():
            shown = theirs.get(kind, [])
            is_new = _unnatural(flaws) > criteria.STRAY_FLAWS and not _unnatural(shown)
            if is_new or _fisher(len(flaws), replies, len(shown), their_replies) < criteria.FLAW_SIGNIFICANCE:
                alone = len(flaws) > len(_tally(trials, overlapping=True)[0].get(kind, ()))
                under_load = not alone and overlapping_replies(trials) > 0
                cause = f"replies {kind}{UNDER_LOAD * under_load}"
                samples = [flaw.reply for flaw in flaws if flaw.reply]
                lines = (f"{len(flaws)} of {replies} replies {kind}", *samples[:1])
                return Failure(cause, "probe", lines=lines, kind="overlap" if under_load else "other")
    return None


def _fisher(flawed: int, replies: int, other_flawed: int, other_replies: int) -> float:
    """Fisher's exact test: the chance of so many flawed replies on the first side, if both sides are alike."""
    both = flawed + other_flawed
    ways = sum(math.comb(replies, own) * math.comb(other_replies, both - own) for own in range(flawed, both + 1))
    return ways / max(1, math.comb(replies + other_replies, both))
