"""Which settings are in the running, in what order, and how far each is from being confirmed."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from autotune.analysis import criteria
from autotune.analysis.evidence import Evidence
from autotune.analysis.findings import Candidate
from autotune.analysis.pairs import Comparison, Pair, fresh_pairs
from autotune.analysis.scoring import Scoring, is_hopeless
from autotune.analysis.timing import Timing
from autotune.models.figures import ratio
from autotune.models.interval import Interval
from autotune.models.memo import Floats, Ints
from autotune.objectives import OBJECTIVES
from autotune.records import Study, Trial


class Assessment:
    """Speed, quality and failures weighed together. Each part is worked out when it is first asked for."""

    def __init__(self, study: Study) -> None:
        self.source = study  # as it is stored, before any rescoring
        self.evidence = evidence = Evidence(study)
        self.study, self.timing, self.scoring = evidence.study, Timing(evidence), Scoring(evidence)
        self._places = {candidate.key: at for at, candidate in enumerate(evidence.sound)}
        self._rows = evidence.rows(evidence.sound)
        self._fresh: dict[str, Interval | None] = {}
        self._running: dict[str, bool] = {}

    # ---- Speed

    @cached_property
    def change_price(self) -> float:
        share, least, most = criteria.PRICE if self.study.goal.lead else criteria.FIRST_RELEASE_PRICE
        return float(np.clip(share * math.sqrt(self.timing.beliefs.noise_variance), least, most))

    def price(self, codes: Ints) -> Floats:
        """A method and its token count are one change, and stating what the server chose by itself is none."""
        encoding, baseline = self.evidence.encoding, self.evidence.baseline_row
        both = np.maximum(codes, baseline) < encoding.absent
        changed = (codes != baseline) & (codes != encoding.encode([self.study.as_resolved])) & both
        price: Floats = self.change_price * changed.sum(axis=1)
        return price

    @cached_property
    def _gains(self) -> tuple[Floats, Floats, Floats]:
        gains, doubts = self.timing.beliefs.against(self._rows, self.evidence.baseline_row)
        return gains, doubts, gains - self.price(self._rows)

    def gain(self, candidate: Candidate) -> float:
        """Its log speed-up, as believed from all trials."""
        return float(self._gains[0][self._places[candidate.key]])

    def doubt(self, candidate: Candidate) -> float:
        return float(self._gains[1][self._places[candidate.key]])

    def merit(self, candidate: Candidate) -> float:
        """Its gain less the price of its changes."""
        return float(self._gains[2][self._places[candidate.key]])

    def seen_speedup(self, trials: Sequence[Trial], others: Sequence[Trial]) -> Interval | None:
        """From the boots' own figures, with only the noise between boots in its interval."""
        timing = self.timing
        sides = (others, trials) if OBJECTIVES[timing.lead].minimised else (trials, others)
        return ratio(*sides, timing.figure(timing.lead), timing.boot_noise)

    # ---- Fresh boots

    @cached_property
    def _pairs(self) -> dict[str, list[Pair]]:
        # A round of a comparison begins with the baseline; a finalist's pair ends with it.
        boots = self.timing.trials[::-1] if self.study.is_comparison else self.timing.trials
        return fresh_pairs(boots, self.evidence.baseline.key)

    def pairs(self, candidate: Candidate) -> list[Pair]:
        return self._pairs.get(candidate.key, [])

    def is_paired_by_text(self, candidate: Candidate) -> bool:
        """The first release numbered no conversations, and some objectives belong to a whole boot."""
        samples = [trial.speeds[0].samples[0] for pair in self.pairs(candidate) for trial in pair]
        of_turns = self.timing.lead == self.timing.cell_lead != "throughput"
        return of_turns and bool(samples) and all(sample.conversation is not None for sample in samples)

    def fresh_speedup(self, candidate: Candidate) -> Interval | None:
        """From its confirmation boots alone."""
        if candidate.key not in self._fresh:
            timing, pairs = self.timing, self.pairs(candidate)
            if self.is_paired_by_text(candidate):
                found = Comparison.of(pairs, timing.cell).speedup(timing.lead, timing.pair_noise)
            else:
                ours, theirs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
                sides = (theirs, ours) if OBJECTIVES[timing.lead].minimised else (ours, theirs)
                noise = (
                    timing.boot_noise if timing.boot_noise.freedom or not self.study.goal.lead else timing.pair_noise
                )
                found = ratio(*sides, timing.raw(timing.lead), noise)
            self._fresh[candidate.key] = found
        return self._fresh[candidate.key]

    def is_faster(self, candidate: Candidate) -> bool:
        speedup = self.fresh_speedup(candidate)
        return speedup is not None and (speedup.low or 0.0) > 1

    def is_refuted(self, candidate: Candidate) -> bool:
        """Fresh boots showed no gain, and more of them are not worth their time."""
        speedup, pairs = self.fresh_speedup(candidate), len(self.pairs(candidate))
        if not speedup or self.is_faster(candidate):
            return False
        high = speedup.high or math.inf
        if self.study.goal.lead and (high >= criteria.LARGE_GAIN or speedup.estimate >= criteria.NOTICED_GAIN):
            return False
        trivial = pairs >= 2 and speedup.estimate < criteria.TRIVIAL_GAIN
        return trivial or pairs >= criteria.DOUBTFUL_PAIRS or high < 1

    # ---- Quality

    @cached_property
    def _risks(self) -> Floats:
        return self.scoring.risks(self._rows)

    def risk(self, candidate: Candidate) -> float:
        """The chance that its loss is beyond the limit. A whole pass of a suite without noise leaves no doubt."""
        scoring, loss = self.scoring, self.scoring.loss(candidate)
        if candidate is self.evidence.reference:
            return 0.0
        against_plain = scoring.standard is self.evidence.reference
        if loss and against_plain and scoring.has_passed(candidate) and scoring.is_deterministic:
            return float(loss.estimate > scoring.max_loss)
        return float(self._risks[self._places[candidate.key]])

    @cached_property
    def _endurance(self) -> Floats:
        return self.evidence.survival(self._rows, passed=("boot", "checks"))

    def frailty(self, candidate: Candidate) -> float:
        """The chance that it fails under load, although it has not yet."""
        is_moot = candidate.soaked or not self.study.goal.lead  # the first release did not weigh it
        return 0.0 if is_moot else 1 - float(self._endurance[self._places[candidate.key]])

    def is_acceptable(self, candidate: Candidate) -> bool:
        """Its own measured loss is within the limit, and neither its relatives nor its divergence say otherwise."""
        scoring, loss = self.scoring, self.scoring.loss(candidate)
        if not scoring.judges or candidate is self.evidence.reference:
            return True
        if not loss or loss.estimate > scoring.max_loss or scoring.safety_regressions(candidate):
            return False
        proven = loss.high is not None and loss.high <= scoring.max_loss and candidate is not scoring.standard
        # The first release soaked only what it had accepted, by beliefs of its own.
        accepted = candidate.soaked and self.study.goal.lead is None
        return proven or accepted or self.risk(candidate) < criteria.ACCEPTABLE_RISK

    @cached_property
    def _unscorable(self) -> Floats:
        return self.scoring.unscorable.chance(self._rows)

    def is_borderline(self, candidate: Candidate) -> bool:
        """Whether more items could change what is decided about its quality."""
        scoring, pair = self.scoring, self.scoring.pair(candidate)
        if not scoring.judges or candidate is self.evidence.reference or scoring.safety_regressions(candidate):
            return False
        if self.risk(candidate) > criteria.HOPELESS_RISK and (pair or scoring.divergences):
            return False
        if not scoring.has_passed(candidate):
            scorable = self._unscorable[self._places[candidate.key]] < criteria.HOPELESS_RISK
            return bool(scorable) and not is_hopeless(pair, scoring.max_loss)
        if not pair or scoring.rounds(candidate) >= criteria.MOST_ROUNDS or scoring.is_deterministic:
            return False
        proven = pair.loss.high is not None and pair.loss.high <= scoring.max_loss
        return not proven and (self.risk(candidate) > criteria.SAFE_RISK or pair.loss.estimate > scoring.max_loss)

    @cached_property
    def needs_repair(self) -> bool:
        """Whether the baseline is clearly worse than plain settings."""
        evidence, scoring, baseline = self.evidence, self.scoring, self.evidence.baseline
        if evidence.baseline_failures or scoring.safety_regressions(baseline) or scoring.is_lossy(baseline):
            return True
        return scoring.divergences is not None and self.risk(baseline) > criteria.HOPELESS_RISK

    # ---- Both

    def is_running(self, candidate: Candidate) -> bool:
        """Whether its quality is acceptable, or may yet turn out to be."""
        if candidate is self.evidence.baseline:
            return not self.needs_repair
        if candidate.key not in self._running:
            self._running[candidate.key] = self.is_acceptable(candidate) or self.is_borderline(candidate)
        return self._running[candidate.key]

    def has_earned(self, candidate: Candidate) -> bool:
        """Whether fresh boots have shown all that is asked of its speed. A repair need not be faster."""
        return self.is_faster(candidate) or (self.needs_repair and bool(self.pairs(candidate)))

    def is_confirmed(self, candidate: Candidate) -> bool:
        scored = not self.scoring.awaits_standard and self.scoring.has_passed(candidate)
        return self.has_earned(candidate) and scored and candidate.soaked and self.is_acceptable(candidate)

    @cached_property
    def challengers(self) -> list[Candidate]:
        """Those that may deserve to replace the baseline, the most promising first."""
        evidence = self.evidence
        rivals = [c for c in evidence.sound if c is not evidence.baseline and self.is_running(c)]
        rivals = [c for c in rivals if self.frailty(c) < criteria.HOPELESS_RISK]
        if not self.needs_repair:
            refuted = [candidate for candidate in rivals if self.is_refuted(candidate)]
            bar = max([0.0, *map(self.merit, refuted)])
            deviations = criteria.CREDIBLE_GAIN + criteria.AFTER_A_REFUTATION * len(refuted)

            def is_credible(candidate: Candidate) -> bool:
                return self.merit(candidate) > bar and self.gain(candidate) > deviations * self.doubt(candidate)

            rivals = [c for c in rivals if not self.is_refuted(c) and (self.pairs(c) or is_credible(c))]
        return sorted(rivals, key=self.promise, reverse=True)

    def promise(self, candidate: Candidate) -> float:
        under_way = any(trial.purpose == "confirmation" for trial in candidate.boots)
        caution = criteria.RISK_PRICE * (self.risk(candidate) + self.frailty(candidate))
        return self.merit(candidate) + criteria.INCUMBENCY * under_way - caution


_latest: list[Assessment] = []


def assess(study: Study) -> Assessment:
    """The schedule and then its sampler ask about the same records, so the latest answer is kept."""
    for assessment in _latest[:]:
        if all(_is_same(value, vars(assessment.source)[name]) for name, value in vars(study).items()):
            return assessment
    _latest[:] = [assessment := Assessment(study)]
    return assessment


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(operator.is_, one, other))
    return one is other
