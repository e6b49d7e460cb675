"""What was studied, what changed in the recipe, and what to bear in mind."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterator
from datetime import datetime

from autotune.records import Study
from autotune.report import wording
from autotune.report.blocks import Block, Bullets, Code
from autotune.report.review import Review


def model_name(study: Study) -> str:
    """Return the model's name, which for a local model is that of its file."""
    model = study.model or ""
    return model.rpartition("/")[2] if model.startswith("/") else model


def subtitle(study: Study) -> list[str]:
    """Say what was studied, on what, and how far it got."""
    began = datetime.fromtimestamp(study.created_at).strftime("%Y-%m-%d") if study.created_at else ""
    return [part for part in (model_name(study), study.engine, began, wording.spent(study), study.state) if part]


def diff(review: Review) -> Iterator[Block]:
    if review.tuned is None or review.original is None or review.chosen is review.baseline:
        return
    # An export begins with comments that repeat the verdict.
    before, after = (re.sub(r"(?m)^# autotune:.*\n", "", text).splitlines() for text in (review.original, review.tuned))
    if lines := list(difflib.unified_diff(before, after, "original", "tuned", n=2, lineterm="")):
        yield Code("\n".join(lines), "diff")


def notes(review: Review) -> Iterator[Block]:
    study, findings = review.study, review.findings
    said = []
    if study.state == "interrupted":
        said.append(f"The study was interrupted. Continue it with: autotune study resume {shlex.quote(study.name)}")
    if study.state == "running":
        said.append("The study is still running, so these results may change.")
    said += [*findings.warnings, *study.notes]
    if findings.blind_checks:
        who = wording.baseline_name(study) if review.reference is review.baseline else wording.PLAIN
        said.append(f"These checks also fail with {who}, so they were ignored: {', '.join(findings.blind_checks)}.")
    if study.suite and (study.suite.items or study.probes.quality != "none"):  # the verdict says that none ran
        said += filter(None, [wording.sentence(study.suite.blind_spot)])
    if said:
        yield Bullets(list(dict.fromkeys(said)))
