"""A knob's value as text on a command line, and back."""

from __future__ import annotations

import json
import re
from typing import Any

from autotune.space import Value

NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_YES_AND_NO = (("true", "false"), ("on", "off"), ("yes", "no"), ("enabled", "disabled"), ("1", "0"))


def typed(text: str) -> Value:
    """A number if it would be written back as `text`, so that `25.10` and `007` stay as they are."""
    if len(text) < 20 and NUMBER.fullmatch(text):
        number = int(text) if text.lstrip("+-").isdigit() else float(text)
        if str(number) == text:
            return number
    return text


def truth(value: Value) -> bool | None:
    """What `value` means as a switch; None if it is no word for yes or no."""
    word = str(value).lower()
    return next((word == yes for yes, no in _YES_AND_NO if word in (yes, no)), None)


def yes_or_no(on: bool, like: Value, otherwise: tuple[str, str]) -> str:
    """`on` in the same vocabulary as `like`: `off` beside `on`, `0` beside `1`."""
    yes, no = next((pair for pair in _YES_AND_NO if str(like).lower() in pair), otherwise)
    word = yes if on else no
    return word.title() if like in ("True", "False") else word


def json_object(text: object) -> dict[str, Any] | None:
    try:
        found = json.loads(text) if isinstance(text, str) else None
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def flat(found: object) -> Value:
    """A piece of JSON as a knob's value: lists and objects become their text."""
    if found is None or isinstance(found, bool | int | float | str):
        return found
    return json.dumps(found, separators=(",", ":"), default=str)


def nested(value: Value) -> object:
    """The inverse of `flat`."""
    if isinstance(value, str) and (value.startswith(("{", "[")) or NUMBER.fullmatch(value)):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def gist(value: Value) -> Value:
    """One value for every way of writing it: `0.80` and 0.8, `on` and true, JSON in any order."""
    if isinstance(value, str):
        if NUMBER.fullmatch(value):
            return float(value)
        if (found := json_object(value)) is not None:
            return json.dumps(found, sort_keys=True)
        if (on := truth(value)) is not None:
            return on
    return value


def whole(value: object) -> int | None:
    """`value` as a count, if it is one. Logs write thousands with commas."""
    text = str(value).replace(",", "")
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None
