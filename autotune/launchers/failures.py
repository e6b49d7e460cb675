"""Names the cause of a crash from the server's log, with the help of catalogue.yaml."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Literal

import yaml

Blame = Literal["settings", "cache", "machine", "memory"]

_LONGEST_CAUSE = 240
_LONGEST_LINE = 600
_MOST_LINES = 12
_LINES_READ = 5000  # at each end of the log
_PREFIX = re.compile(
    r"""(?:\s*(?:
        \([\w:. -]*pid=\d+[^)]*\) | \[rank\d+\]:                               # the process
      | \[?\d{4}-\d\d-\d\d[T\ ][\d:.,]+Z?(?:\ [A-Z]+\d+)*\]? | \d\d-\d\d\ \d\d:\d\d:\d\d | \[\d\d:\d\d:\d\d[.\d]*\]
      | \[[\w./-]+\.py:\d+\]
      | \d+\.\d\d\.\d{3}\.\d{3}\ (?P<letter>[DIWE])\b                          # llama.cpp
      | \[?(?P<level>DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)\b\]?:?
    ))*\s*""",
    re.VERBOSE,
)
_EXCEPTION = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception|Failed|Fault)(?::\s|:?$)|[\w ./-]{0,60}\berror: |what\(\):")
_ALARMING = re.compile(r"\b(?:error|fatal|failed|cannot|abort(?:ed)?|assert\w*|segmentation fault|killed)\b", re.I)
_FRAME = re.compile(r'File ".*", line \d+, in (\S+)')
# What differs between two runs of one failure.
_ACCIDENTS = (
    (re.compile(r"\b0x[0-9a-f]{6,}\b|\b[0-9a-f]{16,}\b|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"), "..."),
    (re.compile(r"\b\d[\d.,/]*(?= ?(?:[KMGT]i?B|bytes|ms|seconds)\b)"), "N"),
    (re.compile(r"(?i)\b(pid[ =:]+|process |port[ =]|(?:127\.0\.0\.1|0\.0\.0\.0|localhost)(?::|', ))\d+"), r"\1N"),
    (re.compile(r"/tmp/tmp\w+"), "/tmp/..."),
)


@dataclass(frozen=True)
class Known:
    pattern: re.Pattern[str]
    blame: Blame
    advice: str


@dataclass(frozen=True)
class Catalogue:
    failures: tuple[Known, ...]
    echoes: re.Pattern[str]
    harmless: re.Pattern[str]
    milestones: re.Pattern[str]

    def lookup(self, message: str) -> Known | None:
        return next((known for known in self.failures if known.pattern.search(message)), None)


@dataclass(frozen=True)
class Diagnosis:
    cause: str | None  # None if the log shows no error
    lines: tuple[str, ...]
    blame: Blame = "settings"
    advice: str | None = None


@dataclass(frozen=True)
class _Error:
    index: int
    message: str
    rank: int  # 0 an exception or a known failure, 1 logged as an error, 2 only sounds like one, 3 an echo
    known: Known | None


@functools.cache
def catalogue() -> Catalogue:
    data = yaml.safe_load(files(__package__).joinpath("catalogue.yaml").read_text(encoding="utf-8"))
    known = (Known(re.compile(one["match"]), one.get("blame", "settings"), one["advice"]) for one in data["failures"])
    return Catalogue(tuple(known), *(re.compile("|".join(data[key])) for key in ("echoes", "harmless", "milestones")))


def message_of(line: str) -> str:
    """`line` without its process, level, time and source."""
    return _split(line)[1]


def alike(message: str) -> str:
    """One short line, without the figures that differ from run to run."""
    message = " ".join(message.split())
    for pattern, replacement in _ACCIDENTS:
        message = pattern.sub(replacement, message)
    return message if len(message) <= _LONGEST_CAUSE else message[:_LONGEST_CAUSE].rsplit(" ", 1)[0] + " ..."


def diagnose(log: str) -> Diagnosis:
    lines = [line[:_LONGEST_LINE] for line in log.splitlines() if line.strip() and not line.startswith("[autotune]")]
    if len(lines) > 2 * _LINES_READ:
        del lines[_LINES_READ:-_LINES_READ]
    errors = _errors(lines)
    if not errors:
        return Diagnosis(None, tuple(lines[-_MOST_LINES:]))
    # A full disk or a taken port explains whatever else went wrong; otherwise the first error does.
    first = min(errors, key=lambda error: (error.rank, not (error.known and error.known.blame == "machine")))
    before = range(max(0, first.index - 4), first.index + 1)
    others = list({error.message: error.index for error in reversed(errors) if error.index != first.index}.values())
    shown = sorted({*before, *others[::-1][: _MOST_LINES - len(before) - 2], *range(len(lines))[-2:]})
    found = Diagnosis(alike(first.message), tuple(lines[index] for index in shown))
    return replace(found, blame=first.known.blame, advice=first.known.advice) if first.known else found


def _split(line: str) -> tuple[str, str]:
    prefix = _PREFIX.match(line[:_LONGEST_LINE])
    assert prefix
    return (prefix["level"] or prefix["letter"] or " ")[0], line[prefix.end() : _LONGEST_LINE].strip()


def _errors(lines: Sequence[str]) -> list[_Error]:
    """Those since the last milestone; or, if there are none, those before it."""
    found: list[_Error] = []
    milestone, function, frame_index = -1, "", -2
    for index, line in enumerate(lines):
        level, message = _split(line)
        if frame := _FRAME.match(message):
            function, frame_index = frame[1], index
        elif catalogue().milestones.search(message):
            milestone = index
        elif level not in "DIW" and not catalogue().harmless.search(message):
            if re.fullmatch(r"\w+(Error|Exception):?", message) and function:
                message = f"{message.rstrip(':')} in {function}"
            elif re.match(r"[\w.]*ValidationError: \d+ validation error", message):  # pydantic's reason comes below
                reasons = (message_of(later).partition(" [type=")[0] for later in lines[index + 1 : index + 3])
                message = f"ValidationError: {next((r for r in reasons if ' ' in r), message)}"
            elif index == frame_index + 1 and not _EXCEPTION.match(message):
                continue  # a traceback quoting source code
            if error := _rank(index, level, message):
                found.append(error)
    return [error for error in found if error.index > milestone] or [e for e in found if e.rank == 0]


def _rank(index: int, level: str, message: str) -> _Error | None:
    if known := catalogue().lookup(message):
        return _Error(index, message, 0, known)
    if catalogue().echoes.search(message):
        return _Error(index, message, 3, None)
    if _EXCEPTION.match(message) or re.match(r"\w+Error in \S+$", message):
        return _Error(index, message, 0, None)
    if level in "ECF" and re.search(r"\w", message):
        return _Error(index, message, 1, None)
    return _Error(index, message, 2, None) if _ALARMING.search(message) and "Warning" not in message else None
