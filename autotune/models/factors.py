"""Splits each boot's turns into the factors of their cost:

    latency = uncached prompt tokens x prefill time + reply tokens x step time / tokens per step

The server counts cache hits exactly. The two times vary with the boot and hardly with the text. Tokens per step vary
with the text and not with the boot, and can be counted in a batch of any width. All settings are priced at the same
mean turn, so none gains by having had easier prompts or by saying less.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.cells import CellKey, measurements
from autotune.models import priors
from autotune.models.acceptance import Drafts
from autotune.models.figures import grouped, settings_key
from autotune.models.memo import Floats, per_record
from autotune.models.mixed import Group, Posterior, fit_free_terms, fit_levels, ratio_deviations
from autotune.records import Sample, Speed, Trial

_REQUEST_TOKENS = 32  # a request's own overhead, as prompt tokens, so that a whole cache hit still takes some time
_LEAST_TTFT_S = 1e-6  # stands in for a time to the first token that was not measured, so that it has a logarithm
HIT_SHARE = 0.5  # of what could be cached, from which a boot counts as getting its cache hits


@dataclass(frozen=True)
class Totals:
    """One conversation on one boot, summed over its turns."""

    number: int
    turns: tuple[Sample, ...]
    ttft_s: float
    uncached_tokens: float
    decode_s: float  # this and the next two are of the replies that could be timed
    tokens: float
    steps: float | None  # None if the engine did not count them


@per_record
def totals_of(speed: Speed) -> list[Totals]:
    """Sum a measurement's turns by conversation, leaving out conversations in which no reply could be timed."""
    found = []
    for number, turns in grouped(speed.samples, lambda sample: sample.conversation or 0).items():
        timed = [(turn.completion_tokens or 1, turn.decode_tps, turn.steps) for turn in turns if turn.decode_tps]
        if not timed:
            continue
        steps = [count for _, _, count in timed if count]
        uncached = (max(0, (turn.prompt_tokens or 0) - (turn.cached_tokens or 0)) for turn in turns)
        totals = Totals(
            number,
            tuple(turns),
            ttft_s=max(_LEAST_TTFT_S, sum(turn.ttft_ms or 0.0 for turn in turns) / 1000),
            uncached_tokens=sum(uncached) + _REQUEST_TOKENS * len(turns),
            decode_s=sum(tokens / rate for tokens, rate, _ in timed),
            tokens=sum(tokens for tokens, _, _ in timed),
            steps=sum(steps) if len(steps) == len(timed) else None,
        )
        found.append(totals)
    return found


@dataclass(frozen=True)
class Traffic:
    """The token counts of every conversation that any boot had. Their sums give the mean turn."""

    numbers: Sequence[int]
    turns: Floats
    prompt_tokens: Floats
    cacheable_tokens: Floats
    reply_tokens: Floats  # after the first of each reply, which comes with the prefill

    def uncached_tokens(self, hit_share: Floats) -> Floats:
        """Return the uncached tokens of the mean turn, where that share of the cacheable ones is cached."""
        tokens: Floats = self.prompt_tokens.sum() - hit_share * self.cacheable_tokens.sum()
        return tokens / float(self.turns.sum())

    @property
    def mean_reply_tokens(self) -> float:
        return float(self.reply_tokens.sum() / self.turns.sum())


class Factors:
    """The factors of each of `trials` that timed the cell. Arrays have one entry for each of them.

    Where any boot's steps were not counted, a token counts as a step, so that drafting shows in the step time.
    `ignored` names, by settings key, conversations on which those settings' drafting is not to be judged.
    """

    def __init__(self, trials: Sequence[Trial], cell: CellKey, ignored: Mapping[str, Collection[int]] = {}) -> None:
        self.trials: list[Trial] = []
        self.timed: list[list[Totals]] = []
        self._wide: list[list[Totals]] = []
        self._cell, self._ignored = cell, ignored
        for trial in trials:
            timed, wide = ([one for speed in side for one in totals_of(speed)] for side in measurements(trial, cell))
            if timed:
                self.trials.append(trial)
                self.timed.append(timed)
                self._wide.append(wide)
        self.counts_steps = all(totals.steps for boot in self.timed for totals in boot)

    # ---- Tokens

    @cached_property
    def _conversations(self) -> list[Totals]:
        """Each conversation once, as the first boot to have all its turns had it."""
        longest: dict[int, Totals] = {}
        for totals in itertools.chain(*self.timed, *self._wide):
            if totals.number not in longest or len(totals.turns) > len(longest[totals.number].turns):
                longest[totals.number] = totals
        return list(longest.values())

    @cached_property
    def counts_hits(self) -> bool:
        return any(turn.cached_tokens is not None for boot in self.timed for one in boot for turn in one.turns)

    @cached_property
    def _cacheable(self) -> dict[str, int]:
        """By prompt, the most that any boot had cached; where that is little, the prompt of the turn before it."""
        most: dict[str, int] = {}
        for totals in itertools.chain(*self.timed, *self._wide):
            for turn in totals.turns:
                most[turn.prompt] = max(most.get(turn.prompt, 0), turn.cached_tokens or 0)
        for totals in self._conversations if self.counts_hits else ():
            for before, turn in itertools.pairwise(totals.turns):
                repeated = before.prompt_tokens or 0
                continues = before.part == turn.part and repeated < (turn.prompt_tokens or 0)
                if continues and most[turn.prompt] < HIT_SHARE * repeated:
                    most[turn.prompt] = repeated
        return most

    @cached_property
    def traffic(self) -> Traffic:
        rows = [
            (
                len(totals.turns),
                sum((turn.prompt_tokens or 0) + _REQUEST_TOKENS for turn in totals.turns),
                sum(min(self._cacheable[turn.prompt], turn.prompt_tokens or 0) for turn in totals.turns),
                sum(max(1, (turn.completion_tokens or 0) - 1) for turn in totals.turns),
            )
            for totals in self._conversations
        ]
        return Traffic([totals.number for totals in self._conversations], *np.array(rows, dtype=float).T)

    @cached_property
    def hit_shares(self) -> Floats:
        """The share of its cacheable tokens that each boot had cached; NaN where its prompts had none."""
        shares = []
        for boot in self.timed:
            turns = [turn for totals in boot for turn in totals.turns]
            possible = sum(self._cacheable[turn.prompt] for turn in turns)
            shares.append(sum(turn.cached_tokens or 0 for turn in turns) / possible if possible else math.nan)
        return np.array(shares)

    # ---- Times

    @cached_property
    def prefill(self) -> Posterior:
        """The log of each boot's seconds for one uncached prompt token."""
        # Short prompts are read at another rate than long ones, so a conversation that lost a turn would mislead.
        turns = {totals.number: len(totals.turns) for totals in self._conversations}
        boots = ([one for one in boot if len(one.turns) == turns[one.number]] or boot for boot in self.timed)
        rows = [[(one.number, one.ttft_s, one.uncached_tokens) for one in boot] for boot in boots]
        return _unit_times(rows, priors.PREFILL_ON_TEXT)

    @cached_property
    def step(self) -> Posterior:
        """The log of each boot's seconds for one step."""
        if self.counts_steps:
            rows = [[(one.number, one.decode_s, one.steps or 0.0) for one in boot] for boot in self.timed]
            return _unit_times(rows, priors.STEP_ON_TEXT)
        boots = map(self._not_ignored, self.trials, self.timed)
        rows = [[(one.number, one.decode_s, one.tokens) for one in boot] for boot in boots]
        return _unit_times(rows, priors.DECODING_ON_TEXT)

    # ---- Drafts

    def _not_ignored(self, trial: Trial, boot: list[Totals]) -> list[Totals]:
        ignored = self._ignored.get(settings_key(trial), ())
        return [totals for totals in boot if totals.number not in ignored] or boot

    def _drafts_in(self, *, timed: bool, wide: bool) -> dict[str, Drafts]:
        """Return the drafting of each settings, by its key, in its timed turns, its wide batches or both."""
        found = {}
        places = range(len(self.trials)) if self.counts_steps else ()
        for key, own in grouped(places, lambda at: settings_key(self.trials[at])).items():
            first, sides = self.trials[own[0]], [measurements(self.trials[at], self._cell) for at in own]
            speeds = [speed for side in sides for speed in timed * side[0] + wide * side[1]]
            counted = [totals for speed in speeds for totals in totals_of(speed) if totals.steps]
            # A second boot tends to write the same replies, so a conversation counts once however often it ran.
            if once := list({totals.number: totals for totals in self._not_ignored(first, counted)}.values()):
                found[key] = Drafts(
                    first.settings,
                    np.array([totals.number for totals in once]),
                    np.array([totals.tokens for totals in once], dtype=float),
                    np.array([totals.steps for totals in once], dtype=float),
                    max(speeds, key=lambda speed: len(speed.samples) * bool(speed.acceptance)).acceptance,
                )
        return found

    @cached_property
    def wide_batches_agree(self) -> bool:
        """Whether wide batches show the tokens per step of timed turns, as far as the samples of text can tell."""
        timed, wide = self._drafts_in(timed=True, wide=False), self._drafts_in(timed=False, wide=True)
        keys = [key for key in timed if timed[key].accepted_per_step or (key in wide and wide[key].accepted_per_step)]
        rows = [(key, side) for side in (timed, wide) for key in keys if key in side]
        if len(rows) == len(keys):
            return True
        design = np.array([[*(key == other for other in keys), side is wide] for key, side in rows])
        fit = fit_free_terms(design, [side[key].as_group() for key, side in rows], priors.ACCEPTANCE_ON_TEXT)
        return bool(abs(fit.mean[-1]) < priors.DISAGREEMENT * math.sqrt(fit.covariance[-1, -1]))

    @cached_property
    def drafts(self) -> dict[str, Drafts]:
        """The drafting of each settings over all its boots, by its key; empty if steps were not counted."""
        return self._drafts_in(timed=True, wide=self.wide_batches_agree)


def _unit_times(boots: Sequence[Sequence[tuple[int, float, float]]], prior: priors.TextPrior) -> Posterior:
    """Fit each boot's log seconds for one unit, from each conversation's number, seconds and units."""
    groups = []
    for boot in boots:
        numbers, seconds, units = np.array(boot, dtype=float).T
        values = math.log(seconds.sum() / units.sum()) + ratio_deviations(seconds, units)
        groups.append(Group(numbers.astype(np.intp), values))
    return fit_levels(groups, prior)
