"""Groups a study's finished trials by their settings. The search and the verdict both decide from this."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from autotune.analysis import flaws
from autotune.analysis.findings import Candidate
from autotune.analysis.rescoring import against_reference
from autotune.analysis.revisions import comparable
from autotune.analysis.shortfalls import Shortfall, shortfall
from autotune.models import priors
from autotune.models.causes import Causes, causes_of
from autotune.models.encoding import encoding_of
from autotune.models.faults import Faults
from autotune.models.figures import grouped, settings_key
from autotune.models.memo import Floats, Ints
from autotune.records import Check, Failure, Study, Trial
from autotune.space import key_of


def blind_checks(reference: Trial) -> tuple[str, ...]:
    """Return the checks that count against nobody, since the reference fails them or only just passes."""
    return tuple(check.name for check in reference.checks if check.passed is False or check.shaky)


def failed_checks(trial: Trial, reference: Trial) -> list[Check]:
    """Return the failed checks that count: they are not blind, or break on requests that the reference serves."""
    telling = {check.name for check in reference.checks}.difference(blind_checks(reference))
    served = {check.name for check in reference.checks if check.intact}
    failed = [check for check in trial.checks if check.passed is False]
    return [check for check in failed if check.name in telling or (check.intact is False and check.name in served)]


class Evidence:
    """A study's candidates, and the models of their failures. It needs a measured baseline."""

    def __init__(self, study: Study) -> None:
        self.study, self.encoding = against_reference(comparable(study)), encoding_of(study)
        self.finished = [trial for trial in self.study.trials if trial.outcome not in (None, "interrupted")]
        self.measured = [trial for trial in self.finished if trial.outcome == "measured"]
        self.reference_trial = self.study.reference or self.measured[0]
        anchors = (key_of(study.baseline), settings_key(self.reference_trial))
        groups = grouped(self.finished, settings_key)
        self.candidates = {key: _candidate(trials, is_anchor=key in anchors) for key, trials in groups.items()}
        self.baseline, self.reference = (self.candidates[key] for key in anchors)
        self.baseline_row, self.reference_row = self.rows([self.baseline, self.reference])

    def rows(self, candidates: Sequence[Candidate]) -> Ints:
        return self.encoding.encode(candidate.settings for candidate in candidates)

    @cached_property
    def sound(self) -> list[Candidate]:
        """The candidates that were measured and never failed."""
        return [candidate for candidate in self.candidates.values() if candidate.outcome == "measured"]

    @cached_property
    def causes(self) -> Causes:
        return self._causes_from(self.reference_row)

    def _causes_from(self, row: Ints) -> Causes:
        return causes_of(self.encoding, tuple(row.tolist()))

    @cached_property
    def baseline_corruption(self) -> str | None:
        found = flaws.corruption(self.baseline.measured, self.reference.measured)
        return found.cause if found and self.reference is not self.baseline else None

    @cached_property
    def baseline_failures(self) -> tuple[str, ...]:
        """Checks that are not blind and that the baseline fails on most of its boots; `replies` if those are broken."""
        if self.reference is self.baseline:
            return ()
        boots = self.baseline.measured
        failures = Counter(check.name for trial in boots for check in failed_checks(trial, self.reference_trial))
        failed = [name for name, count in failures.items() if 2 * count > len(boots)]
        return (*failed, *(["replies"] if self.baseline_corruption else []))

    @cached_property
    def shortfalls(self) -> dict[str, Shortfall]:
        """What sound candidates give up against the baseline, by their keys."""
        standards = self.baseline.measured, self.reference.measured
        rivals = (candidate for candidate in self.sound if candidate is not self.baseline)
        return {rival.key: found for rival in rivals if (found := shortfall(self.study, rival.measured, *standards))}

    @cached_property
    def faults(self) -> dict[str, Faults]:
        """A model of each way to fail. Getting past one stage clears only that stage."""
        crashed = [trial for trial in self.finished if trial.outcome == "crashed"]
        at_boot = [trial for trial in crashed if not trial.failure or trial.failure.phase == "boot"]
        under_load = [trial for trial in crashed if trial.failure and trial.failure.phase != "boot"]
        damaged = [trial for trial in self.finished if trial.outcome == "damaged"]
        booted = self.measured + damaged + under_load
        corrupt = [trial for trial in damaged if trial.failure and trial.failure.kind == "overlap"]
        failed_a_check = [trial for trial in damaged if not trial.failure or trial.failure.kind != "overlap"]
        worn = [trial for trial in failed_a_check if trial.soaked]
        damaged = [trial for trial in failed_a_check if not trial.soaked]
        damaged += self.baseline.measured[:1] if self.baseline_failures else []
        sound = [trial for candidate in self.sound for trial in candidate.measured]
        checked = [t for t in sound if not (self.baseline_failures and settings_key(t) == self.baseline.key)]
        use = [priors.LONG_USE if trial.soaked or trial.items else 1 for trial in sound]
        overlap = [flaws.overlapping_replies([trial]) for trial in checked]
        found = {
            "boot": Faults(self.encoding, self.causes, priors.BOOT_CRASH, at_boot, booted),
            "load": Faults(self.encoding, self.causes, priors.LOAD_CRASH, under_load, sound, use),
            "checks": Faults(self.encoding, self.causes, priors.FAILED_CHECK, damaged, checked),
            "overlap": Faults(self.encoding, self.causes, priors.CORRUPTION, corrupt, checked, overlap),
        }
        if worn:  # these passed the checks until the soak, so only a soak clears their relatives
            soaked = [trial for trial in checked if trial.soaked]
            found["wear"] = Faults(self.encoding, self.causes, priors.FAILED_CHECK, worn, soaked)
        return found | self._shortfall_models(sound)

    def _shortfall_models(self, sound: Sequence[Trial]) -> dict[str, Faults]:
        """Model which changes to the baseline cause shortfalls. Only a test at long context clears that kind."""
        failed: dict[str, list[Trial]] = {}
        for key, found in self.shortfalls.items():
            trial = replace(self.candidates[key].measured[-1], failure=Failure(found.sentence, "probe"))
            failed.setdefault("long_context" if found.kind == "long_context" else "capacity", []).append(trial)
        passed = [trial for trial in sound if settings_key(trial) not in self.shortfalls]
        cleared = {"capacity": passed, "long_context": [trial for trial in passed if trial.long_context]}
        return {
            stage: Faults(
                self.encoding, self._causes_from(self.baseline_row), priors.FAILED_CHECK, trials, cleared[stage]
            )
            for stage, trials in failed.items()
        }

    def survival(self, codes: Ints, passed: Sequence[str] = ()) -> Floats:
        """Return the chance that each row gets past every stage other than those in `passed`."""
        ahead = [faults for stage, faults in self.faults.items() if stage not in passed]
        chance: Floats = np.prod([1 - faults.chance(codes) for faults in ahead], axis=0)
        return chance


def _candidate(trials: Sequence[Trial], *, is_anchor: bool) -> Candidate:
    failures = [trial.outcome for trial in trials if trial.outcome and trial.outcome != "measured"]
    first = next((trial for trial in trials if trial.outcome == "measured"), trials[0])
    numbers = tuple(trial.number for trial in trials)
    outcome = failures[0] if failures and not is_anchor else "measured"
    return Candidate(first.number, numbers, first.settings, outcome, boots=tuple(trials))
