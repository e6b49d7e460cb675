"""The commands that an owner should run next, given the verdict."""

from __future__ import annotations

import math
import shlex
from typing import NamedTuple

from autotune.analysis.findings import Verdict
from autotune.records import Study
from autotune.report import wording
from autotune.report.review import Review
from autotune.report.study_file import tuned_name

_BUDGET_STEP_S = 300  # a suggested budget is rounded up to this


class Step(NamedTuple):
    """A command, and what it gives."""

    command: str
    meaning: str

    @property
    def in_words(self) -> str:
        return f"{self.meaning}: `{self.command}`."


def how_to_settle(study: Study, verdict: Verdict | None) -> Step | None:
    """Return the `resume` command for an unconfirmed verdict of a study that has stopped."""
    if verdict is None or verdict.kind != "unconfirmed" or study.state == "running":
        return None
    # --budget is a total. Without an estimate of the time that is needed, the study gets as much again.
    further_s = wording.finite(verdict.settling_s)
    total_s = study.elapsed_s + (further_s or study.elapsed_s)
    total_s = _BUDGET_STEP_S * math.ceil(total_s / _BUDGET_STEP_S)
    if study.state == "interrupted":  # a lower total would take away time that the owner gave it
        total_s = max(total_s, study.goal.budget_s or 0)
    meaning = "More time may settle the verdict"
    if further_s:
        meaning = f"About {wording.duration(60 * math.ceil(further_s / 60))} more should settle the verdict"
    budget = wording.duration(total_s).replace(" ", "")
    return Step(f"autotune study resume {shlex.quote(study.name)} --budget {budget}", meaning)


def how_to_apply(review: Review) -> Step | None:
    """Return the `apply` command for a confirmed verdict on a container, once the study has stopped."""
    study, verdict = review.study, review.verdict
    if verdict is None or verdict.kind != "better" or study.state == "running" or study.is_comparison:
        return None
    if not any(source.form == "container" for source in study.sources.values()):
        return None
    return Step(f"autotune study apply {shlex.quote(study.name)}", "serve it in place of your container")


def after_a_run(review: Review) -> str:
    """List what to do once a study has ended. Only confirmed settings lead to an export."""
    steps = []
    if settling := how_to_settle(review.study, review.verdict):
        steps.append(Step(settling.command, "to settle the verdict"))
    elif review.verdict and review.verdict.kind == "better":
        steps += filter(None, [how_to_apply(review)])
        name = tuned_name(review.study, review.verdict.settings)
        steps.append(Step(f"autotune study export -o {name}", "your file, tuned"))
    steps += [
        Step("autotune study report", "the evidence on one page"),
        Step("autotune study report --format post", "one screen for a forum"),
        Step("autotune ui", "every trial in MLflow"),
    ]
    width = max(len(step.command) for step in steps)
    return "\nNext:\n" + "\n".join(f"  {step.command:{width}}  # {step.meaning}" for step in steps)
