"""What each boot measured, as one row of figures: the CSV, and the metrics of its run in MLflow."""

from __future__ import annotations

import csv
import io

from autotune.objectives import OBJECTIVES, figures_of
from autotune.records import Objective, Trial
from autotune.report import wording
from autotune.report.review import Review
from autotune.report.sections.speed import accepted_share
from autotune.space import Value, spell

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms
_BEFORE = ("number", "outcome", "purpose", "host", "front")
_COLUMNS = {"speed": "speed", "quality": "quality", "memory": "peak_memory_gib"}  # others are `name_unit`


def column(objective: Objective) -> str:
    """Return the name of an objective's column, such as `latency_ms`."""
    unit = OBJECTIVES[objective].unit.replace("tok/s", "tps").replace("/", "_per_").lower()
    return _COLUMNS.get(objective, f"{objective}_{unit}")


def figures(review: Review, trial: Trial) -> dict[str, float | None]:
    """Return what a trial measured, by column. Speeds are of the first workload."""
    first = trial.speeds[0] if trial.speeds else None
    measured = {**figures_of(trial, review.study.goal), "quality": review.quality(trial.items)}
    values = {
        **{column(objective): measured.get(objective) for objective in OBJECTIVES},
        "suite_items": len(trial.items) or None,
        "total_tps": first.total_tps if first else None,
        "draft_acceptance": accepted_share(trial.speeds[:1]),
        "cache_hit_rate": first.cache_hit_rate if first else None,
        "boot_s": trial.boot.seconds if trial.boot else None,
        "duration_s": trial.ended_at - trial.started_at,
        "divergence_kl": trial.divergence.kl if trial.divergence else None,
        "broken_replies": broken_replies(trial),
    }
    return {name: None if value is None else wording.finite(round(value, 6)) for name, value in values.items()}


def broken_replies(trial: Trial) -> int | None:
    """Count the broken replies among all that were judged, or return None if none was."""
    speeds = [*trial.speeds, *trial.further, *filter(None, [trial.soak])]
    return sum(len(speed.flaws) for speed in speeds) if any(speed.replies for speed in speeds) else None


def trials_csv(review: Review) -> str:
    """Write a row for each finished trial. What was not measured is an empty cell."""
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
