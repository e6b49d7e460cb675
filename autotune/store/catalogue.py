"""Create, find and list studies."""

from __future__ import annotations

import difflib
import json
import os
from dataclasses import replace
from uuid import uuid4

from optuna.storages import BaseStorage

from autotune.errors import InputError
from autotune.records import Study
from autotune.secrets import Secrets, hide_password
from autotune.store import optuna_view
from autotune.store.database import Database, connect, sqlite_path
from autotune.store.home import home
from autotune.store.stored import HEADER, StoredStudy, header_of

# In a study's folder: which database holds it, so that later commands need no --storage.
_POINTER = "storage.json"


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
        """When each study was made, by name."""
        with self._database.guarded() as storage:
            ours = [study for study in storage.get_all_studies() if HEADER in study.user_attrs]
        return {study.study_name: study.user_attrs[HEADER].get("study", {}).get("created_at", 0.0) for study in ours}

    def get(self, name: str) -> StoredStudy:
        with self._database.guarded() as storage:
            return StoredStudy(self._database, storage.get_study_id_from_name(name), name)

    def create(self, study: Study, secrets: Secrets | None = None) -> StoredStudy:
        study = replace(study, uid=study.uid or uuid4().hex, created_at=self._database.time())
        with self._database.guarded() as storage, self._database.lock("create"):
            _free_name(storage, study.name)
            study_id = storage.create_new_study(optuna_view.directions(study), study.name)
            storage.set_study_user_attr(study_id, HEADER, header_of(study, (secrets or Secrets()).scrub))
        stored = StoredStudy(self._database, study_id, study.name)
        remember(stored)
        return stored


def _free_name(storage: BaseStorage, name: str) -> None:
    try:
        study_id = storage.get_study_id_from_name(name)
    except KeyError:
        return
    if storage.get_study_user_attrs(study_id) or storage.get_n_trials(study_id):
        raise name_taken(name)
    storage.delete_study(study_id)  # what a kill between the two writes of `create` left


def name_taken(name: str) -> InputError:
    return InputError(
        f"name: there is already a study named {name!r}. Continue it with `autotune study resume {name}`, "
        f"choose another --name, or remove it with `autotune study delete {name}`."
    )


def remember(stored: StoredStudy) -> None:
    address = stored.database.address
    if address and address != _default_address():
        stored.folder.mkdir(parents=True, exist_ok=True)
        draft = stored.folder / f"{_POINTER}.{os.getpid()}"
        draft.write_text(json.dumps({"name": stored.name, "created_at": stored.header.created_at, "storage": address}))
        draft.replace(stored.folder / _POINTER)


def _known(address: str | None) -> list[tuple[str, Store | str]]:
    """Each study's name and its store, or the address of one not opened yet; oldest first."""
    chosen = _chosen(address)
    found: list[tuple[float, str, Store | str]] = []
    path = sqlite_path(chosen or _default_address())
    if path is None or path.exists():
        store = Store.open(chosen)
        found += [(created_at, name, store) for name, created_at in store.names().items()]
    if not chosen:
        pointers = (json.loads(file.read_text()) for file in home().glob(f"studies/*/{_POINTER}"))
        found += [(pointer["created_at"], pointer["name"], pointer["storage"]) for pointer in pointers]
    return [(name, place) for _, name, place in sorted(found, key=lambda entry: entry[0])]


def find_study(name: str | None = None, address: str | None = None) -> StoredStudy:
    """The study of that name, or the latest."""
    in_order = _known(address)
    known = dict(in_order)
    where = hide_password(_chosen(address) or str(home()))
    if not known:
        raise InputError(f"There is no study in {where}. Start one with `autotune study start RECIPE`.")
    name = name or in_order[-1][0]
    if name not in known:
        guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1))
        raise InputError(f"There is no study named {name!r} in {where}.{guess} `autotune study list` names them all.")
    place = known[name]
    return find_study(name, place) if isinstance(place, str) else place.get(name)


def list_studies(address: str | None = None) -> tuple[list[StoredStudy], list[str]]:
    """Every study, oldest first, and a sentence for each one that cannot be opened now."""
    studies, problems = [], []
    for name, place in _known(address):
        try:
            studies.append(find_study(name, place) if isinstance(place, str) else place.get(name))
        except InputError as error:
            problems.append(f"{name}: {error}")
    return studies, problems
