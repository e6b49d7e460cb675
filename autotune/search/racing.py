"""Decides how long to probe a server. Every trial gets speed and checks, and more only where that can matter."""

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
from autotune.cells import CellKey, named_cells
from autotune.models.figures import settings_key
from autotune.models.interval import Z95
from autotune.models.quality import Scores, paired
from autotune.records import Item, Study, Trial
from autotune.search import policy
from autotune.search.budget import Budget
from autotune.search.confirmation import suite_s
from autotune.space import holds


def shuffled(study: Study, names: Sequence[str]) -> list[str]:
    """Put items in the study's one order, so that any part of a pass is a fair sample and is paired with others."""
    return random.Random(study.goal.seed).sample(sorted(names), len(names))


class Race:
    """Decisions about one trial in flight, made as if it ended now. `left_s` is the time that it may still take."""

    def __init__(self, study: Study, trial: Trial, budget: Budget, left_s: float) -> None:
        self._study = replace(study, trials=(*study.trials, replace(trial, outcome="measured")))
        self._trial, self.budget, self._left_s = trial, budget, left_s
        self.assessment = assessment = Assessment(self._study)
        self._evidence, self._scoring = assessment.evidence, assessment.scoring
        self._candidate = assessment.evidence.candidates[settings_key(trial)]

    @property
    def _is_sound(self) -> bool:
        return self._candidate.outcome == "measured"

    @property
    def _leads(self) -> bool:
        assessment, challengers = self.assessment, self.assessment.challengers
        if self._candidate not in challengers:
            return False
        return assessment.net_gain(self._candidate) > assessment.net_gain(challengers[0]) - criteria.TIE

    # ---- Conversations

    @property
    def may_be_best(self) -> bool:
        """Whether its interval reaches the best gain so far."""
        assessment, candidate = self.assessment, self._candidate
        if candidate not in assessment.contenders:
            return False
        best = max(assessment.contenders, key=assessment.net_gain)
        lead = assessment.timing.predict(self._evidence.rows([candidate]), self._evidence.rows([best])[0])
        return bool(lead.mean[0] + Z95 * lead.error[0] >= 0)

    def is_serious_in(self, cells: Sequence[CellKey]) -> bool:
        """Tell whether it is near the best in any of these cells, and so worth measuring in the others."""
        return self._is_sound and any(self._share_of_best(cell) >= policy.SERIOUS_RIVAL for cell in cells)

    def _share_of_best(self, cell: CellKey) -> float:
        assessment, baseline = self.assessment, self._evidence.baseline
        rivals = [c for c in self._evidence.sound if c is self._candidate or assessment.is_eligible(c)]
        speedups = {c.key: found.estimate for c in rivals if (found := speedup_in(assessment, cell, c, baseline))}
        return speedups.get(self._candidate.key, 0.0) / max(speedups.values(), default=1.0)

    @property
    def is_finalist(self) -> bool:
        """Whether this boot should be soaked and swept, if its settings have not been."""
        assessment, candidate = self.assessment, self._candidate
        if candidate is self._evidence.baseline or not self._is_sound:
            return False
        # Settings whose relatives failed under load are of use only once they have stood it themselves.
        is_suspect = assessment.is_suspect_under_load(candidate)
        if self._trial.purpose == "search":
            return is_suspect and all(assessment.gain(candidate) >= assessment.gain(c) for c in assessment.contenders)
        return self._runs_everything or is_suspect or candidate in assessment.challengers

    # ---- The suite

    @property
    def lacks_a_pass(self) -> bool:
        return not self._scoring.has_passed(self._candidate)

    def next_items(self) -> list[str]:
        """Return the items to run before deciding again, or none when this boot has run enough."""
        scoring, candidate = self._scoring, self._candidate
        if not scoring.items:
            return []
        attempts = dict(zip(scoring.suite.items, scoring.scores(candidate).attempts, strict=True))
        order = shuffled(self._study, scoring.items)
        if self._runs_everything or not self._study.goal.racing:
            ran = {item.name for item in self._trial.items}
            if rest := [name for name in order if name not in ran]:
                return rest
        is_lost = scoring.is_lossy(candidate) or scoring.safety_regressions(candidate)
        failed = [] if is_lost else scoring.safety_failures(candidate)
        if again := [name for name in failed if attempts[name] <= criteria.SAFETY_FAILURES]:
            return again
        if not scoring.judges or not self._is_sound or not self._wants_more():
            return []
        return [name for name in order if not attempts[name]] or order

    def is_lost(self, done: list[Item]) -> bool:
        """Tell whether these further items show a loss so clearly beyond the limit that the pass may stop."""
        scoring, is_anchor = self._scoring, self._candidate in (self._evidence.baseline, self._evidence.reference)
        if is_anchor or self._runs_everything or not self._study.goal.racing:
            return False
        so_far = scoring.scores(self._candidate) + Scores.of_items(scoring.suite, done)
        return is_hopeless(paired(so_far, scoring.scores(scoring.standard)), scoring.max_loss)

    @property
    def _runs_everything(self) -> bool:
        return self._study.is_comparison or self._trial.purpose == "try"

    def _wants_more(self) -> bool:
        assessment, scoring, candidate = self.assessment, self._scoring, self._candidate
        pass_s = suite_s(assessment, self.budget, candidate)
        if self._trial.purpose == "repeat" and not self._trial.items:  # it was booted for the suite, or for a calm host
            return not scoring.has_passed(candidate) or any(map(assessment.is_undecided, assessment.contenders))
        if candidate in (self._evidence.baseline, self._evidence.reference):
            return self._trial.purpose != "baseline" and not scoring.has_passed(candidate) and pass_s < self._left_s
        if self._trial.purpose == "search" and not self._trial.items:
            return self._is_worth_scoring(pass_s)
        if not scoring.has_passed(candidate):
            return assessment.is_undecided(candidate)
        # The standard's error is in every difference too, so passes on one side alone soon stop helping.
        is_ahead = scoring.passes(candidate) > scoring.passes(scoring.standard) + 1 / 2
        # A loss that is acceptable, but not safely so, is worth another pass while the server is up.
        is_close = not scoring.is_deterministic and assessment.risk(candidate) > criteria.SAFE_RISK
        is_open = is_close or assessment.is_undecided(candidate)
        return self._leads and is_open and pass_s < self._left_s and not is_ahead

    def _is_worth_scoring(self, pass_s: float) -> bool:
        """Tell whether a search trial should run the suite. With a cheap one the whole front is worth knowing."""
        if math.isinf(self.budget.total_s) or pass_s <= policy.CHEAP_SUITE * self.budget.costs.trial_s:
            return not self._is_dominated()
        return self._wins_another_cell

    @property
    def _wins_another_cell(self) -> bool:
        cells = [cell.key for cell in named_cells(self._study.probes)[1:]]
        return self.assessment.is_eligible(self._candidate) and any(self._share_of_best(cell) >= 1 for cell in cells)

    def _is_dominated(self) -> bool:
        """Tell whether some scored settings is as good on every other objective, and loses nothing that this saves."""
        assessment, scoring, candidate = self.assessment, self._scoring, self._candidate
        knobs = self._study.space.knobs
        is_only_boot = any(holds(candidate.settings, {knob.name: value}) for knob in knobs for value in knob.once)
        if candidate in assessment.challengers[:1] or self._wins_another_cell:
            return False
        if is_only_boot and not scoring.divergences:  # nothing else will give that value a figure for quality
            return False
        is_harmful = assessment.risk(candidate) > criteria.HOPELESS_RISK
        for rival in self._evidence.sound:
            pair = scoring.pair(rival)
            if rival is candidate or not pair or not scoring.is_scored(rival):
                continue
            is_lossless = assessment.is_acceptable(rival) and pair.loss.estimate <= pair.error
            if (is_lossless or is_harmful) and self._is_matched_by(rival):
                return True
        return False

    def _is_matched_by(self, rival: Candidate) -> bool:
        if self.assessment.gain(rival) < self.assessment.gain(self._candidate):
            return False
        others = set(self._study.goal.objectives) - {"quality", self.assessment.timing.lead}
        leads = (self.assessment.speedup(self._candidate, rival, objective) for objective in others)
        return all(lead is not None and math.log(lead.estimate) <= criteria.TIE for lead in leads)
