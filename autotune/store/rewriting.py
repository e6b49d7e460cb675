"""Changes to finished trials, for which Optuna has no call. Ids, dates and other programs' attributes are kept."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from optuna.storages import BaseStorage

from autotune.records import Study, Trial
from autotune.search.parameters import distributions_holding, params_of
from autotune.store import codec, optuna_trials, results
from autotune.store.database import Database
from autotune.store.header import HEADER, encode_header, write_prompts

_OF_THE_STUDY = "trial_id in (select trial_id from trials where study_id = :study)"


def rewrite(
    database: Database, study_id: int, study: Study, unreadable: Collection[int], scrub: Callable[[str], str]
) -> None:
    """Store `study` with today's directions, parameters and values. The caller holds a transaction.

    Optuna refuses to change any of these, or a finished trial, so they are first removed or reopened in SQL.
    """
    storage = database.storage
    for table in ("trial_params", "trial_values"):
        database.execute(f"delete from {table} where {_OF_THE_STUDY}", study=study_id)
    database.execute("delete from study_directions where study_id = :study", study=study_id)
    for place, direction in enumerate(results.directions(study.goal)):
        insert = "insert into study_directions (study_id, objective, direction) values (:study, :place, :direction)"
        database.execute(insert, study=study_id, place=place, direction=direction.name)
    storage.set_study_system_attr(study_id, results.METRIC_NAMES, results.metric_names(study.goal))
    write_prompts(database, study_id, study, scrub)
    storage.set_study_user_attr(study_id, HEADER, encode_header(study, scrub))

    query = "select trial_id, number, state, datetime_complete from trials where study_id = :study order by number"
    for row in database.execute(query, study=study_id):
        if row.number in unreadable:  # its record stays as it is, but without values it cannot count as complete
            database.execute("update trials set state = 'FAIL' where trial_id = :trial", trial=row.trial_id)
            continue
        trial = study.trials[row.number]
        database.execute("update trials set state = 'RUNNING' where trial_id = :trial", trial=row.trial_id)
        _restate(storage, row.trial_id, study, trial, scrub)
        if row.state != "RUNNING":
            optuna_trials.tell(storage, row.trial_id, replace(study, trials=study.trials[: row.number]), trial, scrub)
            restore = "update trials set datetime_complete = :date where trial_id = :trial"
            database.execute(restore, date=row.datetime_complete, trial=row.trial_id)


def withdraw_values(database: Database, study_id: int, numbers: Collection[int]) -> None:
    """Take the values from trials that were timed on other prompts, so that Optuna's tools do not compare them.

    Their figures stay in their user attributes.
    """
    for number in numbers if database.address else ():
        trial_id = database.storage.get_trial_id_from_study_id_trial_number(study_id, number)
        database.execute("delete from trial_values where trial_id = :id", id=trial_id)
        database.execute("update trials set state = 'FAIL' where trial_id = :id and state = 'COMPLETE'", id=trial_id)


def _restate(storage: BaseStorage, trial_id: int, study: Study, trial: Trial, scrub: Callable[[str], str]) -> None:
    params = params_of(study.space, trial.settings)
    for name, distribution in distributions_holding(study, trial.settings).items():
        storage.set_trial_param(trial_id, name, distribution.to_internal_repr(params[name]), distribution)
    storage.set_trial_user_attr(trial_id, optuna_trials.RECORD, codec.encode(trial, scrub))
    optuna_trials.label(storage, trial_id, study, trial)
