"""A study together with its analysis. Every view reads its figures from here."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from autotune.analysis.findings import Candidate, CellChoice, Findings, Sensitivity, Verdict
from autotune.models.interval import Interval
from autotune.records import Divergence, Item, Objective, Study, Trial
from autotune.report import wording
from autotune.report.privacy import without_own_text
from autotune.space import RECIPE, Settings, holds, key_of, spell


@dataclass
class Review:
    """Looks up the findings of a study. Each analysis runs once, and only when a view asks for it."""

    stored: Study
    original: str | None = None  # the text of the user's recipe
    tuned: str | None = None  # and of the one that the verdict recommends

    @cached_property
    def study(self) -> Study:
        """The study with every trial's quality scored against one reference, and without the owner's text."""
        from autotune.analysis.rescoring import against_reference  # numpy and scipy are too slow for `study list`

        return without_own_text(against_reference(self.stored))

    @cached_property
    def findings(self) -> Findings:
        from autotune.analysis.conclusions import conclude

        return conclude(self.study)

    @cached_property
    def sensitivity(self) -> Sensitivity:
        from autotune.analysis.sensitivity import sensitivity

        return sensitivity(self.study, self.findings)

    @property
    def verdict(self) -> Verdict | None:
        return self.findings.verdict

    @property
    def lead(self) -> Objective:
        return self.stored.goal.lead

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return self.findings.candidates

    @property
    def cells(self) -> tuple[CellChoice, ...]:
        return self.findings.cells

    @cached_property
    def finished(self) -> tuple[Trial, ...]:
        return tuple(trial for trial in self.study.trials if trial.outcome)

    @cached_property
    def _trials(self) -> dict[int, Trial]:
        return {trial.number: trial for trial in self.study.trials}

    @cached_property
    def _candidates(self) -> dict[str, Candidate]:
        return {key_of(candidate.settings): candidate for candidate in self.candidates}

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
        return self.candidate(self.verdict.settings) if self.verdict else None

    @property
    def reference(self) -> Candidate | None:
        """The settings that checks and token probabilities are judged against."""
        return self.candidate(trial.settings) if (trial := self.study.reference) else None

    @property
    def standard(self) -> Candidate | None:
        """The settings that scores are compared with: the reference if it ran the suite, or else the baseline."""
        return self.reference if self.reference and self.items(self.reference) else self.baseline

    @property
    def principals(self) -> list[Candidate]:
        """The baseline, and the verdict's settings if they differ."""
        return list({candidate.trial: candidate for candidate in (self.baseline, self.chosen) if candidate}.values())

    @property
    def recommended(self) -> list[Candidate]:
        """The verdict's settings, and those to use in any other cell."""
        found = (self.chosen, *(self.candidate_of(cell.trial) for cell in self.cells))
        return list({candidate.trial: candidate for candidate in found if candidate}.values())

    @property
    def tries(self) -> list[Settings]:
        """The owner's own combinations, booted or not."""
        booted = (trial.settings for trial in self.study.trials if trial.purpose == "try")
        return list({key_of(settings): settings for settings in (*self.study.tries, *booted)}.values())

    def is_avoided(self, settings: Settings) -> bool:
        return any(holds(settings, avoid.values) for avoid in self.findings.avoid)

    def is_lossy(self, candidate: Candidate) -> bool:
        return candidate.loss is not None and candidate.loss.estimate > self.study.max_loss

    def objections(self, candidate: Candidate) -> list[str]:
        """List what speaks against using these settings."""
        objections = {
            "broken replies": candidate.outcome == "damaged",
            "crashed": candidate.outcome == "crashed",
            "fails a safety scenario": bool(candidate.safety_regressions),
            "loses too much quality": self.is_lossy(candidate),
            str(candidate.shortfall): bool(candidate.shortfall),
        }
        said = [objection for objection, applies in objections.items() if applies]
        is_suspect = candidate is not self.baseline and self.is_avoided(candidate.settings)
        return said or (["has a value to avoid"] if is_suspect else [])

    def trials(self, candidate: Candidate) -> list[Trial]:
        """Return the boots of these settings whose probes ran to their end."""
        return [trial for trial in candidate.boots if trial.outcome in ("measured", "damaged")]

    def served(self, candidate: Candidate) -> Trial:
        """Return the boot that is most like these settings in service: one with the recipe's own loader, if any."""
        return min(self.trials(candidate) or candidate.boots, key=lambda trial: trial.fast_loader)

    def items(self, candidate: Candidate) -> list[Item]:
        return [item for trial in self.trials(candidate) for item in trial.items if item.score is not None]

    def share_of_suite(self, candidate: Candidate) -> float:
        """Return the share of the suite's items that these settings ran, each counted once however often it ran."""
        suite = self.study.suite
        return len(scores_by_item(self.items(candidate))) / len(suite.items) if suite and suite.items else 0.0

    def divergence(self, candidate: Candidate) -> Divergence | None:
        """Return the longest teacher-forced reading of these settings."""
        readings = [t.divergence for t in self.trials(candidate) if t.divergence and t.divergence.kl is not None]
        return max(readings, key=lambda reading: reading.positions, default=None)

    def workload(self, name: str) -> str:
        """Return the name to show for a workload, which for the owner's own prompts is that of their file."""
        return next((workload.file or name for workload in self.study.probes.workloads if workload.name == name), name)

    def transitions(self, candidate: Candidate) -> list[str]:
        """List what these settings change, from and to. Compared recipes are told apart by their knobs."""
        sides = [self.study.baseline, candidate.settings]
        if self.study.is_comparison:
            sides = [self.study.recipe_knobs.get(spell(side[RECIPE]), {}) for side in sides]
        side_effects = [
            f"{knob} {spell(expected)} -> {spell(found)} (the server did this by itself)"
            for knob, (expected, found) in candidate.side_effects.items()
        ]
        return wording.transitions(*sides) + side_effects

    def label(self, candidate: Candidate) -> str:
        """Name these settings by what they change."""
        return wording.label(self.study, candidate.settings)

    def name(self, candidate: Candidate) -> str:
        """Name these settings for a sentence: `your recipe`, `plain settings`, `trial 4` or a compared recipe."""
        if self.study.is_comparison or candidate is self.baseline:
            return self.label(candidate)
        is_plain = candidate.settings == self.study.plain and candidate not in self.recommended
        return wording.PLAIN if is_plain else f"trial {candidate.trial}"

    def quality(self, items: Iterable[Item]) -> float | None:
        """Return the suite's score of `items`, each counted once however often it ran."""
        suite = self.study.suite
        return suite.pool(map(statistics.fmean, scores_by_item(items).values())) if suite else None


def figure(candidate: Candidate | None, objective: Objective) -> float | None:
    found: Interval | None = candidate.objectives.get(objective) if candidate else None
    return found.estimate if found else None


def scores_by_item(items: Iterable[Item]) -> dict[str, list[float]]:
    scores = defaultdict(list)
    for item in items:
        if (score := wording.finite(item.score)) is not None:
            scores[item.name].append(score)
    return dict(scores)
