"""The verdict in plain words. The terminal, the reports, MLflow and an exported recipe all take theirs from here."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from autotune.analysis.findings import Avoid, Repair, Verdict
from autotune.records import Failure, Study
from autotune.report import amounts, next_steps, wording
from autotune.report.blocks import Block, Code, Readings, Text
from autotune.report.review import Review
from autotune.report.verdict import cells, quality, service, speed
from autotune.space import holds

# The verdict fits one screen. The section on what to avoid has every entry, whole.
_MOST_AVOIDED = 3
_MOST_DIAGNOSED = 2
_LONGEST_CAUSE = 120


def verdict_blocks(review: Review) -> Iterator[Block]:
    yield from alarms(review)
    yield Text(headline(review), "lead")
    verdict, chosen = review.verdict, review.chosen
    if verdict is None or chosen is None:
        if (failure := _baseline_failure(review.study)) and failure.advice:
            yield Text(wording.sentence(failure.advice))
        return
    if verdict.kind != "better":
        yield Text(wording.sentence(verdict.reason))
    if changed := review.transitions(chosen):
        yield Code("\n".join(changed), "log")
    yield from findings(review, verdict)
    avoid = review.findings.avoid
    yield from (Text(f"Avoid: {avoided(found)}") for found in avoid[:_MOST_AVOIDED])
    if more := avoid[_MOST_AVOIDED:]:
        yield Text(f'And {len(more)} more, under "What to avoid".')
    yield from _further_advice(review, verdict)
    if settling := next_steps.how_to_settle(review.study, review.verdict):
        yield Text(f"{settling.meaning}:")
        yield Code(settling.command, "sh")


def alarms(review: Review) -> Iterator[Text]:
    """Say what is wrong with the owner's own recipe. It matters more than any gain, so views put it first."""
    if review.findings.alarm:
        yield Text(f"WARNING: {wording.sentence(review.findings.alarm)}", "warning")
    if review.verdict and review.verdict.repair:
        yield Text(_damaged_baseline(review.study, review.verdict.repair), "warning")


def findings(review: Review, verdict: Verdict) -> Iterator[Text | Readings]:
    """Say what a person will notice of the verdict's settings, what that rests on, and what was not verified."""
    yield from speed.before_and_after(review, verdict)
    if review.chosen:
        yield Text(speed.basis(review, verdict, review.chosen))
        if review.findings.unsteadiness:
            yield Text(review.findings.unsteadiness, "caution")
        yield from speed.capacity(review, verdict)
        yield Text(quality.in_words(review, review.chosen))
        yield from quality.safety(review, review.chosen)
        yield from service.sentences(review, verdict)
    faster = None if verdict.passed_over is None else review.candidate_of(verdict.passed_over)
    if faster and not review.is_avoided(faster.settings):
        yield Text(wording.sentence(f"Not recommended: {review.name(faster)} was faster, but it {faster.shortfall}"))
    if verdict.unverified:
        yield Text(f"Not verified: {' '.join(map(wording.sentence, verdict.unverified))}", "caution")
    yield from map(Text, cells.sentences(review, verdict))


def headline(review: Review) -> str:
    study, verdict, chosen = review.study, review.verdict, review.chosen
    if verdict is None or chosen is None:
        return _no_verdict(review)
    if chosen is review.baseline:
        if verdict.repair:
            return "No repair has been confirmed."
        if verdict.kind == "keep":
            return f"Keep {review.name(chosen)}{_only_here(review)}."
        return f"Unconfirmed: nothing has beaten {review.name(chosen)} yet."
    name = review.name(chosen) + (f" (trial {chosen.trial})" if study.is_comparison else "")
    opening = f"Use {name}" if verdict.kind == "better" else f"Unconfirmed, but {name} is the best so far"
    return _joined(opening, speed.claim(review, chosen))


def best_so_far(review: Review) -> str:
    """Describe the verdict's settings while a study runs. It is empty before there is a verdict."""
    if (chosen := review.chosen) is None:
        return ""
    if chosen is review.baseline:
        return f"{review.name(chosen)}."
    claim = speed.claim(review, chosen)  # it is shown under the figures of single boots, from which it differs
    return _joined(f"trial {chosen.trial} ({review.label(chosen)})", claim and f"over all boots and prompts, {claim}")


def export_comment(study: Study, trial_number: int) -> str:
    """Say what is known of a trial's settings and what that rests on, in a few lines without comment marks."""
    review = Review(study)
    opening = f"study {study.name}, trial {trial_number}"
    verdict, candidate = review.verdict, review.candidate_of(trial_number)
    if verdict is None or candidate is None or candidate.outcome != "measured":
        trial = review.trial(trial_number)
        cause = f" ({wording.clip(trial.cause, _LONGEST_CAUSE)})" if trial.cause else ""
        outcome = candidate.outcome if candidate else trial.outcome or "still running"
        return wording.one_line(f"{opening}: not recommended, {outcome}{cause}.")
    is_chosen = candidate is review.chosen
    if candidate is review.baseline:
        unbeaten = f"nothing was shown to be better{_only_here(review)}" if is_chosen else ""
        if is_chosen and verdict.kind == "unconfirmed":
            unbeaten = "unconfirmed, since nothing has beaten it yet"
        remark = "it damages the answers" if verdict.repair else unbeaten
        what = "the recipe unchanged" + (" but for --set" if study.fixed else "")
        return wording.one_line(f"{opening}: {'; '.join(filter(None, (what, remark)))}.")
    objections = wording.listed(review.objections(candidate))
    standing = f"not recommended, since it {objections}" if objections else "unconfirmed"
    if is_chosen and verdict.kind == "better":
        standing = "it repairs damaged answers" if verdict.repair else ""
    claim = speed.claim(review, candidate)
    if not is_chosen and (places := cells.places_of(review, candidate)):
        standing, claim = f"the one to use {places}", claim and f"on {speed.where(review)}, {claim}"
    result = "; ".join(filter(None, (standing, claim)))
    lines = [_joined(opening, result), speed.basis(review, verdict, candidate)]
    if candidate.loss:
        lines.append(quality.scores(review, candidate))
    if is_chosen:
        lines += [said.text for said in findings(review, verdict) if isinstance(said, Text) and said.tone == "caution"]
    return "\n".join(map(wording.one_line, lines))


def avoided(avoid: Avoid) -> str:
    cause = wording.clip(wording.one_line(avoid.cause).rstrip("."), _LONGEST_CAUSE)
    harm = "it crashes: " if avoid.harm == "crashed" else ""
    return f"{wording.assignments(avoid.values)} ({harm}{cause}).{wording.untested_without(avoid)}"


def _further_advice(review: Review, verdict: Verdict) -> Iterator[Text]:
    """Name what diagnosis found and the verdict's settings do not fix, and a drafter that was left out."""
    study = review.study
    unfixed = [found for found in study.findings if not (found.set and holds(verdict.settings, found.set))]
    for found in unfixed[:_MOST_DIAGNOSED]:
        tried = [c.trial for c in review.candidates if found.set and holds(c.settings, found.set)]
        advice = f"Trial {min(tried)} had the fix, and is not recommended" if tried else found.fix
        yield Text(f"Also: {wording.sentence(found.evidence)} {wording.sentence(advice)}")
    for flag, size_bytes in list(study.untried_drafters.items())[:1]:
        size = f" of {wording.file_size(size_bytes)}" if size_bytes else ""
        flags = f"--from {shlex.quote(study.name)} {flag}"
        yield Text(f"A drafter was not tried, since it needs a download{size}. Start the study again with: {flags}")


def _only_here(review: Review) -> str:
    """Say where the verdict holds, if other settings are the ones to use elsewhere."""
    return f" on {speed.where(review)}" if len(review.recommended) > 1 else ""


def _joined(opening: str, claim: str) -> str:
    return f"{opening}: {claim}." if claim else f"{opening}."


def _baseline_failure(study: Study) -> Failure | None:
    attempts = [trial for trial in study.trials if trial.settings == study.baseline and trial.outcome]
    return attempts[-1].failure if attempts and attempts[-1].outcome != "interrupted" else None


def _no_verdict(review: Review) -> str:
    study = review.study
    if review.findings.warnings:  # the deciding objective cannot be measured
        return f"No verdict. {' '.join(review.findings.warnings)}"
    baseline = wording.baseline_name(study)
    if failure := _baseline_failure(study):
        fault = "did not boot" if failure.phase == "boot" else "failed while it was being measured"
        return wording.sentence(f"No verdict: {baseline} {fault}: {failure.cause}")
    return f"No verdict yet: {baseline} has not been measured."


def _damaged_baseline(study: Study, repair: Repair) -> str:
    evidence = []
    if repair.loss and repair.loss.estimate > 0:
        evidence.append(f"scores {amounts.points(repair.loss.estimate)} below {wording.PLAIN}")
    if repair.failed_checks:
        evidence.append(f"fails checks that {wording.PLAIN} pass ({', '.join(repair.failed_checks)})")
    text = "Your recipe damages the answers" + (f": it {' and '.join(evidence)}." if evidence else ".")
    fix = "; ".join(wording.transitions(study.baseline, repair.changes))
    return f"{text} The repair: {fix}." if fix else text
