"""Bring MLflow up to date with a study. It writes only differences, so it may be killed and run again at will."""

from __future__ import annotations

import hashlib
import tempfile
import time
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from autotune.mlflow import runs, tracking
from autotune.records import Study
from autotune.report import sections
from autotune.report.blocks import Chart
from autotune.report.export_report import page
from autotune.report.privacy import has_own_text
from autotune.report.review import Review
from autotune.report.spreadsheet import trials_csv
from autotune.report.study_file import tuned_name

_PARENT_TAG = "mlflow.parentRunId"
_LOG_TAG = "autotune.log"
_DRAWN_TAG = "autotune.drawn"  # a digest of the study that the parent's artifacts show


def sync(study: Study, recipes: tuple[str, str] | None, *, uri: str, home: Path, folder: Path) -> None:
    """Write a study's runs and artifacts to MLflow.

    `recipes` are the texts of the original and the tuned one, and `folder` holds the study's logs.
    The caller keeps other processes from syncing this study at the same time.
    """
    review = Review(study, *(recipes or ()))
    experiment = Experiment(review, uri, home)
    # An engine may log each request, and MLflow must never hold the owner's prompts or the replies to them.
    experiment.write_runs(logs=None if has_own_text(study) else folder / "logs")
    experiment.write_artifacts()


class Experiment:
    """A study's experiment in MLflow, with the runs that it held when this was made. `run` is MLflow's own object."""

    def __init__(self, review: Review, uri: str, home: Path) -> None:
        self._review = review
        self._client = tracking.connect(uri)
        found = tracking.find_experiment(self._client, review.study) or self._create(tracking.artifact_root(uri, home))
        self._id, self._tags = found.experiment_id, found.tags
        if found.lifecycle_stage != "active":
            self._client.restore_experiment(self._id)
        self._runs = self._read_runs()

    def write_runs(self, logs: Path | None) -> None:
        whole = runs.parent_contents(self._review)
        parent = self._run(tracking.PARENT, whole)
        for trial in self._review.finished:
            contents = runs.trial_contents(self._review, trial)
            run = self._run(str(trial.number), contents)
            self._update(run, contents, {_PARENT_TAG: parent.info.run_id})
            if logs:
                self._attach_log(run, logs / f"trial-{trial.number:03d}.log")
        for name, table in runs.tables(self._review).items():
            self._client.log_dict(parent.info.run_id, table, name)
        self._update(parent, whole, {})
        for name, value in runs.experiment_tags(self._review).items():
            if self._tags.get(name) != value:
                self._client.set_experiment_tag(self._id, name, value)

    def write_artifacts(self) -> None:
        """Upload the report, its plots and the tuned recipe, unless they already show this state of the study."""
        review, parent = self._review, self._runs[tracking.PARENT]
        digest = hashlib.sha256(repr(review.study).encode()).hexdigest()[:16]
        run_id = parent.info.run_id
        held = [artifact.path for artifact in self._client.list_artifacts(run_id)]
        if parent.data.tags.get(_DRAWN_TAG) == digest and "report.html" in held:
            return
        from autotune.report import canvas

        files = {"report.html": page(review).encode(), "trials.csv": trials_csv(review).encode()}
        for section in sections.full(review):
            files.update({f"{b.name}.png": canvas.png(b) for b in section.blocks if isinstance(b, Chart)})
        if review.tuned is not None and review.verdict:
            files[tuned_name(review.study, review.verdict.settings)] = review.tuned.encode()
        with tempfile.TemporaryDirectory(prefix="autotune-mirror-") as scratch:
            for name, content in files.items():
                Path(scratch, name).write_bytes(content)
            self._client.log_artifacts(run_id, scratch)
        self._client.set_tag(run_id, _DRAWN_TAG, digest, synchronous=True)

    def _create(self, artifact_root: Path | None) -> Any:
        study = self._review.study
        uid = tracking.identity(study)
        taken = self._client.get_experiment_by_name(study.name) is not None
        location = (artifact_root / uid).as_uri() if artifact_root else None
        tags = {tracking.STUDY_TAG: uid, "mlflow.experimentKind": "custom_model_development"}
        name = f"{study.name} ({uid[:8]})" if taken else study.name
        return self._client.get_experiment(self._client.create_experiment(name, location, tags))

    def _read_runs(self) -> dict[str, Any]:
        """Return the experiment's runs by trial number or `tracking.PARENT`, and delete any duplicate."""
        page_of_runs = self._client.search_runs([self._id], max_results=200)
        found = list(page_of_runs)
        while page_of_runs.token:
            page_of_runs = self._client.search_runs([self._id], max_results=200, page_token=page_of_runs.token)
            found += page_of_runs
        by_key: dict[str, Any] = {}
        for run in found:
            key = run.data.tags.get(tracking.TRIAL_TAG)
            if key in by_key:
                self._client.delete_run(run.info.run_id)  # a server that answered too late, but did create the run
            elif key is not None:
                by_key[key] = run
        return by_key

    def _run(self, key: str, contents: runs.RunContents) -> Any:
        if key not in self._runs:
            tags = {tracking.STUDY_TAG: tracking.identity(self._review.study), tracking.TRIAL_TAG: key}
            self._runs[key] = self._client.create_run(self._id, _ms(contents.started_at), tags, contents.name)
        return self._runs[key]

    def _attach_log(self, run: Any, log: Path) -> None:
        """Upload a trial's log if this machine has it, even if another machine created the run."""
        if _LOG_TAG not in run.data.tags and log.is_file():
            self._client.log_artifact(run.info.run_id, str(log))
            self._client.set_tag(run.info.run_id, _LOG_TAG, log.name, synchronous=True)

    def _update(self, run: Any, contents: runs.RunContents, links: dict[str, str]) -> None:
        run_id, held, now = run.info.run_id, run.data, _ms(time.time())
        wanted_tags = {**contents.tags, **links, "mlflow.runName": contents.name}
        metrics = [Metric(name, v, now, 0) for name, v in contents.metrics.items() if held.metrics.get(name) != v]
        params = [Param(name, value) for name, value in contents.params.items() if name not in held.params]
        tags = [RunTag(name, value) for name, value in wanted_tags.items() if value and held.tags.get(name) != value]
        if metrics or params or tags:
            self._client.log_batch(run_id, metrics, params, tags, synchronous=True)
        for name, value in wanted_tags.items():
            if value is None and name in held.tags:
                self._client.delete_tag(run_id, name)
        if run.info.status != contents.status:
            self._client.set_terminated(run_id, contents.status, _ms(contents.ended_at))


def _ms(seconds: float) -> int:
    return round(1000 * seconds)
