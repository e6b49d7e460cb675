"""What analysis concludes from a study. All of it is derived; none of it is stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from autotune.models.interval import Interval
from autotune.records import Objective, Outcome, Recall, Trial
from autotune.space import Settings, Value, key_of

NOTICED: tuple[Objective, ...] = ("latency", "ttft", "speed", "kv_capacity")  # the figures that every verdict gives


@dataclass(frozen=True)
class SampleSize:
    """How much measurement stands behind the estimates of one settings, on the workload and concurrency that decide."""

    boots: int = 0
    timed_turns: int = 0
    drafted_turns: int = 0  # further turns, sent in wide batches only to count accepted drafts


@dataclass(frozen=True)
class Candidate:
    """One settings, its repeats pooled."""

    trial: int  # its first measured trial, or else its first
    trials: tuple[int, ...]
    settings: Settings
    outcome: Outcome  # one failure outweighs any number of successes, except for the baseline and the reference
    # Every one that was measured, whether or not the study is after it.
    objectives: Mapping[Objective, Interval] = field(default_factory=dict)
    speedup: Interval | None = None  # over the baseline on the same host, on the deciding objective
    loss: Interval | None = None  # points of quality below the reference, on paired items
    passes: float = 0.0  # items run, in whole suites
    safety_regressions: tuple[str, ...] = ()
    shortfall: str | None = None  # what it gives up against the baseline, for which it is not recommended
    # Knobs that the server set by itself: the value that was expected, and the one that it runs.
    side_effects: Mapping[str, tuple[Value, Value]] = field(default_factory=dict)
    sample: SampleSize = SampleSize()
    rank: int | None = None  # 1 is best; settings that cannot be told apart share a rank
    boots: tuple[Trial, ...] = field(default=(), compare=False, repr=False)  # the records of `trials`

    @cached_property
    def key(self) -> str:
        return key_of(self.settings)

    @cached_property
    def measured(self) -> list[Trial]:
        return [trial for trial in self.boots if trial.outcome == "measured"]

    @property
    def soaked(self) -> bool:
        return any(trial.soaked for trial in self.measured)


@dataclass(frozen=True)
class Repair:
    """The baseline is clearly worse than plain settings."""

    loss: Interval | None
    failed_checks: tuple[str, ...]
    changes: Settings  # those of the verdict's changes that make the repair


@dataclass(frozen=True)
class TurnFigures:
    """What a person notices of one settings, on the workload and at the concurrency that decide."""

    latency_ms: float | None = None
    ttft_ms: float | None = None
    decode_tps: float | None = None
    cache_hit_rate: float | None = None
    kv_tokens: int | None = None  # the size of the KV pool, as the server reported it
    preemptions: int | None = None  # over all probes of its boots


@dataclass(frozen=True)
class LongContextFigures:
    """How far the verdict's settings were tested at long context, and the mean time of a turn there."""

    tokens: int | None
    before_ms: float | None = None
    after_ms: float | None = None
    baseline_failure: Recall | None = None  # the first step at which the baseline itself broke or lost facts


@dataclass(frozen=True)
class Capacity:
    """The most streams that meet every target; 0 if one stream misses them."""

    baseline: int
    winner: int
    most_tried: int  # a side that holds this many may hold more


@dataclass(frozen=True)
class Verdict:
    """The recommendation, with its evidence."""

    kind: Literal["better", "keep", "unconfirmed"]
    trial: int
    settings: Settings
    reason: str  # one sentence on why it is of this kind
    speedup: Interval | None = None
    fresh_boots: int = 0  # of these settings, after the search had chosen them
    loss: Interval | None = None
    passes: float = 0.0
    soaked: bool = False
    repair: Repair | None = None
    objective: Objective = "speed"  # on which `speedup` is
    before: TurnFigures = TurnFigures()  # the baseline's estimates
    after: TurnFigures = TurnFigures()
    worse: tuple[Objective, ...] = ()  # of latency, ttft and speed, those that it makes clearly worse
    fresh_turns: int = 0  # of prompts that the search never saw; 0 if it had to reuse its own
    capacity: Capacity | None = None
    # For latency, ttft, speed and kv_capacity: the factor by which it improves, so above 1 is better.
    gains: Mapping[Objective, Interval] = field(default_factory=dict)
    before_sample: SampleSize = SampleSize()
    after_sample: SampleSize = SampleSize()
    unverified: tuple[str, ...] = ()  # sentences that say what no probe has verified of these settings
    passed_over: int | None = None  # a trial that seems faster, but has a shortfall
    long_context: LongContextFigures | None = None
    settling_s: float | None = None  # of an unconfirmed verdict: the further time that is expected to settle it


Harm = Literal["crashed", "damaged", "quality", "long_context"]


@dataclass(frozen=True)
class Avoid:
    """The smallest set of values that explains some failures."""

    values: Settings
    harm: Harm
    cause: str
    trials: tuple[int, ...]
    only_with: Settings = field(default_factory=dict)  # other changes that all those trials had, so may play a part


@dataclass(frozen=True)
class WorkloadWinner:
    """The best settings in a cell that was measured, whether or not the user named it."""

    workload: str
    concurrency: int
    depth: int
    trial: int
    speedup: Interval
    lead: Interval | None = None  # ratio to the verdict's settings, where those do not win


@dataclass(frozen=True)
class CellChoice:
    """The trial to use in one cell."""

    workload: str
    concurrency: int
    depth: int
    trial: int  # 0 is the baseline
    speedup: Interval | None  # of that trial over the baseline, in this cell
    verdict_speedup: Interval | None  # of the verdict's settings over the baseline, in this cell
    unscored: int | None = None  # a trial that is clearly faster here, but has not run the suite


@dataclass(frozen=True)
class Findings:
    """All that a study concludes."""

    candidates: tuple[Candidate, ...]  # best first, failed ones last
    front: tuple[int, ...]
    verdict: Verdict | None  # None until the baseline is measured
    avoid: tuple[Avoid, ...] = ()
    winners: tuple[WorkloadWinner, ...] = ()  # empty where the verdict's settings win everywhere
    drift: Interval | None = None  # the baseline's late speed over its early speed
    blind_checks: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    cells: tuple[CellChoice, ...] = ()  # the first is the one that decides
    alarm: str | None = None  # the baseline fails most of the suite; said before the verdict
    unsteadiness: str | None = None  # the drift in words, where it matters; said with the verdict


Reading = Literal["raises", "lowers", "no measurable effect", "not tested"]


@dataclass(frozen=True)
class Effect:
    """What `values` do in place of `instead_of`. For an interaction: what they do together beyond their own effects."""

    values: Settings
    instead_of: Settings
    speed: Interval | None  # a ratio
    quality: Interval | None  # points gained
    speed_reading: Reading
    quality_reading: Reading
    trials: int
    speedup: Interval | None = None  # on the deciding objective, above 1 when better; `speed` is decode speed
    speedup_reading: Reading = "not tested"
    # For latency, ttft, speed and kv_capacity: the factor by which it improves. A missing one was not measured.
    gains: Mapping[Objective, Interval] = field(default_factory=dict)
    divergence: Interval | None = None  # teacher-forced KL that it adds, in nats


@dataclass(frozen=True)
class TokenPoint:
    tokens: int
    speedup: Interval  # over the baseline, with the other knobs at the baseline's values
    measured: bool  # False if predicted


@dataclass(frozen=True)
class TokenCurve:
    """One speculative method's speed-up at each token count."""

    method: str
    points: tuple[TokenPoint, ...]
    acceptance: tuple[float, ...]  # by position
    drafted_tokens: int = 0  # that the acceptance rests on


@dataclass(frozen=True)
class Sensitivity:
    """What each knob does."""

    effects: tuple[Effect, ...] = ()  # each value of each knob against the baseline's
    interactions: tuple[Effect, ...] = ()  # only those that matter
    contributions: tuple[Effect, ...] = ()  # each of the winner's changes, given its others
    curves: tuple[TokenCurve, ...] = ()
