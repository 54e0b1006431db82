"""The default store: one SQLite file with a write-ahead log."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from gcs.store.base import FORMAT_VERSION, Changes, StoreError, Table, check_format
from gcs.store.ended_jobs import JobColumns, JobQuery, schema
from gcs.store.migrations import migrate
from gcs_common.model.errors import FailedPrecondition

_APPLICATION_ID = int.from_bytes(b"gcsP")
_BUSY_SECONDS = 2.0

# A journal left by a crash in the switch to WAL would keep `_inspect` out for good.
_NO_JOURNAL = "PRAGMA journal_mode = MEMORY;"
_SETUP = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
_SCHEMA = [
    "CREATE TABLE IF NOT EXISTS term AS SELECT 0 AS term",
    *schema(Table.ENDED_JOBS, "INTEGER", "TEXT", "BLOB"),
    *(
        f"CREATE TABLE IF NOT EXISTS {t} (key INTEGER PRIMARY KEY, record BLOB NOT NULL)"
        for t in Table
    ),
]


class SqliteStore:
    """A `Store` in a file. The caller locks out other daemons, so it always leads."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sync = True
        try:
            # The file holds the authority's key, and SQLite gives its log the same mode.
            if not path.exists():
                path.touch(mode=0o600)
            if (version := _inspect(path)) is None:
                path.chmod(0o600)
            self._db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
            try:
                self._db.executescript(_NO_JOURNAL + _SETUP if version is None else _SETUP)
                self._prepare(version)
            except BaseException:
                self._db.close()
                raise
        except (OSError, sqlite3.Error, StoreError) as error:
            raise FailedPrecondition(f"cannot open {path}: {error}") from None

    def __str__(self) -> str:
        return str(self._path)

    def claim(self) -> None:
        pass

    def check(self) -> None:
        pass

    def resign(self) -> None:
        pass

    def begin_term(self, at_least: int = 0) -> int:
        with self._transaction(sync=True):
            self._db.execute("UPDATE term SET term = max(term + 1, ?)", (at_least,))
            return int(_value(self._db, "SELECT term FROM term"))

    def read(self, table: str) -> list[tuple[int, bytes]]:
        return self._select(f"SELECT key, record FROM {table} ORDER BY key", {})

    def key_range(self, table: Table) -> range:
        query = f"SELECT (SELECT min(key) FROM {table}), (SELECT max(key) + 1 FROM {table})"
        ((start, stop),) = self._select(query, {})
        return range(start or 0, stop or 0)

    def read_range(self, table: Table, keys: range) -> list[tuple[int, bytes]]:
        query = f"SELECT key, record FROM {table} WHERE key >= :start AND key < :stop ORDER BY key"
        return self._select(query, {"start": keys.start, "stop": keys.stop})

    def find_jobs(self, query: JobQuery) -> list[tuple[int, bytes]]:
        return self._select(*query.select(Table.ENDED_JOBS, ":{}".format))

    def commit(self, changes: Changes, *, sync: bool = True) -> None:
        with self._transaction(sync):
            self._write(changes)

    def insert(self, table: Table, key: int, record: bytes) -> None:
        with self._transaction(sync=True):
            self._db.execute(f"INSERT OR IGNORE INTO {table} VALUES (?, ?)", (key, record))

    def close(self) -> None:
        self._db.close()

    def _prepare(self, version: int | None) -> None:
        """Add the tables that are missing, and migrate the records of an earlier version."""
        with self._transaction(sync=True):
            for statement in _SCHEMA:
                self._db.execute(statement)
            if version != FORMAT_VERSION:
                self._write(migrate(version or FORMAT_VERSION, self.read).changes())
                self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _select(self, query: str, values: dict[str, object]) -> list[Any]:
        try:
            return self._db.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise StoreError(f"cannot read {self._path}: {error}") from error

    def _write(self, changes: Changes) -> None:
        for table, records in changes.items():
            written = [(key, record) for key, record in records.items() if record is not None]
            if table == Table.ENDED_JOBS:
                rows = [(*row, *JobColumns.of(row[1])) for row in written]
                self._db.executemany(f"REPLACE INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            elif written:
                self._db.executemany(f"REPLACE INTO {table} VALUES (?, ?)", written)
            if len(written) < len(records):
                deleted = [(key,) for key, record in records.items() if record is None]
                self._db.executemany(f"DELETE FROM {table} WHERE key = ?", deleted)

    @contextmanager
    def _transaction(self, sync: bool) -> Iterator[None]:
        try:
            if sync != self._sync:
                self._db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                self._sync = sync
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            raise StoreError(f"cannot write to {self._path}: {error}") from error


def _inspect(path: Path) -> int | None:
    """Refuse a file that must not be written to. Returns its format version, unless it is empty."""
    # A connection that may write would fold the log into the file as it closed.
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        if not _value(db, "SELECT count(*) FROM sqlite_master"):
            return None
        if _value(db, "PRAGMA application_id") != _APPLICATION_ID:
            raise FailedPrecondition(f"{path} is not a gcs-placement database")
        check_format(version := int(_value(db, "PRAGMA user_version")), path)
        if (finding := _value(db, "PRAGMA quick_check(1)")) != "ok":
            raise FailedPrecondition(f"{path} is damaged: {finding.splitlines()[-1]}")
    return version


def _value(db: sqlite3.Connection, query: str) -> Any:
    return db.execute(query).fetchone()[0]
