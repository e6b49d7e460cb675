"""A simulated serving machine behind the study's seams, on a virtual clock.

Unlike a Spark it has llama.cpp-like knobs, peaked scales, heavy-tailed noise, pass-or-fail items, no acceptance
by position and often no counters, so it shows whether the search leans on the shape of any one simulator.
"""

import math
import random
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from autotune.errors import ServerDied
from autotune.records import (
    LOCAL,
    Boot,
    Check,
    Divergence,
    Failure,
    Flaw,
    Goal,
    HostReadings,
    Item,
    LaunchOptions,
    ProbeOptions,
    Problem,
    Sample,
    Speed,
    Study,
    Suite,
    Trial,
    Workload,
)
from autotune.search import Ask, Proposal, propose
from autotune.search.samplers import next_settings
from autotune.space import METHOD, TOKENS, Knob, Space, holds
from autotune.store import Store
from autotune.study.loop import run_trials
from autotune.trial.examine import examine

SPACE = Space(
    (
        Knob("--threads", (4, 6, 8, 12, 16)),
        Knob("weights", ("q8", "q6", "q4")),
        Knob("keys", ("f16", "q8", "q4")),
        Knob("--fused", (False, True)),
        Knob("env.PINNED", (0, 1)),
        Knob(METHOD, ("none", "lookup", "draft")),
        Knob(TOKENS, (2, 4, 8, 16), (METHOD, "lookup")),
        Knob(TOKENS, (1, 2, 3, 4, 6, 8), (METHOD, "draft")),
    )
)
BASELINE = {"--threads": 4, "weights": "q8", "keys": "f16", "--fused": False, "env.PINNED": 0, METHOD: "none"}
GRADED = Suite("graded", tuple(f"item{index}" for index in range(80)), safety_critical=("item0",))
EXACT = Suite("exact", tuple(f"text{index}" for index in range(12)), max_loss=1.0, geometric=True)
NO_SUITE = Suite("none", ())
CHAT = Workload("chat")
PREFILL_TPS, REPLY_TOKENS = 4000, 200


@dataclass
class World:
    """The truth. Each rule is a part of some settings, and applies to all settings that hold it."""

    space: Space = SPACE
    baseline: dict = field(default_factory=lambda: dict(BASELINE))
    gains: list = field(default_factory=list)  # (part, ratio)
    yields: list = field(default_factory=list)  # (part, tokens per step)
    prefill_gains: list = field(default_factory=list)  # (part, ratio)
    lengths: list = field(default_factory=list)  # (part, ratio of reply tokens)
    no_hits: list = field(default_factory=list)  # silently get no cache hits
    corrupts: list = field(default_factory=list)  # (part, share of replies that are broken while requests overlap)
    disturbed: tuple = ()  # numbers of the boots during which another program takes half of the host
    busy_gains: list = field(default_factory=list)  # (part, further ratio with several streams)
    memory: list = field(default_factory=list)  # (part, ratio)
    losses: list = field(default_factory=list)  # (part, points)
    crashes: list = field(default_factory=list)
    garbles: list = field(default_factory=list)  # fail a check
    wears: list = field(default_factory=list)  # fail a check, but only after a soak
    unsafe: list = field(default_factory=list)  # fail the safety-critical item
    unscorable: list = field(default_factory=list)
    mute: list = field(default_factory=list)  # give no valid speed sample
    reading: Callable = lambda settings: None  # teacher-forced divergence
    counters: bool = False  # whether the engine counts steps and cached tokens
    turns: int = 1  # of a conversation, each on top of the last
    prompt_tokens: int = 100
    text_noise: float = 0.0  # belongs to the settings and the conversation, so a fresh boot repeats it
    workload: Workload = CHAT
    suite: Suite = GRADED
    boot_noise: float = 0.02
    request_noise: float = 0.08
    drift_per_hour: float = 0.0
    host_speeds: dict = field(default_factory=lambda: {LOCAL: 1.0})
    boot_s: float = 120.0
    seats: int = 8
    drafts_when_wide: bool = True  # some engines stop drafting in a batch of several streams
    loader_fails: bool = False
    seed: int = 0

    def speed(self, settings):
        return 40 * _product(self.gains + self.yields, settings)

    def turn_tokens(self, settings):
        """Each turn's prompt, and how much of it is cached."""
        hits = settings.get("prefix_caching") is not False and not _any(self.no_hits, settings)
        prompts = [self.prompt_tokens + 50 * turn for turn in range(self.turns)]
        return list(zip(prompts, [before * hits for before in [0, *prompts]], strict=False))

    def prefill_s(self, settings, tokens):
        return tokens / PREFILL_TPS / _product(self.prefill_gains, settings)

    def latency(self, settings):
        uncached = sum(prompt - cached for prompt, cached in self.turn_tokens(settings)) / self.turns
        return self.prefill_s(settings, uncached) + REPLY_TOKENS / self.speed(settings)

    def loss(self, settings):
        return min(80.0, sum(points for part, points in self.losses if holds(settings, part)))

    def works(self, settings):
        corrupting = [part for part, _ in self.corrupts]
        return not _any(self.crashes + self.garbles + self.wears + self.unsafe + corrupting, settings)

    def study(self, plain=None, **goal):
        hosts = LaunchOptions(hosts=tuple(self.host_speeds))
        objectives = goal.get("objectives", ("latency", "quality"))
        goal = Goal(**{"seed": self.seed, "objectives": objectives, "lead": objectives[0], **goal})
        return Study("simulated", self.space, self.baseline, goal, plain, ProbeOptions((self.workload,)), hosts)


def _any(parts, settings):
    return any(holds(settings, part) for part in parts)


def _product(rules, settings):
    return math.prod(ratio for part, ratio in rules if holds(settings, part))


def random_world(seed):
    rng = random.Random(f"world {seed}")
    peak = rng.choice([6, 8, 12])
    gains = [({"--threads": n}, math.exp(-0.15 * math.log(n / peak) ** 2)) for n in SPACE.knobs[0].values]
    for name, value, low, high in [
        ("weights", "q6", 1.02, 1.12),
        ("weights", "q4", 1.1, 1.3),
        ("keys", "q8", 0.95, 1.08),
        ("keys", "q4", 0.95, 1.12),
        ("--fused", True, 0.95, 1.15),
    ]:
        gains.append(({name: value}, rng.uniform(low, high)))
    yields = []
    for knob in SPACE.knobs[-2:]:
        accepted, cost = rng.uniform(0.3, 0.8), rng.uniform(0.04, 0.25)
        for count in knob.values:
            drafts = {METHOD: knob.when[1], TOKENS: count}
            yields.append((drafts, (1 - accepted ** (count + 1)) / (1 - accepted)))
            gains.append((drafts, 1 / (1.1 + cost * count)))
    gains.append(({"--fused": True, "keys": rng.choice(["q8", "q4"])}, rng.uniform(0.85, 1.15)))
    gains.append(({"env.PINNED": 1, "--threads": 16}, 0.8))

    def some(chance, rules):
        return [rule for rule in rules if rng.random() < chance]

    return World(
        gains=gains,
        yields=yields,
        counters=seed % 4 > 0,
        text_noise=0.1,
        losses=some(0.7, [({"weights": "q4"}, rng.uniform(6, 14)), ({"keys": "q4"}, rng.uniform(6, 30))])
        + some(0.25, [({"weights": "q6", "keys": "q8"}, rng.uniform(6, 10))]),
        crashes=some(0.4, [{"keys": "q4", "--fused": False}, {METHOD: "draft", "env.PINNED": 1}, {"--threads": 16}]),
        garbles=some(0.25, [{METHOD: "lookup", "--fused": True}]),
        wears=some(0.15, [{METHOD: "draft", "keys": "q8"}]),
        # It shows the keys alone, and overstates the harmless ones.
        reading=lambda settings: {"f16": 0.0, "q8": 0.012, "q4": 0.04}[settings["keys"]],
        drift_per_hour=rng.uniform(-0.005, 0.005),
        seed=seed,
    )


class Machine:
    """The Testbed and Clock seams of one host."""

    def __init__(self, world, host=LOCAL, now=0.0):
        self.world, self.host, self.now = world, host, now
        self.rng = random.Random(f"noise {world.seed} {host} {now}")

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def recover(self):
        return None

    def describe(self, trial):
        return trial

    @contextmanager
    def serve(self, study, trial):
        if _any(self.world.crashes, trial.settings) or (trial.fast_loader and self.world.loader_fails):
            self.sleep(self.world.boot_s / 2)
            raise ServerDied(Failure("no kernel for these settings"))
        self.sleep(self.world.boot_s * self.rng.uniform(0.95, 1.05))
        yield _Server(self, trial.settings, trial.number in self.world.disturbed)
        self.sleep(2)


class _Server:
    def __init__(self, machine, settings, disturbed):
        self.probes, self._machine, self._settings = self, machine, settings
        self._world, self._rng, self._soaked = machine.world, machine.rng, False
        world = machine.world
        off = self._rng.gauss(0, world.boot_noise) * (2.5 if self._rng.random() < 0.05 else 1)
        off += world.drift_per_hour * machine.now / 3600
        self._disturbed, self._pace = disturbed, world.host_speeds[machine.host] * math.exp(off) / (1 + disturbed)
        self._rate = world.speed(settings) * self._pace

    def boot(self):
        return Boot(self._world.boot_s, context_tokens=self._settings.get("context"), seats=self._world.seats)

    def readings(self):
        peak_gib = 60 * _product(self._world.memory, self._settings)
        return HostReadings(peak_gib, disturbance="Another program took half of the CPU." if self._disturbed else None)

    def converse(self, cell, numbers, *, within_s, uncached=False):
        world, streams = self._world, len(numbers)
        if _any(world.mute, self._settings):
            return Speed(cell.workload.name, streams, 0, (), errors=(Problem("broken", "an empty reply"),))
        self._soaked |= cell.workload.name == "soak"
        samples = [sample for number in numbers for sample in self._turns(number, streams, uncached)]
        self._machine.sleep(min(within_s, sum(sample.latency_ms for sample in samples) / 1000 / streams))
        share = max((share for part, share in world.corrupts if holds(self._settings, part)), default=0) * (streams > 1)
        flaws = tuple(Flaw(sample.prompt, "are broken") for sample in samples if self._rng.random() < share)
        total = (sum(sample.decode_tps for sample in samples) / world.turns,)
        return Speed(cell.workload.name, streams, 0, tuple(samples), total, replies=len(samples), flaws=flaws)

    def _turns(self, number, streams, uncached):
        world, settings = self._world, self._settings
        crowding = 1 if streams == 1 else _product(world.busy_gains, settings) / (1 + 0.2 * streams)
        noise = random.Random(f"{world.seed} {sorted(settings.items())} {number}").lognormvariate(0, world.text_noise)
        tokens, plain = round(REPLY_TOKENS * _product(world.lengths, settings)), _product(world.yields, settings)
        per_step = 1 + (plain - 1) * noise if world.counters else plain * noise
        per_step = per_step if streams == 1 or world.drafts_when_wide else 1.0
        for turn, (prompt, cached) in enumerate(
            world.turn_tokens(settings | ({"prefix_caching": False} if uncached else {}))
        ):
            rate = self._rate * per_step / plain * crowding * self._rng.lognormvariate(0, world.request_noise)
            ttft_ms = 1000 * streams * world.prefill_s(settings, prompt - cached) / self._pace
            sample = Sample(f"prompt{number}.{turn}", rate, ttft_ms=ttft_ms, latency_ms=ttft_ms + 1000 * tokens / rate)
            counted = {"steps": tokens / per_step, "cached_tokens": cached} if world.counters else {}
            yield replace(sample, prompt_tokens=prompt, completion_tokens=tokens, conversation=number, **counted)

    def divergence(self, positions):
        nats = self._world.reading(self._settings)
        return None if nats is None else Divergence(nats * self._rng.lognormvariate(0, 0.05), positions)

    def checks(self):
        self._machine.sleep(600 / self._rate)
        broken = _any(self._world.garbles + (self._world.wears if self._soaked else []), self._settings)
        return (Check("garbage", not broken, "the reply loops" if broken else ""),)

    def choose_suite(self, checks):
        return self._world.suite

    def items(self, suite, names, variant):
        self._machine.sleep(100 / self._rate * (0.8 + 0.2 * len(names)))
        return [replace(self.item(suite, name, variant), variant=variant) for name in names]

    def item(self, suite, name, variant):
        loss, place = self._world.loss(self._settings), suite.items.index(name)
        if _any(self._world.unscorable, self._settings):
            return Item(name, None)
        if suite.geometric:
            return Item(name, 100 * (1 - loss / 100) ** (0.5 + place / (len(suite.items) - 1)))
        if name in suite.safety_critical:
            return Item(name, 0.0 if _any(self._world.unsafe, self._settings) else 100.0)
        # Every fifth item is a close call. A loss falls on those first, and what they cannot bear on the rest.
        on_close = min(loss, 12.0)
        chance = (0.92 - on_close / 20) if place % 5 == 1 else 1 - (loss - on_close) / 78.75
        return Item(name, 100.0 * (self._rng.random() < chance))


def run(world, plain=None, facts=(), **goal):
    """A whole study on one host, through the real loop and store. `facts` are further fields of the study."""
    stored, machine = Store.in_memory().create(replace(world.study(plain, **goal), **dict(facts))), Machine(world)
    run_trials(stored, machine, machine)
    return stored.load()


def next_step(study, host):
    """What `propose` says, with the default sampler's choice in place of an `Ask`."""
    step = propose(study, host)
    return Proposal(next_settings(study), "search") if isinstance(step, Ask) else step


def carry_on(world, study):
    """Finish `study` on all the world's hosts side by side, each seeing the others' trials only once they end."""
    start = max((trial.ended_at for trial in study.trials), default=0.0)
    machines = [Machine(world, host, start) for host in world.host_speeds]
    trials = list(study.trials)
    while machines:
        machine = min(machines, key=Machine.time)
        seen = [t if t.ended_at <= machine.now else _in_flight(t, machine.now) for t in trials]
        step = next_step(study := replace(study, trials=tuple(seen)), machine.host)
        if isinstance(step, Proposal):
            trials.append(
                _boot(study, machine, Trial(len(trials), step.settings, step.purpose, machine.host, machine.now))
            )
        elif step is None:
            machines.remove(machine)
        else:
            machine.now = min(trial.ended_at for trial in trials if trial.ended_at > machine.now)
    return replace(study, trials=tuple(trials))


def _in_flight(trial, now):
    return Trial(trial.number, trial.settings, trial.purpose, trial.host, trial.started_at, now)


def _boot(study, machine, trial):
    try:
        with machine.serve(study, trial) as server:
            booted = replace(trial, boot=server.boot(), spent_s={"boot": machine.now - trial.started_at})
            trial = examine(study, booted, server, machine, lambda _: None)
    except ServerDied as death:
        trial = replace(trial, outcome="crashed", failure=death.failure)
    return replace(trial, ended_at=machine.now)
