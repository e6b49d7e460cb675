"""The images of a sample, which are stored once each and apart from the messages that refer to them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from autotune.traffic.masking import Masker
from autotune.traffic.prompts import is_attachment

_REFERENCE = "autotune-image:"


class Storable:
    """Makes a message fit to be stored: each image moves to `images` and leaves a reference, and secrets are masked."""

    def __init__(self) -> None:
        self.images: dict[str, str] = {}
        self._mask = Masker()
        # Windows repeat a conversation's history. This is by identity, and holding a message keeps its id from reuse.
        self._known: dict[int, tuple[Any, Any]] = {}

    def __call__(self, message: Any) -> Any:
        if id(message) not in self._known:
            self._known[id(message)] = message, self._mask(_with_strings(message, self._take_out))
        return self._known[id(message)][1]

    def _take_out(self, key: str, data: str) -> str:
        if not is_attachment(key, data):
            return data
        digest = hashlib.sha256(data.encode(errors="replace")).hexdigest()[:32]
        self.images[digest] = data
        return _REFERENCE + digest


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
