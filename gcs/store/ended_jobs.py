"""The one table that is searched and never loaded, since it may hold millions of records.

Its keys are the microseconds at which jobs ended. The SQL here suits SQLite and PostgreSQL alike.
"""

from collections.abc import Callable
from typing import NamedTuple

from gcs_protos.v1.storage_pb2 import StoredJob


class JobColumns(NamedTuple):
    """What is kept beside a record in order to find it."""

    id: str
    namespace: str
    name: str
    state: int
    array_id: str
    group_id: str
    """Empty if that is its own id."""

    @classmethod
    def of(cls, record: bytes) -> "JobColumns":
        """Those of an encoded `StoredJob`."""
        job = StoredJob.FromString(record).record
        group_id = "" if job.placement_group_id == job.job_id else job.placement_group_id
        return cls(job.job_id, job.namespace, job.name, job.state, job.array_id, group_id)


def schema(table: str, key: str, text: str, blob: str) -> list[str]:
    """The statements that make the table, with a database's own words for the types."""
    indexes = {
        "id": "id",
        "name": "namespace, name, key",
        "group": "group_id, key",
        "state": "array_id, state, key",
        "namespace": "array_id, namespace, state, key",
    }
    return [
        f"CREATE TABLE IF NOT EXISTS {table} (key {key} PRIMARY KEY, record {blob} NOT NULL, "
        f"id {text}, namespace {text}, name {text}, state int, array_id {text}, group_id {text})",
        *(f"CREATE INDEX IF NOT EXISTS {table}_{n} ON {table} ({c})" for n, c in indexes.items()),
    ]


class JobQuery(NamedTuple):
    """Which ended jobs to read, latest first. None matches anything."""

    limit: int
    after: int | None = None
    before: int | None = None
    """Keys lie strictly between these two."""
    id_prefix: str | None = None
    """With this, the jobs come in the order of their ids."""
    namespace: str | None = None
    name: str | None = None
    state: int | None = None
    array_id: str | None = None
    group_id: str | None = None

    def select(self, table: str, marker: Callable[[str], str]) -> tuple[str, dict[str, object]]:
        """The statement and its values. `marker` writes the placeholder for a value's name."""
        values = {name: value for name, value in self._asdict().items() if value is not None}
        tests = {name: f"{name} = " for name in JobColumns._fields}
        tests |= {"after": "key > ", "before": "key < ", "id_prefix": "id >= ", "id_end": "id < "}
        order = "key DESC"
        if self.id_prefix is not None:
            values["id_end"], order = f"{self.id_prefix}~", "id"
        where = " AND ".join(tests[name] + marker(name) for name in values if name in tests)
        rest = f"ORDER BY {order} LIMIT {int(values.pop('limit'))}"
        return f"SELECT key, record FROM {table} WHERE {where or 'true'} {rest}", values
