"""The kinds of chart, drawn from plain data on a figure that they are handed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from autotune.models.interval import Interval
from autotune.report import wording

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GREEN, BLUE, RED, GREY, INK = "#12805c", "#2563c9", "#c8372d", "#8a94a3", "#1c2430"
_SERIES = (BLUE, "#d97706", GREEN, "#8b44c9", RED, "#0e8fa3", GREY)
_MARKERS = "os^Dv"
_MOST_NAMED = 10  # more names crowd the points

Role = Literal["other", "damaged", "front", "baseline", "verdict"]
_LEGEND: dict[Role, str] = {
    "other": "others",
    "damaged": "broken replies",
    "front": "unbeaten",
    "baseline": "original recipe",
    "verdict": "best",
}
_MARKS: dict[Role, dict[str, Any]] = {
    "other": {"color": GREY, "marker": "o", "markersize": 4.5, "alpha": 0.6},
    "damaged": {"color": RED, "marker": "x", "markersize": 6, "alpha": 0.8},
    "front": {"color": BLUE, "marker": "o", "markersize": 7},
    "baseline": {"color": INK, "marker": "D", "markersize": 7},
    "verdict": {"color": GREEN, "marker": "*", "markersize": 15},
}


@dataclass(frozen=True)
class Point:
    """One settings on the plot of the front."""

    name: str
    x: Interval
    y: Interval
    role: Role
    on_front: bool


def pareto(
    figure: Figure, points: Sequence[Point], only_x: Sequence[float], axis_labels: tuple[str, str], floor: float | None
) -> None:
    """Draw the front. `only_x` are points with no y, and `floor` is the least acceptable y."""
    axes = figure.subplots()
    front = sorted((point.x.estimate, point.y.estimate) for point in points if point.on_front)
    if len(front) > 1:
        axes.plot(*zip(*front, strict=True), color=BLUE, linewidth=1, alpha=0.5)
    for role, mark in _MARKS.items():
        if group := [point for point in points if point.role == role]:
            xs, ys = [point.x for point in group], [point.y for point in group]
            at = [x.estimate for x in xs], [y.estimate for y in ys]
            faint = 0.2 if role in ("other", "damaged") else 0.7
            axes.errorbar(*at, _arms(ys), _arms(xs), fmt="none", ecolor=mark["color"], elinewidth=1, alpha=faint)
            axes.plot(*at, linestyle="none", label=_LEGEND[role], **mark)
    if only_x:
        axes.plot(only_x, [0.02] * len(only_x), "|", color=GREY, markersize=10, transform=axes.get_xaxis_transform())
    if floor is not None:
        axes.axhline(floor, color=RED, linewidth=1, linestyle=":", label="lowest allowed")
    axes.set(xlabel=axis_labels[0], ylabel=axis_labels[1])
    axes.margins(0.1)
    _name_points(axes, [point for point in points if point.name and point.role != "damaged"])
    figure.legend(loc="outside upper center", ncols=3, handletextpad=0.3, columnspacing=1.2)


def _name_points(axes: Axes, points: Sequence[Point]) -> None:
    """Name as many as can be named without one name covering another."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    taken: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (point.role not in ("verdict", "baseline"), not point.on_front))[
        :_MOST_NAMED
    ]:
        x, y = point.x.estimate, point.y.estimate
        if all(abs(x - u) > 0.08 * (right - left) or abs(y - v) > 0.07 * (top - bottom) for u, v in taken):
            taken.append((x, y))
            axes.annotate(_short(point.name, 16), (x, y), xytext=(6, 6), textcoords="offset points", fontsize=9.5)


def intervals(
    figure: Figure, rows: Sequence[tuple[str, Interval, str]], axis_label: str, reference: float | None = 0.0
) -> None:
    """Draw each row's name, interval and colour on a line of its own."""
    axes = figure.subplots()
    if reference is not None:
        axes.axvline(reference, color=INK, linewidth=0.8)
    for line, (_, interval, colour) in enumerate(rows):
        axes.errorbar([interval.estimate], [line], xerr=_arms([interval]), fmt="o", color=colour, markersize=5)
    axes.set_yticks(range(len(rows)), [_wrapped(name) for name, _, _ in rows], fontsize=9.5)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=axis_label)
    axes.locator_params(axis="x", nbins=5)


def intervals_height(rows: int) -> float:
    return 0.8 + 0.36 * rows


def token_curve(figure: Figure, gains: Sequence[tuple[int, Interval, bool]], acceptance: Sequence[float]) -> None:
    """Draw each (token count, percent gained, whether it was measured) above the acceptance at each position."""
    panels = figure.subplots(2 if acceptance else 1, squeeze=False, sharex=True)[:, 0]
    speed = panels[0]
    speed.axhline(0, color=INK, linewidth=0.8)
    speed.plot([tokens for tokens, _, _ in gains], [gain.estimate for _, gain, _ in gains], color=BLUE, alpha=0.4)
    for name, was_measured, face in (("measured", True, BLUE), ("predicted", False, "white")):
        if kept := [(tokens, gain) for tokens, gain, measured in gains if measured == was_measured]:
            at = [tokens for tokens, _ in kept], [gain.estimate for _, gain in kept]
            arms = _arms([gain for _, gain in kept])
            speed.errorbar(*at, arms, fmt="o", color=BLUE, markerfacecolor=face, elinewidth=1, label=name)
    speed.set_ylabel("Gain, %")
    figure.legend(loc="outside upper center", ncols=2)
    if acceptance:
        panels[1].bar(range(1, len(acceptance) + 1), [100 * share for share in acceptance], color=BLUE, width=0.6)
        panels[1].set(ylabel="Accepted, %", ylim=(0, 100))
    panels[-1].set_xlabel("Draft tokens, or position in the draft" if acceptance else "Draft tokens")
    panels[-1].locator_params(axis="x", integer=True, min_n_ticks=1)


def heatmap(figure: Figure, scores: Mapping[str, Sequence[float | None]], columns: Sequence[str]) -> None:
    """Draw scores of 0-100, with one row for each key."""
    axes = figure.subplots()
    cells = [[math.nan if score is None else score for score in row] for row in scores.values()]
    axes.pcolormesh(cells, cmap="RdYlBu", vmin=0, vmax=100, edgecolors="white", linewidth=1.5)
    for y, row in enumerate(scores.values()):
        for x, score in enumerate(row):
            if score is not None:
                colour = INK if 18 < score < 82 else "white"
                text = f"{score:.1f}".removesuffix(".0") if score > 95 else f"{score:.0f}"
                axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=colour, fontsize=9.5)
    names = [_short(name, 16) for name in columns]
    slant: dict[str, Any] = {"rotation": 35, "ha": "left"} if len(names) * max(map(len, names)) > 36 else {}
    axes.set_xticks([x + 0.5 for x in range(len(columns))], names, fontsize=9.5, **slant)
    axes.set_yticks([y + 0.5 for y in range(len(scores))], [_short(name, 24) for name in scores], fontsize=9.5)
    axes.invert_yaxis()
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.grid(False)


def sweep(figure: Figure, panels: Mapping[str, Mapping[tuple[str, int], Mapping[int, float]]]) -> None:
    """Draw a panel for each axis label, with a line of values by concurrency for each (settings' name, depth).

    The first name is dashed. Colours tell depths apart, or names where there is only one depth.
    """
    grid = figure.subplots(len(panels), squeeze=False, sharex=True)[:, 0]
    keys = list(dict.fromkeys(key for lines in panels.values() for key in lines))
    names, depths = list(dict.fromkeys(name for name, _ in keys)), sorted({depth for _, depth in keys})
    handles = {}
    for axes, (axis_label, lines) in zip(grid, panels.items(), strict=True):
        for (name, depth), values in lines.items():
            dashed = len(names) > 1 and name == names[0]
            (handles[name, depth],) = axes.plot(
                *zip(*sorted(values.items()), strict=True),
                linestyle="--" if dashed else "-",
                marker=_MARKERS[names.index(name) % len(_MARKERS)],
                color=_SERIES[(depths.index(depth) if depths[1:] else names.index(name)) % len(_SERIES)],
                markerfacecolor="white" if dashed else None,
                markersize=4.5,
                linewidth=1.4,
            )
        axes.set_ylim(0, 1.1 * max(value for values in lines.values() for value in values.values()))
        axes.set_title(axis_label, loc="left")
    streams = sorted({count for lines in panels.values() for values in lines.values() for count in values})
    grid[-1].set_xscale("log", base=2)
    grid[-1].set_xticks(streams, [str(count) for count in streams])
    grid[-1].minorticks_off()
    grid[-1].set_xlabel("Concurrent streams")
    legend = [_short(name, 14) + (f", depth {depth}" if any(depths) else "") for name, depth in handles]
    figure.legend(list(handles.values()), legend, loc="outside upper center", ncols=2)


def _arms(values: Sequence[Interval]) -> list[list[float]]:
    """Return the lengths of the error bars below and above each estimate."""
    spans = [(value.estimate, *(wording.bounds(value) or (value.estimate, value.estimate))) for value in values]
    return [[max(at - low, 0) for at, low, _ in spans], [max(high - at, 0) for at, _, high in spans]]


def _short(text: str, length: int) -> str:
    return wording.clip(wording.one_line(text), length)


def _wrapped(text: str) -> str:
    """Break a long name into two lines after its first word, which is the knob's."""
    first, _, rest = (line := wording.one_line(text)).partition(" ")
    return line if len(line) <= 24 else f"{_short(first, 28)}\n{_short(rest, 28)}".strip()
