"""Blocks as Markdown that forums, GitHub and MLflow all read alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from autotune.report import wording
from autotune.report.blocks import Block, Bullets, Chart, Code, Facts, Readings, Table, Text

# An underscore inside a word is no emphasis, so knob names stay readable in the source.
_MARKUP = re.compile(r"[\\`*\[\]|~#]|(?<![^\W_])_|_(?![^\W_])|^>|^[-+](?= |[- ]*$)")
_LIST_NUMBER = re.compile(r"^(\d+)([.)](?: |$))")
_TONES = {
    "lead": "**{}**",
    "heading": "### {}",
    "warning": "> **{}**",
    "caution": "> {}",
    "quiet": "*{}*",
    "plain": "{}",
}


def escape(text: str) -> str:
    plain = re.sub(r"&(?=#?\w+;)", "&amp;", wording.one_line(text)).replace("<", "&lt;")
    return _LIST_NUMBER.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", plain))


def render(blocks: Iterable[Block], picture: Callable[[Chart], str] | None = None, *, captions: bool = True) -> str:
    """Write blocks as Markdown. `picture` saves a chart and gives its address; without it charts are left out."""
    return "\n\n".join(filter(None, (_block(block, picture, captions) for block in blocks)))


def _block(block: Block, picture: Callable[[Chart], str] | None, captions: bool) -> str:
    match block:
        case Text():
            return _TONES[block.tone].format(escape(block.text)) if block.text.strip() else ""
        case Readings():
            return " · ".join(escape(str(reading)) for reading in block.items)
        case Bullets():
            return "\n".join(f"- {escape(item)}" for item in block.items)
        case Facts():
            pairs = ((escape(name), "; ".join(map(escape, value.split("\n")))) for name, value in block.known.items())
            return "\n".join(f"- **{name}:** {value}" for name, value in pairs)
        case Code():
            text = wording.printable(block.text)
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}{'text' if block.language == 'log' else block.language}\n{text}\n{fence}"
        case Table():
            return _table(block)
        case Chart():
            caption = escape(block.caption)
            return f"![{caption}]({picture(block)})" + (f"\n\n*{caption}*" if captions else "") if picture else ""


def _table(table: Table) -> str:
    columns = table.columns
    lines = [
        map(escape, columns),
        (":--" if name in table.prose else "--:" for name in columns),
        *([_cell(row[name], index == table.marked) for name in columns] for index, row in enumerate(table.head)),
    ]
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"{text}\n\n*And {wording.count(len(table.rest), 'more row')}.*" if table.rest else text


def _cell(text: str, bold: bool) -> str:
    return f"**{escape(text)}**" if bold and text.strip() else escape(text)
