"""What a study is doing: a live display on a terminal, and plain lines without one."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable
from typing import Self

import rich.text
from rich.console import Console, Group
from rich.live import Live

from autotune.records import Study, Trial
from autotune.report import screen, wording
from autotune.report.review import Review

_STYLES = {"damaged": "yellow", "crashed": "red", "interrupted": "dim"}


class Progress:
    """Any thread may call `update` and `say`."""

    def __init__(self, console: Console, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._console = console
        self._monotonic = monotonic
        self._lock = threading.RLock()
        self._ended: set[int] | None = None
        self._phases: dict[int, str] = {}
        self._best = ""
        self._latest: tuple[Study, float] | None = None
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            # Once a second: drawing takes the interpreter away from the probes' timing.
            self._live = Live(console=self._console, get_renderable=self._footer, refresh_per_second=1, transient=True)
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def say(self, text: str, style: str = "") -> None:
        screen.say(self._console, text, style)

    def update(self, study: Study) -> None:
        """Call when a trial starts, changes phase or ends. Trials that ended before the first call are not told."""
        with self._lock:
            ended = [trial for trial in study.trials if trial.outcome]
            news = [] if self._ended is None else [trial for trial in ended if trial.number not in self._ended]
            if news or (ended and self._ended is None):
                self._best = _best_so_far(study)
            self._ended = {*(self._ended or ()), *(trial.number for trial in ended)}
            self._latest = study, self._monotonic()
            for trial in news:
                self.say(_result(study, trial), _STYLES.get(str(trial.outcome), ""))
            if not self._live:
                self._tell(study, bool(news))

    def _tell(self, study: Study, after_result: bool) -> None:
        if after_result:
            self.say(" ".join(filter(None, (self._standing(study, 0), self._best))))
        for trial in study.trials:
            if trial.outcome is None and trial.number not in (self._ended or ()):
                if trial.number not in self._phases:
                    self.say(doing(study, trial))
                elif self._phases[trial.number] != trial.phase:
                    self.say(f"trial {trial.number}: {trial.phase}")
                self._phases[trial.number] = trial.phase

    @staticmethod
    def _standing(study: Study, since_s: float) -> str:
        left = time_left(study, since_s)
        return f"{wording.spent(study, since_s)}{f'; {left} left' if left else ''}."

    def _footer(self) -> Group:
        # The display's own thread calls this while it holds rich's lock, so taking ours could deadlock.
        if self._latest is None:
            return Group()
        study, at = self._latest
        flying = [trial for trial in study.trials if trial.outcome is None]
        since_s = self._monotonic() - at if flying else 0.0
        lines: list[rich.text.Text] = [
            screen.literal(f"[{wording.duration(t.ended_at - t.started_at + since_s)}] {doing(study, t)}", "bold cyan")
            for t in flying
        ]
        lines += [screen.literal(text) for text in (self._standing(study, since_s), self._best) if text]
        return Group(*lines)


def doing(study: Study, trial: Trial) -> str:
    return f"{_name(study, trial)}: {trial.phase}"


def time_left(study: Study, since_s: float = 0.0) -> str:
    """By the nearer limit. A study may stop sooner, when nothing is left to learn."""
    goal, limits = study.goal, []
    if goal.budget_s:
        limits.append((goal.budget_s - study.elapsed_s - since_s, "at most"))
    took = [trial.ended_at - trial.started_at for trial in study.trials if trial.outcome not in (None, "interrupted")]
    if goal.trials and took:
        flown = sum(trial.ended_at - trial.started_at + since_s for trial in study.trials if trial.outcome is None)
        limits.append(((statistics.fmean(took) * (goal.trials - len(took)) - flown) / len(study.launch.hosts), "about"))
    if not limits:
        return ""
    seconds, hedge = min(limits)
    return f"{hedge} {wording.duration(seconds)}" if seconds >= 1 else ""


def _name(study: Study, trial: Trial) -> str:
    purpose = "" if trial.purpose in ("baseline", "search") else f"{trial.purpose} of "
    if trial.purpose == "reference":
        purpose = "plain settings, "
    host = f" on {trial.host}" if len(study.launch.hosts) > 1 else ""
    return f"trial {trial.number}{host} ({purpose}{wording.label(study, trial.settings)})"


def _result(study: Study, trial: Trial) -> str:
    quality = Review(study).quality(trial.items)
    details = (
        f"{wording.figure(trial.speed)} tokens/s" if trial.speed else "",
        f"quality {wording.figure(quality)}" if quality is not None else "",
        wording.one_line(trial.cause or ""),
    )
    took = wording.duration(trial.ended_at - trial.started_at)
    return f"{_name(study, trial)} {trial.outcome} in {took}: {', '.join(filter(None, details))}".removesuffix(": ")


def _best_so_far(study: Study) -> str:
    if (verdict := Review(study).findings.verdict) is None:
        return ""
    if verdict.settings == study.baseline:
        return f"Best so far: {wording.baseline_name(study)}."
    gain = f", speed {wording.percent(verdict.speedup.estimate)}" if verdict.speedup else ""
    return f"Best so far: trial {verdict.trial} ({wording.label(study, verdict.settings)}){gain}."
