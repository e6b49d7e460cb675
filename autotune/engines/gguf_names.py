"""A GGUF file's weight type, which only its name tells, and the same model's files of other types."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable

_TYPE = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d(?:_(?:\d|k|nl|xxs|xs|xl|[sml]))*|b?f16|fp16|fp?32|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_SHARD = re.compile(r"-(\d{5})-of-\d{5}")
_NAMES = {
    **dict.fromkeys(("float16", "half", "fp16"), "f16"),
    **dict.fromkeys(("float32", "float", "fp32"), "f32"),
    "bfloat16": "bf16",
}


def type_name(name: str) -> str:
    return _NAMES.get(name.lower(), name.lower())


def _last_type(file: str) -> re.Match[str] | None:
    return next(reversed(list(_TYPE.finditer(file, file.rfind("/") + 1))), None)


def type_of(file: str) -> str | None:
    match = _last_type(file)
    return type_name(match[0]) if match else None


def _stem(file: str, kind: str | None) -> str:
    """What the files of one model have in common."""
    name = _SHARD.sub("", posixpath.basename(file)).lower()
    match = _last_type(name)
    name = name[: match.start()] + name[match.end() :] if match else name.replace(kind or "", "")
    return re.sub(r"[-_.]", "", name)


def of_type(files: Iterable[str], kind: str) -> list[str]:
    """The files to load for a weight type: no vision projectors, and only the first of several shards."""
    return [
        file
        for file in files
        if file.lower().endswith(".gguf")
        and (type_of(file) == kind or (not type_of(file) and kind in file.lower()))
        and "mmproj" not in file.lower()
        and all(int(number) == 1 for number in _SHARD.findall(file))
    ]


def sibling(file: str, kind: str, files: Iterable[str]) -> str | None:
    """The one of `files` that holds the same model as `file` in another type."""
    return next((other for other in of_type(files, kind) if _stem(other, kind) == _stem(file, None)), None)


def renamed(file: str, kind: str) -> str | None:
    """What the sibling is likely to be called, where the folder cannot be listed."""
    if not (match := _last_type(file)):
        return None
    return file[: match.start()] + (kind if match[0].islower() else kind.upper()) + file[match.end() :]
