"""How long to probe a server. Every trial gets speed and checks; the rest goes only where it can change the result."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from autotune.analysis import criteria
from autotune.analysis.assessment import Assessment
from autotune.analysis.cell_choices import speedup_in
from autotune.analysis.findings import Candidate
from autotune.analysis.scoring import is_hopeless
from autotune.cells import named_cells
from autotune.models.figures import CellKey, settings_key
from autotune.models.fits import log_gain
from autotune.models.quality import Scores, paired
from autotune.records import Item, Study, Trial
from autotune.search import policy
from autotune.search.budget import Budget
from autotune.search.confirmation import suite_s
from autotune.space import holds

_TEST_EVERY = 4  # items, for a pass that is clearly lost


def shuffled(study: Study, names: Sequence[str]) -> list[str]:
    """One order for the whole study, so that any part of a pass is a fair sample and is paired with other parts."""
    return random.Random(study.goal.seed).sample(sorted(names), len(names))


class Race:
    """Decisions about one trial in flight, made as if it ended now. `left_s` is the time that it may still take."""

    def __init__(self, study: Study, trial: Trial, left_s: float) -> None:
        self._study = replace(study, trials=(*study.trials, replace(trial, outcome="measured")))
        self._trial, self._budget, self._left_s = trial, Budget(self._study), left_s
        self._assessment = assessment = Assessment(self._study)
        self._evidence, self._scoring = assessment.evidence, assessment.scoring
        self._me = assessment.evidence.candidates[settings_key(trial)]

    @property
    def _is_sound(self) -> bool:
        return self._me.outcome == "measured"

    @property
    def _leads(self) -> bool:
        assessment = self._assessment
        if not self._is_sound or self._me not in assessment.challengers:
            return False
        return assessment.promise(self._me) > assessment.promise(assessment.challengers[0]) - policy.TIE

    # ---- Cells and load

    def is_serious_in(self, cells: Sequence[CellKey]) -> bool:
        """Whether it is near the best in any of these cells, and so worth measuring in the others."""
        return self._is_sound and any(self._share_of_best(cell) >= policy.SERIOUS_RIVAL for cell in cells)

    def _share_of_best(self, cell: CellKey) -> float:
        assessment, baseline = self._assessment, self._evidence.baseline
        rivals = [c for c in self._evidence.sound if c is self._me or assessment.is_running(c)]
        speedups = {c.key: found.estimate for c in rivals if (found := speedup_in(assessment, cell, c, baseline))}
        return speedups.get(self._me.key, 0.0) / max(speedups.values(), default=1.0)

    @property
    def is_finalist(self) -> bool:
        """Whether this boot should be soaked and swept, if its settings have not been."""
        if self._trial.purpose == "search" or self._me is self._evidence.baseline or not self._is_sound:
            return False
        return self._study.is_comparison or self._trial.purpose == "try" or self._me in self._assessment.challengers

    @property
    def needs_burst(self) -> bool:
        """Whether a short overlap of requests should come now, before the search builds on these settings."""
        return self._is_sound and self._assessment.frailty(self._me) > policy.BURST_FRAILTY and self._leads

    # ---- The suite

    def next_items(self) -> list[str]:
        """The items to run before deciding again; none when this boot has run enough."""
        scoring = self._scoring
        if not scoring.items:
            return []
        attempts = dict(zip(scoring.suite.items, scoring.scores(self._me).attempts, strict=True))
        ran = {item.name for item in self._trial.items}
        order = shuffled(self._study, scoring.items)
        if self._runs_everything and (rest := [name for name in order if name not in ran]):
            return rest
        lost = scoring.is_lossy(self._me) or scoring.safety_regressions(self._me)
        doubts = [] if lost else scoring.safety_doubts(self._me)
        if again := [name for name in doubts if attempts[name] <= criteria.SAFETY_FAILURES]:
            return again
        if not scoring.judges or not self._is_sound or not self._wants_more():
            return []
        unsteady = dict(zip(scoring.suite.items, scoring.unsteady, strict=True))
        steady = sorted((name for name in order if not unsteady[name]), key=attempts.__getitem__)
        again = [name for name in order if unsteady[name]] + steady[: len(steady) // policy.STEADY_TURN]
        return [name for name in order if not attempts[name]] or again

    def is_lost(self, done: list[Item]) -> bool:
        """Whether these further items show a loss so clearly beyond the limit that the pass may stop."""
        scoring = self._scoring
        is_exempt = self._runs_everything or self._me in (self._evidence.baseline, self._evidence.reference)
        if is_exempt or not done or len(done) % _TEST_EVERY:
            return False
        so_far = scoring.scores(self._me) + Scores.of_items(scoring.suite, done)
        return is_hopeless(paired(so_far, scoring.scores(scoring.standard)), scoring.max_loss)

    @property
    def _runs_everything(self) -> bool:
        return not self._study.goal.racing or self._study.is_comparison or self._trial.purpose == "try"

    @property
    def _pass_s(self) -> float:
        return len(self._scoring.items) * self._budget.item_s(self._trial.speed)

    @property
    def _is_cheap(self) -> bool:
        """Whether a pass takes no time that matters from the search."""
        return math.isinf(self._budget.total_s) or self._pass_s <= policy.CHEAP_SUITE * self._budget.trial_s

    def _wants_more(self) -> bool:
        assessment, scoring, me = self._assessment, self._scoring, self._me
        if me in (self._evidence.baseline, self._evidence.reference):
            return self._is_too_thin_to_judge_by()
        if not scoring.has_passed(me):
            # With a cheap suite the front is worth knowing, harmful settings included.
            if self._trial.purpose == "search" and not self._trial.items:
                return not self._is_dominated() if self._is_cheap else self._deserves_audit()
            return assessment.is_borderline(me) or (self._trial.purpose == "repeat" and not self._trial.items)
        if not self._leads or not assessment.is_borderline(me) or self._left_s < suite_s(assessment, self._budget, me):
            return False
        # The standard's error is in every difference too, so rounds on one side alone soon stop helping.
        ahead = scoring.rounds(me) - scoring.rounds(scoring.standard)
        is_urgent = not assessment.is_acceptable(me)
        return ahead < (2 if is_urgent else 1) and (is_urgent or self._trial.purpose != "search")

    def _deserves_audit(self) -> bool:
        """A dear suite goes to a leader if the search expects to lose more by building on it unheard than it costs."""
        at_stake_s = policy.AT_STAKE * self._assessment.risk(self._me) * self._left_s
        return (self._leads and at_stake_s > self._pass_s) or self._wins_another_cell

    @property
    def _wins_another_cell(self) -> bool:
        cells = [cell.key for cell in named_cells(self._study.probes)[1:]]
        return self._assessment.is_running(self._me) and any(self._share_of_best(cell) >= 1 for cell in cells)

    def _is_too_thin_to_judge_by(self) -> bool:
        """Whether the baseline or plain settings should catch up with a doubtful rival's rounds."""
        assessment, scoring, me = self._assessment, self._scoring, self._me
        if self._trial.purpose == "baseline" or scoring.rounds(me) >= criteria.MOST_ROUNDS:
            return False
        if self._trial.purpose == "repeat" and not self._trial.items:
            return not scoring.is_deterministic
        doubtful = [c for c in assessment.challengers[:1] if assessment.is_borderline(c) and scoring.has_passed(c)]
        behind = any(scoring.rounds(me) < scoring.rounds(rival) for rival in doubtful)
        return behind and self._left_s > suite_s(assessment, self._budget, me)

    def _is_dominated(self) -> bool:
        """Whether some scored settings is as good on every other objective, and loses nothing that this could save."""
        assessment, scoring, me = self._assessment, self._scoring, self._me
        is_only_chance = any(holds(me.settings, {k.name: value}) for k in self._study.space.knobs for value in k.once)
        if me in assessment.challengers[:1] or self._wins_another_cell or (is_only_chance and not scoring.divergences):
            return False
        is_harmful = assessment.risk(me) > criteria.HOPELESS_RISK
        for rival in self._evidence.sound:
            pair = scoring.pair(rival)
            if rival is me or not pair or not scoring.is_scored(rival) or assessment.gain(rival) < assessment.gain(me):
                continue
            is_lossless = assessment.is_acceptable(rival) and pair.loss.estimate <= pair.error
            if (is_lossless or is_harmful) and self._is_matched_by(rival):
                return True
        return False

    def _is_matched_by(self, rival: Candidate) -> bool:
        for objective in set(self._study.goal.objectives) - {"quality", self._assessment.timing.lead}:
            mine, theirs = map(self._assessment.timing.figure(objective), (self._trial, rival.measured[-1]))
            if mine and (not theirs or log_gain(objective, mine) - log_gain(objective, theirs) > policy.TIE):
                return False
        return True
