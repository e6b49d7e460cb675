"""Create, find and list studies."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from uuid import uuid4

from optuna.storages import BaseStorage

from autotune.errors import AutotuneError, InputError
from autotune.files import write_text
from autotune.records import Study
from autotune.secrets import Secrets, hide_password
from autotune.spelling import did_you_mean
from autotune.store import codec, results
from autotune.store.database import Database, connect, sqlite_path
from autotune.store.header import HEADER, encode_header, write_prompts
from autotune.store.home import home, make_folder_private
from autotune.store.stored import StoredStudy

_POINTER = "storage.json"


@dataclass(frozen=True)
class _Pointer:
    """In a study's folder: which database holds it, so that later commands need no --storage."""

    name: str
    created_at: float
    storage: str


def _default_address() -> str:
    return f"sqlite:///{home() / 'studies.db'}"


def _chosen(address: str | None) -> str | None:
    return address or os.environ.get("AUTOTUNE_STORAGE") or None


class Store:
    """The studies of one database. Optuna studies that autotune did not make are left alone."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @classmethod
    def open(cls, address: str | None = None) -> Store:
        return cls(connect(_chosen(address) or _default_address()))

    @classmethod
    def in_memory(cls) -> Store:
        return cls(Database())

    def names(self) -> dict[str, float]:
        """Return when each study was made, by name."""
        made: dict[str, float] = {}
        for name, study_id in self._database.study_ids().items():
            try:
                with self._database.guarded() as storage:
                    attributes = storage.get_study_user_attrs(study_id)
                if HEADER in attributes:
                    made[name] = float(attributes[HEADER]["study"]["created_at"])
            except (ValueError, KeyError, TypeError):
                # A damaged study keeps its name, and its place after those that were made before it.
                made[name] = max(made.values(), default=0.0)
        return made

    def get(self, name: str) -> StoredStudy:
        with self._database.guarded() as storage:
            return StoredStudy(self._database, storage.get_study_id_from_name(name), name)

    def create(self, study: Study, secrets: Secrets | None = None) -> StoredStudy:
        study = replace(study, uid=study.uid or uuid4().hex, created_at=self._database.time())
        scrub = (secrets or Secrets()).scrub
        with self._database.guarded(), self._database.lock("create"), self._database.transaction() as storage:
            _free_name(storage, study.name)
            if self._database.address and any(workload.prompts for workload in study.probes.workloads):
                self._database.make_private()
                make_folder_private(study)  # a server's log may quote them
            study_id = storage.create_new_study(results.directions(study.goal), study.name)
            storage.set_study_system_attr(study_id, results.METRIC_NAMES, results.metric_names(study.goal))
            write_prompts(self._database, study_id, study, scrub)
            storage.set_study_user_attr(study_id, HEADER, encode_header(study, scrub))
        stored = StoredStudy(self._database, study_id, study.name)
        remember(stored)
        return stored

    def delete(self, name: str) -> None:
        """Delete a study, even one that cannot be read."""
        with self._database.guarded() as storage:
            storage.delete_study(storage.get_study_id_from_name(name))


def _free_name(storage: BaseStorage, name: str) -> None:
    try:
        study_id = storage.get_study_id_from_name(name)
    except KeyError:
        return
    if storage.get_study_user_attrs(study_id) or storage.get_n_trials(study_id):
        raise name_taken(name)
    storage.delete_study(study_id)  # it is empty, so nothing is lost


def name_taken(name: str) -> InputError:
    return InputError(
        f"name: there is already a study named {name!r}. Continue it with `autotune study resume {name}`, "
        f"choose another --name, or remove it with `autotune study delete {name}`."
    )


def remember(stored: StoredStudy) -> None:
    address = stored.database.address
    if address and address != _default_address():
        stored.folder.mkdir(parents=True, exist_ok=True)
        pointer = _Pointer(stored.name, stored.header.created_at, address)
        write_text(stored.folder / _POINTER, json.dumps(asdict(pointer)))


def _pointers() -> list[_Pointer]:
    """Read every pointer that is intact. --storage still finds the other studies, and `resume` repairs theirs."""
    pointers = []
    for file in home().glob(f"studies/*/{_POINTER}"):
        with suppress(ValueError, OSError):
            pointers.append(codec.decode(_Pointer, json.loads(file.read_bytes())))
    return pointers


def _known(address: str | None) -> list[tuple[str, Store | str]]:
    """List each study's name and its store, or the address of one not opened yet; oldest first."""
    chosen = _chosen(address)
    found: list[tuple[float, str, Store | str]] = []
    path = sqlite_path(chosen or _default_address())
    if path is None or path.exists():
        store = Store.open(chosen)
        found += [(created_at, name, store) for name, created_at in store.names().items()]
    if not chosen:
        found += [(pointer.created_at, pointer.name, pointer.storage) for pointer in _pointers()]
    return [(name, place) for _, name, place in sorted(found, key=lambda entry: entry[0])]


def find_study(name: str | None = None, address: str | None = None) -> StoredStudy:
    """Open the study of that name, or the latest."""
    store, name = locate(name, address)
    return store.get(name)


def locate(name: str | None, address: str | None) -> tuple[Store, str]:
    """Find the store that holds the study of that name, or the latest, and return it with the name."""
    in_order = _known(address)
    known = dict(in_order)
    where = hide_password(_chosen(address) or str(home()))
    if not known:
        raise InputError(f"There is no study in {where}. Start one with `autotune study start RECIPE`.")
    name = name or in_order[-1][0]
    if name not in known:
        guess = did_you_mean(name, known)
        raise InputError(f"There is no study named {name!r} in {where}.{guess} `autotune study list` names them all.")
    place = known[name]
    return locate(name, place) if isinstance(place, str) else (place, name)


def list_studies(address: str | None = None) -> tuple[list[StoredStudy], list[str]]:
    """Open every study, oldest first, and give a sentence for each one that cannot be opened now."""
    studies, problems = [], []
    for name, place in _known(address):
        try:
            stored = find_study(name, place) if isinstance(place, str) else place.get(name)
            stored.load()
        except AutotuneError as error:
            problems.append(f"{name}: {error}")
        else:
            studies.append(stored)
    return studies, problems
