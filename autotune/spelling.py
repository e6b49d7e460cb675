"""How people type things: durations, and words that are nearly right."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) *"


def duration_s(value: object) -> float:
    """Seconds, from 90, 90s or 1h30m. The ValueError says what to write, and its caller says where."""
    text = str(value).strip().lower()
    seconds = 0.0
    if re.fullmatch(r"\d+(\.\d*)?", text):
        seconds = float(text)
    elif re.fullmatch(f"({_DURATION_PART})+", text):
        seconds = sum(float(amount) * _UNITS_S[unit[0]] for amount, unit in re.findall(_DURATION_PART, text))
    if not 0 < seconds < math.inf:
        raise ValueError(f"found {value!r}. Give a duration above zero, such as 90s, 20m, 8h or 1h30m.")
    return seconds


def did_you_mean(word: str, known: Iterable[str], *, cutoff: float = 0.6) -> str:
    """A sentence with a space before it, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""
