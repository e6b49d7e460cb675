"""The header of a GGUF file. The `gguf` package reads it too, but the host has no packages."""

from __future__ import annotations

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

# The format's type numbers -> struct's codes.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_TEXT_BYTES = 256  # beyond it lie chat templates and licences
_MOST_KEYS = 1000  # real files have about 50


def header(path: str) -> dict[str, Any] | None:
    """Return its numbers, switches and short texts, by key. None if the file is absent, damaged or no GGUF."""
    try:
        with Path(path).open("rb") as file:
            magic, _version, _tensors, keys = struct.unpack("<4sIQQ", file.read(24))
            if magic != b"GGUF" or keys > _MOST_KEYS:
                return None
            entries = [(_text(file), _value(file, _number(file, "I"))) for _ in range(keys)]
    except (OSError, struct.error, KeyError, ValueError, OverflowError, RecursionError):
        return None
    return {key: value for key, value in entries if key and value is not None}


def _number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(f"<{code}")))[0]


def _text(file: BinaryIO) -> str | None:
    length = _number(file, "Q")
    if length <= _LONGEST_TEXT_BYTES:
        return file.read(length).decode(errors="replace")
    file.seek(length, os.SEEK_CUR)
    return None


def _value(file: BinaryIO, kind: int) -> Any:
    """Read one value. Return None for one that is passed over."""
    if kind == _STRING:
        return _text(file)
    if kind != _ARRAY:
        number = _number(file, _NUMBERS[kind])
        return number if math.isfinite(number) else None
    item_kind, count = _number(file, "I"), _number(file, "Q")
    if item_kind in _NUMBERS:
        file.seek(count * struct.calcsize(f"<{_NUMBERS[item_kind]}"), os.SEEK_CUR)
    else:
        for _ in range(count):
            _value(file, item_kind)
    return None
