"""The interfaces through which the trial loop reaches a host, its server's probes and the clock.

`study/testbed.py` and `trial/http_probes.py` implement them for a real host, and the simulators implement them too.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from autotune.cells import Cell
from autotune.records import Boot, Check, Divergence, HostReadings, Item, LongContext, Speed, Study, Suite, Trial


class Clock(Protocol):
    """A source of time, such as the `time` module."""

    def time(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class Probes(Protocol):
    """Measurements of one running server. Any of them raises ServerFault on losing it."""

    def converse(self, cell: Cell, numbers: Sequence[int], *, within_s: float, uncached: bool = False) -> Speed:
        """Run these of the workload's conversations at the same time, each from a cold cache, and judge the replies.

        A number stands for the same text in every trial. With `uncached`, no turn gets cache hits.
        """

    def divergence(self, positions: int) -> Divergence | None:
        """Measure the divergence from the reference at about that many teacher-forced positions, if the engine can."""

    def long_context(self, depths: Sequence[int], *, within_s: float, may_die: bool = False) -> LongContext:
        """Test recall at these rising prompt lengths, and time turns at the last. It needs a known context."""

    def checks(self) -> tuple[Check, ...]: ...

    def choose_suite(self, checks: Sequence[Check]) -> Suite:
        """Choose the study's suite. Only the baseline is asked, once."""

    def items(self, suite: Suite, names: Sequence[str], variant: int) -> list[Item]:
        """Run these items at the same time. A variant is the same task, asked a little otherwise."""


class Server(Protocol):
    """One boot, ready to be probed."""

    @property
    def probes(self) -> Probes: ...

    def boot(self) -> Boot:
        """Return what the server has reported of its boot so far. This starts nothing."""

    def readings(self) -> HostReadings: ...


class Testbed(Protocol):
    """One host, ready to boot the settings of one study."""

    @property
    def host(self) -> str: ...

    def recover(self) -> str | None:
        """Remove what a lost trial left behind, and return an id that changes when the host restarts."""

    def describe(self, trial: Trial) -> Trial:
        """Return `trial` with the command that it will run."""

    def serve(self, study: Study, trial: Trial) -> AbstractContextManager[Server]:
        """Yield a ready server and remove it on exit, Ctrl-C included.

        Raises ServerDied if the settings are at fault and HostUnavailable if the machine is; a ServerFault
        from inside the block comes out as one of the two.
        """
