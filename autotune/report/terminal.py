"""What the commands print for a person."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from rich.console import Console

from autotune.records import Study
from autotune.report import screen, sections, wording
from autotune.report.blocks import Facts, Table, Text
from autotune.report.documents import status_document
from autotune.report.next_steps import how_to_apply, how_to_settle
from autotune.report.progress import doing, ending, log_path
from autotune.report.review import Review
from autotune.report.sections import probe
from autotune.report.sections.provenance import subtitle
from autotune.report.verdict import alarms, best_so_far, headline, verdict_blocks

if TYPE_CHECKING:
    from autotune.probe_result import ProbeResult

# With more trials than this the verdict has scrolled out of sight, so its first line is said again.
_SCREENFUL = 5


def show_study(console: Console, study: Study) -> None:
    review = Review(study)
    screen.show(console, [Text(f"Study {study.name}: {', '.join(subtitle(study))}", "quiet"), Text("")])
    screen.show(console, verdict_blocks(review))
    if step := how_to_apply(review):
        screen.show(console, [Text(f"Next: `{step.command}`, to {step.meaning}.")])
    screen.show_sections(console, sections.brief(review))
    if console.is_terminal and len(study.trials) > _SCREENFUL:
        screen.show(console, [Text(""), *alarms(review), Text(headline(review), "lead")])


def show_probe(console: Console, result: ProbeResult) -> None:
    screen.show(console, [Text(result.model, "lead")])
    screen.show_sections(console, probe.sections(result))


def show_status(console: Console, study: Study, now: float | None = None) -> None:
    outcomes = status_document(study)["outcomes"]
    is_running = study.state == "running"
    flying = [trial for trial in study.trials if is_running and trial.outcome is None]
    review = Review(study)
    settling = how_to_settle(study, review.verdict)
    usual_step = f"autotune study {'resume' if study.state == 'interrupted' else 'show'} {shlex.quote(study.name)}"
    facts = {
        "Spent": wording.spent(study),
        "Ends": ending(study, time.time() if now is None else now) if is_running else "",
        "Outcomes": ", ".join(f"{amount} {outcome}" for outcome, amount in outcomes.items() if amount),
        "Now": "\n".join(doing(study, trial) for trial in flying),
        "Best so far": best_so_far(review),
        "Next": f"{settling.command}, since the verdict is unconfirmed" if settling else usual_step,
    }
    screen.show(console, [Text(f"Study {study.name} is {study.state}.", "lead"), *alarms(review), Facts(facts)])
    screen.show(console, [Text(f"Log: {log_path(study, trial)}", "quiet") for trial in flying or study.trials[-1:]])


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
