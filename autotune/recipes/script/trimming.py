"""`${NAME##*/}` and its kin, which owners use to name a server after its model. Only plain patterns are worked out."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

TRIMS = re.compile(r"\$\{([A-Za-z_]\w*)(,,|\^\^|(?:##?|%%?)[\w*?./:@=,+-]+|//?(?:[\w.:@+-]|\\/)+(?:/[\w.:@+-]*)?)\}")
_LONGEST = 1000  # characters; each cut of the text is tried against the pattern


def trimmed(text: str, operation: str) -> str | None:
    """What is left of `text` by the second group of `TRIMS`, or None if that is not certain."""
    if len(text) > _LONGEST or not text.isascii():
        return None
    if operation in (",,", "^^"):
        return text.lower() if operation == ",," else text.upper()
    sign, is_doubled = operation[0], operation[0] == operation[1]
    operand = operation[1 + is_doubled :]
    if sign == "/":
        old, _, new = re.sub(r"\\/", "\0", operand).partition("/")
        return text.replace(old.replace("\0", "/"), new, -1 if is_doubled else 1)
    cuts = [(text[:at], text[at:]) if sign == "#" else (text[at:], text[:at]) for at in range(len(text) + 1)]
    left = [kept for removed, kept in cuts if fnmatchcase(removed, operand)]
    return (min if is_doubled else max)(left, key=len, default=text)
