"""Judges each settings' quality, from the suite and the teacher-forced readings."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from autotune.analysis import criteria
from autotune.analysis.evidence import Evidence
from autotune.analysis.findings import Candidate
from autotune.models import priors
from autotune.models.causes import causes_of
from autotune.models.divergences import Divergences
from autotune.models.faults import Faults
from autotune.models.figures import Noise
from autotune.models.interval import Interval
from autotune.models.losses import Losses, likelihoods
from autotune.models.memo import Floats, Ints
from autotune.models.quality import Paired, Scores, paired, safety_failures
from autotune.records import Suite

NO_SUITE = Suite("none", ())


def is_hopeless(pair: Paired | None, max_loss: float) -> bool:
    """Tell whether the loss is so clearly beyond the limit that a pass may stop."""
    if pair is None or pair.items < criteria.FEWEST_ITEMS or pair.loss.low is None:
        return False
    return pair.loss.estimate - criteria.STOP_MARGIN * (pair.loss.estimate - pair.loss.low) > max_loss


class Scoring:
    """Every candidate's items, paired with the standard's.

    The standard is the reference, or else the baseline where plain settings ran no item.
    """

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.suite, self.max_loss = evidence.study.suite or NO_SUITE, evidence.study.max_loss
        scored = [c for c in evidence.candidates.values() if any(trial.items for trial in c.boots)]
        self._scores = {candidate.key: Scores.of_trials(self.suite, candidate.boots) for candidate in scored}
        self._nothing = Scores.of_trials(self.suite, ())
        self.standard = evidence.reference if evidence.reference.key in self._scores else evidence.baseline
        standard = self.scores(self.standard)
        self._pairs = {key: paired(scores, standard) for key, scores in self._scores.items()}
        # Items that the standard never ran have nothing to be paired with.
        self.items = tuple(dict.fromkeys(item.name for trial in self.standard.boots for item in trial.items))
        self.judges = bool(standard.runs.any())

    def scores(self, candidate: Candidate) -> Scores:
        return self._scores.get(candidate.key, self._nothing)

    def pair(self, candidate: Candidate) -> Paired | None:
        return self._pairs.get(candidate.key)

    def passes(self, candidate: Candidate) -> float:
        """Return how many items it has run, in whole sets of the standard's."""
        return float(self.scores(candidate).attempts.sum()) / len(self.items) if self.items else 0.0

    def has_passed(self, candidate: Candidate) -> bool:
        """Tell whether it has run every item that there is to compare."""
        return not self.judges or self.passes(candidate) >= 1

    def is_scored(self, candidate: Candidate) -> bool:
        """Tell whether enough items were compared to speak of its quality."""
        enough = min(criteria.FEWEST_ITEMS, math.ceil((self.scores(self.standard).runs > 0).sum() / 2))
        pair = self.pair(candidate)
        return pair is not None and pair.items >= enough

    def is_unscorable(self, candidate: Candidate) -> bool:
        """Tell whether it ran the suite and gave too little that could be scored."""
        return self.passes(candidate) >= 1 and not self.is_scored(candidate)

    @property
    def awaits_standard(self) -> bool:
        """Whether time ran out before the standard had run enough of the suite to judge anything by."""
        return len(self.items) < min(criteria.FEWEST_ITEMS, len(self.suite.items))

    def loss(self, candidate: Candidate) -> Interval | None:
        pair = self.pair(candidate)
        if not pair or not self.is_scored(candidate):
            return None
        return Interval(0.0, 0.0, 0.0) if candidate.key == self.standard.key else pair.loss

    def is_lossy(self, candidate: Candidate) -> bool:
        """Tell whether it is clearly worse than the standard, and by more than the study tolerates."""
        loss = self.loss(candidate)
        if loss is None or loss.estimate <= self.max_loss:
            return False
        return (loss.low or 0) > 0 or loss.estimate >= criteria.RUIN

    def safety_failures(self, candidate: Candidate) -> dict[str, tuple[int, int]]:
        return safety_failures(self.scores(candidate), self.scores(self.standard)) if self.pair(candidate) else {}

    def safety_regressions(self, candidate: Candidate) -> tuple[str, ...]:
        """Return the safety-critical items that it fails however they are asked."""
        failed = self.safety_failures(candidate).items()
        return tuple(name for name, (failures, _) in failed if failures >= criteria.SAFETY_FAILURES)

    @cached_property
    def repeat_noise(self) -> Noise:
        """The variance between runs of one item with the same settings."""
        noises = [scores.repeat_noise for key, scores in self._scores.items() if self._pairs[key]]
        freedom = sum(noise.freedom for noise in noises)
        return Noise(sum(noise.variance * noise.freedom for noise in noises) / max(freedom, 1), freedom)

    @property
    def is_deterministic(self) -> bool:
        """Whether running an item again teaches nothing: repeats agree, or it is graded on token probabilities."""
        noise = self.repeat_noise
        repeated = noise.freedom >= max(criteria.FEWEST_ITEMS, len(self.items))
        return self.suite.geometric or (repeated and math.isclose(noise.variance, 0, abs_tol=1e-6))

    @cached_property
    def unscorable(self) -> Faults:
        evidence = self._evidence
        candidates = [evidence.candidates[key] for key in self._scores] if self.judges else []
        failed, passed = ([c.boots[0] for c in candidates if test(c)] for test in (self.is_unscorable, self.is_scored))
        return Faults(evidence.encoding, evidence.causes, priors.UNSCORABLE, failed, passed)

    @cached_property
    def divergences(self) -> Divergences | None:
        evidence = self._evidence
        read = [trial for trial in evidence.finished if trial.divergence and trial.divergence.kl is not None]
        read = read[-criteria.MOST_TRIALS :]
        return Divergences(evidence.encoding, evidence.reference_row, read) if read else None

    def risks(self, codes: Ints) -> Floats:
        """Return the chance that each row's loss is beyond the limit."""
        return self._losses.risks(codes) if self.judges else np.zeros(len(codes))

    @cached_property
    def _losses(self) -> Losses:
        evidence = self._evidence
        scored = {key: pair for key, pair in self._pairs.items() if pair and key != self.standard.key}
        losses = np.array([pair.loss.estimate for pair in scored.values()])
        # A pass that stopped early has a wider error, since it stopped when its items happened to look bad.
        errors = np.array([pair.error * math.sqrt(2 - pair.coverage) for pair in scored.values()])
        limit = max(self.max_loss, criteria.FINEST_TOLERANCE * (self.suite.max_loss or Suite.max_loss))
        codes = evidence.rows([evidence.candidates[key] for key in scored])
        causes = causes_of(evidence.encoding, tuple(evidence.rows([self.standard])[0].tolist()))
        # A geometric suite's score is the divergence itself, so it needs no second reading of it.
        divergences = None if self.suite.geometric else self.divergences
        return Losses(causes, codes, likelihoods(losses, errors, limit), divergences)
