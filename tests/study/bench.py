"""The least that the loop needs of a host, with faults to order."""

import threading
from contextlib import contextmanager
from dataclasses import replace

from autotune.errors import HostUnavailable, ServerDied
from autotune.records import Boot, Failure, Goal, HostReadings, Sample, Speed, Study, Suite
from autotune.space import Knob, Space

STUDY = Study(
    "loop",
    Space((Knob("--size", tuple("abcdefgh")),)),
    {"--size": "a"},
    Goal(trials=3, objectives=("latency",), lead="latency"),
)


class Bench:
    """Testbed, server, probes and clock at once. `faults` says what happens at each boot, counted from 0."""

    def __init__(self, faults, host="spark"):
        self.host, self.faults, self.probes = host, faults, self
        self.now, self.paused_s, self.boot_id, self.booted, self.pauses = 0.0, 0.0, "first", [], []
        self.aborted = threading.Event()

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.pauses.append(seconds)
        self.now += seconds

    def recover(self):
        return self.boot_id

    def abort(self):
        self.aborted.set()

    def describe(self, trial):
        return replace(trial, host_boot_id=self.boot_id)

    @contextmanager
    def serve(self, study, trial):
        fault = self.faults.get(len(self.booted), "")
        self.booted.append(trial.settings)
        self.now += 100
        fault() if callable(fault) else self._suffer(fault)
        yield self

    def _suffer(self, fault):
        if "pause" in fault:
            self.now += 3600
            self.paused_s += 3600
        if "crash" in fault:
            raise ServerDied(Failure("no such kernel"))
        if fault == "hang":
            self.aborted.wait()
        if fault == "freeze":
            self.boot_id = "second"
        if fault in ("link", "freeze", "hang"):
            raise HostUnavailable("the link was lost")

    def boot(self):
        return Boot(100)

    def readings(self):
        return HostReadings()

    def converse(self, cell, numbers, *, within_s):
        turns = (
            Sample(f"chat-{n}", 50.0 + n % 2, "chat", 900.0, 100.0, 2100.0, 90, 101, conversation=n) for n in numbers
        )
        return Speed(cell.workload.name, cell.concurrency, cell.depth, tuple(turns), (50.0,), replies=len(numbers))

    def checks(self):
        return ()

    def divergence(self, positions):
        return None

    def choose_suite(self, checks):
        return Suite("none", ())
