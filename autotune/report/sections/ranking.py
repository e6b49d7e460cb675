"""Which settings did best: the ranking, the owner's own combinations, the choice in each cell, and every trial."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from autotune.analysis.findings import Candidate
from autotune.objectives import figures_of
from autotune.records import Objective, Trial
from autotune.report import amounts, wording
from autotune.report.blocks import Block, Table, Text, Tone, Toned
from autotune.report.review import Review, figure
from autotune.report.verdict import cells as verdict_cells
from autotune.report.verdict.speed import most_streams, where

SHOWN = 10  # rows before a table folds
GAIN = "Gain"
_PURPOSES = {"search": "search", "repeat": "repeat", "confirmation": "fresh boot", "try": "your try"}
_LONGEST_CAUSE = 100


def cell(review: Review, candidate: Candidate | None, objective: Objective) -> Toned:
    """Format one estimate. It is coloured only if the interval of its change from the baseline excludes none."""
    value = figure(candidate, objective)
    tone: Tone = "plain"
    if candidate and objective == "quality":
        is_clear = review.is_lossy(candidate) and amounts.tone_of(candidate.loss, 0) != "plain"
        tone = "bad" if is_clear else "plain"
    elif candidate and objective == review.lead:
        tone = amounts.tone_of(candidate.speedup)
    elif review.verdict and candidate is review.chosen:
        tone = amounts.tone_of(review.verdict.gains.get(objective))
    return _unless_unusable(review, candidate, Toned(amounts.cell(objective, value), tone))


def gain(review: Review, candidate: Candidate | None) -> Toned:
    if candidate is None or candidate is review.baseline:
        return Toned("")
    return _unless_unusable(review, candidate, amounts.gain(candidate.speedup))


def _unless_unusable(review: Review, candidate: Candidate | None, cell: Toned) -> Toned:
    """Remove the green from a figure of settings that should not be used."""
    return Toned(cell) if cell.tone == "good" and candidate and review.objections(candidate) else cell


def figures(review: Review, candidate: Candidate | None, objectives: Iterable[Objective]) -> dict[str, str]:
    """Return the columns that all tables of settings share: the deciding objective, its gain, others, quality."""
    others = [objective for objective in objectives if objective not in (review.lead, "quality")]
    return {
        amounts.heading(review.lead): cell(review, candidate, review.lead),
        GAIN: gain(review, candidate),
        **{amounts.heading(objective): cell(review, candidate, objective) for objective in others},
        amounts.heading("quality"): cell(review, candidate, "quality"),
    }


def described(review: Review, candidate: Candidate, *, in_full: bool = False) -> str:
    """Say what the settings change (`in_full`, from what), and what speaks for or against using them."""
    said = review.objections(candidate)
    if review.verdict and review.verdict.kind == "better" and candidate is review.chosen:
        said.insert(0, "the winner")
    elif not said and _outruns_the_winner(review, candidate):
        was_tested = any(trial.purpose == "confirmation" for trial in candidate.measured)
        is_tie = was_tested and review.chosen and candidate.rank == review.chosen.rank
        said.append("ties with the winner" if is_tie else "not confirmed")
    if 0 < (share := review.share_of_suite(candidate)) < 1:
        said.append(f"ran {share:.0%} of the quality tests")
    changed = "; ".join(review.transitions(candidate)) if in_full and not review.study.is_comparison else ""
    if changed and candidate.settings == review.study.plain:
        changed = f"{wording.PLAIN}, which are a 16-bit KV cache, no speculation and no prefix cache"
    return (changed or review.label(candidate)) + (f" ({'; '.join(said)})" if said else "")


def _outruns_the_winner(review: Review, candidate: Candidate) -> bool:
    """Tell whether these settings are estimated to be better than the confirmed winner."""
    won = review.verdict.speedup if review.verdict and review.verdict.kind == "better" else None
    is_rival = candidate is not review.baseline
    return bool(is_rival and won and candidate.speedup and candidate.speedup.estimate > won.estimate)


def position(review: Review, candidates: Sequence[Candidate | None]) -> int | None:
    """Return the index of the verdict's row."""
    return next((index for index, candidate in enumerate(candidates) if candidate is review.chosen), None)


def _gain_legend(review: Review, objective: Objective) -> str:
    return f"Gain is {amounts.gain_name(objective)} over {wording.baseline_name(review.study)}, with its 95% interval."


def legend(review: Review, also: Iterable[Objective] = ()) -> str:
    """Explain a table that shows the deciding objective, and `also` these."""
    text = f"Estimates for {place}, over all boots. " if (place := where(review)) else ""
    text += _gain_legend(review, review.lead)
    if "throughput" in (review.lead, *also) and (streams := most_streams(review)):
        text += f" Throughput is of {wording.count(streams, 'stream')} together."
    if review.lead == "capacity":
        text += " Capacity is where the target would be crossed, estimated from the concurrencies that were tried."
    return text


def ranking(review: Review) -> Iterator[Block]:
    ran = [candidate for candidate in review.candidates if candidate.outcome in ("measured", "damaged")]
    if not ran:
        return
    # However low they rank, the baseline and what the verdict names are never folded away.
    always = [*review.principals, *review.recommended]
    head = [c for index, c in enumerate(ran) if index < SHOWN or c in always or review.study.is_comparison]
    ran = [*head, *(c for c in ran if c not in head)]
    sharing = Counter(candidate.rank for candidate in ran)
    rows = [
        {
            "Rank": f"{'=' if sharing[c.rank] > 1 else ''}{c.rank}" if c.rank else "",
            "Trial": str(c.trial),
            "Settings": described(review, c),
            **figures(review, c, amounts.NOTICED),
            "Boots": str(len(review.trials(c))),
        }
        for c in ran
    ]
    yield Table(rows, ("Settings",), "Settings", ("Trial", "Boots"), shown=len(head), marked=position(review, ran))
    remarks = [legend(review)]
    if any(count > 1 for rank, count in sharing.items() if rank):
        remarks.append("= marks a tie.")
    if len({"quality" in candidate.objectives for candidate in ran}) > 1:
        remarks.append("A row with no quality did not run the quality tests.")
    yield Text(" ".join(remarks), "quiet")


def tries(review: Review) -> Iterator[Block]:
    """Show the owner's own combinations beside the recipe, in the order in which they were asked for."""
    if not review.tries:
        return
    asked = [review.study.baseline, *(settings for settings in review.tries if settings != review.study.baseline)]
    candidates = [review.candidate(settings) for settings in asked]
    rows = []
    for settings, candidate in zip(asked, candidates, strict=True):
        name = described(review, candidate) if candidate else f"{wording.label(review.study, settings)} (not run yet)"
        trial = str(candidate.trial) if candidate else ""
        rows.append({"Trial": trial, "Combination": name, **figures(review, candidate, amounts.NOTICED)})
    yield Table(rows, ("Combination",), "Combination", marked=position(review, candidates))
    yield Text(legend(review), "quiet")


def cells(review: Review) -> Iterator[Block]:
    if len(review.cells) < 2 or review.chosen is None:
        return
    use = "Best so far" if review.verdict and review.verdict.kind == "unconfirmed" else "Use"
    theirs = f"Gain of {review.name(review.chosen)}"
    rows = []
    for choice in review.cells:
        candidate = review.candidate_of(choice.trial) or review.chosen
        is_other = candidate is not review.chosen is not review.baseline
        rows.append(
            {
                "Workload": review.workload(choice.workload),
                "Streams": str(choice.concurrency),
                "Depth": str(choice.depth or ""),
                use: review.name(candidate),
                GAIN: "" if candidate is review.baseline else amounts.gain(choice.speedup) or amounts.NOT_MEASURED,
                theirs: amounts.gain(choice.verdict_speedup) if is_other else "",
            }
        )
    yield Table(rows, prose=("Workload", use))
    yield Text(_gain_legend(review, verdict_cells.objective_in_cells(review)), "quiet")


def trials(review: Review) -> Iterator[Block]:
    study = review.study
    several_hosts = len({trial.host for trial in study.trials}) > 1
    shown = dict.fromkeys((review.lead, "speed"))
    rows = []
    for trial in study.trials:
        measured = figures_of(trial, study.goal)
        rows.append(
            {
                "Trial": str(trial.number),
                "Settings": wording.label(study, trial.settings),
                "Why": _PURPOSES.get(trial.purpose, ""),
                "Host": trial.host if several_hosts else "",
                "Outcome": _outcome(review, trial),
                **{amounts.heading(objective): amounts.cell(objective, measured.get(objective)) for objective in shown},
                amounts.heading("quality"): amounts.score(review.quality(trial.items)),
                "Took": wording.duration(trial.ended_at - trial.started_at) if trial.outcome else "",
            }
        )
    if rows:
        yield Table(rows, prose=("Settings", "Why", "Host", "Outcome"), title="Settings", wide=("Why", "Took"))
        yield Text(
            f"Each row is one boot, on the conversations that all boots share. {wording.WHY_ESTIMATES_DIFFER}", "quiet"
        )


def _outcome(review: Review, trial: Trial) -> Toned:
    if trial.outcome is None:
        return Toned(f"{'running' if review.study.state == 'running' else 'cut short'} ({trial.phase})")
    if trial.cause:
        cause = wording.clip(wording.one_line(trial.cause), _LONGEST_CAUSE)
        return Toned(f"{trial.outcome}: {cause}", "plain" if trial.outcome == "interrupted" else "bad")
    newest = max(other.probe_revision for other in review.study.trials)
    remarks = {
        "older prompts, so not compared": trial.probe_revision < newest,
        "busy host": bool(trial.readings.disturbance),
        "throttled": trial.readings.throttled,
    }
    remark = next((words for words, applies in remarks.items() if applies), "")
    return Toned(f"{trial.outcome} ({remark})" if remark else trial.outcome)
