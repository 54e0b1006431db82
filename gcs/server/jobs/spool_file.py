"""The SQLite file of a spool, and how much of the disk it may take."""

import os
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import structlog

from gcs_common.model.errors import FailedPrecondition

log = structlog.get_logger()

_RESERVE_BYTES = 32 << 20
_SCHEMA = """
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = 8388608;
    PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = FAST;
    CREATE TABLE IF NOT EXISTS identity (id TEXT);
    CREATE TABLE IF NOT EXISTS logs (
        job TEXT PRIMARY KEY, end INTEGER, size INTEGER, written REAL
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS logs_written ON logs (written);
    CREATE INDEX IF NOT EXISTS logs_large ON logs (written, size) WHERE size > 1048576;
    CREATE TABLE IF NOT EXISTS pages (job TEXT, end INTEGER, page BLOB, UNIQUE (job, end));
    CREATE TABLE IF NOT EXISTS cursors (
        job TEXT, source TEXT, cursor INTEGER, PRIMARY KEY (job, source)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS snapshots (
        namespace TEXT, id TEXT, used REAL, whole INTEGER, manifest INTEGER, size INTEGER,
        PRIMARY KEY (namespace, id)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS snapshot_groups (
        namespace TEXT, id TEXT, group_id TEXT, PRIMARY KEY (namespace, id, group_id)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS chunks (
        namespace TEXT, digest BLOB, size INTEGER, users INTEGER, content INTEGER,
        PRIMARY KEY (namespace, digest)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS contents (id INTEGER PRIMARY KEY, content BLOB);
"""


class SpoolFile:
    """Apart from the store, so that neither its size nor damage to it can stop the daemon."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.id = ""
        """Tells this file from any other, once it has been opened."""
        self._limit = limit
        self._db: sqlite3.Connection | None = None
        self._trouble = ""

    @contextmanager
    def transaction(self, sync: bool = False) -> Iterator[sqlite3.Connection]:
        """Raises `FailedPrecondition` if the file cannot be used. A damaged one is begun anew."""
        try:
            db = self._db or self._open()
            if sync:
                db.execute("PRAGMA synchronous = FULL")
            try:
                with db:
                    yield db
            finally:
                if sync:
                    db.execute("PRAGMA synchronous = NORMAL")
        except (OSError, sqlite3.Error) as error:
            if str(error) != self._trouble:
                self._trouble = str(error)
                log.error(
                    "cannot keep jobs' output and files", path=str(self.path), cause=str(error)
                )
            if getattr(error, "sqlite_errorname", "").startswith(
                ("SQLITE_CORRUPT", "SQLITE_NOTADB")
            ):
                self.close()
                for path in self.path.parent.glob(f"{self.path.name}*"):
                    path.unlink()
            raise FailedPrecondition(f"the daemon cannot use its spool: {error}") from None

    def value(self, query: str, *values: object) -> Any:
        """Within a transaction, the first value that a query gives, or None."""
        assert self._db
        return (self._db.execute(query, values).fetchone() or [None])[0]

    def used(self) -> int:
        """The bytes that hold something."""
        pages = self.value("PRAGMA page_count") - self.value("PRAGMA freelist_count")
        return int(pages * self.value("PRAGMA page_size"))

    def budget(self) -> int:
        """The most that may be used. Half of the disk's room is always left to the store."""
        room = shutil.disk_usage(self.path.parent).free + self.path.stat().st_size
        return min(self._limit, max(room - _RESERVE_BYTES, 0) // 2)

    def shrink(self) -> bool:
        """Give some unused pages back to the disk, and say whether there are more."""
        with self.transaction() as db:
            db.executescript("PRAGMA incremental_vacuum(1024)")
            return bool(self.value("PRAGMA freelist_count"))

    def close(self) -> None:
        """Close the file."""
        if self._db is not None:
            self._db.close()
            self._db = None

    def _open(self) -> sqlite3.Connection:
        os.close(os.open(self.path, os.O_CREAT, 0o600))
        db = sqlite3.connect(self.path)
        try:
            db.executescript(_SCHEMA)
            with db:
                new = "INSERT INTO identity SELECT ? WHERE NOT EXISTS (SELECT 1 FROM identity)"
                db.execute(new, [secrets.token_hex(8)])
            (self.id,) = db.execute("SELECT id FROM identity").fetchone()
        except sqlite3.Error:
            db.close()
            raise
        self._db = db
        return db
