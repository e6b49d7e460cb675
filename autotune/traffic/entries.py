"""The entries of a file of JSON, however they are laid out: one on each line, spread over lines, or in one list."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files import read_text, repair_paste
from autotune.traffic import recording, saved

_LIMIT_BYTES = 64 << 20  # of a file that is read whole, in any encoding and with the slips of hand editing
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,(?=\s*[}\]])')  # text is matched only to be kept
_BETWEEN = re.compile(r"(?:[\s,\ufeff\u200b]+|(?:#|//|```)[^\n]*)*")


def read(path: Path, *, any_size: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield each entry's place, as a message names it, and its value."""
    if any_size and recording.is_recording(path):
        return recording.lines(path)
    if any_size and is_large(path):
        return _streamed(path)
    return _whole(path)


def is_large(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > _LIMIT_BYTES


def _streamed(path: Path) -> Iterator[tuple[str, Any]]:
    import ijson

    number = 0
    try:
        with path.open("rb") as file:
            if file.peek().startswith(codecs.BOM_UTF8):
                file.read(len(codecs.BOM_UTF8))
            inside = "item" if file.peek().lstrip().startswith(b"[") else ""
            for number, value in enumerate(ijson.items(file, inside, multiple_values=True, use_float=True), 1):
                yield f"entry {number}", value
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None
    except (ijson.JSONError, UnicodeError):  # their words quote the file
        raise InputError(
            f"{path}, entry {number + 1} is not valid JSON. A file above {_LIMIT_BYTES >> 20} MiB must be strict JSON "
            "or JSONL, in UTF-8. If it was downloaded, check that it is whole."
        ) from None


def _whole(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path, limit_bytes=_LIMIT_BYTES)
    try:
        try:
            values = list(_values(text))
        except json.JSONDecodeError:
            values = list(_values(_TRAILING_COMMA.sub(r"\1", repair_paste(text))))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno} is not valid JSON: {error.msg}. "
            'Write one object on each line, like {"prompt": "Why is the sky blue?"}.'
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply, or holds an endless number. Check the file.") from None
    for line, value in values:
        if isinstance(value, list) and not (value and saved.is_message(value[0])):
            yield from ((f"entry {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line."""
    decoder, at, line = json.JSONDecoder(strict=False), 0, 1
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        line += text.count("\n", at, gap.end())
        value, at = decoder.raw_decode(text, gap.end())
        yield line, value
        line += text.count("\n", gap.end(), at)
