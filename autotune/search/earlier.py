"""Turns what an earlier study found into priors that steer the search. No verdict rests on them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from autotune.analysis.assessment import Assessment
from autotune.models import priors
from autotune.models.faults import Faults
from autotune.models.fits import observations
from autotune.models.memo import Floats, Ints
from autotune.models.regression import Fit
from autotune.records import Lessons, Study, Trial
from autotune.space import Settings, Value, key_of, same


def fitted(study: Study, settings: Settings) -> Settings | None:
    """Fit another study's settings to this space, with the baseline's values for new knobs; None if they do not."""
    found: dict[str, Value] = {}
    for knob in study.space.knobs:
        if knob.active(found):
            found[knob.name] = value = settings.get(knob.name, study.baseline.get(knob.name, knob.values[0]))
            if not any(same(value, known) for known in knob.values + knob.beyond):
                return None
    return found if study.space.allows(found) else None


def favourites(study: Study) -> Iterator[Settings]:
    for settings in study.lessons.favourites if study.lessons else ():
        if found := fitted(study, settings):
            yield found


class Earlier:
    """The earlier study's speed-ups and failures, modelled as a study's own would be."""

    def __init__(self, assessment: Assessment, lessons: Lessons) -> None:
        study, evidence = assessment.study, assessment.evidence
        timed = [(found, ratio) for settings, ratio in lessons.speedups if (found := fitted(study, settings))]
        ran = [Trial(number, settings, "search") for number, (settings, _) in enumerate(timed)]
        logs = [math.log(ratio) for _, ratio in timed]
        seen = observations(evidence.encoding, ran, logs, [0.0] * len(ran))
        self._fit = Fit(evidence.encoding, seen, priors.WHOLE_FIGURE) if ran else None
        # What has been measured since clears an old failure, and its whole family with it.
        cleared = {candidate.key for candidate in evidence.sound}
        old = [found for settings in lessons.failed if (found := fitted(study, settings))]
        failed = [Trial(0, settings, "search") for settings in old if key_of(settings) not in cleared]
        self._faults = Faults(evidence.encoding, evidence.causes, priors.BOOT_CRASH, failed, ran + evidence.measured)

    @classmethod
    def of(cls, assessment: Assessment) -> Earlier | None:
        return cls(assessment, assessment.study.lessons) if assessment.study.lessons else None

    def survival(self, rows: Ints) -> Floats:
        return 1 - priors.OLD_FAILURE_HOLDS * self._faults.chance(rows)

    def blend(self, rows: Ints, anchor: Ints, leads: Floats, errors: Floats) -> tuple[Floats, Floats]:
        """Weigh this study's prediction of each row's lead over `anchor` with the earlier study's, by precision."""
        if not self._fit:
            return leads, errors
        old_leads, old_errors = self._fit.against(rows, anchor)
        own, old = errors**-2, 1 / (old_errors**2 + priors.OLD_GAIN_DRIFT**2)
        return (own * leads + old * old_leads) / (own + old), np.sqrt(1 / (own + old))
