"""The fewest edits that turn a command's words into other words, keeping its layout."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise, zip_longest

from autotune.recipes.read.server import flag_name, is_flag
from autotune.recipes.text.shell import Word
from autotune.recipes.text.spans import Edit

# Spells the new word at this index. It is told the old word if both are values of one flag.
Spell = Callable[[int, Word | None], str]

_GAP_BEFORE = re.compile(r"(?:[ \t]|\\\n)+\Z")
_GAP_AFTER = re.compile(r"[ \t]+(?=[^\s\\])")


def groups(argv: Sequence[str]) -> list[range]:
    """The indexes of the leading words, and then of each flag with its values."""
    starts = [at for at, word in enumerate(argv) if at == 0 or is_flag(word)]
    return [range(start, end) for start, end in pairwise([*starts, len(argv)])]


def separator(text: str, words: Sequence[Word]) -> str:
    """What the command puts before a flag: a continued line, if it has any."""
    gaps = [text[before.end : word.start] for before, word in pairwise(words)]
    continued = [match[0] for gap in gaps if (match := re.search(r" ?\\\n[ \t]*\Z", gap))]
    return " " + continued[-1].lstrip(" ") if continued else " "


def removal(text: str, words: Sequence[Word]) -> Edit:
    """Remove neighbouring words, and their line if they had it to themselves."""
    start, end = words[0].start, words[-1].end
    before = _GAP_BEFORE.search(text, max(0, start - 200), start)
    after = _GAP_AFTER.match(text, end)
    if after and (before is None or "\n" in before[0]):
        return Edit(start, after.end(), "")
    return Edit(before.start() if before else start, end, "")


def word_edits(
    text: str,
    old: Sequence[Word],
    new: Sequence[str],
    spell: Spell,
    *,
    after: int,
    gap: str,
    is_stale: Callable[[Word], bool] = lambda _: False,
) -> list[Edit]:
    """`after` is where words go that precede all the old ones. A word that `is_stale` is written anew though equal."""
    texts = [word.text for word in old]
    was, now = groups(texts), groups(new)
    names = [flag_name(texts[group[0]]) for group in was], [flag_name(new[group[0]]) for group in now]
    edits: list[Edit] = []
    dropped: list[Word] = []
    for tag, low, high, first, last in SequenceMatcher(None, *names, autojunk=False).get_opcodes():
        for before, group in zip_longest(was[low:high], now[first:last]):
            words = [old[at] for at in before or ()]
            if group is None:
                dropped += words
            elif tag == "equal" and len(words) == len(group):
                changed = [(w, at) for w, at in zip(words, group, strict=True) if w.text != new[at] or is_stale(w)]
                edits += [Edit(word.start, word.end, spell(at, word)) for word, at in changed]
            elif words:
                edits.append(Edit(words[0].start, words[-1].end, " ".join(spell(at, None) for at in group)))
            else:
                edits.append(Edit(after, after, gap + " ".join(spell(at, None) for at in group)))
            after = words[-1].end if words and group else after
    return edits + [removal(text, run) for run in runs(old, dropped)]


def runs(words: Sequence[Word], chosen: Sequence[Word]) -> Iterator[list[Word]]:
    """The chosen words, with neighbours together."""
    run: list[Word] = []
    for word in (*words, None):
        if word is not None and word in chosen:
            run.append(word)
        elif run:
            yield run
            run = []


def laid_out(argv: Sequence[str], spell: Callable[[int], str]) -> str:
    """A new command, with one flag to a line."""
    return " \\\n  ".join(" ".join(map(spell, group)) for group in groups(argv))


def paired(old: Sequence[str], new: Sequence[str]) -> list[int | None]:
    """For each new word, the index of the old word that it is or replaces."""
    pairs: list[int | None] = []
    for _, low, high, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        pairs += [low + at if low + at < high else None for at in range(last - first)]
    return pairs
