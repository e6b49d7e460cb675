"""What a report is made of, whatever it is shown on. Every string is plain text, which each view must escape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Text:
    text: str
    tone: Literal["plain", "lead", "heading", "warning", "quiet"] = "plain"


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Code:
    """Lines shown exactly as they are: a diff, a command, a log or a reply."""

    text: str
    language: Literal["text", "diff", "sh", "yaml", "markdown"] = "text"


@dataclass(frozen=True)
class Facts:
    """Values by name. An empty one is left out."""

    values: Mapping[str, str]

    @property
    def known(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if value}


@dataclass(frozen=True)
class Table:
    """Rows with the same keys. A column that is empty in every row is left out."""

    rows: Sequence[Mapping[str, str]]
    prose: tuple[str, ...] = ()  # columns of words, which wrap; the others are figures
    title: str | None = None  # the column that names a row, where a phone should show each row as a card
    wide: tuple[str, ...] = ()  # columns that a terminal has no room for
    shown: int | None = None  # rows beyond this many are folded away, or counted where nothing folds
    marked: int | None = None  # index of the row that stands out

    @property
    def columns(self) -> list[str]:
        return [name for name in self.rows[0] if any(row[name] for row in self.rows)] if self.rows else []

    @property
    def head(self) -> Sequence[Mapping[str, str]]:
        return self.rows[: self.shown]

    @property
    def rest(self) -> Sequence[Mapping[str, str]]:
        return self.rows[len(self.head) :]


@dataclass(frozen=True)
class Chart:
    """A picture that costs nothing until a view draws it."""

    name: str  # fit for a file name
    caption: str
    draw: Callable[[Figure], None]
    height_in: float = 3.6


Block = Text | Bullets | Code | Facts | Table | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    folded: bool = False  # detail that few readers want
