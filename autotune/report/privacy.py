"""Keeps the owner's prompts, and the replies to them, out of every view.

A server's log or error may quote either, and so may the record of a broken reply.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, cached_property

from autotune.records import Failure, Speed, Study, Trial

WITHHELD = "(withheld, since it quotes your prompts)"
# Characters. A shorter run, such as "maximum context length", is as likely to be the server's own words.
_SHORTEST_QUOTE = 24


def has_own_text(study: Study) -> bool:
    return bool(study.probes.own_items) or any(workload.prompts for workload in study.probes.workloads)


def without_own_text(study: Study) -> Study:
    if not has_own_text(study):
        return study
    trials = tuple(map(_Censor(study).trial, study.trials))
    return study if trials == study.trials else replace(study, trials=trials)  # analysis is cached by identity


class _Censor:
    """Takes the owner's text out of what a trial recorded in words."""

    def __init__(self, study: Study) -> None:
        self._probes = study.probes
        self._cut = cache(self._up_to_a_quote)  # a recording is megabytes, and every trial may meet the same error

    @cached_property
    def _own_text(self) -> str:
        return repr([self._probes.own_items, *(workload.prompts for workload in self._probes.workloads)])

    def trial(self, trial: Trial) -> Trial:
        # The detail of an item of the owner's own suite is the answer that it got.
        items = tuple(replace(item, detail="") for item in trial.items) if self._probes.own_items else trial.items
        return replace(
            trial,
            failure=trial.failure and self._failure(trial.failure),
            speeds=tuple(map(self._speed, trial.speeds)),
            further=tuple(map(self._speed, trial.further)),
            soak=trial.soak and self._speed(trial.soak),
            items=items,
        )

    def _speed(self, speed: Speed) -> Speed:
        is_own = any(workload.prompts and workload.name == speed.workload for workload in self._probes.workloads)
        flaws = tuple(replace(flaw, reply=None) for flaw in speed.flaws) if is_own else speed.flaws
        errors = tuple(replace(error, text=self._cut(error.text)) for error in speed.errors)
        return replace(speed, errors=errors, flaws=flaws)

    def _failure(self, failure: Failure) -> Failure:
        """Drop the log of a failure after the boot, since it may hold replies, which cannot be searched for."""
        if failure.phase == "boot":
            return failure
        return replace(failure, cause=self._cut(failure.cause), lines=())

    def _up_to_a_quote(self, text: str) -> str:
        for start in range(len(text) - _SHORTEST_QUOTE + 1):
            if text[start : start + _SHORTEST_QUOTE] in self._own_text:
                return f"{text[:start]} {WITHHELD}".lstrip()
        return text
