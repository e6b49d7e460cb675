"""Change one value of a YAML document and keep every other byte."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

import yaml

from autotune.errors import AutotuneError
from autotune.files import load_yaml
from autotune.recipes.text.spans import Edit, apply

KeyPath = tuple[str | int, ...]
ABSENT: Any = object()  # the value that removes a key

_PRINTABLE = re.compile(r"[\n\x20-\x7e\xa1-\xac\xae-\u1fff]*")


@dataclass
class Node:
    """Unlike PyYAML's nodes, an alias has its own place here."""

    event: Any
    start: int
    end: int
    children: list[Node] = field(default_factory=list)

    @property
    def is_flow(self) -> bool:
        return bool(getattr(self.event, "flow_style", False))

    def entries(self) -> dict[str, tuple[Node, Node]]:
        if not isinstance(self.event, yaml.MappingStartEvent):
            return {}
        pairs = zip(self.children[::2], self.children[1::2], strict=True)
        return {str(getattr(key.event, "value", "")): (key, value) for key, value in pairs}

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


def tree(text: str) -> Node:
    stack = [Node(None, 0, 0)]
    events: Iterator[Any] = yaml.parse(text, Loader=yaml.SafeLoader)
    for event in events:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, yaml.CollectionEndEvent):
            done = stack.pop()
            done.end = end if done.is_flow else done.children[-1].end
        elif isinstance(event, yaml.NodeEvent):
            node = Node(event, start, start + len(text[start:end].rstrip()))
            stack[-1].children.append(node)
            if isinstance(event, yaml.CollectionStartEvent):
                stack.append(node)
    return stack[0].children[0]


class _TextLoader(yaml.SafeLoader):
    """Keeps `on`, `0.90` and `010` as they are written, as the programs written in Go do."""


for _kind in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def load_as_text(text: str, origin: str) -> Any:
    """A document in which every value but null is text."""
    load_yaml(text, origin)  # for its caps and its advice
    return yaml.load(text, _TextLoader)


def put(text: str, path: KeyPath, value: object) -> str:
    """`text` with `value` at `path`, by the smallest edit that reads back as exactly that change."""
    data = yaml.safe_load(text)
    wanted = _with(data, path, value)
    if _same(wanted, data):
        return text
    for candidate in _candidates(text, path, wanted):
        try:
            if _same(yaml.safe_load(candidate), wanted):
                return candidate
        except yaml.YAMLError:
            continue
    raise AutotuneError(f"`{'.'.join(map(str, path))}` cannot be edited in place. Export with --format docker.")


def _same(one: object, other: object) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return repr(one) == repr(other)


def _with(data: Any, path: KeyPath, value: object) -> Any:
    if not path:
        return value
    key = path[0]
    if isinstance(data, list):
        return [_with(item, path[1:], value) if at == key else item for at, item in enumerate(data)]
    if value is ABSENT and key not in (data or {}):
        return data
    changed = {**(data or {}), key: _with((data or {}).get(key), path[1:], value)}
    return {name: item for name, item in changed.items() if item is not ABSENT}


def _candidates(text: str, path: KeyPath, wanted: object) -> Iterator[str]:
    """Ever wider edits: the value itself, then with aliases written out, then the collections around it."""
    yield from _edits(text, path, wanted)
    text = _without_aliases(text)
    for length in range(len(path), 0, -1):
        yield from _edits(text, path[:length], wanted)


def _without_aliases(text: str) -> str:
    while alias := next((node for node in tree(text).walk() if isinstance(node.event, yaml.AliasEvent)), None):
        anchored = next(node for node in tree(text).walk() if node.event.anchor == alias.event.anchor)
        value = yaml.safe_load(text[anchored.start : anchored.end])
        text = apply(text, [Edit(alias.start, alias.end, _flow(value))])
    return text


def _edits(text: str, path: KeyPath, value: Any) -> Iterator[str]:
    parent = node = tree(text)
    key = None
    for depth, step in enumerate(path):
        parent = node
        value = value[step] if isinstance(step, int) else value.get(step, ABSENT)
        if isinstance(step, int) and step < len(node.children):
            key, node = None, node.children[step]
        elif step in node.entries():
            key, node = node.entries()[str(step)]
        else:
            if node.entries() and value is not ABSENT:
                yield _added(text, node, str(step), value, is_root=depth == 0)
            return
    if value is ABSENT and key:
        yield apply(text, [Edit(text.rfind("\n", 0, key.start) + 1, _line_end(text, node.end) + 1, "")])
    elif value is not ABSENT:
        column = _column(text, (key or node).start)
        if isinstance(value, str) and isinstance(node.event, yaml.ScalarEvent):
            yield from _reworded(text, node, value)
        if isinstance(value, list) and isinstance(node.event, yaml.SequenceStartEvent) and node.children:
            yield from _spliced(text, node, _at(yaml.safe_load(text), path), value)
        if key and not parent.is_flow and not node.is_flow and _is_block(value):
            yield apply(text, [Edit(key.start, node.end, _entry(key.event.value, value, column))])
        gap = " " if node.start == node.end else ""
        yield apply(text, [Edit(node.start, node.end, gap + _flow(value, getattr(node.event, "style", None)))])
        yield apply(text, [Edit(node.start, node.end, gap + _flow(value, '"'))])


def _at(data: Any, path: KeyPath) -> Any:
    return _at(data[path[0]], path[1:]) if path else data


def _spliced(text: str, node: Node, old: list[Any], new: list[Any]) -> Iterator[str]:
    """A list with only the items that differ rewritten, so its comments and its layout stay."""
    items = node.children
    for item, was, now in zip(items, old, new, strict=False):
        if was != now and isinstance(now, str) and isinstance(item.event, yaml.ScalarEvent):
            yield from _reworded(text, item, now)
    styles = {getattr(item.event, "style", None) for item in items}
    style = next(iter(styles)) if len(styles) == 1 else '"' if node.is_flow else None
    dash = "\n" + " " * _column(text, text.rfind("-", 0, items[0].start)) + "- "
    edits = []
    for tag, low, high, first, last in SequenceMatcher(None, [*map(repr, old)], [*map(repr, new)]).get_opcodes():
        shared = min(high - low, last - first)
        for item, value in zip(items[low : low + shared], new[first:last], strict=False) if tag != "equal" else ():
            edits.append(Edit(item.start, item.end, _flow(value, getattr(item.event, "style", None) or style)))
        added, at = [_flow(value, style) for value in new[first + shared : last]], low + shared
        gap = ", " if node.is_flow else dash
        if added and at:
            end = items[at - 1].end if node.is_flow else _line_end(text, items[at - 1].end)
            edits.append(Edit(end, end, "".join(gap + item for item in added)))
        elif added:
            edits.append(Edit(items[0].start, items[0].start, "".join(item + gap for item in added)))
        for at in range(low + shared, high):
            if not node.is_flow:
                edits.append(Edit(text.rfind("\n", 0, items[at].start), _line_end(text, items[at].end), ""))
            elif at:
                edits.append(Edit(items[at - 1].end, items[at].end, ""))
    yield apply(text, edits)


def _added(text: str, mapping: Node, name: str, value: object, *, is_root: bool) -> str:
    if mapping.is_flow:
        end = mapping.children[-1].end
        return apply(text, [Edit(end, end, f", {_flow(name, chr(34))}: {_flow(value, chr(34))}")])
    column = _column(text, mapping.children[0].start)
    values = [node for _, node in mapping.entries().values()]
    # A new section goes above a final command, which may end the file without a line feed.
    before_last = is_root and len(values) > 1 and [*mapping.entries()][-1] == "command"
    end = _line_end(text, values[-2 if before_last else -1].end)
    ending = "\n" if end == len(text) and _is_block(value) else ""
    return apply(text, [Edit(end, end, "\n" + " " * column + _entry(name, value, column) + ending)])


def _reworded(text: str, node: Node, value: str) -> Iterator[str]:
    """A text of many words with only the words that differ replaced, so its folding and indentation stay."""
    start, end = node.start, node.end
    if node.event.style in ("|", ">"):
        start = _line_end(text, start) + 1
    elif node.event.style:
        start, end = start + 1, end - 1
    body = text[start:end]
    start += len(body) - len(body.lstrip())
    written, old, new = (re.findall(r"\s+|\S+", words.strip()) for words in (body, node.event.value, value))
    if len(written) != len(old) or len(old) < 2 or not _PRINTABLE.fullmatch("".join({*new} - {*old})):
        return
    margin = "\n" + " " * _column(text, start)
    parts = [
        "".join(written[low:high]) if tag == "equal" else re.sub(r"\n(?!\n)", margin, "".join(new[first:last]))
        for tag, low, high, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    ]
    yield apply(text, [Edit(start, start + len(body.strip()), "".join(parts))])


def _is_block(value: object) -> bool:
    if isinstance(value, str):
        return "\n" in value.strip() and bool(_PRINTABLE.fullmatch(value)) and value.strip() == value.removesuffix("\n")
    return isinstance(value, dict | list) and bool(value)


def _entry(name: object, value: object, column: int) -> str:
    """`name: value` in block style, for a place that is `column` deep."""
    margin = "\n" + " " * (column + 2)
    if not _is_block(value):
        return f"{_flow(name)}: {_flow(value)}"
    if isinstance(value, dict):
        return f"{_flow(name)}:" + "".join(margin + _entry(key, item, column + 2) for key, item in value.items())
    if isinstance(value, list):
        return f"{_flow(name)}:" + "".join(f"{margin}- {_flow(item)}" for item in value)
    lines = str(value).removesuffix("\n").split("\n")
    header = "|" if str(value).endswith("\n") else "|-"
    return f"{_flow(name)}: {header}" + "".join(margin + line if line else "\n" for line in lines)


def document(data: dict[str, Any]) -> str:
    return "".join(_entry(name, value, 0) + "\n" for name, value in data.items())


def _flow(value: object, style: str | None = None) -> str:
    """`value` on one line, in the quotes that were there where they can hold it."""
    if isinstance(value, str) and ("\n" in value or not _PRINTABLE.fullmatch(value)):
        style = '"'
    if isinstance(value, dict | list) and style == '"':
        return json.dumps(value, default=str)
    style = style if isinstance(value, str) and style in ("'", '"') else None
    plain = _PRINTABLE.fullmatch(str(value)) is not None
    dumped = yaml.safe_dump(
        value, default_style=style, default_flow_style=True, width=1 << 30, allow_unicode=plain, sort_keys=False
    )
    return dumped.removesuffix("...\n").strip()


def _column(text: str, position: int) -> int:
    return position - text.rfind("\n", 0, position) - 1


def _line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end
