"""A second chance for a value that has only ever been in failed trials.

Its speed is unknown, so no expected gain speaks for it, and yet a partner may have been to blame each time.
"""

from __future__ import annotations

import numpy as np

from autotune.analysis.evidence import Evidence
from autotune.search.budget import Budget
from autotune.search.pool import distinct
from autotune.space import Settings

_FROM = 0.3  # of the limit, by when the search has cleared most values by itself
_LEAST_SURVIVAL = 0.35
_NEARLY_AS_SAFE = 0.85


def retrial(evidence: Evidence) -> Settings | None:
    """Such a value in the fastest of the sound settings where it is likeliest to survive."""
    study, encoding = evidence.study, evidence.encoding
    if Budget(study).progress < _FROM:
        return None
    known, flying = evidence.known_rows, evidence.flying_rows
    sound = encoding.encode(trial.settings for trial in evidence.measured)
    parents = {knob.when[0] for knob in encoding.knobs if knob.when}
    for column, knob in enumerate(encoding.knobs):
        # A scale's value is known by its neighbours, and a method cannot change without its token count.
        if knob.when or knob.name in parents or encoding.ranks[column] is not None:
            continue
        for code in np.setdiff1d(known[:, column], np.append(sound[:, column], flying[:, column])):
            rows = sound.copy()
            rows[:, column] = code
            rows = distinct(rows, known)
            rows = rows[np.array([study.space.allows(encoding.decode(row)) for row in rows], dtype=bool)]
            survival = evidence.survival(rows)
            if survival.max(initial=0.0) > _LEAST_SURVIVAL:
                safest = rows[survival > _NEARLY_AS_SAFE * survival.max()]
                return encoding.decode(safest[evidence.speed.mean(safest).argmax()])
    return None
