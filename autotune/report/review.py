"""A study with what analysis makes of it, worked out once and only when a view asks."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from autotune.analysis.findings import Candidate, Findings, Sensitivity
from autotune.records import Item, Study, Trial
from autotune.report import wording
from autotune.space import Settings, key_of


@dataclass
class Review:
    study: Study
    original: str | None = None  # the text of the user's recipe
    tuned: str | None = None  # and of the one that the verdict recommends

    @cached_property
    def findings(self) -> Findings:
        from autotune.analysis.conclusions import conclude  # numpy and scipy are too slow for `study status`

        return conclude(self.study)

    @cached_property
    def sensitivity(self) -> Sensitivity:
        from autotune.analysis.sensitivity import sensitivity

        return sensitivity(self.study, self.findings)

    @cached_property
    def finished(self) -> tuple[Trial, ...]:
        return tuple(trial for trial in self.study.trials if trial.outcome)

    @cached_property
    def _trials(self) -> dict[int, Trial]:
        return {trial.number: trial for trial in self.study.trials}

    @cached_property
    def _candidates(self) -> dict[str, Candidate]:
        return {key_of(candidate.settings): candidate for candidate in self.findings.candidates}

    def trial(self, number: int) -> Trial:
        return self._trials[number]

    def candidate(self, settings: Settings) -> Candidate | None:
        return self._candidates.get(key_of(settings))

    def candidate_of(self, number: int) -> Candidate | None:
        return self.candidate(self.trial(number).settings)

    @property
    def baseline(self) -> Candidate | None:
        return self.candidate(self.study.baseline)

    @property
    def chosen(self) -> Candidate | None:
        """The settings that the verdict names."""
        return self.candidate(self.findings.verdict.settings) if self.findings.verdict else None

    @property
    def principals(self) -> list[Candidate]:
        """The baseline, and the verdict's settings if they differ."""
        return list({candidate.trial: candidate for candidate in (self.baseline, self.chosen) if candidate}.values())

    def is_reference(self, candidate: Candidate) -> bool:
        return (reference := self.study.reference) is not None and reference.settings == candidate.settings

    def trials(self, candidate: Candidate) -> list[Trial]:
        """Those whose probes ran to their end."""
        return [trial for trial in map(self.trial, candidate.trials) if trial.outcome in ("measured", "damaged")]

    def items(self, candidate: Candidate) -> list[Item]:
        return [item for trial in self.trials(candidate) for item in trial.items if item.score is not None]

    def label(self, candidate: Candidate) -> str:
        return wording.label(self.study, candidate.settings)

    def short_name(self, candidate: Candidate) -> str:
        if self.study.is_comparison:
            return self.label(candidate)
        return "baseline" if candidate is self.baseline else f"trial {candidate.trial}"

    def quality(self, items: Iterable[Item]) -> float | None:
        """The suite's score of `items`, each counted once however often it ran."""
        suite = self.study.suite
        return suite.pool(map(statistics.fmean, scores_by_item(items).values())) if suite else None


def scores_by_item(items: Iterable[Item]) -> dict[str, list[float]]:
    scores = defaultdict(list)
    for item in items:
        if (score := wording.finite(item.score)) is not None:
            scores[item.name].append(score)
    return dict(scores)
