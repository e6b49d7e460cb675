"""`study report`: a page that needs no network, the same in Markdown, a forum post, or a spreadsheet."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jinja2

from autotune import files
from autotune.errors import InputError
from autotune.records import Study
from autotune.report import markdown, sections, wording
from autotune.report.blocks import Chart, Text
from autotune.report.post import post
from autotune.report.review import Review
from autotune.report.sections.provenance import subtitle
from autotune.report.spreadsheet import trials_csv
from autotune.report.verdict import verdict_blocks

Format = Literal["html", "markdown", "post", "csv"]
FILE_NAMES: dict[Format, str] = {"html": "report.html", "markdown": "report.md", "post": "post.md", "csv": "report.csv"}


def format_of(path: Path | None) -> Format:
    """Choose the format by the file's suffix, or else HTML."""
    suffix = path.suffix.lower() if path else ""
    return next((format for format, name in FILE_NAMES.items() if Path(name).suffix == suffix), "html")


def write_report(
    study: Study, format: Format, path: Path, *, tuned: str | None = None, original: str | None = None
) -> Path:
    """Write the report and return its path. A folder gets `report.html` or the like; pictures go beside Markdown.

    Everything is drawn before anything is written, and each file is replaced whole or not at all.
    """
    review = Review(study, original, tuned)
    try:
        if path.is_dir():
            path = path / FILE_NAMES[format]
        path.parent.mkdir(parents=True, exist_ok=True)
        is_stream = path.exists() and not path.is_file()
    except OSError as error:
        raise InputError(f"Cannot write the report to {path}: {error.strerror}. Give another path with -o.") from error
    pictures: dict[Path, bytes] = {}

    def picture(chart: Chart) -> str:
        from autotune.report import canvas

        name = re.sub(r"[^\w.-]+", "-", f"{path.stem}-{chart.name}.png")
        pictures[path.with_name(name)] = canvas.png(chart)
        return name

    if format in ("html", "csv"):
        text = page(review) if format == "html" else trials_csv(review)
    else:
        text = (post if format == "post" else markdown_report)(review, None if is_stream else picture)
    for place, content in pictures.items():
        files.write_bytes(place, content)
    files.write_text(path, text)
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
        sections=list(sections.full(review)),
    )
    return wording.printable(text)


def markdown_report(review: Review, picture: Callable[[Chart], str] | None) -> str:
    parts = [
        f"# {markdown.escape(review.study.name)}",
        markdown.render([Text(" · ".join(subtitle(review.study)), "quiet"), *verdict_blocks(review)]),
    ]
    for section in sections.full(review):
        # Markdown cannot fold, and forums cap the length of a post.
        blocks = [Text("Left out here. The HTML report and the CSV have them.")] if section.folded else section.blocks
        parts += [f"## {section.title}", markdown.render(blocks, picture)]
    return "\n\n".join(parts) + "\n"
