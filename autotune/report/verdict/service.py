"""What the verdict's settings would do in service: at long context, and when the KV pool is full."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.analysis.findings import Verdict
from autotune.report import amounts, wording
from autotune.report.blocks import Text
from autotune.report.review import Review


def sentences(review: Review, verdict: Verdict) -> Iterator[Text]:
    baseline, is_kept = wording.baseline_name(review.study), review.chosen is review.baseline
    if (tested := verdict.long_context) and tested.tokens:
        turn = ""
        if tested.before_ms and tested.after_ms:
            instead = "" if is_kept else f" instead of {amounts.time(tested.before_ms)}"
            turn = f" A turn there took {amounts.time(tested.after_ms)}{instead}, on one boot."
        yield Text(f"The longest context tested was {tested.tokens:,} tokens.{turn}")
    if tested and (step := tested.baseline_failure):
        fault = "broke" if step.broken else "lost facts"
        yield Text(wording.sentence(f"Even {baseline} {fault} at {step.tokens:,} tokens: {step.detail}"), "caution")
    before, after = verdict.before.preemptions, verdict.after.preemptions
    if before or after:
        against = "" if is_kept else f", against {before or 0} for {baseline}"
        yield Text(f"Requests pre-empted during the probes, for lack of KV memory: {after or 0}{against}.", "caution")
