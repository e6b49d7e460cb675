"""Brings MLflow up to date with a study. It writes only differences, so it may be killed and run again at any point."""

from __future__ import annotations

import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from autotune.mlflow import runs, tracking
from autotune.records import Study
from autotune.report import sections
from autotune.report.blocks import Chart
from autotune.report.export_report import page
from autotune.report.review import Review
from autotune.report.spreadsheet import trials_csv

_LOG_TAG = "autotune.log"
# Names the writer that last touched the study, so that one who finds its own name need not read every run again.
_WRITER_TAG = "autotune.writer"


@dataclass
class _Held:
    """What MLflow holds of one run."""

    run_id: str
    status: str
    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]

    @classmethod
    def of(cls, run: Any) -> _Held:
        return cls(run.info.run_id, run.info.status, dict(run.data.tags), dict(run.data.params), dict(run.data.metrics))


class Writer:
    """After an error, what it remembers may be wrong: make a new one."""

    def __init__(self, uri: str, home: Path, folder: Path) -> None:
        self._client = tracking.connect(uri)
        self._artifact_root = tracking.artifact_root(uri, home)
        self._folder = folder
        self._name = uuid.uuid4().hex
        self._held: dict[str, _Held] = {}

    def write_runs(self, review: Review) -> None:
        experiment_id = self._experiment(review)
        if not self._memory_is_current(experiment_id):
            self._held = self._read_runs(experiment_id)
        marks = {tracking.STUDY_TAG: tracking.identity(review.study)}
        whole = runs.parent_run(review)
        parent = self._find_or_create(experiment_id, tracking.PARENT, whole, marks)
        self._set_tag(parent, _WRITER_TAG, self._name)
        for trial in review.finished:
            wanted = runs.trial_run(review, trial)
            links = {**marks, "mlflow.parentRunId": parent.run_id}
            child = self._find_or_create(experiment_id, str(trial.number), wanted, links)
            self._set_tag(child, "mlflow.parentRunId", parent.run_id)
            self._attach_log(child, trial.number)
            self._update(child, wanted)
        self._client.log_dict(parent.run_id, runs.front_table(review), "front.json")
        self._update(parent, whole)

    def write_artifacts(self, review: Review) -> None:
        """The report, its plots and the tuned recipe. These take seconds to draw."""
        from autotune.report import canvas

        files = {"report.html": page(review).encode(), "trials.csv": trials_csv(review).encode()}
        for section in sections.full(review):
            files.update({f"{b.name}.png": canvas.png(b) for b in section.blocks if isinstance(b, Chart)})
        if review.tuned is not None:
            files[_recipe_name(review)] = review.tuned.encode()
        with tempfile.TemporaryDirectory(prefix="autotune-mirror-") as scratch:
            for name, content in files.items():
                Path(scratch, name).write_bytes(content)
            self._client.log_artifacts(self._held[tracking.PARENT].run_id, scratch)

    def _experiment(self, review: Review) -> str:
        experiment = tracking.find_experiment(self._client, review.study) or self._create_experiment(review.study)
        if experiment.lifecycle_stage != "active":
            self._client.restore_experiment(experiment.experiment_id)
            self._held = {}
        for tag, view in runs.saved_views(review).items():
            if experiment.tags.get(tag) != view:
                self._client.set_experiment_tag(experiment.experiment_id, tag, view)
        return str(experiment.experiment_id)

    def _create_experiment(self, study: Study) -> Any:
        uid = tracking.identity(study)
        taken = self._client.get_experiment_by_name(study.name) is not None
        location = (self._artifact_root / uid).as_uri() if self._artifact_root else None
        tags = {tracking.STUDY_TAG: uid, "mlflow.experimentKind": "custom_model_development"}
        name = f"{study.name} ({uid[:8]})" if taken else study.name
        return self._client.get_experiment(self._client.create_experiment(name, location, tags))

    def _memory_is_current(self, experiment_id: str) -> bool:
        if tracking.PARENT not in self._held:
            return False
        try:
            parent = self._client.get_run(self._held[tracking.PARENT].run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise
        found = parent.info.experiment_id, parent.info.lifecycle_stage, parent.data.tags.get(_WRITER_TAG)
        return found == (experiment_id, "active", self._name)

    def _read_runs(self, experiment_id: str) -> dict[str, _Held]:
        held: dict[str, _Held] = {}
        doubles, token = [], None
        while True:
            found = self._client.search_runs([experiment_id], max_results=200, page_token=token)
            for run in found:
                if (key := run.data.tags.get(tracking.TRIAL_TAG)) in held:
                    doubles.append(run.info.run_id)  # a server that answered too late, but did create the run
                elif key is not None:
                    held[key] = _Held.of(run)
            if not (token := found.token):
                break
        for run_id in doubles:
            self._client.delete_run(run_id)
        return held

    def _find_or_create(self, experiment_id: str, key: str, wanted: runs.Run, marks: dict[str, str]) -> _Held:
        if key not in self._held:
            tags = {**marks, tracking.TRIAL_TAG: key}
            created = self._client.create_run(experiment_id, _ms(wanted.started_at), tags, wanted.name)
            self._held[key] = _Held.of(created)
        return self._held[key]

    def _attach_log(self, held: _Held, number: int) -> None:
        """Only the machine that ran a trial has its log, and another may have created the run."""
        log = self._folder / "logs" / f"trial-{number:03d}.log"
        if _LOG_TAG not in held.tags and log.is_file():
            self._client.log_artifact(held.run_id, str(log))
            self._set_tag(held, _LOG_TAG, log.name)

    def _set_tag(self, held: _Held, name: str, value: str) -> None:
        if held.tags.get(name) != value:
            self._client.set_tag(held.run_id, name, value, synchronous=True)
            held.tags[name] = value

    def _update(self, held: _Held, wanted: runs.Run) -> None:
        metrics = {name: value for name, value in wanted.metrics.items() if held.metrics.get(name) != value}
        params = {name: value for name, value in wanted.params.items() if name not in held.params}
        tags = {name: value for name, value in wanted.tags.items() if value and held.tags.get(name) != value}
        if metrics or params or tags:
            self._client.log_batch(
                held.run_id,
                [Metric(name, value, _ms(time.time()), 0) for name, value in metrics.items()],
                [Param(*pair) for pair in params.items()],
                [RunTag(*pair) for pair in tags.items()],
                synchronous=True,
            )
            held.metrics |= metrics
            held.params |= params
            held.tags |= tags
        for name, value in wanted.tags.items():
            if value is None and held.tags.pop(name, None) is not None:
                self._client.delete_tag(held.run_id, name)
        if held.status != wanted.status:
            self._client.set_terminated(held.run_id, wanted.status, _ms(wanted.ended_at))
            held.status = wanted.status


def _ms(seconds: float) -> int:
    return round(1000 * seconds)


def _recipe_name(review: Review) -> str:
    verdict = review.findings.verdict
    origin = review.study.source_of(verdict.settings).origin if verdict and review.study.sources else ""
    suffix = PurePath(origin).suffix
    return f"tuned{suffix if suffix in ('.sh', '.txt') else '.yaml'}"
