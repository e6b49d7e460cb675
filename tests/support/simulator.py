"""A simulated serving machine behind the study's seams, on a virtual clock.

Unlike a Spark it has llama.cpp-like knobs, peaked scales, heavy-tailed noise, pass-or-fail items and no acceptance
figures, so it shows whether the search leans on the shape of any one simulator.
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
    Failure,
    Goal,
    HostReadings,
    Item,
    LaunchOptions,
    Sample,
    Speed,
    Study,
    Suite,
    Trial,
)
from autotune.search import Proposal, propose
from autotune.space import METHOD, TOKENS, Knob, Space, holds
from autotune.store import Store
from autotune.study.examine import examine
from autotune.study.loop import run_trials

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


@dataclass
class World:
    """The truth. Each rule is a part of some settings, and applies to all settings that hold it."""

    space: Space = SPACE
    baseline: dict = field(default_factory=lambda: dict(BASELINE))
    gains: list = field(default_factory=list)  # (part, ratio)
    busy_gains: list = field(default_factory=list)  # (part, further ratio at four streams)
    memory: list = field(default_factory=list)  # (part, ratio)
    losses: list = field(default_factory=list)  # (part, points)
    crashes: list = field(default_factory=list)
    garbles: list = field(default_factory=list)  # fail a check
    wears: list = field(default_factory=list)  # fail a check, but only after a soak
    unsafe: list = field(default_factory=list)  # fail the safety-critical item
    unscorable: list = field(default_factory=list)
    mute: list = field(default_factory=list)  # give no valid speed sample
    reading: Callable = lambda settings: None
    suite: Suite = GRADED
    boot_noise: float = 0.02
    request_noise: float = 0.08
    drift_per_hour: float = 0.0
    host_speeds: dict = field(default_factory=lambda: {LOCAL: 1.0})
    boot_s: float = 120.0
    seed: int = 0

    def speed(self, settings):
        return 40 * _product(self.gains, settings)

    def loss(self, settings):
        return min(80.0, sum(points for part, points in self.losses if holds(settings, part)))

    def works(self, settings):
        return not _any(self.crashes + self.garbles + self.wears + self.unsafe, settings)

    def study(self, plain=None, **goal):
        hosts = LaunchOptions(hosts=tuple(self.host_speeds))
        return Study("simulated", self.space, self.baseline, Goal(**{"seed": self.seed, **goal}), plain, launch=hosts)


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
    for knob in SPACE.knobs[-2:]:
        accepted, cost = rng.uniform(0.3, 0.8), rng.uniform(0.04, 0.25)
        for count in knob.values:
            gain = (1 - accepted ** (count + 1)) / (1 - accepted) / (1.1 + cost * count)
            gains.append(({METHOD: knob.when[1], TOKENS: count}, gain))
    gains.append(({"--fused": True, "keys": rng.choice(["q8", "q4"])}, rng.uniform(0.85, 1.15)))
    gains.append(({"env.PINNED": 1, "--threads": 16}, 0.8))

    def some(chance, rules):
        return [rule for rule in rules if rng.random() < chance]

    return World(
        gains=gains,
        losses=some(0.7, [({"weights": "q4"}, rng.uniform(6, 14)), ({"keys": "q4"}, rng.uniform(6, 30))])
        + some(0.25, [({"weights": "q6", "keys": "q8"}, rng.uniform(6, 10))]),
        crashes=some(0.4, [{"keys": "q4", "--fused": False}, {METHOD: "draft", "env.PINNED": 1}, {"--threads": 16}]),
        garbles=some(0.25, [{METHOD: "lookup", "--fused": True}]),
        wears=some(0.15, [{METHOD: "draft", "keys": "q8"}]),
        reading=lambda settings: 3.0 if settings["--fused"] else 1.0,  # it means nothing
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
        if _any(self.world.crashes, trial.settings):
            self.sleep(self.world.boot_s / 2)
            raise ServerDied(Failure("no kernel for these settings"))
        self.sleep(self.world.boot_s * self.rng.uniform(0.95, 1.05))
        yield _Server(self, trial.settings)
        self.sleep(2)


class _Server:
    def __init__(self, machine, settings):
        self.probes, self._machine, self._settings = self, machine, settings
        self._world, self._rng, self._soaked = machine.world, machine.rng, False
        world = machine.world
        off = self._rng.gauss(0, world.boot_noise) * (2.5 if self._rng.random() < 0.05 else 1)
        off += world.drift_per_hour * machine.now / 3600
        self._rate = world.speed(settings) * world.host_speeds[machine.host] * math.exp(off)

    def boot(self):
        return Boot(self._world.boot_s, context_tokens=self._settings.get("context"))

    def readings(self):
        return HostReadings(peak_memory_gib=60 * _product(self._world.memory, self._settings))

    def _measure(self, rate, concurrency, within_s):
        count = max(1, min(12, int(within_s * rate / 200)))
        self._machine.sleep(count * 200 / rate)
        rates = [rate * self._rng.lognormvariate(0, self._world.request_noise) for _ in range(count)]
        samples = tuple(Sample(f"prompt{index}", one) for index, one in enumerate(rates))
        return (Speed("chat", concurrency, 0, samples, tuple(one * concurrency for one in rates)),)

    def speed(self, *, within_s):
        if _any(self._world.mute, self._settings):
            return (Speed("chat", 1, 0, (), errors=("an empty reply",)),)
        return self._measure(self._rate, 1, within_s)

    def sweep(self, *, within_s):
        return self._measure(self._rate * 0.6 * _product(self._world.busy_gains, self._settings), 4, within_s)

    def checks(self):
        self._machine.sleep(600 / self._rate)
        broken = _any(self._world.garbles + (self._world.wears if self._soaked else []), self._settings)
        reading = self._world.reading(self._settings)
        return (
            Check("garbage", not broken, "the reply loops" if broken else ""),
            Check("hint", None, reading=reading and reading * self._rng.lognormvariate(0, 0.2)),
        )

    def choose_suite(self, checks):
        return self._world.suite

    def item(self, suite, name):
        self._machine.sleep(100 / self._rate)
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

    def soak(self, *, within_s):
        self._machine.sleep(within_s)
        self._soaked = True


def run(world, plain=None, **goal):
    """A whole study on one host, through the real loop and store."""
    stored, machine = Store.in_memory().create(world.study(plain, **goal)), Machine(world)
    run_trials(stored, machine, machine)
    return stored.load()


def carry_on(world, study):
    """Finish `study` on all the world's hosts side by side, each seeing the others' trials only once they end."""
    start = max((trial.ended_at for trial in study.trials), default=0.0)
    machines = [Machine(world, host, start) for host in world.host_speeds]
    trials = list(study.trials)
    while machines:
        machine = min(machines, key=Machine.time)
        seen = [t if t.ended_at <= machine.now else _in_flight(t, machine.now) for t in trials]
        step = propose(study := replace(study, trials=tuple(seen)), machine.host)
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
            trial = replace(examine(study, booted, server, machine, lambda _: None), readings=server.readings())
    except ServerDied as death:
        trial = replace(trial, outcome="crashed", failure=death.failure)
    return replace(trial, ended_at=machine.now)
