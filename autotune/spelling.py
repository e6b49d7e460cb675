"""How people type things: durations, and words that are nearly right."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

_UNITS_S = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_DURATION_PART = rf"(\d+(?:\.\d*)?|\.\d+) *({'|'.join(_UNITS_S)})(?![a-z]) *"
# Long enough to stand for "no limit", and well within what timers and dates can hold.
_LONGEST_YEARS = 100


def duration_s(value: object) -> float:
    """Seconds, from 90, 90s or 1h30m. The ValueError says what to write, and its caller says where."""
    text = str(value).strip().lower()
    seconds = 0.0
    if re.fullmatch(r"\d+(\.\d*)?", text):
        seconds = float(text)
    elif re.fullmatch(f"({_DURATION_PART})+", text):
        seconds = sum(float(amount) * _UNITS_S[unit] for amount, unit in re.findall(_DURATION_PART, text))
    if not 0 < seconds <= _LONGEST_YEARS * 365 * _UNITS_S["d"]:
        bound = f"under {_LONGEST_YEARS} years" if seconds else "above zero"
        raise ValueError(f"found {value!r}. Give a duration {bound}, such as 90s, 20m, 8h or 1h30m.")
    return seconds


def did_you_mean(word: str, known: Iterable[str], *, cutoff: float = 0.6) -> str:
    """A sentence with a space before it, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""
