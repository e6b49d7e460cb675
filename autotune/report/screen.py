"""Blocks on a terminal. Nothing is handed to rich as a string, so nothing is read as its markup."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

import rich.box
import rich.table
import rich.text
from rich.console import Console

from autotune.report import wording
from autotune.report.blocks import Block, Bullets, Chart, Code, Facts, Section, Table, Text

_STYLES = {"lead": "bold", "heading": "italic", "warning": "bold red", "quiet": "dim", "plain": ""}
_ROOMY = 150


def literal(text: str, style: str = "") -> rich.text.Text:
    return rich.text.Text(wording.printable(text), style)


def say(console: Console, text: str, style: str = "") -> None:
    """A pipe gets the line whole, so that it can be searched. So does a link or a path that wrapping would break."""
    unbreakable = any(len(word) > console.width for word in text.split())
    console.print(literal(text, style), soft_wrap=unbreakable or not console.is_terminal)


def show_sections(console: Console, sections: Iterable[Section]) -> None:
    for section in sections:
        console.print()
        say(console, section.title, "bold underline")
        show(console, section.blocks)


def show(console: Console, blocks: Iterable[Block]) -> None:
    for block in blocks:
        match block:
            case Text():
                say(console, block.text, _STYLES[block.tone])
            case Bullets():
                _hanging(console, [("-", item) for item in block.items])
            case Facts():
                _hanging(console, [(f"{name}:", value) for name, value in block.known.items()])
            case Code():
                # Never wrapped by us, so that a command or a table can be copied.
                lines = textwrap.indent(wording.printable(block.text), "  ")
                console.print(literal(lines, "cyan"), soft_wrap=True)
            case Table():
                _table(console, block)
            case Chart():
                pass


def _hanging(console: Console, lines: list[tuple[str, str]]) -> None:
    if not console.is_terminal:
        for opening, text in lines:
            say(console, f"{opening} {text}")
        return
    grid = rich.table.Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for opening, text in lines:
        grid.add_row(literal(opening, "dim"), literal(text))
    console.print(grid)


def _table(console: Console, table: Table) -> None:
    columns = [name for name in table.columns if console.width >= _ROOMY or name not in table.wide]
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        drawn.add_column(literal(name), justify="left" if name in table.prose else "right", overflow="fold")
    for index, row in enumerate(table.head):
        drawn.add_row(*(literal(row[name]) for name in columns), style="green" if index == table.marked else None)
    console.print(drawn)
    if table.rest:
        say(console, f"And {wording.count(len(table.rest), 'more row')}.", "dim")
