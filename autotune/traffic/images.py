"""The images of a sample, which are stored once each and apart from the messages that refer to them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from autotune.traffic.prompts import is_attachment

_REFERENCE = "autotune-image:"


def taken_out(value: Any, images: dict[str, str]) -> Any:
    """Move the data of each image in a JSON value to `images`, and leave a reference to it."""

    def take_out(key: str, data: str) -> str:
        if not is_attachment(key, data):
            return data
        digest = hashlib.sha256(data.encode(errors="replace")).hexdigest()[:32]
        images[digest] = data
        return _REFERENCE + digest

    return _with_strings(value, take_out)


def restored(value: Any, images: Mapping[str, str]) -> Any:
    """Put the data of each image back in place of its reference."""

    def restore(_: str, text: str) -> str:
        return images.get(text.removeprefix(_REFERENCE), text) if text.startswith(_REFERENCE) else text

    return _with_strings(value, restore)


def _with_strings(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _with_strings(inner, change, name) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(inner, change, key) for inner in value]
    return change(key, value) if isinstance(value, str) else value
