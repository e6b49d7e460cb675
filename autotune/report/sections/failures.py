"""What went wrong, and the evidence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from autotune.records import Check, Speed, Trial
from autotune.report import wording
from autotune.report.blocks import Block, Bullets, Code, Text
from autotune.report.privacy import has_own_text
from autotune.report.review import Review

_HARMS = {"crashed": "it crashes: ", "damaged": "it breaks replies: ", "quality": "", "long_context": ""}
# Enough to recognise a fault. `study logs` has the rest.
_MOST_LINES = 20
_LONGEST_LINE = 400
_LONGEST_REPLY = 1500


def avoid(review: Review) -> Iterator[Block]:
    items = []
    for found in review.findings.avoid:
        harm = f"{_HARMS[found.harm]}{found.cause.rstrip('.')} ({wording.trial_list(found.trials)})"
        failure = review.trial(found.trials[0]).failure
        advice = f" {wording.sentence(failure.advice)}" if failure and failure.advice else ""
        items.append(f"{wording.assignments(found.values)}: {harm}.{wording.untested_without(found)}{advice}")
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
        yield Bullets([f"trial {trial.number}: {wording.label(review.study, trial.settings)}" for trial in trials])
        yield from evidence(review, trials[0])


def _failed_checks(review: Review, trial: Trial) -> list[Check]:
    return [c for c in trial.checks if c.passed is False and c.name not in review.findings.blind_checks]


def evidence(review: Review, trial: Trial) -> Iterator[Block]:
    if trial.failure and trial.failure.lines:
        lines = [wording.clip(line, _LONGEST_LINE) for line in trial.failure.lines]
        more = [f"... and {wording.count(len(lines) - _MOST_LINES, 'more line')}"] if lines[_MOST_LINES:] else []
        yield Code("\n".join([*lines[:_MOST_LINES], *more]), "log")
    elif trial.failure and trial.failure.phase == "probe" and has_own_text(review.study):
        yield Text("The server's log is left out, since it may quote the prompts that were sent.", "quiet")
    if trial.outcome == "damaged":
        yield from broken_replies([*trial.speeds, *trial.further, *filter(None, [trial.soak])])
    for check in _failed_checks(review, trial):
        yield from failed_check(check)
    if trial.failure and trial.failure.advice:
        yield Text(wording.sentence(trial.failure.advice))


def broken_replies(speeds: Sequence[Speed]) -> Iterator[Block]:
    """List each kind of flaw in each cell, with an example unless it was a reply to the owner's prompts."""
    for speed in speeds:
        where = wording.conditions(speed.workload, speed.concurrency, speed.depth)
        for kind in dict.fromkeys(flaw.kind for flaw in speed.flaws):
            flaws = [flaw for flaw in speed.flaws if flaw.kind == kind]
            yield Text(f"On {where}, {len(flaws)} of {speed.replies} replies {kind}.", "quiet")
            if example := next((flaw.reply for flaw in flaws if flaw.reply), None):
                yield Code(wording.clip(example, _LONGEST_REPLY), "log")


def failed_check(check: Check) -> Iterator[Block]:
    said = wording.sentence(f"The {check.name} check failed" + (f": {check.detail}" if check.detail else ""))
    yield Text(f"{said} The reply:" if check.reply else said, "quiet")
    if check.reply:
        yield Code(wording.clip(check.reply, _LONGEST_REPLY), "log")
