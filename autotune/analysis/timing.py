"""What a study's timings say: each trial's figures on a common footing, and beliefs about any settings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from autotune.analysis import criteria
from autotune.analysis.evidence import Evidence, measured_again
from autotune.cells import FEWEST_TO_SPLIT
from autotune.models import priors
from autotune.models.figures import CellKey, Figure, Noise, grouped, speed_in
from autotune.models.fits import log_gain, objective_model
from autotune.models.memo import Floats, Ints
from autotune.models.turns import Turns, has_factors, hides_drafting
from autotune.objectives import OBJECTIVES, lead_of
from autotune.records import Objective, Trial


class Beliefs(Protocol):
    """About one objective, for settings that may never have been booted."""

    def against(self, codes: Ints, anchor: Ints) -> tuple[Floats, Floats]:
        """Mean and standard deviation of each row's log gain over the one row `anchor`."""

    @property
    def noise_variance(self) -> float:
        """Of one more boot's figure."""

    @property
    def boot_variance(self) -> float:
        """The part of that which is the boot's, and not its requests'."""


class Timing:
    """Latency is modelled by its factors where the engine counts them, and every other figure as a whole."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._goal = evidence, evidence.study.goal
        replaced = measured_again(evidence.measured)
        self.trials = [trial for trial in evidence.measured if trial.number not in replaced]
        self._numbers = {trial.number for trial in self.trials}
        first = evidence.measured[0].speeds[0]
        self.cell: CellKey = (first.workload, first.concurrency, first.depth)
        wanted = lead_of(self._goal)
        self.lead: Objective = wanted if self.raw(wanted)(evidence.measured[0]) else "speed"
        # In a cell, streams that meet a target are no figure, and the time of a turn stands in for them.
        self.cell_lead: Objective = self.lead if OBJECTIVES[self.lead].in_cell else "latency"

    def timed(self, trials: Sequence[Trial]) -> list[Trial]:
        """Those of `trials` whose timings count."""
        return [trial for trial in trials if trial.number in self._numbers]

    def raw(self, objective: Objective, cell: CellKey | None = None) -> Figure:
        """As each trial measured it, on its own prompts."""
        measure = OBJECTIVES[objective]
        if cell is None or measure.in_cell is None:
            return lambda trial: measure.read(trial, self._goal)
        in_cell = measure.in_cell
        return lambda trial: in_cell(speed) if (speed := speed_in(trial, cell)) else None

    def figure(self, objective: Objective) -> Figure:
        """Comparable between trials, although they may have had other prompts."""
        whole, turns = self._whole(objective), self.turns if objective == "latency" else None
        return (lambda trial: turns.latency_ms(trial) or whole(trial)) if turns else whole

    def _whole(self, objective: Objective, cell: CellKey | None = None) -> Figure:
        """The owner's conversations differ in size, so a pair that had others compares only with itself."""
        raw, study = self.raw(objective, cell), self._evidence.study
        if not study.goal.lead or len(study.probes.workloads[0].prompts) < FEWEST_TO_SPLIT:
            return raw
        return lambda trial: None if trial.purpose == "confirmation" else raw(trial)

    @cached_property
    def turns(self) -> Turns | None:
        return self._turns_in(self.cell)

    def _turns_in(self, cell: CellKey) -> Turns | None:
        trials = self._fitted("latency", self.raw("latency", cell))
        if not trials or hides_drafting(self._evidence.encoding) or not all(has_factors(t, cell) for t in trials):
            return None
        return Turns(self._evidence.encoding, trials, cell)

    def _fitted(self, objective: Objective, figure: Figure) -> list[Trial]:
        gains = {trial.number: log_gain(objective, value) for trial in self.trials if (value := figure(trial))}
        trials, half = [trial for trial in self.trials if trial.number in gains], criteria.MOST_TRIALS // 2
        if len(trials) <= criteria.MOST_TRIALS:
            return trials
        firsts = [here[0] for here in grouped(trials, lambda trial: trial.host).values()]
        best = sorted(trials, key=lambda trial: -gains[trial.number])[:half]
        return list({trial.number: trial for trial in (*firsts, *best, *trials[-half:])}.values())

    def beliefs_about(self, objective: Objective, cell: CellKey | None = None) -> Beliefs | None:
        """None if no trial measured it."""
        if objective == "latency" and (turns := self._turns_in(cell) if cell else self.turns):
            return turns
        figure = self._whole(objective, cell)
        return objective_model(self._evidence.encoding, self._fitted(objective, figure), objective, figure)

    @cached_property
    def beliefs(self) -> Beliefs:
        """About the objective that decides."""
        found = self.beliefs_about(self.lead)
        assert found, "the baseline has measured the lead"
        return found

    @cached_property
    def boot_noise(self) -> Noise:
        return Noise.between_boots(self.trials, self.figure(self.lead))

    @cached_property
    def pair_noise(self) -> Noise:
        """Between boots, for an interval. Repeated boots are rare early on, so the usual noise counts as one."""
        seen = self.boot_noise if self.boot_noise.freedom else Noise(self.beliefs.boot_variance, priors.MODELLED_BOOTS)
        return Noise((seen.variance * seen.freedom + priors.BOOT_NOISE**2) / (seen.freedom + 1), seen.freedom + 1)
