"""`study report`: a page that needs no network, a forum post, or a spreadsheet."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Literal

import jinja2

from autotune.errors import InputError
from autotune.records import Study
from autotune.report import markdown, sections, wording
from autotune.report.blocks import Chart, Text
from autotune.report.review import Review
from autotune.report.sections.provenance import subtitle
from autotune.report.spreadsheet import trials_csv
from autotune.report.verdict import key_figures, verdict_blocks

Format = Literal["html", "markdown", "csv"]
SUFFIXES: dict[Format, str] = {"html": ".html", "markdown": ".md", "csv": ".csv"}


def write_report(
    study: Study, format: Format, path: Path, *, tuned: str | None = None, original: str | None = None
) -> Path:
    """Write the report and return its path. A folder gets `report.html` or the like; a post's charts go beside it."""
    review = Review(study, original, tuned)
    try:
        if path.is_dir():
            path = path / f"report{SUFFIXES[format]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        write = partial(_post, path=path) if format == "markdown" else page if format == "html" else trials_csv
        path.write_text(write(review), encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"Cannot write the report to {path}: {error.strerror}. Give another path with -o.") from error
    return path


def page(review: Review) -> str:
    from autotune.report import canvas  # matplotlib takes a second to load, and a spreadsheet has no use for it

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(svg=canvas.svg, kind=lambda block: type(block).__name__)
    verdict = review.findings.verdict
    text = templates.get_template("report.html").render(
        name=review.study.name,
        subtitle=subtitle(review.study),
        kind=verdict.kind if verdict else "none",
        verdict=list(verdict_blocks(review)),
        key_figures=key_figures(review),
        sections=list(sections.full(review)),
    )
    return wording.printable(text)


def _post(review: Review, path: Path) -> str:
    from autotune.report import canvas

    def picture(chart: Chart) -> str:
        name = re.sub(r"[^\w.-]+", "-", f"{path.stem}-{chart.name}.png")
        path.with_name(name).write_bytes(canvas.png(chart))
        return name

    parts = [
        f"# {markdown.escape(review.study.name)}",
        markdown.render([Text(" · ".join(subtitle(review.study)), "quiet"), *verdict_blocks(review)]),
    ]
    for section in sections.full(review):
        if not section.folded:  # forums cap the length of a post
            parts += [f"## {section.title}", markdown.render(section.blocks, picture)]
    return "\n\n".join(parts) + "\n"
