"""Puts a simulated Spark behind the seams of the real study loop, for `score.py` to load `tune` by path.

This file only translates. The study decides what is booted and sent, when to stop, and what it means.
Run as a script, it times `propose` and `conclude` on long studies in a space of a million settings.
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
from autotune.cells import Cell
from autotune.errors import ServerDied
from autotune.records import (
    LOCAL,
    Boot,
    Check,
    Conversation,
    Divergence,
    Failure,
    Flaw,
    Goal,
    HostReadings,
    Item,
    Lessons,
    ProbeOptions,
    Sample,
    Speed,
    Study,
    Suite,
    Trial,
    Workload,
)
from autotune.search import propose
from autotune.search.conversations import in_batches
from autotune.space import METHOD, PREFIX_CACHING, TOKENS, Knob, Settings, Space, changes
from autotune.store import Store
from autotune.study.loop import run_trials

Bounds = tuple[float, float]


class SimulatedServer:
    """The Server and Probes seams."""

    def __init__(self, server: Any, model: Any, boot: Boot) -> None:
        self.probes, self._server, self._model, self._boot = self, server, model, boot

    def boot(self) -> Boot:
        return self._boot

    def readings(self) -> HostReadings:
        return HostReadings()

    def converse(self, cell: Cell, numbers: Sequence[int], *, within_s: float) -> Speed:
        """The owner's conversations are all that there is, so they serve for the soak too."""
        asked = {number % self._model.CONVERSATIONS: number for number in numbers}
        seated = in_batches(list(asked), self._boot.seats or 1)  # a real server queues the rest
        turns = [turn for batch in seated for turn in self._server.converse(batch)]
        samples = tuple(_sample(turn, asked[turn.conversation]) for turn in turns)
        flaws = [Flaw(s.prompt, "are corrupt") for s, turn in zip(samples, turns, strict=True) if not turn.sound]
        positions = zip(*(turn.acceptance for turn in turns), strict=False)
        acceptance = tuple(statistics.fmean(shares, [turn.steps for turn in turns]) for shares in positions)
        hit_rate = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
        speed = Speed(cell.workload.name, cell.concurrency, cell.depth, samples, acceptance=acceptance)
        return replace(speed, cache_hit_rate=hit_rate, replies=len(turns), flaws=tuple(flaws))

    def checks(self) -> tuple[Check, ...]:
        return ()

    def divergence(self, positions: int) -> Divergence:
        return Divergence(self._server.divergence(positions), positions)

    def choose_suite(self, checks: Sequence[Check]) -> Suite:
        return Suite("scenarios", tuple(map(str, range(self._model.SCENARIOS))))

    def items(self, suite: Suite, names: Sequence[str], variant: int) -> list[Item]:
        marks = self._server.scenarios([int(name) for name in names], variant)
        return [Item(name, 50.0 * mark, variant=variant) for name, mark in zip(names, marks, strict=True)]


def _sample(turn: Any, conversation: int) -> Sample:
    return Sample(
        f"{conversation}.{turn.prompt_tokens}",
        turn.reply_tokens / turn.decode_s if turn.sound else None,
        ttft_ms=1000 * turn.ttft_s,
        prompt_tokens=turn.prompt_tokens,
        completion_tokens=turn.reply_tokens,
        cached_tokens=turn.cached_tokens,
        conversation=conversation,
        steps=turn.steps,
    )


class SimulatedTestbed:
    """The Testbed and Clock seams."""

    host = LOCAL

    def __init__(self, spark: Any, model: Any) -> None:
        self._spark, self._model = spark, model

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
            server = self._spark.boot(dict(trial.settings), fast_loader=trial.fast_loader)
            yield SimulatedServer(server, self._model, Boot(self.time() - started, seats=self._spark.seats))
        except self._model.Crash as crash:
            raise ServerDied(Failure(str(crash), "boot" if server is None else "probe")) from crash


def _compile_knobs(spark: Any, knobs: Sequence[Knob]) -> tuple[str, ...]:
    """Return the knobs that change the compile cache's key, which a real study knows from its engine."""
    changed = ((knob.name, {**spark.baseline, knob.name: value}) for knob in knobs for value in knob.values)
    return tuple(dict.fromkeys(name for name, settings in changed if not spark.is_compiled(settings)))


def new_study(spark: Any, model: Any, budget_s: float, seed: int, lessons: Lessons | None = None, **goal: Any) -> Study:
    knobs = [Knob(name, tuple(values)) for name, values in model.KNOBS.items()]
    knobs += [Knob(TOKENS, tuple(counts), (METHOD, method)) for method, counts in model.TOKENS.items()]
    # As in a real study, a recipe that differs from plain settings only by its prefix cache is its own reference.
    traffic = Workload("traffic", (spark.streams,), prompts=(Conversation(()),) * model.CONVERSATIONS)
    return Study(
        "simulated",
        Space(tuple(knobs)),
        dict(spark.baseline),
        Goal(budget_s, objectives=("latency", "quality"), lead="latency", seed=seed, **goal),
        plain=dict(spark.plain) if changes(spark.baseline, spark.plain).keys() - {PREFIX_CACHING} else None,
        probes=ProbeOptions((traffic,)),
        lessons=lessons,
        has_fast_loader=True,
        compile_knobs=_compile_knobs(spark, knobs),
    )


def run_study(spark: Any, model: Any, budget_s: float, seed: int, lessons: Lessons | None = None, **goal: Any) -> Study:
    stored = Store.in_memory().create(new_study(spark, model, budget_s, seed, lessons, **goal))
    testbed = SimulatedTestbed(spark, model)
    run_trials(stored, testbed, testbed)
    return stored.load()


def tune(spark: Any, model: Any, budget_s: float, seed: int, **goal: Any) -> tuple[Settings, str, Bounds | None]:
    """Run a whole study, and return its verdict's settings, its kind, and the interval that it shows."""
    verdict = conclude(run_study(spark, model, budget_s, seed, **goal)).verdict
    if verdict is None:
        return dict(spark.baseline), "unconfirmed", None
    speedup = verdict.speedup
    return dict(verdict.settings), verdict.kind, (speedup.low, speedup.high) if speedup else None


def long_study(trials: int) -> Study:
    """Random settings of ten knobs, with additive effects, a pair that crashes, and the suite on every tenth."""
    rng = random.Random(0)
    space = Space(tuple(Knob(f"knob{index}", ("a", "b", "c", "d")) for index in range(10)))
    effects = {(knob.name, value): rng.gauss(0, 0.03) for knob in space.knobs for value in knob.values}
    baseline = {knob.name: "a" for knob in space.knobs}
    suite = Suite("scenarios", tuple(map(str, range(69))))
    turn = Sample("", None, ttft_ms=500, prompt_tokens=900, completion_tokens=200, steps=200)
    history = []
    for number in range(trials):
        settings = space.complete({} if number else baseline, rng)
        trial = Trial(number, settings, "search" if number else "baseline", suite=None if number else suite)
        if (settings["knob0"], settings["knob1"]) == ("b", "c"):
            history.append(replace(trial, outcome="crashed", failure=Failure("died")))
            continue
        rate = 50 * math.exp(sum(effects[pair] for pair in settings.items()))
        samples = [replace(turn, prompt=str(n), conversation=n, decode_tps=rate * rng.gauss(1, 0.03)) for n in range(8)]
        items = tuple(Item(name, 100.0 * (rng.random() < 0.95)) for name in suite.items if number % 10 == 0)
        reading = Divergence(rng.lognormvariate(-6, 0.3), 10_000)
        speeds = (Speed("mixed", 1, 0, tuple(samples)),)
        history.append(replace(trial, outcome="measured", speeds=speeds, items=items, divergence=reading))
    goal = Goal(trials=2 * trials, objectives=("latency", "quality"), lead="latency")
    return Study("long", space, baseline, goal, trials=tuple(history))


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
