"""MLflow is often shared, so it gets nothing that may quote the owner's own prompts or the replies to them."""

from __future__ import annotations

from dataclasses import replace

from autotune.records import Speed, Study, Trial


def has_owners_text(study: Study) -> bool:
    """Then a server's log may hold that text too: engines can print each request."""
    return bool(study.probes.own_items) or any(workload.prompts for workload in study.probes.workloads)


def without_owners_text(study: Study) -> Study:
    """`study` less what servers said in its trials. Every figure and decision stays as it is."""
    if not has_owners_text(study):
        return study
    is_own_suite = bool(study.probes.own_items)
    return replace(study, trials=tuple(_trial(trial, is_own_suite) for trial in study.trials))


def _trial(trial: Trial, is_own_suite: bool) -> Trial:
    return replace(
        trial,
        failure=trial.failure and replace(trial.failure, lines=()),
        speeds=tuple(map(_speed, trial.speeds)),
        soak=trial.soak and _speed(trial.soak),
        items=tuple(replace(item, detail="") for item in trial.items) if is_own_suite else trial.items,
    )


def _speed(speed: Speed) -> Speed:
    return replace(
        speed,
        errors=tuple("the request failed" for _ in speed.errors),
        flaws=tuple(replace(flaw, reply=None) for flaw in speed.flaws),
    )
