"""Which turns a study replays. A day is too long, and so is one conversation of an agent, so it takes windows."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.cells import FEWEST_TO_SPLIT
from autotune.traffic.request_log import Entry

Window = list[Entry]  # turns of one conversation that follow each other

# A window ends at the first of these limits, so that one takes about as long as a boot's speed probe may.
_MOST_TURNS = 8
_MOST_REPLY_TOKENS = 1200  # 30 s at the 40 tokens/s of a Spark's larger models
_MOST_PROMPT_TOKENS = 90_000  # a minute of a dense model's prefill, for settings without a prefix cache
_LEAST_TURNS = 3  # since filling the cache for a window costs as much as a cold turn
_UNKNOWN_REPLY_TOKENS = 150
# Each half is stored with the study. An overnight study gets through fewer windows than this.
_MOST_WINDOWS, _LEAST_WINDOWS = 100, 8
_MOST_CHARS = 3_000_000
_LEAST_SHARE = 0.2  # of all windows, in the smaller half; with less, whole conversations make no fair halves
# With drafting, a window's speed varies by about 8% with its text. Twenty in each half bring that to about 5%.
_ENOUGH_WINDOWS = 40


@dataclass(frozen=True)
class Halves:
    """Two halves of one length, or a second with one window more. The start of each is like the whole traffic.

    Traffic that is too little to be split is all in the first.
    """

    search: list[Window]
    confirmation: list[Window]
    shares_conversations: bool  # there were too few to give each half its own


def draw(entries: Sequence[Entry]) -> Halves:
    groups = _windows_by_conversation(entries)
    windows = [window for group in groups for window in group]
    if len(windows) < FEWEST_TO_SPLIT:
        return Halves(windows, [], shares_conversations=False)
    halves = _halves(groups)
    shares = _is_lopsided(*halves)
    if shares:
        halves = windows[1::2], windows[::2]
    traits = _Traits(entries)
    search, confirmation = (_fairest_first(half, traits) for half in halves)
    search = search[: len(confirmation)]
    return Halves(search, confirmation[: len(search) + 1], shares)


def describe_sufficiency(entries: Sequence[Entry]) -> str:
    """Say whether a study could confirm a winner on this traffic, or else what it lacks."""
    groups = _windows_by_conversation(entries)
    windows = sum(map(len, groups))
    if windows < _ENOUGH_WINDOWS:
        more = math.ceil(len(entries) * (_ENOUGH_WINDOWS - windows) / windows) if windows else _ENOUGH_WINDOWS
        return f"Not yet enough to confirm a small gain: that takes about {more:,} more."
    if _is_lopsided(*_halves(groups)):
        return "Enough turns, but nearly all in one conversation. Start others, to confirm a winner on new text."
    return "That is enough to tune on."


def _windows_by_conversation(entries: Sequence[Entry]) -> list[list[Window]]:
    conversations: defaultdict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        conversations[entry.conversation].append(entry)
    return [list(_windows(turns)) for turns in conversations.values()]


def _is_lopsided(smaller: list[Window], larger: list[Window]) -> bool:
    return len(smaller) < max(_LEAST_SHARE * (len(smaller) + len(larger)), FEWEST_TO_SPLIT / 2)


def _windows(turns: Sequence[Entry]) -> Iterator[Window]:
    """Cut a conversation into windows. Each turn lies in one, so a fair draw of windows is a fair draw of turns."""
    window: Window = []
    for turn in turns:
        if len(window) >= _LEAST_TURNS and _is_too_long([*window, turn]):
            yield window
            window = []
        window.append(turn)
    yield window


def _is_too_long(window: Window) -> bool:
    return (
        len(window) > _MOST_TURNS
        or sum(map(_reply_tokens, window)) > _MOST_REPLY_TOKENS
        or sum(turn.tokens for turn in window) > _MOST_PROMPT_TOKENS
    )


def _reply_tokens(turn: Entry) -> int:
    return turn.exchange.reply_tokens or _UNKNOWN_REPLY_TOKENS


def _halves(conversations: list[list[Window]]) -> tuple[list[Window], list[Window]]:
    """Deal whole conversations, the largest first, to the half that has less. Return the smaller half first."""
    smaller: list[Window] = []
    larger: list[Window] = []
    for windows in sorted(conversations, key=lambda windows: (len(windows), windows[-1][-1].tokens), reverse=True):
        smaller += windows
        if len(smaller) > len(larger):
            smaller, larger = larger, smaller
    return smaller, larger


class _Traits:
    """What a sample must have as much of as the whole: each is 0 for the mean turn, in units that count alike."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._quartiles = np.quantile([entry.tokens for entry in entries], (0.25, 0.75))
        every = np.array([self._of_turn(entry) for entry in entries])
        self._means = every.mean(axis=0)
        # Token counts weigh by their ratio to the mean; shares, which lie between 0 and 1, as they are.
        self._units = np.maximum(self._means, 1)

    def _of_turn(self, turn: Entry) -> tuple[float, ...]:
        uncached = turn.tokens - turn.cacheable_tokens
        is_small, is_large = turn.tokens < self._quartiles[0], turn.tokens > self._quartiles[1]
        return turn.tokens, uncached, _reply_tokens(turn), turn.is_cold, is_small, is_large

    def excess(self, window: Window) -> NDArray[np.float64]:
        turns = np.array([self._of_turn(turn) for turn in window], dtype=float)
        return np.asarray(((turns - self._means) / self._units).sum(axis=0))


def _fairest_first(windows: list[Window], traits: _Traits) -> list[Window]:
    """Order windows by herding: each next one brings the turns so far nearest to the whole traffic's mix."""
    excess = np.array([traits.excess(window) for window in windows])
    lengths = np.array([len(window) for window in windows])
    taken: list[int] = []
    chars = 0
    while len(taken) < min(len(windows), _MOST_WINDOWS) and (chars < _MOST_CHARS or len(taken) < _LEAST_WINDOWS):
        turns = lengths + lengths[taken].sum()
        distances = np.linalg.norm(excess + excess[taken].sum(axis=0), axis=1) / turns
        distances[taken] = np.inf
        taken.append(int(distances.argmin()))
        chars += windows[taken[-1]][-1].chars
    return [windows[at] for at in taken]
