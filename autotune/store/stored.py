"""One stored study. Every change is a single write, so a kill at any moment leaves it whole."""

from __future__ import annotations

import fcntl
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

from autotune.errors import AutotuneError
from autotune.records import Failure, State, Study, Trial
from autotune.secrets import Secrets
from autotune.store import codec, optuna_view
from autotune.store.database import Database
from autotune.store.home import log_file, study_folder
from autotune.store.workers import Worker

# Keys of Optuna's user attributes: on the study, then on each trial.
HEADER = "autotune"
_FINISHED_AT = "autotune.finished_at_trial"
_WORKER = "autotune.worker."
_STOP = "autotune.stop."
_RECORD = "autotune"


def header_of(study: Study, scrub: Callable[[str], str]) -> dict[str, Any]:
    fields = codec.encode(replace(study, trials=()), scrub)
    del fields["trials"], fields["state"]
    return {"format": codec.FORMAT, "study": fields}


class StoredStudy:
    """Safe to share between threads.

    A trial is *sealed* once its outcome is final. One that lost its host or its worker stays unsealed until the
    host says whether it restarted, and trial 0 until it is measured, so that the baseline keeps that number.
    """

    def __init__(self, database: Database, study_id: int, name: str) -> None:
        self.database = database
        self.name = name
        self.scrub: Callable[[str], str] = Secrets().scrub
        self._id = study_id
        self._mutex = threading.RLock()
        self._header_document: object = None
        self._trials: list[Trial] = []
        self._unsealed: dict[int, int] = {}  # trial number -> Optuna's id
        self._rescored: dict[tuple[int, int], Trial] = {}
        self._attributes()
        self.folder = study_folder(self.header)

    def log_file(self, number: int) -> Path:
        return log_file(self.folder, number)

    @contextmanager
    def lock(self, purpose: str) -> Iterator[None]:
        with self.database.guarded(), self.database.lock(f"{purpose}-{self.header.uid}"):
            yield

    @contextmanager
    def _storage(self) -> Iterator[BaseStorage]:
        with self._mutex, self.database.guarded() as storage:
            yield storage

    def _attributes(self) -> dict[str, Any]:
        with self._storage() as storage:
            try:
                attributes = storage.get_study_user_attrs(self._id)
            except KeyError:
                raise AutotuneError(f"Study {self.name!r} was deleted.") from None
            if attributes[HEADER] != self._header_document:
                codec.check_format(self.name, attributes[HEADER]["format"])
                self.header = codec.decode(Study, attributes[HEADER]["study"])
                self._header_document = attributes[HEADER]
        return attributes

    def _set(self, key: str, value: object) -> None:
        with self._storage() as storage:
            storage.set_study_user_attr(self._id, key, value)

    def load(self) -> Study:
        """The study as it stands. Sealed trials are read once, so calling this often is cheap."""
        with self._mutex:
            self._refresh_trials()
            attributes = self._attributes()
            workers = self._workers(attributes)
            alive = {host for host, worker in workers.items() if self._is_alive(worker)}
            trials = [_as_it_stands(trial, workers.get(trial.host), alive) for trial in self._trials]
            finished = attributes.get(_FINISHED_AT) == len(trials)
            state: State = "running" if alive else "finished" if finished else "interrupted"
            return self._against_reference(replace(self.header, trials=tuple(trials), state=state))

    def _refresh_trials(self) -> None:
        with self._storage() as storage:
            if not self._trials:
                for frozen in storage.get_all_trials(self._id, deepcopy=False):
                    self._take(frozen)
                return
            for trial_id in list(self._unsealed.values()):
                self._take(storage.get_trial(trial_id))
            while True:
                try:
                    trial_id = storage.get_trial_id_from_study_id_trial_number(self._id, len(self._trials))
                except KeyError:
                    return
                self._take(storage.get_trial(trial_id))

    def _take(self, frozen: FrozenTrial) -> None:
        self._trials[frozen.number : frozen.number + 1] = [codec.decode(Trial, frozen.user_attrs[_RECORD])]
        if frozen.state.is_finished():
            self._unsealed.pop(frozen.number, None)
        else:
            self._unsealed[frozen.number] = frozen._trial_id

    def _against_reference(self, study: Study) -> Study:
        """Fidelity is relative, so trials that ran before the plain reference are scored again, against it."""
        reference = study.reference
        if reference is None or reference.purpose != "reference" or not any(i.logprobs for i in reference.items):
            return study
        from autotune.probes.suites.divergence import rescored

        anchors = {item.name: item for item in reference.items}

        def scored(trial: Trial) -> Trial:
            key = (trial.number, reference.number)
            if key in self._rescored:
                return self._rescored[key]
            items = [rescored(i, anchors[i.name]) if i.logprobs and i.name in anchors else i for i in trial.items]
            trial = replace(trial, items=tuple(items))
            return trial if trial.number in self._unsealed else self._rescored.setdefault(key, trial)

        return replace(study, trials=tuple(map(scored, study.trials)))

    def lost(self, study: Study) -> list[Trial]:
        """Trials that lost their host or their worker, and whose server may still be there."""
        with self._mutex:
            return [trial for trial in study.trials if trial.outcome and trial.number in self._unsealed]

    def begin(self, trial: Trial) -> None:
        """Record `trial` before it boots. The caller holds the `trials` lock and has just loaded the study."""
        if trial.number < len(self._trials):
            self.save(trial)
            return
        frozen = optuna_view.template(self.header, trial, {_RECORD: codec.encode(trial, self.scrub)})
        with self._storage() as storage:
            self._take(storage.get_trial(storage.create_new_trial(self._id, frozen)))

    def save(self, trial: Trial) -> None:
        with self._storage() as storage:
            if trial.number in self._unsealed:
                storage.set_trial_user_attr(self._unsealed[trial.number], _RECORD, codec.encode(trial, self.scrub))

    def seal(self, trial: Trial) -> None:
        with self._storage() as storage:
            self.save(trial)
            if trial.number in self._unsealed and (trial.number > 0 or trial.outcome == "measured"):
                state, values = optuna_view.ending(replace(self.header, trials=tuple(self._trials[:1])), trial)
                storage.set_trial_state_values(self._unsealed[trial.number], state, values)

    def mark_finished(self, trial_count: int | None) -> None:
        """The study is finished for as long as it has this many trials. None opens it again."""
        self._set(_FINISHED_AT, trial_count)

    def change(self, edit: Callable[[Study], Study]) -> None:
        """Edit what describes the study: its limits, hosts or pins."""
        with self.lock("header"):
            self._attributes()
            if (edited := edit(self.header)) != self.header:
                self._set(HEADER, header_of(edited, self.scrub))
                self._attributes()

    def _workers(self, attributes: dict[str, Any]) -> dict[str, Worker]:
        workers = (codec.decode(Worker, value) for key, value in attributes.items() if key.startswith(_WORKER))
        return {worker.host: worker for worker in workers}

    def _is_alive(self, worker: Worker) -> bool:
        return worker.is_alive(self.folder, self.database.time())

    def live_workers(self) -> list[Worker]:
        return list(filter(self._is_alive, self._workers(self._attributes()).values()))

    @contextmanager
    def working_on(self, host: str) -> Iterator[Worker]:
        """Be the worker of `host`. The caller holds that host's lock, so any earlier worker is gone."""
        for trial in self.load().trials:
            if trial.host == host and trial.number in self._unsealed:
                self.save(trial if trial.outcome else _lost(trial))
        now = self.database.time()
        worker = Worker(host, uuid.uuid4().hex, os.getpid(), now, now)
        path = worker.lock_file(self.folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self.beat(worker)
            try:
                yield worker
            finally:
                self.beat(replace(worker, left=True))
                path.unlink(missing_ok=True)

    def beat(self, worker: Worker) -> bool:
        """Give a sign of life, and learn whether this worker was asked to stop."""
        self._set(_WORKER + worker.host, codec.encode(replace(worker, beat_at=self.database.time()), self.scrub))
        return bool(self._attributes().get(_STOP + worker.host) == worker.token)

    def ask_to_stop(self, worker: Worker) -> None:
        self._set(_STOP + worker.host, worker.token)

    def delete(self) -> None:
        with self._storage() as storage:
            storage.delete_study(self._id)


def _as_it_stands(trial: Trial, worker: Worker | None, alive: set[str]) -> Trial:
    """A trial in flight lasts as long as its worker's heartbeat, and is interrupted once the worker is dead."""
    if trial.outcome or worker is None:
        return trial
    trial = replace(trial, ended_at=max(trial.ended_at, worker.beat_at))
    return trial if trial.host in alive else _lost(trial)


def _lost(trial: Trial) -> Trial:

    return replace(
        trial, outcome="interrupted", failure=Failure("autotune was killed, or lost its machine", trial.stage)
    )
