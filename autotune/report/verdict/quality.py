"""What the verdict says of the answers: the scores before and after, and how large a loss could have been missed."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autotune.analysis.findings import Candidate
from autotune.records import Suite
from autotune.report import amounts, wording
from autotune.report.blocks import Text
from autotune.report.review import Review, figure


def in_words(review: Review, candidate: Candidate) -> str:
    sentences = [scores(review, candidate)]
    reading, suite = review.divergence(candidate), review.study.suite
    # A whole score on token probabilities has said as much.
    is_told = suite is not None and suite.geometric and amounts.score(figure(candidate, "quality")) == "100"
    if reading and reading.kl is not None and candidate is not review.reference and not is_told:
        sentences.append(f"Against {reference_name(review)} there is {amounts.shift(reading.kl)}.")
    if review.verdict and review.verdict.soaked and candidate is review.chosen is not review.baseline:
        sentences.append("Replies stayed intact under heavy load.")
    return " ".join(sentences)


def reference_name(review: Review) -> str:
    """Name the settings that token probabilities are judged against."""
    return wording.baseline_name(review.study) if review.reference is review.baseline else wording.PLAIN


def scores(review: Review, candidate: Candidate) -> str:
    suite = review.study.suite
    if suite is None or not suite.items:
        return "Quality: not scored; only quick checks looked for broken replies."
    before, after = (amounts.score(figure(side, "quality")) for side in (review.baseline, candidate))
    if not after:
        return "Quality: not scored on these settings, so it may be lower."
    items = _items(suite, review.share_of_suite(candidate))
    if not before or candidate is review.baseline:
        said = f"{after} of 100 on {items}"
    elif before != after and review.standard is review.baseline and _is_clear_change(review, candidate):
        said = f"{before} -> {after} on {items}"
    else:
        said = f"{after} on {items}, and {before} for {wording.baseline_name(review.study)}"
    plain = amounts.score(figure(review.standard, "quality"))
    scale = ""
    if suite.geometric:
        scale = f" (100 is the same token probabilities as {reference_name(review)})"
    elif plain and review.standard not in (review.baseline, candidate):
        scale = f" ({wording.PLAIN} score {plain})"
    return f"Quality: {said}{scale}. {_loss(review, candidate)}".rstrip()


def _is_clear_change(review: Review, candidate: Candidate) -> bool:
    return amounts.tone_of(candidate.loss, 0) != "plain" and not _is_like_a_second_reading(review, candidate)


def _items(suite: Suite, share: float) -> str:
    size = len(suite.items)
    items = wording.count(
        size, "tool-calling scenario" if suite.name == "tools" else "text" if suite.geometric else "item"
    )
    if suite.name != "tools" and not suite.geometric:
        items += f" of {suite.name}"
    return f"{round(share * size)} of {items}" if 0 < share < 1 else items


def _loss(review: Review, candidate: Candidate) -> str:
    loss, limit = candidate.loss, review.study.max_loss
    if loss is None or candidate is review.standard:
        return ""
    span = wording.bounds(loss)
    if loss.estimate > limit:
        return f"The loss of {amounts.points(loss.estimate)} is over the limit of {limit:g}."
    if span is None:
        return "That is too few to show a loss."
    if span[0] > 0 and round(loss.estimate, 2):
        opening, within = f"The loss of {amounts.points(loss.estimate)} is", f"within the limit of {limit:g}"
        if _is_like_a_second_reading(review, candidate):
            return f"{opening} {within}, and two readings of {reference_name(review)} differ about as much."
        return f"{opening} real, but {within}."
    if span[1] <= 0:
        return ""
    # Rounded up, so that the claim stays true.
    unseen = math.ceil(span[1]) if span[1] > 2 else math.ceil(10 * span[1]) / 10
    is_narrow = review.study.suite is not None and review.study.suite.geometric
    opening = "In token probabilities alone, a loss" if is_narrow else "A loss"
    return f"{opening} under {amounts.points(unseen)} would not have shown."


def _is_like_a_second_reading(review: Review, candidate: Candidate) -> bool:
    """Tell whether a score on token probabilities moved by at most twice the reference's own noise."""
    if not (review.study.suite and review.study.suite.geometric and review.reference):
        return False
    shift, noise = (reading and reading.kl for reading in map(review.divergence, (candidate, review.reference)))
    return bool(shift and noise and shift <= 2 * noise)


def safety(review: Review, candidate: Candidate) -> Iterator[Text]:
    """Name the safety scenarios that got worse, or else those that were not run."""
    suite = review.study.suite
    if suite is None or candidate in (review.standard, review.baseline):
        return
    unrun = set(suite.safety_critical) - {item.name for item in review.items(candidate)}
    if candidate.safety_regressions:
        yield Text(f"Safety scenarios got worse: {', '.join(candidate.safety_regressions)}.", "caution")
    elif unrun:
        yield Text(f"Safety scenarios not run on these settings: {', '.join(sorted(unrun))}.", "caution")
