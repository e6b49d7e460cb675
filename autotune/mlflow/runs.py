"""What MLflow should hold for a study: one parent run, a child for each trial, and saved views of them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.mlflow.tracking import VIEWS
from autotune.objectives import OBJECTIVES
from autotune.records import Trial
from autotune.report import markdown, wording
from autotune.report.blocks import Text
from autotune.report.review import Review, figure
from autotune.report.sections.failures import evidence
from autotune.report.spreadsheet import figures
from autotune.report.verdict import verdict_blocks
from autotune.space import spell

DESCRIPTION = "mlflow.note.content"
_LONGEST_VALUE = 5000
_MOST_KNOB_COLUMNS = 8
# A damaged trial is often the fastest, and must not show a green tick at the top of the table.
_STATUSES = {"measured": "FINISHED", "damaged": "FAILED", "crashed": "FAILED", "interrupted": "KILLED"}
# The first release's keys that lack a unit stay, for queries. Tables show their twins, which have one.
_WITH_UNIT = {"speed": "decode_tps", "quality": "quality_points"}
# The metric that shows each objective.
_METRICS = {
    **_WITH_UNIT,
    "latency": "latency_ms",
    "throughput": "total_tps",
    "ttft": "ttft_ms",
    "prefill": "prefill_tps",
    "capacity": "capacity_streams",
    "kv_capacity": "kv_capacity_tokens",
    "memory": "peak_memory_gib",
}
_LEGEND = """\
Each run is one boot, with the figures of that boot alone; the verdict pools the boots of the same settings.

| Metric | Meaning | Unit |
|---|---|---|
| latency_ms | a turn, from sending it to its last token; lower is better | milliseconds |
| ttft_ms | the wait for the first token; lower is better | milliseconds |
| decode_tps, speed | how fast one stream writes | tokens/s |
| total_tps | how fast all streams write together | tokens/s |
| prefill_tps | how fast a prompt is read | tokens/s |
| quality_points, quality | the score on the suite_items that this boot ran | 0 to 100 |
| divergence_kl | how far token probabilities lie from the reference's; 0 is the same | nats |
| cache_hit_rate, draft_acceptance | prompt tokens that were cached; drafted tokens that were kept | 0 to 1 |
"""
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
        "mlflow.loggedArtifacts": json.dumps([{"path": "front.json", "type": "table"}]),
    }
    ended_at = max((trial.ended_at for trial in study.trials), default=study.created_at)
    return RunContents(_value(study.name), status[study.state], study.created_at, ended_at, _tags(tags))


def trial_contents(review: Review, trial: Trial) -> RunContents:
    verdict = review.findings.verdict
    remarks = [word for word in (trial.purpose, trial.outcome) if word not in ("baseline", "search", "measured")]
    name = f"{trial.number}: {wording.clip(wording.label(review.study, trial.settings), 180)}"
    is_chosen = verdict is not None and verdict.trial == trial.number
    tags = {
        "outcome": trial.outcome,
        "cause": trial.cause,
        "purpose": trial.purpose,
        "host": trial.host,
        "front": spell(trial.number in review.findings.front),
        "first_page": spell(is_chosen or trial.number in (0, *review.findings.front)),
        "verdict": verdict.kind if verdict and is_chosen else None,
    }
    if trial.outcome != "measured":  # any other description is the owner's own note
        tags[DESCRIPTION] = markdown.render([Text(trial.cause or ""), *evidence(review, trial)])
    metrics = figures(review, trial)
    metrics |= {twin: metrics[name] for name, twin in _WITH_UNIT.items()}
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


def front_table(review: Review) -> dict[str, object]:
    """In the form that MLflow shows as a table."""
    objectives = review.study.goal.objectives
    rows = []
    for candidate in review.candidates:
        if candidate.trial in review.findings.front:
            values = [wording.finite(figure(candidate, name)) for name in objectives]
            rows.append([candidate.trial, review.label(candidate), *(value and round(value, 2) for value in values)])
    return {"columns": ["trial", "settings", *(_METRICS[name] for name in objectives)], "data": rows}


def experiment_tags(review: Review) -> dict[str, str]:
    return {DESCRIPTION: _value(_description(review)), **_saved_views(review)}


def _description(review: Review) -> str:
    verdict = markdown.render(verdict_blocks(review))
    return f"{wording.clip(verdict, _LONGEST_VALUE - 2 * len(_LEGEND))}\n\n{_CHOSEN_MARK}marks that trial. {_LEGEND}"


def _saved_views(review: Review) -> dict[str, str]:
    """For MLflow's Views menu, best first. Sorting by a metric also unfolds the children from their parent."""
    goal = review.study.goal
    lead = review.lead
    shown = dict.fromkeys(_METRICS[name] for name in (lead, *goal.objectives, "latency", "ttft", "speed"))
    knobs = list(dict.fromkeys(knob.name for knob in review.study.space.knobs))[:_MOST_KNOB_COLUMNS]
    leading = {  # with their widths in pixels
        "attributes.`Run Name`": 300,
        **{f"metrics.`{name}`": 130 for name in shown},
        "tags.`verdict`": 100,
        "tags.`front`": 80,
        "tags.`outcome`": 100,
    }
    state = {
        "orderByKey": f"metrics.`{_METRICS[lead]}`",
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
    """MLflow prints every digit."""
    return round(value, 1) if abs(value) >= 1000 else value


def _key(name: str) -> str:
    return re.sub(r"^\.|[^\w .-]", "_", name[:200], flags=re.ASCII) or "_"


def _value(text: str) -> str:
    return wording.clip(wording.printable(text), _LONGEST_VALUE)


def _tags(tags: Mapping[str, str | None]) -> dict[str, str | None]:
    return {name: _value(value) if value else None for name, value in tags.items()}
