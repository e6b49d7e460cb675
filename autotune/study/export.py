"""Give a trial's settings back as the user's own recipe."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autotune.analysis.conclusions import conclude
from autotune.analysis.findings import Findings, Verdict
from autotune.errors import AutotuneError, InputError
from autotune.files import write_text
from autotune.recipes import Launch, render, write_back
from autotune.records import Objective, Source, Study, Trial
from autotune.report.next_steps import how_to_settle
from autotune.report.verdict import export_comment
from autotune.report.wording import baseline_name
from autotune.sources import export_lines
from autotune.sources.snapshots import keep_for_export
from autotune.spaces.apply import placeholder_values
from autotune.study.setup import launch_of

Pick = Literal["best", "fastest", "quality"]
Format = Literal["recipe", "docker"]


@dataclass(frozen=True)
class Exported:
    """A trial as the owner's own file, with what was measured of it."""

    text: str
    trial: int
    summary: str
    warnings: tuple[str, ...]


def export_study(
    study: Study,
    *,
    trial: int | None = None,
    pick: Pick = "best",
    workload: str | None = None,
    format: Format | None = None,
    folder: Path | None = None,
) -> Exported:
    """Export the verdict's trial, unless another is asked for. `folder` is where the file will be kept."""
    exported = _export(study, trial, pick, workload, format, folder)
    keep_for_export(study.source_of(study.trials[exported.trial].settings))
    return exported


def _export(
    study: Study, trial: int | None, pick: Pick, workload: str | None, format: Format | None, folder: Path | None
) -> Exported:
    if trial is not None and (pick != "best" or workload):
        raise InputError("--trial names the trial, so --pick and --workload have nothing to choose. Give only one.")
    findings = conclude(study)
    chosen = usable_trial(study, _picked(study, findings, pick, workload) if trial is None else trial)
    launch = launch_as_tried(study, chosen)
    source = study.source_of(chosen.settings)
    summary = "\n".join([export_comment(study, chosen.number), *export_lines(source, launch)])
    written = write_back(
        source,
        launch,
        format=format,
        comment=summary,
        folder=folder,
        defaults=placeholder_values({**study.fixed, **chosen.settings}),
    )
    return Exported(written.text, chosen.number, summary, (*cautions(study, findings, chosen), *written.warnings))


def launch_as_tried(study: Study, trial: Trial) -> Launch:
    """Return the launch with the arguments, variables and image that the trial really had."""
    return replace(launch_of(study, trial.settings), argv=trial.argv, env=trial.env, image=trial.image)


def original_and_tuned(study: Study) -> tuple[str, str] | None:
    """Return the baseline's recipe and the verdict's, for a report; None while there is nothing to export."""
    try:
        source = study.source_of(study.baseline)
        original = write_back(source, render(source, cluster=True)).text if source.form == "container" else source.text
        return original, _export(study, None, "best", None, None, None).text
    except AutotuneError:
        return None


def _picked(study: Study, findings: Findings, pick: Pick, workload: str | None) -> int:
    if findings.verdict is None:
        raise AutotuneError(
            f"Study {study.name} has measured no trial, so there is nothing to export. "
            f"`autotune study show {study.name}` says why."
        )
    if workload is not None:
        measured = list(dict.fromkeys(speed.workload for trial in study.trials for speed in trial.speeds))
        if workload not in measured:
            raise InputError(
                f"--workload: {study.name} did not measure {workload!r}. Give one of {', '.join(measured)}."
            )
        if pick != "best":
            raise InputError("--workload exports that workload's winner, so it takes no --pick. Give only one.")
        winners = sorted(
            (w for w in findings.winners if w.workload == workload), key=lambda w: (w.concurrency, w.depth)
        )
        lightest = min((s.concurrency, s.depth) for t in study.trials for s in t.speeds if s.workload == workload)
        is_own = winners and (winners[0].concurrency, winners[0].depth) == lightest
        return winners[0].trial if is_own else _recommended(study, findings, findings.verdict)
    if pick == "best":
        return _recommended(study, findings, findings.verdict)
    objective: Objective = "speed" if pick == "fastest" else "quality"
    candidates = [c for c in findings.candidates if c.outcome == "measured" and objective in c.objectives]
    if not candidates:
        raise InputError(f"--pick: {study.name} did not measure {objective}. Leave --pick out, or give --trial.")
    if pick == "fastest":
        return max(candidates, key=lambda c: c.speedup.estimate if c.speedup else 1.0).trial
    return max(candidates, key=lambda c: (c.passes >= 1, c.objectives[objective].estimate, -(c.rank or 0))).trial


def _leads_but_is_slower(verdict: Verdict) -> bool:
    """Settings that repair damaged answers are worth their loss of speed. A mere leader is not."""
    is_slower = verdict.speedup is not None and verdict.speedup.estimate < 1
    return verdict.kind == "unconfirmed" and is_slower and verdict.repair is None


def _recommended(study: Study, findings: Findings, verdict: Verdict) -> int:
    baselines = (c.trial for c in findings.candidates if c.settings == study.baseline and c.outcome == "measured")
    return next(baselines, verdict.trial) if _leads_but_is_slower(verdict) else verdict.trial


def usable_trial(study: Study, number: int) -> Trial:
    """Return the trial of this number, or raise InputError if it was not measured."""
    if not 0 <= number < len(study.trials):
        raise InputError(f"--trial: {study.name} has no trial {number}. `autotune study show` lists its trials.")
    trial = study.trials[number]
    if trial.outcome not in ("measured", "damaged"):
        fate = f"{trial.outcome}: {trial.cause}" if trial.outcome else "still running"
        raise InputError(
            f"--trial: trial {number} was not measured ({fate}). `autotune study show` lists those that were."
        )
    return trial


def cautions(study: Study, findings: Findings, trial: Trial) -> Iterator[str]:
    """Yield what someone should know before they serve the settings of this trial."""
    candidate = next((c for c in findings.candidates if trial.number in c.trials), None)
    if candidate is None:
        return
    verdict = findings.verdict
    if verdict and _leads_but_is_slower(verdict) and candidate.settings == study.baseline:
        whose = baseline_name(study)
        yield f"Trial {verdict.trial} has so far measured slower than {whose}, which is therefore exported."
    if verdict and verdict.kind == "unconfirmed":
        settling = how_to_settle(study, verdict)
        yield f"The verdict is unconfirmed. {settling.in_words if settling else 'The study is still running.'}"
    if candidate.outcome != "measured":
        cause = next(filter(None, (study.trials[number].cause for number in candidate.trials)), "")
        yield f"A trial with these settings was {candidate.outcome}: {cause}."
    if candidate.loss and candidate.loss.estimate > study.max_loss:
        yield f"These settings lose {candidate.loss.estimate:.1f} points of quality; the limit is {study.max_loss:g}."
    if candidate.shortfall:
        yield f"These settings are not recommended: a server with them {candidate.shortfall}."
    if candidate.safety_regressions:
        yield f"These settings are barred by the safety scenarios {', '.join(candidate.safety_regressions)}."


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Make the folder of an output file, and turn a failure to write it into advice."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise InputError(f"-o: {path} cannot be written: {error.strerror}. Choose another path.") from None


def save_recipe(text: str, path: Path, sources: Iterable[Source]) -> Path | None:
    """Write a recipe. If that replaces the user's original, the original is kept beside it and its path returned."""
    backup = None
    with writing(path):
        if path.is_file() and any(Path(source.origin).resolve() == path.resolve() for source in sources):
            names = (path.with_name(f"{path.name}.orig{n or ''}") for n in itertools.count())
            shutil.copy2(path, backup := next(name for name in names if not name.exists()))
    write_text(path, text)
    return backup
