"""What the verdict says of time: the gain, what it rests on, the figures before and after, and the streams held."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.analysis.findings import Candidate, Verdict
from autotune.objectives import ladder
from autotune.records import Objective, Speed
from autotune.report import amounts, wording
from autotune.report.blocks import Readings, Text, Tile, Tone
from autotune.report.review import Review, figure
from autotune.space import PREFIX_CACHING, holds


def claim(review: Review, candidate: Candidate) -> str:
    """`a turn takes 6.1 s instead of 8.4 s (38% faster; 95% interval 31-45%)`"""
    if candidate.speedup is None:
        return ""
    gain = amounts.gain_in_words(review.lead, candidate.speedup)
    change = _instead(review, candidate, review.lead)
    held = review.verdict.capacity if review.verdict and candidate is review.chosen else None
    if review.lead == "capacity" and held and held.winner > held.baseline > 0:
        # What was seen comes before what is estimated from it.
        change = f"it meets the target at {held.winner} streams instead of {held.baseline}"
        gain = f"estimated capacity {gain}"
    if review.lead == "throughput" and change and (streams := most_streams(review)):
        change += f" at {wording.count(streams, 'stream')}"
    return f"{change} ({gain})" if change else gain


def _instead(review: Review, candidate: Candidate | None, objective: Objective) -> str:
    before, after = (amounts.amount(objective, figure(side, objective)) for side in (review.baseline, candidate))
    if not before or not after:
        return ""
    if objective == "capacity":  # it is estimated from the concurrencies that were tried
        return f"it should hold about {after} instead of {before}"
    name = amounts.name(objective)
    subject = f"{'a' if objective == 'latency' else 'the'} {name} takes" if amounts.is_time(objective) else f"{name} is"
    return f"{subject} {after} instead of {before}"


def _speeds(review: Review) -> tuple[Speed, ...]:
    """The baseline's fullest set of cells. The first decides."""
    trials = review.trials(review.baseline) if review.baseline else []
    return max((trial.speeds for trial in trials), key=len, default=())


def most_streams(review: Review) -> int | None:
    """The concurrency at which throughput is taken."""
    return ladder(speeds)[-1].concurrency if (speeds := _speeds(review)) else None


def where(review: Review) -> str:
    """The workload and concurrency of the figures in every table."""
    speeds = _speeds(review)
    return (
        wording.conditions(review.workload(speeds[0].workload), speeds[0].concurrency, speeds[0].depth)
        if speeds
        else ""
    )


def basis(review: Review, verdict: Verdict) -> Iterator[Text]:
    parts = [f"On {place}"] if (place := where(review)) else []
    if verdict.fresh_boots:
        boots = f"{wording.count(verdict.fresh_boots, 'fresh boot')} each"
        unseen = f", on {wording.count(verdict.fresh_turns, 'turn')} that the search never saw"
        parts.append(boots + unseen if verdict.fresh_turns else boots)
    is_in_headline = verdict.kind == "keep" and len(review.recommended) > 1 and not verdict.fresh_boots
    if parts and not is_in_headline:
        yield Text(f"{'; '.join(parts)}.")
    own = review.study.probes.workloads[0].prompts
    if verdict.fresh_boots and not verdict.fresh_turns and own and review.study.goal.lead:
        yield Text("Your prompts were too few to keep any back, so the gain may be smaller on new text.", "caution")


def before_and_after(review: Review, verdict: Verdict) -> Iterator[Text | Readings]:
    is_change = review.chosen is not review.baseline
    readings = []
    for objective in amounts.NOTICED:
        before, after = figure(review.baseline, objective), figure(review.chosen, objective)
        if after:
            was = amounts.amount(objective, before) if is_change else ""
            tone = _tone(review, verdict, objective)
            readings.append(Tile(amounts.name(objective), was, amounts.amount(objective, after), tone))
    hits_before, hits = verdict.before.cache_hit_rate, verdict.after.cache_hit_rate
    if hits_before is None and is_change and holds(review.study.baseline, {PREFIX_CACHING: False}):
        hits_before = 0.0  # a server with no cache does not count its misses
    if hits is not None and (hits or hits_before):
        readings.append(Tile("cache hits", wording.share(hits_before) if is_change else "", wording.share(hits)))
    if readings:
        yield Readings(readings)
    # The headline has said so where the deciding objective itself got worse, as under a repair.
    prices = [_instead(review, review.chosen, objective) for objective in verdict.worse if objective != review.lead]
    if prices := list(filter(None, prices)):
        yield Text(f"Clearly worse: {wording.listed(prices)}.", "caution")


def _tone(review: Review, verdict: Verdict, objective: Objective) -> Tone:
    if objective in verdict.worse:
        return "bad"
    if objective == review.lead:
        return amounts.tone_of(verdict.speedup)
    return amounts.tone(objective, figure(review.baseline, objective), figure(review.chosen, objective))


def capacity(review: Review, verdict: Verdict) -> Iterator[Text]:
    if (held := verdict.capacity) is None:
        return
    sides = []
    for candidate, streams in zip(review.principals, (held.baseline, held.winner), strict=False):
        tried = {speed.concurrency for trial in review.trials(candidate) for speed in ladder(trial.speeds)}
        missed = min((more for more in tried if more > streams), default=held.most_tried)
        said = f"held {wording.count(streams, 'stream')}" if streams else "missed it throughout"
        if streams:
            said += f" but not {missed}" if missed > streams else " (and may hold more)"
        sides.append(f"{review.name(candidate)} {said}")
    promises = wording.listed([amounts.promise(target) for target in review.study.goal.targets])
    yield Text(f"For a target of {promises}: {', and '.join(sides)}.")
