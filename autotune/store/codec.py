"""Records to the JSON that Optuna's attributes hold, and back."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from autotune.errors import InputError

# Raise this, and extend migration.py, only for a change that a new field with a default cannot express.
FORMAT = 2
# Fields that quote a log, a model or recorded traffic.
_QUOTED = frozenset({"detail", "reply", "cause", "lines", "errors", "no_effect", "notes", "disturbance", "turns"})
_SCALARS = frozenset({int, float, bool, type(None)})

Record = TypeVar("Record")

_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class Encoder:
    """Encodes records, with secrets scrubbed from what they quote.

    Records are frozen, so it encodes each once: a trial that is saved again costs only what is new in it.
    """

    def __init__(self, scrub: Callable[[str], str]) -> None:
        self._scrub = scrub
        self._known: dict[int, tuple[object, Any]] = {}  # by id; holding the record keeps its id from reuse

    def encode(self, value: Any, *, quoted: bool = False) -> Any:
        if isinstance(value, str):
            # Half of a surrogate pair, as a cut-off reply may end with, could not be read back.
            text = value if value.isascii() else value.encode(errors="replace").decode()
            return self._scrub(text) if quoted and text else text
        if id(value) in self._known:
            return self._known[id(value)][1]
        if isinstance(value, tuple | list):
            return [self.encode(entry, quoted=quoted) for entry in value]
        if hasattr(value, "__dataclass_fields__"):
            document = {
                name: entry if type(entry) in _SCALARS else self.encode(entry, quoted=quoted or name in _QUOTED)
                for name, entry in vars(value).items()
            }
            self._known[id(value)] = value, document
            return document
        if value is None or isinstance(value, int | float):
            return value
        return {self.encode(key): self.encode(entry, quoted=quoted) for key, entry in value.items()}


def encode(record: object, scrub: Callable[[str], str]) -> Any:
    return Encoder(scrub).encode(record)


def decode(kind: type[Record], document: Any) -> Record:
    """Raises ValueError if the document is no such record."""
    record: Record = _adapter(kind).validate_python(document)
    return record


def check_format(name: str, stored_format: int) -> None:
    if stored_format > FORMAT:
        raise InputError(
            f"Study {name!r} is stored in format {stored_format}, and this autotune reads up to {FORMAT}. "
            "Upgrade autotune to open it."
        )
