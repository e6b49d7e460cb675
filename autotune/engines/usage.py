"""What a server's `--help` says of its flags. argparse's layout and llama.cpp's are both read."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from autotune.records import Usage

# An entry starts near the margin. Its description, which may name other flags, is indented much further.
_ENTRY = re.compile(r"^(?=[ \t]{0,8}--?[A-Za-z])", re.MULTILINE)
_SPELLING = re.compile(r"(?:^|,\s+)(--?[A-Za-z][\w-]*)")
_CHOICES = (
    r"\{([^\s{}]+)\}",  # argparse. vLLM shows an open list as ['a', 'b'] instead, which is no limit.
    r" \[([\w-]+(?:\|[\w-]+)+)\]",
    r" ([a-z][a-z0-9-]*(?:,[a-z][a-z0-9-]*)+)$",
)
_CHOICES_IN_WORDS = r"allowed values: ((?:\w+,\s+)*\w+)"
_DEFAULT = r"\(default:\s+([\w.]+)\)"
_REMOVED = r"has\s+been\s+removed"


def read_usage(text: str, defaults_of: Collection[str] = ()) -> Usage:
    """Empty for text that lists no flags, such as a traceback. Only the defaults in `defaults_of` are kept."""
    flags: dict[str, tuple[str, ...]] = {}
    defaults: dict[str, str] = {}
    for head, description in _entries(text):
        if re.search(_REMOVED, description):
            continue
        spellings = _SPELLING.findall(head)
        flags |= dict.fromkeys(spellings, _choices(head, description))
        if default := re.search(_DEFAULT, description):
            defaults |= {spelling: default[1] for spelling in spellings if spelling in defaults_of}
    return Usage(flags, defaults) if flags.keys() - {"-h", "--help"} else Usage()


def _entries(text: str) -> Iterator[tuple[str, str]]:
    """Each flag's spellings with their values, and its description."""
    for entry in _ENTRY.split(text)[1:]:
        line, _, rest = entry.strip().partition("\n")
        head, *description = re.split(r"(?<![,\s])\s{2,}", line.rstrip(), maxsplit=1)
        yield head, " ".join([*description, rest])


def _choices(head: str, description: str) -> tuple[str, ...]:
    if " or " in head:  # as in `{a,b} or name registered in --tool-parser-plugin`
        return ()
    matches = [*(re.search(pattern, head) for pattern in _CHOICES), re.search(_CHOICES_IN_WORDS, description)]
    listed = next((match[1] for match in matches if match), "")
    return tuple(re.findall(r"[^\s,|]+", listed))
