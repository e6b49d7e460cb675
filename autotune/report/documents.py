"""The JSON that `--json` prints. Keys are a contract: add to them, rename none. What was not measured is null."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from autotune.analysis.findings import Candidate, Effect, Sensitivity, TurnFigures
from autotune.cells import describe_errors
from autotune.models.interval import Interval
from autotune.quality.suites import scorecard
from autotune.records import Check, Divergence, Objective, Speed, Study, Trial
from autotune.report.amounts import WITH_GAINS
from autotune.report.next_steps import how_to_settle
from autotune.report.progress import log_path, time_left
from autotune.report.review import Review
from autotune.report.verdict import headline
from autotune.report.wording import finite
from autotune.speed.figures import latency_percentiles, ttft_percentiles

if TYPE_CHECKING:
    from autotune.probe_result import ProbeResult

Document = dict[str, Any]


def study_document(study: Study) -> Document:
    """Build the JSON of `study show`. Trials in flight are left out, and `status_document` has them."""
    review = Review(study)
    findings = review.findings
    return {
        "name": study.name,
        "state": study.state,
        "trials": [_trial(review, trial) for trial in review.finished],
        "front": list(findings.front),
        "verdict": _verdict(review),
        "ranking": [_candidate(candidate) for candidate in review.candidates],
        "winners": [
            {
                "workload": winner.workload,
                "concurrency": winner.concurrency,
                "depth": winner.depth,
                "trial": winner.trial,
                "speedup": _interval(winner.speedup),
            }
            for winner in findings.winners
        ],
        "cells": [
            {
                "workload": cell.workload,
                "concurrency": cell.concurrency,
                "depth": cell.depth,
                "trial": cell.trial,
                "speedup": _interval(cell.speedup),
                "verdict_speedup": _interval(cell.verdict_speedup),
            }
            for cell in findings.cells
        ],
        "alarm": findings.alarm,
        "avoid": [
            {
                "values": dict(avoid.values),
                "only_with": dict(avoid.only_with),
                "harm": avoid.harm,
                "cause": avoid.cause,
                "trials": list(avoid.trials),
            }
            for avoid in findings.avoid
        ],
        "sensitivity": _sensitivity(review.sensitivity),
        "diagnosis": [asdict(finding) for finding in study.findings],
        "untried_drafters": dict(study.untried_drafters),
        "drift": _interval(findings.drift),
        "blind_checks": list(findings.blind_checks),
        "notes": list(filter(None, (findings.unsteadiness, *findings.warnings, *study.notes))),
    }


def status_document(study: Study) -> Document:
    """Build the JSON that says how far a study has got, without running the analysis."""
    outcomes = [trial.outcome for trial in study.trials]
    now = time.time()
    left = time_left(study, now) if study.state == "running" else None
    return {
        "name": study.name,
        "state": study.state,
        "outcomes": {name: outcomes.count(name) for name in ("measured", "damaged", "crashed", "interrupted")},
        "trial_limit": study.goal.trials,
        "elapsed_s": study.elapsed_s,
        "budget_s": finite(study.goal.budget_s),
        "until": study.goal.until,
        "ends_at": finite(now + max(left[0], 0)) if left else None,
        "in_flight": [
            {
                "number": trial.number,
                "settings": dict(trial.settings),
                "host": trial.host,
                "phase": trial.phase,
                "progress": {"done": trial.progress[0], "total": trial.progress[1]} if trial.progress else None,
                "log": str(log_path(study, trial)),
            }
            for trial in study.trials
            if trial.outcome is None and study.state == "running"
        ],
    }


def probe_document(result: ProbeResult) -> Document:
    return {
        "model": result.model,
        "workloads": [_workload(speed) for speed in result.speeds],
        "checks": _checks(result.checks),
        "quality": finite(result.quality),
        "suite": result.suite.name,
        "items": [
            {"name": item.name, "score": finite(item.score), "category": item.category, "difficulty": item.difficulty}
            for item in result.items
        ],
        "responsiveness": scorecard.responsiveness(result.items),
        "deployability": scorecard.deployability(result.items),
        "notes": list(result.notes),
    }


def _workload(speed: Speed) -> Document:
    return {
        "name": speed.workload,
        "concurrency": speed.concurrency,
        "depth": speed.depth,
        "decode_tps": finite(speed.decode_tps),
        "prefill_tps": finite(speed.prefill_tps),
        "ttft_ms": finite(speed.ttft_ms),
        "latency_ms": finite(speed.latency_ms),
        "total_tps": finite(speed.total_tps),
        "ttft_percentiles_ms": _percentiles(ttft_percentiles(speed)),
        "latency_percentiles_ms": _percentiles(latency_percentiles(speed)),
        "acceptance": [finite(share) for share in speed.acceptance] or None,
        "cache_hit_rate": finite(speed.cache_hit_rate),
        "preemptions": speed.preemptions,
        "samples": len(speed.samples),
        "errors": describe_errors(speed),
        "replies": speed.replies,
        "flaws": [{"prompt": flaw.prompt, "kind": flaw.kind, "reply": flaw.reply} for flaw in speed.flaws],
    }


def _percentiles(by_percent: dict[int, float]) -> Document | None:
    return {f"p{percent}": finite(value) for percent, value in by_percent.items()} or None


def _interval(interval: Interval | None) -> Document | None:
    if interval is None:
        return None
    return {"estimate": finite(interval.estimate), "low": finite(interval.low), "high": finite(interval.high)}


def _trial(review: Review, trial: Trial) -> Document:
    return {
        "number": trial.number,
        "settings": dict(trial.settings),
        "argv": list(trial.argv),
        "outcome": trial.outcome,
        "cause": trial.cause,
        "speed": finite(trial.speed),
        "quality": review.quality(trial.items),
        "purpose": trial.purpose,
        "host": trial.host,
        "workloads": [_workload(speed) for speed in trial.speeds],
        "checks": _checks(trial.checks),
        "latency_ms": finite(trial.speeds[0].latency_ms) if trial.speeds else None,
        "soak": _workload(trial.soak) if trial.soak else None,
        "divergence": _divergence(trial.divergence) if trial.divergence else None,
        "disturbance": trial.readings.disturbance,
    }


def _divergence(reading: Divergence) -> Document:
    return {
        "kl": finite(reading.kl),
        "error": finite(reading.error),
        "same_top": finite(reading.same_top),
        "positions": reading.positions,
        "method": reading.method,
    }


def _turn(figures: TurnFigures) -> Document:
    return {name: finite(value) for name, value in vars(figures).items()}


def _checks(checks: Iterable[Check]) -> list[Document]:
    return [
        {"name": check.name, "passed": check.passed, "detail": check.detail, "reply": check.reply}
        for check in checks
        if check.passed is not None
    ]


def _verdict(review: Review) -> Document | None:
    if (verdict := review.findings.verdict) is None:
        return None
    repair, held, settling = verdict.repair, verdict.capacity, how_to_settle(review.study, review.verdict)
    side_effects = review.chosen.side_effects if review.chosen else {}
    return {
        "kind": verdict.kind,
        "trial": verdict.trial,
        "speedup": _interval(verdict.speedup) or dict.fromkeys(("estimate", "low", "high")),
        "settings": dict(verdict.settings),
        "text": headline(review),
        "reason": verdict.reason,
        "fresh_boots": verdict.fresh_boots,
        "loss": _interval(verdict.loss),
        "soaked": verdict.soaked,
        "repair": repair
        and {
            "loss": _interval(repair.loss),
            "failed_checks": list(repair.failed_checks),
            "changes": dict(repair.changes),
        },
        "objective": review.lead,
        "before": _turn(verdict.before),
        "after": _turn(verdict.after),
        "worse": list(verdict.worse),
        "fresh_turns": verdict.fresh_turns,
        "capacity": {"baseline": held.baseline, "winner": held.winner} if held else None,
        "gains": _gains(verdict.gains),
        "before_sample": asdict(verdict.before_sample),
        "after_sample": asdict(verdict.after_sample),
        "quick": review.study.probes.quick,
        "unverified": list(verdict.unverified),
        "side_effects": {knob: {"before": before, "after": after} for knob, (before, after) in side_effects.items()},
        "long_context": asdict(verdict.long_context) if verdict.long_context else None,
        "passed_over": verdict.passed_over,
        "settling_s": finite(verdict.settling_s),
        "resume": settling.command if settling else None,
    }


def _gains(gains: Mapping[Objective, Interval]) -> Document:
    return {objective: _interval(gains.get(objective)) for objective in WITH_GAINS}


def _candidate(candidate: Candidate) -> Document:
    return {
        "rank": candidate.rank,
        "trial": candidate.trial,
        "trials": list(candidate.trials),
        "settings": dict(candidate.settings),
        "outcome": candidate.outcome,
        "objectives": {name: _interval(value) for name, value in candidate.objectives.items()},
        "speedup": _interval(candidate.speedup),
        "loss": _interval(candidate.loss),
        "safety_regressions": list(candidate.safety_regressions),
        "shortfall": candidate.shortfall,
    }


def _sensitivity(found: Sensitivity) -> Document:
    return {
        "effects": [_effect(effect) for effect in found.effects],
        "interactions": [_effect(effect) for effect in found.interactions],
        "contributions": [_effect(effect) for effect in found.contributions],
        "curves": [
            {
                "method": curve.method,
                "points": [
                    {"tokens": point.tokens, "speedup": _interval(point.speedup), "measured": point.measured}
                    for point in curve.points
                ],
                "acceptance": [finite(share) for share in curve.acceptance],
                "drafted_tokens": curve.drafted_tokens,
            }
            for curve in found.curves
        ],
    }


def _effect(effect: Effect) -> Document:
    return {
        "values": dict(effect.values),
        "instead_of": dict(effect.instead_of),
        "speed": _interval(effect.speed),
        "speed_reading": effect.speed_reading,
        "quality": _interval(effect.quality),
        "quality_reading": effect.quality_reading,
        "trials": effect.trials,
        "speedup": _interval(effect.speedup),
        "speedup_reading": effect.speedup_reading,
        "divergence": _interval(effect.divergence),
        "gains": _gains(effect.gains),
    }
