"""What went wrong, and the evidence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from autotune.records import Check, Trial
from autotune.report import wording
from autotune.report.blocks import Block, Bullets, Code, Text
from autotune.report.review import Review

_HARMS = {"crashed": "crashes", "damaged": "damages the answers", "quality": "lowers quality"}
_MOST_LINES = 20
_LONGEST_LINE = 400
_LONGEST_REPLY = 1500


def avoid(review: Review) -> Iterator[Block]:
    items = [
        f"{wording.avoided(found)} {_HARMS[found.harm]}: {found.cause} ({wording.trial_list(found.trials)})"
        for found in review.findings.avoid
    ]
    if items:
        yield Bullets(items)


def by_cause(review: Review) -> Iterator[Block]:
    groups = defaultdict(list)
    for trial in review.finished:
        if trial.outcome != "measured":
            failed = ", ".join(check.name for check in _failed_checks(review, trial))
            groups[str(trial.outcome), trial.cause or failed or "no cause was recorded"].append(trial)
    for (outcome, cause), trials in sorted(groups.items(), key=lambda group: (group[0][0], -len(group[1]))):
        yield Text(f"{outcome.capitalize()}: {wording.clip(cause, 200)}", "heading")
        if outcome == "interrupted":
            yield Text(f"Not held against the settings: {wording.trial_list(trial.number for trial in trials)}.")
            continue
        yield Bullets([f"trial {trial.number}: {wording.label(review.study, trial.settings)}" for trial in trials[:5]])
        if trials[5:]:
            yield Text(f"Also {wording.trial_list(trial.number for trial in trials[5:])}.", "quiet")
        yield from evidence(review, trials[0])


def _failed_checks(review: Review, trial: Trial) -> list[Check]:
    return [c for c in trial.checks if c.passed is False and c.name not in review.findings.blind_checks]


def evidence(review: Review, trial: Trial) -> Iterator[Block]:
    if trial.failure and trial.failure.lines:
        yield Code("\n".join(wording.clip(line, _LONGEST_LINE) for line in trial.failure.lines[:_MOST_LINES]))
    for check in _failed_checks(review, trial):
        yield from failed_check(check)
    if trial.failure and trial.failure.advice:
        yield Text(wording.sentence(trial.failure.advice))


def failed_check(check: Check) -> Iterator[Block]:
    said = wording.sentence(f"The {check.name} check failed" + (f": {check.detail}" if check.detail else ""))
    yield Text(f"{said} The reply:" if check.reply else said, "quiet")
    if check.reply:
        yield Code(wording.clip(check.reply, _LONGEST_REPLY))
