"""Which settings are in the running, in what order, and how far each is from being confirmed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.analysis.evidence import Evidence, Standing
from autotune.models.figures import figure_of, grouped, ratio, settings_key
from autotune.models.interval import Interval
from autotune.models.memo import Floats, Ints
from autotune.models.quality import is_hopeless
from autotune.records import Trial

MOST_PAIRS = 4
MOST_ROUNDS = 5
# Chances that the loss is beyond the limit: below the first a case is closed as safe, above the last as harmful.
SAFE_RISK = 0.05
_ACCEPTABLE_RISK = 0.2
_HOPELESS_RISK = 0.8
_CERTAIN_RISK = 0.95
_RISK_PRICE = 0.03  # log speed given up to avoid even odds of harm
# The suite cannot remove the last of a doubt, so each point of risk up to here costs more.
_LASTING_RISK, _LASTING_PRICE = 0.15, 0.08
_INCUMBENCY = 0.015  # log speed by which a rival must lead before a confirmation under way is abandoned
_SCORED_EDGE = 0.007  # the same, before a whole pass of the suite is spent on a rival
_CREDIBLE_GAIN = 0.6  # standard deviations
_TRIVIAL_GAIN = 1.01


@dataclass(frozen=True)
class Contender:
    standing: Standing
    gain: float  # log speed over the baseline's, by the regression
    doubt: float  # its standard deviation
    merit: float  # the gain less the price of its changes
    risk: float  # the chance that its loss is beyond the limit
    pairs: tuple[tuple[Trial, Trial], ...]  # a confirmation boot, and the baseline's next to it
    speedup: Interval | None  # from those boots alone

    @property
    def is_faster(self) -> bool:
        return self.speedup is not None and (self.speedup.low or 0.0) > 1

    @property
    def is_refuted(self) -> bool:
        """Fresh boots showed no gain, and more of them are not worth their time."""
        if not self.speedup or self.is_faster:
            return False
        trivial = len(self.pairs) >= 2 and self.speedup.estimate < _TRIVIAL_GAIN
        return trivial or len(self.pairs) >= MOST_PAIRS or (self.speedup.high or math.inf) < 1


class Contest:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence

    @cached_property
    def change_price(self) -> float:
        """Log speed that a change must earn, so that among ties the fewest changes win."""
        return float(np.clip(0.25 * math.sqrt(self.evidence.speed.noise_variance), 0.009, 0.015))

    def price(self, codes: Ints) -> Floats:
        """A method and its token count are one change, and stating what the server chose by itself is none."""
        evidence = self.evidence
        resolved = evidence.encoding.encode([evidence.study.as_resolved])
        both = np.maximum(codes, evidence.baseline_row) < evidence.encoding.absent
        price: Floats = self.change_price * ((codes != evidence.baseline_row) & (codes != resolved) & both).sum(axis=1)
        return price

    @cached_property
    def contenders(self) -> dict[str, Contender]:
        """Every settings that was measured and never failed, best merit first."""
        evidence = self.evidence
        standings = [standing for standing in evidence.standings.values() if standing.outcome == "measured"]
        codes = evidence.encoding.encode(standing.settings for standing in standings)
        gains, doubts = evidence.speed.against(codes, evidence.baseline_row)
        merits = gains - self.price(codes)
        risks = (evidence.loss_draws(codes) > self.tolerance).mean(axis=0)
        # A round of a comparison begins with the baseline; a finalist's pair ends with it.
        boots = evidence.measured[::-1] if evidence.study.is_comparison else evidence.measured
        pairs, contenders = _fresh_pairs(boots, evidence.baseline.key), {}
        for at in np.argsort(-merits, kind="stable"):
            standing = standings[at]
            own = tuple(pairs.get(standing.key, ()))
            fresh, controls = [pair[0] for pair in own], [pair[1] for pair in own]
            speedup = ratio(fresh, controls, figure_of(evidence.lead), evidence.boot_noise) if own else None
            risk = self._risk(standing, float(risks[at]))
            figures = float(gains[at]), float(doubts[at]), float(merits[at])
            contenders[standing.key] = Contender(standing, *figures, risk, own, speedup)
        return contenders

    def _risk(self, standing: Standing, believed: float) -> float:
        """A whole pass of a suite without noise leaves nothing to believe."""
        evidence, loss = self.evidence, self.evidence.loss(standing)
        if standing is evidence.reference:
            return 0.0
        if loss and evidence.passes(standing) >= 1 and evidence.is_deterministic:
            return float(loss.estimate > evidence.max_loss)
        return believed

    @property
    def tolerance(self) -> float:
        """The limit on the loss, as far as beliefs about it can be that fine."""
        return max(self.evidence.max_loss, self.evidence.suite.max_loss / 4)

    def is_acceptable(self, contender: Contender) -> bool:
        """Its own measured loss is within the limit, and its relatives' do not say otherwise."""
        evidence, standing = self.evidence, contender.standing
        if not evidence.judges_quality or standing is evidence.reference:
            return True
        if not standing.pair or not evidence.is_scored(standing) or standing.safety_regressions:
            return False
        loss = standing.pair.loss
        proven = loss.high is not None and loss.high <= evidence.max_loss
        return loss.estimate <= evidence.max_loss and (proven or contender.risk < _ACCEPTABLE_RISK)

    def is_borderline(self, contender: Contender) -> bool:
        """Whether more items could change what is decided about its quality."""
        evidence, standing = self.evidence, contender.standing
        if not evidence.judges_quality or standing is evidence.reference or standing.safety_regressions:
            return False
        if evidence.passes(standing) < 1:
            scorable = evidence.unscorable.chance(evidence.encoding.encode([standing.settings]))[0] < _HOPELESS_RISK
            return bool(scorable) and not is_hopeless(standing.pair, evidence.max_loss)
        spent = evidence.rounds(standing) >= MOST_ROUNDS or evidence.is_deterministic
        if not standing.pair or spent or contender.risk > _HOPELESS_RISK:
            return False
        loss = standing.pair.loss
        if loss.low is not None and loss.high is not None and not loss.low <= evidence.max_loss < loss.high:
            return False
        return contender.risk > SAFE_RISK or loss.estimate > evidence.max_loss

    @property
    def doubts_reference(self) -> bool:
        """Whether the fastest scored settings that are still plausible may only look poor beside one lucky pass."""
        evidence = self.evidence
        scored = (c for c in self.contenders.values() if evidence.is_scored(c.standing) and c.risk < _CERTAIN_RISK)
        best = next(scored, None)
        thin = evidence.rounds(evidence.reference) < 1.5 and not evidence.is_deterministic
        return thin and best is not None and not self.is_acceptable(best)

    def is_running(self, contender: Contender) -> bool:
        """Whether its quality is acceptable, or may yet turn out to be."""
        if contender.standing is self.evidence.baseline:
            return not self.evidence.needs_repair
        return self.is_acceptable(contender) or self.is_borderline(contender)

    def is_confirmed(self, contender: Contender) -> bool:
        evidence, standing = self.evidence, contender.standing
        whole = not evidence.awaits_reference and (not evidence.judges_quality or evidence.passes(standing) >= 1)
        earned = contender.is_faster or (evidence.needs_repair and bool(contender.pairs))
        return earned and whole and standing.soaked and self.is_acceptable(contender)

    @cached_property
    def challengers(self) -> list[Contender]:
        """Those that may deserve to replace the baseline, the most promising first."""
        evidence = self.evidence
        rivals = [c for c in self.contenders.values() if c.standing is not evidence.baseline and self.is_running(c)]
        if not evidence.needs_repair:
            # Each attempt is a chance of a false `better`, so after a failed one only a clear leader gets another.
            refuted = [c for c in rivals if c.is_refuted]
            bar, deviations = max([0.0] + [c.merit for c in refuted]), _CREDIBLE_GAIN + 2 * len(refuted)
            rivals = [
                c for c in rivals if not c.is_refuted and (c.pairs or (c.merit > bar and c.gain > deviations * c.doubt))
            ]
        return sorted(rivals, key=self._promise, reverse=True)

    def _promise(self, contender: Contender) -> float:
        under_way = any(trial.purpose == "confirmation" for trial in contender.standing.trials)
        # A large gain is worth a longer shot.
        price = max(_RISK_PRICE, 0.1 * contender.merit)
        caution = price * contender.risk / (1.02 - contender.risk) + _LASTING_PRICE * min(contender.risk, _LASTING_RISK)
        scored = self.evidence.passes(contender.standing) >= 1
        return contender.merit + _INCUMBENCY * under_way + _SCORED_EDGE * scored - caution


def _fresh_pairs(measured: Sequence[Trial], baseline_key: str) -> dict[str, list[tuple[Trial, Trial]]]:
    """Each confirmation boot with the next confirmation boot of the baseline on its host, by settings."""
    pairs: dict[str, list[tuple[Trial, Trial]]] = {}
    for boots in grouped((t for t in measured if t.purpose == "confirmation"), lambda trial: trial.host).values():
        waiting: dict[str, Trial] = {}
        for trial in boots:
            if settings_key(trial) != baseline_key:
                waiting[settings_key(trial)] = trial
                continue
            for key, fresh in waiting.items():
                pairs.setdefault(key, []).append((fresh, trial))
            waiting = {}
    return pairs
