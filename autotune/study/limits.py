"""A study's limits: how they are told, and what new ones on `resume` make of them."""

from __future__ import annotations

from dataclasses import replace

from autotune.errors import InputError
from autotune.records import Goal, Study
from autotune.report.wording import count, duration
from autotune.study.deadline import clock_time, has_passed, with_time_to_clean_up
from autotune.study.options import Options


def describe_limits(goal: Goal) -> str:
    totals = [goal.trials and count(goal.trials, "trial"), goal.budget_s and duration(goal.budget_s)]
    parts = []
    if any(totals):
        parts.append("up to " + " or ".join(total for total in totals if total))
    if goal.until:
        parts.append(f"done by {clock_time(goal.until)}")
    return ", ".join(parts)


def extended(study: Study, options: Options) -> Goal:
    """Return the study's goal under the limits in `options`, of which `trials` and `budget` are new totals."""
    goal = study.goal
    if options.trials is None and options.budget is None and options.until is None:
        return goal
    for flag, total, spent, shown in (
        ("--trials", options.trials, study.boots, count(study.boots, "trial")),
        ("--budget", options.budget, study.elapsed_s, duration(study.elapsed_s)),
    ):
        if total is not None and total < spent:
            raise InputError(f"{flag} is the study's total, and {study.name} has already spent {shown}. Give more.")
    if study.state == "finished":
        # It may have used up a total that is not given, which would then end it again at once.
        goal = replace(goal, trials=None, budget_s=None)
    if has_passed(goal):
        # A time that is still to come remains a promise.
        goal = replace(goal, until=None, handback_s=0.0)
    goal = options.fill(goal)
    return with_time_to_clean_up(goal) if options.until else goal


def for_a_try(study: Study, options: Options) -> Goal:
    """Return the goal for a try, which ignores the totals. Once `until` has passed, the time spent replaces it."""
    goal = study.goal
    if options.until:
        return with_time_to_clean_up(replace(goal, until=options.until))
    if has_passed(goal):
        return replace(goal, until=None, handback_s=0.0, budget_s=max(1.0, study.elapsed_s))
    return goal
