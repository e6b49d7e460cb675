"""How a trial is begun and ended in the Optuna study. The caller holds a transaction around each step."""

from __future__ import annotations

from collections.abc import Callable

import optuna
from optuna.storages import BaseStorage
from optuna.trial import TrialState

from autotune.records import Study, Trial
from autotune.search.parameters import distributions_holding, params_of, suggest
from autotune.search.samplers import sampler_for
from autotune.space import Settings, changes, describe
from autotune.store import codec, results

RECORD = "autotune"  # the user attribute of each trial that holds the whole record


def sample(storage: BaseStorage, study: Study) -> tuple[int, Settings]:
    """Begin a trial with the settings that the study's sampler chooses. Return Optuna's id and those settings."""
    trial = _open(storage, study).ask()
    return trial._trial_id, suggest(trial, study)


def enqueue(storage: BaseStorage, study: Study, settings: Settings) -> tuple[int, Settings]:
    """Begin a trial with the given settings. Return Optuna's id and those settings."""
    optuna_study = _open(storage, study)
    optuna_study.enqueue_trial(params_of(study.space, settings))
    return optuna_study.ask(distributions_holding(study, settings))._trial_id, settings


def _open(storage: BaseStorage, study: Study) -> optuna.Study:
    optuna_study = optuna.Study(study.name, storage, sampler_for(study))
    for queued in optuna_study.get_trials(deepcopy=False, states=(TrialState.WAITING,)):
        # Another program enqueued it. Optuna would hand it out next, under a number that is not the record's.
        storage.set_trial_state_values(queued._trial_id, TrialState.FAIL)
    return optuna_study


def label(storage: BaseStorage, trial_id: int, study: Study, trial: Trial) -> None:
    """Say in the trial's user attributes why it is booted, and what it changes."""
    storage.set_trial_user_attr(trial_id, "purpose", trial.purpose)
    storage.set_trial_user_attr(trial_id, "changes", describe(changes(study.baseline, trial.settings)))


def tell(storage: BaseStorage, trial_id: int, study: Study, trial: Trial, scrub: Callable[[str], str]) -> None:
    """Finish the trial. `study` holds the other trials, among which is the reference for its quality."""
    result = results.result_of(study, trial)
    for key, value in result.attributes.items():
        storage.set_trial_user_attr(trial_id, key, codec.Encoder(scrub).encode(value, quoted=True))
    if result.excess_loss is not None:
        storage.set_trial_system_attr(trial_id, results.CONSTRAINTS, [result.excess_loss])
    storage.set_trial_state_values(trial_id, result.state, result.values)
