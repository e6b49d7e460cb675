"""One stored study. It changes by one transaction at a time, so a kill at any moment leaves it whole."""

from __future__ import annotations

import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

from autotune.errors import AutotuneError, DamagedStudy, DatabaseUnavailable, InputError
from autotune.records import Failure, State, Study, Trial
from autotune.secrets import Secrets
from autotune.store import codec, migration, optuna_trials
from autotune.store.database import Database
from autotune.store.header import HEADER, decode_header, encode_header, read_prompts
from autotune.store.home import log_file, study_folder
from autotune.store.optuna_trials import RECORD
from autotune.store.rewriting import rewrite, withdraw_values
from autotune.store.workers import Worker

# Keys of the Optuna study's user attributes.
_FINISHED_AT = "autotune.finished_at_trial"
_WORKER = "autotune.worker."
_STOP = "autotune.stop."
_OLD_REVISION = "autotune.old_probe_revision"  # of a migrated study, for a trial that an old worker writes late
# What reading raises for a value that is no JSON, that is missing, or that has the wrong shape.
_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError)


class StoredStudy:
    """A study in its database, which `load` reads as a `Study`. Safe to share between threads.

    A trial is *sealed* once its outcome is final. One that lost its host or its worker stays unsealed until the
    host says whether it restarted, and trial 0 until it is measured, so that the baseline keeps that number.

    A study of an older format is migrated in memory as it is read, and in the database before it is first changed.
    """

    def __init__(self, database: Database, study_id: int, name: str) -> None:
        self.database = database
        self.name = name
        self.scrub: Callable[[str], str] = Secrets().scrub
        self._id = study_id
        self._mutex = threading.RLock()
        self._lock_holders: set[tuple[str, int]] = set()
        self._header_document: object = None
        self._trials: list[Trial] = []
        self._unsealed: dict[int, int] = {}  # trial number -> Optuna's id
        self._encoders: dict[int, codec.Encoder] = {}  # of the trials that are being saved
        self._unreadable: set[int] = set()
        self._is_old = False  # whether the database still holds an older format
        self._old_revision = 0
        with self._reading("its description"):
            self._prompts = read_prompts(database, study_id)
        self._attributes()
        self.folder = study_folder(self.header)

    def log_file(self, number: int) -> Path:
        return log_file(self.folder, number)

    @contextmanager
    def lock(self, purpose: str) -> Iterator[None]:
        """Exclude other threads and workers. A thread that holds the lock may take it again."""
        holder = purpose, threading.get_ident()
        if holder in self._lock_holders:
            yield
            return
        with self.database.guarded(), self.database.lock(f"{purpose}-{self.header.uid}"):
            self._lock_holders.add(holder)
            try:
                yield
            finally:
                self._lock_holders.remove(holder)

    def check_writable(self) -> None:
        """Raises InputError in a read-only home, where nothing can be locked."""
        with self.lock("header"):
            pass

    @contextmanager
    def _storage(self) -> Iterator[BaseStorage]:
        with self._mutex, self.database.guarded() as storage:
            yield storage

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except _UNREADABLE:
            raise DamagedStudy(self.name, what) from None

    def _attributes(self) -> dict[str, Any]:
        """Read the study's user attributes, and bring `header` up to date."""
        with self._storage() as storage, self._reading("its description"):
            try:
                attributes = storage.get_study_user_attrs(self._id)
            except KeyError:
                raise AutotuneError(f"Study {self.name!r} was deleted.") from None
            if self._header_document is None or attributes[HEADER] != self._header_document:
                self._read_header(attributes)
        return attributes

    def _read_header(self, attributes: dict[str, Any]) -> None:
        document = attributes[HEADER]
        codec.check_format(self.name, document["format"])
        if self._is_old:  # it may have been migrated since, which moves the prompts
            self._prompts = read_prompts(self.database, self._id)
        self._is_old = document["format"] < codec.FORMAT
        if self._is_old:
            self._old_revision = migration.probe_revision(document["study"])
            self.header = migration.upgraded_header(document["study"], self._prompts, self._old_trials())
        else:
            self._old_revision = attributes.get(_OLD_REVISION, 0)
            self.header = decode_header(document["study"], self._prompts)
        self._header_document = document

    def _old_trials(self) -> Iterator[Trial]:
        with self._storage() as storage:
            query = "select trial_id from trials where study_id = :study order by number"
            for (trial_id,) in self.database.execute(query, study=self._id):
                with suppress(*_UNREADABLE):
                    yield migration.decode_trial(storage.get_trial_user_attrs(trial_id)[RECORD], self._old_revision)

    def migrate(self) -> None:
        """Store the study in today's format, all or nothing. Raises InputError while an older autotune runs it."""
        if not self._is_old:
            return
        # An older autotune begins a trial or edits the header only under these locks, and checks the format then.
        with self.lock("trials"), self.lock("header"), self._mutex, self.database.transaction() as storage:
            workers = self.live_workers()
            if not self._is_old:
                return
            if workers:
                raise InputError(
                    f"Study {self.name} is being run by an older autotune, so this one can only read it. "
                    f"Wait for its end, or run `autotune study stop {self.name}`, and then try again."
                )
            self._refresh_trials()
            storage.set_study_user_attr(self._id, _OLD_REVISION, self._old_revision)
            study = replace(self.header, trials=tuple(self._trials))
            rewrite(self.database, self._id, study, self._unreadable, self.scrub)
        self._attributes()

    def _set(self, key: str, value: object) -> None:
        with self._storage() as storage:
            storage.set_study_user_attr(self._id, key, value)

    def load(self) -> Study:
        """Read the study as it stands. Sealed trials are read once, so calling this often is cheap."""
        with self._mutex:
            self._refresh_trials()
            if 0 in self._unreadable:
                raise DamagedStudy(self.name, "its baseline")
            attributes = self._attributes()
            workers = self._workers(attributes)
            alive = {host for host, worker in workers.items() if self._is_alive(worker)}
            trials = [t if t.outcome else _in_flight(t, workers.get(t.host), alive) for t in self._trials]
            finished = attributes.get(_FINISHED_AT) == len(trials)
            state: State = "running" if alive else "finished" if finished else "interrupted"
            gaps = [f"Trial {n} cannot be read from the database, so it is left out." for n in sorted(self._unreadable)]
            return replace(self.header, trials=tuple(trials), state=state, notes=(*self.header.notes, *gaps))

    def _refresh_trials(self) -> None:
        with self._storage() as storage:
            if not self._trials:
                # One query for all is quick. If one of them is no JSON, they are read one by one below.
                with suppress(ValueError):
                    for frozen in storage.get_all_trials(self._id, deepcopy=False):
                        self._take(frozen.number, frozen)
                    return
            for number, trial_id in list(self._unsealed.items()):
                self._take(number, _frozen(storage, trial_id))
            while True:
                try:
                    trial_id = storage.get_trial_id_from_study_id_trial_number(self._id, len(self._trials))
                except KeyError:
                    return
                self._take(len(self._trials), _frozen(storage, trial_id))

    def _take(self, number: int, frozen: FrozenTrial | None) -> None:
        """Decode a trial and keep it. One that cannot be read keeps its place, as one that measured nothing."""
        self._unsealed.pop(number, None)
        try:
            document: Any = frozen and frozen.user_attrs[RECORD]
            if migration.is_old_trial(document):
                trial = migration.upgraded_trial(document, self._old_revision, self.header)
            else:
                trial = codec.decode(Trial, document)
        except _UNREADABLE:
            trial = None
        if frozen is None or trial is None or trial.number != number:
            failure = Failure("its record in the database is damaged")
            trial = Trial(number, self.header.baseline, "repeat", outcome="interrupted", failure=failure)
            self._unreadable.add(number)
        elif not frozen.state.is_finished():
            self._unsealed[number] = frozen._trial_id
        self._trials[number : number + 1] = [trial]

    def lost(self, study: Study) -> list[Trial]:
        """List the trials that lost their host or their worker, and whose server may still be there."""
        with self._mutex:
            return [trial for trial in study.trials if trial.outcome and trial.number in self._unsealed]

    def _encoded(self, trial: Trial) -> Any:
        if trial.number not in self._encoders:
            self._encoders[trial.number] = codec.Encoder(self.scrub)
        return self._encoders[trial.number].encode(trial)

    def begin(self, trial: Trial, *, sampled_from: Study | None = None) -> Trial:
        """Record `trial` before it boots. With `sampled_from`, the study as loaded, the sampler chooses its settings.

        The caller holds the `trials` lock and has just loaded the study.
        """
        with self._mutex:
            if trial.number < len(self._trials):
                self.save(trial)
                return trial
            with self.database.transaction() as storage:
                for number in self._unreadable:
                    self.database.quote_broken_json(storage.get_trial_id_from_study_id_trial_number(self._id, number))
                trial_id, settings = (
                    optuna_trials.sample(storage, sampled_from)
                    if sampled_from
                    else optuna_trials.enqueue(storage, self.header, trial.settings)
                )
                if storage.get_trial_number_from_id(trial_id) != trial.number:
                    raise DatabaseUnavailable(f"Another program added trial {trial.number} to {self.name}")
                trial = replace(trial, settings=settings)
                storage.set_trial_user_attr(trial_id, RECORD, self._encoded(trial))
                optuna_trials.label(storage, trial_id, self.header, trial)
            self._unsealed[trial.number] = trial_id
            self._trials.append(trial)
            return trial

    def save(self, trial: Trial) -> None:
        """Store the trial as far as it has got. A sealed trial is left alone, so a write is safe to repeat."""
        with self._storage() as storage, suppress(UpdateFinishedTrialError):
            if trial.number in self._unsealed:
                storage.set_trial_user_attr(self._unsealed[trial.number], RECORD, self._encoded(trial))

    def seal(self, trial: Trial) -> None:
        """Store the trial with its final outcome, and tell Optuna its result."""
        with self._mutex, suppress(UpdateFinishedTrialError), self.database.transaction() as storage:
            self.save(trial)
            self._encoders.pop(trial.number, None)
            trial_id = self._unsealed.get(trial.number)
            if trial_id is None or (trial.number == 0 and trial.outcome != "measured"):
                return
            others = tuple(other for other in self._trials if other.number != trial.number)
            alike = tuple(other for other in others if other.probe_revision == trial.probe_revision)
            optuna_trials.tell(storage, trial_id, replace(self.header, trials=alike), trial, self.scrub)
            if trial.purpose == "baseline" and trial.outcome == "measured":
                older = [other.number for other in others if other.probe_revision < trial.probe_revision]
                withdraw_values(self.database, self._id, older)

    def mark_finished(self, trial_count: int | None) -> None:
        """Mark the study as finished for as long as it has this many trials. None opens it again."""
        self._set(_FINISHED_AT, trial_count)

    def finished_at(self) -> int | None:
        """Return the number of trials with which the search last ended, or None if it has not or was extended."""
        trial_count: int | None = self._attributes().get(_FINISHED_AT)
        return trial_count

    def change(self, edit: Callable[[Study], Study]) -> None:
        """Edit what describes the study: its limits, hosts or pins."""
        self.migrate()
        with self.lock("header"):
            self._attributes()
            edited = edit(self.header)
            if edited != self.header:
                self._set(HEADER, encode_header(edited, self.scrub))
                self._attributes()

    def _workers(self, attributes: dict[str, Any]) -> dict[str, Worker]:
        """Decode the workers, by host. One with a damaged record is left out until its next heartbeat."""
        workers = {}
        for key, document in attributes.items():
            if key.startswith(_WORKER):
                with suppress(ValueError):
                    workers[key.removeprefix(_WORKER)] = codec.decode(Worker, document)
        return workers

    def _is_alive(self, worker: Worker) -> bool:
        return worker.is_alive(self.folder, self.database.time())

    def live_workers(self) -> list[Worker]:
        return list(filter(self._is_alive, self._workers(self._attributes()).values()))

    @contextmanager
    def working_on(self, host: str) -> Iterator[Worker]:
        """Be the worker of `host`. The caller holds that host's lock, so any earlier worker is gone."""
        self.migrate()
        for trial in self.load().trials:
            if trial.host == host and trial.number in self._unsealed:
                self.save(trial if trial.outcome else _lost(trial))
        now = self.database.time()
        worker = Worker(host, uuid.uuid4().hex, os.getpid(), now, now)
        with FileLock(worker.lock_file(self.folder)):
            self.beat(worker)
            try:
                yield worker
            finally:
                # With the database away, the lock file stays, and tells that the worker is gone by being free.
                with suppress(DatabaseUnavailable):
                    self.beat(replace(worker, left=True))
                    worker.lock_file(self.folder).unlink(missing_ok=True)

    def beat(self, worker: Worker) -> bool:
        """Store a heartbeat, and tell whether this worker was asked to stop."""
        self._set(_WORKER + worker.host, codec.encode(replace(worker, beat_at=self.database.time()), self.scrub))
        return bool(self._attributes().get(_STOP + worker.host) == worker.token)

    def ask_to_stop(self, worker: Worker) -> None:
        self._set(_STOP + worker.host, worker.token)

    def delete(self) -> None:
        with self._storage() as storage:
            storage.delete_study(self._id)


def _frozen(storage: BaseStorage, trial_id: int) -> FrozenTrial | None:
    """Read a trial, or return None if something stored with it is no JSON."""
    try:
        return storage.get_trial(trial_id)
    except ValueError:
        return None


def _in_flight(trial: Trial, worker: Worker | None, alive: set[str]) -> Trial:
    """Extend a trial in flight to its worker's last heartbeat, and mark it interrupted if the worker is dead."""
    if worker is None:
        return trial
    if not worker.left:
        trial = replace(trial, ended_at=max(trial.ended_at, worker.awake_until(trial.started_at)))
    return trial if trial.host in alive else _lost(trial)


def _lost(trial: Trial) -> Trial:
    failure = Failure("autotune was killed, or lost its machine", trial.stage)
    return replace(trial, outcome="interrupted", failure=failure)
