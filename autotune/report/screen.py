"""Blocks on a terminal. Nothing is handed to rich as a string, so nothing is read as its markup."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping

import rich.box
import rich.table
import rich.text
from rich.console import Console
from rich.padding import Padding

from autotune.report import wording
from autotune.report.blocks import Block, Bullets, Chart, Code, Facts, Readings, Section, Table, Text, Toned

_STYLES = {"lead": "bold", "heading": "italic", "warning": "bold red", "caution": "yellow", "quiet": "dim", "plain": ""}
_COLOURS = {"good": "green", "bad": "red", "plain": ""}
_GAP = 2  # between the columns of a table
_LONGEST_WHOLE_WORD = 24  # in a column of words; `kv_cache_dtype=fp8_e4m3,` just fits


def literal(text: str, style: str = "") -> rich.text.Text:
    return rich.text.Text(wording.printable(text), style)


def write(console: Console, text: str, style: str = "", indent: str | None = None) -> None:
    """Print text folded to the console's width, on a terminal or not."""
    console.print(literal(wording.wrapped(text, console.width, indent), style), soft_wrap=True)


def say(console: Console, text: str, style: str = "") -> None:
    """Print a message. A log gets the line whole, so that it can be searched."""
    if console.is_terminal:
        write(console, text, style)
    else:
        console.print(literal(text, style), soft_wrap=True)


def show_sections(console: Console, sections: Iterable[Section]) -> None:
    for section in sections:
        console.print()
        write(console, section.title, "bold underline")
        show(console, section.blocks)


def show(console: Console, blocks: Iterable[Block]) -> None:
    for block in blocks:
        match block:
            case Text():
                if block.tone == "heading":
                    console.print()
                write(console, block.text, _STYLES[block.tone])
            case Readings():
                _readings(console, block)
            case Bullets():
                for item in block.items:
                    write(console, f"- {item}", indent="  ")
            case Facts():
                _facts(console, block.known)
            case Code(language="log"):
                write(console, textwrap.indent(block.text, "  "), "cyan")
            case Code():
                # Never folded, so that a command or a table can be copied.
                console.print(literal(textwrap.indent(wording.printable(block.text), "  "), "cyan"), soft_wrap=True)
            case Table():
                _table(console, block)
            case Chart():
                pass


def _readings(console: Console, readings: Readings) -> None:
    lines: list[rich.text.Text] = []
    for reading in readings.items:
        piece = literal(str(reading), _COLOURS[reading.tone])
        if lines and lines[-1].cell_len + piece.cell_len + 4 <= console.width:
            lines[-1].append("    ").append(piece)
        else:
            lines.append(literal("  ").append(piece))
    for line in lines:
        console.print(line)


def _facts(console: Console, facts: Mapping[str, str]) -> None:
    margin = 2 + max(map(len, facts), default=0)
    for name, value in facts.items():
        for index, line in enumerate(value.split("\n")):
            write(console, ("" if index else f"{name}:").ljust(margin) + line, indent=" " * margin)


def _table(console: Console, table: Table) -> None:
    """Draw a table without breaking a figure.

    If it is too wide, the optional columns go first. Then each row's title moves above it, or else each row is a list.
    """
    needed = [name for name in table.columns if name not in table.wide]
    widths = _widths(table, table.columns, console.width)
    if widths is None or any(widths[name] < _natural(table, name) for name in widths):
        widths = _widths(table, needed, console.width)
    if widths:
        _draw(console, table, widths)
    elif table.title and (widths := _widths(table, [n for n in needed if n != table.title], console.width - _GAP)):
        _draw_under_titles(console, table, table.title, widths)
    else:
        for row in table.head:
            _facts(console, Facts(row).known)
            console.print()
    if table.rest:
        write(console, f"And {wording.count(len(table.rest), 'more row')}.", "dim")


def _natural(table: Table, name: str) -> int:
    return max([*map(len, name.split()), *(literal(row[name]).cell_len for row in table.head)])


def _narrowest(table: Table, name: str) -> int:
    """Return a column's least width. Words fold at any space, and a figure only before its interval."""
    pieces = name.split()
    for row in table.head:
        cell = wording.printable(row[name])
        if name in table.prose or cell[:1].isalpha():
            pieces += [word[:_LONGEST_WHOLE_WORD] for word in cell.split()]
        else:
            pieces += cell.replace(" (", "\n(").split("\n")
    return max(map(len, pieces))


def _widths(table: Table, columns: list[str], room: int) -> dict[str, int] | None:
    widths = {name: _narrowest(table, name) for name in columns}
    spare = room - sum(widths.values()) - _GAP * (len(columns) - 1)
    if spare < 0:
        return None
    wanted = {name: _natural(table, name) for name in columns}
    # A figure gets its interval beside it, or nothing more. Those that need the least room come first.
    for name in sorted(columns, key=lambda name: wanted[name] - widths[name]):
        if name not in table.prose and 0 < wanted[name] - widths[name] <= spare:
            spare -= wanted[name] - widths[name]
            widths[name] = wanted[name]
    while spare and (short := [name for name in table.prose if name in widths and widths[name] < wanted[name]]):
        widths[min(short, key=widths.__getitem__)] += 1
        spare -= 1
    return widths


def _draw(console: Console, table: Table, widths: Mapping[str, int]) -> None:
    drawn = _empty(table, widths)
    for index, row in enumerate(table.head):
        drawn.add_row(*_cells(table, row, widths), style="bold" if index == table.marked else None)
    console.print(drawn)


def _draw_under_titles(console: Console, table: Table, title: str, widths: Mapping[str, int]) -> None:
    for index, row in enumerate(table.head):
        if index == 0:
            console.print(Padding.indent(_empty(table, widths), _GAP))
        write(console, row[title], "bold" if index == table.marked else "")
        drawn = _empty(table, widths)
        drawn.show_header = False
        drawn.add_row(*_cells(table, row, widths))
        console.print(Padding.indent(drawn, _GAP))


def _empty(table: Table, widths: Mapping[str, int]) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, _GAP - 1, 0, 0), pad_edge=False)
    for name, width in widths.items():
        drawn.add_column(
            literal(name), justify="left" if name in table.prose else "right", width=width, overflow="fold"
        )
    return drawn


def _cells(table: Table, row: Mapping[str, str], widths: Mapping[str, int]) -> Iterator[rich.text.Text]:
    for name, width in widths.items():
        cell = row[name]
        colour = _COLOURS[cell.tone] if isinstance(cell, Toned) else ""
        is_folded = name not in table.prose and len(cell) > width
        yield literal(cell.replace(" (", "\n(") if is_folded else cell, colour)
