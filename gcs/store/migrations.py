"""Brings the records of an earlier format version up to the present one.

A database is migrated in one transaction by the daemon that comes to lead it, and a backup as it
is restored. A table that is merely new needs no step here.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from gcs.store.base import FORMAT_VERSION
from gcs.store.version_2 import turn_runs_into_jobs

Read: TypeAlias = Callable[[str], Iterable[tuple[int, bytes]]]
"""The records of a table, by its name, which may be one that only an earlier version had."""


class Tables(dict[str, dict[int, bytes]]):
    """Records by table and key, for a step to edit. A table is read when it is first used."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._stored: dict[str, dict[int, bytes]] = {}

    def __missing__(self, table: str) -> dict[int, bytes]:
        self._stored[table] = dict(self._read(table))
        return self.setdefault(table, dict(self._stored[table]))

    def changes(self) -> dict[str, dict[int, bytes | None]]:
        """The records that differ from those that were read; None for one that is gone."""
        changes = {}
        for table, stored in self._stored.items():
            edited = self[table]
            if keys := [key for key in stored | edited if stored.get(key) != edited.get(key)]:
                changes[table] = {key: edited.get(key) for key in keys}
        return changes


STEPS: dict[int, Sequence[Callable[[Tables], None]]] = {2: [turn_runs_into_jobs]}
"""For each version, the steps that lead to it from the one before."""


def migrate(version: int, read: Read) -> Tables:
    """The tables of a database or backup of some version, as the present version has them."""
    tables = Tables(read)
    for following in range(version + 1, FORMAT_VERSION + 1):
        for step in STEPS[following]:
            step(tables)
    return tables
