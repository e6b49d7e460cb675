"""The recommendation."""

from __future__ import annotations

from typing import Literal

from autotune.analysis.contest import Contender, Contest
from autotune.analysis.evidence import Evidence
from autotune.analysis.findings import Repair, Verdict
from autotune.models.figures import figure_of, ratio
from autotune.models.interval import Interval
from autotune.space import changes

_LEADER_RISK = 0.15  # the most for a leader that has not run the suite


_UNSCORABLE = "the suite could not score its replies; `--quality tools` or a file of your own prompts may."


def verdict(contest: Contest) -> Verdict:
    evidence, challengers = contest.evidence, contest.challengers
    if confirmed := [c for c in challengers if contest.is_confirmed(c)]:
        reason = "Fresh boots confirmed that it is faster."
        if evidence.needs_repair:
            reason = "Your recipe is clearly worse than plain settings, and these settings repair it."
        if faster := _unscorable_above(contest, confirmed[0]):
            reason += f" Trial {faster.standing.number} was faster still, but {_UNSCORABLE}"
        return _verdict(evidence, "better", confirmed[0], reason)
    leaders = [c for c in challengers if contest.is_acceptable(c)]
    leaders += [c for c in challengers if not evidence.is_scored(c.standing) and c.risk < _LEADER_RISK]
    if leaders:
        return _verdict(evidence, "unconfirmed", leaders[0], _what_is_missing(contest, leaders[0]))
    baseline = contest.contenders[evidence.baseline.key]
    if faster := _unscorable_above(contest, baseline):
        return _verdict(evidence, "unconfirmed", faster, f"The leader passed the checks, but {_UNSCORABLE}")
    if challengers:
        return _verdict(evidence, "unconfirmed", baseline, "Faster settings were found, but their quality is in doubt.")
    return _no_challenger(contest, baseline)


def _unscorable_above(contest: Contest, chosen: Contender) -> Contender | None:
    """The best settings that are clearly faster than `chosen` and that the suite could not judge."""
    for contender in contest.contenders.values():
        faster = contender.merit - chosen.merit > 2 * max(contender.doubt, chosen.doubt)
        if faster and contender.risk < 0.5 and contest.evidence.is_unscorable(contender.standing):
            return contender
    return None


def _no_challenger(contest: Contest, baseline: Contender) -> Verdict:
    evidence = contest.evidence
    tried, size = len(evidence.standings), evidence.study.space.size
    if tried == 1 < size:
        return _verdict(evidence, "unconfirmed", baseline, "No other settings have been tried.")
    extent = f" {tried} of {size} settings were tried." if tried < size else ""
    if extent and evidence.study.state != "finished":
        return _verdict(
            evidence, "unconfirmed", baseline, f"The study has not finished, and nothing leads yet.{extent}"
        )
    reason = "No other settings were measurably faster within the limit on quality."
    if any(contender.is_refuted for contender in contest.contenders.values()):
        reason = "On fresh boots the leader was not measurably faster than your recipe."
    return _verdict(evidence, "keep", baseline, reason + extent)


def _what_is_missing(contest: Contest, leader: Contender) -> str:
    evidence = contest.evidence
    if evidence.awaits_reference:
        return "Time ran out before the reference had run the suite, so quality was not measured."
    if evidence.judges_quality and evidence.passes(leader.standing) < 1:
        return "The leader has not run the whole suite."
    if not leader.pairs:
        return "The leader has not been measured against your recipe on fresh boots."
    if not leader.standing.soaked:
        return "The leader has not been soaked."
    return "The fresh boots so far cannot exclude that the leader is no faster."


def _verdict(
    evidence: Evidence, kind: Literal["better", "keep", "unconfirmed"], chosen: Contender, reason: str
) -> Verdict:
    standing, baseline = chosen.standing, evidence.baseline
    speedup = chosen.speedup
    if speedup is None and standing is not baseline:
        # The boots that chose a leader flatter it, so they give no interval.
        seen = ratio(standing.measured, baseline.measured, figure_of(evidence.lead), evidence.boot_noise)
        speedup = Interval(seen.estimate) if seen else None
    repair = None
    if evidence.needs_repair:
        failed = evidence.baseline_failures + baseline.safety_regressions
        loss = baseline.pair.loss if baseline.pair else None
        # Only a knob on which plain settings differ from the recipe can be what damaged it.
        suspects, made = (
            changes(baseline.settings, evidence.reference.settings),
            changes(baseline.settings, standing.settings),
        )
        repair = Repair(loss, failed, {name: value for name, value in made.items() if name in suspects} or made)
    return Verdict(
        kind,
        standing.number,
        standing.settings,
        reason,
        speedup,
        fresh_boots=len(chosen.pairs),
        loss=evidence.loss(standing),
        passes=standing.scores.passes,
        soaked=standing.soaked,
        repair=repair,
    )
