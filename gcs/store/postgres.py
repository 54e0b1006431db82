"""The store for failover: a PostgreSQL database that several daemons share."""

import threading
import time
from collections.abc import Mapping
from itertools import chain
from typing import Any

from gcs.store.base import FORMAT_VERSION, Changes, Standby, StoreError, Table, check_format
from gcs.store.ended_jobs import JobColumns, JobQuery, schema
from gcs.store.leadership import LEASE, LeaderLock
from gcs.store.migrations import migrate
from gcs.store.session import TIMEOUT, DatabaseUrl, PostgresSession
from gcs_common.model.errors import FailedPrecondition

_READ_ROWS = 5_000
_READ_TIMEOUT = 15.0
_SLOWEST_BYTES_PER_SECOND = 1e6

# Plans are made once, perhaps for an empty table, so the planner is held to the index.
_SETUP = """
    SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off;
    SET idle_session_timeout = 0;
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""

_ENDED_JOBS = "gcs_ended_jobs"
_ENDED_JOBS_SCHEMA = "; ".join(schema(_ENDED_JOBS, "bigint", 'text COLLATE "C"', "bytea"))

_CREATE = f"""
    DO $$ BEGIN
        PERFORM pg_advisory_xact_lock(hashtext('gcs-placement'));
        IF NOT EXISTS (
            SELECT FROM pg_tables WHERE schemaname = current_schema AND tablename = 'gcs_term'
        ) THEN
            CREATE TABLE gcs_term AS SELECT 0::bigint AS term, {FORMAT_VERSION} AS format_version;
            ALTER TABLE gcs_term REPLICA IDENTITY FULL;
            CREATE TABLE gcs_records (
                kind text COLLATE "C", key bigint, record bytea NOT NULL, PRIMARY KEY (kind, key)
            );
        END IF;
        IF NOT EXISTS (
            SELECT FROM pg_tables WHERE schemaname = current_schema AND tablename = '{_ENDED_JOBS}'
        ) THEN
            {_ENDED_JOBS_SCHEMA};
        END IF;
    END $$
"""

# A frozen leader may be half way through a commit, so its successor ends that session.
_END_FORMER_WRITER = """
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND (classid, objid, objsubid) = ('gcs_term'::regclass, 2, 2)
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
_BECOME_WRITER = "SELECT pg_advisory_lock('gcs_term'::regclass::oid::int, 2)"

# A published table without a key takes no updates. Version 0.1.0 made it without this setting.
_ALLOW_PUBLICATION = """
    DO $$ BEGIN
        IF EXISTS (
            SELECT FROM pg_class, pg_publication_tables
            WHERE oid = 'gcs_term'::regclass AND relreplident = 'd'
            AND schemaname = current_schema AND tablename = 'gcs_term'
        ) THEN
            ALTER TABLE gcs_term REPLICA IDENTITY FULL;
        END IF;
    END $$
"""

_BEGIN_TERM = """
    UPDATE gcs_term SET term = greatest(term + 1, %(at_least)s::bigint)
    WHERE term = %(term)s::bigint RETURNING term
"""

_COMMIT = """
    WITH fence AS (SELECT FROM gcs_term WHERE term = %(term)s::bigint FOR SHARE),
    changes AS (
        SELECT given.* FROM fence,
        unnest(%(kinds)b::text[], %(keys)b::bigint[], %(records)b::bytea[]) given(kind, key, record)
    ),
    deleted AS (
        DELETE FROM gcs_records stored USING changes
        WHERE changes.record IS NULL AND (stored.kind, stored.key) = (changes.kind, changes.key)
    ),
    written AS (
        INSERT INTO gcs_records SELECT * FROM changes WHERE record IS NOT NULL
        ON CONFLICT (kind, key) DO UPDATE SET record = excluded.record
    ){more}
    SELECT CASE WHEN NOT %(sync)s THEN set_config('synchronous_commit', 'off', true) END FROM fence
"""
_WRITE_ENDED_JOBS = f""",
    collected AS (
        DELETE FROM {_ENDED_JOBS} USING fence WHERE key = ANY(%(collected)b::bigint[])
    ),
    ended AS (
        INSERT INTO {_ENDED_JOBS} SELECT given.* FROM fence, unnest(
            %(key)b::bigint[], %(record)b::bytea[], %(id)b::text[], %(namespace)b::text[],
            %(name)b::text[], %(state)b::int[], %(array_id)b::text[], %(group_id)b::text[]
        ) given
    )
"""
_PLAIN_COMMIT, _COMMIT_WITH_JOBS = (_COMMIT.format(more=more) for more in ("", _WRITE_ENDED_JOBS))

_INSERT = "INSERT INTO gcs_records VALUES (%(kind)s, %(key)s, %(record)s) ON CONFLICT DO NOTHING"
_READ = f"""
    SELECT key, record FROM gcs_records WHERE kind = %(kind)s AND key > %(after)s::bigint
    ORDER BY key LIMIT {_READ_ROWS}
"""
_KEY_RANGE = "SELECT min(key), max(key) + 1 FROM gcs_records WHERE kind = %(kind)s"
_READ_RANGE = """
    SELECT key, record FROM gcs_records
    WHERE kind = %(kind)s AND key >= %(start)s::bigint AND key < %(stop)s::bigint ORDER BY key
"""
_READ_ENDED_JOBS = f"""
    SELECT key, record FROM {_ENDED_JOBS} WHERE key > %(after)s::bigint
    ORDER BY key LIMIT {_READ_ROWS}
"""


class PostgresStore:
    """A `Store` in the current schema of a database, on PostgreSQL 14 or later."""

    def __init__(self, url: str, leader_timeout: float) -> None:
        self._database = DatabaseUrl(url)
        self._leader_timeout = leader_timeout
        self._lock: LeaderLock | None = None
        self._term: int | None = None
        """The term that each commit carries; None on a standby."""
        self._connecting = threading.Lock()
        """A standby reads on one thread while it claims on another."""
        self._session = PostgresSession(self._database, _SETUP)
        try:
            self._session.run(_CREATE)
            self._term_and_version()
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return str(self._database)

    def claim(self) -> None:
        try:
            self._lock = self._lock or LeaderLock(self._database, self._leader_timeout)
            self._lock.take()
            lease_ends = time.monotonic() + LEASE
            with self._connecting:
                self._session.close()
                self._session = PostgresSession(self._database, _SETUP)
                self._session.run(_END_FORMER_WRITER)
                self._session.run(_BECOME_WRITER)
                self._session.run(_ALLOW_PUBLICATION)
                self._term, version = self._term_and_version()
            if version < FORMAT_VERSION:
                self._migrate(version)
        except Standby:
            raise
        except BaseException:
            self.resign()
            raise
        if self._term:
            time.sleep(max(lease_ends - time.monotonic(), 0))

    def check(self) -> None:
        if self._lock is None or self._term is None:
            raise Standby("this daemon does not lead")
        self._lock.check()

    def resign(self) -> None:
        self._session.close()
        if self._lock is not None:
            self._lock.end()
        self._lock = self._term = None

    def begin_term(self, at_least: int = 0) -> int:
        self._term = int(self._write(_BEGIN_TERM, {"at_least": at_least}))
        return self._term

    def read(self, table: str) -> list[tuple[int, bytes]]:
        rows: list[tuple[int, bytes]] = []
        while True:
            values = {"kind": str(table), "after": rows[-1][0] if rows else -1}
            statement = _READ_ENDED_JOBS if table == Table.ENDED_JOBS else _READ
            page = self._connected().run(statement, values, _READ_TIMEOUT)
            rows += page
            if len(page) < _READ_ROWS:
                return rows

    def key_range(self, table: Table) -> range:
        ((start, stop),) = self._connected().run(_KEY_RANGE, {"kind": table.value}, _READ_TIMEOUT)
        return range(start or 0, stop or 0)

    def read_range(self, table: Table, keys: range) -> list[tuple[int, bytes]]:
        values = {"kind": table.value, "start": keys.start, "stop": keys.stop}
        return self._connected().run(_READ_RANGE, values, _READ_TIMEOUT)

    def find_jobs(self, query: JobQuery) -> list[tuple[int, bytes]]:
        return self._connected().run(*query.select(_ENDED_JOBS, "%({})s".format), _READ_TIMEOUT)

    def commit(self, changes: Changes, *, sync: bool = True) -> None:
        kinds: list[str] = []
        keys: list[int] = []
        records: list[bytes | None] = []
        for table, changed in changes.items():
            if table != Table.ENDED_JOBS:
                kinds += [str(table)] * len(changed)
                keys += changed.keys()
                records += changed.values()
        values = {"kinds": kinds, "keys": keys, "records": records, "sync": sync}
        if ended := changes.get(Table.ENDED_JOBS, {}):
            values |= _ended_job_values(ended)
        size = sum(len(record or b"") + 100 for record in chain(records, ended.values()))
        statement = _COMMIT_WITH_JOBS if ended else _PLAIN_COMMIT
        self._write(statement, values, TIMEOUT + size / _SLOWEST_BYTES_PER_SECOND)

    def insert(self, table: Table, key: int, record: bytes) -> None:
        self._connected().run(_INSERT, {"kind": table.value, "key": key, "record": record})

    def close(self) -> None:
        self.resign()

    def _connected(self) -> PostgresSession:
        """A leader never reconnects, since its session is what its successor ends."""
        with self._connecting:
            if self._session.failure and self._term is None:
                self._session = PostgresSession(self._database, _SETUP)
            return self._session

    def _write(self, statement: str, values: Mapping[str, object], timeout: float = TIMEOUT) -> Any:
        if self._term is None:
            raise Standby("this daemon does not lead")
        if not (rows := self._session.run(statement, {**values, "term": self._term}, timeout)):
            raise StoreError(f"this daemon no longer leads: term {self._term} is over")
        return rows[0][0]

    def _migrate(self, version: int) -> None:
        """Only a leader does this, so a standby of a new release can wait beside an old leader."""
        changes = migrate(version, self.read).changes()
        self._session.run("BEGIN")
        self.commit(changes)
        self._session.run(f"UPDATE gcs_term SET format_version = {FORMAT_VERSION}")
        self._session.run("COMMIT")

    def _term_and_version(self) -> tuple[int, int]:
        rows = self._session.run("SELECT term, format_version FROM gcs_term")
        if len(rows) != 1:
            raise FailedPrecondition(f"{self._database} is damaged: gcs_term has {len(rows)} rows")
        check_format(rows[0][1], self._database)
        return int(rows[0][0]), int(rows[0][1])


def _ended_job_values(changed: Mapping[int, bytes | None]) -> dict[str, object]:
    rows = [(key, job, *JobColumns.of(job)) for key, job in changed.items() if job is not None]
    names = ("key", "record", *JobColumns._fields)
    values: dict[str, object] = {name: [row[at] for row in rows] for at, name in enumerate(names)}
    return values | {"collected": [key for key, job in changed.items() if job is None]}
