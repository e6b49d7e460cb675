"""How long to probe a server. Every trial gets speed and checks; the rest goes only where it can change the result."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from autotune.analysis.contest import Contender, Contest
from autotune.analysis.evidence import Evidence, Standing
from autotune.models.figures import figure_of, ratio, settings_key
from autotune.models.quality import Scores, is_hopeless, paired, safety_doubts
from autotune.objectives import OBJECTIVES
from autotune.records import Item, Study, Suite, Trial
from autotune.search.budget import Budget, spent_on
from autotune.search.confirmation import leaves_room, suite_s

_CHEAP_SUITE = 0.35  # of a trial's other costs
# An early leader is soon overtaken, so a dear suite waits for this share of the budget, and longer if dearer.
_AUDITS_FROM = 0.3
# Shares of the time so far that search trials may spend on the suite: for a doubtful leader, and for the front.
_AUDIT_SHARE = 0.2
_FRONT_SHARE = 0.06
_AUDIT_RISK, _EARLY_AUDIT_RISK = 0.08, 0.35
_TIE = 0.015  # in log speed
_URGENT_RISK = 0.2
_SAFETY_RUNS = 3
# No further round begins beyond these. They are halves because the set of unsteady items grows between rounds.
_ROUNDS_PER_BOOT, _REFERENCE_ROUNDS_PER_BOOT = 1.5, 2.5
_CHEAP_PASSES = (0.07, 0.022)  # shares of the budget below which the reference makes a second pass, and a third


def shuffled(study: Study, names: tuple[str, ...]) -> list[str]:
    """One order for the whole study, so that any part of a pass is a fair sample and is paired with other parts."""
    return random.Random(study.goal.seed).sample(sorted(names), len(names))


class Race:
    """Decisions about one trial in flight, made as if it ended now."""

    def __init__(self, study: Study, trial: Trial) -> None:
        others = tuple(other for other in study.trials if other.number != trial.number)
        self._study = replace(study, trials=(*others, replace(trial, outcome="measured")))
        self._trial, self._budget = trial, Budget(self._study)
        self._contest = Contest(Evidence(self._study))
        self._evidence = self._contest.evidence
        self._standing = self._evidence.standings[settings_key(trial)]

    @property
    def _me(self) -> Contender | None:
        return self._contest.contenders.get(self._standing.key)

    @property
    def is_finalist(self) -> bool:
        """Whether this boot should be swept and soaked, if its settings have not been."""
        if self._trial.purpose == "search" or self._standing is self._evidence.baseline or not (me := self._me):
            return False
        return self._study.is_comparison or (me in self._contest.challengers and self._contest.is_acceptable(me))

    def next_items(self) -> list[str]:
        """The items to run before deciding again; none when this boot has run enough."""
        evidence, scores = self._evidence, self._standing.scores
        if not evidence.items:
            return []
        attempts = dict(zip(evidence.suite.items, scores.attempts, strict=True))
        ran = {item.name for item in self._trial.items}
        order = shuffled(self._study, evidence.items)
        if self._runs_everything and (rest := [name for name in order if name not in ran]):
            return rest
        doubts = safety_doubts(scores, evidence.reference.scores)
        lost = evidence.is_lossy(self._standing) or any(doubts.values())
        if not lost and (again := [name for name in doubts if attempts[name] < _SAFETY_RUNS]):
            return again
        if not evidence.judges_quality or not self._wants_more():
            return []
        unsteady = dict(zip(evidence.suite.items, evidence.unsteady, strict=True))
        # Some steady items take their turn too, or a close call that has so far gone one way would never show.
        steady = sorted((name for name in order if not unsteady[name]), key=attempts.__getitem__)
        again = [name for name in order if unsteady[name]] + steady[: len(steady) // 4]
        return [name for name in order if not attempts[name]] or again

    def until_hopeless(self, names: list[str], done: list[Item]) -> Iterator[str]:
        """Yield `names` until the items that the caller adds to `done` show a loss clearly beyond the limit."""
        evidence = self._evidence
        exempt = self._runs_everything or self._standing in (evidence.baseline, evidence.reference)
        for count, name in enumerate(names):
            if not exempt and count and count % 4 == 0 and self._is_hopeless(evidence.suite, done):
                return
            yield name

    def _is_hopeless(self, suite: Suite, done: list[Item]) -> bool:
        pair = paired(self._standing.scores + Scores.of_items(suite, done), self._evidence.reference.scores)
        return is_hopeless(pair, self._evidence.max_loss)

    @property
    def _runs_everything(self) -> bool:
        return not self._study.goal.racing or self._study.is_comparison

    @property
    def _rounds_here(self) -> float:
        evidence = self._evidence
        return float(Scores.of_items(evidence.suite, self._trial.items).attempts[evidence.unsteady].mean())

    @property
    def _pass_share(self) -> float:
        """Of the budget, for one pass; 0 where that would not take time that matters from the search."""
        pass_s = len(self._evidence.items) * self._budget.item_s(self._trial.speed)
        return pass_s / self._budget.total_s if pass_s > _CHEAP_SUITE * self._budget.trial_s else 0.0

    def _wants_more(self) -> bool:
        if self._trial.purpose == "search" and self._pass_share and self._budget.progress < _AUDITS_FROM:
            return False
        contest, evidence, me = self._contest, self._evidence, self._me
        if me is None:
            return False
        if self._standing is evidence.reference:
            return self._rounds_here < _REFERENCE_ROUNDS_PER_BOOT and self._reference_is_thin()
        if not contest.is_borderline(me):
            return False
        if self._standing is evidence.baseline:
            return (
                self._rounds_here < _ROUNDS_PER_BOOT
                and self._trial.purpose != "baseline"
                and not contest.is_acceptable(me)
            )
        if evidence.passes(self._standing) < 1:
            return self._trial.purpose != "search" or bool(self._trial.items) or self._deserves_suite(me)
        return self._deserves_another_pass(me)

    def _deserves_suite(self, me: Contender) -> bool:
        contest, budget = self._contest, self._budget
        if self._is_dominated(me):
            return False
        if not self._pass_share:
            return True
        searches = [trial for trial in self._study.trials if trial.purpose == "search"]
        share = spent_on(searches, "suite") / max(self._study.elapsed_s, 1e-9)
        early = budget.progress < _AUDITS_FROM + 3 * self._pass_share
        if not early and share + self._pass_share < _FRONT_SHARE:
            return True
        if not self._leads(me):
            return False
        doubtful = self._own_risk(me) > (_EARLY_AUDIT_RISK if early else _AUDIT_RISK)
        return (doubtful and share < _AUDIT_SHARE) or not leaves_room(contest, budget, 1)

    def _own_risk(self, me: Contender) -> float:
        """The chance that it does harm that no scored settings shares, and so none could have shown."""
        evidence = self._evidence
        scored = [s.settings for s in evidence.standings.values() if evidence.is_scored(s) and s is not me.standing]
        harmful = (
            evidence.loss_draws(evidence.encoding.encode([me.standing.settings, *scored])) > self._contest.tolerance
        )
        return float((harmful[:, :1] != harmful[:, 1:]).mean(axis=0).min(initial=1.0))

    def _deserves_another_pass(self, me: Contender) -> bool:
        """The reference's error is in every difference too, so passes on one side alone soon stop helping."""
        contest, budget, evidence = self._contest, self._budget, self._evidence
        if not self._leads(me):
            return False
        urgent = me.risk > _URGENT_RISK or not contest.is_acceptable(me)
        if self._trial.purpose == "search":
            return urgent and self._rounds_here < _ROUNDS_PER_BOOT and leaves_room(contest, budget, 0)
        if self._rounds_here >= 1 and evidence.rounds(self._standing) > evidence.rounds(evidence.reference) + 1.5:
            return False
        owed = max(1, 2 * (budget.planned_pairs - len(me.pairs)) - 1) if not urgent else 1
        owed_s = (owed + 0.2) * budget.trial_s * (self._trial.purpose == "confirmation")
        return budget.left_s > suite_s(contest, budget, me) + owed_s + budget.finals_s * (not me.standing.soaked)

    def _reference_is_thin(self) -> bool:
        contest, evidence, budget = self._contest, self._evidence, self._budget
        rivals = [*contest.challengers[:1], contest.contenders[evidence.baseline.key]]
        rounds = evidence.rounds(evidence.reference)
        doubtful = [c for c in rivals if contest.is_borderline(c) and evidence.rounds(c.standing) > rounds - 0.5]
        if self._trial.purpose == "repeat" and not self._trial.items and contest.doubts_reference:
            return True
        if not doubtful:
            return False
        urgent = doubtful[0].risk > _URGENT_RISK or not contest.is_acceptable(doubtful[0])
        owed = 0 if urgent else max(0, 2 * (budget.planned_pairs - len(doubtful[0].pairs)))
        cost_s = suite_s(contest, budget, contest.contenders[evidence.reference.key])
        return budget.left_s > cost_s + owed * budget.trial_s

    def _leads(self, me: Contender) -> bool:
        challengers = self._contest.challengers
        return me in challengers and me.merit > challengers[0].merit - _TIE

    def _is_dominated(self, me: Contender) -> bool:
        """Whether some scored settings is as good on every other objective, and loses nothing that this could save."""
        evidence = self._evidence
        if me in self._contest.challengers[:1]:
            return False
        least_loss = float(np.quantile(evidence.loss_draws(evidence.encoding.encode([me.standing.settings])), 0.1))
        for rival in self._contest.contenders.values():
            pair = rival.standing.pair
            if rival is me or not pair or not evidence.is_scored(rival.standing) or rival.gain < me.gain:
                continue
            sound = self._contest.is_acceptable(rival) or least_loss > evidence.max_loss
            if sound and pair.loss.estimate - pair.error <= max(least_loss, 0.0) and self._matches(rival.standing):
                return True
        return False

    def _matches(self, rival: Standing) -> bool:
        evidence = self._evidence
        for objective in set(self._study.goal.objectives) - {"quality", evidence.lead}:
            mine, theirs = (
                ratio(side.measured, evidence.baseline.measured, figure_of(objective), evidence.boot_noise)
                for side in (self._standing, rival)
            )
            if mine and (
                not theirs or (mine.estimate / theirs.estimate) ** (-1 if OBJECTIVES[objective].minimised else 1) > 1.01
            ):
                return False
        return True


def reference_passes(suite: Suite, pass_s: float, budget_s: float) -> int:
    """The reference's luck is in every comparison, so it runs a noisy suite again where that is cheap."""
    if suite.geometric or math.isinf(budget_s):
        return 1
    return 1 + sum(pass_s < share * budget_s for share in _CHEAP_PASSES)
