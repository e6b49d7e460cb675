"""Text that was filled in from a template, and the way back from an edit of the one to an edit of the other."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate


@dataclass(frozen=True, order=True)
class Edit:
    """New text for a stretch of the old."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Piece:
    """A stretch of a template, and what it became."""

    source: str  # as the template spells it
    text: str  # what it became
    name: str | None = None  # the placeholder, if it is one
    is_missing: bool = False


def apply(text: str, edits: Iterable[Edit]) -> str:
    return Filled((Piece(text, text),)).edit(edits)


@dataclass(frozen=True)
class Filled:
    """A template with its placeholders filled in, piece by piece."""

    pieces: tuple[Piece, ...]

    @cached_property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    def placed(self) -> Iterator[tuple[int, int, Piece]]:
        start = 0
        for piece in self.pieces:
            yield start, start + len(piece.text), piece
            start += len(piece.text)

    def within(self, start: int, end: int) -> list[tuple[int, int, Piece]]:
        """The pieces that make up a stretch of the text, each with its place."""
        return [(low, high, piece) for low, high, piece in self.placed() if low < end and high > start]

    def rewritten(self, text: str, escape: Callable[[str], str]) -> str:
        """The template that gives `text`. Only the words that differ are written anew, through `escape`."""
        old, new = (re.findall(r"\s+|[\w./-]+|.", each) for each in (self.text, text))
        places = [0, *accumulate(map(len, old))]
        edits = [
            Edit(places[low], places[high], escape("".join(new[first:last])))
            for tag, low, high, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
            if tag != "equal"
        ]
        return self.edit(edits, escape)

    def edit(self, edits: Iterable[Edit], escape: Callable[[str], str] = str) -> str:
        """The template with `edits` made. They are placed in the text, and spelled for the template.

        What remains of a placeholder that an edit cuts into is written out through `escape`.
        """
        pending = sorted(edits, key=lambda edit: (edit.start, edit.end))
        parts: list[str] = []
        done = 0

        def keep(piece: Piece, low: int, start: int, end: int) -> None:
            kept = piece.text[start - low : end - low]
            if kept == piece.text:
                parts.append(piece.source)
            else:
                parts.append(kept if piece.source == piece.text else escape(kept))

        for low, high, piece in self.placed():
            while pending and pending[0].start < high:
                edit = pending.pop(0)
                if edit.start > max(done, low):
                    keep(piece, low, max(done, low), edit.start)
                parts.append(edit.text)
                done = max(done, edit.end)
            if done < high or done <= low == high:
                keep(piece, low, max(done, low), high)
        return "".join(parts) + "".join(edit.text for edit in pending)
