"""What a report is made of, whatever it is shown on. Every string is plain text, which each view must escape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Tone = Literal["plain", "good", "bad"]


class Toned(str):
    """A cell of a table that is good or bad news. A view without colour takes it as the string that it is."""

    tone: Tone

    def __new__(cls, text: str, tone: Tone = "plain") -> Self:
        toned = super().__new__(cls, text)
        toned.tone = tone
        return toned


@dataclass(frozen=True)
class Text:
    """A paragraph. A `warning` makes the results suspect; a `caution` is a price of following them."""

    text: str
    tone: Literal["plain", "lead", "heading", "warning", "caution", "quiet"] = "plain"


@dataclass(frozen=True)
class Tile:
    """One figure of the verdict's settings. `before` is the recipe's own, and empty if nothing changes."""

    name: str
    before: str
    after: str
    tone: Tone = "plain"  # good or bad only if the interval of the change excludes none; only then is there an arrow
    link: str = "was"  # the words that introduce `before`

    def __str__(self) -> str:
        if not self.before:
            return f"{self.name} {self.after}"
        number, _, unit = self.before.partition(" ")
        before = number if self.after.endswith(f" {unit}") else self.before
        if self.tone == "plain":
            return f"{self.name} {self.after} ({self.link} {before})"
        return f"{self.name} {before} -> {self.after}"


@dataclass(frozen=True)
class Readings:
    """A few figures side by side."""

    items: Sequence[Tile]


@dataclass(frozen=True)
class Bullets:
    """A list whose order carries no meaning."""

    items: Sequence[str]


@dataclass(frozen=True)
class Code:
    """Lines shown exactly as they are: a diff, a command, a log or a reply."""

    text: str
    language: Literal["text", "log", "diff", "sh", "yaml", "markdown"] = "text"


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
    title: str | None = None  # the column that names a row, which a narrow screen puts above the row's figures
    wide: tuple[str, ...] = ()  # columns that a narrow terminal leaves out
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


Block = Text | Readings | Bullets | Code | Facts | Table | Chart


@dataclass(frozen=True)
class Section:
    """A titled part of a report."""

    title: str
    blocks: Sequence[Block]
    folded: bool = False  # detail that few readers want
