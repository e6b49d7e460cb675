"""Put a simulated Spark behind the seams of the real study loop, for a scorer that loads `tune` by path.

A tuner is `tune(spark, model, budget_s, seed) -> settings`. `spark.boot(settings)` gives a server with `request()`,
`acceptance()`, `divergence()` and `scenario(index)`; each advances `spark.clock` and may raise `model.Crash`.
`without_racing` and `tpe_with_racing` are the same loop with one half of the method taken away.

Run as a script, this times `propose` and `conclude` on long studies in a space of a million settings.
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from autotune.analysis.conclusions import conclude
from autotune.errors import ServerDied
from autotune.records import LOCAL, Boot, Check, Failure, Goal, HostReadings, Item, Sample, Speed, Study, Suite, Trial
from autotune.search import propose
from autotune.space import METHOD, TOKENS, Knob, Settings, Space
from autotune.store import Store
from autotune.study.loop import run_trials

SPEED_ERROR = 0.011  # sampling stops at this relative standard error, as the real probe's does when it is tight
FEWEST_REQUESTS = 5
SOAK_REQUESTS = 20
# The check fails only on gross damage. What a smaller divergence means, the study learns from its own suite.
GROSS_NATS = 0.2
GROSS_RATIO = 20


class SimulatedServer:
    """The Server and Probes seams."""

    def __init__(self, testbed: SimulatedTestbed, server: Any, reference: Trial | None, boot_s: float) -> None:
        self.probes, self._testbed, self._server, self._reference, self._boot_s = (
            self,
            testbed,
            server,
            reference,
            boot_s,
        )

    def boot(self) -> Boot:
        return Boot(self._boot_s)

    def readings(self) -> HostReadings:
        return HostReadings()

    def _requests(self, within_s: float) -> Iterator[float]:
        started, count = self._testbed.time(), 0
        while not count or (self._testbed.time() - started) * (count + 1) / count < within_s:
            count += 1
            yield self._server.request()

    def speed(self, *, within_s: float) -> tuple[Speed, ...]:
        rates: list[float] = []
        for rate in self._requests(within_s):
            rates.append(rate)
            mean = statistics.fmean(rates)
            squares = sum((one / mean - 1) ** 2 for one in rates)
            if len(rates) >= FEWEST_REQUESTS and squares < SPEED_ERROR**2 * len(rates) * (len(rates) - 3):
                break
        samples = tuple(Sample(str(index), rate) for index, rate in enumerate(rates) if rate > 0)
        acceptance = getattr(self._server, "acceptance", tuple)() or ()
        return (Speed("simulated", 1, 0, samples, acceptance=tuple(acceptance)),)

    def sweep(self, *, within_s: float) -> tuple[Speed, ...]:
        return ()

    def checks(self) -> tuple[Check, ...]:
        reading = self._server.divergence()
        usual = self._reference.checks[0].reading if self._reference else None
        limit = math.inf if usual is None else max(GROSS_NATS, GROSS_RATIO * usual)
        if reading > limit:
            reading = min(reading, self._server.divergence())
        return (Check("divergence", reading <= limit, reading=reading),)

    def choose_suite(self, checks: Sequence[Check]) -> Suite:
        return Suite("scenarios", tuple(map(str, range(self._testbed.model.SCENARIOS))))

    def item(self, suite: Suite, name: str) -> Item:
        return Item(name, 50.0 * self._server.scenario(int(name)))

    def soak(self, *, within_s: float) -> None:
        for _ in zip(range(SOAK_REQUESTS), self._requests(within_s), strict=False):
            pass


class SimulatedTestbed:
    """The Testbed and Clock seams."""

    host = LOCAL

    def __init__(self, spark: Any, model: Any) -> None:
        self._spark, self.model = spark, model

    def time(self) -> float:
        return float(self._spark.clock)

    def sleep(self, seconds: float, /) -> None:
        raise AssertionError("a study on one sound host never waits")

    def recover(self) -> None:
        return None

    def describe(self, trial: Trial) -> Trial:
        return trial

    @contextmanager
    def serve(self, study: Study, trial: Trial) -> Iterator[SimulatedServer]:
        started, server = self.time(), None
        try:
            server = self._spark.boot(dict(trial.settings))
            yield SimulatedServer(self, server, study.reference, self.time() - started)
        except self.model.Crash as crash:
            raise ServerDied(Failure(str(crash), "boot" if server is None else "probe")) from crash


def run_study(spark: Any, model: Any, budget_s: float, seed: int, **goal: Any) -> Study:
    knobs = [Knob(name, tuple(values)) for name, values in model.KNOBS.items()]
    knobs += [Knob(TOKENS, tuple(counts), (METHOD, method)) for method, counts in model.TOKENS.items()]
    study = Study("simulated", Space(tuple(knobs)), dict(model.BASELINE), Goal(budget_s, seed=seed, **goal))
    stored, testbed = Store.in_memory().create(study), SimulatedTestbed(spark, model)
    run_trials(stored, testbed, testbed)
    return stored.load()


def tune(spark: Any, model: Any, budget_s: float, seed: int, **goal: Any) -> Settings:
    verdict = conclude(run_study(spark, model, budget_s, seed, **goal)).verdict
    return dict(verdict.settings if verdict else model.BASELINE)


without_racing = partial(tune, racing=False)
tpe_with_racing = partial(tune, sampler="tpe")


def long_study(trials: int) -> Study:
    """Random settings of ten knobs, with additive effects, a pair that crashes, and the suite on every tenth."""
    rng = random.Random(0)
    space = Space(tuple(Knob(f"knob{index}", ("a", "b", "c", "d")) for index in range(10)))
    effects = {(knob.name, value): rng.gauss(0, 0.03) for knob in space.knobs for value in knob.values}
    baseline = {knob.name: "a" for knob in space.knobs}
    suite = Suite("scenarios", tuple(map(str, range(69))))
    history = []
    for number in range(trials):
        settings = space.complete({} if number else baseline, rng)
        trial = Trial(number, settings, "search" if number else "baseline", suite=None if number else suite)
        if (settings["knob0"], settings["knob1"]) == ("b", "c"):
            history.append(replace(trial, outcome="crashed", failure=Failure("died")))
            continue
        rate = 50 * math.exp(sum(effects[pair] for pair in settings.items()))
        speed = Speed("simulated", 1, 0, tuple(Sample(str(i), rate * rng.gauss(1, 0.03)) for i in range(8)))
        items = tuple(Item(name, 100.0 * (rng.random() < 0.95)) for name in suite.items if number % 10 == 0)
        checks = (Check("divergence", True, reading=rng.lognormvariate(-5, 0.3)),)
        history.append(replace(trial, outcome="measured", speeds=(speed,), items=items, checks=checks))
    return Study("long", space, baseline, Goal(trials=2 * trials), trials=tuple(history))


def main() -> None:
    print("trials  settings  propose_cpu_s  conclude_cpu_s")
    for trials in (50, 200, 500):
        study = long_study(trials)
        marks = [time.process_time()]
        for step in (partial(propose, host=LOCAL), conclude):
            step(study)
            marks.append(time.process_time())
        print(f"{trials:6}  {study.space.size:8}  {marks[1] - marks[0]:13.2f}  {marks[2] - marks[1]:14.2f}")


if __name__ == "__main__":
    main()
