"""What the verdict says of time: the gain, what it rests on, the figures before and after, and the streams held."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.analysis.findings import Candidate, Verdict
from autotune.objectives import ladder
from autotune.records import Objective, Speed
from autotune.report import amounts, wording
from autotune.report.blocks import Readings, Text, Tile
from autotune.report.review import Review, figure
from autotune.space import PREFIX_CACHING, holds


def claim(review: Review, candidate: Candidate) -> str:
    """State the gain: `a turn takes an estimated 6.1 s instead of 8.4 s (38% faster; 95% interval 31-45%)`."""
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
    return f"{change} ({gain})" if change else f"its estimated gain is {gain}"


def _instead(review: Review, candidate: Candidate | None, objective: Objective) -> str:
    before, after = (amounts.amount(objective, figure(side, objective)) for side in (review.baseline, candidate))
    if not before or not after:
        return ""
    if objective == "capacity":  # it is estimated from the concurrencies that were tried
        return f"it should hold about {after} instead of {before}"
    name = amounts.name(objective)
    subject = f"{'a' if objective == 'latency' else 'the'} {name} takes" if amounts.is_time(objective) else f"{name} is"
    return f"{subject} an estimated {after} instead of {before}"


def _speeds(review: Review) -> tuple[Speed, ...]:
    """Return the baseline's fullest set of cells, of which the first decides."""
    trials = review.trials(review.baseline) if review.baseline else []
    return max((trial.speeds for trial in trials), key=len, default=())


def most_streams(review: Review) -> int | None:
    """Return the concurrency at which throughput is taken."""
    return ladder(speeds)[-1].concurrency if (speeds := _speeds(review)) else None


def where(review: Review) -> str:
    """Name the workload and concurrency that the estimates are for."""
    if not (speeds := _speeds(review)):
        return ""
    return wording.conditions(review.workload(speeds[0].workload), speeds[0].concurrency, speeds[0].depth)


def basis(review: Review, verdict: Verdict, candidate: Candidate) -> str:
    """Say how many boots and turns the estimates for `candidate` rest on, and whether --quick was on."""
    sizes = {wording.baseline_name(review.study): verdict.before_sample}
    if candidate is not review.baseline:
        sizes = {review.name(candidate): candidate.sample, **sizes}
    counts = ", and ".join(
        f"{wording.count(size.timed_turns, 'timed turn')} in {wording.count(size.boots, 'boot')} of {name}"
        for name, size in sizes.items()
    )
    quick = "with --quick, which shortens every probe" if review.study.probes.quick else "without --quick"
    sentences = [f"Estimated for {where(review) or 'the first workload'} from {counts}, {quick}."]
    if drafted := sum(size.drafted_turns for size in sizes.values()):
        sentences.append(f"{wording.count(drafted, 'more turn')} ran side by side, for token counts only.")
    if verdict.fresh_boots and candidate is review.chosen is not review.baseline:
        fresh = f"{review.name(candidate)} had {wording.count(verdict.fresh_boots, 'fresh boot')} after the search"
        unseen = f", with {wording.count(verdict.fresh_turns, 'new turn')}" if verdict.fresh_turns else ""
        how = ", timed or side by side" if unseen and verdict.after_sample.drafted_turns else ""
        sentences.append(wording.capitalised(f"{fresh}{unseen}{how}."))
    return " ".join(sentences)


def before_and_after(review: Review, verdict: Verdict) -> Iterator[Text | Readings]:
    if tiles := list(_tiles(review, verdict)):
        yield Readings(tiles)
    # The headline has said so where the deciding objective itself got worse, as under a repair.
    prices = [_instead(review, review.chosen, objective) for objective in verdict.worse if objective != review.lead]
    if prices := list(filter(None, prices)):
        yield Text(f"Clearly worse: {wording.listed(prices)}.", "caution")
    if verdict.fresh_boots and not verdict.fresh_turns and review.study.probes.workloads[0].prompts:
        yield Text("Your prompts were too few to keep any back, so the gain may be smaller on new text.", "caution")


def _tiles(review: Review, verdict: Verdict) -> Iterator[Tile]:
    before, after = verdict.before, verdict.after
    is_change = review.chosen is not review.baseline

    def tile(objective: Objective, old: float | None, new: float) -> Tile:
        gain = verdict.gains.get(objective)
        tone = amounts.tone_of(gain)
        link = "no clear change from" if gain and tone == "plain" and old != new else "was"
        was = amounts.amount(objective, old) if is_change else ""
        return Tile(amounts.name(objective), was, amounts.amount(objective, new), tone, link)

    for objective in amounts.NOTICED:
        if estimate := figure(review.chosen, objective):
            yield tile(objective, figure(review.baseline, objective), estimate)
    hits_before = before.cache_hit_rate
    if hits_before is None and is_change and holds(review.study.baseline, {PREFIX_CACHING: False}):
        hits_before = 0.0  # a server with no cache does not count its misses
    if after.cache_hit_rate is not None and (after.cache_hit_rate or hits_before):
        yield Tile("cache hits", wording.share(hits_before) if is_change else "", wording.share(after.cache_hit_rate))
    if after.kv_tokens:
        yield tile("kv_capacity", before.kv_tokens, after.kv_tokens)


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
