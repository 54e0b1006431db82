"""Durable state: tables of encoded records, changed in atomic commits."""

from pathlib import Path

from gcs.store.base import FORMAT_VERSION, Changes, Standby, Store, StoreError, Table, check_format
from gcs.store.ended_jobs import JobQuery
from gcs.store.sqlite import SqliteStore
from gcs_common.model.errors import FailedPrecondition

__all__ = [
    "FORMAT_VERSION",
    "Changes",
    "JobQuery",
    "SqliteStore",
    "Standby",
    "Store",
    "StoreError",
    "Table",
    "check_format",
    "open_store",
]


def open_store(location: Path | str, leader_timeout: float) -> Store:
    """Open a SQLite file by its path, or a PostgreSQL database by its URL."""
    if isinstance(location, Path):
        return SqliteStore(location)
    try:
        from gcs.store.postgres import PostgresStore
    except ModuleNotFoundError as error:
        raise FailedPrecondition(
            f"store: PostgreSQL needs {error.name}. Install gcs-placement's 'postgres' extra"
        ) from None
    return PostgresStore(location, leader_timeout)
