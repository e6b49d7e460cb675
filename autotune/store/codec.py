"""Records to the JSON that Optuna's user attributes hold, and back."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from autotune.errors import InputError

# Raise this, and migrate in `decode`, only for a change that a new field with a default cannot express.
FORMAT = 1
# Fields that quote a log or a model.
_QUOTED = frozenset({"detail", "reply", "cause", "lines", "errors", "no_effect", "notes"})

Record = TypeVar("Record")


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def encode(record: object, scrub: Callable[[str], str]) -> Any:
    return _plain(record, scrub, quoted=False)


def _plain(value: Any, scrub: Callable[[str], str], *, quoted: bool) -> Any:
    if isinstance(value, str):
        # Half of a surrogate pair, as a cut-off reply may end with, could not be read back.
        text = value if value.isascii() else value.encode(errors="replace").decode()
        return scrub(text) if quoted and text else text
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, tuple | list):
        return [_plain(entry, scrub, quoted=quoted) for entry in value]
    fields = vars(value) if hasattr(value, "__dataclass_fields__") else value
    return {
        _plain(key, scrub, quoted=False): _plain(entry, scrub, quoted=quoted or key in _QUOTED)
        for key, entry in fields.items()
    }


def decode(kind: type[Record], document: Any) -> Record:
    record: Record = _adapter(kind).validate_python(document)
    return record


def check_format(name: str, stored_format: int) -> None:
    if stored_format > FORMAT:
        raise InputError(
            f"Study {name!r} is stored in format {stored_format}, and this autotune reads up to {FORMAT}. "
            "Upgrade autotune to open it."
        )
