"""What settings give up against the owner's recipe. Settings with a shortfall are not recommended, however fast."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from autotune.analysis import flaws
from autotune.analysis.endings import speeds_of
from autotune.cells import named_cells
from autotune.records import LongContext, Sample, Study, Trial
from autotune.space import PREFIX_CACHING, RECIPE, Value, changes

_CONTEXT_SLACK = 0.98  # a context that the server sizes to the free memory differs a little between boots
LOST_FACTS = 2  # one may be chance
# By which every turn at long context must be slower. The text alone moves a drafter's speed by about 8%.
_SLOWER_FACTOR, _SLOWER_MS = 1.1, 50.0
_LONG_TOKENS = 8000  # the workload times shorter turns, and far more precisely


@dataclass(frozen=True)
class Shortfall:
    """One reason not to recommend some settings."""

    kind: Literal["context", "kv_pool", "requests", "long_context"]
    sentence: str  # it has no subject, and so reads like the cause of a failure


def shortfall(
    study: Study, trials: Sequence[Trial], baseline: Sequence[Trial], reference: Sequence[Trial]
) -> Shortfall | None:
    """Return the first shortfall of one settings, given the measured boots of each side."""
    if sentence := _shorter_context(study, trials, baseline):
        return Shortfall("context", sentence)
    if sentence := _smaller_pool(study, trials, baseline):
        return Shortfall("kv_pool", sentence)
    # A fresh boot may get its requests before the baseline does, and plain settings never fail a trial.
    if failure := flaws.regression(trials, reference, baseline):
        return Shortfall("requests", failure.cause)
    if sentence := _unserved_check(trials, baseline):
        return Shortfall("requests", sentence)
    if sentence := _worse_at_long_context(study, trials, baseline):
        return Shortfall("long_context", sentence)
    return None


def long_context_of(trials: Sequence[Trial]) -> LongContext | None:
    """Return the latest test at long context among these boots."""
    return next((trial.long_context for trial in reversed(trials) if trial.long_context), None)


def awaits_long_context(trials: Sequence[Trial], baseline: Sequence[Trial]) -> bool:
    """Tell whether the baseline has been tested at a longer context than these settings have."""
    ours, theirs = (found.tokens or 0 if (found := long_context_of(side)) else 0 for side in (trials, baseline))
    return ours < theirs


def longest_recorded_prompt(study: Study) -> int | None:
    return max(filter(None, (workload.longest_prompt_tokens for workload in study.probes.workloads)), default=None)


def preemptions(trials: Sequence[Trial]) -> int | None:
    """Add up the pre-emptions during these boots' probes. None if the engine does not count them."""
    counts = [speed.preemptions for speed in speeds_of(trials) if speed.preemptions is not None]
    return sum(counts) if counts else None


def side_effects(study: Study, trial: Trial, baseline: Trial) -> dict[str, tuple[Value, Value]]:
    """Return the knobs that the server set by itself, each with the expected value and the one that it runs."""
    if not (trial.boot and baseline.boot):
        return {}
    sides = [baseline.settings, trial.settings]
    if study.is_comparison:
        sides = [study.recipe_knobs.get(str(settings[RECIPE]), {}) for settings in sides]
    stated, found = changes(*sides), {}
    for knob, value in trial.boot.resolved.items():
        if knob in stated and knob in trial.boot.no_effect:
            found[knob] = (stated[knob], value)
        elif knob not in stated and baseline.boot.resolved.get(knob, value) != value:
            found[knob] = (baseline.boot.resolved[knob], value)
    return found


def turn_ms(sample: Sample, reply_tokens: int, *, with_prefill: bool = True) -> float:
    """Return the time of a timed turn at a given length of reply, so that saying less gains nothing."""
    return (sample.ttft_ms or 0.0) * with_prefill + 1000 * (reply_tokens - 1) / (sample.decode_tps or float("inf"))


def _shorter_context(study: Study, trials: Sequence[Trial], baseline: Sequence[Trial]) -> str | None:
    ours, theirs = (
        [t.boot.context_tokens for t in side if t.boot and t.boot.context_tokens] for side in (trials, baseline)
    )
    if not ours or not theirs:
        return None
    context, usual = min(ours), min(theirs)
    cuts_off_a_prompt = context < (longest_recorded_prompt(study) or 0) <= usual
    if context < _CONTEXT_SLACK * usual or cuts_off_a_prompt:
        return f"serves a context of {context:,} tokens, where your recipe serves {usual:,}"
    return None


def _smaller_pool(study: Study, trials: Sequence[Trial], baseline: Sequence[Trial]) -> str | None:
    ours, theirs = (
        [t.boot.kv_capacity_tokens for t in side if t.boot and t.boot.kv_capacity_tokens] for side in (trials, baseline)
    )
    if not ours or not theirs:
        return None
    pool, usual = statistics.median_high(ours), statistics.median_low(theirs)
    for streams, tokens in _usual_loads(study, baseline):
        if pool < streams * tokens <= usual:
            load = (
                f"{streams} prompts of {tokens:,} tokens at once" if streams > 1 else f"a prompt of {tokens:,} tokens"
            )
            return f"has a KV pool of {pool:,} tokens, which cannot hold {load} as your recipe's {usual:,} can"
    return None


def _usual_loads(study: Study, baseline: Sequence[Trial]) -> Iterator[tuple[int, int]]:
    """Yield each workload's usual numbers of streams, with the tokens of its longest prompt."""
    for workload in study.probes.workloads:
        first = next(cell for cell in named_cells(study.probes) if cell.workload is workload)
        speeds = [
            speed
            for trial in baseline
            for speed in trial.speeds
            if (speed.workload, speed.depth) == (workload.name, first.depth)
        ]
        sent = [sample.prompt_tokens or 0 for speed in speeds for sample in speed.samples]
        longest = max([workload.longest_prompt_tokens or 0, *sent])
        yield first.concurrency, longest
        yield workload.usual_concurrency or 1, longest


def _unserved_check(trials: Sequence[Trial], baseline: Sequence[Trial]) -> str | None:
    """Find a check whose requests the baseline always serves intact, whether or not it gets them right."""
    for check in (check for trial in trials for check in trial.checks if check.intact is False):
        theirs = [other.intact for trial in baseline for other in trial.checks if other.name == check.name]
        if True in theirs and False not in theirs:
            return f"fails the requests of the {check.name} check, which your recipe serves: {check.detail}"
    return None


def _worse_at_long_context(study: Study, trials: Sequence[Trial], baseline: Sequence[Trial]) -> str | None:
    ours, theirs = long_context_of(trials), long_context_of(baseline)
    if ours is None or theirs is None:
        return None
    for step, usual in zip(ours.steps, theirs.steps, strict=False):
        if step.broken and not usual.broken:
            return f"breaks at a context of {step.tokens:,} tokens, where your recipe does not: {step.detail}"
        if step.missed >= LOST_FACTS + usual.missed and not usual.broken:
            return f"loses facts in a context of {step.tokens:,} tokens, where your recipe recalls them"
    # Without a recording, only the workload says what the prefix cache is worth to the owner.
    with_prefill = bool(longest_recorded_prompt(study)) or _caches(trials[0]) == _caches(baseline[0])
    is_long = ours.tokens == theirs.tokens and (ours.tokens or 0) >= _LONG_TOKENS
    if is_long and (factor := _slowdown(ours, theirs, with_prefill=with_prefill)):
        return f"takes {factor:.1f} times as long as your recipe for a turn at a context of {ours.tokens:,} tokens"
    return None


def _caches(trial: Trial) -> bool:
    return {**trial.settings, **(trial.boot.resolved if trial.boot else {})}.get(PREFIX_CACHING) is not False


def _slowdown(ours: LongContext, theirs: LongContext, *, with_prefill: bool) -> float | None:
    """Return how many times longer the long turns take, if each is clearly slower and the context is the cause.

    Settings that win under load or on memory may be slower for one stream at any length, which the study weighs itself.
    """

    def time_ms(sample: Sample) -> float:
        return turn_ms(sample, theirs.reply_tokens, with_prefill=with_prefill)

    usual_ms = {sample.prompt: time_ms(sample) for sample in theirs.turns}
    pairs = [(time_ms(sample), usual_ms[sample.prompt]) for sample in ours.turns if sample.prompt in usual_ms]
    when_short = time_ms(ours.short_turn) / time_ms(theirs.short_turn) if ours.short_turn and theirs.short_turn else 1.0
    allowed = _SLOWER_FACTOR * max(1.0, when_short)
    if len(pairs) < 2 or any(own <= allowed * usual + _SLOWER_MS for own, usual in pairs):
        return None
    return sum(own for own, _ in pairs) / sum(usual for _, usual in pairs)
