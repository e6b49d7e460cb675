"""Whether a test holds: True, False, or None where only running the script would tell."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from autotune.recipes.script.expansion import SOMETHING, Expander

_ORDER = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def holds(spelled: Sequence[str], expander: Expander) -> bool | None:
    """Of `[ ... ]`, `[[ ... ]]` or `test ...`. Only comparisons of known text are decided."""
    inner = list(spelled[1:] if spelled[0] == "test" else spelled[1:-1])
    if spelled[0] == "[[":
        return _extended(inner, expander)
    seen = []
    for word in inner:
        for value in expander.words(word):
            text = expander.tested(value)
            if text != "" or '"' in word or "'" in word:  # an unquoted variable with no value leaves no word
                seen.append(text)
    return _compared(seen)


def matches(subject: str | None, pattern: str, expander: Expander) -> bool | None:
    """Whether text matches a pattern as it is spelled in a `case` or after `==`."""
    if pattern == "*":
        return True
    wanted = expander.tested(expander.value(pattern))
    if subject is None or wanted is None or expander.may_ignore_case:
        return None
    pattern = re.sub(r'"[\w./:-]+"', "x", pattern)  # as in *"FP8"*, where the quotes change nothing
    if re.fullmatch(r""""[^"]*"|'[^']*'""", pattern) or not re.search(r"[*?\[(]", wanted):
        return _equal(subject, wanted)
    if re.search(r"""["'\\(]|\[[\^[]""", pattern) or SOMETHING in subject + wanted:
        return None
    return fnmatchcase(subject, wanted)


def counts_arguments(spelled: str, expander: Expander) -> bool | None:
    """Of `(( $# ))` or `(( $# > 0 ))`. No other arithmetic is decided."""
    count = expander.value("$#")
    is_count = re.fullmatch(r"""\(\( *"?\$#"? *(> *0 *)?\)\)""", spelled)
    return count != "0" if is_count and count.isdecimal() else None


def negated(result: bool | None) -> bool | None:
    return None if result is None else not result


def any_of(results: Sequence[bool | None]) -> bool | None:
    return True if True in results else None if None in results else False


def _extended(words: list[str], expander: Expander) -> bool | None:
    if "(" in words or "=~" in words:
        return None
    if "||" in words:
        at = words.index("||")
        return any_of([_extended(side, expander) for side in (words[:at], words[at + 1 :])])
    if "&&" in words:
        at = words.index("&&")
        return negated(any_of([negated(_extended(side, expander)) for side in (words[:at], words[at + 1 :])]))
    if words[:1] == ["!"]:
        return negated(_extended(words[1:], expander))
    seen = [expander.tested(expander.value(word)) for word in words]
    if len(words) == 3 and words[1] in ("=", "==", "!="):
        result = matches(seen[0], words[2], expander)
        return negated(result) if words[1] == "!=" else result
    return _compared(seen)


def _compared(seen: Sequence[str | None]) -> bool | None:
    match seen:
        case []:
            return False
        case [str(text)] | ["-n", str(text)]:
            return text != ""
        case ["-z", str(text)]:
            return text == ""
        case [str(left), "=" | "==", str(right)]:
            return _equal(left, right)
        case [str(left), "!=", str(right)]:
            return negated(_equal(left, right))
        case [str(left), str(sign), str(right)] if sign in _ORDER:
            are_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,15}", side) for side in (left, right))
            return bool(_ORDER[sign](int(left), int(right))) if are_numbers else None
        case ["!", *rest]:
            return negated(_compared(rest))
    return None


def _equal(left: str, right: str) -> bool | None:
    return None if SOMETHING in left + right and left and right else left == right
