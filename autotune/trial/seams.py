"""What the trial loop needs of the world. A Spark and a simulator sit behind the same three seams."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from autotune.cells import Cell
from autotune.records import Boot, Check, Divergence, HostReadings, Item, LongContext, Speed, Study, Suite, Trial


class Clock(Protocol):
    """The `time` module is one."""

    def time(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class Probes(Protocol):
    """Measurements of one running server. Any of them raises ServerFault on losing it."""

    def converse(self, cell: Cell, numbers: Sequence[int], *, within_s: float, uncached: bool = False) -> Speed:
        """Run these of the workload's conversations at the same time, each from a cold cache, and judge the replies.

        A number stands for the same text in every trial. With `uncached`, no turn gets cache hits.
        """

    def divergence(self, positions: int) -> Divergence | None:
        """From the reference, over about that many teacher-forced positions; None if the engine offers no way."""

    def long_context(self, depths: Sequence[int], *, within_s: float, may_die: bool = False) -> LongContext:
        """Test recall at these rising prompt lengths, and time turns at the last. It needs a known context."""

    def checks(self) -> tuple[Check, ...]: ...

    def choose_suite(self, checks: Sequence[Check]) -> Suite:
        """The study's suite; asked once, of the baseline."""

    def items(self, suite: Suite, names: Sequence[str], variant: int) -> list[Item]:
        """Run these items at the same time. A variant is the same task, asked a little otherwise."""


class Server(Protocol):
    """One boot, ready to be probed."""

    @property
    def probes(self) -> Probes: ...

    def boot(self) -> Boot:
        """What the server has said of itself so far."""

    def readings(self) -> HostReadings: ...


class Testbed(Protocol):
    """One host, ready to boot the settings of one study."""

    @property
    def host(self) -> str: ...

    def recover(self) -> str | None:
        """Remove what a lost trial left behind, and return an id that changes when the host restarts."""

    def describe(self, trial: Trial) -> Trial:
        """`trial` with the command that it will run."""

    def serve(self, study: Study, trial: Trial) -> AbstractContextManager[Server]:
        """Yield a ready server and remove it on exit, Ctrl-C included.

        Raises ServerDied if the settings are at fault and HostUnavailable if the machine is; a ServerFault
        from inside the block comes out as one of the two.
        """
