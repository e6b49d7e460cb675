"""What MLflow should hold for a study: one parent run, a child for each trial, and saved views of them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.mlflow.tracking import VIEWS
from autotune.records import Trial
from autotune.report import markdown, wording
from autotune.report.blocks import Text
from autotune.report.review import Review
from autotune.report.sections.failures import evidence
from autotune.report.spreadsheet import figures
from autotune.report.verdict import verdict_blocks
from autotune.space import spell

DESCRIPTION = "mlflow.note.content"
_LONGEST_VALUE = 5000
_MOST_KNOB_COLUMNS = 8
# A damaged trial is often the fastest, and must not show a green tick at the top of the table.
_STATUSES = {"measured": "FINISHED", "damaged": "FAILED", "crashed": "FAILED", "interrupted": "KILLED"}


@dataclass(frozen=True)
class Run:
    name: str
    status: str
    started_at: float
    ended_at: float
    tags: Mapping[str, str | None]  # None removes the tag
    params: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)


def parent_run(review: Review) -> Run:
    study, verdict = review.study, review.findings.verdict
    status = {"running": "RUNNING", "interrupted": "KILLED", "finished": "FINISHED" if verdict else "FAILED"}
    tags = {
        DESCRIPTION: markdown.render(verdict_blocks(review)),
        "state": study.state,
        "verdict": verdict.kind if verdict else None,
        "verdict_trial": str(verdict.trial) if verdict else None,
        "front_trials": ", ".join(map(str, review.findings.front)),
        "model": study.model,
        "engine": study.engine,
        "mlflow.loggedArtifacts": json.dumps([{"path": "front.json", "type": "table"}]),
    }
    ended_at = max((trial.ended_at for trial in study.trials), default=study.created_at)
    return Run(_value(study.name), status[study.state], study.created_at, ended_at, _tags(tags))


def trial_run(review: Review, trial: Trial) -> Run:
    verdict = review.findings.verdict
    remarks = [word for word in (trial.purpose, trial.outcome) if word not in ("baseline", "search", "measured")]
    name = f"{trial.number}: {wording.clip(wording.label(review.study, trial.settings), 180)}"
    tags = {
        "outcome": trial.outcome,
        "cause": trial.cause,
        "purpose": trial.purpose,
        "host": trial.host,
        "front": spell(trial.number in review.findings.front),
        "verdict": verdict.kind if verdict and verdict.trial == trial.number else None,
    }
    if trial.outcome != "measured":  # any other description is the owner's own note
        tags[DESCRIPTION] = markdown.render([Text(trial.cause or ""), *evidence(review, trial)])
    metrics = figures(review, trial)
    for speed in trial.speeds[1:]:
        where = f"{_key(speed.workload)}/c{speed.concurrency}_d{speed.depth}"
        for figure in ("decode_tps", "total_tps", "prefill_tps", "ttft_ms"):
            metrics[f"{where}/{figure}"] = wording.finite(getattr(speed, figure))
    return Run(
        _value(name + "".join(f" ({remark})" for remark in remarks)),
        _STATUSES[str(trial.outcome)],
        trial.started_at,
        trial.ended_at,
        _tags(tags),
        {_key(name): _value(spell(value)) for name, value in trial.settings.items()},
        {name: value for name, value in metrics.items() if value is not None},
    )


def front_table(review: Review) -> dict[str, object]:
    """In the form that MLflow shows as a table."""
    objectives = review.study.goal.objectives
    rows = [
        [
            candidate.trial,
            review.label(candidate),
            *(
                wording.finite(round(value.estimate, 2)) if (value := candidate.objectives.get(name)) else None
                for name in objectives
            ),
        ]
        for candidate in review.findings.candidates
        if candidate.trial in review.findings.front
    ]
    return {"columns": ["trial", "settings", *objectives], "data": rows}


def saved_views(review: Review) -> dict[str, str]:
    """Experiment tags for MLflow's Views menu. Sorting by a metric also unfolds the children from their parent."""
    knobs = list(dict.fromkeys(knob.name for knob in review.study.space.knobs))[:_MOST_KNOB_COLUMNS]
    leading = {
        "attributes.`Run Name`": 360,
        **dict.fromkeys(("metrics.`speed`", "metrics.`quality`", "tags.`outcome`"), 100),
        **dict.fromkeys(("tags.`front`", "tags.`verdict`", "metrics.`ttft_ms`"), 90),
    }
    state = {
        "orderByKey": "metrics.`speed`",
        "orderByAsc": False,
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


def _key(name: str) -> str:
    return re.sub(r"^\.|[^\w .-]", "_", name[:200], flags=re.ASCII) or "_"


def _value(text: str) -> str:
    return wording.clip(wording.printable(text), _LONGEST_VALUE)


def _tags(tags: Mapping[str, str | None]) -> dict[str, str | None]:
    return {name: _value(value) if value else None for name, value in tags.items()}
