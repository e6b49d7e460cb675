"""Signs of damage that show in any text, whatever was asked."""

from __future__ import annotations

import unicodedata

_LONGEST_UNIT = 240
_REPEATS = 4
_LOOP_CHARS = 48
_LEAST_CHARS = 12


def loops(text: str) -> bool:
    """Whether `text` ends in one piece said over and over, for a good part of its length."""
    tail = " ".join(text.split())[::-1]
    if len(tail) < _LEAST_CHARS:
        return False
    least = min(len(tail) * 3 // 4, max(_LOOP_CHARS, len(tail) // 4))
    for unit in range(1, _LONGEST_UNIT):
        span = max(least, unit * _REPEATS)
        if span <= len(tail) and tail[: span - unit] == tail[unit:span]:
            return True
    return False


def is_garbage(text: str) -> bool:
    """Whether a reply to an English prompt is broken bytes, mostly other scripts, or hardly words at all."""
    marks = "".join(text.split())
    if len(marks) < _LEAST_CHARS:
        return False
    broken = sum(mark == "\ufffd" or unicodedata.category(mark) in ("Cc", "Co", "Cn") for mark in marks)
    foreign = sum(mark.isalpha() and ord(mark) > 0x24F for mark in marks)
    plain = sum(mark.isalnum() for mark in marks)
    return broken > max(1, 0.03 * len(marks)) or foreign > 0.2 * len(marks) or plain < 0.3 * len(marks)
