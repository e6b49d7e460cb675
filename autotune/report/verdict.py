"""The verdict in plain words. The terminal, the reports, MLflow and an exported recipe all take theirs from here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from autotune.analysis.findings import Avoid, Repair, Verdict
from autotune.models.interval import Interval
from autotune.records import Failure, Objective, Study, Suite
from autotune.report import amounts, wording
from autotune.report.blocks import Block, Code, Text
from autotune.report.review import Review
from autotune.space import RECIPE

_MOST_NAMED = 3
_KEY_FIGURES: tuple[Objective, ...] = ("speed", "quality", "ttft")
_ITEM_NOUNS = {"tools": "tool-calling scenario", "fidelity": "fidelity prompt"}


def verdict_blocks(review: Review) -> Iterator[Block]:
    study, verdict = review.study, review.findings.verdict
    if verdict is None:
        yield Text(_no_verdict(study), "lead")
        if (failure := _baseline_failure(study)) and failure.advice:
            yield Text(wording.sentence(failure.advice))
        return
    if verdict.repair:
        yield Text(_damaged_baseline(study, verdict.repair), "warning")
    yield Text(headline(review), "lead")
    if not study.is_comparison and (changed := wording.transitions(study.baseline, verdict.settings)):
        yield Code("\n".join(changed))
    if verdict.kind != "better":
        yield Text(wording.sentence(verdict.reason))
    yield Text(_quality(review, verdict))
    yield from map(Text, _assurances(review, verdict))
    if elsewhere := [winner for winner in review.findings.winners if winner.trial != verdict.trial]:
        wins = (f"trial {w.trial} on {wording.conditions(w.workload, w.concurrency, w.depth)}" for w in elsewhere)
        yield Text(f"Other settings win elsewhere: {_first_few(list(wins))}.")
    if avoid := review.findings.avoid:
        yield Text(f"Avoid: {_first_few([_avoided(found) for found in avoid])}.")
    yield from (Text(limit, "quiet") for limit in _limits(review))


def headline(review: Review) -> str:
    study, verdict = review.study, review.findings.verdict
    if verdict is None:
        return _no_verdict(study)
    baseline = wording.baseline_name(study)
    if verdict.repair and verdict.settings == study.baseline:
        return "No repair has been confirmed."
    if verdict.kind == "keep":
        return f"Keep {baseline}."
    name = _trial_name(review, verdict.trial)
    if verdict.settings == study.baseline:
        return f"Unconfirmed: {baseline} leads so far."
    speed = _speedup(study, verdict.speedup, verdict.fresh_boots)
    if verdict.kind == "better":
        return f"Use {name}: {speed}." if speed else f"Use {name}."
    return f"Unconfirmed: {name} leads, {speed}." if speed else f"Unconfirmed: {name} leads."


class KeyFigure(NamedTuple):
    name: str
    value: str
    remark: str


def key_figures(review: Review) -> list[KeyFigure]:
    """The verdict's settings beside the baseline, over all their boots."""
    chosen, baseline, figures = review.chosen, review.baseline, []
    for objective in _KEY_FIGURES:
        if chosen and (value := chosen.objectives.get(objective)):
            before = baseline.objectives.get(objective) if baseline and baseline is not chosen else None
            remark = f"baseline {wording.figure(before.estimate)}" if before else ""
            figures.append(KeyFigure(amounts.heading(objective), wording.figure(value.estimate), remark))
    return figures


def export_comment(study: Study, trial_number: int) -> str:
    """What was measured of a trial's settings, in one or two lines without comment marks."""
    review = Review(study)
    opening = f"study {study.name}, trial {trial_number}"
    verdict, candidate = review.findings.verdict, review.candidate_of(trial_number)
    if candidate is None or candidate.outcome != "measured":
        trial = review.trial(trial_number)
        cause = f" ({wording.clip(trial.cause, 120)})" if trial.cause else ""
        outcome = candidate.outcome if candidate else trial.outcome or "still running"
        return wording.one_line(f"{opening}: not recommended, {outcome}{cause}.")
    chosen = verdict if verdict and verdict.trial in candidate.trials else None
    if candidate.settings == study.baseline:
        damaged = "; it damages the answers" if verdict and verdict.repair else ""
        result = "the baseline, unchanged" + ("; nothing was shown to be better" if chosen else damaged)
    elif chosen and chosen.kind == "better":
        repair = "repairs the baseline's damaged answers" if chosen.repair else ""
        result = ", ".join(filter(None, (repair, _speedup(study, chosen.speedup, chosen.fresh_boots))))
    else:
        speed = _speedup(study, chosen.speedup, chosen.fresh_boots) if chosen else _speedup(study, candidate.speedup, 0)
        result = f"unconfirmed, {speed or 'not compared with the baseline'}"
    lines = [f"{opening}: {result}."]
    if study.suite and (loss := chosen.loss if chosen else candidate.loss) and not review.is_reference(candidate):
        lines.append(f"Quality on {study.suite.name}: {_loss(loss)}.")
    return "\n".join(map(wording.one_line, lines))


def _trial_name(review: Review, number: int) -> str:
    recipe = review.trial(number).settings.get(RECIPE)
    return f"{recipe} (trial {number})" if review.study.is_comparison else f"trial {number}"


def _baseline_failure(study: Study) -> Failure | None:
    attempts = [trial for trial in study.trials if trial.settings == study.baseline and trial.outcome]
    return attempts[-1].failure if attempts and attempts[-1].outcome != "interrupted" else None


def _no_verdict(study: Study) -> str:
    baseline = wording.baseline_name(study)
    if failure := _baseline_failure(study):
        fault = "did not boot" if failure.phase == "boot" else "failed under the probes"
        return wording.sentence(f"No verdict: {baseline} {fault}: {failure.cause}")
    return f"No verdict yet: {baseline} has not been measured."


def _damaged_baseline(study: Study, repair: Repair) -> str:
    evidence = []
    if repair.loss and repair.loss.estimate > 0:
        span = wording.bounds(repair.loss)
        interval = f" (95% interval {span[0]:z.1f} to {span[1]:z.1f})" if span else ""
        evidence.append(f"scores {repair.loss.estimate:.1f} points below plain settings{interval}")
    if repair.failed_checks:
        evidence.append(f"fails checks that plain settings pass ({', '.join(repair.failed_checks)})")
    text = "Your recipe damages the answers" + (f": it {' and '.join(evidence)}." if evidence else ".")
    fix = "; ".join(wording.transitions(study.baseline, repair.changes))
    return f"{text} The repair: {fix}." if fix else text


def _speedup(study: Study, speedup: Interval | None, fresh_boots: int) -> str:
    if speedup is None:
        return ""
    evidence = ["no interval yet"]
    if span := wording.bounds(speedup):
        low, high = map(wording.percent, span)
        if span[0] > 1 or span[1] < 1:
            near, far = (low, high) if span[0] > 1 else (high, low)
            evidence = [f"95% interval {near[1:-1]}-{far[1:]}"]
        else:
            evidence = [f"95% interval {low} to {high}"]
    if fresh_boots:
        evidence.append(f"{wording.count(fresh_boots, 'fresh boot')} each")
    size, direction = wording.percent(speedup.estimate)[1:], "faster" if speedup.estimate >= 1 else "slower"
    return f"{size} {direction} than {wording.baseline_name(study)} ({'; '.join(evidence)})"


def _loss(loss: Interval) -> str:
    change = f"{wording.points(-loss.estimate)} points"
    if (worst := wording.finite(loss.high)) is None:
        return f"{change}; with so few items a loss cannot be excluded"
    if worst <= 0:
        return f"{change}; the loss that cannot be excluded is 0"
    return f"{change}; a loss of up to {wording.points(worst).lstrip('+')} cannot be excluded"


def _items(suite: Suite, passes: float) -> str:
    items = wording.count(len(suite.items), _ITEM_NOUNS.get(suite.name, "item"))
    items += "" if suite.name in _ITEM_NOUNS else f" of {suite.name}"
    if 0 < passes < 1:
        return f"{round(passes * len(suite.items))} of {items}"
    return f"{items} x {round(passes, 1):g}" if passes > 1.05 else items


def _quality(review: Review, verdict: Verdict) -> str:
    suite, candidate = review.study.suite, review.candidate_of(verdict.trial)
    if suite is None or not suite.items:
        return "Quality: no suite was run, so only the checks guard the answers and a loss cannot be excluded."
    if candidate and review.is_reference(candidate):
        score = candidate.objectives.get("quality")
        scored = f", and score {wording.figure(score.estimate)} on {_items(suite, candidate.passes)}" if score else ""
        return f"Quality: these settings are the reference that others are judged against{scored}."
    if verdict.loss is None:
        return "Quality: not measured on these settings, so a loss cannot be excluded."
    least = wording.finite(verdict.loss.low)
    if verdict.loss.estimate > review.study.max_loss:
        seen = f"a loss beyond the limit of {review.study.max_loss:g}"
    elif least is not None and least > 0:
        seen = f"a small loss, within the limit of {review.study.max_loss:g},"
    else:
        seen = "no loss seen"
    reference = review.study.reference
    against = " against plain settings" if reference and reference.purpose == "reference" else ""
    return f"Quality: {seen}{against} on {_items(suite, verdict.passes)} ({_loss(verdict.loss)})."


def _assurances(review: Review, verdict: Verdict) -> Iterator[str]:
    suite, candidate = review.study.suite, review.candidate_of(verdict.trial)
    if suite and suite.safety_critical and candidate and not review.is_reference(candidate):
        unrun = set(suite.safety_critical) - {item.name for item in review.items(candidate)}
        if candidate.safety_regressions:
            yield f"Safety scenarios got worse: {', '.join(candidate.safety_regressions)}."
        elif unrun:
            yield f"Safety scenarios not run on these settings: {', '.join(sorted(unrun))}."
        else:
            yield "No safety scenario got worse."
    if verdict.soaked:
        yield "No check got worse after a soak under concurrent, long, shared-prefix load."


def _first_few(names: list[str]) -> str:
    more = [f"and {len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return "; ".join([*names[:_MOST_NAMED], *more])


def _avoided(avoid: Avoid) -> str:
    return f"{wording.avoided(avoid).rstrip(',')} ({wording.clip(wording.one_line(avoid.cause).rstrip('.'), 120)})"


def _limits(review: Review) -> Iterator[str]:
    if blind := review.findings.blind_checks:
        yield f"Blind checks, which the reference fails too and so count against nobody: {', '.join(blind)}."
    if (suite := review.study.suite) and suite.blind_spot:
        yield wording.sentence(f"Limits of the suite: {suite.blind_spot}")
