"""Chooses boots that only complete the sensitivity table."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autotune.analysis.assessment import Assessment
from autotune.analysis.cell_choices import unscored_leaders
from autotune.analysis.findings import Candidate
from autotune.search.acquisition import survival
from autotune.search.proposal import Proposal
from autotune.space import TOKENS, Knob, Settings, Value, holds, key_of

_AS_SAFE = 0.1  # chances of surviving that differ by less count as equal, and the earlier settings are taken


def once_values(assessment: Assessment) -> Proposal | None:
    """Propose a value that is booted once and crossed with nothing, if one has not been."""
    for knob in assessment.study.space.knobs:
        for value in knob.once:
            tried = any(holds(trial.settings, {knob.name: value}) for trial in assessment.evidence.finished)
            if not tried and (step := _with_value(assessment, knob, value)):
                return step
    return None


def next_gap(assessment: Assessment) -> Proposal | None:
    """Propose a cell's unscored leader, or a value without a figure. A token count needs none: it has its curve."""
    if step := once_values(assessment):
        return step
    for _, leader in unscored_leaders(assessment):
        if all(trial.purpose != "repeat" for trial in leader.boots):
            return Proposal(leader.settings, "repeat")
    for knob, value, having in _values(assessment):
        is_priced = any(holds(trial.settings, {knob.name: value}) for trial in assessment.timing.uncached)
        if not having and value not in knob.once and not is_priced:
            if step := _with_value(assessment, knob, value):
                return step
        elif having and all(_lacks_quality(assessment, candidate, knob, value) for candidate in having):
            fresh = [candidate for candidate in having if all(trial.purpose != "repeat" for trial in candidate.boots)]
            best = max(having, key=assessment.net_gain)
            if len(fresh) == len(having) and not assessment.is_suspect_under_load(best):
                return Proposal(best.settings, "repeat")
    return None


def _values(assessment: Assessment) -> Iterator[tuple[Knob, Value, list[Candidate]]]:
    for knob in assessment.study.space.knobs:
        for value in knob.values if knob.name != TOKENS else ():
            sound = [c for c in assessment.evidence.sound if knob.active(c.settings)]
            yield knob, value, [candidate for candidate in sound if holds(candidate.settings, {knob.name: value})]


def _lacks_quality(assessment: Assessment, candidate: Candidate, knob: Knob, value: Value) -> bool:
    """Tell whether it has neither run the suite nor been read, on a value that differs from the baseline's."""
    read = any(trial.divergence and trial.divergence.kl is not None for trial in candidate.boots)
    changed = not holds(assessment.study.baseline, {knob.name: value})
    return changed and assessment.scoring.judges and not read and not assessment.scoring.passes(candidate)


def _with_value(assessment: Assessment, knob: Knob, value: Value) -> Proposal | None:
    """Make this one change, so that its effect stands alone, to the sound settings in which it is safest."""
    study, evidence = assessment.study, assessment.evidence
    taken = {key_of(trial.settings) for trial in study.trials if trial.outcome != "interrupted"}
    changed = (_changed(assessment, candidate.settings, knob, value) for candidate in evidence.sound)
    options = [one for one in changed if one and key_of(one) not in taken and study.space.allows(one)]
    chances = survival(assessment, evidence.encoding.encode(options))
    # Nothing is to be won here, so it takes better than even odds.
    if chances.max(initial=0.0) < 1 / 2:
        return None
    return Proposal(options[int(np.argmax(chances > chances.max() - _AS_SAFE))], "search")


def _changed(assessment: Assessment, settings: Settings, knob: Knob, value: Value) -> Settings | None:
    if not knob.active(settings):
        return None
    wanted, found = {**settings, knob.name: value}, dict[str, Value]()
    for each in assessment.study.space.knobs:
        if each.active(found):
            kept = each.name in wanted and (each.active(settings) or each is knob)
            found[each.name] = wanted[each.name] if kept else each.values[len(each.values) // 2]
    return found
