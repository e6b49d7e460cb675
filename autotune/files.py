"""The one place where users' files are read and written: encodings, damage from pasting, and caps on size."""

from __future__ import annotations

import codecs
import errno
import os
import re
import shutil
import uuid
from pathlib import Path

import yaml

from autotune.errors import InputError

LIMIT_BYTES = 1 << 20
LIMIT_DEPTH = 40
LIMIT_VALUES = 50_000  # counted with every alias expanded

# The mark of UTF-32 begins with that of UTF-16, so it is looked for first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
FENCE = re.compile(r"(?:```|~~~)[\w-]*\s*$")
_COMMENT = re.compile(r"""^((?:'[^']*'|"[^"]*"|[^'"])*?(?:^|\s))#""")
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"
_BULLET = re.compile(rf"^(\s*)[{_DASHES}\u2022](?= )")
_DASHED_FLAG = re.compile(rf"(?<!\S)(-?[{_DASHES}][-{_DASHES}]?)([A-Za-z][\w{_DASHES}-]*)")
_SHORT_FLAG = re.compile(r"[A-Za-z]|[dit]{2,3}|tp|pp|dp|cc|fa|hf|md|np|ub|lc|ngl|ctk|ctv|O\d")
# Typographic quotes count as quotes where they enclose a whole key, value or argument, and not in prose.
_OPENS = r"""(^\s*|(?P<argument>=|(?<!\S)-[\w.-]+\s+|serve\s+)|[\[{,:]\s*|['\u2018])"""
_CLOSES = r"""(?=\s*(?:[:,;}\]\\'\u2019]|$|-)|(?(argument)\s|$))"""
_CURLY = (
    ('"', re.compile(rf"{_OPENS}[\u201c\u201d\u201e]([^\u201c\u201d\u201e]*)[\u201c\u201d]{_CLOSES}")),
    ("'", re.compile(rf"{_OPENS}[\u2018\u2019\u201a]([^\u2018\u2019\u201a]*)[\u2018\u2019]{_CLOSES}")),
)
_ADVICE = (
    ("'\\t'", "Indent with spaces, not tabs."),
    ("mapping values are not allowed", "Check the indentation, and quote a value that holds ': '."),
    ("single document", "Keep one document in the file: remove the '---' line and what follows it."),
    ("unhashable key", "Quote a value that starts with '{'."),
    ("constructor for the tag", "Remove the tag, or quote a value that starts with '!'."),
    ("unknown escape", "Use single quotes around a value that holds a backslash."),
)
_WRITE_ADVICE = {
    errno.ENOSPC: "Free some space, or choose another disk. Nothing was replaced.",
    errno.EDQUOT: "Free some space, or choose another disk. Nothing was replaced.",
    errno.ENOENT: "Create its folder, or choose another path.",
    errno.EISDIR: "Name a file in it.",
}


def read_text(path: Path, *, limit_bytes: int = LIMIT_BYTES, keep_line_ends: bool = False) -> str:
    """The file's text, with no byte-order mark. Lines end in a line feed unless `keep_line_ends`."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None
    text = decode(data, str(path), limit_bytes=limit_bytes)
    return text if keep_line_ends else unix_lines(text)


def decode(data: bytes, origin: str, *, limit_bytes: int = LIMIT_BYTES) -> str:
    """Return the text of bytes that are in UTF-8, or in the encoding that their byte-order mark names."""
    if len(data) > limit_bytes:
        raise InputError(
            f"{origin} is larger than the limit of {limit_bytes / (1 << 20):.3g} MiB. "
            "Check that it is the right file, or shorten it."
        )
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:
        raise InputError(
            f"{origin} is not a text file, or is in UTF-16 with no byte-order mark. Save it as plain text in UTF-8."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise InputError(
            f"{origin}, line {line}: the byte 0x{data[error.start]:02X} is not valid {encoding.upper()}, so the file "
            "has another encoding, such as Windows-1252. Save it in UTF-8."
        ) from None
    return text.lstrip("\ufeff").removesuffix("\x1a")


def write_text(path: Path, text: str, *, mode: int | None = None) -> None:
    """`write_bytes` in UTF-8, with line ends as they are."""
    write_bytes(path, text.encode(), mode=mode)


def write_bytes(path: Path, data: bytes, *, mode: int | None = None) -> None:
    """Write the whole file or leave what was there. It keeps its permissions unless `mode` gives others."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a pipe or a device has no content to lose, and must not be replaced
        else:
            _replace(path.resolve(), data, mode)
    except OSError as error:
        advice = _WRITE_ADVICE.get(error.errno or 0, "Choose another path, or check its permissions.")
        raise InputError(f"{path} cannot be written: {error.strerror}. {advice}") from None


def _replace(path: Path, data: bytes, mode: int | None) -> None:
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = path.with_name(f".autotune-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if mode is not None:
                draft.chmod(mode)
            elif path.exists():
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


def repair_paste(text: str) -> str:
    """Undo what forums and word processors do to code. Comments and line numbers stay as they are."""
    return "".join(
        part if "\n" in part or "\r" in part else _repair_line(part) for part in re.split(r"([\r\n]+)", text)
    )


def _repair_line(line: str) -> str:
    if FENCE.match(line):
        return ""
    if line.isascii():
        return line
    spaced = _ODD_SPACE.sub(" ", line)
    comment = _COMMENT.match(spaced)
    end = comment.end(1) if comment else len(line)
    code = _BULLET.sub(r"\1-", _INVISIBLE.sub("", spaced[:end]))
    code = _DASHED_FLAG.sub(_plain_flag, code)
    for straight, curly in _CURLY:
        code = _straighten(code, straight, curly)
    return code + line[end:]


def _plain_flag(match: re.Match[str]) -> str:
    name = re.sub(f"[{_DASHES}]", "-", match[2])
    return ("-" if len(match[1]) == 1 and _SHORT_FLAG.fullmatch(name) else "--") + name


def _straighten(code: str, straight: str, curly: re.Pattern[str]) -> str:
    def plain(match: re.Match[str]) -> str:
        inside_real_quotes = code.count(straight, 0, match.end(1)) % 2
        return match[0] if inside_real_quotes else f"{match[1]}{straight}{match[3]}{straight}"

    return curly.sub(plain, code)


def repair_yaml(text: str) -> str:
    """`repair_paste`, unless that breaks a document which was well formed."""
    repaired = repair_paste(text)
    return text if repaired != text and not _is_well_formed(repaired) and _is_well_formed(text) else repaired


def _is_well_formed(text: str) -> bool:
    try:
        _check_caps(text, "")
    except (yaml.YAMLError, InputError):
        return False
    return True


def load_yaml(text: str, origin: str) -> object:
    """One YAML document as PyYAML reads it. An error never quotes the text, which may hold a secret."""
    text = repair_yaml(text)
    try:
        _check_caps(text, origin)
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        raise InputError(_describe(error, origin)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{origin}, line {line}: the control character U+{error.character:04X} is not allowed in YAML. Delete it."
        ) from None
    except (ValueError, KeyError, AttributeError, OverflowError):  # what PyYAML's own constructors let through
        raise InputError(f"{origin} has a value that looks like a date or a number but is none. Quote it.") from None


def _describe(error: yaml.MarkedYAMLError, origin: str) -> str:
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    unclosed = "end of stream" in problem or "stream end" in problem or "simple key" in problem
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    where = f"{origin}, line {mark.line + 1}" if mark else origin
    general = "Check the indentation, quotes and brackets there and on the line before."
    advice = next((advice for sign, advice in _ADVICE if sign in problem), general)
    return f"{where} is not valid YAML: {problem}. {advice}"


def _check_caps(text: str, origin: str) -> None:
    """Measure the document from its events, before anything recurses into it or expands an alias."""
    values = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            holds_itself = any(anchor == event.anchor for anchor, _ in opened)
            values += LIMIT_VALUES + 1 if holds_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100
            values += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        if len(opened) > LIMIT_DEPTH:
            raise InputError(f"{origin} is nested deeper than the limit of {LIMIT_DEPTH} levels. Flatten it.")
        if values > LIMIT_VALUES:
            raise InputError(
                f"{origin} holds more than the limit of {LIMIT_VALUES:,} values once its aliases are expanded. "
                "Shorten it, or remove the aliases (*name) that repeat."
            )
