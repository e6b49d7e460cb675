"""Keeps apart measurements that were made with different prompts or sampling."""

from __future__ import annotations

from dataclasses import replace

from autotune.records import Study


def at_revision(study: Study, revision: int) -> Study:
    """Return the study with the measurements of one probe revision. Failures hold whatever the prompts were."""
    if all(trial.probe_revision == revision for trial in study.trials):
        return study
    unmeasured = {"speeds": (), "further": (), "items": (), "suite": None, "divergence": None}
    trials = (
        trial if trial.probe_revision == revision else replace(trial, **unmeasured)  # type: ignore[arg-type]
        for trial in study.trials
        if trial.probe_revision == revision or trial.outcome in ("crashed", "damaged")
    )
    return replace(study, trials=tuple(trials))


def comparable(study: Study) -> Study:
    """Return the study at the newest revision with which its baseline was measured."""
    revisions = [t.probe_revision for t in study.trials if t.purpose == "baseline" and t.outcome == "measured"]
    return at_revision(study, max(revisions)) if revisions else study
