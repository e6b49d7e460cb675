"""Chooses the timings that count, and builds from them the estimates and the search's models of each cell."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from autotune.analysis import criteria
from autotune.analysis.estimates import Estimates, Gain
from autotune.analysis.evidence import Evidence
from autotune.cells import CellKey, speed_in
from autotune.models import priors
from autotune.models.factors import Factors
from autotune.models.figures import Figure, grouped, settings_key
from autotune.models.fits import observations
from autotune.models.memo import Ints
from autotune.models.prediction import Prediction
from autotune.models.regression import Fit
from autotune.models.turns import TurnModel
from autotune.objectives import OBJECTIVES
from autotune.records import Objective, Trial
from autotune.space import PREFIX_CACHING

# Predicts each row's log gain over one anchor row, whether or not it was booted.
Predictor = Callable[[Ints, Ints], Prediction]


def replaced_timings(trials: Sequence[Trial]) -> set[int]:
    """Return the trials that a busy host slowed, where a calm boot of the same kind can take their place.

    A busy host can only slow a boot. So one that beat every calm boot stays, and shows how much boots differ.
    """

    def takes_the_place(calm: Trial, trial: Trial) -> bool:
        is_alike = calm.host == trial.host and settings_key(calm) == settings_key(trial)
        is_as_fresh = calm.purpose == "confirmation" or trial.purpose != "confirmation"
        return is_alike and is_as_fresh and (calm.speed or 0.0) >= (trial.speed or 0.0)

    calm = [trial for trial in trials if not trial.readings.disturbance]
    disturbed = [trial for trial in trials if trial.readings.disturbance]
    return {trial.number for trial in disturbed if any(takes_the_place(other, trial) for other in calm)}


class Timing:
    """The speed figures of a study. A `cell` of None is the one that decides."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._goal = evidence, evidence.study.goal
        replaced = replaced_timings(evidence.measured)
        self.trials = [trial for trial in evidence.measured if trial.number not in replaced]
        self._numbers = {trial.number for trial in self.trials}
        self.cell: CellKey = evidence.measured[0].speeds[0].cell
        self.lead: Objective = self._goal.lead
        # Some objectives have no figure in a single cell, and there the time of a turn stands in for them.
        self.cell_lead: Objective = self.lead if OBJECTIVES[self.lead].in_cell else "latency"
        self._factors: dict[CellKey, Factors] = {}
        self._estimates: dict[CellKey, Estimates] = {}

    def timed(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return those of `trials` whose timings count."""
        return [trial for trial in trials if trial.number in self._numbers]

    def measured(self, objective: Objective, cell: CellKey | None = None) -> Figure:
        """Return a reader of the objective as each trial measured it."""
        measure = OBJECTIVES[objective]
        if cell in (None, self.cell) or measure.in_cell is None:
            return lambda trial: measure.read(trial, self._goal)
        in_cell = measure.in_cell
        return lambda trial: in_cell(speed) if cell and (speed := speed_in(trial, cell)) else None

    @cached_property
    def uncached(self) -> list[Trial]:
        """Turns that were timed with a new cache salt for each request, each as a boot without prefix caching."""
        return [
            Trial(-1 - trial.number, {**trial.settings, PREFIX_CACHING: False}, "repeat", trial.host, speeds=(speed,))
            for trial in self.trials
            if (speed := trial.uncached)
        ]

    def factors(self, cell: CellKey | None = None) -> Factors:
        if (cell := cell or self.cell) not in self._factors:
            damaged = [trial for trial in self._evidence.finished if trial.outcome == "damaged"]
            self._factors[cell] = Factors([*self.trials, *damaged, *self.uncached], cell)
        return self._factors[cell]

    # ---- Estimates of settings that were booted

    def estimates(self, cell: CellKey | None = None) -> Estimates:
        if (cell := cell or self.cell) not in self._estimates:
            self._estimates[cell] = self._estimates_from(self.factors(cell), cell)
        return self._estimates[cell]

    def _estimates_from(self, factors: Factors, cell: CellKey) -> Estimates:
        return Estimates(factors, self.lead, partial(self.measured, cell=cell), self.turns.boot_noise)

    def fresh_gain(self, fresh: Sequence[Trial], baseline: Sequence[Trial]) -> Gain | None:
        """Estimate a finalist's gain from its `fresh` boots, without the boots and the text that chose it."""
        key = settings_key(fresh[0])
        earlier = [trial for trial in self.trials if settings_key(trial) == key and trial.purpose != "confirmation"]
        seen = {s.conversation or 0 for t in earlier for speed in (t.speeds[0], *t.further) for s in speed.samples}
        numbers = {trial.number for trial in earlier}
        factors = Factors([trial for trial in self.trials if trial.number not in numbers], self.cell, {key: seen})
        found = self._estimates_from(factors, self.cell).gain(self.lead, fresh, baseline)
        return found and replace(found, noise=self.estimates().noise(self.lead))

    # ---- Predictions for any settings

    @cached_property
    def turns(self) -> TurnModel:
        return self._turn_model(self.cell)

    def _turn_model(self, cell: CellKey) -> TurnModel:
        factors = self.factors(cell)
        latency = self.measured("latency", cell)
        places = self._fitted(factors.trials, lambda at: -(latency(factors.trials[at]) or math.inf))
        return TurnModel(self._evidence.encoding, factors, places)

    def _fitted(self, trials: Sequence[Trial], score: Callable[[int], float]) -> list[int]:
        """Return the places of the trials that a regression takes: all sound ones, or else the best and the latest."""
        places = [at for at, trial in enumerate(trials) if trial.number in self._numbers]
        if len(places) <= criteria.MOST_TRIALS:
            return places
        firsts = [here[0] for here in grouped(places, lambda at: trials[at].host).values()]
        half = criteria.MOST_TRIALS // 2
        return sorted({*firsts, *sorted(places, key=score)[-half:], *places[-half:]})

    def predictor(self, objective: Objective, cell: CellKey | None = None) -> Predictor | None:
        """Return the search's model of an objective, or None if no sound trial measured it."""
        measure = OBJECTIVES[objective]
        if not self.timed(self.factors(cell).trials):
            return None
        if measure.of_turn:
            return partial((self._turn_model(cell) if cell else self.turns).predict, measure)
        table = self.estimates(cell).table(objective)
        if not (places := self._fitted(table.trials, table.logs.__getitem__)):
            return None
        trials, encoding = [table.trials[at] for at in places], self._evidence.encoding
        seen = observations(encoding, trials, table.logs[places].tolist(), table.own_variances(places).tolist())
        fit = Fit(encoding, seen, priors.WHOLE_FIGURE, self.turns.shapes() if measure.follows_decode else ())
        return lambda rows, anchor: Prediction.normal(*fit.against(rows, anchor))

    @cached_property
    def predict(self) -> Predictor:
        """The search's model of the objective that decides."""
        found = self.predictor(self.lead)
        assert found, "the baseline has measured the objective that decides"
        return found
