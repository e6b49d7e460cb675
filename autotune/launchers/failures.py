"""Finds the cause of a crash in the server's log."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from autotune.launchers.catalogue import KnownFailure, catalogue
from autotune.launchers.log import WORKER_LINE, of_the_head

_LONGEST_CAUSE = 240
_LONGEST_LINE = 600
_MOST_LINES = 12
_LINES_BEFORE = 4  # of those shown: what leads up to the cause
_LAST_LINES = 2  # and how the log ends
_LINES_READ = 5000  # at each end of the log
_KILLED = "the engine's process was killed, with no error of its own"
_PREFIX = re.compile(
    r"""(?:\s*(?:
        \([\w:. -]*pid=\d+[^)]*\) | \[rank\d+\]: | \[worker\ \d+\]             # the process
      | \[?\d{4}-\d\d-\d\d[T\ ][\d:.,]+Z?(?:\ [A-Z]+\d+)*\]? | \d\d-\d\d\ \d\d:\d\d:\d\d | \[\d\d:\d\d:\d\d[.\d]*\]
      | \[\d\d-\d\d\ \d\d:\d\d:\d\d\]
      | \[[\w./-]+\.py:\d+\]
      | \d+\.\d\d\.\d{3}\.\d{3}\ (?P<letter>[DIWE])\b                          # llama.cpp
      | \[?(?P<glog>[IWEF])\d{3,4}\ [\d:.]+\ [^\]]*\]                           # PyTorch
      | \[?(?P<level>DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)\b\]?:?
    ))*\s*""",
    re.VERBOSE,
)
_EXCEPTION = re.compile(
    r"(?:\w+\.)*\w*(?:Error|Exception|Failed|Fault)(?::\s|:?$)|[\w ./-]{0,60}\b(?:: )?error: |what\(\):"
)
_RAISED = re.compile(
    r"(?:\w+\.)*[A-Z]\w*: |(?:\w+\.)+[A-Z][a-z]\w*$"
)  # how a traceback ends, whatever the class's name
_ALARMING = re.compile(
    r"\b(?:error|fatal|failed|crashed|cannot|abort(?:ed)?|assert\w*|seg(?:mentation )?fault|killed)\b", re.I
)
_FRAME = re.compile(r'File ".*", line \d+, in (\S+)')
# What differs between two runs of one failure.
_ACCIDENTS = (
    (re.compile(r"\b0x[0-9a-f]{6,}\b|\b[0-9a-f]{16,}\b|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"), "..."),
    (re.compile(r"\b\d[\d.,/]*(?= ?(?:[KMGT]i?B|bytes|ms|seconds|tokens)\b)"), "N"),
    (re.compile(r"(?i)\b(pid[ =:]+|process |port[ =]|(?:127\.0\.0\.1|0\.0\.0\.0|localhost)(?::|', ))\d+"), r"\1N"),
    (re.compile(r"/tmp/tmp\w+"), "/tmp/..."),
    (re.compile(r"/autotune/[\w-]+/"), "/autotune/.../"),
)
# A number that stands alone is a size or a count. One inside a name or a version, or one that is a code, stays.
_NUMBER = re.compile(
    r"(?P<code>(?i:errno|http|status|code|error|signal|xid|capability|version|cuda|sglang):? \d[\d.]*)"
    r"|(?<![\w.])(?<!\w-)\d+(?:,\d{3})*(?:\.\d+)?(?!\w|[.-]\w)"
)


class _Rank(IntEnum):
    """How surely a line is the cause; the lowest wins."""

    EXCEPTION = 0  # or a known failure
    LOGGED_AS_ERROR = 1
    ALARMING = 2
    ECHO = 3


@dataclass(frozen=True)
class Diagnosis:
    """What a log says of a crash."""

    cause: str | None  # None if the log shows no error
    lines: tuple[str, ...]
    known: KnownFailure | None = None
    is_certain: bool = False  # an exception or a known failure, and not just a line that sounds like one


@dataclass(frozen=True)
class _Error:
    index: int
    message: str
    rank: _Rank
    known: KnownFailure | None = None
    place: KnownFailure | None = None  # what its traceback tells


def message_of(line: str) -> str:
    """`line` without its process, level, time and source."""
    return _split(line)[1]


def alike(message: str) -> str:
    """One short line, without the pids, addresses and sizes that differ from run to run."""
    message = " ".join(message.split())
    for pattern, replacement in _ACCIDENTS:
        message = pattern.sub(replacement, message)
    return message if len(message) <= _LONGEST_CAUSE else message[:_LONGEST_CAUSE].rsplit(" ", 1)[0] + " ..."


def diagnose_nodes(log: str, nodes: int) -> list[Diagnosis]:
    """Return what each node's own lines of a trial's log say, the head's first."""
    marked = WORKER_LINE.findall(log)
    workers = ("".join(line for whose, line in marked if int(whose) == rank) for rank in range(1, nodes))
    return list(map(diagnose, (of_the_head(log), *workers)))


def diagnose(log: str) -> Diagnosis:
    lines = [line[:_LONGEST_LINE] for line in log.splitlines() if line.strip() and not line.startswith("[autotune]")]
    if len(lines) > 2 * _LINES_READ:
        del lines[_LINES_READ:-_LINES_READ]
    errors = _unsurvived(_errors(lines), lines)
    causes = [error for error in errors if error.rank < _Rank.ECHO]
    if causes:
        # A full disk or a taken port explains whatever else went wrong; otherwise the first error does.
        first = min(causes, key=lambda error: (error.rank, not (error.known and error.known.blame == "machine")))
        counted = _NUMBER.sub(lambda match: match["code"] or "N", first.message)
        shown = _telling_lines(lines, errors, first)
        return Diagnosis(alike(counted), shown, first.known or first.place, first.rank == _Rank.EXCEPTION)
    killed = catalogue().killed
    if echo := next((error for error in errors if killed.pattern.search(error.message)), None):
        return Diagnosis(_KILLED, _telling_lines(lines, errors, echo), killed, is_certain=True)
    return Diagnosis(None, tuple(lines[-_MOST_LINES:]))


def _telling_lines(lines: Sequence[str], errors: Sequence[_Error], first: _Error) -> tuple[str, ...]:
    shown = set(range(max(0, first.index - _LINES_BEFORE), first.index + 1))
    shown.update(range(len(lines))[-_LAST_LINES:])
    seen = {first.message}
    for error in errors:
        if error.message not in seen and len(shown) < _MOST_LINES:
            seen.add(error.message)
            shown.add(error.index)
    return tuple(lines[index] for index in sorted(shown))


def _split(line: str) -> tuple[str, str]:
    """The first letter of the line's level, or a space, and its message."""
    prefix = _PREFIX.match(line[:_LONGEST_LINE])
    assert prefix
    level = prefix["level"] or prefix["letter"] or prefix["glog"] or " "
    return level[0], line[prefix.end() : _LONGEST_LINE].strip()


def _unsurvived(errors: list[_Error], lines: Sequence[str]) -> list[_Error]:
    """Those since the last milestone. Processes log out of step, so failing that, known ones since the start."""

    def last(pattern: re.Pattern[str]) -> int:
        return max((index for index, line in enumerate(lines) if pattern.search(line)), default=-1)

    start = last(catalogue().starts)
    milestone = max(start, last(catalogue().milestones))
    recent = [error for error in errors if error.index > milestone]
    if any(error.rank < _Rank.ECHO for error in recent):
        return recent
    if not recent and milestone == start:  # it died at once, and Docker may give its two streams in either order
        return [error for error in errors if error.rank == _Rank.EXCEPTION]
    return [error for error in errors if start < error.index <= milestone and error.known] + recent


def _errors(lines: Sequence[str]) -> list[_Error]:
    found: list[_Error] = []
    function, frame_index = None, -2  # the innermost frame of the traceback that is being read
    is_caught = False  # whether that traceback is one that healthy servers print
    place: KnownFailure | None = None
    for index, line in enumerate(lines):
        level, message = _split(line)
        if frame := _FRAME.match(message):
            function, frame_index = frame[1], index
            is_caught = is_caught or (level not in "DIW" and bool(catalogue().harmless.search(message)))
            continue
        if level in "DIW" or catalogue().harmless.search(message):
            continue
        is_exception = bool(_EXCEPTION.match(message) or (function and _RAISED.match(message)))
        if function and not is_exception and index == frame_index + 1:
            place = place or catalogue().place(message)
            continue  # a traceback quoting source code
        if is_exception:
            message = _with_reason(message, function, lines[index + 1 : index + 3])
        if not (is_exception and is_caught) and (error := _ranked(index, level, message, is_exception)):
            found.append(replace(error, place=place) if is_exception else error)
        if is_exception:
            function, is_caught, place = None, False, None
    return found


def _with_reason(exception: str, function: str | None, following: Sequence[str]) -> str:
    """An exception's line, completed where it says nothing by itself."""
    if function and re.fullmatch(r"[\w.]+:?", exception):
        return f"{exception.rstrip(':')} in {function}"
    if not re.match(r"[\w.]*ValidationError: \d+ validation error", exception):
        return exception
    parts = ["ValidationError"]
    for line in following:  # pydantic gives the field, if there is one, and then the reason
        parts.append(message_of(line).partition(" [type=")[0])
        if " " in parts[-1]:
            return ": ".join(parts)
    return exception


def _ranked(index: int, level: str, message: str, is_exception: bool) -> _Error | None:
    if known := catalogue().lookup(message):
        return _Error(index, message, _Rank.EXCEPTION, known)
    if catalogue().echoes.search(message):
        return _Error(index, message, _Rank.ECHO)
    if is_exception:
        return _Error(index, message, _Rank.EXCEPTION)
    if level in "ECF" and re.search(r"\w", message):
        return _Error(index, message, _Rank.LOGGED_AS_ERROR)
    if _ALARMING.search(message) and "Warning" not in message:
        return _Error(index, message, _Rank.ALARMING)
    return None
