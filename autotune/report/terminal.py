"""What the commands print for a person."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from rich.console import Console

from autotune.records import Study
from autotune.report import screen, sections, wording
from autotune.report.blocks import Facts, Table, Text
from autotune.report.documents import status_document
from autotune.report.progress import doing, time_left
from autotune.report.review import Review
from autotune.report.sections import probe
from autotune.report.sections.provenance import subtitle
from autotune.report.verdict import headline, verdict_blocks

if TYPE_CHECKING:
    from autotune.probes import ProbeResult

# With more trials than this the verdict has scrolled out of sight, so its first line is said again.
_SCREENFUL = 5


def show_study(console: Console, study: Study) -> None:
    review = Review(study)
    screen.show(console, [Text(f"Study {study.name}: {', '.join(subtitle(study))}", "quiet"), Text("")])
    screen.show(console, verdict_blocks(review))
    screen.show_sections(console, sections.brief(review))
    if console.is_terminal and len(study.trials) > _SCREENFUL:
        screen.show(console, [Text(""), Text(headline(review), "lead")])


def show_probe(console: Console, result: ProbeResult) -> None:
    screen.show(console, [Text(result.model, "lead")])
    screen.show_sections(console, probe.sections(result))


def show_status(console: Console, study: Study) -> None:
    """How far a study has got, without the analysis that would make this slow."""
    outcomes = status_document(study)["outcomes"]
    running = study.state == "running"
    measured = [trial for trial in study.trials if trial.outcome == "measured" and trial.speed]
    fastest = max(measured, key=lambda trial: trial.speed or 0, default=None)
    facts = {
        "Spent": wording.spent(study),
        "Left": time_left(study) if running else "",
        "Outcomes": ", ".join(f"{amount} {outcome}" for outcome, amount in outcomes.items() if amount),
        "Now": "\n".join(doing(study, trial) for trial in study.trials if running and trial.outcome is None),
        "Fastest boot": f"trial {fastest.number} ({wording.label(study, fastest.settings)}), "
        f"{wording.figure(fastest.speed)} tokens/s"
        if fastest
        else "",
        "Next": f"autotune study {'resume' if study.state == 'interrupted' else 'show'} {shlex.quote(study.name)}",
    }
    screen.show(console, [Text(f"Study {study.name} is {study.state}.", "lead"), Facts(facts)])


def show_studies(console: Console, studies: Sequence[Study]) -> None:
    rows = [
        {
            "Study": study.name,
            "State": study.state,
            "Trials": str(study.boots),
            "Ran": wording.duration(study.elapsed_s),
            "Began": datetime.fromtimestamp(study.created_at).strftime("%Y-%m-%d %H:%M"),
            "Model": study.model or "",
        }
        for study in studies
    ]
    listing = Table(rows, prose=("Study", "State", "Began", "Model"), wide=("Model",))
    screen.show(console, [listing if rows else Text("No studies yet. Start one with: autotune study start RECIPE")])
