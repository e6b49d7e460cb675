"""Turns a chart into SVG or PNG. This is the only module that loads matplotlib."""

from __future__ import annotations

import gc
import io
import re
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from autotune.report.blocks import Chart

# Narrow enough that labels can still be read when a phone scales the chart down.
_WIDTH_IN = 5.2
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 10.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": "#1c2430",
    "axes.titlesize": 10.5,
    "axes.edgecolor": "#9aa3b0",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-5, 9),
    "grid.color": "#e8ebf0",
    "xtick.color": "#4a5565",
    "ytick.color": "#4a5565",
    "legend.frameon": False,
    "legend.fontsize": 9.5,
}


def png(chart: Chart) -> bytes:
    return _render(chart, format="png", dpi=160, metadata={"Software": None})


def svg(chart: Chart) -> str:
    """Draw a chart as an element to place in a page. matplotlib escapes its labels."""
    document = _render(chart, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))).decode()
    element = document[document.index("<svg") :]
    return re.sub(r'<g id="[\w.]+"', "<g", element)  # these ids would repeat in every chart of the page


def _render(chart: Chart, **options: Any) -> bytes:
    gc.collect()  # the last figure and its pixels are held by cycles, and would pile up beside the model's memory
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": chart.name}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a label in a script that the bundled font lacks
        figure = Figure(figsize=(_WIDTH_IN, chart.height_in), layout="constrained")
        chart.draw(figure)
        picture = io.BytesIO()
        figure.savefig(picture, **options)
    return picture.getvalue()
