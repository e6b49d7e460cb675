"""One row of figures for each trial: the CSV, and the metrics of its run in MLflow."""

from __future__ import annotations

import csv
import io

from autotune.objectives import OBJECTIVES
from autotune.records import Trial
from autotune.report import wording
from autotune.report.review import Review
from autotune.report.sections.speed import accepted_share
from autotune.space import Value, spell

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms
_BEFORE = ("number", "outcome", "purpose", "host", "front")


def figures(review: Review, trial: Trial) -> dict[str, float | None]:
    """Speeds are of the first workload at its first concurrency."""
    first = trial.speeds[0] if trial.speeds else None
    values = {
        "speed": trial.speed,
        "quality": review.quality(trial.items),
        "suite_items": len(trial.items) or None,
        "total_tps": first.total_tps if first else None,
        "prefill_tps": first.prefill_tps if first else None,
        "ttft_ms": first.ttft_ms if first else None,
        "draft_acceptance": accepted_share(trial.speeds[:1]),
        "cache_hit_rate": first.cache_hit_rate if first else None,
        "kv_capacity_tokens": trial.boot.kv_capacity_tokens if trial.boot else None,
        "peak_memory_gib": trial.readings.peak_memory_gib,
        "boot_s": trial.boot.seconds if trial.boot else None,
        "duration_s": trial.ended_at - trial.started_at,
        "latency_ms": first.latency_ms if first else None,
        "capacity_streams": OBJECTIVES["capacity"].read(trial, review.study.goal),
        "divergence_kl": trial.divergence.kl if trial.divergence else None,
        "broken_replies": broken_replies(trial),
    }
    return {name: None if value is None else wording.finite(round(value, 6)) for name, value in values.items()}


def broken_replies(trial: Trial) -> int | None:
    """Of all that were judged; None if none was."""
    speeds = [*trial.speeds, *filter(None, [trial.soak])]
    return sum(len(speed.flaws) for speed in speeds) if any(speed.replies for speed in speeds) else None


def trials_csv(review: Review) -> str:
    """What was not measured is an empty cell."""
    study = review.study
    knobs = list(
        dict.fromkeys(name for settings in (study.baseline, *(t.settings for t in study.trials)) for name in settings)
    )
    rows: list[list[Value]] = [[*_BEFORE, *knobs, *figures(review, Trial(0, {}, "baseline")), "cause"]]
    for trial in review.finished:
        rows.append(
            [
                *(trial.number, trial.outcome, trial.purpose, trial.host, trial.number in review.findings.front),
                *(trial.settings.get(name) for name in knobs),
                *figures(review, trial).values(),
                trial.cause,
            ]
        )
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Value) -> str:
    if not isinstance(value, str):
        return "" if value is None else spell(value)
    text = wording.one_line(value)
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
