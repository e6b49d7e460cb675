"""What MLflow should hold for a study: one parent run, a child for each trial, and saved views of them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.mlflow.tracking import VIEWS
from autotune.models.interval import Interval
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Trial
from autotune.report import amounts, markdown, wording
from autotune.report.blocks import Table, Text
from autotune.report.review import Review, figure
from autotune.report.sections import effects
from autotune.report.sections.failures import evidence
from autotune.report.spreadsheet import column, figures
from autotune.report.verdict import verdict_blocks
from autotune.space import spell

DESCRIPTION = "mlflow.note.content"
_LONGEST_VALUE = 5000
_MOST_KNOB_COLUMNS = 8
# A damaged trial is often the fastest, and must not show a green tick at the top of the table.
_STATUSES = {"measured": "FINISHED", "damaged": "FAILED", "crashed": "FAILED", "interrupted": "KILLED"}
# These two columns of the CSV have no unit in their names, so each is also a metric with one, which tables show.
_WITH_UNIT = {"speed": "decode_tps", "quality": "quality_points"}
_OTHER_METRICS = {
    "total_tps": "All streams together at the first concurrency, in tok/s",
    "divergence_kl": "How far token probabilities lie from the reference's, in nats; 0 is the same",
    "cache_hit_rate": "The share of prompt tokens that were cached",
    "draft_acceptance": "The share of drafted tokens that were kept",
}
_TABLES = ("front.json", "sensitivity.json")
_CHOSEN_MARK = "\u2605 "


@dataclass(frozen=True)
class RunContents:
    """What one of MLflow's runs should hold."""

    name: str
    status: str
    started_at: float
    ended_at: float
    tags: Mapping[str, str | None]  # None removes the tag
    params: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)


def parent_contents(review: Review) -> RunContents:
    study, verdict = review.study, review.findings.verdict
    status = {"running": "RUNNING", "interrupted": "KILLED", "finished": "FINISHED" if verdict else "FAILED"}
    tags = {
        DESCRIPTION: _description(review),
        "state": study.state,
        "verdict": verdict.kind if verdict else None,
        "verdict_trial": str(verdict.trial) if verdict else None,
        "front_trials": ", ".join(map(str, review.findings.front)),
        "model": study.model,
        "engine": study.engine,
        "mlflow.loggedArtifacts": json.dumps([{"path": name, "type": "table"} for name in _TABLES]),
    }
    ended_at = max((trial.ended_at for trial in study.trials), default=study.created_at)
    return RunContents(_value(study.name), status[study.state], study.created_at, ended_at, _tags(tags))


def trial_contents(review: Review, trial: Trial) -> RunContents:
    verdict = review.findings.verdict
    remarks = [word for word in (trial.purpose, trial.outcome) if word not in ("baseline", "search", "measured")]
    name = f"{trial.number}: {wording.clip(wording.label(review.study, trial.settings), 180)}"
    is_chosen = verdict is not None and verdict.trial == trial.number
    is_on_first_page = is_chosen or trial.number in (0, *review.findings.front)
    estimate = amounts.amount(review.lead, figure(review.candidate_of(trial.number), review.lead))
    tags = {
        "outcome": trial.outcome,
        "cause": trial.cause,
        "purpose": trial.purpose,
        "host": trial.host,
        "front": spell(trial.number in review.findings.front),
        "first_page": spell(is_on_first_page),
        # MLflow shows the verdict's first line above this one boot's metrics, so the table has its figure too.
        "estimate_over_all_boots": estimate if is_on_first_page else None,
        "verdict": verdict.kind if verdict and is_chosen else None,
    }
    if trial.outcome != "measured":  # any other description is the owner's own note
        tags[DESCRIPTION] = markdown.render([Text(trial.cause or ""), *evidence(review, trial)])
    metrics = figures(review, trial)
    metrics |= {alias: metrics[name] for name, alias in _WITH_UNIT.items()}
    for speed in trial.speeds[1:]:
        where = f"{_key(speed.workload)}/c{speed.concurrency}_d{speed.depth}"
        for kind in ("latency_ms", "decode_tps", "total_tps", "prefill_tps", "ttft_ms"):
            metrics[f"{where}/{kind}"] = wording.finite(getattr(speed, kind))
    return RunContents(
        _value((_CHOSEN_MARK if is_chosen else "") + name + "".join(f" ({remark})" for remark in remarks)),
        _STATUSES[str(trial.outcome)],
        trial.started_at,
        trial.ended_at,
        _tags(tags),
        {_key(name): _value(spell(value)) for name, value in trial.settings.items()},
        {name: _rounded(value) for name, value in metrics.items() if value is not None},
    )


def tables(review: Review) -> dict[str, dict[str, object]]:
    """Return the estimates by file name, in the form that MLflow shows as a table."""
    front = [
        {
            "trial": candidate.trial,
            "settings": review.label(candidate),
            **_columns({f"estimated_{_metric(o)}": candidate.objectives.get(o) for o in review.study.goal.objectives}),
            **_columns({"speedup": candidate.speedup}),
        }
        for candidate in review.candidates
        if candidate.trial in review.findings.front
    ]
    sensitivity = [
        {
            "change": effects.change(review, effect),
            **_columns({f"{objective}_gain": gain for objective, gain in effects.gains(review, effect).items()}),
            **_columns({"quality_points": effect.quality}),
        }
        for effect in review.sensitivity.effects
    ]
    return {
        name: {"columns": list(rows[0]) if rows else [], "data": [list(row.values()) for row in rows]}
        for name, rows in zip(_TABLES, (front, sensitivity), strict=True)
    }


def _columns(intervals: Mapping[str, Interval | None]) -> dict[str, float | None]:
    """Give each estimate a column, and one for each of its bounds."""
    columns = {}
    for name, interval in intervals.items():
        values = (interval.estimate, interval.low, interval.high) if interval else (None, None, None)
        for suffix, value in zip(("", "_low", "_high"), map(wording.finite, values), strict=True):
            columns[name + suffix] = None if value is None else _rounded(round(value, 4))
    return columns


def _metric(objective: Objective) -> str:
    return _WITH_UNIT.get(objective, column(objective))


def experiment_tags(review: Review) -> dict[str, str]:
    return {DESCRIPTION: _value(_description(review)), **_saved_views(review)}


def _description(review: Review) -> str:
    """Write the verdict and a legend of the metrics. MLflow shows its first lines above the table of runs."""
    blocks = list(verdict_blocks(review))
    headline = next(index for index, block in enumerate(blocks) if isinstance(block, Text) and block.tone == "lead")
    blocks.insert(headline + 1, Text(f"Each run is one boot as it was measured. {wording.WHY_ESTIMATES_DIFFER}"))
    meanings = {_metric(objective): amounts.axis(objective, ())[0] for objective in OBJECTIVES} | _OTHER_METRICS
    rows = [{"Metric": metric, "Meaning": meaning} for metric, meaning in meanings.items()]
    legend = markdown.render([Text(f"{_CHOSEN_MARK}marks the verdict's trial."), Table(rows, ("Metric", "Meaning"))])
    return f"{wording.clip(markdown.render(blocks), _LONGEST_VALUE - len(legend) - 2)}\n\n{legend}"


def _saved_views(review: Review) -> dict[str, str]:
    """Return the tags of MLflow's saved views. They sort by a metric, which also unfolds the child runs."""
    goal = review.study.goal
    lead = review.lead
    shown = dict.fromkeys(map(_metric, (*goal.objectives, *amounts.NOTICED)))
    knobs = list(dict.fromkeys(knob.name for knob in review.study.space.knobs))[:_MOST_KNOB_COLUMNS]
    leading = {  # with their widths in pixels
        "attributes.`Run Name`": 300,
        f"metrics.`{_metric(lead)}`": 130,
        "tags.`estimate_over_all_boots`": 200,
        **{f"metrics.`{name}`": 130 for name in shown},
        "tags.`verdict`": 100,
        "tags.`front`": 80,
        "tags.`outcome`": 100,
    }
    state = {
        "orderByKey": f"metrics.`{_metric(lead)}`",
        "orderByAsc": OBJECTIVES[lead].minimised,
        "selectedColumns": [*leading, *(f"params.`{_key(name)}`" for name in knobs)],
        "columnOrder": list(leading),
        "columnWidths": leading,
    }
    return {
        f"mlflow.sharedViewState.{key}": json.dumps(
            {
                "name": name,
                "createdAt": round(1000 * review.study.created_at),
                "state": json.dumps({**state, "searchFilter": search}),
            }
        )
        for key, (name, search) in VIEWS.items()
    }


def _rounded(value: float) -> float:
    """Round a large value, since MLflow prints every digit."""
    return round(value, 1) if abs(value) >= 1000 else value


def _key(name: str) -> str:
    return re.sub(r"^\.|[^\w .-]", "_", name[:200], flags=re.ASCII) or "_"


def _value(text: str) -> str:
    return wording.clip(wording.printable(text), _LONGEST_VALUE)


def _tags(tags: Mapping[str, str | None]) -> dict[str, str | None]:
    return {name: _value(value) if value else None for name, value in tags.items()}
