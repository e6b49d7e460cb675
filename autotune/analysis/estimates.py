"""The one estimate of each figure of settings that were booted, and of the gain of one settings over another.

An estimate rests on the settings' own boots. Other trials only tell how noisy boots are and how hard each conversation
is, so no assumption about the knobs enters it. The search's regressions, which do pool over knobs, give no figure that
an owner is shown for booted settings.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autotune.models import priors
from autotune.models.acceptance import FLOOR
from autotune.models.factors import Factors, Totals
from autotune.models.figures import Figure, Noise, grouped, settings_key
from autotune.models.fits import host_variance, log_gain
from autotune.models.interval import Interval
from autotune.models.memo import Floats
from autotune.models.mixed import fit_levels
from autotune.models.noise import BootNoise
from autotune.models.turns import turn_gains
from autotune.objectives import OBJECTIVES, Measure
from autotune.records import Objective, Trial
from autotune.space import PREFIX_CACHING

TAIL = 0.025  # on each side of a 95% interval


@dataclass(frozen=True)
class Gain:
    """The log of the factor by which one settings is better than another."""

    mean: float
    boots: float  # the variance of its error is that of so many boots, plus `sampling_variance`
    sampling_variance: float
    noise: BootNoise
    overruled: float | None = None  # the other estimate, where a turn's factors and measured turns disagree

    def interval(self, tail: float = TAIL) -> Interval:
        margin = self.noise.margin(self.boots, self.sampling_variance, tail)
        means = (self.mean, self.mean if self.overruled is None else self.overruled)
        return Interval(math.exp(self.mean), math.exp(min(means) - margin), math.exp(max(means) + margin))


@dataclass(frozen=True)
class Table:
    """One objective on every boot that measured it, as logs that are higher when better."""

    trials: Sequence[Trial]
    logs: Floats
    covariance: Floats  # of the errors that the sample of requests leaves, without the noise between boots

    @cached_property
    def _places(self) -> dict[int, int]:
        return {trial.number: at for at, trial in enumerate(self.trials)}

    def places(self, trials: Sequence[Trial]) -> list[int]:
        return [self._places[trial.number] for trial in trials if trial.number in self._places]

    def own_variances(self, places: Sequence[int]) -> Floats:
        """Return the sampling variance of each of these boots, without the part that all of them share."""
        block = self.covariance[np.ix_(places, places)]
        shared = block[~np.eye(len(block), dtype=bool)].min() if len(block) > 1 else 0.0
        variances: Floats = np.maximum(np.diag(block) - shared, 0.0)
        return variances


class Estimates:
    """The figures of one cell. `measured` reads an objective off a trial. See `BootNoise` for `unexplained`."""

    def __init__(
        self, factors: Factors, lead: Objective, measured: Callable[[Objective], Figure], unexplained: Noise
    ) -> None:
        self.factors, self._measured, self._unexplained = factors, measured, unexplained
        self._lead: Objective = lead if OBJECTIVES[lead].of_turn else "latency"
        self._tables: dict[Objective, Table] = {}
        self._turn_gains: dict[Measure, tuple[Floats, ...]] = {}
        self._noises: dict[Objective, BootNoise] = {}

    # ---- Each boot's figure

    def table(self, objective: Objective) -> Table:
        if objective not in self._tables:
            measure = OBJECTIVES[objective]
            self._tables[objective] = self._turn_table(measure) if measure.of_turn else self._measured_table(objective)
        return self._tables[objective]

    @cached_property
    def hit_shares(self) -> Floats:
        """Each boot's share of the cacheable tokens. One whose prompts had none goes by its settings."""
        is_on = [trial.settings.get(PREFIX_CACHING) is not False for trial in self.factors.trials]
        return np.where(np.isnan(self.factors.hit_shares), is_on, self.factors.hit_shares)

    @cached_property
    def _tokens_per_step(self) -> tuple[Floats, Floats]:
        """The log of each boot's tokens per step, from all boots of its settings, and their covariance."""
        drafting = {key: drafts for key, drafts in self.factors.drafts.items() if drafts.accepted_per_step}
        levels = fit_levels([drafts.as_group() for drafts in drafting.values()], priors.ACCEPTANCE_ON_TEXT)
        accepted = np.exp(levels.mean)
        tokens = np.maximum(1.0, 1 + accepted - FLOOR)
        membership = np.array([[settings_key(trial) == key for key in drafting] for trial in self.factors.trials])
        gradient = membership * (accepted / tokens)
        return membership @ np.log(tokens), gradient @ levels.covariance @ gradient.T

    def turn_gains(self, measure: Measure) -> tuple[Floats, ...]:
        """Return each boot's figure on the mean turn, and its derivatives in the logs of prefill and decode time."""
        if measure not in self._turn_gains:
            factors, traffic = self.factors, self.factors.traffic
            prefill_s = np.exp(factors.prefill.mean) * traffic.uncached_tokens(self.hit_shares)
            decode_s = np.exp(factors.step.mean - self._tokens_per_step[0]) * traffic.mean_reply_tokens
            self._turn_gains[measure] = turn_gains(measure, prefill_s, decode_s, traffic.mean_reply_tokens)
        return self._turn_gains[measure]

    def _turn_table(self, measure: Measure) -> Table:
        factors = self.factors
        logs, by_prefill, by_decode = self.turn_gains(measure)
        covariance = np.outer(by_prefill, by_prefill) * factors.prefill.covariance
        covariance += np.outer(by_decode, by_decode) * (factors.step.covariance + self._tokens_per_step[1])
        return Table(factors.trials, logs, covariance + np.diag([host_variance(trial) for trial in factors.trials]))

    def _measured_table(self, objective: Objective) -> Table:
        """Take each boot's figure as it was measured.

        One that follows decode speed has that speed's sampling errors. Any other has only the noise between boots.
        """
        values = [self._measured(objective)(trial) for trial in self.factors.trials]
        places = [at for at, value in enumerate(values) if value]
        logs = np.array([log_gain(objective, value) for value in values if value])
        covariance = np.zeros((len(places), len(places)))
        if OBJECTIVES[objective].follows_decode:
            covariance = self.table("speed").covariance[np.ix_(places, places)]
        return Table([self.factors.trials[at] for at in places], logs, covariance)

    def noise(self, objective: Objective) -> BootNoise:
        if objective not in self._noises:
            table = self.table(objective)
            sound = (trial for trial in table.trials if trial.outcome == "measured")
            alike = map(table.places, grouped(sound, lambda trial: (trial.host, settings_key(trial))).values())
            repeats = [(table.logs[places], table.own_variances(places)) for places in alike if len(places) > 1]
            is_timed = OBJECTIVES[objective].in_cell or OBJECTIVES[objective].follows_decode
            self._noises[objective] = BootNoise(repeats, self._unexplained if is_timed else Noise(0.0, 0))
        return self._noises[objective]

    # ---- Estimates

    def level(self, objective: Objective, trials: Sequence[Trial]) -> Interval | None:
        """Estimate the figure of one settings on the first host that measured it."""
        table = self.table(objective)
        places = table.places(trials)
        if not (places := [at for at in places if table.trials[at].host == table.trials[places[0]].host]):
            return None
        found = self._weighted(objective, places, np.ones((len(places), 1)))
        return (replace(found, mean=-found.mean) if OBJECTIVES[objective].minimised else found).interval()

    def gain(self, objective: Objective, trials: Sequence[Trial], others: Sequence[Trial]) -> Gain | None:
        """Estimate the gain of `trials` over `others`, within each host. Returns None if no host measured both."""
        table = self.table(objective)
        ours, theirs = table.places(trials), table.places(others)
        hosts = sorted({table.trials[at].host for at in ours} & {table.trials[at].host for at in theirs})
        if not hosts:
            return None
        ours, theirs = ([at for at in side if table.trials[at].host in hosts] for side in (ours, theirs))
        design = [[at in ours, *(table.trials[at].host == host for host in hosts)] for at in ours + theirs]
        found = self._weighted(objective, ours + theirs, np.array(design, dtype=float))
        if not OBJECTIVES[objective].of_turn:
            return found
        traffic_variance = self._traffic_variance(OBJECTIVES[objective], ours[0], theirs[0], found.mean)
        found = replace(found, sampling_variance=found.sampling_variance + traffic_variance)
        sides = [[at for at in side if table.trials[at].host == hosts[0]] for side in (ours, theirs)]
        measured, disagrees = self._whole_turns(OBJECTIVES[objective], found, sides, traffic_variance)
        # All figures of a turn come from the same source as the one that decides, so that they add up.
        lead = None if objective == self._lead else self.gain(self._lead, trials, others)
        if lead.overruled is not None if lead else disagrees:
            return replace(found, mean=measured, overruled=found.mean)
        return replace(found, overruled=measured) if disagrees else found

    def _weighted(self, objective: Objective, places: Sequence[int], design: Floats) -> Gain:
        """Estimate the first coefficient of `design`, by generalised least squares over the boots at `places`."""
        table, noise = self.table(objective), self.noise(objective)
        sampling = table.covariance[np.ix_(places, places)]
        weighted = np.linalg.solve(sampling + noise.variance * np.eye(len(places)), design)
        weights = np.linalg.solve(design.T @ weighted, weighted.T)[0]
        return Gain(weights @ table.logs[places], weights @ weights, weights @ sampling @ weights, noise)

    def _traffic_variance(self, measure: Measure, ours: int, theirs: int, gain: float) -> float:
        """Return the variance in a gain that comes from knowing the mean turn only by a sample of conversations."""
        traffic = self.factors.traffic
        _, by_prefill, by_decode = self.turn_gains(measure)

        def influence(at: int) -> Floats:
            uncached = traffic.prompt_tokens - self.hit_shares[at] * traffic.cacheable_tokens
            on_decode: Floats = by_decode[at] * traffic.reply_tokens / traffic.reply_tokens.sum()
            return on_decode + by_prefill[at] * uncached / uncached.sum()  # type: ignore[no-any-return]

        count = len(traffic.numbers)
        seen = float(((influence(ours) - influence(theirs)) ** 2).sum())
        return seen + ((priors.GAIN_ON_TEXT / count) ** 2 + priors.GAIN_MISFIT**2) * gain**2

    def _whole_turns(
        self, measure: Measure, gain: Gain, sides: Sequence[Sequence[int]], traffic_variance: float
    ) -> tuple[float, bool]:
        """Return the gain on the turns that both sides timed, and whether it differs from `gain` beyond chance."""
        factors = self.factors
        runs = [grouped((one for at in side for one in factors.timed[at]), _identity) for side in sides]
        if not (shared := runs[0].keys() & runs[1].keys()):
            return gain.mean, False
        reply_tokens = dict(zip(factors.traffic.numbers, factors.traffic.reply_tokens, strict=True))
        prefill_s, decode_s = np.zeros((2, 2))
        for side, by_conversation in enumerate(runs):
            for number, turns in shared:
                repeats = by_conversation[number, turns]
                prefill_s[side] += np.mean([one.ttft_s for one in repeats])
                decode_s[side] += np.mean([one.decode_s / one.tokens for one in repeats]) * reply_tokens[number]
        logs, _, by_decode = turn_gains(measure, prefill_s, decode_s, 1.0)
        measured = float(logs[0] - logs[1])
        text_variance = (np.abs(by_decode).max() * priors.DECODING_ON_TEXT.between) ** 2 / len(shared)
        variance = text_variance + traffic_variance * len(reply_tokens) / len(shared) + gain.sampling_variance
        chance = priors.DISAGREEMENT * math.sqrt(variance + gain.boots * gain.noise.variance)
        return measured, abs(measured - gain.mean) > chance


def _identity(totals: Totals) -> tuple[int, int]:
    """Tell conversations apart, and one that lost a turn from the whole one."""
    return totals.number, len(totals.turns)
