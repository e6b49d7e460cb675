"""What a study is doing: a live display on a terminal, and plain lines without one."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Self

from rich.console import Console, Group
from rich.live import Live

from autotune.objectives import figures_of
from autotune.records import Study, Trial
from autotune.report import amounts, screen, wording
from autotune.report.review import Review
from autotune.report.verdict import best_so_far

_STYLES = {"damaged": "yellow", "crashed": "red", "interrupted": "dim"}
_PHASES = {
    "boot": "booting",
    "speed": "timing turns",
    "sweep": "timing other loads",
    "checks": "quick checks",
    "divergence": "comparing token probabilities",
    "suite": "quality tests",
    "soak": "under heavy load",
    "long context": "at long context",
}
_PURPOSES = {"repeat": "repeat of ", "confirmation": "confirming ", "try": "your try: "}
# In a log, a line for each step of a phase would bury the results. Two a minute show that it is alive.
_STEP_LINES_EVERY_S = 30.0
_FARTHEST_END_S = 366 * 86400  # a limit further off than a year is none

# A baseline that was interrupted is booted again under the same number.
_Boot = tuple[int, float]


def _boot(trial: Trial) -> _Boot:
    return trial.number, trial.started_at


class Progress:
    """Tells a person what a running study does. Any thread may call `update` and `say`."""

    def __init__(
        self, console: Console, monotonic: Callable[[], float] = time.monotonic, now: Callable[[], float] = time.time
    ) -> None:
        self._console = console
        self._monotonic, self._now = monotonic, now
        self._lock = threading.RLock()
        self._ended: set[_Boot] | None = None
        self._told: dict[_Boot, tuple[Trial, float]] = {}  # as it last was told, and when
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
        """Call when a trial starts, moves on or ends. Trials that ended before the first call are not told."""
        with self._lock:
            ended = [trial for trial in study.trials if trial.outcome]
            news = [] if self._ended is None else [trial for trial in ended if _boot(trial) not in self._ended]
            review = Review(study)  # it works nothing out until a trial has ended
            if news or (ended and self._ended is None):
                self._best = f"Best so far: {best}" if (best := best_so_far(review)) else ""
            self._ended = {*(self._ended or ()), *map(_boot, ended)}
            self._latest = study, self._monotonic()
            for trial in news:
                self._line(_result(review, review.trial(trial.number)), _STYLES.get(str(trial.outcome), ""))
            if self._live:
                return
            has_moved_on = any(trial.outcome != "interrupted" for trial in news)
            for line in filter(None, (self._standing(study, 0), self._best) if has_moved_on else ()):
                self._line(line)
            for trial in study.trials:
                if trial.outcome is None and _boot(trial) not in self._ended:
                    self._tell(study, trial)

    def _line(self, text: str, style: str = "") -> None:
        screen.write(self._console, text, style, indent="  ")

    def _tell(self, study: Study, trial: Trial) -> None:
        told, at = self._told.get(_boot(trial), (None, 0.0))
        if told is None:
            self._line(doing(study, trial))
            screen.write(self._console, f"Log: {log_path(study, trial)}")
        elif told.phase != trial.phase or self._is_step_due(told, trial, self._monotonic() - at):
            self._line(f"trial {trial.number}: {step(trial)}")
        else:
            return
        self._told[_boot(trial)] = trial, self._monotonic()

    @staticmethod
    def _is_step_due(told: Trial, trial: Trial, quiet_s: float) -> bool:
        if trial.progress in (None, told.progress):
            return False
        return told.progress is None or quiet_s >= _STEP_LINES_EVERY_S

    def _standing(self, study: Study, since_s: float) -> str:
        end = ending(study, self._now(), since_s)
        return f"{wording.spent(study, since_s)}{f'; ends {end}' if end else ''}."

    def _footer(self) -> Group:
        # The display's own thread calls this while it holds rich's lock, so taking ours could deadlock.
        if self._latest is None:
            return Group()
        study, at = self._latest
        flying = [trial for trial in study.trials if trial.outcome is None]
        since_s = self._monotonic() - at if flying else 0.0
        lines = []
        for trial in flying:
            took = wording.duration(trial.ended_at - trial.started_at + since_s)
            lines.append(screen.literal(f"[{took}] {doing(study, trial)}", "bold cyan"))
            lines.append(screen.literal(f"Log: {log_path(study, trial)}", "dim"))
        lines += [screen.literal(text) for text in (self._standing(study, since_s), self._best) if text]
        return Group(*lines)


def log_path(study: Study, trial: Trial) -> Path:
    from autotune.store.home import log_file, study_folder  # the store loads Optuna

    return log_file(study_folder(study), trial.number)


def step(trial: Trial) -> str:
    """Say what a trial is doing: `quality tests, 41 of 69`."""
    phase = _PHASES.get(trial.phase, trial.phase)
    return f"{phase}, {trial.progress[0]} of {trial.progress[1]}" if trial.progress else phase


def doing(study: Study, trial: Trial) -> str:
    return f"{_name(study, trial)}: {step(trial)}"


def time_left(study: Study, now: float, since_s: float = 0.0) -> tuple[float, bool] | None:
    """Return the seconds to the nearest limit, and whether that is only a guess. A study may stop sooner."""
    goal, limits = study.goal, []
    if goal.budget_s:
        limits.append((goal.budget_s - study.elapsed_s - since_s, False))
    if goal.until:
        limits.append((goal.until - now, False))
    done = [trial for trial in study.trials if trial.outcome not in (None, "interrupted")]
    if goal.trials and done:
        usual_s = statistics.fmean(trial.ended_at - trial.started_at for trial in done)
        flown_s = sum(trial.ended_at - trial.started_at + since_s for trial in study.trials if trial.outcome is None)
        limits.append(((usual_s * (goal.trials - len(done)) - flown_s) / len(study.launch.heads), True))
    return min(limits, default=None)


def ending(study: Study, now: float, since_s: float = 0.0) -> str:
    """Say when the study ends, in local time: `by 07:00 tomorrow (in 7h 19m)`. It is empty if unknown or past."""
    seconds, is_guess = time_left(study, now, since_s) or (0.0, False)
    if not 1 <= seconds < _FARTHEST_END_S:
        return ""
    end = datetime.fromtimestamp(now + seconds)
    days = (end.date() - datetime.fromtimestamp(now).date()).days
    day = "" if days == 0 else " tomorrow" if days == 1 else f" on {end:%Y-%m-%d}"
    return f"{'at about' if is_guess else 'by'} {end:%H:%M}{day} (in {wording.duration(seconds)})"


def _name(study: Study, trial: Trial) -> str:
    host = f" on {trial.host}" if len(study.launch.heads) > 1 else ""
    return f"trial {trial.number}{host} ({_PURPOSES.get(trial.purpose, '')}{wording.label(study, trial.settings)})"


def _result(review: Review, trial: Trial) -> str:
    study = review.study
    figures = figures_of(trial, study.goal)
    details = [
        f"{amounts.name(objective)} {amounts.amount(objective, figures[objective])}"
        for objective in dict.fromkeys((study.goal.lead, "latency", "speed"))
        if objective in figures
    ]
    if (quality := review.quality(trial.items)) is not None:
        details.append(f"quality {amounts.score(quality)}")
    details += filter(None, (wording.one_line(trial.cause or ""), trial.readings.disturbance))
    took = wording.duration(trial.ended_at - trial.started_at)
    return f"{_name(study, trial)} {trial.outcome} in {took}: {', '.join(details)}".removesuffix(": ")
