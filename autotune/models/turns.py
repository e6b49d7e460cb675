"""What a turn costs, factor by factor:

    latency = uncached prompt tokens x prefill time + reply tokens x step time / tokens per step

Cache hits are counted exactly, the two times have only the clock's and the boot's noise, and tokens per step has only
the text's. Kept apart, a short probe of one boot says much about settings that were never booted. Every settings is
priced at the same prompts and reply lengths, so none gains by luck of the text or by saying less.
"""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.models import priors
from autotune.models.acceptance import Acceptance, Drafts
from autotune.models.causes import causes_of
from autotune.models.encoding import Encoding
from autotune.models.faults import Faults
from autotune.models.figures import CellKey, grouped, speed_in
from autotune.models.fits import host_variance, observations
from autotune.models.memo import Floats, Ints, per_record
from autotune.models.regression import Fit, Observations, Shape
from autotune.records import Sample, Speed, Trial
from autotune.space import PREFIX_CACHING, RECIPE, Settings

_DRAFTING_FLAG = re.compile(r"(-|env\.).*(spec|draft|ngram|mtp|eagle)", re.IGNORECASE)
_REQUEST_TOKENS = 32  # a request's own overhead, as prompt tokens, so that a whole cache hit still takes some time
_HIT_SHARE = 0.5  # of what could be cached, from which a boot counts as getting its hits
_COST_GRID = np.linspace(-3, 3, 19)  # in prior spreads
_OTHER_KNOBS = 0.06  # their effect on step time, as noise, while the cost of drafting is first placed


@per_record
def _conversations(speed: Speed) -> dict[int, list[Sample]] | None:
    """The turns whose factors are known, by conversation; None if the engine's counters do not give them."""
    timed = [sample for sample in speed.samples if sample.decode_tps]
    if not timed or not all(s.steps and s.prompt_tokens and s.completion_tokens and s.ttft_ms for s in timed):
        return None
    usable = [s for s in speed.samples if s.conversation is not None and s.prompt_tokens and s.ttft_ms]
    by_number = grouped(usable, lambda sample: sample.conversation or 0)
    return {number: turns for number, turns in by_number.items() if any(turn.decode_tps for turn in turns)} or None


def hides_drafting(encoding: Encoding) -> bool:
    """Whether a whole recipe or a raw flag may change the drafts. Tokens per step are pooled by the named knobs."""
    varied = (knob.name for knob in encoding.knobs if len(knob.values) > 1)
    return any(name == RECIPE or _DRAFTING_FLAG.match(name) for name in varied)


def has_factors(trial: Trial, cell: CellKey) -> bool:
    speed = speed_in(trial, cell)
    return speed is not None and _conversations(speed) is not None


@per_record
def _decoding(speed: Speed) -> Floats:
    """A row for each conversation: its number, and the tokens, steps and seconds of its timed replies."""
    rows = []
    for number, turns in (_conversations(speed) or {}).items():
        timed = [(t.completion_tokens or 0, t.steps or 0.0, t.decode_tps) for t in turns if t.decode_tps]
        seconds = sum(tokens / rate for tokens, _, rate in timed)
        rows.append((number, sum(row[0] for row in timed), sum(row[1] for row in timed), seconds))
    return np.array(rows, dtype=float)


@dataclass(frozen=True)
class _Levels:
    """One clock factor of each boot, as a log, and the variance that its sample of conversations leaves."""

    logs: Floats
    variances: Floats


class Turns:
    """Beliefs about the mean turn of one cell, from trials that all have its factors."""

    def __init__(self, encoding: Encoding, trials: Sequence[Trial], cell: CellKey) -> None:
        self._encoding, self._trials = encoding, trials
        self._speeds = [speed for trial in trials if (speed := speed_in(trial, cell))]
        self._codes = encoding.encode(trial.settings for trial in trials)
        self._places = {trial.number: at for at, trial in enumerate(trials)}
        tables = [_decoding(speed) for speed in self._speeds]
        boots = zip(trials, self._speeds, tables, strict=True)
        drafts = [Drafts(t.settings, r[:, 0].astype(np.intp), r[:, 1], r[:, 2], s.acceptance) for t, s, r in boots]
        self._acceptance = Acceptance(encoding, drafts)
        self._log_tokens = self._acceptance.mean(self._codes)
        self._steps = _levels([dict(zip(r[:, 0], np.log(r[:, 3] / r[:, 2]), strict=True)) for r in tables])
        seen = self._observed(self._steps)
        self._step_fit = Fit(encoding, seen, priors.STEP_TIME, self._cost_shapes(seen))
        self._count_tokens()

    def _observed(self, levels: _Levels) -> Observations:
        variances = levels.variances + [host_variance(trial) for trial in self._trials]
        return observations(self._encoding, self._trials, levels.logs.tolist(), variances.tolist())

    def _count_tokens(self) -> None:
        """The mean turn's tokens, which boots get their cache hits, and the time of a token that is not cached."""
        boots = [_conversations(speed) or {} for speed in self._speeds]
        samples = [[turn for turns in boot.values() for turn in turns] for boot in boots]
        caching = [trial.settings.get(PREFIX_CACHING) is not False for trial in self._trials]
        cached = [sample.cached_tokens for turns, on in zip(samples, caching, strict=True) if on for sample in turns]
        counted = not cached or any(tokens is not None for tokens in cached)
        cacheable = _cacheable(boots) if counted else {}
        prompts = grouped((sample for turns in samples for sample in turns), lambda sample: sample.prompt)
        self._reply_tokens = statistics.fmean(runs[0].completion_tokens or 1 for runs in prompts.values())
        self._cold_tokens = _REQUEST_TOKENS + statistics.fmean(r[0].prompt_tokens or 0 for r in prompts.values())
        self._saved_tokens = statistics.fmean(cacheable.get(prompt, 0) for prompt in prompts)

        possible = [sum(cacheable.get(sample.prompt, 0) for sample in turns) for turns in samples]
        got = [sum(sample.cached_tokens or 0 for sample in turns) for turns in samples]
        self._misses = np.array([own < _HIT_SHARE * most for own, most in zip(got, possible, strict=True)])
        telling = [at for at, on in enumerate(caching) if on and possible[at]]
        lost, hit = ([at for at in telling if self._misses[at] == missed] for missed in (True, False))
        sound = self._codes[hit[0]] if hit and not lost else self._plainest()
        failed, passed = ([replace(self._trials[at], failure=None) for at in side] for side in (lost, hit))
        causes = causes_of(self._encoding, tuple(sound.tolist()))
        self._lost_hits = Faults(self._encoding, causes, priors.LOST_HITS, failed, passed)

        times = [
            {number: _log_prefill(turns, {} if missed else cacheable) for number, turns in boot.items()}
            for boot, missed in zip(boots, self._misses, strict=True)
        ]
        self._prefills, prior = _levels(times), priors.PREFILL_TIME
        if not counted:
            prior = replace(prior, knobs={**prior.knobs, PREFIX_CACHING: priors.UNCOUNTED_CACHE})
        self._prefill_fit = Fit(self._encoding, self._observed(self._prefills), prior)

    def _plainest(self) -> Ints:
        """The first booted row that drafts least, with the cache on: what is taken to get its hits."""
        row: Ints = self._codes[self._acceptance.drafting.counts(self._codes).argmin()].copy()
        for column, knob in enumerate(self._encoding.knobs):
            if knob.name == PREFIX_CACHING:
                row[column] = self._encoding.level(column, True)
        return row

    def _cost_shapes(self, seen: Observations) -> list[Shape]:
        """A step that drafts k tokens costs 1 + fixed + k x per_token plain ones, linearised at its likeliest."""
        drafting = self._acceptance.drafting
        counts, columns = drafting.counts(seen.codes), drafting.count_columns
        plain = seen.values[counts == 0]
        fixed, each = (_grid(prior) for prior in (priors.DRAFT_COST, priors.TOKEN_COST))
        log_prior = -(_COST_GRID[:, None] ** 2 + _COST_GRID**2) / 2
        shapes = []
        for place, (column, by_code) in enumerate(columns.items()):
            own = (by_code[seen.codes[:, column]] > 0) & (counts > 0)
            misses = seen.values[own] - np.log1p(fixed[:, None, None] + each[:, None] * counts[own])
            misses = np.concatenate([misses, np.broadcast_to(plain, (*log_prior.shape, len(plain)))], axis=-1)
            misfit = misses.var(axis=-1) * misses.shape[-1] if misses.size else 0.0
            log_weights = log_prior - misfit / (2 * _OTHER_KNOBS**2)
            weights = np.exp(log_weights - log_weights.max())
            at = np.array([weights.sum(axis=1) @ _COST_GRID, weights.sum(axis=0) @ _COST_GRID]) / weights.sum()
            cost_priors = (priors.DRAFT_COST, priors.TOKEN_COST)
            costs = [p.median * math.exp(p.spread * z) for p, z in zip(cost_priors, at, strict=True)]
            parts = np.column_stack([costs[0] * (by_code > 0), costs[1] * by_code.clip(0)])
            slopes = parts * [prior.spread for prior in cost_priors] / (1 + parts.sum(axis=1, keepdims=True))
            factors = np.zeros((len(by_code), 2 * len(columns)))
            factors[:, 2 * place : 2 * place + 2] = slopes
            shapes.append(Shape(column, np.log1p(parts.sum(axis=1)) - slopes @ at, factors))
        return shapes

    def _miss_chance(self, codes: Ints) -> Floats:
        chance = self._lost_hits.chance(codes)
        rows, boots = np.nonzero((codes[:, None] == self._codes).all(axis=-1))
        chance[rows] = self._misses[boots]
        for column, knob in enumerate(self._encoding.knobs):
            if knob.name == PREFIX_CACHING:
                chance[codes[:, column] == self._encoding.level(column, False)] = 1.0
        return chance

    def against(self, codes: Ints, anchor: Ints) -> tuple[Floats, Floats]:
        """Mean and standard deviation of each row's log speed-up over the one row `anchor`."""
        rows = np.vstack([anchor, codes])
        prefill, prefill_doubt = self._prefill_fit.against(rows, anchor)
        step, step_doubt = self._step_fit.against(rows, anchor)
        tokens, tokens_doubt = self._acceptance.against(rows, anchor)
        token_s = np.exp(self._prefill_fit.level(anchor) + prefill)
        anchor_token = self._step_fit.level(anchor) - self._acceptance.mean(anchor[None])[0]
        decode_s = self._reply_tokens * np.exp(anchor_token + step - tokens)
        miss = self._miss_chance(rows)
        cold = np.log(token_s * self._cold_tokens + decode_s)
        warm = np.log(token_s * (self._cold_tokens - self._saved_tokens) + decode_s)
        logs = miss * cold + (1 - miss) * warm
        decoding = decode_s / np.exp(logs)
        variance = (
            ((1 - decoding) * prefill_doubt) ** 2
            + decoding**2 * (step_doubt**2 + tokens_doubt**2)
            + miss * (1 - miss) * (cold - warm) ** 2
        )
        return logs[0] - logs[1:], np.sqrt(np.maximum(variance[1:], 1e-12))

    def _seconds(self, at: int) -> tuple[float, float]:
        uncached = self._cold_tokens - (0.0 if self._misses[at] else self._saved_tokens)
        token_s = math.exp(self._steps.logs[at] - self._log_tokens[at])
        return uncached * math.exp(self._prefills.logs[at]), self._reply_tokens * token_s

    def latency_ms(self, trial: Trial) -> float | None:
        """The trial's own clock and cache hits, on the mean turn and at its method's pooled acceptance."""
        if (at := self._places.get(trial.number)) is None:
            return None
        return 1000 * sum(self._seconds(at))

    def decode_tps(self, trial: Trial) -> float | None:
        """Likewise, over all reply tokens together."""
        at = self._places.get(trial.number)
        return None if at is None else self._reply_tokens / self._seconds(at)[1]

    @property
    def decode_share(self) -> float:
        prefill_s, decode_s = self._seconds(0)
        return decode_s / (prefill_s + decode_s)

    def text_doubt(self, settings: Settings, others: Settings) -> float:
        """The standard deviation that the sample of text leaves in the log ratio of two decode speeds."""
        rows = self._encoding.encode([settings, others])
        return float(self._acceptance.against(rows[:1], rows[1])[1][0])

    @property
    def noise_variance(self) -> float:
        return self._step_fit.noise_variance

    @property
    def boot_variance(self) -> float:
        return self._step_fit.boot_variance


def _grid(prior: priors.LogNormal) -> Floats:
    values: Floats = prior.median * np.exp(prior.spread * _COST_GRID)
    return values


def _cacheable(boots: Sequence[Mapping[int, Sequence[Sample]]]) -> dict[str, int]:
    """By prompt, the most that a boot had cached; where none had any, the prompt of the turn that it continues."""
    seen: dict[str, int] = {}
    continued: dict[str, int] = {}
    for turns in (turns for boot in boots for turns in boot.values()):
        for turn in turns:
            seen[turn.prompt] = max(seen.get(turn.prompt, 0), turn.cached_tokens or 0)
        continued.update(_continued(turns))
    hit = {prompt for prompt, tokens in seen.items() if tokens >= _HIT_SHARE * continued.get(prompt, 0)}
    return {prompt: tokens if prompt in hit else continued[prompt] for prompt, tokens in seen.items()}


def _continued(turns: Sequence[Sample]) -> Iterator[tuple[str, int]]:
    for before, turn in itertools.pairwise(turns):
        if before.part == turn.part and (before.prompt_tokens or 0) < (turn.prompt_tokens or 0):
            yield turn.prompt, before.prompt_tokens or 0


def _log_prefill(turns: Sequence[Sample], cached: Mapping[str, int]) -> float:
    tokens = sum(_REQUEST_TOKENS + max(0, (t.prompt_tokens or 0) - cached.get(t.prompt, 0)) for t in turns)
    return math.log(sum(turn.ttft_ms or 0.0 for turn in turns) / 1000 / tokens)


def _levels(boots: Sequence[Mapping[int, float]]) -> _Levels:
    """A two-way layout of boots and conversations, since a long context slows every boot alike."""
    owners = np.repeat(np.arange(len(boots)), [len(boot) for boot in boots])
    _, texts = np.unique([number for boot in boots for number in boot], return_inverse=True)
    values = np.array([value for boot in boots for value in boot.values()])
    runs = np.bincount(texts)
    levels = np.bincount(owners, values) / np.bincount(owners)
    alone = _pooled(values - levels[owners], len(values) - len(boots))
    shared, paired = runs[texts] > 1, alone
    for _ in range(3):
        # Each conversation's own effect, shrunk by how much of the spread within boots is the conversations'.
        effects = (np.bincount(texts, values - levels[owners]) / runs)[texts] * shared
        paired = min(alone, _pooled((values - levels[owners] - effects)[shared], shared.sum() - (runs > 1).sum()))
        effects *= (alone - paired) / (alone - paired + paired / runs[texts])
        weights = np.where(shared, 1 / paired, 1 / alone)
        levels = np.bincount(owners, weights * (values - effects)) / np.bincount(owners, weights)
    return _Levels(levels, 1 / np.bincount(owners, weights))


def _pooled(residuals: Floats, freedom: int) -> float:
    return float((residuals @ residuals + priors.REQUEST_NOISE**2) / (freedom + 1))
