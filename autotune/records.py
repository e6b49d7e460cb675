"""What a study stores. These records are the stored format, so any change but a new field needs a migration.

Nothing here holds a secret's value, and what was not measured is None, never 0.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from autotune.launch import Launch
from autotune.space import PREFIX_CACHING, RECIPE, Settings, Space, Value, holds

Outcome = Literal["measured", "damaged", "crashed", "interrupted"]
# Why a trial was booted. A `reference` has plain settings. The verdict's speed-up pools all boots of the same
# settings, and the fresh `confirmation` boots decide its test.
Purpose = Literal["baseline", "reference", "search", "repeat", "confirmation", "try"]
State = Literal["running", "interrupted", "finished"]
Objective = str  # a key of `objectives.OBJECTIVES`
Sampler = Literal["default", "tpe", "nsga2", "random", "grid"]
# The failures that decisions tell apart: replies that break only while requests overlap, and a fault of autotune's own.
FailureKind = Literal["other", "overlap", "own"]
LauncherName = Literal["docker", "process", "sparkrun"]

LOCAL = "local"
# Raised whenever the probes' prompts or sampling change. Timings and scores compare only within one revision.
PROBE_REVISION = 4


def host_name(host: str) -> str:
    """As a message calls it."""
    return "this machine" if host == LOCAL else host


@dataclass(frozen=True)
class Source:
    """A recipe's text, complete enough to render after its file is gone. Secrets in it are `${NAME}` references."""

    origin: str  # absolute path, URL or @registry/name
    text: str
    folder: str | None = None  # where mods are looked up
    includes: Mapping[str, str] = field(default_factory=dict)  # text of each other file that it uses, by reference
    placeholders: Mapping[str, Value] = field(default_factory=dict)  # values supplied with --set
    form: str = "recipe"  # or which other kind of source it is, such as compose or container
    service: str | None = None  # which server, in a file that holds several
    # What it starts, with no knob set. A container has this and no text; a recipe is a template, and has only its text.
    launch: Launch | None = None
    config_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of the server's --config file, by path


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a checkpoint without loading it."""

    config: Mapping[str, Any] | None = None  # config.json
    files: tuple[str, ...] = ()  # names of the files in its folder or repository
    gguf: Mapping[str, Any] | None = None  # the single values in a GGUF file's header; None if it was not read
    size_bytes: int | None = None  # of its weights


@dataclass(frozen=True)
class Usage:
    """What a server's program said of itself when it was asked for its flags."""

    flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # each spelling -> its choices, if it lists any
    defaults: Mapping[str, str] = field(default_factory=dict)  # by flag, for the few that differ between versions


@dataclass(frozen=True)
class Pins:
    """What names resolved to on one host, held for the whole study."""

    images: Mapping[str, str] = field(default_factory=dict)  # reference -> image id
    revisions: Mapping[str, str] = field(default_factory=dict)  # model -> commit
    machine: Mapping[str, str] = field(default_factory=dict)  # GPU, driver, architecture and the like
    contents: Mapping[str, str] = field(default_factory=dict)  # a mod, or an engine on the host -> its files' digest


@dataclass(frozen=True)
class Turn:
    """One recorded request, stored as what it adds to the one before it."""

    fields: Mapping[str, Any]  # of the body, where they differ from the turn before; None removes one
    keep: int = 0  # messages at the start of the turn before that this one repeats
    messages: tuple[Any, ...] = ()  # those that follow them, in the recording's own protocol
    reply_tokens: int | None = None
    timed: bool = True  # False if it only fills the cache, as earlier turns did
    origin: str | None = None  # its place in the owner's file, such as "line 57"


@dataclass(frozen=True)
class Conversation:
    """One of the user's own prompts, as chat messages."""

    messages: tuple[Mapping[str, Any], ...]
    expected: Mapping[str, Any] | None = None  # how a reply is scored, in a suite
    name: str | None = None
    max_tokens: int | None = None
    protocol: str = "chat"  # of `turns`: chat, responses or messages
    turns: tuple[Turn, ...] = ()  # of recorded traffic, in place of `messages`


@dataclass(frozen=True)
class Workload:
    """Prompts on which speed is measured. An empty or missing value leaves the choice to the probe."""

    name: str
    concurrency: tuple[int, ...] = ()
    depth: tuple[int, ...] = ()
    prompt_tokens: int | None = None
    max_tokens: int | None = None
    time_cap_s: float | None = None
    prompts: tuple[Conversation, ...] = ()  # the user's own; empty for a shipped workload
    about: tuple[str, ...] = ()  # sentences that describe the user's file, with none of its text
    usual_concurrency: int | None = None  # of a recording; it holds where `concurrency` is empty
    file: str | None = None  # the name of the file that `prompts` came from, without its folder
    longest_prompt_tokens: int | None = None  # of the whole recording, and not only of the sample in `prompts`
    has_images: bool = False  # likewise
    images: Mapping[str, str] = field(default_factory=dict)  # the data of each, by the digest that `prompts` refer to


@dataclass(frozen=True)
class ProbeOptions:
    """What each trial is measured with."""

    workloads: tuple[Workload, ...] = (Workload("mixed"),)
    quality: str = "auto"  # auto, tools, fidelity, none, or the name of the file that `own_items` came from
    own_items: tuple[Conversation, ...] = ()
    quick: bool = False
    stall_timeout_s: float = 120.0
    temperature: float | None = None  # of the speed probe; None leaves it to the request, or else to the server


@dataclass(frozen=True)
class LaunchOptions:
    """Where and how each trial's server is started."""

    launcher: LauncherName = "docker"
    hosts: tuple[str, ...] = (LOCAL,)
    boot_timeout_s: float | None = None  # None waits while the log grows; only real progress outlasts a number
    memory_floor_gib: float = 2.0
    untrusted: bool = False
    pause: tuple[str, ...] = ()  # the owner's containers, stopped for the study and started again at its end
    on_end: str | None = None  # a shell command of the owner's

    @property
    def heads(self) -> tuple[str, ...]:
        """The hosts that each run trials of their own. Under sparkrun the others are the first one's workers."""
        return self.hosts[:1] if self.launcher == "sparkrun" else self.hosts


@dataclass(frozen=True)
class Target:
    """A limit that the owner promises to others, such as p90 TTFT under 2 s."""

    figure: Literal["ttft", "latency", "decode"]
    limit: float  # the most milliseconds; for `decode`, the fewest tokens/s of a stream
    percent: int | None = None  # 50, 90 or 99; None for `decode`


@dataclass(frozen=True)
class Goal:
    """What the search is after, and what it may spend."""

    budget_s: float | None = None
    trials: int | None = None
    objectives: tuple[Objective, ...] = ("speed", "quality")
    max_loss: float | None = None  # None takes the suite's own
    sampler: Sampler = "default"
    racing: bool = True
    seed: int = 0
    lead: Objective = "speed"  # the objective that decides
    targets: tuple[Target, ...] = ()
    until: float | None = None  # the moment by which the host is its owner's again, in seconds of the epoch
    handback_s: float = 0.0  # kept free before `until`, for the owner's server to start


@dataclass(frozen=True)
class Sample:
    """One timed request."""

    prompt: str  # an id that is the same in every trial
    decode_tps: float | None
    part: str = ""  # which workload of a blend it belongs to
    prefill_tps: float | None = None
    ttft_ms: float | None = None
    latency_ms: float | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    ttfr_ms: float | None = None  # arena: to the first chunk, even an empty one
    peak_tps: float | None = None  # arena: the most tokens in any one second
    conversation: int | None = None  # its number in the workload; turns of one conversation are correlated
    steps: float | None = None  # forward passes that wrote the reply; None where the engine's counters do not tell


@dataclass(frozen=True)
class Flaw:
    """A reply that is visibly broken."""

    prompt: str
    kind: str  # a phrase that completes "replies ...", alike for replies that are broken alike
    reply: str | None = None  # its telling part; never kept for the owner's own prompts
    natural: bool = False  # a sound model does this at times too, so only a clearly higher rate counts


@dataclass(frozen=True)
class Ending:
    """How the server dealt with one timed request, whether or not it gave a sample."""

    prompt: str  # as in `Sample`: the same id means the same request, in every trial and cell of the workload
    result: Literal["served", "refused", "too_long", "failed"]  # "refused" is HTTP 400, 413 or 422
    status: int | None = None  # of HTTP; an error inside a stream has 200, and a failed connection None
    finish: str | None = None  # the server's finish reason; "length" wherever the reply reached its limit
    completion_tokens: int | None = None
    answered: bool = False  # the reply held an answer or a tool call, and not only thinking


@dataclass(frozen=True)
class Problem:
    """One reason why requests gave no speed, or were not sent as they were meant to be."""

    kind: Literal["refused", "too_long", "failed", "broken", "untimed", "converted", "other"]
    text: str
    count: int = 0  # of requests; 0 if it concerns the whole cell
    named: tuple[str, ...] = ()  # where the owner finds these requests in their own file


@dataclass(frozen=True)
class Speed:
    """One workload at one concurrency and depth. Figures are geometric means that weigh a blend's parts equally."""

    workload: str
    concurrency: int
    depth: int
    samples: tuple[Sample, ...]
    batch_tps: tuple[float, ...] = ()  # decode of all streams together, one for each batch
    acceptance: tuple[float, ...] = ()  # share of drafts accepted up to each position; empty if the engine gives none
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    cache_hit_rate: float | None = None
    errors: tuple[Problem, ...] = ()
    batch_prefill_tps: tuple[float, ...] = ()  # arena: all streams together, one for each batch
    batch_peak_tps: tuple[float, ...] = ()  # arena: likewise
    replies: int = 0  # that came back and were judged
    flaws: tuple[Flaw, ...] = ()
    # The study's usual reply tokens, by part. Latency is taken at these, so that saying less gains nothing.
    reply_lengths: Mapping[str, float] = field(default_factory=dict)
    endings: tuple[Ending, ...] = ()  # one for each timed request that ended
    cut: bool = False  # a batch ran into its time limit, and gave no samples
    preemptions: int | None = None  # requests that the engine put back in its queue because the KV pool was full

    @property
    def latency_ms(self) -> float | None:
        return statistics.fmean(turns_ms) if (turns_ms := self.turns_ms) else None

    @property
    def turns_ms(self) -> list[float]:
        """The time of each turn, at the study's reply lengths, or else at its own; empty if a part was not timed."""
        turns_ms: list[float] = []
        for part in dict.fromkeys(sample.part for sample in self.samples):
            samples = [sample for sample in self.samples if sample.part == part]
            timed = [(s.completion_tokens or 1, s.decode_tps) for s in samples if s.decode_tps]
            if not timed:
                return []
            own_tokens = sum(tokens for tokens, _ in timed)
            token_ms = 1000 * sum(tokens / rate for tokens, rate in timed) / own_tokens
            own_length = own_tokens / len(timed)
            length = self.reply_lengths.get(part, own_length)
            for sample in samples:
                if sample.ttft_ms is None:
                    continue
                # A reply that could not be timed is taken to be a usual one, so that its first token still counts.
                own_ms = 1000 * (sample.completion_tokens or 1) / sample.decode_tps if sample.decode_tps else None
                decode_ms = token_ms * own_length if own_ms is None else own_ms
                turns_ms.append(sample.ttft_ms + decode_ms * max(0.0, length - 1) / own_length)
        return turns_ms

    @property
    def decode_tps(self) -> float | None:
        return self._blend(lambda sample: sample.decode_tps)

    @property
    def cell(self) -> tuple[str, int, int]:
        return self.workload, self.concurrency, self.depth

    @property
    def prefill_tps(self) -> float | None:
        return self._blend(lambda sample: sample.prefill_tps)

    @property
    def ttft_ms(self) -> float | None:
        return self._blend(lambda sample: sample.ttft_ms)

    @property
    def total_tps(self) -> float | None:
        return _geometric_mean(self.batch_tps)

    def _blend(self, figure: Callable[[Sample], float | None]) -> float | None:
        parts = dict.fromkeys(sample.part for sample in self.samples)
        return _geometric_mean(_geometric_mean(figure(s) for s in self.samples if s.part == part) for part in parts)


def _geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


@dataclass(frozen=True)
class Check:
    """A quick test. `passed` is None where it does not apply; a failure has already been repeated."""

    name: str
    passed: bool | None
    detail: str = ""
    reply: str | None = None  # the offending reply
    shaky: bool = False  # it passed only some of its tries, so as a reference it is blind
    # True if every reply was served and unbroken, whether right or wrong; False if none was; otherwise None.
    intact: bool | None = None


@dataclass(frozen=True)
class Recall:
    """Questions about facts that stand in a prompt of one length."""

    tokens: int
    missed: int = 0  # questions that did not get the right answer
    broken: bool = False  # two requests or more ended in an error or a broken reply
    detail: str = ""  # what went wrong


@dataclass(frozen=True)
class LongContext:
    """Recall in ever longer prompts, and timed turns that follow the longest one that was served intact."""

    steps: tuple[Recall, ...]
    turns: tuple[Sample, ...] = ()
    short_turn: Sample | None = None  # a turn of the same kind with almost no context
    reply_tokens: int = 0  # the limit on each timed reply, at which their times are compared

    @property
    def tokens(self) -> int | None:
        """The longest prompt that was served intact."""
        return max((step.tokens for step in self.steps if not step.broken), default=None)


@dataclass(frozen=True)
class Divergence:
    """How far a trial's token probabilities lie from the reference's, over teacher-forced text."""

    kl: float | None  # the mean, in nats; of the reference itself, between two readings; None if nothing compares
    positions: int
    error: float | None = None  # the standard error of `kl`
    same_top: float | None = None  # the share of positions whose likeliest token is the reference's
    method: str = ""  # how the engine was asked; readings by different methods do not compare
    packed: str = ""  # the probabilities themselves, kept only while other trials may be read against them


@dataclass(frozen=True)
class Suite:
    """The scored items that a study's trials share. `none` has no items."""

    name: str
    items: tuple[str, ...]
    max_loss: float = 3.0
    geometric: bool = False  # quality is the geometric mean of the items' scores, not the arithmetic one
    safety_critical: tuple[str, ...] = ()
    blind_spot: str = ""  # what it cannot see, as a sentence for reports

    def pool(self, scores: Iterable[float]) -> float | None:
        """Quality, 0-100, from one score for each item."""
        if not (values := list(scores)):
            return None
        if not self.geometric:
            return statistics.fmean(values)
        return min(100.0, statistics.geometric_mean(max(value, 1e-9) for value in values))


@dataclass(frozen=True)
class Item:
    """One run of one item of a suite. A trial that makes several passes holds several with one name."""

    name: str
    score: float | None  # 0-100; None if the server gave nothing that can be scored
    category: str | None = None
    difficulty: int | None = None
    detail: str = ""
    turn_ms: tuple[float, ...] = ()
    packed: str = ""  # fidelity: the token probabilities, as in `Divergence`
    variant: int = 0  # the same task, asked a little otherwise


@dataclass(frozen=True)
class Boot:
    """What a server said of itself once it was ready."""

    seconds: float
    phases_s: Mapping[str, float] = field(default_factory=dict)
    version: str | None = None
    context_tokens: int | None = None
    kv_capacity_tokens: int | None = None
    resolved: Settings = field(default_factory=dict)  # knobs as the server resolved them
    no_effect: Mapping[str, str] = field(default_factory=dict)  # knob -> how we know that it did nothing
    seats: int | None = None  # the most requests that it runs at once
    drafts_by_batch_size: bool = False  # if so, acceptance in a wide batch says nothing of one stream


@dataclass(frozen=True)
class HostReadings:
    """Extremes of the host over one trial."""

    peak_memory_gib: float | None = None
    max_temperature_c: float | None = None
    min_clock_mhz: float | None = None
    throttled: bool = False
    disturbance: str | None = None  # why the host, and not the settings, may have made this trial slow


@dataclass(frozen=True)
class Failure:
    """Why a trial was not measured."""

    cause: str  # one line, alike for trials that failed alike
    phase: Literal["boot", "probe"] = "boot"
    advice: str | None = None
    lines: tuple[str, ...] = ()  # the most telling lines of the log
    blames: tuple[str, ...] = ()  # knobs that the log points to, whatever the others' values; empty if it does not say
    kind: FailureKind = "other"


@dataclass(frozen=True)
class Trial:
    """One boot and its probes. `outcome` is None while it runs."""

    number: int
    settings: Settings
    purpose: Purpose
    host: str = LOCAL
    started_at: float = 0.0  # seconds on the study's clock
    ended_at: float = 0.0  # or the last sign of life; the trial's clock stands still while autotune does
    outcome: Outcome | None = None
    failure: Failure | None = None
    phase: str = "boot"  # what it is doing, or did last
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None
    host_boot_id: str | None = None  # changes when the host restarts
    boot: Boot | None = None
    readings: HostReadings = HostReadings()
    speeds: tuple[Speed, ...] = ()  # the first is the first workload at its first concurrency
    checks: tuple[Check, ...] = ()  # after a soak, the checks that followed it
    items: tuple[Item, ...] = ()
    suite: Suite | None = None  # set by the trial that chose it
    soaked: bool = False
    spent_s: Mapping[str, float] = field(default_factory=dict)  # by phase: boot, speed, sweep, checks, suite, soak
    divergence: Divergence | None = None
    soak: Speed | None = None  # the replies under the soak's load
    long_context: LongContext | None = None
    progress: tuple[int, int] | None = None  # steps of the phase that are done, and how many there are
    paused_s: float = 0.0  # for which autotune itself stood still; already left out of `ended_at` and `spent_s`
    probe_revision: int = PROBE_REVISION
    fast_loader: bool = False  # whether it asked for the image's fast weight loader in place of the recipe's own
    # Further conversations of the deciding workload, beyond those that every trial has. Some are sent in wide batches.
    further: tuple[Speed, ...] = ()
    uncached: Speed | None = None  # the deciding cell again, with a new cache salt for each request

    @property
    def cause(self) -> str | None:
        return self.failure.cause if self.failure else None

    @property
    def stage(self) -> Literal["boot", "probe"]:
        return "boot" if self.boot is None else "probe"

    @property
    def speed(self) -> float | None:
        return self.speeds[0].decode_tps if self.speeds else None


@dataclass(frozen=True)
class Finding:
    """A known cause of a slow or wrong server, with what shows it and what to do about it."""

    cause: str  # a name such as `eager`; docs/doctor.md lists them
    evidence: str
    fix: str
    set: Settings | None = None  # the knobs that make the fix, if any do


@dataclass(frozen=True)
class Lessons:
    """What an earlier study found. These are beliefs to check, and never measurements of this study."""

    study: str
    favourites: tuple[Settings, ...] = ()  # its winner, then the runners-up
    speedups: tuple[tuple[Settings, float], ...] = ()  # over its own baseline
    failed: tuple[Settings, ...] = ()


@dataclass(frozen=True)
class Study:
    """A study as it stands. Trials are in order of number, and include those in flight."""

    name: str
    space: Space
    baseline: Settings
    goal: Goal = Goal()
    plain: Settings | None = None  # 16-bit KV, no speculation, no prefix cache; None if the baseline needs no reference
    probes: ProbeOptions = ProbeOptions()
    launch: LaunchOptions = LaunchOptions()
    engine: str = ""
    sources: Mapping[str, Source] = field(default_factory=dict)  # by label; one, unless this is a comparison
    fixed: Settings = field(default_factory=dict)  # --set values of knobs outside the space
    model: str | None = None
    facts: ModelFacts = ModelFacts()
    pins: Mapping[str, Pins] = field(default_factory=dict)  # by host
    notes: tuple[str, ...] = ()  # what the user should know when reading the results
    tracking_uri: str | None = None
    uid: str = ""
    machine: str = ""  # a digest that tells which machine the host `local` was
    created_at: float = 0.0
    version: str = ""  # of autotune, when the study began
    tries: tuple[Settings, ...] = ()  # the owner's own ideas, whole and in order; they may lie outside the space
    findings: tuple[Finding, ...] = ()  # what diagnosis found in the baseline, worst first
    # Drafters that fit the model and were left out because they need a download: the flag that adds each -> its bytes.
    untried_drafters: Mapping[str, int | None] = field(default_factory=dict)
    suggestions: tuple[Settings, ...] = ()  # fixes for what diagnosis found: whole, within the space, likeliest first
    lessons: Lessons | None = None
    # The study-file keys that shaped the space: a shipped space's name, drafters, checkpoints, service.
    asked: Mapping[str, Any] = field(default_factory=dict)
    usages: Mapping[str, Usage] = field(default_factory=dict)  # by image; "" is the host's own program
    recipe_knobs: Mapping[str, Settings] = field(default_factory=dict)  # by label: where compared recipes differ
    has_fast_loader: bool = False  # the image has a safe fast weight loader, and the recipe chooses no loader
    compile_knobs: tuple[str, ...] = ()  # the knobs whose value is part of the engine's compile cache key
    cache_salt_is_exact: bool = False  # a request with a new `cache_salt` runs as it would without prefix caching
    state: State = "running"
    trials: tuple[Trial, ...] = ()

    @property
    def is_comparison(self) -> bool:
        return RECIPE in self.baseline

    @property
    def suite(self) -> Suite | None:
        return next((trial.suite for trial in self.trials if trial.suite), None)

    @property
    def max_loss(self) -> float:
        if self.goal.max_loss is not None:
            return self.goal.max_loss
        return self.suite.max_loss if self.suite else Suite.max_loss

    @property
    def reference(self) -> Trial | None:
        """The trial against which checks and quality are judged: the latest reference, or else the baseline."""
        measured = [trial for trial in self.trials if trial.outcome == "measured"]
        references = [trial for trial in measured if trial.purpose == "reference"]
        return references[-1] if references else next((t for t in measured if t.purpose == "baseline"), None)

    @property
    def as_resolved(self) -> Settings:
        """The baseline, with the server's own choice where the recipe leaves prefix caching to it.

        Stating that choice changes nothing. Where the server did not say, it is taken to be on, as it usually is.
        """
        if not holds(self.baseline, {PREFIX_CACHING: None}):
            return self.baseline
        boot = self.trials[0].boot if self.trials else None
        return {**self.baseline, PREFIX_CACHING: boot.resolved.get(PREFIX_CACHING, True) if boot else True}

    @property
    def boots(self) -> int:
        """Trials that count toward `--trials`."""
        return sum(trial.outcome != "interrupted" for trial in self.trials)

    @property
    def elapsed_s(self) -> float:
        """Time during which at least one trial ran."""
        total, reached = 0.0, float("-inf")
        for start, end in sorted((trial.started_at, trial.ended_at) for trial in self.trials):
            total += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        return total

    def source_of(self, settings: Settings) -> Source:
        return self.sources[str(settings[RECIPE])] if self.is_comparison else next(iter(self.sources.values()))
