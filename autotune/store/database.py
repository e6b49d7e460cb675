"""Optuna's storage, with what it lacks: transactions, and a lock and a clock that all workers share."""

from __future__ import annotations

import json
import os
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from filelock import FileLock
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from autotune.errors import DatabaseUnavailable, InputError
from autotune.secrets import hide_password

_EXAMPLES = "Give a SQLite file, such as sqlite:///studies.db, or postgresql://user@host/database."
_SECRET_QUERY_KEYS = ("password", "sslpassword")
_SIGNS_OF_DAMAGE = ("malformed", "not a database")  # SQLite's words


class Database:
    """A database in this process's memory; the base of the real ones."""

    # What reopens it, less any password.
    address: str | None = None
    # The same with its password, for a child process. It is never stored or shown.
    url: str | None = None

    def __init__(self, storage: BaseStorage | None = None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.storage = storage or InMemoryStorage()
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def lock(self, name: str) -> AbstractContextManager[object]:
        """Exclude every other thread and worker. A killed holder lets go."""
        return self._locks[name]

    def time(self) -> float:
        return time.time()

    def make_private(self) -> None:
        """Let only its owner read it, where that is a matter of a file's mode."""

    def study_ids(self) -> dict[str, int]:
        """Return the id of each Optuna study by name, oldest first."""
        with self.guarded() as storage:
            if not isinstance(storage, RDBStorage):
                return {study.study_name: study._study_id for study in storage.get_all_studies()}
            # Optuna would read every study's attributes as well, and fail for all if one of them is damaged.
            rows = self.execute("select study_name, study_id from studies order by study_id")
            return {row.study_name: row.study_id for row in rows}

    def system_attribute(self, study_id: int, key: str) -> Any:
        """Read one system attribute of a study, or None. Optuna would read them all, and some are large."""
        with self.guarded() as storage:
            if not isinstance(storage, RDBStorage):
                return storage.get_study_system_attrs(study_id).get(key)
            query = "select value_json from study_system_attributes where study_id = :study and key = :key"
            rows = self.execute(query, study=study_id, key=key)
            return json.loads(rows[0].value_json) if rows else None

    def quote_broken_json(self, trial_id: int) -> None:
        """Turn each attribute of a trial that is no JSON into a string, or Optuna could not read the study at all."""
        for table in ("trial_user_attributes", "trial_system_attributes") if self.address else ():
            for key, text in self.execute(f"select key, value_json from {table} where trial_id = :id", id=trial_id):
                try:
                    json.loads(text)
                except ValueError:
                    update = f"update {table} set value_json = :text where trial_id = :id and key = :key"
                    self.execute(update, text=json.dumps(text), id=trial_id, key=key)

    def execute(self, statement: str, **values: object) -> list[Any]:
        """Run SQL on Optuna's tables, within this thread's transaction if it has one, and return any rows."""
        assert isinstance(self.storage, RDBStorage)
        with self.storage.scoped_session() as session, session.begin():
            result = session.connection().execute(sqlalchemy.text(statement), values)
            return list(result) if result.returns_rows else []

    @contextmanager
    def transaction(self) -> Iterator[BaseStorage]:
        """Give the storage, with all that this thread writes to it in the block stored together or not at all."""
        with self.guarded() as storage:
            if not isinstance(storage, RDBStorage):
                yield storage
                return
            with storage.engine.begin() as connection:
                if connection.dialect.name == "sqlite":
                    connection.exec_driver_sql("begin immediate")  # the driver would begin only at the first write
                # Optuna commits this thread's session after each call. In this session that only ends a savepoint.
                storage.scoped_session.registry.set(Session(connection, join_transaction_mode="create_savepoint"))
                try:
                    yield storage
                finally:
                    storage.scoped_session.remove()

    @contextmanager
    def guarded(self) -> Iterator[BaseStorage]:
        """Give the storage, and turn its errors into DatabaseUnavailable."""
        try:
            yield self.storage
        except (SQLAlchemyError, StorageInternalError) as error:
            raise DatabaseUnavailable(f"The study database {self.address} failed: {_reason(error)}") from None


class _Sqlite(Database):
    """A file on this machine, with lock files in a folder beside it."""

    def __init__(self, path: Path) -> None:
        self.address = self.url = f"sqlite:///{path}"
        self._path, self._lock_folder = path, path.with_name(f"{path.name}.locks")
        url = sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()
        # Opening a new file creates its tables, under a lock. An existing file with no lock folder is not being
        # created by anyone, and is opened without one, so that reading it leaves nothing behind.
        is_read_only = path.exists() and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK))
        needs_lock = not path.exists() or (self._lock_folder.exists() and not is_read_only)
        with FileLock(self._lock_folder / "schema") if needs_lock else nullcontext():
            super().__init__(RDBStorage(url, engine_kwargs={"connect_args": {"timeout": 60}}))

    def make_private(self) -> None:
        with suppress(OSError):  # another user's file, or a file system without modes
            self._path.chmod(0o600)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        lock = FileLock(self._lock_folder / name)
        try:
            lock.acquire()
        except OSError as error:
            raise InputError(
                f"storage: cannot write to {self._lock_folder.parent}: {error.strerror}. To change a study that is "
                "kept there, make the folder writable, or copy it and set AUTOTUNE_HOME to the copy."
            ) from None
        try:
            yield
        finally:
            lock.release()


class _Postgres(Database):
    """A server that workers on several machines share, with its advisory locks and its clock."""

    def __init__(self, url: sqlalchemy.URL) -> None:
        self.address = _without_password(url)
        self.url = url.render_as_string(hide_password=False)
        # Keep-alives on both ends, so that a worker that vanishes gives up its lock and one cut off finds out.
        keep_alive = "-c tcp_keepalives_idle=20 -c tcp_keepalives_interval=5 -c tcp_keepalives_count=4"
        options = " ".join([keep_alive, *url.normalized_query.get("options", ())])
        connect = {"connect_timeout": 10, "keepalives_idle": 20, "keepalives_interval": 5, "options": options}
        url = url.set(drivername="postgresql+psycopg")
        self._engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, connect_args=connect)
        with self.lock("schema") as connection:
            now = connection.scalar(sqlalchemy.text("select extract(epoch from clock_timestamp())"))
            self._clock_offset_s = float(now) - time.time()
            engine_kwargs = {"pool_pre_ping": True, "connect_args": connect}
            super().__init__(RDBStorage(url.render_as_string(hide_password=False), engine_kwargs=engine_kwargs))

    @contextmanager
    def lock(self, name: str) -> Iterator[sqlalchemy.Connection]:
        with self._engine.begin() as connection:
            key = zlib.crc32(f"autotune.{name}".encode())
            connection.execute(sqlalchemy.text("select pg_advisory_xact_lock(:key)"), {"key": key})
            yield connection

    def time(self) -> float:
        return time.time() + self._clock_offset_s


def sqlite_path(address: str) -> Path | None:
    """Return the file that `address` names, or None for a database server."""
    if "://" in address and not address.startswith("sqlite:///"):
        return None
    return Path(address.removeprefix("sqlite:///")).expanduser().absolute()


def connect(address: str) -> Database:
    shown = hide_password(address)
    try:
        if path := sqlite_path(address):
            return _Sqlite(path)
        url = sqlalchemy.make_url(address)
        if url.get_backend_name() not in ("postgresql", "postgres"):
            raise InputError(f"storage: {shown} is neither SQLite nor PostgreSQL. {_EXAMPLES}")
        return _Postgres(url)
    except ImportError:
        raise InputError("storage: PostgreSQL needs its driver. Install spark-autotune[postgres].") from None
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise InputError(f"storage: {shown} is not a database URL. {_EXAMPLES}") from None
    except (SQLAlchemyError, StorageInternalError, OSError) as error:
        fix = "Check the path and its permissions."
        if any(sign in _reason(error) for sign in _SIGNS_OF_DAMAGE):
            fix = "Restore the file from a backup, or move it aside to begin a new one."
        if not sqlite_path(address):
            fix = "Check that the server runs; a password comes from the URL, PGPASSWORD or ~/.pgpass."
        raise InputError(f"storage: cannot open {shown}: {_reason(error)}. {fix}") from None


def _without_password(url: sqlalchemy.URL) -> str:
    query = url.difference_update_query(_SECRET_QUERY_KEYS).query
    return sqlalchemy.URL.create(
        "postgresql", url.username, None, url.host, url.port, url.database, query
    ).render_as_string()


def _reason(error: BaseException) -> str:
    """Return the first line of the driver's error, without the statement and values that SQLAlchemy adds."""
    while (cause := getattr(error, "orig", None) or error.__cause__) is not None:
        error = cause
    return hide_password(str(error).strip().partition("\n")[0]).rstrip(".")
