"""Runs items of the suite on a trial's server, several at a time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from autotune.models.figures import grouped, settings_key
from autotune.records import Item, Suite
from autotune.search import policy
from autotune.search.budget import relative_cost
from autotune.search.conversations import in_batches
from autotune.trial.running_trial import RunningTrial

_MARGIN = 1.3  # by which a batch of items may outlast the longest so far


def suite_width(running: RunningTrial) -> int:
    """Return how many items run at once. It follows the baseline's seats, so that all settings are scored alike."""
    boot = next(trial.boot for trial in (*running.study.trials, running.trial) if trial.boot or trial is running.trial)
    return min(policy.SUITE_WIDTH, (boot and boot.seats) or 1)


def run_items(
    running: RunningTrial,
    suite: Suite,
    names: Sequence[str],
    *,
    within_s: float = math.inf,
    should_stop: Callable[[list[Item]], bool] = lambda _: False,
) -> bool:
    """Run these items while time allows, and tell whether any ran. Each run of an item is a new variant of it."""
    trials = [trial for trial in running.study.trials if settings_key(trial) == settings_key(running.trial)]
    runs = Counter(item.name for trial in (*trials, running.trial) for item in trial.items)
    by_variant = grouped(names, lambda name: 0 if suite.geometric else runs[name])
    width, done = suite_width(running), list[Item]()
    batches = [(variant, batch) for variant, alike in by_variant.items() for batch in in_batches(alike, width)]
    full_batch_s = width * running.budget.costs.item_s(running.trial.speed)
    stop_at = running.now() + min(within_s, running.left_s)
    with running.phase("suite"):
        for variant, batch in batches:
            started, share = running.now(), relative_cost(len(batch)) / relative_cost(width)
            if started + _MARGIN * share * full_batch_s >= stop_at or (done and should_stop(done)):
                break
            took_before_s = full_batch_s if done else 0.0
            done += running.probes.items(suite, batch, variant)
            full_batch_s = max(took_before_s, (running.now() - started) / share)
            running.progress(len(done), len(names))
        running.note(items=(*running.trial.items, *done))
    return bool(done)
