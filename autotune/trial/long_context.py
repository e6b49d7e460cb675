"""Decides how far one boot is tested at long context, and runs that test."""

from __future__ import annotations

from autotune.analysis.shortfalls import awaits_long_context, long_context_of, longest_recorded_prompt
from autotune.models.figures import settings_key
from autotune.records import Boot, Study
from autotune.space import key_of
from autotune.trial.running_trial import RunningTrial

_MOST_TOKENS = 200_000  # without a recording: agents seldom go further
_CONTEXT_SHARE, _SPARE_TOKENS = 0.96, 384  # a text's tokens are only estimated, and the reply needs room
_FIRST_STEP_TOKENS, _SMALL_FIRST_STEP_TOKENS = 8000, 400  # the first step has from this many to twice as many
_SMALL_CONTEXT = 4096  # with --quick, this is taken for a CPU
# The baseline's time: a share of the budget, and at most so many seconds. A finalist goes as far as the baseline did.
_TIME, _TIME_WITH_A_RECORDING = (0.015, 240.0), (0.06, 900.0)
_LEAST_S, _SMALL_S = 45.0, 8.0


def examine_long_context(running: RunningTrial) -> None:
    """Test the baseline or a finalist, unless an earlier boot has been tested or the context is unknown.

    On the baseline this must be the last probe, since a server that it kills is noted and does not end the study.
    """
    study, trial = running.study, running.trial
    if trial.boot is None or not trial.boot.context_tokens or running.left_s <= 0:
        return
    measured = [other for other in study.trials if other.outcome == "measured"]
    baseline = [other for other in measured if settings_key(other) == key_of(study.baseline)]
    standard = long_context_of(baseline)
    if running.is_baseline and standard is None:
        depths, allowed_s = plan(study, trial.boot, running.budget.total_s)
    elif standard and awaits_long_context([t for t in measured if settings_key(t) == settings_key(trial)], baseline):
        depths, allowed_s = [step.tokens for step in standard.steps if not step.broken], running.left_s
    else:
        return
    with running.phase("long context"):
        within_s = min(allowed_s, running.left_s)
        running.note(long_context=running.probes.long_context(depths, within_s=within_s, may_die=running.is_baseline))


def plan(study: Study, boot: Boot, budget_s: float) -> tuple[list[int], float]:
    """Return prompt lengths that double up to the longest that matters, and the seconds that they may take."""
    recorded = longest_recorded_prompt(study)
    context = min(filter(None, (boot.context_tokens, boot.kv_capacity_tokens)))
    is_small = study.probes.quick and context <= _SMALL_CONTEXT
    first = _SMALL_FIRST_STEP_TOKENS if is_small else _FIRST_STEP_TOKENS
    depths = [max(context // 8, int(context * _CONTEXT_SHARE) - _SPARE_TOKENS)]
    depths[0] = min(depths[0], max(recorded or _MOST_TOKENS, _SMALL_FIRST_STEP_TOKENS))
    while depths[0] >= 2 * first:
        depths.insert(0, depths[0] // 2)
    share, most_s = _TIME_WITH_A_RECORDING if recorded else _TIME
    if study.probes.quick:
        return depths, _SMALL_S if is_small else _LEAST_S
    return depths, max(_LEAST_S, min(share * budget_s, most_s))
