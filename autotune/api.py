"""A stored study as pandas frames. Names and columns here are public: add to them, and rename none."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import get_args

import pandas as pd

from autotune.analysis.findings import Effect, Verdict
from autotune.errors import InputError
from autotune.models.interval import Interval
from autotune.objectives import OBJECTIVES, figures_of
from autotune.records import State, Study
from autotune.report.amounts import WITH_GAINS
from autotune.report.review import Review
from autotune.report.spreadsheet import broken_replies
from autotune.report.verdict import alarms, headline
from autotune.space import describe
from autotune.store import find_study
from autotune.study.export import Format, Pick, export_study, save_recipe

_TRIAL_FIGURES = (*OBJECTIVES, "duration_s", "divergence", "broken_replies")
_SAMPLE_FIGURES = (
    *("decode_tps", "prefill_tps", "ttft_ms", "latency_ms"),
    *("prompt_tokens", "completion_tokens", "cached_tokens", "conversation", "steps"),
)
_EFFECT_FIGURES = ("speed", "quality", "speedup", "divergence")


def open_study(name: str | None = None, *, storage: str | os.PathLike[str] | None = None) -> Results:
    """Open the study of that name, or the latest. `storage` is a SQLite file or a database URL, as in `--storage`."""
    return Results(find_study(name, None if storage is None else os.fspath(storage)).load())


class Results:
    """A study as it stood when `open_study` read it. What was not measured is NaN; intervals are 95% ones."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._review = Review(study)

    def __repr__(self) -> str:
        said = [*(alarm.text for alarm in alarms(self._review)), headline(self._review)]
        return f"Study {self.name} ({self.state}). {' '.join(said)}"

    @property
    def name(self) -> str:
        return self._study.name

    @property
    def state(self) -> State:
        return self._study.state

    @property
    def verdict(self) -> Verdict | None:
        """The recommendation with its evidence; None until the baseline is measured."""
        return self._review.findings.verdict

    @property
    def alarm(self) -> str | None:
        """A sentence, if the recipe itself fails most of the quality suite. Read it before the verdict."""
        return self._review.findings.alarm

    @property
    def trials(self) -> pd.DataFrame:
        """What each boot measured, with a column for each knob. The other frames estimate from all boots together."""
        every = [self._study.baseline, *(trial.settings for trial in self._study.trials)]
        knobs = list(dict.fromkeys(name for settings in every for name in settings))
        rows = (
            {
                "trial": trial.number,
                "settings": describe(trial.settings),
                **{name: getattr(trial, name) for name in ("purpose", "host", "outcome", "cause")},
                **{str(objective): value for objective, value in figures_of(trial, self._study.goal).items()},
                "quality": self._review.quality(trial.items),
                "duration_s": trial.ended_at - trial.started_at,
                "divergence": trial.divergence.kl if trial.divergence else None,
                "broken_replies": broken_replies(trial),
                **trial.settings,
            }
            for trial in self._review.finished
        )
        labels = ["trial", "settings", "purpose", "host", "outcome", "cause", *knobs]
        return _frame(rows, labels, _TRIAL_FIGURES).set_index("trial")

    @property
    def front(self) -> pd.DataFrame:
        """The estimates for the settings that no other beats on every objective, best first."""
        findings = self._review.findings
        rows = (
            {"trial": candidate.trial, "settings": describe(candidate.settings), "boots": len(candidate.trials)}
            | _spread({**{str(name): value for name, value in candidate.objectives.items()}, "loss": candidate.loss})
            | _spread({"speedup": candidate.speedup})
            for candidate in findings.candidates
            if candidate.trial in findings.front
        )
        names = dict.fromkeys(("speed", "quality", *self._study.goal.objectives, "speedup", "loss", "latency"))
        numbers = _with_bounds(*names)
        return _frame(rows, ["trial", "settings", "boots"], numbers).set_index("trial")

    @property
    def cells(self) -> pd.DataFrame:
        """The trial to use at each workload, concurrency and depth that the study named. The first row decides."""
        rows = (
            vars(cell) | _spread({"speedup": cell.speedup, "verdict_speedup": cell.verdict_speedup})
            for cell in self._review.findings.cells
        )
        return _frame(rows, ["workload", "concurrency", "depth", "trial"], _with_bounds("speedup", "verdict_speedup"))

    @property
    def effects(self) -> pd.DataFrame:
        """What each value does in place of the baseline's. `quality` is points, and gains are ratios."""
        return _effects(self._review.sensitivity.effects)

    @property
    def interactions(self) -> pd.DataFrame:
        """What two values do together beyond their own effects, where that matters."""
        return _effects(self._review.sensitivity.interactions)

    @property
    def contributions(self) -> pd.DataFrame:
        """What each change in the verdict's settings adds, given the others."""
        return _effects(self._review.sensitivity.contributions)

    @property
    def token_curve(self) -> pd.DataFrame:
        """The speed-up over the baseline for each method and token count, with the acceptance at that position."""
        rows = (
            {"method": curve.method, "tokens": point.tokens, "measured": point.measured}
            | {"acceptance": dict(enumerate(curve.acceptance, 1)).get(point.tokens)}
            | {"drafted_tokens": curve.drafted_tokens}
            | _spread({"speedup": point.speedup})
            for curve in self._review.sensitivity.curves
            for point in curve.points
        )
        numbers = [*_with_bounds("speedup"), "acceptance", "drafted_tokens"]
        return _frame(rows, ["method", "tokens", "measured"], numbers)

    @property
    def avoid(self) -> pd.DataFrame:
        """The values that explain crashes and damage, with the trials that show it."""
        rows = ({**vars(avoid), "settings": describe(avoid.values)} for avoid in self._review.findings.avoid)
        return _frame(rows, ["settings", "harm", "cause", "trials"], [])

    @property
    def samples(self) -> pd.DataFrame:
        """One row for each timed request."""
        rows = (
            {"trial": trial.number, **vars(speed), **vars(sample)}
            for trial in self._review.finished
            for speed in (*trial.speeds, *trial.further)
            for sample in speed.samples
        )
        return _frame(rows, ["trial", "workload", "concurrency", "depth", "part", "prompt"], _SAMPLE_FIGURES)

    @property
    def items(self) -> pd.DataFrame:
        """One row for each run of an item of the suite."""
        rows = (
            {"trial": trial.number, "item": item.name, **vars(item)}
            for trial in self._review.finished
            for item in trial.items
        )
        return _frame(rows, ["trial", "item", "category", "detail"], ["difficulty", "score"])

    def export(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        trial: int | None = None,
        pick: Pick = "best",
        workload: str | None = None,
        format: Format | None = None,
    ) -> str:
        """Return the tuned recipe as `autotune study export` makes it, and write it to `path` if one is given."""
        for name, value, choices in (("pick", pick, get_args(Pick)), ("format", format, (None, *get_args(Format)))):
            if value not in choices:
                raise InputError(f"{name}: found {value!r}. Give one of {', '.join(map(repr, choices))}.")
        file = None if path is None else Path(path).expanduser().absolute()
        exported = export_study(
            self._study, trial=trial, pick=pick, workload=workload, format=format, folder=file.parent if file else None
        )
        cautions = list(exported.warnings)
        if file and (backup := save_recipe(exported.text, file, list(self._study.sources.values()))):
            cautions.append(f"{file} was the study's own recipe, which is now kept as {backup}.")
        for caution in cautions:
            warnings.warn(caution, stacklevel=2)
        return exported.text


def _effects(effects: Sequence[Effect]) -> pd.DataFrame:
    rows = (
        {**vars(effect), "settings": describe(effect.values), "instead_of": describe(effect.instead_of)}
        | _spread({name: getattr(effect, name) for name in _EFFECT_FIGURES})
        | _spread({f"{name}_gain": effect.gains.get(name) for name in WITH_GAINS})
        for effect in effects
    )
    labels = ["settings", "instead_of", "speedup_reading", "speed_reading", "quality_reading", "trials"]
    return _frame(rows, labels, _with_bounds(*_EFFECT_FIGURES, *(f"{name}_gain" for name in WITH_GAINS)))


def _frame(rows: Iterable[Mapping[str, object]], labels: Sequence[str], numbers: Sequence[str]) -> pd.DataFrame:
    """Build a frame that has its columns even with no rows, and floats even where nothing was measured."""
    return pd.DataFrame(list(rows), columns=[*labels, *numbers]).astype(dict.fromkeys(numbers, float))


def _with_bounds(*names: str) -> list[str]:
    return [f"{name}{suffix}" for name in names for suffix in ("", "_low", "_high")]


def _spread(intervals: Mapping[str, Interval | None]) -> dict[str, object]:
    return {
        column: value
        for name, interval in intervals.items()
        for column, value in zip(_with_bounds(name), vars(interval).values() if interval else [None] * 3, strict=True)
    }
