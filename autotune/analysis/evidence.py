"""What a study's finished trials say, settings by settings. The search and the verdict both decide from this."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.models.causes import Causes, causes_of
from autotune.models.encoding import encoding_of
from autotune.models.faults import Faults
from autotune.models.figures import Noise, figure_of, grouped, lead_objective, settings_key
from autotune.models.fits import MOST_TRIALS, objective_model, reading_models
from autotune.models.interval import Interval
from autotune.models.losses import DRAWS, Losses, Scored
from autotune.models.memo import Bools, Floats, Ints
from autotune.models.quality import FEWEST_ITEMS, Paired, Scores, paired, safety_doubts
from autotune.models.regression import Fit
from autotune.records import Outcome, Study, Suite, Trial
from autotune.space import Settings, key_of

NO_SUITE = Suite("none", ())
_MOST_SCORED = 40
_RUIN = 50.0  # points: a clear loss even on a suite too short for a useful interval
_WRECKED = 8  # times the usual limit: a loss that says nothing of which items are close calls


def blind_checks(reference: Trial) -> tuple[str, ...]:
    """Checks that count against nobody, since the reference fails them or only just passes."""
    return tuple(check.name for check in reference.checks if check.passed is False or check.shaky)


@dataclass(frozen=True, eq=False)
class Standing:
    """One settings and its finished trials."""

    key: str
    trials: tuple[Trial, ...]
    outcome: Outcome  # one failure outweighs any number of successes, except for the baseline and the reference
    scores: Scores
    pair: Paired | None  # against the reference
    safety_regressions: tuple[str, ...]

    @property
    def settings(self) -> Settings:
        return self.trials[0].settings

    @property
    def measured(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.outcome == "measured"]

    @property
    def number(self) -> int:
        return (self.measured or self.trials)[0].number

    @property
    def soaked(self) -> bool:
        return any(trial.soaked for trial in self.measured)


class Evidence:
    """Needs a measured baseline. Each part is worked out when it is first asked for."""

    def __init__(self, study: Study) -> None:
        self.study, self.encoding = study, encoding_of(study)
        self.suite = study.suite or NO_SUITE
        self.max_loss = study.max_loss
        self.finished = [trial for trial in study.trials if trial.outcome not in (None, "interrupted")]
        self.measured = [trial for trial in self.finished if trial.outcome == "measured"]
        self.reference_trial = study.reference or self.measured[0]
        self.lead = lead_objective(study, self.measured[0])
        groups = grouped(self.finished, settings_key)
        self._anchors = (key_of(study.baseline), settings_key(self.reference_trial))
        self._reference_scores = Scores.of_trials(self.suite, groups[self._anchors[1]])
        self.standings = {key: self._standing(key, trials) for key, trials in groups.items()}
        self.baseline, self.reference = (self.standings[key] for key in self._anchors)
        self.baseline_row, self.reference_row = self.encoding.encode([study.baseline, self.reference.settings])
        # Items that the reference never ran have nothing to be paired with.
        self.items = tuple(dict.fromkeys(item.name for item in self.reference_trial.items))
        self.judges_quality = bool(self._reference_scores.runs.any())

    def _standing(self, key: str, trials: Sequence[Trial]) -> Standing:
        failures = [trial.outcome for trial in trials if trial.outcome and trial.outcome != "measured"]
        outcome = failures[0] if failures and key not in self._anchors else "measured"
        scores = Scores.of_trials(self.suite, trials)
        if not any(trial.items for trial in trials):
            return Standing(key, tuple(trials), outcome, scores, None, ())
        barred = tuple(name for name, sure in safety_doubts(scores, self._reference_scores).items() if sure)
        return Standing(key, tuple(trials), outcome, scores, paired(scores, self._reference_scores), barred)

    def passes(self, standing: Standing) -> float:
        """Runs of items, in whole sets of the reference's."""
        return float(standing.scores.attempts.sum()) / len(self.items) if self.items else 0.0

    @cached_property
    def unsteady(self) -> Bools:
        """Items that are worth repeating: all but those that every run has passed, or every run has failed."""
        fair = [s for s in self.standings.values() if s.pair and s.pair.loss.estimate < _WRECKED * self.suite.max_loss]
        scores = Scores.of_trials(self.suite, (trial for standing in fair for trial in standing.trials))
        ran: Bools = self._reference_scores.runs > 0
        unsteady = ran & (scores.means > 0) & (scores.means < 100)
        return unsteady if unsteady.any() else ran

    def rounds(self, standing: Standing) -> float:
        """How often it has run the unsteady items."""
        return float(standing.scores.attempts[self.unsteady].mean()) if self.judges_quality else 0.0

    def is_scored(self, standing: Standing) -> bool:
        """Whether enough items were compared to speak of its quality."""
        enough = min(FEWEST_ITEMS, math.ceil((self._reference_scores.runs > 0).sum() / 2))
        return standing.pair is not None and standing.pair.items >= enough

    def is_unscorable(self, standing: Standing) -> bool:
        """Whether it ran the suite and gave too little that could be scored."""
        return self.passes(standing) >= 1 and not self.is_scored(standing)

    @property
    def awaits_reference(self) -> bool:
        """Whether time ran out before the reference had run enough of the suite to judge anything by."""
        return len(self.items) < min(FEWEST_ITEMS, len(self.suite.items))

    @cached_property
    def unscorable(self) -> Faults:
        standings = list(self.standings.values()) if self.judges_quality else []
        failed, passed = ([s.trials[0] for s in standings if test(s)] for test in (self.is_unscorable, self.is_scored))
        # It is nearly always one feature that withholds what a suite needs, as speculation does logprobs.
        return Faults(self.encoding, self.causes, failed, passed, odds=0.002, escape=0.01, pairs=0.1)

    def loss(self, standing: Standing) -> Interval | None:
        if not standing.pair or not self.is_scored(standing):
            return None
        return Interval(0.0, 0.0, 0.0) if standing is self.reference else standing.pair.loss

    def is_lossy(self, standing: Standing) -> bool:
        """Whether it is clearly worse than the reference, and by more than the study tolerates."""
        loss = self.loss(standing)
        return loss is not None and loss.estimate > self.max_loss and ((loss.low or 0) > 0 or loss.estimate >= _RUIN)

    @cached_property
    def repeat_noise(self) -> Noise:
        """Between runs of one item with the same settings."""
        noises = [standing.scores.repeat_noise for standing in self.standings.values() if standing.pair]
        freedom = sum(noise.freedom for noise in noises)
        return Noise(sum(noise.variance * noise.freedom for noise in noises) / max(freedom, 1), freedom)

    @property
    def is_deterministic(self) -> bool:
        """Whether running an item again teaches nothing: repeats agree, or it is graded on token probabilities."""
        noise = self.repeat_noise
        return self.suite.geometric or (
            noise.variance < 1e-6 and noise.freedom >= max(FEWEST_ITEMS, self.unsteady.sum())
        )

    @cached_property
    def boot_noise(self) -> Noise:
        return Noise.between_boots(self.measured, figure_of(self.lead))

    @cached_property
    def speed(self) -> Fit:
        fit = objective_model(self.encoding, self.measured, self.lead, MOST_TRIALS)
        assert fit, "a measured baseline has a speed"
        return fit

    @cached_property
    def known_rows(self) -> Ints:
        """Of every trial that has finished or is in flight."""
        return self.encoding.encode(trial.settings for trial in self.study.trials if trial.outcome != "interrupted")

    @cached_property
    def flying_rows(self) -> Ints:
        return self.encoding.encode(trial.settings for trial in self.study.trials if trial.outcome is None)

    @cached_property
    def causes(self) -> Causes:
        return causes_of(self.encoding, tuple(self.reference_row.tolist()))

    @cached_property
    def faults(self) -> dict[str, Faults]:
        """Crashes at boot, crashes under load, and failed checks. Getting past one stage clears only that stage."""
        crashed = [trial for trial in self.finished if trial.outcome == "crashed"]
        at_boot = [trial for trial in crashed if not trial.failure or trial.failure.phase == "boot"]
        under_load = [trial for trial in crashed if trial.failure and trial.failure.phase != "boot"]
        damaged = [trial for trial in self.finished if trial.outcome == "damaged"]
        damaged += self.baseline.measured[:1] if self.baseline_failures else []
        sound = [t for t in self.measured if self.standings[settings_key(t)].outcome == "measured"]
        checked = [t for t in sound if not (self.baseline_failures and settings_key(t) == self.baseline.key)]
        return {
            "boot": Faults(
                self.encoding, self.causes, at_boot, self.measured + damaged + under_load, odds=0.03, escape=0.01
            ),
            "load": Faults(self.encoding, self.causes, under_load, sound, odds=0.01, escape=0.1),
            "checks": Faults(self.encoding, self.causes, damaged, checked, odds=0.015, escape=0.05),
        }

    def survival(self, codes: Ints) -> Floats:
        """The chance that each row would be measured and could be scored, if it has never been booted."""
        ways = [*self.faults.values(), self.unscorable]
        chance: Floats = np.prod([1 - faults.chance(codes) for faults in ways], axis=0)
        return chance

    @cached_property
    def baseline_failures(self) -> tuple[str, ...]:
        """Checks that are not blind, and that the baseline fails on most of its boots."""
        if self.reference is self.baseline:
            return ()
        boots = self.baseline.measured
        failures = Counter(check.name for trial in boots for check in trial.checks if check.passed is False)
        blind = blind_checks(self.reference_trial)
        return tuple(name for name, count in failures.items() if name not in blind and 2 * count > len(boots))

    @property
    def needs_repair(self) -> bool:
        return bool(self.baseline_failures or self.baseline.safety_regressions) or self.is_lossy(self.baseline)

    def loss_draws(self, codes: Ints) -> Floats:
        return self._losses.draws(codes) if self.judges_quality else np.zeros((DRAWS, len(codes)))

    @cached_property
    def _losses(self) -> Losses:
        others = [(s, s.pair) for s in self.standings.values() if s.pair and s is not self.reference]
        others = sorted(others, key=lambda row: -row[0].trials[-1].number)[:_MOST_SCORED]
        shared = min((self._shared_variance(standing, pair) for standing, pair in others), default=1.0)
        scored = Scored(
            self.encoding.encode([self.reference.settings, *(standing.settings for standing, _ in others)]),
            np.array([0.0, *(pair.loss.estimate for _, pair in others)]),
            np.array([shared, *(pair.error**2 * (2 - pair.coverage) - shared for _, pair in others)]),
        )
        ran = [trial for trial in self.finished if trial.outcome != "crashed"]
        return Losses(self.causes, scored, reading_models(self.encoding, ran), self.suite.max_loss or Suite.max_loss)

    def _shared_variance(self, standing: Standing, pair: Paired) -> float:
        """The part of a loss's error that comes from the reference's own runs."""
        own, theirs = max(self.rounds(standing), 1.0), max(self.rounds(self.reference), 1.0)
        return pair.error**2 * pair.coverage * own / (own + theirs)
