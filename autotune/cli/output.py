"""Where words go. With `--json`, stdout holds the document alone."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

    from autotune.records import Study


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str, *, stderr: bool = False) -> None:
    """Print text folded to a terminal's width. A pipe gets the line whole, so that it can be searched."""
    from autotune.report import wording

    stream = sys.stderr if stderr else sys.stdout
    shown = wording.wrapped(text, shutil.get_terminal_size().columns) if stream.isatty() else wording.printable(text)
    print(shown, file=stream, flush=True)


def tell(text: str) -> None:
    """Print to stderr something that is no part of the result."""
    say(text, stderr=True)


def wrote(path: Path, backup: Path | None) -> str:
    return f"Wrote {path}." + (f" The original is now {backup}." if backup else "")


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_study(study: Study, *, as_json: bool) -> None:
    if as_json:
        from autotune.report.documents import study_document

        print_json(study_document(study))
    else:
        from autotune.report.terminal import show_study

        show_study(console(), study)
