"""Gives the verdict's trial the verdict's figures wherever else it appears, and puts all others on their scale.

Analysis estimates its gain several times over: from all its boots, from a regression, and from fresh boots alone. Only
the last is free of the luck that made it the winner, so that is the one that a person is shown.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autotune.analysis import compared
from autotune.analysis.findings import (
    Candidate,
    CellChoice,
    Effect,
    Findings,
    Sensitivity,
    TokenCurve,
    TurnFigures,
    Verdict,
    WorkloadWinner,
)
from autotune.models.interval import Interval
from autotune.objectives import OBJECTIVES, lead_of
from autotune.records import Objective, Study
from autotune.report import wording
from autotune.space import METHOD, RECIPE, TOKENS, Settings, changes, holds, spell


def candidates(study: Study, findings: Findings) -> tuple[Candidate, ...]:
    verdict = findings.verdict
    baseline = next((c for c in findings.candidates if c.settings == study.baseline), None)
    if verdict is None or baseline is None:
        return findings.candidates
    lead, shown = lead_of(study.goal), _with_figures(baseline, verdict.before)

    def retold(candidate: Candidate) -> Candidate:
        if candidate is baseline:
            return shown
        if candidate.settings == verdict.settings:
            return _winner(candidate, shown, verdict, lead)
        return _by_its_speedup(_on_the_scale(candidate, baseline, shown), shown, lead)

    return tuple(map(retold, findings.candidates))


def _by_objective(turn: TurnFigures) -> dict[Objective, float | None]:
    return {"latency": turn.latency_ms, "ttft": turn.ttft_ms, "speed": turn.decode_tps}


def _with_figures(candidate: Candidate, turn: TurnFigures) -> Candidate:
    known = {objective: Interval(value) for objective, value in _by_objective(turn).items() if value}
    return replace(candidate, objectives={**candidate.objectives, **known})


def _winner(candidate: Candidate, baseline: Candidate, verdict: Verdict, lead: Objective) -> Candidate:
    fresh = replace(_with_figures(candidate, verdict.after), speedup=verdict.speedup)
    fresh = _by_its_speedup(fresh, baseline, lead, _by_objective(verdict.after).get(lead))
    return replace(fresh, loss=verdict.loss or candidate.loss)


def _on_the_scale(candidate: Candidate, pooled: Candidate, shown: Candidate) -> Candidate:
    """Fresh boots have other prompts than the search, so each figure moves as the baseline's did between the two."""
    objectives = dict(candidate.objectives)
    for name in objectives.keys() & pooled.objectives.keys() - {"quality"}:
        factor, own = shown.objectives[name].estimate / pooled.objectives[name].estimate, objectives[name]
        objectives[name] = Interval(factor * own.estimate, *(factor * bound for bound in wording.bounds(own) or ()))
    return replace(candidate, objectives=objectives)


def _by_its_speedup(
    candidate: Candidate, baseline: Candidate, lead: Objective, known: float | None = None
) -> Candidate:
    """On the deciding objective, its figure is the baseline's by the speed-up, and has that interval."""
    if candidate.speedup is None or lead not in baseline.objectives:
        return candidate
    before, power = baseline.objectives[lead].estimate, -1 if OBJECTIVES[lead].minimised else 1
    after = known or before * candidate.speedup.estimate**power
    span = sorted(before * bound**power for bound in wording.bounds(candidate.speedup) or () if bound > 0)
    figure = Interval(after, *span) if len(span) == 2 else Interval(after)
    return replace(candidate, objectives={**candidate.objectives, lead: figure})


def cells(findings: Findings) -> tuple[CellChoice, ...]:
    """The named cells, the deciding one first, and any other in which a winner was found."""
    if findings.verdict is None:
        return ()
    found = {(cell.workload, cell.concurrency, cell.depth): cell for cell in findings.cells}
    for winner in findings.winners:
        found.setdefault((winner.workload, winner.concurrency, winner.depth), _as_choice(winner))
    return tuple(found.values())


def _as_choice(winner: WorkloadWinner) -> CellChoice:
    of_verdict = Interval(winner.speedup.estimate / winner.lead.estimate) if winner.lead else winner.speedup
    return CellChoice(winner.workload, winner.concurrency, winner.depth, winner.trial, winner.speedup, of_verdict)


def effects(study: Study, found: Sensitivity, verdict: Verdict | None, shown: Sequence[Candidate]) -> Sensitivity:
    """Where an effect or a point of a curve amounts to the changes of one row of `shown`, it has that row's gain."""
    # What a whole recipe does in a comparison is in the ranking.
    found = replace(found, effects=_of_knobs(found.effects), contributions=_of_knobs(found.contributions))
    rows = [row for row in shown if row.outcome == "measured" and row.settings != study.baseline]
    winner = next((row for row in rows if verdict and row.settings == verdict.settings), None)
    by_knobs = compared.by_knobs(study)
    knobs = {row.trial: study.recipe_knobs[spell(row.settings[RECIPE])] if by_knobs else row.settings for row in rows}
    study = by_knobs or study

    def amounts_to(effect: Effect, row: Candidate) -> bool:
        whole, own = changes(study.baseline, knobs[row.trial]), changes(effect.instead_of, effect.values)
        details = {knob.name for knob in study.space.knobs if knob.when and knob.when[0] in whole}
        return holds(whole, own) and whole.keys() <= own.keys() | details

    def retold(effect: Effect) -> Effect:
        if winner and winner.speedup and amounts_to(effect, winner):
            loss = verdict.loss if verdict and study.plain is None else None
            values = {**effect.values, **changes(study.baseline, knobs[winner.trial])}
            quality = _as_gain(loss) if loss else effect.quality
            return replace(effect, values=values, speedup=winner.speedup, quality=quality)
        # With more rows than one, it is their average.
        holders = [row for row in rows if holds(knobs[row.trial], effect.values)]
        own = holders[0].speedup if len(holders) == 1 and amounts_to(effect, holders[0]) else None
        return replace(effect, speedup=own) if own and effect.speedup and wording.bounds(own) else effect

    curves = found.curves
    for row in rows:
        if row.speedup:
            curves = tuple(_curve(study, curve, knobs[row.trial], row.speedup) for curve in curves)
    return replace(
        found,
        effects=tuple(map(retold, found.effects)),
        contributions=tuple(effect for effect in found.contributions if not (winner and amounts_to(effect, winner))),
        curves=curves,
    )


def _of_knobs(effects: tuple[Effect, ...]) -> tuple[Effect, ...]:
    return tuple(effect for effect in effects if RECIPE not in effect.values)


def _as_gain(loss: Interval) -> Interval:
    span = wording.bounds(loss)
    return Interval(-loss.estimate, -span[1], -span[0]) if span else Interval(-loss.estimate)


def _curve(study: Study, curve: TokenCurve, settings: Settings, speedup: Interval) -> TokenCurve:
    """A curve holds the other knobs at the baseline's values, so `settings` are on it only if they do too."""
    speculation = {METHOD, *(knob.name for knob in study.space.knobs if knob.when)}
    method = spell({**study.fixed, **settings}.get(METHOD))
    if method != curve.method or not changes(study.baseline, settings).keys() <= speculation:
        return curve
    points = (replace(p, speedup=speedup) if p.tokens == settings.get(TOKENS) else p for p in curve.points)
    return replace(curve, points=tuple(points))
