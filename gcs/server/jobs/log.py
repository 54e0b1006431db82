"""The output of one detached run, in a file of its own, since it is too much for the store."""

import os
import secrets
import sqlite3
import threading
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from gcs_protos.v1.run_service_pb2 import ReadRunLogResponse, RunLogEntry

_KEPT_BYTES = 256 << 20
_PAGE_BYTES = 1 << 20
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS identity (id TEXT);
    CREATE TABLE IF NOT EXISTS chunks (end INTEGER PRIMARY KEY, chunk BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS cursors (source TEXT PRIMARY KEY, cursor INTEGER NOT NULL);
"""


class RunLog:
    """The latest output, and how much of each node's it has taken. It is thread-safe."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        os.close(os.open(path, os.O_CREAT, 0o600))
        self._lock = threading.Lock()
        self._db = sqlite3.connect(path, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        with self._db:
            self._db.execute(
                "INSERT INTO identity SELECT ? WHERE NOT EXISTS (SELECT 1 FROM identity)",
                [secrets.token_hex(8)],
            )

    def append(self, entries: Iterable[RunLogEntry], source: str = "", cursor: int = 0) -> None:
        """Add entries, and with them how far their source has been read."""
        chunk = ReadRunLogResponse(entries=entries).SerializeToString()
        with self._lock, self._db as db:
            (end,) = db.execute("SELECT coalesce(max(end), 0) FROM chunks").fetchone()
            db.execute("INSERT INTO chunks VALUES (?, ?)", [end + len(chunk), chunk])
            db.execute("DELETE FROM chunks WHERE end < ?", [end - _KEPT_BYTES])
            db.execute("INSERT OR REPLACE INTO cursors VALUES (?, ?)", [source, cursor])

    def cursor(self, source: str) -> int:
        """How far a source has been read."""
        with self._lock:
            row = self._db.execute("SELECT cursor FROM cursors WHERE source = ?", [source])
            return int((row.fetchone() or [0])[0])

    def read(self, position: str) -> ReadRunLogResponse:
        """A page from a position. One from another daemon's file means the start."""
        page = ReadRunLogResponse()
        with self._lock:
            (identity,) = self._db.execute("SELECT id FROM identity").fetchone()
            offset = position.removeprefix(f"{identity}/")
            start = after = int(offset) if offset.isdecimal() and len(offset) < 19 else 0
            query = "SELECT end, chunk FROM chunks WHERE end > ? ORDER BY end"
            with closing(self._db.execute(query, [after])) as rows:
                for end, chunk in rows:
                    if end - len(chunk) > after:
                        start = end - len(chunk)
                        page.entries.add(remark=f"{start - after:,} bytes of output were dropped")
                    page.MergeFromString(chunk)
                    if (after := end) - start > _PAGE_BYTES:
                        break
        page.position = f"{identity}/{after}"
        return page

    def close(self) -> None:
        """Close the file."""
        with self._lock:
            self._db.close()
