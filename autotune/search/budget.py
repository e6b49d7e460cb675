"""What is left of a study's limits, and what fits into it."""

from __future__ import annotations

import math

from autotune.analysis.costs import Costs
from autotune.records import Study
from autotune.search import policy


def relative_cost(streams: int) -> float:
    """Return the time of a batch of so many conversations, in that of one."""
    return 1 + policy.STREAM_COST * (streams - 1)


class Budget:
    """The nearest of a study's limits: its time, its number of trials and the wall clock."""

    def __init__(self, study: Study, now: float | None = None) -> None:
        self._study, goal, elapsed_s = study, study.goal, study.elapsed_s
        self.left_s = math.inf if goal.budget_s is None else goal.budget_s - elapsed_s
        if goal.until is not None:
            now = max((trial.ended_at for trial in study.trials), default=study.created_at) if now is None else now
            self.left_s = min(self.left_s, goal.until - goal.handback_s - now)
        self.total_s = max(elapsed_s + self.left_s, 1e-9)
        self.boots_left = math.inf if goal.trials is None else goal.trials - study.boots
        self.costs = Costs(study)

    @property
    def batch_s(self) -> float:
        """The most that one batch of conversations may take."""
        return min(policy.LONGEST_BATCH_S, max(policy.SHORTEST_BATCH_S, policy.PROBE_SHARE * self.total_s))

    @property
    def fresh_s(self) -> float:
        """The time for a fresh boot's further conversations."""
        return min(policy.FRESH_SHARE * self.total_s, 2 * self.costs.trial_s)

    @property
    def soak_s(self) -> float:
        return max(policy.SHORTEST_BATCH_S, min(policy.SOAK_SHARE * self.total_s, self.costs.trial_s))

    def fits(self, searches: int = 0, fresh: int = 0, extra_s: float = 0.0) -> bool:
        """Tell whether there is room for so many search trials and fresh boots, and for `extra_s` besides."""
        costs = self.costs
        needed_s = searches * costs.trial_s + fresh * (costs.reboot_s + self.fresh_s) + extra_s
        if searches and not fresh:  # nothing follows that could give way, so the last may be as slow as any so far
            needed_s += costs.slowest_trial_s - costs.trial_s
        return searches + fresh <= self.boots_left and needed_s < self.left_s

    @property
    def planned_fresh(self) -> int:
        """The number of fresh boots to keep room for."""
        by_count = sum((self._study.goal.trials or math.inf) >= trials for trials in policy.TRIALS_FOR_FRESH)
        by_time = sum(self.total_s >= trials * self.costs.trial_s for trials in policy.TIMED_TRIALS_FOR_FRESH)
        return min(by_count, by_time)
