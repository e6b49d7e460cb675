"""Decides which settings may replace the baseline, in what order, and whether each is confirmed."""

from __future__ import annotations

import math
import operator
from functools import cached_property

import numpy as np

from autotune.analysis import criteria
from autotune.analysis.endings import has_unmatched_errors
from autotune.analysis.evidence import Evidence
from autotune.analysis.findings import Candidate
from autotune.analysis.scoring import Scoring, is_hopeless
from autotune.analysis.shortfalls import awaits_long_context
from autotune.analysis.timing import Timing
from autotune.cells import CellKey
from autotune.models.interval import Z95, Interval
from autotune.models.memo import Floats, Ints
from autotune.records import Objective, Study, Trial


class Assessment:
    """Speed, quality and failures weighed together. Each part is worked out when it is first asked for."""

    def __init__(self, study: Study) -> None:
        self.source = study  # as it is stored, before any rescoring
        self.evidence = evidence = Evidence(study)
        self.study, self.timing, self.scoring = evidence.study, Timing(evidence), Scoring(evidence)
        self._places = {candidate.key: at for at, candidate in enumerate(evidence.sound)}
        self._rows = evidence.rows(evidence.sound)
        self._speedups: dict[tuple[str, str, Objective, CellKey], Interval | None] = {}
        self._faster: dict[str, bool] = {}

    # ---- What the search's model predicts

    def price(self, codes: Ints) -> Floats:
        """Return the gain that each row's changes must earn.

        A method and its token count are one change, and stating what the server chose by itself is none.
        """
        encoding, baseline = self.evidence.encoding, self.evidence.baseline_row
        both = np.maximum(codes, baseline) < encoding.absent
        changed = (codes != baseline) & (codes != encoding.encode([self.study.as_resolved])) & both
        noise = self.timing.estimates().noise(self.timing.lead).variance
        each = min(criteria.CHANGE_PRICE + criteria.NOISE_PRICE * noise, criteria.LARGE_GAIN)
        price: Floats = each * changed.sum(axis=1)
        return price

    @cached_property
    def _predictions(self) -> tuple[Floats, Floats, Floats]:
        predicted = self.timing.predict(self._rows, self.evidence.baseline_row)
        return predicted.mean, predicted.error, self.price(self._rows)

    def gain(self, candidate: Candidate) -> float:
        """Return its expected log speed-up: the model's, kept within what its own boots allow."""
        predicted = float(self._predictions[0][self._places[candidate.key]])
        own = self.speedup(candidate)
        return min(max(predicted, math.log(own.low)), math.log(own.high)) if own and own.low and own.high else predicted

    def gain_error(self, candidate: Candidate) -> float:
        return float(self._predictions[1][self._places[candidate.key]])

    def net_gain(self, candidate: Candidate) -> float:
        """Return its gain less the price of its changes."""
        return self.gain(candidate) - float(self._predictions[2][self._places[candidate.key]])

    def is_suspect_under_load(self, candidate: Candidate) -> bool:
        """Tell whether it is more likely than not to fail under load."""
        return self.endurance(candidate) < 1 / 2

    def may_be_noticed(self, candidate: Candidate) -> bool:
        """Tell whether its gain is one that an owner would notice, or may be a large one."""
        gain, error = self.gain(candidate), self.gain_error(candidate)
        return gain >= criteria.NOTICED_GAIN or gain + Z95 * error >= criteria.LARGE_GAIN

    # ---- What its own boots show

    def boots(self, candidate: Candidate) -> list[Trial]:
        """Return the boots that give its figures. Damaged ones count only where it has no other."""
        return self.timing.timed(candidate.measured) or [t for t in candidate.boots if t.outcome == "damaged"]

    def speedup(
        self,
        candidate: Candidate,
        other: Candidate | None = None,
        objective: Objective | None = None,
        cell: CellKey | None = None,
    ) -> Interval | None:
        """Estimate its gain over `other`. The defaults are the baseline, and the objective and cell that decide."""
        other = other or self.evidence.baseline
        objective = objective or self.timing.lead
        cell = cell or self.timing.cell
        if candidate is other:
            return Interval(1.0, 1.0, 1.0)
        if (key := (candidate.key, other.key, objective, cell)) not in self._speedups:
            found = self.timing.estimates(cell).gain(objective, self.boots(candidate), self.boots(other))
            self._speedups[key] = found.interval() if found else None
        return self._speedups[key]

    def fresh_boots(self, candidate: Candidate) -> list[Trial]:
        return [trial for trial in self.timing.timed(candidate.measured) if trial.purpose == "confirmation"]

    def looks(self, candidate: Candidate) -> int:
        """Count the fresh boots, its own and the baseline's, after which its gain has been tested."""
        own = [trial.number for trial in candidate.boots if trial.purpose == "confirmation"]
        theirs = [trial.number for trial in self.evidence.baseline.boots if trial.purpose == "confirmation"]
        return sum(number >= own[0] for number in own + theirs) if own else 0

    def boots_to_show(self, candidate: Candidate) -> float:
        """Estimate the fresh boots of both sides that it takes to show its gain, or else one that would be noticed.

        The test compares pairs of boots, and trial 0 already is one of the baseline's.
        """
        noise = self.timing.estimates().noise(self.timing.lead).variance
        pair_variance = 2 * (noise + criteria.FRESH_TEXT_ERROR**2)
        return 2 * criteria.SHOWN_AT**2 * pair_variance / max(self.gain(candidate), criteria.NOTICED_GAIN) ** 2 - 1

    def is_faster(self, candidate: Candidate) -> bool:
        """Tell whether its fresh boots show a gain over the baseline, allowing for how often the study has looked."""
        if candidate.key not in self._faster:
            self._faster[candidate.key] = bool(self.fresh_boots(candidate)) and self._passes_test(candidate)
        return self._faster[candidate.key]

    def _passes_test(self, candidate: Candidate) -> bool:
        fresh, baseline = self.fresh_boots(candidate), self.boots(self.evidence.baseline)
        if all(t.readings.disturbance for t in baseline) and not all(t.readings.disturbance for t in fresh):
            return False
        gain, shown = self.timing.fresh_gain(fresh, baseline), self.speedup(candidate)
        tail = criteria.TAILS[min(self.looks(candidate), criteria.MOST_LOOKS) - 1]
        return gain is not None and shown is not None and min(gain.interval(tail).low or 0.0, shown.low or 0.0) > 1

    # ---- Quality

    @cached_property
    def _risks(self) -> Floats:
        return self.scoring.risks(self._rows)

    def risk(self, candidate: Candidate) -> float:
        """Return the chance that its loss is beyond the limit. A whole pass of a suite without noise settles that."""
        scoring, loss = self.scoring, self.scoring.loss(candidate)
        if candidate is self.evidence.reference:
            return 0.0
        against_plain = scoring.standard is self.evidence.reference
        if loss and against_plain and scoring.has_passed(candidate) and scoring.is_deterministic:
            return float(loss.estimate > scoring.max_loss)
        return float(self._risks[self._places[candidate.key]])

    def is_acceptable(self, candidate: Candidate) -> bool:
        """Tell whether its measured loss is within the limit, and nothing else that is known says otherwise."""
        scoring, loss = self.scoring, self.scoring.loss(candidate)
        if not scoring.judges or candidate is self.evidence.reference:
            return True
        if not loss or loss.estimate > scoring.max_loss or scoring.safety_regressions(candidate):
            return False
        return self._is_proven(candidate) or self.risk(candidate) < criteria.ACCEPTABLE_RISK

    def _is_proven(self, candidate: Candidate) -> bool:
        """Tell whether the whole interval of its loss is within the limit."""
        loss = self.scoring.loss(candidate) if candidate is not self.scoring.standard else None
        return loss is not None and loss.high is not None and loss.high <= self.scoring.max_loss

    @cached_property
    def _unscorable(self) -> Floats:
        return self.scoring.unscorable.chance(self._rows)

    def is_undecided(self, candidate: Candidate) -> bool:
        """Tell whether more items of the suite could change what is decided about its quality."""
        scoring, pair = self.scoring, self.scoring.pair(candidate)
        if not scoring.judges or candidate is self.evidence.reference or scoring.safety_regressions(candidate):
            return False
        if candidate.key in self.evidence.shortfalls:
            return False
        if self.risk(candidate) > criteria.HOPELESS_RISK and (pair or scoring.divergences):
            return False
        if not scoring.has_passed(candidate):
            is_scorable = self._unscorable[self._places[candidate.key]] < criteria.HOPELESS_RISK
            return bool(is_scorable) and not is_hopeless(pair, scoring.max_loss)
        can_learn = pair is not None and scoring.passes(candidate) < criteria.MOST_PASSES
        return can_learn and not scoring.is_deterministic and not self.is_acceptable(candidate)

    @cached_property
    def needs_repair(self) -> bool:
        """Whether the baseline is clearly worse than plain settings."""
        evidence, scoring, baseline = self.evidence, self.scoring, self.evidence.baseline
        if evidence.baseline_failures or scoring.safety_regressions(baseline):
            return True
        return self.risk(baseline) > (1 / 2 if scoring.is_lossy(baseline) else criteria.HOPELESS_RISK)

    # ---- Speed and quality together

    def is_eligible(self, candidate: Candidate) -> bool:
        """Tell whether it may be recommended, now or once it has run more of the suite."""
        if candidate is self.evidence.baseline:
            return not self.needs_repair
        has_quality = self.is_acceptable(candidate) or self.is_undecided(candidate)
        return has_quality and candidate.key not in self.evidence.shortfalls

    def awaits_long_context(self, candidate: Candidate) -> bool:
        return awaits_long_context(candidate.measured, self.evidence.baseline.measured)

    def awaits_baseline(self, candidate: Candidate) -> bool:
        """Tell whether it failed on fresh requests that the baseline has yet to be booted for."""
        baseline = self.evidence.baseline
        has_been_asked = any(trial.purpose == "confirmation" for trial in baseline.boots)
        return not has_been_asked and has_unmatched_errors(self.fresh_boots(candidate), baseline.measured)

    def has_shown_its_gain(self, candidate: Candidate) -> bool:
        """Tell whether fresh boots have shown all that is asked of its speed. A repair need not be faster."""
        return self.is_faster(candidate) or (self.needs_repair and bool(self.fresh_boots(candidate)))

    def is_confirmed(self, candidate: Candidate) -> bool:
        """Tell whether it has passed every test that a `better` verdict requires: load, quality and fresh boots."""
        is_scored = not self.scoring.awaits_standard and self.scoring.has_passed(candidate)
        is_tested = candidate.soaked and not (self.awaits_long_context(candidate) or self.awaits_baseline(candidate))
        return is_tested and is_scored and self.is_acceptable(candidate) and self.has_shown_its_gain(candidate)

    @cached_property
    def _endurance(self) -> Floats:
        evidence = self.evidence
        # A soak shows broken replies reliably, but a crash that comes only now and then can spare it.
        after_soak = 1 - evidence.faults["load"].chance(self._rows)
        before_soak = evidence.survival(self._rows, passed=("boot", "checks", "capacity"))
        return np.where([candidate.soaked for candidate in evidence.sound], after_soak, before_soak)

    def endurance(self, candidate: Candidate) -> float:
        """Return the chance that it holds up under load, going by its relatives too."""
        return 1.0 if candidate is self.evidence.baseline else float(self._endurance[self._places[candidate.key]])

    @cached_property
    def contenders(self) -> list[Candidate]:
        """The eligible settings that are not expected to fail under load, in the order in which they were booted."""
        eligible = filter(self.is_eligible, self.evidence.sound)
        return [candidate for candidate in eligible if self.endurance(candidate) > 1 - criteria.HOPELESS_RISK]

    @cached_property
    def challengers(self) -> list[Candidate]:
        """The contenders that may deserve to replace the baseline, the best first."""
        rivals = [candidate for candidate in self.contenders if candidate is not self.evidence.baseline]
        if not self.needs_repair:
            rivals = [candidate for candidate in rivals if self._is_credible(candidate) or self.is_faster(candidate)]
        return sorted(rivals, key=self._standing, reverse=True)

    @cached_property
    def winner(self) -> Candidate | None:
        """The best confirmed challenger.

        The model, which pools all trials, says how many changes are worth their price. Among confirmed settings with
        no more changes than that, the speed-up that the owner is shown decides.
        """
        if not (confirmed := list(filter(self.is_confirmed, self.challengers))):
            return None
        prices = self.price(self.evidence.rows(confirmed))
        as_simple = (candidate for candidate, price in zip(confirmed, prices, strict=True) if price <= prices[0])
        return max(as_simple, key=lambda candidate: own.estimate if (own := self.speedup(candidate)) else 0.0)

    def _standing(self, candidate: Candidate) -> float:
        """Return its net gain, raised so that it wins a tie against settings that have been tested less."""
        tests = self.scoring.has_passed(candidate) + bool(self.fresh_boots(candidate))
        return self.net_gain(candidate) + criteria.TIE * tests

    def _is_credible(self, candidate: Candidate) -> bool:
        own = self.speedup(candidate)
        if own and own.estimate > 1 + criteria.NOTICED_GAIN and (own.high or 0.0) > criteria.OPEN_SPEEDUP:
            return True
        least_gain = criteria.CREDIBLE_GAIN * self.gain_error(candidate)
        # A noisy host raises the price of changes, which must not hide a gain that the owner would notice.
        is_worthwhile = self.net_gain(candidate) > 0 or self.may_be_noticed(candidate)
        return is_worthwhile and self.gain(candidate) > least_gain


_latest: list[Assessment] = []


def assess(study: Study) -> Assessment:
    """Assess a study. The schedule and then its sampler ask about the same records, so the latest answer is kept."""
    for assessment in _latest[:]:
        if all(_is_same(value, vars(assessment.source)[name]) for name, value in vars(study).items()):
            return assessment
    _latest[:] = [assessment := Assessment(study)]
    return assessment


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(operator.is_, one, other))
    return one is other
