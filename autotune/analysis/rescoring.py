"""Fidelity is relative, so trials that ran before the plain reference are scored again, against it."""

from __future__ import annotations

from dataclasses import replace

from autotune.models.memo import per_record
from autotune.quality.suites.divergence import between, rescored
from autotune.records import Study, Trial


def against_reference(study: Study) -> Study:
    reference = study.reference
    if reference is None or reference.purpose != "reference":
        return study
    trials = tuple(_rescored(trial, reference) if _is_unscored(trial, reference) else trial for trial in study.trials)
    return replace(study, trials=trials)


def _is_unscored(trial: Trial, reference: Trial) -> bool:
    kept = any(item.packed for item in trial.items) or (trial.divergence and trial.divergence.packed)
    return bool(kept) and trial.number < reference.number


@per_record
def _known(_trial: Trial) -> dict[int, Trial]:
    return {}


def _rescored(trial: Trial, reference: Trial) -> Trial:
    known = _known(trial)
    if reference.number not in known:
        anchors = {item.name: item for item in reference.items}
        items = tuple(rescored(item, anchors[item.name]) if item.name in anchors else item for item in trial.items)
        reading = trial.divergence
        if reading and reading.packed and reference.divergence:
            reading = between(reading, reference.divergence)
        known[reference.number] = replace(trial, items=items, divergence=reading)
    return known[reference.number]
